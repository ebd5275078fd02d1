"""Mixed jobs from several processes, on three schedds and a MongoDB replica set of three, under seeded faults.

python -m benchmarks.soak [MINUTES [SEED]]
"""

import contextlib
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from support import pools, several, wait_for
from support.mongod import ReplicaSet

from pulsar_like.htcondor.schedd.child_process import ChildProcess
from pulsar_like.sandbox import Sandbox, SandboxError

from . import soak_worker
from .scaling import footprint
from .soak_audit import audit

#: The first worker is paused but never killed, so that a leak would show. Two others race for the same names.
SERIES = ("steady", "own", "shared", "shared")
_VICTIMS = ("schedd", "primary", "secondary", "helper", "worker")
_FAULTS = [*((victim, harm) for victim in _VICTIMS for harm in ("killed", "paused")), ("primary", "rolled back")]
_SITE = ("MAX_HISTORY_LOG = 1000000000", "MAX_DEFAULT_LOG = 200 Mb", "NUM_CPUS = 16")
# A schedd that is killed just as it starts a job holds it for running until the lease is over: 40 minutes by default.
_SETTINGS = {"request_memory": "64M", "htcondor_timeout": 10, "job_lease_duration": 60}


class Soak:
    """Starts the workers, and harms them and the servers."""

    def __init__(self, sandboxes: list[Sandbox], replicas: ReplicaSet, seed: int) -> None:
        self.sandboxes, self.replicas, self.chance = sandboxes, replicas, random.Random(seed)
        self.workers = [self._start(series) for series in SERIES]
        self.faults: Counter[str] = Counter()

    def _start(self, series: str) -> ChildProcess:
        with open("workers.log", "a") as log:
            return ChildProcess([sys.executable, "-m", soak_worker.__name__, series], stderr=log)

    def disturb(self, seconds: float) -> None:
        """Cause every kind of fault in a random order, again and again until the time is up."""
        end, coming = time.monotonic() + seconds, []
        while time.monotonic() < end:
            time.sleep(self.chance.uniform(1, 5))
            coming = coming or self.chance.sample(_FAULTS, len(_FAULTS))
            victim, harm = coming.pop()
            with open("workers.log", "a") as log:
                print(time.strftime("%F %T"), "FAULT:", victim, harm, file=log)
            with contextlib.suppress(SandboxError, ProcessLookupError):  # The victim is down already.
                self._cause(victim, harm)
                self.faults[f"{victim} {harm}"] += 1

    def _cause(self, victim: str, harm: str) -> None:
        # Every fault draws the same numbers, so that a seed gives the same faults whatever becomes of each.
        number = self.chance.randrange((victim, harm) == ("worker", "killed"), len(SERIES))
        which, seconds = self.chance.randrange(6), self.chance.uniform(1, 12)
        pid, member = self.workers[number].process.pid, None
        if victim == "schedd":
            pid = self.sandboxes[which % 3].pid("schedd")
        elif victim == "helper":
            if not (helpers := list(pools.children(pid))):
                raise ProcessLookupError
            pid = helpers[which % len(helpers)]
        elif victim != "worker":
            primary, secondaries = self.replicas.roles()
            member = primary if victim == "primary" else secondaries[which % 2]
            pid = member.pid
        if harm == "paused":
            with pools.paused(pid):
                time.sleep(seconds)
        elif harm == "rolled back":
            self.replicas.lose_latest_writes()
        elif member:
            member.kill()
            time.sleep(seconds / 2)
            member.launch()
        else:
            os.kill(pid, signal.SIGKILL)
            if victim == "worker":
                self.workers[number].close()
                self.workers[number] = self._start(SERIES[number])


@contextlib.contextmanager
def sampling(pid: int) -> Iterator[list[tuple[float, int]]]:
    """Measure the memory and descriptors of a process and its helpers every second."""
    samples, over = [], threading.Event()

    def sample() -> None:
        while not over.wait(1):
            samples.append(footprint(pid, "VmRSS"))

    threading.Thread(target=sample).start()
    try:
        yield samples
    finally:
        over.set()


def growth(samples: list[tuple[float, int]]) -> list[str]:
    """Compare the last fifth of the run with the second. The first one includes the start."""
    size = len(samples) // 5
    fifths = [list(map(statistics.median, zip(*samples[n * size :][:size], strict=True))) for n in range(5)]
    print("The steady worker and its helpers:", ", ".join(f"{mb:.1f} MB {fds:.0f} fds" for mb, fds in fifths))
    (early_mb, early_fds), (late_mb, late_fds) = fifths[1], fifths[4]
    return ["Memory or descriptors have grown"] if late_mb > 1.05 * early_mb or late_fds > early_fds + 5 else []


def run(sandboxes: list[Sandbox], replicas: ReplicaSet, minutes: float, seed: int) -> list[str]:
    """Return a line for each thing that went wrong."""
    config = {"store": replicas.url(), "manager": several.settings_for(sandboxes, **_SETTINGS)}
    Path(soak_worker.CONFIG).write_text(json.dumps(config))
    soak = Soak(sandboxes, replicas, seed)
    with sampling(soak.workers[0].process.pid) as samples:
        soak.disturb(60 * minutes)
    Path("stop").touch()
    wrong = [f"A worker exited with {code}" for worker in soak.workers if (code := worker.process.wait(600))]
    wait_for(lambda: all(map(pools.answers, sandboxes)), what="the schedds")
    client, names = soak_worker.connect()
    with client:
        jobs = list(map(client.job, names))
        for job in jobs:  # A worker that was killed just before the end has left its jobs unfinished.
            if not all(result.final and not result.interrupted for result in job):
                soak_worker.see_through(client, job.name)
        wrong += client.reconcile().problems
        results = [result for job in jobs for result in job]
    wait_for(lambda: not any(map(pools.queue, sandboxes)), what="empty queues")
    singles = sum("-single-" in name for name in names)
    print(f"{len(names)} jobs, {singles} of them concurrent single submits, had {len(results)} subjobs:")
    print(dict(Counter(result.failure or result.state for result in results)))
    print(f"{soak.faults.total()} faults: {dict(sorted(soak.faults.items()))}")
    print(f"MongoDB had {replicas.failovers()} failovers and {replicas.rollbacks()} rollbacks.")
    if soak.faults["primary rolled back"] and not replicas.rollbacks():
        wrong.append("The faults caused no rollback")
    if "Traceback" in Path("workers.log").read_text():
        wrong.append("A worker logged a traceback")
    return wrong + growth(samples) + audit(sandboxes, replicas.url(), results)


def main(minutes: float = 15, seed: float = 1) -> None:
    directory = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"The logs are kept in {directory}", flush=True)
    os.environ.update(PULSAR_LIKE_HOME=str(directory), PYTHONPATH=str(Path(__file__).parent.parent))
    os.chdir(directory)
    with several.three_schedds(*_SITE, directory=directory) as sandboxes, ReplicaSet(directory) as replicas:
        wrong = run(sandboxes, replicas, minutes, int(seed))
    print("\n".join(wrong) or "Every outcome matches its schedd's history and was delivered. The queues are empty.")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
