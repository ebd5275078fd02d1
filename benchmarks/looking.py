"""Looking at a job of very many subjobs, and listing very many jobs. Each look is a process of its own."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator

from support import pools, wait_for
from support.commands import COMMAND
from support.large import COMPLETE, FAILED, add_finished_jobs, give_outcomes

from pulsar_like import Client

from .scaling import Cost, cost_of
from .submitting import Bench, bench

IN_FLIGHT = 100
_PYTHON = """
import sys, time, pulsar_like.jobs, pulsar_like.stores.mongo
began = time.perf_counter()
with pulsar_like.Client(store=sys.argv[1]) as client:
    job = client.job("job")
    assert sum(job.counts.values()) == len(job) and job[len(job) // 2].state
print(time.perf_counter() - began, file=open("seconds", "w"))
"""
#: By the state of the job and then by the kind of look, the cost of each run.
Looks = dict[str, dict[str, list[Cost]]]


def _looks(here: Bench, store: str, size: int, repeat: int) -> dict[str, list[Cost]]:
    index = ["--store", store, "job", "--index", str(size // 2)]
    commands = {
        "`status`": ["status", "--store", store, "job"],
        "`status --index`": ["status", *index],
        "`logs --index`": ["logs", *index],
    }

    def in_python() -> Cost:
        cost = cost_of(here, [sys.executable, "-c", _PYTHON, store])
        return cost._replace(seconds=float((here.directory / "seconds").read_text()))

    looks = {name: [cost_of(here, [*COMMAND, *words]) for _ in range(repeat)] for name, words in commands.items()}
    return {**looks, "Python": [in_python() for _ in range(repeat)]}


@contextlib.contextmanager
def _submitter(here: Bench, command: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen([*COMMAND, *command], stderr=subprocess.DEVNULL, **here.options) as process:
        try:
            yield process
        finally:
            process.kill()


def looks_at_a_job(store: str, size: int, repeat: int) -> Looks:
    """The first subjobs stay idle in a real schedd throughout, and every look reads their event log."""
    found = {}
    with bench() as here:
        verb, *arguments = here.submit_command(store, size)
        with _submitter(here, [verb, "--max-in-flight", str(IN_FLIGHT), *arguments]):
            wait_for(lambda: len(pools.queue(here.pool)) == IN_FLIGHT, 600)
            found["most unsent"] = _looks(here, store, size, repeat)
        found["its submitter killed"] = {"`status`": [cost_of(here, [*COMMAND, "status", "--store", store, "job"])]}
        with Client(store=store, recover=False) as client:
            job = client.job("job")
            give_outcomes(job, range(IN_FLIGHT, size), lambda index: FAILED if index % 1000 == 999 else COMPLETE)
        time.sleep(2)  # For this long, a MongoDB store lists the last writes to every reader.
        found["most finished"] = _looks(here, store, size, repeat)
        here.check_idle(IN_FLIGHT)
    return found


def listing(store: str, jobs: int, repeat: int) -> list[float]:
    """Return the seconds of each `pulsar-like status` of this many finished jobs."""
    add_finished_jobs(store, jobs)
    time.sleep(2)
    seconds = []
    for _ in range(repeat):
        began = time.perf_counter()
        lines = subprocess.check_output([*COMMAND, "status", "--store", store]).splitlines()
        seconds.append(time.perf_counter() - began)
        if sum(line.endswith(b" 1 complete") for line in lines) != jobs:
            raise RuntimeError("Not every job was listed")
    return seconds
