"""A slice of the simulation, and proof that it notices when a part of the protocol is taken out."""

import os
import subprocess
import sys

import pytest
import simulation
from simulation import clusters, engine, files, jobs, scripts
from simulation.schedule import RARE_EVENTS
from simulation.world import SCHEDD_FAULTS, STORE_FAULTS

from pulsar_like.htcondor import CANCELLED, Engine
from pulsar_like.htcondor.ledger import base
from pulsar_like.htcondor.schedd.lookup import Lookup
from pulsar_like.htcondor.submitfile import barrier
from pulsar_like.jobs import changes, earlier_outputs, fingerprints, staleness
from pulsar_like.stores import Subjob, stages

#: For each kind of schedule, how many are run at least, and what has to happen in them.
SLICES = {
    "engine": (200, {*SCHEDD_FAULTS, *STORE_FAULTS, *RARE_EVENTS, *engine.OPERATIONS, "late write", "launch_later"}),
    "scripts": (100, {*scripts.OPERATIONS, "delete directory", "crash", "lose_reply", "half made"}),
    "clusters": (100, {*clusters.OPERATIONS, "claim", "crash", "late request"}),
    "jobs": (100, {*jobs.OPERATIONS, *STORE_FAULTS, "crash", "lose_reply", "callback fails"}),
    "files": (30, {*files.EDITS, "dry run", "edit in flight", "crash", "half made"}),
}


@pytest.mark.parametrize("kind", simulation.KINDS)
def test_no_schedule_breaks_a_promise(tmp_path, kind):
    count, expected = SLICES[kind]
    for seed in range(10 * count):
        expected = expected.difference(simulation.run(seed, tmp_path, kind).happened)
        if seed >= count and not expected:
            break
    assert not expected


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


@pytest.mark.parametrize(
    ("kind", "seed"),
    [("scripts", 91912), ("jobs", 74250)],
    ids=["a rerun cannot read its earlier run's removal", "a job is forgotten during a poll"],
)
def test_a_rare_schedule_of_another_kind_breaks_no_promise(tmp_path, kind, seed):
    assert simulation.run(seed, tmp_path, kind).happened


def test_a_seed_replays_in_another_process(tmp_path):
    code = f"import simulation\nfor seed in range(10, 53): print(simulation.run(seed, {str(tmp_path)!r}).trace())"
    environment = dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path))
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], env=dict(environment, PYTHONHASHSEED=seed), text=True)
        for seed in "12"
    )
    assert first == second and "a.submit -> (1, " in first


def assert_breaks(rule, directory, kind="engine"):
    for seed in range(2000):
        try:
            simulation.run(seed, directory, kind)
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


def test_without_the_wait_for_a_detached_removal_a_rerun_script_runs_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(Engine, "_earlier_runs", lambda engine, job_ids: [])
    assert_breaks("two attempts at once", tmp_path, "scripts")


def test_if_a_row_that_was_cancelled_unsent_hands_on_no_history_an_attempt_is_lost(tmp_path, monkeypatch):
    with_successor = Subjob.with_successor

    def forgetting(row):
        attempt = row.attempt()
        is_cancelled_unsent = attempt.status.state == CANCELLED and not attempt.tag
        return with_successor(row.with_attempt(attempt._replace(earlier=())) if is_cancelled_unsent else row)

    monkeypatch.setattr(Subjob, "with_successor", forgetting)
    assert_breaks("attempt lost", tmp_path, "jobs")


def test_without_the_wait_for_a_replaced_attempt_a_row_runs_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(changes, "_is_at_rest", lambda attempt: True)
    assert_breaks("two attempts at once", tmp_path, "jobs")


def test_if_later_jobs_do_not_wait_again_a_stage_starts_early(tmp_path, monkeypatch):
    monkeypatch.setattr(changes, "_make_later_jobs_wait", lambda store, record: None)
    assert_breaks("stage started early", tmp_path, "jobs")


def test_if_only_a_rows_last_outcome_is_owed_a_callback_misses_one(tmp_path, monkeypatch):
    monkeypatch.setattr(stages.delivered, "__code__", _only_the_last_is_owed.__code__)
    assert_breaks("outcome not delivered", tmp_path, "jobs")


def _only_the_last_is_owed(attempt):
    return max(len(attempt.earlier), (attempt.notes or {}).get("delivered", 0))


def test_without_fingerprints_the_files_are_stale(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints.Fingerprints, "of_row", lambda *arguments, **options: '{"none":"0"}')
    assert_breaks("stale result", tmp_path, "files")


def test_if_every_change_counts_as_the_jobs_own_the_files_are_stale(tmp_path, monkeypatch):
    monkeypatch.setattr(staleness.Staleness, "reasons", lambda self, *arguments: self._reasons)
    assert_breaks("stale result", tmp_path, "files")


def test_if_earlier_outputs_stay_in_place_they_are_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(earlier_outputs, "_move", lambda source, target: None)
    assert_breaks("output lost", tmp_path, "files")
