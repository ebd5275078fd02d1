"""Submitting, against HTCondor's own ways to do it. Each run has a fresh schedd, no startd and an empty store."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from support import pools
from support.commands import COMMAND

from pulsar_like.sandbox import Sandbox

SUBJOBS = 3000
_SINGLES = 200

_BARE = """
import sys, htcondor2
count = int(sys.argv[1])
job = {"executable": "/bin/echo", "arguments": "$(n)", "output": "$(n).out", "error": "$(n).err", "log": "jobs.log"}
items = ({"n": str(n)} for n in range(count))
assert htcondor2.Schedd().submit(htcondor2.Submit(job), itemdata=items).num_procs() == count
"""
# Both in one process, and in turns, so that they meet the same queue and the same load.
_ONE_BY_ONE = """
import statistics, sys, time, htcondor2, pulsar_like
job = {"executable": "/bin/echo", "arguments": "hello", "output": "out", "error": "err", "log": "job.log"}
schedd, times = htcondor2.Schedd(), []
def seconds(call):
    time.sleep(0.02)  # Lets the schedd finish with the last one.
    began = time.perf_counter()
    call()
    return time.perf_counter() - began
with pulsar_like.Client(store=sys.argv[2]) as client:
    def ours():
        assert client.submit(["/bin/echo", "hello"]).wait_submitted().state == "queued"
    for _ in range(int(sys.argv[1])):
        times.append((seconds(ours), seconds(lambda: schedd.submit(htcondor2.Submit(job)))))
print(*map(statistics.median, zip(*times)))
"""


class Bench:
    """A schedd, and a directory in which commands run against it."""

    def __init__(self, pool: Sandbox, directory: Path) -> None:
        self.pool, self.directory = pool, directory
        self.options = {"cwd": directory, "env": {**os.environ, **pool.environ, "PULSAR_LIKE_HOME": str(directory)}}

    def run(self, *command: object) -> str:
        return subprocess.run(
            list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **self.options
        ).stdout

    def submit_command(self, store: str, subjobs: int) -> list[str]:
        (self.directory / "each").write_text("".join(f"{n}\n" for n in range(subjobs)))
        return ["submit", "--store", store, "--name", "job", "--each", "each", "--", "/bin/echo", "{}"]

    def check_idle(self, count: int) -> None:
        idle = len(self.pool.run("condor_q", "-constraint", "JobStatus == 1", "-af", "ProcId").split())
        if idle != count:
            raise RuntimeError(f"{idle} jobs are idle, not {count}")


@contextlib.contextmanager
def bench() -> Iterator[Bench]:
    with Sandbox(config=(*pools.NO_STARTD, "SCHEDD_INTERVAL = 300", "PERIODIC_EXPR_INTERVAL = 60")) as pool:
        with tempfile.TemporaryDirectory() as directory:
            yield Bench(pool, Path(directory))


def _timed(commands: list[list[str]], here: Bench) -> float:
    began = time.perf_counter()
    for command in commands:
        subprocess.run(command, check=True, capture_output=True, **here.options)
    seconds = time.perf_counter() - began
    here.check_idle(SUBJOBS)
    return seconds


def durably(store: str) -> float:
    """The whole `pulsar-like submit` process."""
    with bench() as here:
        return _timed([[*COMMAND, *here.submit_command(store, SUBJOBS)]], here)


def bare() -> float:
    """A whole script with one Schedd.submit."""
    with bench() as here:
        return _timed([[sys.executable, "-c", _BARE, str(SUBJOBS)]], here)


def tool_per_job() -> float:
    with bench() as here:
        for n in range(SUBJOBS):
            lines = ("executable = /bin/echo", f"arguments = {n}", f"output = {n}.out", f"error = {n}.err")
            (here.directory / f"{n}.sub").write_text("\n".join((*lines, f"log = {n}.log", "queue\n")))
        return _timed([["condor_submit", f"{n}.sub"] for n in range(SUBJOBS)], here)


def one_by_one(store: str) -> tuple[float, float]:
    """The median seconds for one job in a running process: ours, and a bare Schedd.submit."""
    with bench() as here:
        ours, theirs = map(float, here.run(sys.executable, "-c", _ONE_BY_ONE, _SINGLES, store).split())
        here.check_idle(2 * _SINGLES)
        return ours, theirs
