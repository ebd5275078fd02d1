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
LAUNCHES, THREADS = 600, 16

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

# Each of these defines `submit(n)`, which queues one job with a log of its own and returns when it is free to start.
_BARE_LOOP = """
import htcondor2
schedd, threads = htcondor2.Schedd(), 1
def submit(n):
    files = {"output": f"{n}.out", "error": f"{n}.err", "log": f"{n}.log"}
    schedd.submit(htcondor2.Submit({"executable": "/bin/echo", "arguments": str(n), **files}))
"""
_ENGINE = """
from pulsar_like.htcondor import Engine, FileLedger, JobSpec
engine = Engine(FileLedger("ledger"))
def submit(n):
    spec = JobSpec(["/bin/echo", str(n)], stdout=f"{n}.out", stderr=f"{n}.err", log=f"{n}.log")
    assert engine.launch({f"job{n}": spec})[f"job{n}"].state == "queued"
"""
_CLIENT = """
import pulsar_like
client = pulsar_like.Client(store=store)
def submit(n):
    assert client.submit(["/bin/echo", str(n)]).wait_submitted().state == "queued"
"""
_FROM_THREADS = """
import concurrent.futures, sys, time
launches, threads, store = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
{}
submit(launches)  # This loads the bindings and finds the schedd.
began = time.perf_counter()
with concurrent.futures.ThreadPoolExecutor(threads) as pool:
    list((pool.map if threads > 1 else map)(submit, range(launches)))
print(time.perf_counter() - began)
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


def submit_file(store: str | None) -> float:
    """The whole `pulsar-like submit job.sub`, or without a store `condor_submit job.sub`."""
    with bench() as here:
        streams = "output = $(Process).out\nerror = $(Process).err\nlog = job.log"
        text = f"executable = /bin/echo\narguments = $(Process)\n{streams}\nqueue {SUBJOBS}\n"
        (here.directory / "job.sub").write_text(text)
        return _timed(
            [[*COMMAND, "submit", "--store", store, "job.sub"] if store else ["condor_submit", "job.sub"]], here
        )


def one_by_one(store: str) -> tuple[float, float]:
    """The median seconds for one job in a running process: ours, and a bare Schedd.submit."""
    with bench() as here:
        ours, theirs = map(float, here.run(sys.executable, "-c", _ONE_BY_ONE, _SINGLES, store).split())
        here.check_idle(2 * _SINGLES)
        return ours, theirs


def _from_threads(script: str, store: str = "") -> float:
    with bench() as here:
        seconds = float(here.run(sys.executable, "-c", _FROM_THREADS.format(script), LAUNCHES, THREADS, store))
        here.check_idle(LAUNCHES + 1)
        if here.pool.run("condor_q", "-constraint", 'PulsarLikeBarrier =?= "closed"', "-af", "ProcId"):
            raise RuntimeError("A start barrier was left closed")
        return seconds


def bare_loop() -> float:
    """The seconds for LAUNCHES calls of Schedd.submit, one after another."""
    return _from_threads(_BARE_LOOP)


def engine_from_threads() -> float:
    return _from_threads(_ENGINE)


def client_from_threads(store: str) -> float:
    return _from_threads(_CLIENT, store)
