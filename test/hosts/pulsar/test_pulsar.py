"""One real Pulsar server that stays up, on a pool that refuses `getenv = true`."""

import subprocess

import pytest
from hosts.pulsar_server import Pulsar
from hosts.scenarios import QUICK, SCENARIOS, SPOOLED, Trial
from hosts.server import HOST_VARIABLE, SHOW_ENVIRONMENT, assert_right, assert_runs_spooled, begin
from support import pools, until_file, wait_for

from pulsar_like.sandbox import Sandbox

OURS = {"type": "queued_htcondor", **QUICK}
TABLE = [scenario for scenario in SCENARIOS if not scenario.host_dies]


@pytest.fixture(scope="module")
def other_pool():
    """With HTCondor's default for SUBMIT_ALLOW_GETENV."""
    with Sandbox() as pool:
        yield pool


@pytest.fixture(scope="module")
def pulsar(plug, htcondor_pool, other_pool, tmp_path_factory):
    unrelated = {
        "preprocess_action_max_retries": 1,
        "env_GREETING": "hello",
        "tmp_dir": True,
        "min_polling_interval": 1,
    }
    managers = {
        "_default_": OURS,
        "by_code": {**OURS, "failure_exit_code": 199},
        "site": {**OURS, **unrelated, "submit_request_memory": "0.25G", "submit_+Group": '"site"'},
        "other": {**OURS, "htcondor_config": str(other_pool.config_file)},
        "down": {**OURS, "htcondor_config": "/dev/null", "outage_grace": 0},
    }
    with Pulsar(tmp_path_factory.mktemp("pulsar"), htcondor_pool).start(managers) as server:
        yield server
    pools.assert_empty(htcondor_pool)


@pytest.fixture(scope="module")
def trials(pulsar, tmp_path_factory):
    directory = tmp_path_factory.mktemp("trials")
    trials = [Trial(scenario, pulsar.pool, directory) for scenario in TABLE]
    for trial in trials:
        pulsar.add(trial.scenario.name, trial.line, trial.settings)
    futures = begin(pulsar, trials)
    return {trial.scenario.name: (trial, futures[trial.scenario.name]) for trial in trials}


@pytest.fixture
def name(request):
    return request.node.name.replace("[", "-").rstrip("]")


def idle(pulsar, name, settings=None, **options):
    """Submit a job that never starts, and return what matches it."""
    pulsar.add(name, "true", {"requirements": "false", "+Name": f'"{name}"', **(settings or {})}, **options)
    pulsar.submit(name)
    job = f'Name =?= "{name}"'
    wait_for(lambda: pools.queue(pulsar.pool, job) and not pools.closed(pulsar.pool, job))
    return job


@pytest.mark.parametrize("scenario", TABLE, ids=lambda scenario: scenario.name)
def test_scenario(pulsar, trials, scenario):
    trial, outcome = trials[scenario.name]
    assert_right(pulsar, trial, outcome.result())
    assert pulsar.state(scenario.name) == ("complete" if scenario.failure in (None, "exit_code") else "failed")


@pytest.mark.parametrize("scenario", [s for s in TABLE if s.name in SPOOLED], ids=lambda scenario: scenario.name)
def test_spooled(pulsar, name, scenario, tmp_path):
    trial = Trial(scenario, pulsar.pool, tmp_path)
    pulsar.add(name, trial.line, {**trial.settings, "spool": True})
    assert_runs_spooled(pulsar, name, trial)


def test_pulsars_own_check_passes(pulsar):
    subprocess.run([pulsar.bin / "pulsar-check", "--url", pulsar.url + "/"], check=True, cwd=pulsar.directory)


def test_a_failure_as_an_exit_code_with_the_reason_after_the_tools_own_words(pulsar, name):
    told = pulsar.run(name, "printf working >&2; sleep 60", {"request_walltime": 15}, manager="by_code")
    assert (pulsar.state(name), told.exit_code) == ("complete", 199)
    assert told.message.startswith("working") and "\nThe job ran longer" in told.message
    assert told.message.count("Raise") == 1


def test_a_command_that_calls_exit_keeps_its_code(pulsar, name):
    assert pulsar.run(name, "exit 7 # and a comment", manager="by_code", bare=True).exit_code == 7


def test_a_script_that_leaves_no_exit_code_is_not_a_success(pulsar, name):
    told = pulsar.run(name, "mkdir ../return_code", bare=True)
    assert pulsar.state(name) == "failed" and "without writing the tool's exit code" in told.message


@pytest.mark.parametrize(
    "settings, manager, words",
    [
        ({"requirements": "OpSys == == 1"}, "_default_", "Parse error"),
        ({"request_memory": "lots"}, "_default_", "request_memory = 'lots'"),
        ({"getenv": True}, "_default_", "SUBMIT_ALLOW_GETENV"),
        ({}, "down", "could not be submitted"),
    ],
    ids=["refused", "invalid", "getenv", "no_schedd"],
)
def test_why_a_job_was_not_submitted_reaches_the_client(pulsar, name, settings, manager, words):
    assert words in pulsar.run(name, "true", settings, manager=manager).message
    assert pulsar.state(name) == "failed"


def test_the_managers_values_beat_the_jobs_and_unrelated_keys_do_no_harm(pulsar, name):
    own = {"RequestMemory": 999, "+group": '"job"', "request_cpus": "2", "user": "someone", "container": [{"a": 1}]}
    job = idle(pulsar, name, own, manager="site")
    [ad] = pools.queue(pulsar.pool, job, "RequestMemory", "RequestCpus", "Group", "UserLog")
    assert (ad["RequestMemory"], ad["RequestCpus"], ad["Group"]) == (256, 2, "site")
    assert ad["UserLog"].endswith(f"/{name}/job_condor.log")
    assert pulsar.state(name) == "queued"
    pulsar.cancel(name)
    assert pulsar.state(name) == "cancelled"
    pools.assert_empty(pulsar.pool, job)


@pytest.mark.parametrize(
    "manager, settings, value",
    [("site", {}, "unset"), ("site", {"getenv": f"PATH, {HOST_VARIABLE}"}, "inherited"), ("other", {}, "unset")],
    ids=["default", "named", "default_where_getenv_is_allowed"],
)
def test_environment(pulsar, name, manager, settings, value):
    told = pulsar.run(name, f"{SHOW_ENVIRONMENT}; echo $GREETING", settings, manager=manager)
    assert told.output.split("\n")[:3] == [f"{pulsar.bin}/python", value, "hello" if manager == "site" else ""]


def test_the_hosts_own_variables_are_not_in_the_job_ad(pulsar, other_pool, name):
    assert pulsar.run(name, "true", {"+Name": f'"{name}"'}, manager="other").ok
    [ad] = wait_for(lambda: pools.history(other_pool, f'Name =?= "{name}"', "Environment"))
    assert "PATH=" in ad["Environment"] and HOST_VARIABLE not in ad["Environment"]


def test_a_job_waits_through_an_outage_by_default(pulsar, other_pool, name):
    pulsar.add(name, "echo ran", manager="other")
    with pools.schedd_down(other_pool):
        pulsar.submit(name)
        assert pulsar.state(name) == "queued"
    assert pulsar.outcome(name).output == "ran\n"


def test_a_hold_that_the_site_releases_is_no_failure(pulsar, name, tmp_path):
    held = "JobStatus == 2 && NumJobStarts == 1"
    settings = {"periodic_hold": held, "hold_grace": "never", "+Name": f'"{name}"'}
    pulsar.add(name, until_file(tmp_path / "go"), settings)
    pulsar.submit(name)
    wait_for(
        lambda: pulsar.state(name) == "queued" and pulsar.has_logged(f"_default_: job {name} on schedd .* is held")
    )
    (tmp_path / "go").touch()
    pulsar.pool.run("condor_qedit", "-constraint", f'Name =?= "{name}"', "PeriodicHold", "false")
    pulsar.pool.run("condor_release", "-constraint", f'Name =?= "{name}"')
    assert pulsar.outcome(name).ok


def test_cleaning_a_live_job_removes_it_and_frees_its_id(pulsar, name):
    job = idle(pulsar, name)
    pulsar.clean(name)
    assert pulsar.run(name, "echo again").output == "again\n"
    pools.assert_empty(pulsar.pool, job)


def test_a_job_whose_record_is_deleted_fails_and_does_not_stay_behind(pulsar, name):
    job = idle(pulsar, name, {"silence_interval": 1})
    assert pulsar.state(name) == "queued"
    (pulsar.directory / f"staging/{name}/.pulsar_like-_default_").rename(pulsar.directory / "moved")
    assert "cannot be learned" in pulsar.outcome(name).message
    pools.assert_empty(pulsar.pool, job)


def test_a_job_whose_record_is_damaged_fails_with_the_cause_and_does_not_stay_behind(pulsar, name):
    job = idle(pulsar, name)
    assert pulsar.state(name) == "queued"
    for path in pulsar.directory.glob(f"staging/{name}/.pulsar_like-_default_/*.jsonl"):
        path.write_text("garbage")
    (pulsar.directory / f"staging/{name}/external_id").write_text("{")
    pulsar.pool.run("condor_hold", "-constraint", job)
    assert "1.jsonl is damaged" in pulsar.outcome(name).message and pulsar.state(name) == "failed"
    pools.assert_empty(pulsar.pool, job)


def test_a_job_that_cannot_be_cancelled_is_not_cleaned(pulsar, name):
    job, record = idle(pulsar, name), pulsar.directory / f"staging/{name}/.pulsar_like-_default_"
    obstacle = record / f"{len(list(record.glob('*.jsonl'))) + 1}.jsonl"
    obstacle.mkdir()
    with pytest.raises(AssertionError, match="500"):
        pulsar.clean(name)
    obstacle.rmdir()
    pulsar.clean(name)
    pools.assert_empty(pulsar.pool, job)
