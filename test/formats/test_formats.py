"""Every format that has been released still opens whole. The samples were written by the release, and never change."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from pulsar_like import Client, JobSpec
from pulsar_like.htcondor import Engine, FileLedger

HERE = Path(__file__).parent
WORK = [
    JobSpec(["/bin/echo", "café"], cwd="/", env={"A": "b"}, stdout="/dev/null"),
    JobSpec(["/bin/false"], cwd="/"),
    JobSpec(["/bin/true"], cwd="/", settings={"requirements": "false"}),
    JobSpec(["/bin/true"], cwd="/absent"),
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


def check_store(store, sample):
    expected, delivered = json.loads((HERE / f"{sample}.expected.json").read_text()), []
    with Client(store=store, on_outcome=delivered.append) as client:
        assert within(expected, client.job("sample").status().as_dict())
        assert within(expected, client.submit(WORK, name="sample").wait().as_dict())
        assert delivered == []
        assert client.submit(["true"]).wait().state == "complete"


def test_sqlite_1(tmp_path):
    with closing(sqlite3.connect(tmp_path / "store")) as db:
        db.executescript((HERE / "sqlite-1.sql").read_text())
    check_store(tmp_path / "store", "sqlite-1")


def test_mongo_1(mongo_url):
    from bson import json_util
    from pymongo import MongoClient

    with MongoClient(mongo_url) as mongo:
        for name, documents in json_util.loads((HERE / "mongo-1.json").read_text()).items():
            for document in documents:
                mongo.get_default_database()[name].insert_one(document)
    check_store(mongo_url, "mongo-1")


def test_file_ledger_1(tmp_path):
    engine = Engine(FileLedger(shutil.copytree(HERE / "ledger-1", tmp_path / "ledger")))
    assert within(json.loads((HERE / "ledger-1.expected.json").read_text()), engine.status(["job"])["job"].as_dict())
