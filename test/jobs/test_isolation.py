"""Trouble stays with the job, the manager or the record that has it, and a store that is taken away is noticed."""

import json
import os
import shutil
import sqlite3
import threading
from contextlib import closing

import pytest
from support import until_file, wait_for
from support.commands import cli

from pulsar_like import Client, JobSpec, PulsarLikeError, ScheddError, StoreError
from pulsar_like.managers.local import LocalManager

LOCAL = {"manager": {"type": "local", "num_concurrent_jobs": 4}}


def rewrite(store, table, key, change):
    """Apply `change` to the JSON text of a job, an attempt or a job's specs, as another program would."""
    if "://" in store:
        from pymongo import MongoClient

        with MongoClient(store) as mongo:
            db, field = mongo.get_default_database(), "data"
            collection, wanted = db[f"pulsar_like_{table}"], {"uid" if table == "specs" else "_id": key}
            if table == "specs" and not collection.find_one(wanted):  # A small job's are in its own document.
                collection, field = db.pulsar_like_jobs, "specs"
            found = collection.find_one(wanted)
            collection.update_one({"_id": found["_id"]}, {"$set": {field: change(found[field])}})
            return found[field]
    column = {"jobs": "name", "attempts": "job_id", "specs": "uid"}[table]
    with closing(sqlite3.connect(store)) as db, db:
        [(data,)] = db.execute(f"SELECT data FROM {table} WHERE {column} = ?", [key])
        db.execute(f"UPDATE {table} SET data = ? WHERE {column} = ?", [change(data), key])
    return data


def read(store, table, key):
    return json.loads(rewrite(store, table, key, str))


@pytest.mark.parametrize("table", ["jobs", "attempts", "specs"])
def test_one_damaged_record_costs_its_own_job_alone(store, table):
    with pytest.raises(ScheddError), Client({"manager": {"type": "scripted"}}, store=store) as client:
        client.submit(["true"], name="bad").wait()
        client.manager().outage()
        client.submit(["true"], name="good")
    uid = read(store, "jobs", "bad")["uid"]
    rewrite(store, table, {"jobs": "bad", "attempts": f"{uid}.0", "specs": uid}[table], lambda data: data[:20])
    with Client(LOCAL, store=store) as client:
        assert sorted(client.names()) == ["bad", "good"]
        assert len(client.reconcile().problems) == (table != "specs")
        assert client.job("good").wait().state == "complete"
        for call in (lambda: client.job("bad").status(), lambda: client.job("bad").wait()):
            with pytest.raises(StoreError, match="is damaged"):
                call()
        client.forget("bad", force=True)
        assert client.submit(["true"], name="bad").wait().state == "complete"


def test_fields_of_a_later_release_survive_a_rewrite(store):
    with Client(LOCAL, store=store) as client:
        client.submit([["true"], ["false"]], name="job").wait()
    uid = read(store, "jobs", "job")["uid"]
    for table, key in (("jobs", "job"), ("specs", uid), ("attempts", f"{uid}.1")):
        rewrite(store, table, key, lambda data: data.replace("{", '{"colour":"red",', 1))
    with Client(LOCAL, store=store) as client:
        assert client.job("job").retry() == [1] and client.job("job").wait().subjobs[1].attempt == 2
        assert read(store, "attempts", f"{uid}.1")["colour"] == "red"
        assert client.submit([["true"], ["echo"]], name="job", update=True).wait().state == "complete"
    record = read(store, "jobs", "job")
    assert record["colour"] == read(store, "specs", f"{uid}.{record['generation']}")[0]["colour"] == "red"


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
        if threading.current_thread().name.startswith("pulsar_like watcher") or method == "launch":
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


def test_cancel_and_forget_with_a_manager_that_can_only_drain_everything(monkeypatch):
    def drain(self, timeout=30.0):
        raise ScheddError("Another job may still be in the queue")

    monkeypatch.setattr(LocalManager, "drain", drain)
    with Client(LOCAL) as client:
        job = client.submit(["sleep", "1000"])
        assert job.cancel().state == "cancelled"
        job.forget()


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
    monkeypatch.setattr("pulsar_like.jobs.callbacks.SEARCH_SECONDS", 0)
    with Client(LOCAL, store=url, on_outcome=on_outcome) as client:
        job = client.submit([["true"]] * 12)
        wait_for(lambda: job.state == "complete")
        # The search for other clients' jobs is to meet a server that is not yet the primary again, too.
        jobs = f"{mongo_url.partition('?')[0].rpartition('/')[2]}.pulsar_like_jobs"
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


def test_a_store_that_was_cut_to_nothing_is_refused_and_one_that_was_deleted_is_mentioned(home, tmp_path):
    Client(LOCAL).close()
    os.truncate(home / "store.sqlite", 0)
    assert "cut to 0 bytes" in cli("run", "touch", tmp_path / "ran", code=3)[1]
    assert not (tmp_path / "ran").exists()
    os.unlink(home / "store.sqlite")
    assert "has been deleted, so a new one is begun" in cli("status")[1]


def test_an_empty_file_becomes_a_store_with_a_warning(tmp_path, caplog):
    (tmp_path / "empty").touch()
    Client(LOCAL, store=tmp_path / "empty").close()
    assert "is an empty file" in caplog.text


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
