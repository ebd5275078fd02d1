"""Reading 100,000 events into summaries with the text reader, against iterating htcondor2.JobEventLog alone."""

import gc
import itertools
import re
import time
from collections.abc import Callable
from pathlib import Path

from pulsar_like.htcondor.eventlog.log_file import EventLog

EVENTS = 100_000
_RECORDED = Path(__file__).parent.parent / "test/event-logs"
#: The jobs of the log are these recorded ones in turn: mostly plain runs, some with transfers, holds and evictions.
_LIVES = ("submitted-held-released", "transfer-success", "success", "exit3", "hold-memory", "vacated")


def write_log(path: Path) -> tuple[int, int]:
    """Write a log in which 200 jobs run at a time. Returns the numbers of its events and of its jobs."""
    lives = itertools.cycle([(_RECORDED / f"{name}.log").read_text().split("...\n")[:-1] for name in _LIVES])
    events: list[str] = []
    cluster = 1000
    while len(events) < EVENTS:
        cluster += 1
        jobs = [[_own(event, cluster, proc) for event in next(lives)] for proc in range(200)]
        events += filter(None, itertools.chain(*itertools.zip_longest(*jobs)))
    path.write_text("".join(events))
    return len(events), (cluster - 1000) * 200


def _own(event: str, cluster: int, proc: int) -> str:
    """With the job's id, and with a time, a slot and figures that differ from job to job."""
    job = cluster * 200 + proc
    event = re.sub(r"\(\d+\.000\.", f"({cluster}.{proc:03}.", event, count=1)
    event = re.sub(r" \d\d:\d\d:(\d\d) ", rf" {job // 60 % 24:02}:{job % 60:02}:\1 ", event, count=1)
    event = re.sub(r"Usr 0 00:00:00", f"Usr 0 {job // 3600 % 24:02}:{job // 60 % 60:02}:{job % 60:02}", event)
    event = re.sub(r"\d+(  -  MemoryUsage)", rf"{job % 4001}\1", event)
    return re.sub(r"slot1_\d+@localhost", f"slot1_{proc % 64}@node{job % 997}.example.org", event) + "...\n"


def _cpu_seconds(count: Callable[[], int], expected: int) -> float:
    gc.collect()
    start = time.process_time()
    counted = count()
    seconds = time.process_time() - start
    if counted != expected:
        raise RuntimeError(f"Read {counted} of {expected}")
    return seconds


def measure(directory: str | Path, repeat: int) -> tuple[list[float], list[float]]:
    """The CPU seconds of each run: ours, and the baseline's."""
    import htcondor2

    path = Path(directory) / "reading.log"
    events, jobs = write_log(path)

    def ours() -> int:
        log = EventLog(str(path))
        log.poll()
        return 0 if log.suspect else len(log.summaries)

    def baseline() -> int:
        with htcondor2.JobEventLog(str(path)) as log:
            return sum(1 for _ in log.events(0))

    runs = [(_cpu_seconds(ours, jobs), _cpu_seconds(baseline, events)) for _ in range(repeat)]
    return [run[0] for run in runs], [run[1] for run in runs]
