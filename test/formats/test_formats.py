"""Every format that has been released still opens whole. The samples were written by the release, and never change."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from pulsar_like import Client, JobSpec
from pulsar_like.htcondor import Engine, FileLedger
from pulsar_like.htcondor.testing import FakeSchedd

HERE = Path(__file__).parent
WORK = [
    JobSpec(["/bin/echo", "café"], cwd="/", env={"A": "b"}, stdout="/dev/null"),
    JobSpec(["/bin/false"], cwd="/"),
    JobSpec(["/bin/true"], cwd="/", settings={"requirements": "false"}),
    JobSpec(["/bin/true"], cwd="/absent"),
]
WORK_2 = [spec._replace(label=label) for spec, label in zip(WORK, "abcd", strict=True)]
SAMPLE_DIRECTORY = "/srv/sample"
SCRIPT = '#!/bin/sh\ncp in out\nexit "$1"\n'


def work_3(directory):
    return [
        JobSpec(["./run.sh", "0"], str(directory), {"A": "café"}, inputs=["in"], outputs=["out"], label="a"),
        JobSpec(["/bin/false"], "/", label="b"),
        JobSpec(["/bin/true"], "/", settings={"requirements": "false"}, label="c"),
    ]


def within(expected, found):
    """Later releases may add fields."""
    if isinstance(expected, dict):
        return all(within(value, found[key]) for key, value in expected.items())
    return (
        all(within(*pair) for pair in zip(expected, found, strict=True))
        if type(expected) is list
        else expected == found
    )


def text_of(name, directory):
    return (HERE / name).read_text().replace(SAMPLE_DIRECTORY, str(directory))


def load_sqlite(path, sample, directory=SAMPLE_DIRECTORY):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(text_of(f"{sample}.sql", directory))


def load_mongo(url, sample, directory=SAMPLE_DIRECTORY):
    from bson import json_util
    from pymongo import MongoClient

    with MongoClient(url) as mongo:
        for name, documents in json_util.loads(text_of(f"{sample}.json", directory)).items():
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


def test_format_3(store, tmp_path):
    """Its job `sample` has been updated: a row has run again, one was dropped, and two are new."""
    sample, load = ("mongo-3", load_mongo) if "://" in store else ("sqlite-3", load_sqlite)
    load(store, sample, tmp_path)
    (tmp_path / "run.sh").write_text(SCRIPT)
    for name in ("in", "out"):
        (tmp_path / name).write_text("reads")
    config, delivered = {"manager": {"type": "queued_htcondor", "htcondor_config": os.devnull}}, []

    def due():
        return [row.label for row in client.dry_run(work_3(tmp_path), name="sample") if row.job == "sample"]

    with FakeSchedd(), Client(config, store=store, on_outcome=delivered.append) as client:
        expected = json.loads(text_of(f"{sample}.expected.json", tmp_path))
        os.makedirs(expected["subjobs"][0]["set_aside"])
        assert within(expected, client.job("sample").wait().as_dict())
        assert client.submit(JobSpec(["/bin/false"], "/"), name="plain").ran_nothing
        assert client.job("next").wait().state == "waiting"
        assert due() == ["b"]
        (tmp_path / "in").write_text("other reads")
        assert due() == ["a", "b"]
    assert delivered == []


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
