"""The long form of the crash test: python -m benchmarks.crashes [KILLS]"""

import contextlib
import itertools
import os
import random
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import pools
from support.crashes import Trial
from support.mongod import Mongod

from pulsar_like.sandbox import Sandbox, SandboxError

_SITE = ["SUBMIT_FACTORY_JOBS_BY_DEFAULT = true"]


def _release_at_random(pool: Sandbox, over: threading.Event, count: Counter[str]) -> None:
    while not over.wait(random.expovariate(5)):
        count["releases"] += 1
        with contextlib.suppress(SandboxError):  # It fails when nothing is held.
            pool.run("condor_release", "-all")


def main(kills: int) -> None:
    deaths: Counter[str] = Counter()
    jobs, seeds = [], itertools.count()
    with tempfile.TemporaryDirectory() as name, Sandbox(config=_SITE) as pool, Mongod(Path(name, "mongod")) as mongod:
        os.environ.update(pool.environ)

        def work(_: int) -> None:
            while deaths.total() < kills:
                seed = next(seeds)
                kind, store = ("MongoDB", mongod.url(f"c{seed}")) if seed % 2 else ("SQLite", f"{name}/{seed}.sqlite")
                job = Trial(Path(name, f"seed-{seed}"), store, options=["--max-in-flight", 2 + seed % 3])
                deaths.update([kind] * job.kill_at_random(seed))
                job.complete()
                jobs.append(job)

        over, outside = threading.Event(), Counter[str]()
        with ThreadPoolExecutor(6) as threads:
            threads.submit(_release_at_random, pool, over, outside)
            try:
                list(threads.map(work, range(5)))
            finally:
                over.set()
        pools.assert_empty(pool)
        # Once more, now that nothing is left that could still run.
        wrong = [job.directory.name for job in jobs if job.ran() != job.lines]
    print(f"{deaths.total()} kills {dict(deaths)} in {len(jobs)} jobs of {len(jobs[0].lines)} subjobs.")
    print(f"Job factories were on by default, and condor_release -all ran {outside['releases']} times.")
    print(f"The queue is empty. Jobs with a line missing or doubled: {wrong or 'none'}")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 500)
