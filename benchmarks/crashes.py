"""The long form of the crash test: python -m benchmarks.crashes [KILLS]"""

import contextlib
import itertools
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import pools
from support.commands import finish, start
from support.crashes import Trial
from support.mongod import Mongod

from pulsar_like.sandbox import Sandbox, SandboxError

from . import single_submits

_SITE = ["SUBMIT_FACTORY_JOBS_BY_DEFAULT = true"]


class SingleSubmits(Trial):
    """In place of the command and its one job, a script submits a job for each line from as many threads."""

    STEPS = 40

    def doomed(self, when: str, verb: str = "") -> subprocess.Popen[str]:
        program = [sys.executable, "-m", single_submits.__name__]
        return start(self.store, when, *self.lines, program=program, home=self.directory, cwd=self.directory)

    def complete(self) -> None:
        finish(self.doomed("0"))
        assert self.ran() == sorted(self.lines), (self.directory, self.ran())


def _release_at_random(pool: Sandbox, over: threading.Event, count: Counter[str]) -> None:
    while not over.wait(random.expovariate(5)):
        count["releases"] += 1
        with contextlib.suppress(SandboxError):  # It fails when nothing is held.
            pool.run("condor_release", "-all")


def main(kills: int) -> None:
    deaths: Counter[str] = Counter()
    trials, seeds, began = [], itertools.count(), time.monotonic()
    with tempfile.TemporaryDirectory() as name, Sandbox(config=_SITE) as pool, Mongod(Path(name, "mongod")) as mongod:
        os.environ.update(pool.environ, PYTHONPATH=str(Path(__file__).parent.parent))

        def work(_: int) -> None:
            while deaths.total() < kills:
                seed = next(seeds)
                kind, store = ("MongoDB", mongod.url(f"c{seed}")) if seed % 2 else ("SQLite", f"{name}/{seed}.sqlite")
                if seed // 2 % 3:
                    victim = "command"
                    trial = Trial(Path(name, f"seed-{seed}"), store, options=["--max-in-flight", 2 + seed % 3])
                else:
                    victim, trial = "script", SingleSubmits(Path(name, f"seed-{seed}"), store, size=8)
                deaths.update([f"{victim} on {kind}"] * trial.kill_at_random(seed))
                trial.complete()
                trials.append(trial)

        over, outside = threading.Event(), Counter[str]()
        with ThreadPoolExecutor(6) as threads:
            threads.submit(_release_at_random, pool, over, outside)
            try:
                list(threads.map(work, range(5)))
            finally:
                over.set()
        pools.assert_empty(pool)
        # Once more, now that nothing is left that could still run.
        wrong = [trial.directory.name for trial in trials if trial.ran() != trial.lines]
    print(f"{deaths.total()} kills in {time.monotonic() - began:.0f} s: {dict(sorted(deaths.items()))}.")
    print(f"{len(trials)} trials had {sum(len(trial.lines) for trial in trials)} subjobs.")
    print(f"Job factories were on by default, and condor_release -all ran {outside['releases']} times.")
    print(f"The queue is empty. Trials with a line missing or doubled: {wrong or 'none'}")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
