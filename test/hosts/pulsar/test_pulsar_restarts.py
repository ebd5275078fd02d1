"""A real Pulsar server that is killed, stopped, or switched from `queued_condor`."""

import contextlib
import threading

import pytest
import requests
from hosts.pulsar_server import Pulsar
from hosts.scenarios import QUICK, SCENARIOS, Trial
from hosts.server import assert_right, stall_at
from support import pools, wait_for

OURS = {"_default_": {"type": "queued_htcondor", **QUICK}}
BY_NAME = {scenario.name: scenario for scenario in SCENARIOS}


@pytest.fixture
def pulsar(plug, pool, tmp_path):
    with Pulsar(tmp_path / "pulsar", pool) as server:
        yield server


def add(pulsar, name, scenario, settings):
    trial = Trial(BY_NAME[scenario], pulsar.pool, pulsar.directory / name)
    pulsar.add(name, trial.line, {**trial.settings, **settings})
    return trial


def submit_until_stalled(pulsar, name, point):
    def submit():
        with contextlib.suppress(requests.ConnectionError):
            pulsar.submit(name)

    threading.Thread(target=submit).start()
    pulsar.await_stall(point)


def test_scenario_host_killed(pulsar):
    """At each point of a launch. One job is sent again, as by a broker, and the others are not."""
    pulsar.start(OURS, stalling=True)
    trials = {point: add(pulsar, point, "host_killed", stall_at(point)) for point in ("intent", "submit", "start")}
    for point in trials:
        submit_until_stalled(pulsar, point, point)
    pulsar.kill()
    assert not list(pulsar.directory.glob("staging/*/external_id"))
    pulsar.start(OURS)
    pulsar.send("submit")
    for point, trial in trials.items():
        assert_right(pulsar, trial, pulsar.outcome(point))


def test_a_repeated_launch_adopts_and_kill_finds_a_job_whose_id_was_never_saved(pulsar):
    """Both arrive while the first launch is still under way, so that no recovery at start-up can help."""
    pulsar.start(OURS, stalling=True)
    repeated = add(pulsar, "repeated", "log_deleted", stall_at("start"))
    killed = add(pulsar, "killed", "removed", stall_at("submit"))
    submit_until_stalled(pulsar, "repeated", "start")
    submit_until_stalled(pulsar, "killed", "submit")
    script = pulsar.directory / "staging/repeated/command.sh"
    first, written = repeated.external_id(), script.read_text()

    pulsar.add("repeated", "echo another command", repeated.settings)
    pulsar.send("repeated")
    wait_for(lambda: pulsar.state("repeated") == "running")
    assert (repeated.external_id(), script.read_text()) == (first, written)

    assert killed.queue() and not (pulsar.directory / "staging/killed/external_id").exists()
    pulsar.cancel("killed")
    pools.assert_empty(pulsar.pool, killed.constraint)
    assert not killed.starts()


def test_jobs_that_queued_condor_left_in_flight_are_picked_up(pulsar):
    pulsar.start({"_default_": {"type": "queued_condor", "submit_getenv": "PATH"}})
    ignored_then = {"max_held_count": "many"}
    trials = {name: add(pulsar, name, name, ignored_then) for name in ("exit_3", "memory", "removed")}
    running, cancelled = (add(pulsar, name, "sigkill", {}) for name in ("running", "cancelled"))
    for name in (*trials, "running", "cancelled"):
        pulsar.submit(name)
    wait_for(lambda: running.starts() and cancelled.starts())
    pulsar.stop()
    trials["removed"].disturb()

    pulsar.start(OURS)
    assert pulsar.state("running") == "running"
    running.finish()
    pulsar.cancel("cancelled")
    for name, trial in trials.items():
        assert_right(pulsar, trial, pulsar.outcome(name))
    assert pulsar.outcome("running").ok and pulsar.state("cancelled") == "cancelled"
    pools.assert_empty(pulsar.pool)


def test_a_removal_outlives_the_jobs_directory_and_the_server(pulsar):
    managers = {"_default_": {**OURS["_default_"], "htcondor_timeout": 5}}
    pulsar.start(managers)
    trial = add(pulsar, "job", "exit_0", {"requirements": "false"})
    pulsar.submit("job")
    wait_for(lambda: trial.queue() and not pools.closed(pulsar.pool))
    with pools.paused(pulsar.pool.pid("schedd")):
        pulsar.clean("job")
        pulsar.kill()
    assert trial.queue() and not (pulsar.directory / "staging/job").exists()
    pulsar.start(managers)
    pools.assert_empty(pulsar.pool)
    wait_for(lambda: not list(pulsar.directory.glob("persisted/*-removals/*")))


def test_jobs_whose_records_are_damaged_while_pulsar_is_down_fail_and_leave_the_queue(pulsar):
    """One is found by the id that Pulsar has saved, and the other by what is left of its record."""
    pulsar.start(OURS)
    for name in ("wholly", "partly"):
        add(pulsar, name, "exit_0", {"requirements": "false"})
        pulsar.submit(name)
        wait_for(lambda name=name: pulsar.state(name) and (pulsar.directory / f"staging/{name}/external_id").exists())
    pulsar.kill()
    for path in (*pulsar.directory.glob("staging/wholly/.*/*.jsonl"), *pulsar.directory.glob("staging/*/.*/1.jsonl")):
        path.write_text("garbage")
    (pulsar.directory / "staging/partly/external_id").unlink()
    pulsar.start(OURS)
    assert all("is damaged" in pulsar.outcome(name).message for name in ("wholly", "partly"))
    pools.assert_empty(pulsar.pool)


def test_without_a_persistence_directory_a_waiting_job_is_sent_after_a_restart(pulsar):
    forgetful = {"persistence_directory": "__none__"}
    pulsar.start(OURS, forgetful)
    pulsar.add("job", "echo ran")
    with pools.schedd_down(pulsar.pool):
        pulsar.submit("job")
        pulsar.kill()
    assert pulsar.start(OURS, forgetful).outcome("job").output == "ran\n"


@pytest.mark.parametrize(
    "key, value, words",
    [
        ("hold_grace", "a while", "hold_grace = 'a while': expected"),
        ("failure_exit_code", 0, "failure_exit_code = 0: expected"),
        ("request_waltime", "1h", "Did you mean request_walltime?"),
    ],
)
def test_a_bad_setting_stops_the_start_and_is_named(pulsar, key, value, words):
    with pytest.raises(AssertionError):
        pulsar.start({"_default_": {"type": "queued_htcondor", key: value}})
    assert words in pulsar.log()
