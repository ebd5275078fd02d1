"""A slice of the simulation, and proof that it notices when a part of the protocol is taken out."""

import os
import subprocess
import sys

import pytest
import simulation
from simulation.schedule import RARE_EVENTS
from simulation.world import SCHEDD_FAULTS, STORE_FAULTS

from pulsar_like.htcondor.ledger import base
from pulsar_like.htcondor.schedd.lookup import Lookup
from pulsar_like.htcondor.submitfile import barrier


def test_no_schedule_breaks_a_promise(tmp_path):
    happened = {name for seed in range(200) for name in simulation.run(seed, tmp_path, "engine").happened}
    others = ("late request", "late write", "launch_later")
    assert happened >= {*SCHEDD_FAULTS, *STORE_FAULTS, *RARE_EVENTS, *others}


#: Rare schedules that have each shown a fault. They replay the same race only while the simulation draws alike.
RARE = {
    76919: "a retry replaces an intent with one that names no schedd",
    4544: "another submitter retags a deferred job, and dies",
    78211: "the same, without spooling",
    39243: "a slow launch hands the monitor an earlier attempt's outcome",
    60823: "the same, after a cancel",
}


@pytest.mark.parametrize("seed", RARE, ids=RARE.values())
def test_a_rare_schedule_breaks_no_promise(tmp_path, seed):
    assert simulation.run(seed, tmp_path, "engine").happened


def test_a_seed_replays_in_another_process(tmp_path):
    code = f"import simulation\nfor seed in range(30): print(simulation.run(seed, {str(tmp_path)!r}).trace())"
    environment = dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path))
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], env=dict(environment, PYTHONHASHSEED=seed), text=True)
        for seed in "12"
    )
    assert first == second and "a.submit -> (1, " in first


def assert_breaks(rule, directory):
    for seed in range(500):
        try:
            simulation.run(seed, directory, "engine")
        except simulation.Violation as violation:
            if violation.rule == rule:
                return
    pytest.fail(f"No schedule showed: {rule}")


def test_without_the_barrier_a_job_starts_unrecorded(tmp_path, monkeypatch):
    monkeypatch.setattr(barrier.with_barrier, "__code__", (lambda commands, spool=False: dict(commands)).__code__)
    assert_breaks("unrecorded start", tmp_path)


def test_without_the_conditional_write_ids_and_outcomes_are_overwritten(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "applies", lambda old, stored: True)
    assert_breaks("id changed", tmp_path)
    assert_breaks("final state changed", tmp_path)


def test_without_the_lookup_by_tag_a_job_that_the_schedd_accepted_is_failed(tmp_path, monkeypatch):
    monkeypatch.setattr(Lookup, "find", lambda *arguments, **options: {})
    assert_breaks("accepted job not adopted", tmp_path)
