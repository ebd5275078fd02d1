"""The table of scenarios, through Ganga. As a command, it sets our backend beside Ganga's own:

    PYTHONPATH=test python -m hosts.ganga.trials

That needs the htcondor 24.12 bindings, without which Ganga's own backend cannot submit.
"""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hosts.ganga.session import GangaDied, GangaError, Session
from hosts.scenarios import QUICK, SCENARIOS, Trial
from support import pools

from pulsar_like.sandbox import Sandbox

OURS, STOCK = "HTCondor(settings={!r})", "Condor(cdf_options={!r})"
STATUSES = {"complete": "completed", "failed": "failed"}


def _create(ganga, trial, backend):
    script = trial.directory / "job.sh"
    script.write_text(f"#!/bin/sh\n{trial.line}\n")
    script.chmod(0o755)
    application = f"Executable(exe={str(script)!r}, args=[])"
    return f"jobs({ganga.value(f'Job(application={application}, backend={backend.format(trial.settings)}).id')})"


def _last_word(ganga, job, patience):
    with contextlib.suppress(AssertionError):  # A job that never ends is a result too.
        ganga.ends(job, patience)
    facts = ganga.value(f"facts({job})")
    stdout = Path(facts["outputdir"], "stdout")
    return dict(facts, stdout=stdout.read_text() if stdout.exists() else "")


def _run(ganga, trial, backend, patience):
    job = _create(ganga, trial, backend)
    try:
        ganga.run(f"{job}.submit()")
    except GangaError as error:  # As condor_submit does, we refuse a job whose input is missing.
        if trial.scenario.name != "missing_input" or "absent.txt" not in str(error):
            raise
    trial.disturb()
    return _last_word(ganga, job, patience)


def _run_and_die(trial, backend, patience):
    with Session(trial.pool, trial.directory / "ganga", QUICK) as ganga, contextlib.suppress(GangaDied):
        job = _create(ganga, trial, backend)
        ganga.run(f"after_submit(1, die); {job}.submit()")
    assert ganga.process.returncode == -9 and trial.queue()
    with Session(trial.pool, trial.directory / "ganga", QUICK, lock_seconds=0) as ganga:
        ganga.run(f"enableMonitoring()\nif {job}.status == 'new': {job}.submit()")
        return _last_word(ganga, job, patience)


@contextlib.contextmanager
def all_trials(pool, directory, backend=OURS, patience=200):
    """Starts them all at once. For each scenario's name: its trial, and the future of what Ganga says in the end."""
    trials = [Trial(scenario, pool, directory) for scenario in SCENARIOS]
    with Session(pool, directory / "ganga", QUICK) as ganga, ThreadPoolExecutor(len(trials)) as threads:
        yield {
            trial.scenario.name: (
                trial,
                threads.submit(_run_and_die, trial, backend, patience)
                if trial.scenario.host_dies
                else threads.submit(_run, ganga, trial, backend, patience),
            )
            for trial in trials
        }


def _verdict(trial, facts):
    scenario, left = trial.scenario, trial.queue()
    right = facts["status"] == STATUSES[scenario.state] and scenario.starts in (None, len(trial.starts())) and not left
    explained = all(word in (facts["reason"] or "") for word in scenario.words)
    notes = [f"`{facts['status']}`" + (f" ({facts['failure']})" if facts["failure"] else "")]
    notes += ["no reason"] * (not explained) + ["left in the queue"] * bool(left)
    notes += [f"started {len(trial.starts())} times"] * (scenario.starts not in (None, len(trial.starts())))
    return f"{'right' if right and explained else 'partly right' if right else 'wrong'}: {', '.join(notes)}"


def main():
    columns = []
    for backend in (OURS, STOCK):
        with tempfile.TemporaryDirectory() as directory, Sandbox(config=pools.SITE_POLICY) as pool:
            with all_trials(pool, Path(directory), backend, patience=150) as running:
                results = [(trial, future.result()) for trial, future in running.values()]
            with contextlib.suppress(AssertionError):
                pools.assert_empty(pool)
            columns.append([_verdict(*result) for result in results])
    print("| Scenario | `HTCondor` (ours) | `Condor` (Ganga's) |\n|---|---|---|")
    for scenario, ours, stock in zip(SCENARIOS, *columns, strict=True):
        print(f"| {scenario.title} | {ours} | {stock} |")


if __name__ == "__main__":
    main()
