"""Reading and checking a sample sheet, up to the point at which its job could be recorded, at two sizes."""

import gc
import time
import tracemalloc
from pathlib import Path

from pulsar_like import JobSpec
from pulsar_like.inputs import from_table
from pulsar_like.jobs.specs import Request
from pulsar_like.managers.queued import QueuedCondorManager

SIZES = (100_000, 10_000)
_TEMPLATE = JobSpec(
    ["echo", "{fastq}", "{note}"],
    outputs=["{sample}.bam"],
    stdout="logs/{sample}.out",
    settings={"request_memory": "{memory}", "request_walltime": "{hours}h"},
)


def _read(path: Path, rows: int) -> None:
    with QueuedCondorManager(directory=path.parent / "manager") as manager:
        labels = len(Request(from_table(path, _TEMPLATE, key="sample"), manager).labels)
    if labels != rows:
        raise RuntimeError(f"Read {labels} of {rows}")


def _cost(directory: Path, rows: int, repeat: int) -> tuple[list[float], float]:
    path = directory / f"{rows}.csv"
    lines = (f'{n:07};reads/{n:07}.fq.gz;{1 + n % 16}G;{1 + n % 6};"lane {n % 8}; fine"\n' for n in range(rows))
    path.write_text("Run 12\nsample;fastq;memory;hours;note\n" + "".join(lines))
    seconds = []
    for _ in range(repeat):
        gc.collect()
        start = time.process_time()
        _read(path, rows)
        seconds.append(time.process_time() - start)
    tracemalloc.start()
    _read(path, rows)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return seconds, peak / 1e6


def measure(directory: Path, repeat: int) -> list[tuple[list[float], float]]:
    """Return, for each of SIZES, the CPU seconds of each run and the most megabytes that Python had allocated."""
    return [_cost(directory, rows, repeat) for rows in SIZES]
