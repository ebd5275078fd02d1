"""Cancelling idle subjobs, against condor_rm on the same schedd, restarted from a copy of the same queue."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support import pools
from support.commands import COMMAND

from pulsar_like.sandbox import Sandbox

from .submitting import Bench

#: The work of each row, its number of subjobs, and how many of them share a cluster and a log.
CASES = (("Cancel 100,000 idle subjobs", 100_000, 1000), ("Cancel 10,000 one-job clusters", 10_000, 1))
CONFIG = (*pools.NO_STARTD, "SCHEDD_INTERVAL = 300", "PERIODIC_EXPR_INTERVAL = 60")

# The submit is not what is measured. One edit of a barrier for each of 10,000 clusters would take minutes, so the
# barriers are opened a thousand subjobs at a time.
_SUBMIT = """
import sys
from pulsar_like.cli import main
from pulsar_like.htcondor.engine import launch
from pulsar_like.htcondor.schedd.lookup import Lookup
launch.BATCH_SIZE, closed, open_now = int(sys.argv.pop(1)), [], Lookup.open
def open_later(lookup, attempts):
    closed.extend(attempts)
    if len(closed) >= 1000:
        open_now(lookup, closed)
        closed.clear()
Lookup.open = open_later
main()
"""


def job_count(pool: Sandbox) -> int:
    totals = pool.run("condor_q", "-totals", "-constraint", "ClusterId == 0 && ProcId == 0")
    return int(re.findall(r"Total for all users: (\d+) jobs", totals)[0])


def fill(here: Bench, store: str, subjobs: int, per_cluster: int) -> None:
    here.run(sys.executable, "-c", _SUBMIT, per_cluster, *here.submit_command(store, subjobs))
    free = 'JobStatus == 1 && PulsarLikeBarrier == "open"'
    clusters = here.pool.run("condor_q", "-constraint", free, "-af", "ClusterId").split()
    if (len(clusters), len(set(clusters))) != (subjobs, subjobs // per_cluster):
        raise RuntimeError(f"The queue has {len(clusters)} idle jobs in {len(set(clusters))} clusters")


def ours(here: Bench, store: str) -> float:
    began = time.perf_counter()
    subprocess.run([*COMMAND, "cancel", "--store", store, "job"], check=True, capture_output=True, **here.options)
    seconds = time.perf_counter() - began
    if job_count(here.pool):
        raise RuntimeError("The cancel left jobs in the queue")
    return seconds


def condor_rm(pool: Sandbox, subjobs: int) -> float:
    """The time until the last look that still saw a job, which errs in condor_rm's favour."""
    if job_count(pool) != subjobs:
        raise RuntimeError("The copy of the queue lacks jobs")
    patient = {**os.environ, **pool.environ, "_CONDOR_TOOL_TIMEOUT_MULTIPLIER": "20"}
    began = time.perf_counter()
    subprocess.run(["condor_rm", "-all"], check=True, capture_output=True, env=patient)
    seconds = asked = time.perf_counter() - began
    while job_count(pool):
        seconds = asked
        time.sleep(max(0.05, seconds / 30))
        asked = time.perf_counter() - began
    return seconds


def measure(store: str, subjobs: int, per_cluster: int) -> tuple[float, float]:
    """Return the seconds of a whole `pulsar-like cancel`, and of `condor_rm -all`, each until the queue is empty."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        queue, copy = directory / "pool/spool/job_queue.log", directory / "job_queue.log"
        with Sandbox(directory / "pool", config=CONFIG) as pool:
            here = Bench(pool, directory)
            fill(here, store, subjobs, per_cluster)
            shutil.copy(queue, copy)
            seconds = ours(here, store)
        copy.replace(queue)
        with Sandbox(directory / "pool", config=CONFIG) as pool:
            return seconds, condor_rm(pool, subjobs)
