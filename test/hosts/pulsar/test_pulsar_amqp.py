"""One real Pulsar behind a real RabbitMQ. PULSAR_LIKE_TEST_OUTAGE sets the length of the schedd's outage in seconds."""

import os
import time
from collections import Counter
from concurrent.futures import wait

import pytest
from hosts.pulsar_server import plugged
from hosts.scenarios import QUICK, SCENARIOS, Trial
from hosts.server import assert_right, begin, stall_at
from support import pools, wait_for
from support.commands import cli_json
from support.programs import free_ports, listening_on
from support.rabbitmq import RabbitMQ

from pulsar_like.sandbox import Sandbox
from pulsar_like.sandbox.pytest_plugin import unavailable

OUTAGE = float(os.environ.get("PULSAR_LIKE_TEST_OUTAGE", 8))
pytestmark = pytest.mark.timeout(900 + OUTAGE)

BY_NAME = {scenario.name: scenario for scenario in SCENARIOS}
TABLE = [scenario.name for scenario in SCENARIOS if not scenario.host_dies]


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    try:
        server = RabbitMQ(tmp_path_factory.mktemp("rabbitmq"))
    except RuntimeError as error:
        unavailable(f"no RabbitMQ: {error}")
    with server:
        yield server


@pytest.fixture(scope="module")
def maintained():
    """The pool whose schedd is taken down."""
    with Sandbox(config=["SCHEDD_NAME = maintained@localhost"]) as pool:
        yield pool


@pytest.fixture(scope="module")
def pulsar(plug, broker, htcondor_pool, maintained, tmp_path_factory):
    from hosts.pulsar_amqp import PulsarOverAMQP

    directory, [port] = tmp_path_factory.mktemp("pulsar"), free_ports(1)
    ours = {"type": "queued_htcondor", **QUICK, "metrics": port}
    there, here = ({"htcondor_config": str(pool.config_file)} for pool in (maintained, htcondor_pool))
    with plugged(name="pulsar_like_htcondor"), PulsarOverAMQP(broker, directory, htcondor_pool) as server:
        server.metrics_port = port
        server.managers = {
            "_default_": ours,
            "patient": {**ours, **there},
            "hasty": {**ours, **there, "outage_grace": 2},
            "either": {**ours, "type": "pulsar_like_htcondor", "htcondor_pools": [there, here]},
        }
        yield server.start(server.managers, stalling=True)


def add(pulsar, name, scenario, manager="_default_", pool=None, **settings):
    trial = Trial(BY_NAME[scenario], pool or pulsar.pool, pulsar.directory / "trials" / name)
    pulsar.add(name, trial.line, {**trial.settings, **settings}, manager)
    return trial


def metrics(pulsar):
    from support.scraping import scrape

    return scrape(pulsar.metrics_port)


@pytest.fixture(scope="module")
def table(pulsar):
    trials = {name: add(pulsar, name, name) for name in TABLE}
    return trials, begin(pulsar, trials.values())


def test_every_listener_is_on_loopback(pulsar, broker):
    assert wait_for(lambda: listening_on(pulsar.metrics_port)) == {"127.0.0.1"}
    assert [listening_on(port) - {"::1"} for port in broker.ports] == [{"127.0.0.1"}] * 3


@pytest.mark.parametrize("name", TABLE)
def test_scenario(pulsar, table, name):
    trials, outcomes = table
    assert_right(pulsar, trials[name], outcomes[name].result())
    assert pulsar.state(name) == ("complete" if BY_NAME[name].failure in (None, "exit_code") else "failed")


def test_the_metrics_agree_with_htcondors_history(pulsar, table):
    trials, outcomes = table
    wait(outcomes.values())
    constraint = " || ".join(trial.constraint for trial in trials.values())
    pools.assert_empty(pulsar.pool, constraint)
    history = pools.history(pulsar.pool, constraint, "ExitCode", "ExitBySignal")
    ends = Counter(
        "removed" if ad["JobStatus"] == 3 else "killed" if ad["ExitBySignal"] else ad["ExitCode"] for ad in history
    )
    wait_for(lambda: metrics(pulsar)("pending_removals") == 0)
    read = metrics(pulsar)
    # The job whose input is missing fails without being submitted.
    assert read("outcomes_total") - 1 == read("submit_seconds_count") == len(history) == len(TABLE) - 1
    assert read("outcomes_total", failure="files") == 1
    assert read("outcomes_total", state="complete") == ends.pop(0)
    assert read("outcomes_total", failure="killed") == ends.pop("killed")
    removed = {one: read("outcomes_total", failure=one) for one in ("memory", "walltime", "hold", "removed")}
    assert removed == Counter(BY_NAME[name].failure for name in TABLE if BY_NAME[name].failure in removed)
    assert sum(removed.values()) == ends.pop("removed")
    assert read("outcomes_total", failure="exit_code") == ends.total()
    assert read("jobs") == read("schedd_errors_total") == read("store_errors_total") == 0 < read("poll_seconds_count")


def test_queue_shows_pulsars_job_and_why_it_waits(pulsar, monkeypatch):
    trial = add(pulsar, "too_large", "exit_0", request_memory="1T")
    pulsar.submit("too_large")
    wait_for(lambda: metrics(pulsar)("jobs", state="queued") == 1 and not pools.closed(pulsar.pool))
    monkeypatch.setenv("CONDOR_CONFIG", str(pulsar.pool.config_file))
    [job] = [job for schedd in cli_json("queue", "-c", pulsar.directory / "app.yml") for job in schedd["jobs"]]
    assert (job["job_id"], job["state"], job["external_id"]) == ("too_large", "queued", trial.external_id())
    assert "request_memory is 1024 GiB" in job["reason"]
    pulsar.cancel("too_large")
    pools.assert_empty(pulsar.pool, trial.constraint)
    assert pulsar.ask("too_large") == "cancelled"


def test_a_kill_that_arrives_before_its_setup_message(pulsar):
    trial = add(pulsar, "overtaken", "exit_0")
    pulsar.cancel("overtaken")
    wait_for(lambda: list(pulsar.directory.glob("persisted/*-kills/killed-*")))
    pulsar.submit("overtaken")
    wait_for(lambda: pulsar.ask("overtaken") == "cancelled")
    assert not trial.queue() and not pools.history(pulsar.pool, trial.constraint)


def test_scenario_host_killed(pulsar):
    """The broker delivers the setup message again, since it was never acknowledged."""
    trial = add(pulsar, "host_killed", "host_killed", **stall_at("submit"))
    pulsar.submit("host_killed")
    pulsar.await_stall("submit")
    pulsar.kill()
    pulsar.start(pulsar.managers)
    assert_right(pulsar, trial, pulsar.outcome("host_killed"))


def test_an_outage_fails_no_job_that_may_wait_and_blocks_no_other_manager(pulsar, maintained):
    running = add(pulsar, "running", "sigkill", "patient", maintained)
    waiting = {name: add(pulsar, name, "exit_0", "patient", maintained) for name in ("first", "second", "late")}
    unwanted = add(pulsar, "unwanted", "exit_0", "patient", maintained)
    elsewhere = {name: add(pulsar, f"on{name}", "exit_0", name) for name in ("_default_", "either")}
    add(pulsar, "hasty", "exit_0", "hasty", maintained)
    pulsar.submit("running")
    wait_for(running.starts)
    schedd = f"(the )?schedd (maintained@localhost|of {maintained.config_file})"

    with pools.schedd_down(maintained):
        began = time.monotonic()
        pulsar.submit("first")  # The warning names all the jobs that are waiting when a try fails.
        wait_for(lambda: pulsar.has_logged(f"Manager patient: job first on {schedd} cannot be submitted yet"))
        for name in ("unwanted", "second", "hasty", "on_default_", "oneither"):
            pulsar.submit(name)
        # The last of the manager's three jobs has been taken, so its one consumer of setup messages is free.
        wait_for(lambda: pulsar.ask("second") == "queued")
        pulsar.cancel("unwanted")
        wait_for(lambda: pulsar.ask("unwanted") == "cancelled")
        assert "could not be submitted" in pulsar.outcome("hasty").message
        for name, trial in elsewhere.items():
            assert_right(pulsar, trial, pulsar.outcome(f"on{name}"))
        wait_for(lambda: metrics(pulsar)("jobs", manager="patient", state="submitting") == 2)
        assert metrics(pulsar)("schedd_errors_total", manager="patient") > 0

        pulsar.kill()
        pulsar.start(pulsar.managers)
        pulsar.submit("late")
        wait_for(lambda: pulsar.ask("late") == "queued")
        time.sleep(max(0, began + OUTAGE - time.monotonic()))
        assert not any(pulsar.told(name) or trial.starts() for name, trial in waiting.items())

    running.finish()
    assert pulsar.outcome("running").ok and len(running.starts()) == 1
    for name, trial in waiting.items():
        assert_right(pulsar, trial, pulsar.outcome(name))
        [ad] = pools.history(maintained, trial.constraint)
        assert str(ad["ClusterId"]) in (pulsar.directory / "staging" / name / "external_id").read_text()
    assert not unwanted.queue() and not pools.history(maintained, unwanted.constraint)
    assert pulsar.has_logged(rf"Manager hasty: job hasty on {schedd} failed \(submit\)")
