"""A real Galaxy server on a pool that refuses `getenv = true`.

It is slow to start, so it starts twice and runs its jobs side by side. First the runner `switched` is the stock one.
Then Galaxy is killed, and starts again with ours in its place, and now deletes the directories of jobs that have ended.
"""

from concurrent.futures import wait
from importlib.util import find_spec
from pathlib import Path

import pytest
from hosts.galaxy_server import OURS, STOCK, Galaxy
from hosts.scenarios import FULL_OUTPUT, QUICK, SCENARIOS, SPOOLED, Trial
from hosts.server import HOST_VARIABLE, SHOW_ENVIRONMENT, assert_right, assert_runs_spooled, begin, stall_at
from support import pools, wait_for
from support.programs import free_ports

from pulsar_like.sandbox import Sandbox
from pulsar_like.sandbox.pytest_plugin import unavailable

pytestmark = pytest.mark.timeout(1200)

BY_NAME = {scenario.name: scenario for scenario in SCENARIOS}
TABLE = [scenario.name for scenario in SCENARIOS if not scenario.host_dies]
STALLS = ("intent", "submit", "start")
IN_FLIGHT = {"left_running": "sigkill", "left_held": "memory", "left_removed": "removed", "left_cancelled": "sigkill"}
RUNNER = {**OURS, **QUICK, "workers": 7, "recheck_missing_job_retries": 0}
#: As templates render them at a large site, with Galaxy's own keys and some meant for Pulsar among them.
SITE = {
    "request_cpus": "2",
    "request_memory": "1.1999999999999999G",
    "request_gpus": "0",
    "request_walltime": "1-0:00:00",
    "max_held_count": "0",
    "Requirements": 'OpSys == "LINUX"',
    "+Group": '"site"',
    "priority": -3,
    "initialdir": "/",
    "submit_request_cpus": 7,
    "submit_requirements": "",
    "submit_user": "someone",
    "tmp_dir": True,
    "metadata_strategy": "directory",
    "docker_enabled": False,
    "docker_volumes": "$defaults,\n/data:ro",
    "container": [{"type": "docker", "identifier": "none"}],
    "env": [{"name": "GREETING", "value": "hello"}],
}
REFUSED = {
    "refused": ({"requirements": "OpSys == == 1"}, "Parse error"),
    "invalid": ({"request_walltime": "a while " * 20}, "request_walltime = 'a while"),
    "no_schedd": ({"htcondor_config": "/dev/null", "outage_grace": 0}, "could not be submitted"),
}
WAITING = ("waits", "waits_in_vain")
LIMITS = {"memory": "memory_limit_reached", "walltime": "walltime_reached", "site_hold": "memory_limit_reached"}


def once(marker):
    """A line that does a scenario's work the first time only."""
    return f"if mkdir '{marker}'; then {{}}; else echo again; fi"


@pytest.fixture(scope="module")
def other_pool():
    """With HTCondor's default for SUBMIT_ALLOW_GETENV."""
    with Sandbox() as pool:
        yield pool


@pytest.fixture(scope="module")
def galaxy(htcondor_pool, other_pool, tmp_path_factory):
    if not find_spec("galaxy") or not find_spec("galaxy.jobs"):
        unavailable("galaxy-app is not installed")
    with Galaxy(tmp_path_factory.mktemp("galaxy"), htcondor_pool) as server:
        server.trials = {}

        def add(name, scenario, settings=None, runner="htcondor", line="{}"):
            trial = server.trials[name] = Trial(BY_NAME[scenario], htcondor_pool, server.directory / "trials" / name)
            server.add(name, line.replace("{}", trial.line), {**trial.settings, **(settings or {})}, runner)

        for name in TABLE:
            add(name, name)
        for name in SPOOLED:
            add(f"spooled_{name}", name, {"spool": True})
        for point in STALLS:
            add(f"killed_at_{point}", "host_killed", stall_at(point))
        for name, scenario in IN_FLIGHT.items():
            add(name, scenario, {"getenv": "PATH", "request_walltime": "ignored then"}, "switched")
        add("set_back", "removed", line=once(server.directory / "set_back.tried"))
        # A limit may strike before the job's first line, so the first run cannot be relied on to leave a marker.
        second_time = 'if [ -z "$RESUBMITTED" ]; then {}; else echo again; fi'
        for name, condition in LIMITS.items():
            add(
                f"resubmit_{name}",
                name,
                {"resubmit": [{"condition": condition, "environment": "big"}]},
                line=second_time,
            )
        server.destinations["big"] = {"runner": "htcondor", "request_memory": 900, "request_walltime": "1h"}
        server.destinations["big"]["env"] = [{"name": "RESUBMITTED", "value": "yes"}]
        add("cancelled", "sigkill")
        add("cancelled_early", "sigkill")
        add("stopped", "sigkill")
        # No slot has Docker, so the image is never asked for.
        docker = {"submit_Universe": "Docker", "docker_enabled": True, "docker_default_container_id": "unused"}
        add("docker", "exit_0", docker)
        add("across_restart", "sigkill")
        add("deleted_unsaved", "sigkill", stall_at("start"))
        add("rerun", "sigkill", runner="other")
        server.trials["rerun"].pool = other_pool
        for name, (settings, _) in REFUSED.items():
            server.add(name, "true", settings)
        show = f"{SHOW_ENVIRONMENT}; echo $GREETING $GALAXY_SLOTS $GALAXY_MEMORY_MB $GALAXY_MEMORY_MB_PER_SLOT"
        server.add("site", show, SITE)
        named = {
            "htcondor_collector": (other_pool.directory / "run/collector.address").read_text().split()[0],
            "htcondor_schedd": wait_for(lambda: other_pool.run("condor_status", "-schedd", "-af", "Name").strip()),
        }
        server.add("other", show, {**named, "embed_metadata_in_job": False}, "other")
        server.add("no_exit_code", "true", {"env": [{"execute": "exit 0"}]})
        server.add(
            "time_limit", "sleep 600", {"+Limited": True}, requirements='<resource type="timelimit">2</resource>'
        )
        there, here = ({"htcondor_config": str(pool.config_file)} for pool in (other_pool, htcondor_pool))
        for name in WAITING:
            add(name, "exit_0", runner="other")
            server.trials[name].pool = other_pool
        add("either", "exit_0", {"htcondor_pools": [there, here]})
        [server.metrics_port] = free_ports(1)
        server.runners = {
            "htcondor": {**RUNNER, "metrics": server.metrics_port},
            "other": {**OURS, "htcondor_config": str(other_pool.config_file)},
        }
        yield server.start({**server.runners, "switched": STOCK}, stalling=True)


@pytest.fixture(scope="module")
def outcomes(galaxy):
    futures = begin(galaxy, [galaxy.trials[name] for name in TABLE], 900)
    for name in (*(f"resubmit_{name}" for name in LIMITS), *REFUSED, "site", "other", "no_exit_code", "time_limit"):
        galaxy.submit(name)
    return futures


@pytest.fixture(scope="module")
def restarted(galaxy, outcomes, other_pool):
    wait(outcomes.values())
    for name in list(galaxy.jobs):
        galaxy.outcome(name)
    for name in (*IN_FLIGHT, "across_restart"):
        galaxy.submit(name)
        wait_for(galaxy.trials[name].starts, 240)
    galaxy.submit("deleted_unsaved")
    wait_for(galaxy.trials["deleted_unsaved"].starts, 240)
    galaxy.await_stall("start")
    (galaxy.directory / "stalled-start").unlink()
    with pools.schedd_down(other_pool):
        for name in (*WAITING, "either"):
            galaxy.submit(name)
        for name in WAITING:
            wait_for(lambda name=name: galaxy.has_logged(rf"\(environment {name}\) waits to be sent"), 240)
        galaxy.cancel("waits_in_vain")
        wait_for(lambda: galaxy.state("waits_in_vain") == "deleted" and galaxy.trials["either"].starts(), 240)
        for point in STALLS:
            galaxy.submit(f"killed_at_{point}")
        for point in STALLS:
            galaxy.await_stall(point)
        assert galaxy.told("left_held") is None
        galaxy.kill()
        galaxy.trials["left_removed"].disturb()
        # Galaxy's start makes a job without an id `new` and forgets its runner. Its user deletes it just then.
        galaxy.query("UPDATE job SET state = 'deleting', job_runner_name = NULL WHERE tool_id = 'deleted_unsaved'")
        galaxy.start({**galaxy.runners, "switched": RUNNER}, {"cleanup_job": "always"})
        wait_for(lambda: galaxy.log().count("(environment waits) waits to be sent") == 2, 240)
    return galaxy


@pytest.mark.parametrize("name", TABLE)
def test_scenario(galaxy, outcomes, name):
    assert_right(galaxy, galaxy.trials[name], outcomes[name].result())


@pytest.mark.parametrize("name", SPOOLED)
def test_spooled(galaxy, name):
    assert_runs_spooled(galaxy, f"spooled_{name}", galaxy.trials[f"spooled_{name}"])


def test_a_reason_too_long_for_the_datasets_info_is_whole_in_stderr(galaxy, outcomes):
    assert " ... " in galaxy.outcome("invalid").message
    stderr = galaxy.api("GET", f"/api/jobs/{galaxy.jobs['invalid'][0]}", params={"full": "true"})["tool_stderr"]
    assert len(stderr) > 255 and "expected a duration" in stderr and " ... " not in stderr


@pytest.mark.parametrize("name", ["memory", "walltime"])
def test_a_limit_triggers_its_resubmit_rule(galaxy, outcomes, name):
    assert galaxy.outcome(f"resubmit_{name}").output == "again\n"
    trial = galaxy.trials[f"resubmit_{name}"]
    trial.assert_clean()
    assert len(wait_for(lambda: pools.history(galaxy.pool, trial.constraint))) == 2


def test_a_sites_hold_is_not_taken_for_memory(galaxy, outcomes):
    assert_right(galaxy, galaxy.trials["resubmit_site_hold"], galaxy.outcome("resubmit_site_hold"))


@pytest.mark.parametrize("name", REFUSED)
def test_why_a_job_was_not_submitted_reaches_the_user(galaxy, outcomes, name):
    told = galaxy.outcome(name)
    assert not told.ok and REFUSED[name][1] in told.message


def test_a_sites_destination_as_the_stock_runner_takes_it(galaxy, outcomes):
    assert galaxy.outcome("site").output == f"{galaxy.bin}/python\nunset\nhello 2 1229 614\n"
    [ad] = wait_for(lambda: pools.history(galaxy.pool, 'Group =?= "site"', "JobPrio", "RequestCpus", "Iwd", "UserLog"))
    assert (ad["JobPrio"], ad["RequestCpus"]) == (-3, 2)
    number = ad["Iwd"].rpartition("/")[2]
    assert ad["UserLog"] == f"{ad['Iwd']}/galaxy_{number}.condor.log"
    [(saved,)] = galaxy.query("SELECT job_runner_external_id FROM job WHERE id = ?", number)
    assert saved == str(ad["ClusterId"])


def test_another_pool_that_allows_getenv_with_metadata_set_by_galaxy(galaxy, outcomes, other_pool):
    assert galaxy.outcome("other").output == f"{galaxy.bin}/python\nunset\n1 900 900\n"
    [ad] = wait_for(lambda: pools.history(other_pool, "true", "Environment"))
    assert "PATH=" in ad["Environment"] and HOST_VARIABLE not in ad["Environment"]
    assert galaxy.api("GET", f"/api/datasets/{galaxy.jobs['other'][1]}")["metadata_data_lines"] == 3


def test_a_script_that_leaves_no_exit_code_is_not_a_success(galaxy, outcomes):
    told = galaxy.outcome("no_exit_code")
    assert not told.ok and "without writing the tool's exit code" in told.message


def test_a_tools_own_time_limit(galaxy, outcomes):
    assert "tool time limit" in galaxy.outcome("time_limit").message
    pools.assert_empty(galaxy.pool, "Limited")


def test_a_failed_job_that_an_administrator_sets_back_to_new_runs_again(galaxy):
    galaxy.submit("set_back")
    galaxy.trials["set_back"].disturb()
    assert "making room" in galaxy.outcome("set_back").message
    galaxy.query("UPDATE job SET state = 'new' WHERE tool_id = 'set_back'")
    assert galaxy.outcome("set_back").output == "again\n"


def test_cancel(galaxy):
    galaxy.submit("cancelled")
    wait_for(lambda: galaxy.state("cancelled") == "running", 240)
    galaxy.cancel("cancelled")
    wait_for(lambda: galaxy.state("cancelled") == "deleted")
    pools.assert_empty(galaxy.pool, galaxy.trials["cancelled"].constraint)


def test_a_job_that_is_cancelled_while_its_script_is_written_is_never_submitted(galaxy):
    galaxy.query(
        "CREATE TRIGGER cancel AFTER UPDATE OF command_line ON job WHEN NEW.tool_id = 'cancelled_early'"
        " BEGIN UPDATE job SET state = 'deleting' WHERE id = NEW.id; END"
    )
    galaxy.submit("cancelled_early")
    wait_for(lambda: galaxy.state("cancelled_early") == "deleted", 240)
    [(job_id,)] = galaxy.query("SELECT id FROM job WHERE tool_id = 'cancelled_early'")
    wait_for(lambda: f"({job_id}) was cancelled before it was submitted" in galaxy.log(), 60)
    trial = galaxy.trials["cancelled_early"]
    assert not trial.queue() and not pools.history(galaxy.pool, trial.constraint)


def test_a_job_that_is_stopped_as_an_interactive_tool_is_keeps_its_output(galaxy):
    trial = galaxy.trials["stopped"]
    galaxy.submit("stopped")
    wait_for(lambda: trial.starts() and galaxy.state("stopped") == "running", 240)
    galaxy.query("UPDATE job SET state = 'stop' WHERE tool_id = 'stopped'")
    assert galaxy.outcome("stopped").output == "partial\n"
    trial.assert_clean()


def test_the_docker_universe_gets_galaxys_image_and_an_idle_job_can_be_cancelled(galaxy):
    galaxy.submit("docker")
    assert wait_for(lambda: galaxy.trials["docker"].queue("DockerImage"), 240)[0]["DockerImage"] == "unused"
    galaxy.cancel("docker")
    pools.assert_empty(galaxy.pool, galaxy.trials["docker"].constraint)


@pytest.mark.parametrize("point", STALLS)
def test_scenario_host_killed(restarted, point):
    assert_right(restarted, restarted.trials[f"killed_at_{point}"], restarted.outcome(f"killed_at_{point}"))


@pytest.mark.parametrize("name", ["left_held", "left_removed"])
def test_a_job_of_the_stock_runner_that_has_failed(restarted, name):
    assert_right(restarted, restarted.trials[name], restarted.outcome(name))


@pytest.mark.parametrize("name", ["left_running", "across_restart"])
def test_a_job_that_still_runs(restarted, name):
    assert restarted.state(name) == "running"
    restarted.trials[name].finish()
    assert restarted.outcome(name).output == FULL_OUTPUT
    restarted.trials[name].assert_clean()


def test_a_job_of_the_stock_runner_can_be_cancelled(restarted):
    restarted.cancel("left_cancelled")
    wait_for(lambda: restarted.state("left_cancelled") == "deleted")
    restarted.trials["left_cancelled"].assert_clean()


def test_a_job_waits_through_an_outage_and_a_restart_unless_it_is_cancelled(restarted, other_pool):
    trial, cancelled = (restarted.trials[name] for name in WAITING)
    assert_right(restarted, trial, restarted.outcome("waits"))
    [ad] = pools.history(other_pool, trial.constraint)
    [(saved,)] = restarted.query("SELECT job_runner_external_id FROM job WHERE tool_id = 'waits'")
    assert saved == str(ad["ClusterId"])
    assert not cancelled.queue() and not pools.history(other_pool, cancelled.constraint)
    assert restarted.has_logged(r"The HTCondor runner: job \d+ on .*schedd .* cannot be submitted yet")


def test_a_job_that_is_deleted_before_galaxy_queues_it_again_is_removed(restarted):
    wait_for(lambda: restarted.state("deleted_unsaved") == "deleted")
    restarted.trials["deleted_unsaved"].assert_clean()
    wait_for(lambda: not list(restarted.directory.glob("data/jobs_directory/_pulsar_like_unsaved/*/*")), 240)


def test_a_rerun_of_a_job_that_was_cancelled_during_an_outage_waits_for_the_first_run_to_leave(restarted, other_pool):
    trial = restarted.trials["rerun"]
    restarted.submit("rerun")
    wait_for(lambda: trial.starts() and restarted.state("rerun") == "running", 240)
    with pools.schedd_down(other_pool):
        restarted.cancel("rerun")
        wait_for(lambda: restarted.state("rerun") == "deleted")
        restarted.query("UPDATE job SET state = 'new' WHERE tool_id = 'rerun'")
        wait_for(lambda: restarted.has_logged(r"\(environment rerun\) waits to be sent"), 240)
    wait_for(lambda: len(trial.starts()) == 2, 240)
    assert len(trial.queue()) == 1 and not Path(f"/proc/{trial.starts()[0]}").exists()
    restarted.cancel("rerun")
    pools.assert_empty(other_pool, trial.constraint)


def test_a_schedd_that_is_down_is_passed_over(restarted):
    assert_right(restarted, restarted.trials["either"], restarted.outcome("either"))


def test_the_metrics_outlive_a_restart(restarted):
    from support.scraping import scrape

    read = scrape(restarted.metrics_port)
    assert read("outcomes_total", manager="galaxy", failure="memory") == 2  # One of them was resubmitted.


def test_nothing_went_wrong_inside_the_runner(restarted):
    complaints = [
        line for line in restarted.log().splitlines() if "pulsar_like/" in line or "Unhandled exception" in line
    ]
    assert not complaints
