"""An idle poll of jobs that have a log each, against a bare stat of each log. Both in CPU time."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from pulsar_like.htcondor import Destination, Engine, MemoryLedger
from pulsar_like.htcondor.schedd.clients import connect
from pulsar_like.sandbox import Sandbox

JOBS = 10_000
_CLUSTER = 1000


def _cpu_seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def submit(engine: Engine, directory: Path, jobs: int) -> dict[str, str]:
    """Queue jobs, have the engine follow them, and return their logs by job id.

    `launch` would make a cluster of each job that has its own log, which takes minutes and changes nothing in a poll.
    """
    logs = {}
    with contextlib.closing(connect(engine.destination.pool)) as client:
        for start in range(0, jobs, _CLUSTER):
            description = f"executable = /bin/true\nlog = {directory}/$(Cluster).$(Process).log\n"
            cluster, count = client.submit(f"{description}queue {min(_CLUSTER, jobs - start)}\n")
            logs.update({f"{cluster}.{proc}": f"{directory}/{cluster}.{proc}.log" for proc in range(count)})
    for job_id, log in logs.items():
        engine.adopt(job_id, job_id, log)
    return logs


def measure(pool: Sandbox, directory: Path, repeat: int, jobs: int = JOBS) -> tuple[list[float], list[float]]:
    """Seconds for each poll, and for each round of stats. `pool` has no startd, and is left without these jobs."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    # An idle poll does not touch the ledger, so its kind plays no part.
    engine = Engine(MemoryLedger(), Destination({"htcondor_config": str(pool.config_file)}))
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(engine.shutdown)
        logs = submit(engine, directory, jobs)
        job_ids, paths = list(logs), list(logs.values())

        def stat_each() -> None:
            for path in paths:
                os.stat(path)

        if {status.state for status in engine.status(job_ids).values()} != {"queued"}:
            raise RuntimeError("The jobs are not all idle: the pool must have no startd")
        rounds = [(_cpu_seconds(lambda: engine.status(job_ids)), _cpu_seconds(stat_each)) for _ in range(repeat)]
        engine.kill(job_ids)
        engine.drain(300)
    return [ours for ours, _ in rounds], [bare for _, bare in rounds]
