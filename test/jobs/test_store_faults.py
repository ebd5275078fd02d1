"""A store that is full, locked, damaged, too new or out of reach gives a clear error, and nothing runs."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from support.commands import COMMAND, cli

from pulsar_like import Client, ConfigurationError, StoreError
from pulsar_like.sandbox.pytest_plugin import unavailable
from pulsar_like.stores import open_store
from pulsar_like.stores.sqlite import SQLiteStore


@pytest.fixture
def used(home):
    """The default store, with a job in it."""
    with Client() as client:
        client.submit(["true"], name="old").wait()
    return home / "store.sqlite"


def refused(tmp_path, *options, **how):
    """The error of a `run` that has to fail without running anything."""
    err = cli("run", *options, "--", "touch", tmp_path / "ran", code=3, **how)[1]
    assert not (tmp_path / "ran").exists()
    return err


def test_a_full_disk(tmp_path):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        unavailable("no mount namespace in which to make a small disk")
    disk = tmp_path / "disk"
    disk.mkdir()
    fill = (
        'mount -t tmpfs -o size=256k none "$0" && "$1" -m pulsar_like.cli status; cat /dev/zero > "$0/all"; exec "$@"'
    )
    err = refused(tmp_path, program=["unshare", "-rm", "sh", "-c", fill, str(disk), *COMMAND], home=disk)
    assert f"The store {disk}/store.sqlite cannot be used" in err and "full" in err


def test_a_locked_store(used, tmp_path, monkeypatch):
    monkeypatch.setattr(SQLiteStore, "patience", 0)
    with closing(sqlite3.connect(used)) as other, Client() as client:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError, match="store.sqlite is locked by another process"):
            client.submit(["touch", tmp_path / "ran"])
        assert client.names() == ["old"] and not (tmp_path / "ran").exists()
        other.rollback()
        assert client.submit(["true"]).wait().state == "complete"


@pytest.mark.parametrize("damage", [lambda data: b"junk" * 2000, lambda data: data[:5000] + b"\xff" * len(data)])
def test_a_damaged_store_is_left_as_it_is(used, tmp_path, damage):
    damaged = damage(used.read_bytes())
    used.write_bytes(damaged)
    assert "store.sqlite is damaged" in refused(tmp_path)
    assert used.read_bytes() == damaged


def test_a_damaged_record(used):
    with closing(sqlite3.connect(used)) as db, db:
        db.execute("UPDATE subjobs SET data = substr(data, 1, 20)")
    assert "is damaged" in cli("status", "old", code=3)[1]


def test_another_programs_database_is_left_as_it_is(tmp_path):
    path = tmp_path / "theirs.db"
    with closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE jobs (x)")
    before = path.read_bytes()
    assert "another program's database" in refused(tmp_path, "--store", path)
    assert path.read_bytes() == before


def test_a_store_from_a_newer_version(store, tmp_path):
    with closing(open_store(store)) as opened:
        if "://" in store:
            opened._db.pulsar_like_store.update_one({}, {"$inc": {"version": 1}})
        else:
            opened._rows("PRAGMA user_version = 4")
    assert "written by a newer pulsar_like (format 4" in refused(tmp_path, "--store", store)


def test_a_copy_of_a_store_is_another_owner(used, tmp_path):
    with closing(open_store(used)) as original, closing(open_store(shutil.copy(used, tmp_path))) as copy:
        assert original.owner != copy.owner and original.jobs() == copy.jobs()
    assert used.stat().st_mode & 0o077 == 0


def test_no_password_is_shown(mongod, tmp_path):
    url = mongod.url().replace("//", "//me:hunter2@")
    err = refused(tmp_path, "--store", url)
    assert "Authentication failed" in err and "hunter2" not in err
    for unusable in (url.replace("hunter2", "hunter2/x"), url.replace("mongodb", "mongo"), url.replace("2@", "2@x@")):
        assert "hunter2" not in cli("status", "--store", unusable, code=2)[1]


def test_mongodb_that_is_down(mongod, tmp_path):
    down = type(mongod)(tmp_path)
    assert "MongoDB did not answer" in refused(tmp_path, "--store", down.url(serverSelectionTimeoutMS=200))


def test_without_pymongo(monkeypatch):
    monkeypatch.setitem(sys.modules, "pulsar_like.stores.mongo", None)
    with pytest.raises(ConfigurationError, match="`mongo` extra"):
        Client(store="mongodb://127.0.0.1:1/x")


@pytest.mark.parametrize(
    "fault",
    [
        {"closeConnection": True},
        {"errorCode": 10107},
        {"writeConcernError": {"code": 64, "errmsg": "waiting for replication timed out"}},
        {"blockConnection": True, "blockTimeMS": 1500},
    ],
    ids=["dropped", "not-primary", "unacknowledged", "lands-late"],
)
def test_mongodb_faults_run_each_subjob_once(mongod, mongo_url, tmp_path, fault):
    url = f"{mongo_url}&appName=faulty&retryWrites=false&socketTimeoutMS=1000"
    Client(store=mongo_url).close()
    with Client({"manager": {"type": "scripted"}}, store=url) as client:

        def inject(spec=None):
            data = {"failCommands": ["insert", "update"], "appName": "faulty", **fault}
            mongod.admin("configureFailPoint", "failCommand", mode={"times": 2}, data=data)

        client.manager().reject(inject)
        inject()
        try:
            report = client.submit([["sh", "-c", f"echo {n} >> {tmp_path}/ran"] for n in range(2)]).wait()
        finally:
            mongod.admin("configureFailPoint", "failCommand", mode="off")
    assert report.counts == {"complete": 2}
    assert sorted((tmp_path / "ran").read_text().split()) == ["0", "1"]


def test_a_callers_own_database_object_is_used_and_left_open(mongo_url):
    import pymongo

    with pymongo.MongoClient(mongo_url, tz_aware=True, w=0) as mongo:
        database = mongo.get_default_database()
        with Client(store=database) as client:
            assert client.submit(["true"], name="mine").wait().state == "complete"
        assert database.pulsar_like_named_jobs.find_one()["_id"] == "mine"
