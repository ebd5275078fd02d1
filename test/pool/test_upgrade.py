"""An earlier release's own code leaves jobs in every state, on a real pool. This one then ends each of them once."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import pools, releases, until_file
from support.crashes import Trial
from support.driving import engine_in, finish, noting, outcomes, starts

#: Where the old submitter is killed. "after act" leaves jobs in the queue, and "before act" leaves them on hold 15.
POINTS = ("before submit", "after submit", "before act", "after act", "never")


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return releases.checkout(releases.FIRST, tmp_path_factory.mktemp("first"))


def run_old(old, *arguments, cwd, **variables):
    env = {**os.environ, "PYTHONPATH": f"{old}:{old}/test", **variables}
    return subprocess.run([sys.executable, *map(str, arguments)], env=env, cwd=cwd, capture_output=True, text=True)


def each(function, items):
    with ThreadPoolExecutor(3) as threads:
        return list(threads.map(function, items))


@pytest.mark.parametrize("commit", [pytest.param(releases.FIRST, marks=pytest.mark.core), releases.SECOND])
def test_file_ledgers(commit, pool, tmp_path):
    old, is_first = releases.checkout(commit, tmp_path / "release"), commit == releases.FIRST

    def leave(case):
        point, then = case
        directory = tmp_path / f"{point}-{then}".replace(" ", "-")
        directory.mkdir()
        wait = "true" if point == "never" else until_file(tmp_path / "go")
        code = f"""from support.driving import *
engine = doomed_engine(Path({str(directory)!r}), None, {"after nothing" if point == "never" else point!r})
finish(engine, engine.launch({{name: noting(Path({str(directory)!r}), name, {wait!r}) for name in "ab"}}))"""
        done = run_old(old, "-c", code, cwd=directory)
        assert done.returncode == (0 if point == "never" else -signal.SIGKILL), done.stderr
        assert (directory / "ledger/a/1.jsonl").read_text().startswith(f"pulsar_like ledger {1 if is_first else 2} ")
        return directory

    # The second release opens its barrier with an edit, and not with a release.
    cases = [(point, then) for point in POINTS for then in ("launch", "recover")] + [("before act", "status")]
    cases = cases if is_first else [(point.replace("act", "edit"), then) for point, then in cases]
    directories = each(leave, cases)
    assert len(pools.queue(pool, "JobStatus == 5 && HoldReasonCode == 15") if is_first else pools.closed(pool)) == 10
    (tmp_path / "go").touch()

    def carry_on(case, directory):
        engine, jobs = engine_in(directory), {name: noting(directory, name) for name in "ab"}
        if case[1] == "recover":
            interrupted = {name: status for name, status in engine.recover(jobs).items() if status.interrupted}
            assert bool(interrupted) == (case[0] == "before submit")
            engine.launch({name: jobs[name] for name in engine.reopen(interrupted)})
        elif case[1] == "launch":
            engine.launch(jobs)
        assert outcomes(finish(engine, jobs)) == dict.fromkeys(jobs, "complete"), case
        engine.shutdown()

    each(lambda pair: carry_on(*pair), zip(cases, directories, strict=True))
    pools.assert_empty(pool)
    assert [starts(directory) for directory in directories] == [{"a": 1, "b": 1}] * len(cases)


def test_stores(old, pool, tmp_path, new_store):
    def trial(point):
        # With batches of two, a kill at the second batch leaves the job half sent.
        job = Trial(tmp_path / point.replace(" ", "-"), new_store(), size=6, options=["--max-in-flight", "2"])
        when = "after nothing#1" if point == "never" else f"{point}#2"
        arguments = (old / "test/support/dying.py", when, "run", *job._arguments)
        done = run_old(old, *arguments, cwd=job.directory, PULSAR_LIKE_HOME=str(job.directory))
        assert done.returncode == (0 if point == "never" else -signal.SIGKILL), done.stderr
        assert point != "never" or json.loads(done.stdout)["state"] == "complete"
        job.complete()

    each(trial, POINTS)
    pools.assert_empty(pool)
