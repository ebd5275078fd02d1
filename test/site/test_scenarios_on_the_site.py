"""The twelve scenarios from the access point and from the laptop, with each HTCondor manager."""

import dataclasses
import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hosts.scenarios import FULL_OUTPUT, QUICK, SCENARIOS, Trial
from support import dying
from support.driving import HTCONDOR_TYPES
from support.sites import Site

#: The execute host does not have our Python, and these jobs' logs are doubted sooner than in a host.
WORK = {"memory": "(head -c 300000000 /dev/zero; sleep 600) | tail -c 300000000", "log_deleted": "{wait}; sleep 4"}
RUN_ALL = """
    import json, sys
    from pulsar_like import Client, JobSpec

    with Client({config!r}) as client:
        specs = [JobSpec(["sh", "-c", line], settings=settings) for line, settings in {jobs!r}]
        print(json.dumps(client.submit(specs, name="all").wait().as_dict()))
"""


def trial_on(host, scenario):
    scenario = dataclasses.replace(scenario, work=WORK.get(scenario.name, scenario.work))
    if scenario.name == "log_deleted" and host.settings.get("spool"):  # A spooled job never has one.
        scenario = dataclasses.replace(scenario, meanwhile=Trial.finish)
    return Trial(scenario, host.site.pool, host.shared)


def killed_and_run_again(host, trial):
    """The command dies just before its second write, which would record the id."""
    settings = [word for key, value in trial.settings.items() for word in ("--set", f"{key}={value}")]
    arguments = ("--name", "killed", *settings, "--", "sh", "-c", trial.line)
    doomed = [sys.executable, dying.__file__, "before write#2", "run", "-c", host.config]
    host.cli(*arguments, program=doomed, code=-signal.SIGKILL)
    assert len(trial.queue()) == 1 and not trial.starts()
    return host.cli_json("run", *arguments)["subjobs"][0]


def run_scenarios(host):
    trials = [trial_on(host, scenario) for scenario in SCENARIOS if not scenario.host_dies]
    [killed] = [trial_on(host, scenario) for scenario in SCENARIOS if scenario.host_dies]
    code = RUN_ALL.format(config=str(host.config), jobs=[(trial.line, trial.settings) for trial in trials])
    with ThreadPoolExecutor(len(trials)) as threads:
        disturbances = [threads.submit(trial.disturb) for trial in trials]
        report = threads.submit(host.python, code)
        last = killed_and_run_again(host, killed)
        results = [*json.loads(report.result())["subjobs"], last]
        for disturbance in disturbances:
            disturbance.result()
    host.cli("reconcile")
    for trial, result in zip([*trials, killed], results, strict=True):
        scenario = trial.scenario
        outcome = result["state"], result["failure"], result["exit_code"]
        assert outcome == (scenario.state, scenario.failure, scenario.exit_code), (scenario.name, result)
        assert all(word in result["message"] for word in scenario.words), (scenario.name, result)
        if scenario.exit_code is not None:
            with open(result["stdout"]) as stdout:
                assert stdout.read() == ("partial\n" if scenario.exit_code else FULL_OUTPUT), scenario.name
        trial.assert_clean()


@pytest.mark.parametrize("place", [Site.access_point, Site.laptop])
def test_the_twelve_scenarios(site, place):
    hosts = [place(site) for _ in HTCONDOR_TYPES]
    for host, kind in zip(hosts, HTCONDOR_TYPES, strict=True):
        host.configure(type=kind, **QUICK)
    with ThreadPoolExecutor() as threads:
        list(threads.map(run_scenarios, hosts))
