"""How soon 1,000 calls of Executor.submit are in the queue: python -m benchmarks.executor [--repeat N]

Ours and one bare submit of 1,000 procs take turns on one schedd without a startd, in one process.
"""

import argparse
import os
import statistics
import time

from support import pools

from pulsar_like import Executor
from pulsar_like.managers import QueuedHTCondorManager

from .__main__ import row
from .submitting import Bench, bench

CALLS = 1000


def bare(here: Bench) -> float:
    import htcondor2

    job = {"executable": "/bin/echo", "arguments": "$(n)", "output": "$(n).out", "error": "$(n).err", "log": "jobs.log"}
    schedd, began = htcondor2.Schedd(), time.perf_counter()
    schedd.submit(htcondor2.Submit(job), itemdata=({"n": str(n)} for n in range(CALLS)))
    seconds = time.perf_counter() - began
    here.check_idle(CALLS)
    return seconds


def ours(here: Bench) -> float:
    """Time from the first `submit` until the manager has every call recorded and free to start."""
    launch, launched = QueuedHTCondorManager.launch, []

    def timed(manager, jobs):
        statuses = launch(manager, jobs)
        launched.extend([time.perf_counter()] * len(jobs))
        return statuses

    QueuedHTCondorManager.launch = timed
    executor = Executor(type="queued_htcondor")
    try:
        # The baseline has loaded the bindings before its clock starts, and this call has our helper do the same.
        first = executor.submit(abs, 0)
        while not launched:
            time.sleep(0.01)
        first.cancel()
        pools.assert_empty(here.pool)
        began = time.perf_counter()
        for n in range(CALLS):
            executor.submit(lambda x: x * x, n)
        while len(launched) <= CALLS:
            time.sleep(0.01)
        here.check_idle(CALLS)
        return launched[-1] - began
    finally:
        QueuedHTCondorManager.launch = launch
        executor.terminate_workers()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=7)
    seconds, loads = {ours: [], bare: []}, []
    repeat = parser.parse_args().repeat
    with bench() as here:
        os.environ.update(here.options["env"])
        os.chdir(here.directory)
        for _ in range(repeat):
            for measure, found in seconds.items():
                found.append(measure(here))
                loads.append(os.getloadavg()[0])
                pools.empty(here.pool)
    row(f"{CALLS:,} calls of `Executor.submit`; one bare submit", seconds[ours], seconds[bare], at_most=3)
    print(f"The load average was {statistics.median(loads):.1f}.")


if __name__ == "__main__":
    main()
