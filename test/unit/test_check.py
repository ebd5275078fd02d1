"""What `check` finds without a pool."""

import json

import pytest
from click.testing import CliRunner

from pulsar_like import checking
from pulsar_like.checking import review
from pulsar_like.cli import main

LOCAL = {"manager": {"type": "local"}}


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Give `check` a table of mounts, as Linux writes it."""

    def write(*mounts):
        lines = (f"server:/x {str(point).replace(' ', chr(92) + '040')} {kind} rw 0 0\n" for point, kind in mounts)
        (tmp_path / "mounts").write_text("/dev/sda1 / ext4 rw 0 0\n" + "".join(lines))
        monkeypatch.setattr(review, "MOUNTS", str(tmp_path / "mounts"))

    return write


def test_the_default_store_on_a_network_filesystem(mount, home):
    mount((home.parent, "nfs4"))
    report = checking.check(LOCAL)
    assert report.worst == "fault"
    assert f"{home}/store.sqlite is on a network filesystem (nfs4)" in report.findings[0].message


@pytest.mark.parametrize(
    "store, worst",
    [
        ("a share/s.sqlite", "fault"),
        ("link/s.sqlite", "fault"),
        ("a share/disk/s.sqlite", "note"),
        ("a share2/s.sqlite", "note"),
    ],
)
def test_the_deepest_mount_decides(mount, tmp_path, store, worst):
    mount((tmp_path / "a share/disk", "xfs"), (tmp_path / "a share", "lustre"))
    (tmp_path / "link").symlink_to(tmp_path / "a share")
    assert checking.check({**LOCAL, "store": str(tmp_path / store)}).worst == worst


@pytest.mark.parametrize("other", [{"store": "mongodb://127.0.0.1/jobs"}, {"staging_directory": "/srv/staging"}])
def test_no_sqlite_store_no_fault(mount, other):
    mount(("/", "nfs"))
    assert checking.check({**LOCAL, **other}).worst == "note"


def command(tmp_path, text, *options):
    (tmp_path / "c.yml").write_text(text)
    return CliRunner().invoke(main, ["check", "-c", str(tmp_path / "c.yml"), *options])


def test_every_unusable_section_is_named(tmp_path):
    text = "managers: {a: {type: queued_condor, request_memory: lots}, b: {type: locl}, c: {type: local, walltime: 1}}"
    result = command(tmp_path, text, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"]) == (2, False)
    a, b, c = (section["findings"][0] for section in report["sections"])
    assert a["level"] == b["level"] == "error" and c["level"] == "fault"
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
