"""From a job's last event to its waiter knowing."""

import os
import random
import time
from pathlib import Path

from pulsar_like import Client
from pulsar_like.sandbox import Sandbox

JOBS = 300


def measure(directory: Path) -> list[float]:
    """The seconds for each job. Each has a log of its own, whose modification time is that of its last event."""
    chance, known = random.Random(0), {}
    with Sandbox() as pool:
        with Client({"manager": {"htcondor_config": str(pool.config_file)}}, home=directory) as client:
            job = client.submit([["sleep", f"{chance.random():.2f}"] for _ in range(JOBS)], batch_size=1)
            for result in job.results():
                known[result.external_id] = time.time()
        logs = (line.split() for line in pool.run("condor_history", "-af:j", "UserLog").splitlines())
        return [known[job_id] - os.stat(log).st_mtime for job_id, log in logs]
