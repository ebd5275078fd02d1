"""Every format that has been released still opens whole. The samples were written by the release, and never change."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from pulsar_like import Client, JobSpec
from pulsar_like.htcondor import Engine, FileLedger

HERE = Path(__file__).parent
WORK = [
    JobSpec(["/bin/echo", "café"], cwd="/", env={"A": "b"}, stdout="/dev/null"),
    JobSpec(["/bin/false"], cwd="/"),
    JobSpec(["/bin/true"], cwd="/", settings={"requirements": "false"}),
    JobSpec(["/bin/true"], cwd="/absent"),
]
WORK_2 = [spec._replace(label=label) for spec, label in zip(WORK, "abcd", strict=True)]


def within(expected, found):
    """Later releases may add fields."""
    if isinstance(expected, dict):
        return all(within(value, found[key]) for key, value in expected.items())
    return (
        all(within(*pair) for pair in zip(expected, found, strict=True))
        if type(expected) is list
        else expected == found
    )


def load_sqlite(path, sample):
    with closing(sqlite3.connect(path)) as db:
        db.executescript((HERE / f"{sample}.sql").read_text())


def load_mongo(url, sample):
    from bson import json_util
    from pymongo import MongoClient

    with MongoClient(url) as mongo:
        for name, documents in json_util.loads((HERE / f"{sample}.json").read_text()).items():
            for document in documents:
                mongo.get_default_database()[name].insert_one(document)


def check_store(store, sample, work):
    expected, delivered = json.loads((HERE / f"{sample}.expected.json").read_text()), []
    with Client(store=store, on_outcome=delivered.append) as client:
        assert within(expected, client.job("sample").status().as_dict())
        assert within(expected, client.submit(work, name="sample").wait().as_dict())
        assert delivered == []
        assert client.submit(["true"]).wait().state == "complete"
        if work is WORK_2:
            assert client.job("next").detached and client.job("next").wait().state == "waiting"


@pytest.mark.parametrize(("version", "work"), [(1, WORK), (2, WORK_2)])
def test_sqlite(tmp_path, version, work):
    load_sqlite(tmp_path / "store", f"sqlite-{version}")
    check_store(tmp_path / "store", f"sqlite-{version}", work)
    with closing(sqlite3.connect(tmp_path / "store")) as db:  # This makes an earlier release refuse it.
        assert db.execute("PRAGMA user_version").fetchall() == [(3,)]


@pytest.mark.parametrize(("version", "work"), [(1, WORK), (2, WORK_2)])
def test_mongo(mongo_url, version, work):
    from pymongo import MongoClient

    load_mongo(mongo_url, f"mongo-{version}")
    check_store(mongo_url, f"mongo-{version}", work)
    with MongoClient(mongo_url) as mongo:
        assert mongo.get_default_database().pulsar_like_store.find_one()["version"] == 3


def test_a_large_job_of_format_2(store):
    """It has a summary, has been updated, and was interrupted."""
    if "://" in store:
        load_mongo(store, "mongo-2-large")
    else:
        load_sqlite(store, "sqlite-2-large")
    with Client(store=store) as client:
        job = client.job("large")
        assert job.counts == job.status().counts == {"failed": 1003, "complete": 2}
        assert (job["one"].state, job["last"].index, job["last"].interrupted) == ("complete", 1004, True)
        assert (job[2].failure, job[2].command) == ("exit_code", ["/a", "new"])
        assert job[2].stdout == f"{job.directory}/2.2.out"


def test_file_ledger_1(tmp_path):
    engine = Engine(FileLedger(shutil.copytree(HERE / "ledger-1", tmp_path / "ledger")))
    assert within(json.loads((HERE / "ledger-1.expected.json").read_text()), engine.status(["job"])["job"].as_dict())
