"""Mixed jobs from several processes on one MongoDB store, under seeded faults.

python -m benchmarks.soak [MINUTES [SEED]]
"""

import contextlib
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from support import pools, wait_for
from support.mongod import Mongod

from pulsar_like import Result
from pulsar_like.htcondor.schedd.child_process import ChildProcess
from pulsar_like.sandbox import Sandbox, SandboxError

from . import soak_worker
from .scaling import footprint

#: The first worker is paused but never killed, so that a leak would show. Two others race for the same names.
SERIES = ("steady", "own", "shared", "shared")
_ATTRIBUTES = ("PulsarLikeJob", "NumJobStarts", "ExitBySignal", "ExitCode", "LastHoldReasonCode", "PulsarLikeBarrier")


class Soak:
    def __init__(self, pool: Sandbox, mongod: Mongod, seed: int) -> None:
        self.pool, self.mongod, self.chance = pool, mongod, random.Random(seed)
        self.workers = [self.start(series) for series in SERIES]
        self.faults: Counter[str] = Counter()

    def start(self, series: str) -> ChildProcess:
        with open("workers.log", "a") as log:
            return ChildProcess([sys.executable, "-m", soak_worker.__name__, self.mongod.url(), series], stderr=log)

    def fault(self) -> None:
        what, killing = self.chance.choice(("schedd", "mongod", "helper", "worker")), self.chance.random() < 0.5
        number, seconds = self.chance.randrange(killing and what == "worker", len(SERIES)), self.chance.uniform(1, 12)
        worker = self.workers[number].process.pid
        with contextlib.suppress(SandboxError, ProcessLookupError, StopIteration):  # It is down already.
            if what == "schedd":
                pid = self.pool.pid("schedd")
            else:
                pid = {"mongod": self.mongod.pid, "worker": worker}.get(what) or next(iter(pools.children(worker)))
            if not killing:
                with pools.paused(pid):
                    time.sleep(seconds)
            elif what == "mongod":
                self.mongod.kill()
                self.mongod.start()
            else:
                os.kill(pid, signal.SIGKILL)
                if what == "worker":
                    self.workers[number].close()
                    self.workers[number] = self.start(SERIES[number])
            self.faults[f"{what} {'killed' if killing else 'paused'}"] += 1


def in_history(ad: dict[str, Any]) -> str:
    """How HTCondor says that a proc ended."""
    if ad["JobStatus"] == 4:
        return "killed" if ad["ExitBySignal"] else "exit_code" if ad["ExitCode"] else "complete"
    return {3: "walltime", 13: "files"}.get(ad.get("LastHoldReasonCode"), "cancelled")


def audit(pool: Sandbox, results: list[Result]) -> list[str]:
    history = {f"{ad['ClusterId']}.{ad['ProcId']}": ad for ad in pools.history(pool, "true", *_ATTRIBUTES)}
    delivered = set(Path("delivered").read_text().splitlines())
    faults = []
    for result in results:
        ours, meant = result.failure or result.state, soak_worker.kinds_of(result.job)[result.index]
        ad = history.pop(result.external_id or "", None)
        theirs = in_history(ad) if ad else "submit"
        if not ours == theirs == meant:
            faults.append(f"Meant to end as {meant}, and HTCondor says {theirs}: {result}")
        if f"{result.job} {result.index} {result.attempt}" not in delivered:
            faults.append(f"Never delivered: {result}")
    # What is left are the clusters that lost a race or were given up. None may have got past its first hold.
    faults += [
        f"Ran unrecorded, or twice: {ad}"
        for ad in history.values()
        if ad["JobStatus"] != 3 or ad.get("NumJobStarts") or ad.get("PulsarLikeBarrier") == "open"
    ]
    print(f"{len(history)} surplus procs were removed from their first hold.")
    return faults


def run(pool: Sandbox, mongod: Mongod, minutes: float, seed: int) -> list[str]:
    soak, samples, end = Soak(pool, mongod, seed), [], time.monotonic() + 60 * minutes
    while time.monotonic() < end:
        time.sleep(soak.chance.uniform(1, 7))
        samples.append(footprint(soak.workers[0].process.pid, "VmRSS"))
        soak.fault()
    Path("stop").touch()
    faults = [f"A worker exited with {code}" for worker in soak.workers if (code := worker.process.wait(600))]
    with soak_worker.connect(mongod.url()) as client:
        for name in client.names():
            soak_worker.see_through(client, name)
        faults += client.reconcile().problems
        results = [result for name in client.names() for result in client.job(name).wait().subjobs]
    wait_for(lambda: not pools.queue(pool), what="an empty queue")
    print(f"{len({result.job for result in results})} jobs: {dict(Counter(r.failure or r.state for r in results))}")
    print(f"{soak.faults.total()} faults: {dict(sorted(soak.faults.items()))}")
    fifth = len(samples) // 5
    fifths = [list(map(statistics.median, zip(*samples[n * fifth :][:fifth], strict=True))) for n in range(5)]
    print("The steady worker and its helper, by fifths:", ", ".join(f"{mb:.1f} MB {fds:.0f} fds" for mb, fds in fifths))
    if fifths[4][0] > 1.05 * fifths[1][0] or fifths[4][1] > fifths[1][1] + 5:
        faults.append("Memory or descriptors have grown")
    return faults + audit(pool, results)


def main(minutes: float = 15, seed: float = 1) -> None:
    directory = tempfile.mkdtemp(prefix="soak-")
    print(f"The logs are kept in {directory}", flush=True)
    os.environ.update(PULSAR_LIKE_HOME=directory, PYTHONPATH=str(Path(__file__).parent.parent))
    os.chdir(directory)
    with Sandbox("pool", config=["MAX_HISTORY_LOG = 1000000000", "NUM_CPUS = 16"]) as pool, Mongod("mongod") as mongod:
        os.environ.update(pool.environ)
        faults = run(pool, mongod, minutes, int(seed))
    print("\n".join(faults) or "Every outcome matches HTCondor's history and was delivered; the queue is empty.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
