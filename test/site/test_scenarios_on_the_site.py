"""The twelve scenarios from the access point and from the laptop, with each HTCondor manager."""

import contextlib
import dataclasses
import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hosts.scenarios import FULL_OUTPUT, QUICK, SCENARIOS, Trial
from support import containers, dying
from support.driving import HTCONDOR_TYPES
from support.sites import Site

#: The execute host does not have our Python, and these jobs' logs are doubted sooner than in a host.
WORK = {"memory": "(head -c 300000000 /dev/zero; sleep 600) | tail -c 300000000", "log_deleted": "{wait}; sleep 4"}
RUN_ALL = """
    import json, sys
    from pulsar_like import Client, JobSpec

    with Client({config!r}, recover=False) as client:  # The killed job is left to the command that runs it again.
        specs = [JobSpec(["sh", "-c", line], settings=settings) for line, settings in {jobs!r}]
        print(json.dumps(client.submit(specs, name="all").wait().as_dict()))
"""


class ContainedTrial(Trial):
    """A trial in a container, which has process ids of its own, and the shared directory at another path."""

    def __init__(self, scenario, host, image):
        super().__init__(scenario, host.site.pool, host.shared)
        self.settings |= {"container_image": str(image), "transfer_container": "false"}
        line = self.line.replace(str(host.site.shared), containers.SHARED)
        self.line = "test -e /etc/marker || exit 9; " + line.replace("echo $$", "readlink /proc/self/ns/pid")
        self._pids = []

    def starts(self):
        """A process of the container, for each start. It is 0 for a container that was not seen in time."""
        path = self.directory / "starts"
        namespaces = path.read_text().split() if path.exists() else []
        self._pids += map(_process_in, namespaces[len(self._pids) :])
        return self._pids


def _process_in(namespace):
    """Return the container's first process, which lasts as long as it does."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if str((process / "ns/pid").readlink()) == namespace and "\t1\nNSpgid" in (process / "status").read_text():
                return int(process.name)
    return 0


def trial_on(host, scenario, image):
    scenario = dataclasses.replace(scenario, work=WORK.get(scenario.name, scenario.work))
    if scenario.name == "log_deleted" and host.settings.get("spool"):  # A spooled job never has one.
        scenario = dataclasses.replace(scenario, meanwhile=Trial.finish)
    return ContainedTrial(scenario, host, image) if image else Trial(scenario, host.site.pool, host.shared)


def killed_and_run_again(host, trial):
    """The command dies just before its second write, which would record the id."""
    settings = [word for key, value in trial.settings.items() for word in ("--set", f"{key}={value}")]
    arguments = ("--name", "killed", *settings, "--", "sh", "-c", trial.line)
    doomed = [sys.executable, dying.__file__, "before write#2", "run", "-c", host.config]
    host.cli(*arguments, program=doomed, code=-signal.SIGKILL)
    assert len(trial.queue()) == 1 and not trial.starts()
    return host.cli_json("run", *arguments)["subjobs"][0]


def run_scenarios(host, image=None):
    trials = [trial_on(host, scenario, image) for scenario in SCENARIOS if not scenario.host_dies]
    [killed] = [trial_on(host, scenario, image) for scenario in SCENARIOS if scenario.host_dies]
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


def test_the_twelve_scenarios_in_a_container(access_point):
    access_point.configure(**QUICK)
    run_scenarios(access_point, containers.build_image(access_point.shared / "image"))
