"""`pulsar-like plug pulsar`, on a copy of the installed Pulsar that comes first on the path."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from pulsar_like import checking

FILE = "pulsar_like_htcondor.py"


@pytest.fixture
def managers(tmp_path, monkeypatch):
    installed = Path(find_spec("pulsar").origin).parent
    shutil.copytree(installed, tmp_path / "pulsar", ignore=shutil.ignore_patterns("__pycache__", "pulsar_like_*"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return tmp_path / "pulsar/managers"


def plug(*options):
    command = [sys.executable, "-m", "pulsar_like.cli", "plug", "pulsar", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stderr


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def known_to_pulsar():
    """The name of the class of each type."""
    code = (
        "import pulsar.manager_factory as f\nfor name, one in f._get_managers_dict().items(): print(name, one.__name__)"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    return dict(map(str.split, printed.splitlines()))


def test_it_is_repeatable_and_can_be_undone(managers):
    before, stock = contents(managers), known_to_pulsar()
    assert "queued_htcondor" not in stock
    assert plug()[0] == plug()[0] == 0
    assert contents(managers) == {**before, managers / FILE: (managers / FILE).read_bytes()}
    assert sorted(known_to_pulsar()) == sorted([*stock, "queued_htcondor"])
    assert plug("--undo")[0] == plug("--undo")[0] == 0
    assert contents(managers) == before


@pytest.mark.parametrize("options", [(), ("--undo",)])
def test_a_file_that_is_not_ours_is_left_alone(managers, options):
    (managers / FILE).write_text("# theirs\n")
    code, said = plug(*options)
    assert code == 2 and FILE in said
    assert (managers / FILE).read_text() == "# theirs\n"


def ship_their_own(managers):
    (managers / "queued_htcondor.py").write_text('class Theirs:\n    manager_type = "queued_htcondor"\n')


def test_a_pulsar_with_its_own_queued_htcondor_gets_ours_under_another_name(managers):
    ship_their_own(managers)
    before = contents(managers)
    code, said = plug()
    assert code == 2 and "of its own" in said and "--type" in said
    assert plug("--type", "queued_condor")[0] == plug("--type", "../a")[0] == 2
    assert contents(managers) == before
    assert plug("--type", "ours")[0] == plug("--type", "spare")[0] == 0
    known = known_to_pulsar()
    assert (known["queued_htcondor"], known["ours"]) == ("Theirs", "HTCondorQueueManager")
    assert plug("--undo", "--type", "spare")[0] == 0 and len(contents(managers)) == len(before) + 1
    assert plug("--undo")[0] == 0 and contents(managers) == before


def test_without_pulsar(managers):
    os.rename(managers, managers.with_name("gone"))
    code, said = plug()
    assert code == 2 and "not installed" in said


@pytest.fixture
def check(managers, monkeypatch):
    monkeypatch.syspath_prepend(managers.parents[1])
    monkeypatch.delitem(sys.modules, "pulsar", raising=False)
    return lambda kind: checking.check(
        {"staging_directory": "/srv", "manager": {"type": kind, "htcondor_client": "tools"}}
    )


@pytest.mark.parametrize("kind", ["queued_htcondor", "pulsar_like_htcondor"])
def test_check_says_that_pulsar_is_not_plugged(check, kind):
    (fault,) = check(kind).findings
    assert fault.level == "fault" and "pulsar-like plug pulsar" in fault.message and kind in fault.message
    assert plug("--type", kind)[0] == 0 and check(kind).findings == []


def test_check_follows_an_upgrade_that_brings_pulsars_own(check, managers):
    assert "has no type 'mine'" in check("mine").sections[0].findings[0].message
    plug()
    ship_their_own(managers)
    assert "may run either" in plug("--type", "mine")[1] and "may run either" in check("mine").findings[0].message
    plug("--undo", "--type", "queued_htcondor")
    assert check("mine").findings == [] and check("mine").sections[0].description
    assert "Pulsar's own HTCondor code" in check("queued_htcondor").sections[0].findings[0].message
