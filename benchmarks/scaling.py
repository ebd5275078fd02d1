"""The life of a large job, each stage as a whole command: its time, memory and descriptors."""

import contextlib
import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from support import pools, several
from support.commands import COMMAND
from support.crashes import DYING

from .submitting import Bench, bench


class Cost(NamedTuple):
    seconds: float
    #: Of the command and its helper together.
    megabytes: float
    descriptors: int


def footprint(pid: int, field: str = "VmHWM") -> tuple[float, int]:
    """The megabytes and descriptors of a process and its children."""
    megabytes, descriptors = 0.0, 0
    for process in (pid, *pools.children(pid)):
        with contextlib.suppress(OSError, IndexError):
            kib = Path(f"/proc/{process}/status").read_text().partition(f"{field}:")[2].split()[0]
            megabytes += int(kib) * 1024 / 1e6
            descriptors += len(os.listdir(f"/proc/{process}/fd"))
    return megabytes, descriptors


def cost_of(here: Bench, command: list[str]) -> Cost:
    began, samples = time.perf_counter(), []
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, **here.options)
    while process.poll() is None:
        samples.append(footprint(process.pid))
        time.sleep(max(0.02, (time.perf_counter() - began) / 200))  # A sample takes time from the command.
    seconds, err = time.perf_counter() - began, process.communicate()[1]
    if process.returncode:
        raise RuntimeError(err.decode())
    return Cost(seconds, *map(max, zip(*samples, strict=True)))


def _cost(here: Bench, *arguments: str) -> Cost:
    return cost_of(here, [*COMMAND, *arguments])


def _age_logs(here: Bench) -> None:
    """So that every subjob counts as silent, and the schedd is asked about it."""
    [directory] = here.directory.glob("jobs/*")
    for log in directory.rglob("*.log"):
        os.utime(log, (time.time() - 3600,) * 2)


def life(new_store: Callable[[], str], subjobs: int) -> dict[str, Cost]:
    costs = {}
    with bench() as here:
        store = new_store()
        costs["submit"] = _cost(here, *here.submit_command(store, subjobs))
        here.check_idle(subjobs)
        costs["status"] = _cost(here, "status", "--store", store, "job")
        _age_logs(here)
        costs["status an hour later"] = _cost(here, "status", "--store", store, "job")
        costs["cancel"] = _cost(here, "cancel", "--store", store, "job")
        if pools.queue(here.pool):
            raise RuntimeError("The cancel left jobs in the queue")
    with bench() as here:
        submit = here.submit_command(new_store(), subjobs)
        # With the last batch in, and its id not recorded.
        step = f"after submit#{math.ceil(subjobs / 1000)}"
        died = subprocess.run([sys.executable, DYING, step, *submit], capture_output=True, **here.options)
        if died.returncode != -signal.SIGKILL or b"killed after submit" not in died.stderr:
            raise RuntimeError(died.stderr.decode())
        costs["restart and recover"] = _cost(here, *submit)
        here.check_idle(subjobs)
    return costs


def into_three_schedds(store: str, subjobs: int) -> Cost:
    """The whole `pulsar-like submit`, until all the subjobs are idle in three fresh schedds."""
    with (
        several.three_schedds(*pools.NO_STARTD, "SCHEDD_INTERVAL = 300", "PERIODIC_EXPR_INTERVAL = 60") as sandboxes,
        tempfile.TemporaryDirectory() as directory,
    ):
        here = Bench(sandboxes[0], Path(directory))
        manager = {"type": "queued_htcondor", **several.settings_for(sandboxes)}
        (here.directory / "config.yml").write_text(json.dumps({"manager": manager}))
        verb, *arguments = here.submit_command(store, subjobs)
        cost = _cost(here, verb, "-c", "config.yml", *arguments)
        idle = [int(re.findall(r"(\d+) idle", one.run("condor_q", "-totals"))[-1]) for one in sandboxes]
        if sum(idle) != subjobs or not all(idle):
            raise RuntimeError(f"The schedds have {idle} idle jobs, not {subjobs} between them")
    return cost
