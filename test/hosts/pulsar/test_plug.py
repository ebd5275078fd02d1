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
    shutil.copytree(installed, tmp_path / "pulsar", ignore=shutil.ignore_patterns("__pycache__", FILE))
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
    code = "from pulsar.manager_factory import _get_managers_dict as known; print(*known())"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()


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


def test_a_pulsar_with_its_own_queued_htcondor_is_left_alone(managers):
    (managers / "queued_htcondor.py").write_text('class Theirs:\n    manager_type = "queued_htcondor"\n')
    before = contents(managers)
    code, said = plug()
    assert code == 2 and "of its own" in said
    assert contents(managers) == before


def test_without_pulsar(managers):
    os.rename(managers, managers.with_name("gone"))
    code, said = plug()
    assert code == 2 and "not installed" in said


def test_check_says_that_pulsar_is_not_plugged(managers, monkeypatch):
    monkeypatch.syspath_prepend(managers.parents[1])
    monkeypatch.delitem(sys.modules, "pulsar", raising=False)
    app = {"staging_directory": "/srv/staging", "manager": {"type": "queued_htcondor", "htcondor_client": "tools"}}
    (fault,) = checking.check(app).findings
    assert fault.level == "fault" and "pulsar-like plug pulsar" in fault.message
    assert plug()[0] == 0 and checking.check(app).findings == []
