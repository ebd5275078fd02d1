"""The time, memory and descriptors of a whole command, and of waiting for a job that fills three schedds."""

import contextlib
import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from support import pools, several
from support.commands import COMMAND

from .submitting import Bench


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


def cost_of(here: Bench, command: list[str], code: int = 0) -> Cost:
    began, samples = time.perf_counter(), []
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, **here.options)
    while process.poll() is None:
        samples.append(footprint(process.pid))
        time.sleep(max(0.02, (time.perf_counter() - began) / 200))  # A sample takes time from the command.
    seconds, err = time.perf_counter() - began, process.communicate()[1]
    if process.returncode != code:
        raise RuntimeError(err.decode())
    return Cost(seconds, *map(max, zip(*samples, strict=True)))


def wait_in_three_schedds(store: str, subjobs: int) -> Cost:
    """A `pulsar-like wait` of a minute, in which it looks several times at subjobs that are idle in three schedds."""
    with (
        several.three_schedds(*pools.NO_STARTD, "SCHEDD_INTERVAL = 300", "PERIODIC_EXPR_INTERVAL = 60") as sandboxes,
        tempfile.TemporaryDirectory() as directory,
    ):
        here = Bench(sandboxes[0], Path(directory))
        manager = {"type": "queued_htcondor", **several.settings_for(sandboxes)}
        (here.directory / "config.yml").write_text(json.dumps({"manager": manager}))
        verb, *arguments = here.submit_command(store, subjobs)
        here.run(*COMMAND, verb, "-c", "config.yml", *arguments)
        idle = [int(re.findall(r"(\d+) idle", one.run("condor_q", "-totals"))[-1]) for one in sandboxes]
        if sum(idle) != subjobs or not all(idle):
            raise RuntimeError(f"The schedds have {idle} idle jobs, not {subjobs} between them")
        return cost_of(here, [*COMMAND, "wait", "--store", store, "job", "--timeout", "60"], code=124)
