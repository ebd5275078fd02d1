"""Trouble stays with the job, the manager or the record that has it, and a store that is taken away is noticed."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support import until_file, wait_for
from support.commands import cli

from pulsar_like import Client, JobSpec, PulsarLikeError, ScheddError, StoreError
from pulsar_like.managers.local import LocalManager
from pulsar_like.stores import open_store
from pulsar_like.stores.peek import peek

LOCAL = {"manager": {"type": "local", "num_concurrent_jobs": 4}}


def rewrite(store, part, key, change):
    """Apply `change` to the JSON text of a job, an attempt or a spec, as another program would."""
    table, column = {"job": ("named_jobs", "data"), "attempt": ("subjobs", "data"), "spec": ("subjobs", "spec")}[part]
    if "://" in store:
        from pymongo import MongoClient

        with MongoClient(store) as mongo:
            collection = mongo.get_default_database()[f"pulsar_like_{table}"]
            data = collection.find_one({"_id": key})[column]
            collection.update_one({"_id": key}, {"$set": {column: change(data)}})
            return data
    where = "name = ?" if part == "job" else "key = ?"
    with closing(sqlite3.connect(store)) as db, db:
        [(data,)] = db.execute(f"SELECT {column} FROM {table} WHERE {where}", [key])
        db.execute(f"UPDATE {table} SET {column} = ? WHERE {where}", [change(data), key])
    return data


def read(store, part, key):
    return json.loads(rewrite(store, part, key, str))


@pytest.mark.parametrize("part", ["job", "attempt", "spec"])
def test_one_damaged_record_costs_its_own_job_alone(store, part):
    with pytest.raises(ScheddError), Client({"manager": {"type": "scripted"}}, store=store) as client:
        client.submit(["true"], name="bad").wait()
        client.manager().outage()
        client.submit(["true"], name="good")
    rewrite(store, part, "bad" if part == "job" else f"{read(store, 'job', 'bad')['uid']}.0", lambda data: data[:20])
    with Client(LOCAL, store=store) as client:
        assert sorted(client.names()) == ["bad", "good"]
        assert len(client.reconcile().problems) == 1
        assert client.job("good").wait().state == "complete"
        for call in (lambda: client.job("bad").status(), lambda: client.job("bad").wait()):
            with pytest.raises(StoreError, match="is damaged"):
                call()
        client.forget("bad", force=True)
        assert client.submit(["true"], name="bad").wait().state == "complete"


def test_a_job_that_has_lost_a_subjob_is_not_taken_for_complete(home):
    with Client(LOCAL) as client:
        job = client.submit([["true"], ["false"]])
        job.wait()
        with closing(sqlite3.connect(home / "store.sqlite")) as db, db:
            db.execute("DELETE FROM subjobs WHERE position = 1")
        for call in (job.wait, job.status, lambda: job.counts):
            with pytest.raises(StoreError, match="has lost subjobs"):
                call()


def test_fields_of_a_later_release_survive_a_rewrite(store):
    with Client(LOCAL, store=store) as client:
        client.submit([["true"], ["false"]], name="job").wait()
    uid = read(store, "job", "job")["uid"]
    for part, key in (("job", "job"), ("spec", f"{uid}.0"), ("attempt", f"{uid}.1")):
        rewrite(store, part, key, lambda data: data.replace("{", '{"colour":"red",', 1))
    with Client(LOCAL, store=store) as client:
        assert client.job("job").retry() == [1] and client.job("job").wait().subjobs[1].attempt == 2
        assert read(store, "attempt", f"{uid}.1")["colour"] == "red"
        work = [JobSpec(["true"], label="first"), ["echo"]]
        assert client.submit(work, name="job", update=True).wait().state == "complete"
    assert read(store, "job", "job")["colour"] == read(store, "spec", f"{uid}.0")["colour"] == "red"


def test_a_slow_read_of_one_job_holds_up_no_other(store, monkeypatch):
    began, may_end = threading.Event(), threading.Event()
    with closing(open_store(store)) as opened, Client(LOCAL, store=opened) as client, ThreadPoolExecutor() as threads:
        slow, subjobs = client.submit(["true"], name="slow"), opened.subjobs
        slow.wait()

        def stalling(uid, positions):
            if uid == opened.uid_of("slow"):
                began.set()
                may_end.wait()
            return subjobs(uid, positions)

        monkeypatch.setattr(opened, "subjobs", stalling)
        waited = threads.submit(slow.wait)
        began.wait()
        try:
            assert client.submit([["true"]] * 3, batch_size=1).wait(timeout=60).state == "complete"
        finally:
            may_end.set()
        assert waited.result().state == "complete"


def test_a_managers_error_stays_with_the_job_that_causes_it(tmp_path, monkeypatch):
    status, cursed = LocalManager.status, []

    def failing(self, job_ids):
        job_ids = list(job_ids)
        if self.name == "broken" and cursed or set(cursed) & {job_id.partition(".")[0] for job_id in job_ids}:
            raise OSError("out of order")
        return status(self, job_ids)

    monkeypatch.setattr(LocalManager, "status", failing)
    with Client({"managers": dict.fromkeys(("fine", "broken"), LOCAL["manager"])}) as client:
        work = ["sh", "-c", until_file(tmp_path / "go")]
        good, *bad = jobs = [client.submit(work, manager=name) for name in ("fine", "fine", "broken")]
        cursed.append(os.path.basename(os.path.dirname([job.wait_submitted() for job in jobs][1].subjobs[0].stdout)))
        for job in bad:
            with pytest.raises(OSError, match="out of order"):
                job.wait()
        with pytest.raises(TimeoutError):
            good.wait(timeout=0.6)
        cursed.clear()
        (tmp_path / "go").touch()
        assert [job.wait().state for job in jobs] == ["complete"] * 3


@pytest.mark.parametrize("method", ["launch", "status"])
def test_the_background_threads_survive_anything_that_a_manager_raises(tmp_path, monkeypatch, method):
    real = getattr(LocalManager, method)

    def exiting(*arguments):
        if threading.current_thread().name.startswith("pulsar_like poller") or method == "launch":
            raise SystemExit
        return real(*arguments)

    client = Client(LOCAL)
    try:
        with monkeypatch.context() as patch, pytest.raises(PulsarLikeError, match="SystemExit"):
            patch.setattr(LocalManager, method, exiting)
            client.submit(["sh", "-c", until_file(tmp_path / "go")], name="job").wait(timeout=60)
        (tmp_path / "go").touch()
        assert client.job("job").wait(timeout=30).state == "complete"
    finally:
        client.close(wait=False)


def test_another_jobs_pool_does_not_stop_cancel_forget_or_recover(pool):
    never = {"requirements": "false"}
    with Client(LOCAL) as other, Client({"manager": {"outage_grace": 0}}) as client:
        other.submit(["sleep", "1000"], name="local").wait_submitted()
        healthy = client.submit(JobSpec(["true"], settings=never), name="healthy")
        astray = client.submit(JobSpec(["true"], settings={"htcondor_schedd": "misspelt"}))
        with pytest.raises(ScheddError):
            astray.wait_submitted()
        healthy.wait_submitted()
        try:
            astray.cancel(timeout=0)
        except ScheddError as error:
            assert "removal stays owed" in str(error)
        assert [status.state for status in client.manager().recover().values() if not status.final] == ["queued"]
        assert healthy.cancel(timeout=20).state == "cancelled"
        healthy.forget()


def test_closing_delivers_what_has_ended_after_a_step_down(mongod, mongo_url, monkeypatch):
    seen, may_go_on = [], threading.Event()

    def on_outcome(result):
        may_go_on.wait(60)
        seen.append(result.index)

    url = f"{mongo_url}&serverSelectionTimeoutMS=300&retryReads=false"
    monkeypatch.setattr("pulsar_like.jobs.loop.SEARCH_SECONDS", 0)
    with Client(LOCAL, store=url, on_outcome=on_outcome) as client:
        job = client.submit([["true"]] * 12)
        wait_for(lambda: job.state == "complete")
        # The search for other clients' jobs is to meet a server that is not yet the primary again, too.
        jobs = f"{mongo_url.partition('?')[0].rpartition('/')[2]}.pulsar_like_named_jobs"
        failing = {"failCommands": ["find"], "errorCode": 10107, "namespace": jobs}
        mongod.admin("replSetStepDown", 1, force=True)
        mongod.admin("configureFailPoint", "failCommand", mode={"times": 2}, data=failing)
        may_go_on.set()
    mongod.admin("configureFailPoint", "failCommand", mode="off")
    assert sorted(seen) == list(range(12))


def test_closing_delivers_what_another_process_has_ended(store):
    seen = []
    with Client(LOCAL, store=store) as other, Client(LOCAL, store=store, on_outcome=seen.append) as client:
        job = other.submit(["sleep", "1000"], name="job")
        job.wait_submitted()
        client.job("job").wait_submitted()
        other.manager().kill([os.path.basename(os.path.dirname(job.status().subjobs[0].stdout)) + ".0"])
    assert [result.state for result in seen] == ["cancelled"]


@pytest.mark.parametrize("size", [0, 1, 100])
def test_a_store_that_was_cut_or_deleted_is_refused(home, tmp_path, size):
    Client(LOCAL).close()
    os.truncate(home / "store.sqlite", size)
    assert f"cut to {size} bytes" in cli("run", "touch", tmp_path / "ran", code=3)[1]
    assert not (tmp_path / "ran").exists()
    os.unlink(home / "store.sqlite")
    assert f"delete {home}/store.sqlite.lock" in cli("run", "touch", tmp_path / "ran", code=3)[1]
    assert not (tmp_path / "ran").exists() and not (home / "store.sqlite").exists()
    with pytest.raises(StoreError, match="has been deleted"):
        peek(str(home / "store.sqlite"))
    os.unlink(home / "store.sqlite.lock")
    with Client(LOCAL) as client:
        assert client.names() == []


def test_an_empty_file_becomes_a_store(tmp_path):
    (tmp_path / "empty").touch()
    with Client(LOCAL, store=tmp_path / "empty") as client:
        assert client.names() == []


def test_no_commit_or_checkpoint_begins_while_another_process_writes(home, monkeypatch):
    """In SQLite before 3.51.3, a checkpoint that overlaps another connection's commit can lose that commit."""
    hold = (
        "import fcntl, sys; lock = open(sys.argv[1], 'a'); fcntl.lockf(lock, fcntl.LOCK_EX); print(); sys.stdin.read()"
    )
    with closing(open_store(home / "store.sqlite")) as store:
        store.patience = 0
        command = [sys.executable, "-uc", hold, home / "store.sqlite.lock"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
            other.stdout.readline()
            assert store.jobs() == []
            with pytest.raises(StoreError, match="locked by another process"):
                store.beat("me")
        store.beat("me")


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda other, path: os.unlink(path), "deleted or moved"),
        (lambda other, path: os.truncate(path, 0), "cut to 0 bytes"),
        (os.replace, "replaced"),
        (shutil.copyfile, "replaced|cut to 0 bytes|damaged"),
    ],
    ids=["deleted", "cut", "renamed-over", "copied-over"],
)
def test_a_store_that_is_taken_away_while_in_use(home, tmp_path, harm, words):
    Client(LOCAL, store=tmp_path / "other").close()
    with pytest.raises(StoreError, match=words), Client(LOCAL) as client:
        job = client.submit(["sleep", "1000"])
        wait_for(lambda: job.state == "running")
        harm(tmp_path / "other", home / "store.sqlite")
        job.wait(timeout=60)


@pytest.mark.parametrize("kind", ["sender", "local"])
def test_a_job_ends_although_a_worker_could_not_be_started(kind, monkeypatch):
    start, refused = threading.Thread.start, []

    def start_or_refuse(thread):
        if thread.name.startswith(f"pulsar_like {kind}") and not refused:
            refused.append(thread)
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_or_refuse)
    with Client(LOCAL) as client:
        assert client.submit(["true"]).wait(timeout=90).state == "complete"
    assert refused
