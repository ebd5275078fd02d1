"""How fast the Executor is: python -m benchmarks.executor [--only NAME] [--repeat N]

`submitting` is how soon 1,000 calls are in the queue of a schedd without a startd, against one bare submit. `short` and
`long` are maps with no chunksize, against fixed ones. `shared` is the disk that a large shared argument takes. Ours and
the baseline take turns on one pool, in one process.
"""

import argparse
import array
import contextlib
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from pathlib import Path

from support import pools

from pulsar_like import Executor
from pulsar_like.managers import QueuedHTCondorManager
from pulsar_like.sandbox import Sandbox

from .__main__ import line, row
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


def submitting(repeat: int) -> None:
    seconds = {ours: [], bare: []}
    with bench() as here:
        os.environ.update(here.options["env"])
        os.chdir(here.directory)
        for _ in range(repeat):
            for measure, found in seconds.items():
                found.append(measure(here))
                pools.empty(here.pool)
    row(f"{CALLS:,} calls of `Executor.submit`; one bare submit", seconds[ours], seconds[bare], at_most=3)


@contextlib.contextmanager
def own_pool(*config: str) -> Iterator[Path]:
    """Make a new pool this process's own, and give the library's home directory."""
    with Sandbox(config=config) as pool, tempfile.TemporaryDirectory() as directory:
        os.environ.update(pool.environ, PULSAR_LIKE_HOME=f"{directory}/home")
        os.chdir(directory)
        pools.await_machine(pool)
        yield Path(directory, "home")


def mapped(calls: int, seconds: float, chunksizes: Sequence[int | None], repeat: int) -> dict[int | None, list[float]]:
    """Time a map of calls that sleep, with each chunksize in turn."""
    found = {chunksize: [] for chunksize in chunksizes}
    for chunksize in list(chunksizes) * repeat:
        with Executor(type="queued_htcondor") as executor:
            executor.submit(abs, 0).result()
            began = time.perf_counter()
            if list(executor.map(time.sleep, [seconds] * calls, chunksize=chunksize)) != [None] * calls:
                raise RuntimeError("The map has other values")
            found[chunksize].append(time.perf_counter() - began)
    return found


def short(repeat: int) -> None:
    with own_pool():
        seconds = mapped(2000, 0.01, (None, 100, 250, 500), repeat)
    chosen = seconds.pop(None)
    best = min(seconds, key=lambda chunksize: statistics.median(seconds[chunksize]))
    row(f"2,000 calls of 10 ms; the best fixed `chunksize`, {best}", chosen, seconds[best], at_most=2)


def long(repeat: int) -> None:
    with own_pool("NUM_CPUS = 16"):
        seconds = mapped(16, 20, (None, 1), repeat)
    row("16 calls of 20 s; `chunksize=1`", seconds[None], seconds[1], at_most=1.2)


def shared(repeat: int) -> None:
    """Sample the size of the home directory while 50 calls, submitted one by one, share an array."""
    data, sizes = array.array("d", os.urandom(200_000_000)), []
    with own_pool("NUM_CPUS = 2") as home, Executor(type="queued_htcondor", request_memory="1G") as executor:
        futures = [executor.submit(lambda n, data: n + len(data), n, data) for n in range(50)]
        while wait(futures, timeout=0.2).not_done:
            sizes.append(int(subprocess.run(["du", "-sb", home], capture_output=True).stdout.split()[0]) / 1e6)
        if [future.result() for future in futures] != [n + len(data) for n in range(50)]:
            raise RuntimeError("The calls have other values")
    work = "50 calls that share 200 MB: the home directory at its largest"
    line(work, f"{max(sizes):.0f} MB", "", "", "250 MB", met=max(sizes) <= 250)


def main() -> None:
    measures = {measure.__name__: measure for measure in (submitting, short, long, shared)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=measures, action="append")
    parser.add_argument("--repeat", type=int, default=3)
    options = parser.parse_args()
    for name in options.only or measures:
        measures[name](options.repeat)
        print(f"The load average was {os.getloadavg()[0]:.1f}.")


if __name__ == "__main__":
    main()
