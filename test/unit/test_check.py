"""What `check` finds without a pool."""

import contextlib
import json
import sqlite3

import pytest
from click.testing import CliRunner

from pulsar_like import checking
from pulsar_like.cli import main
from pulsar_like.stores import filesystems, open_store

LOCAL = {"manager": {"type": "local"}}


@pytest.mark.parametrize("options, notes", [("rw", 0), ("rw,nolock", 1)])
def test_a_store_on_nfs_is_no_fault_and_is_noted_only_without_locks(tmp_path, monkeypatch, home, options, notes):
    (tmp_path / "mounts").write_text(f"server:/x / nfs4 {options} 0 0\n")
    monkeypatch.setattr(filesystems, "MOUNTS", str(tmp_path / "mounts"))
    report = checking.check(LOCAL)
    assert report.worst == "note" and sum("locks do not reach" in one.message for one in report.findings) == notes
    assert not home.exists()


@pytest.mark.parametrize(
    "statement, level, words",
    [
        ("PRAGMA user_version = 1; ALTER TABLE named_jobs RENAME TO jobs", "note", "has format 1"),
        ("PRAGMA user_version = 99", "error", "newer pulsar_like"),
        ("PRAGMA application_id = 7", "error", "another program's"),
    ],
)
def test_the_store_is_tried_and_left_as_it_was(tmp_path, statement, level, words):
    path = tmp_path / "a store?.sqlite"
    open_store(path).close()
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(statement)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    finding = checking.check({**LOCAL, "store": str(path)}).findings[0]
    assert finding.level == level and words in finding.message
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("store, words", [("file", "not a database"), ("file/s.sqlite", "not a writable directory")])
def test_a_store_that_cannot_be_used(tmp_path, store, words):
    (tmp_path / "file").write_text("text " * 100)
    finding = checking.check({**LOCAL, "store": str(tmp_path / store)}).findings[0]
    assert finding.level == "error" and words in finding.message


def command(tmp_path, text, *options):
    (tmp_path / "c.yml").write_text(text)
    return CliRunner().invoke(main, ["check", "-c", str(tmp_path / "c.yml"), *options])


def test_every_unusable_section_is_named(tmp_path):
    text = "managers: {a: {type: queued_condor, request_memory: lots}, b: {type: locl}, c: {type: local, walltime: 1}}"
    result = command(tmp_path, text, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"]) == (2, False)
    a, b, c = (section["findings"][0] for section in report["sections"])
    assert a["level"] == b["level"] == c["level"] == "error"
    assert "c.yml: manager a: request_memory = 'lots'" in a["message"]
    assert "local?" in b["message"] and "request_walltime?" in c["message"]


def test_a_file_that_cannot_be_read(tmp_path):
    result = command(tmp_path, "managers: [", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"], report["findings"][0]["level"]) == (2, False, "error")
    assert "c.yml, line 1" in result.stderr and "c.yml, line 1" in report["findings"][0]["message"]


def test_no_file_and_no_pool(monkeypatch):
    monkeypatch.setattr("pulsar_like.managers.config._SYSTEM_FILES", ())
    result = CliRunner().invoke(main, ["check"])
    assert result.exit_code == 0
    assert "_default_ (local)" in result.stdout and "Nothing in this configuration leads to HTCondor" in result.stdout


def test_a_pulsar_that_has_only_its_default_manager():
    assert checking.check({"staging_directory": "/srv/staging"})[:2] == ("pulsar", [])


def test_a_key_for_yaml_anchors_does_not_make_a_file_pulsars(tmp_path):
    text = "x-common: &c {type: queued_condor, submit_log: /x}\nmanagers: {a: *c}"
    result = command(tmp_path, text, "--json")
    assert (result.exit_code, json.loads(result.stdout)["kind"]) == (2, "pulsar_like")
    assert checking.check({**LOCAL, "message_queue_url": "amqp://127.0.0.1"}).kind == "pulsar"


@pytest.mark.parametrize("runner, worst", [("absent", "error"), ("dynamic", "note")])
def test_a_galaxy_environment_needs_its_runner(runner, worst):
    assert checking.check({"runners": {}, "execution": {"environments": {"a": {"runner": runner}}}}).worst == worst
