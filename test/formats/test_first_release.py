"""A program that was written against the first release keeps working."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.interface import breaks, interface

HERE = Path(__file__).parent
RECORDED = json.loads((HERE / "interface-1.json").read_text())
PROGRAM, SERVICE = HERE / "first_release_program.py", HERE / "first_release_service.py"
#: The breaks for which the changelog has an upgrade step.
ANNOUNCED = ["names pulsar_like.htcondor Engine: clock is gone"]
ALIASES = {"pulsar_like": "top", "pulsar_like.htcondor": "h"}


def run(program, argument, directory):
    environment = {**os.environ, "PYTHONPATH": os.environ.get("PYTHONPATH", str(HERE.parents[1]))}
    subprocess.run([sys.executable, program, argument], cwd=directory, env=environment, check=True)


def test_todays_signatures_fields_commands_and_settings_are_compatible():
    assert list(breaks(RECORDED, interface())) == ANNOUNCED


@pytest.mark.parametrize(
    "old, new",
    [
        ('"abandon"', '"give_up"'),
        ('"keep_going": "POSITIONAL_OR_KEYWORD True"', '"keep_going": "POSITIONAL_OR_KEYWORD False"'),
        ('"keep_going": "POSITIONAL_OR_KEYWORD True"', '"keep_going": "KEYWORD_ONLY True"'),
        ('"lenient": "KEYWORD_ONLY False"', '"lenient": "KEYWORD_ONLY False", "more": "KEYWORD_ONLY required"'),
        ('["cpu_seconds", "wall_seconds"', '["cpu_time", "wall_seconds"'),
        ('"ValueError", ', ""),
        ('"abstract": ["read"', '"abstract": ["erase", "read"'),
        ('"--each"', '"--every"'),
        ('"max_held_count": {"value": 3}', '"max_held_count": {"value": 4}'),
    ],
)
def test_the_comparison_notices_each_kind_of_break(old, new):
    assert list(breaks(RECORDED, json.loads(json.dumps(RECORDED).replace(old, new))))


def test_the_programs_use_every_name_that_needs_no_host():
    used = set(re.findall(r"(?=\b(\w+\.\w+))", PROGRAM.read_text() + SERVICE.read_text()))
    packages = {name: names for name, names in RECORDED["names"].items() if not name.endswith(".py")}
    wanted = {f"{ALIASES.get(p, p.rpartition('.')[2])}.{name}" for p, names in packages.items() for name in names}
    assert len(wanted) > 80 and wanted - used == set()


def test_the_program_runs(tmp_path):
    run(PROGRAM, HERE.parent / "event-logs/exit3.log", tmp_path)


def test_the_service_runs(pool, mongo_url, tmp_path):
    run(SERVICE, mongo_url, tmp_path)
