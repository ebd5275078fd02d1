"""The twelve scenarios through real Pulsar and Galaxy servers, with their own HTCondor integrations and with ours.

Each host has an environment of its own, with pulsar_like in it. This needs `requests`, and prints a Markdown table.
"""

import argparse
import contextlib
import re
import sys
import tempfile
import threading
from concurrent.futures import wait
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "test"))

import requests
from hosts.galaxy_server import OURS, STOCK, Galaxy
from hosts.pulsar_server import Pulsar, plugged
from hosts.scenarios import FULL_OUTPUT, QUICK, SCENARIOS, Trial
from hosts.server import begin, stall_at
from support import pools

from pulsar_like.sandbox import Sandbox

#: The stock integrations need `getenv = true`.
POLICY = [line for line in pools.SITE_POLICY if "GETENV" not in line]
#: A failure is told rightly if its message names the cause, in whatever words.
CAUSES = {
    "killed": "signal|killed",
    "memory": "memory",
    "walltime": "time",
    "hold": "allocation expired",
    "files": "absent.txt|input",
    "removed": "removed",
}


def verdict(trial, outcome):
    """In a few words, what is wrong with a host's answer."""
    scenario, faults = trial.scenario, []
    try:
        told = outcome()
    except AssertionError as error:
        if "Still waiting" not in str(error):
            raise
        told = None
    if told is None:
        faults.append("never ends")
    elif told.ok:
        if told.output != FULL_OUTPUT or scenario.state != "complete":
            faults.append("success, output cut short" if "done" not in told.output else "success")
    elif scenario.state == "complete":
        faults.append("fails a healthy job")
    elif (
        told.exit_code != 3
        if scenario.failure == "exit_code"
        else not re.search(CAUSES[scenario.failure], told.message)
    ):
        faults.append("wrong reason")
    if len(trial.starts()) > (scenario.starts or 1):
        faults.append("runs twice")
    return faults


def run_table(server, trials, patience):
    """All but the scenario that kills the host."""
    trials = [trial for trial in trials if not trial.scenario.host_dies]
    futures = begin(server, trials, patience)
    wait(futures.values())
    return {trial.scenario.name: verdict(trial, futures[trial.scenario.name].result) for trial in trials}


def run_column(server, start, patience, resend=False):
    trials = [Trial(scenario, server.pool, server.directory / "trials") for scenario in SCENARIOS]
    for trial in trials:
        stall = stall_at("submit") if trial.scenario.host_dies else {}
        server.add(trial.scenario.name, trial.line, {**trial.settings, **stall})
    start(stalling=True)
    faults = run_table(server, trials, patience)

    def submit():
        with contextlib.suppress(requests.ConnectionError):
            server.submit("host_killed")

    threading.Thread(target=submit).start()
    server.await_stall("submit")
    server.kill()
    start()
    if resend:
        server.send("host_killed")
    faults["host_killed"] = verdict(trials[-1], lambda: server.outcome("host_killed", patience))
    return with_leftovers(faults, trials)


def with_leftovers(faults, trials):
    with contextlib.suppress(AssertionError):
        pools.assert_empty(trials[0].pool)
    for trial in trials:
        if trial.queue():
            faults[trial.scenario.name].append("left in the queue")
    return faults


def pulsar_column(options, pool, directory, manager):
    with Pulsar(directory, pool, options.pulsar) as pulsar:
        return run_column(pulsar, lambda **how: pulsar.start({"_default_": manager}, **how), options.patience, True)


def galaxy_column(options, pool, directory, runner):
    with Galaxy(directory, pool, options.galaxy) as galaxy:
        return run_column(galaxy, lambda **how: galaxy.start({"htcondor": runner}, **how), options.patience)


def both_column(options, pool, directory, manager):
    """Galaxy's REST runner never sends a job again, so the last scenario does not apply."""
    pulsar, galaxy = Pulsar(directory / "p", pool, options.pulsar), Galaxy(directory / "g", pool, options.galaxy)
    with pulsar, galaxy:
        pulsar.start({"_default_": manager})
        trials = [Trial(scenario, pool, directory / "trials") for scenario in SCENARIOS if not scenario.host_dies]
        remote = {"url": pulsar.url + "/", "default_file_action": "transfer", "dependency_resolution": "none"}
        for trial in trials:
            settings = {f"submit_{key}": value for key, value in trial.settings.items()}
            galaxy.add(trial.scenario.name, trial.line, {**remote, **settings}, "pulsar")
        galaxy.start({"pulsar": {"load": "galaxy.jobs.runners.pulsar:PulsarRESTJobRunner"}})
        # Here Galaxy's few workers set every job's metadata themselves, which takes minutes.
        return with_leftovers(run_table(galaxy, trials, 3 * options.patience), trials)


MANAGER = {"type": "queued_htcondor", **QUICK}
COLUMNS = {
    "pulsar-stock": ("Pulsar, `queued_condor`", pulsar_column, {"type": "queued_condor"}),
    "pulsar-ours": ("Pulsar, ours", pulsar_column, MANAGER),
    "galaxy-stock": ("Galaxy, stock runner", galaxy_column, STOCK),
    "galaxy-ours": ("Galaxy, ours", galaxy_column, {**OURS, **QUICK}),
    "both-ours": ("Galaxy to our Pulsar", both_column, {**MANAGER, "failure_exit_code": 199}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pulsar", type=Path, required=True, metavar="VENV")
    parser.add_argument("--galaxy", type=Path, required=True, metavar="VENV")
    parser.add_argument("--only", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    parser.add_argument("--patience", type=float, default=180, help="seconds after which a job is said never to end")
    options = parser.parse_args()
    options.pulsar, options.galaxy = options.pulsar.absolute(), options.galaxy.absolute()
    results = {}
    for title, run, configuration in (COLUMNS[key] for key in options.only):
        with plugged(options.pulsar), tempfile.TemporaryDirectory() as directory, Sandbox(config=POLICY) as pool:
            results[title] = run(options, pool, Path(directory), configuration)
        print(title, results[title], file=sys.stderr, flush=True)
    rows = [["Scenario", *results], ["---"] * (len(results) + 1)]
    for scenario in SCENARIOS:
        cells = (", ".join(faults.get(scenario.name, ["n/a"])) or "right" for faults in results.values())
        rows.append([scenario.title, *cells])
    scores = (f"**{sum(not found for found in faults.values())} of {len(faults)}**" for faults in results.values())
    for row in (*rows, ["**Right**", *scores]):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
