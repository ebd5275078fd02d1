"""How long Ganga takes to submit many subjobs, with our backend and with its own, to a real schedd that runs none.

It needs ganga 8.7.12, and the htcondor 24.12 bindings for Ganga's own backend. What is timed is `job.submit()`, in a
new Ganga session with default settings and a new pool each time. The last line of the output is JSON, in seconds.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pulsar_like.sandbox import Sandbox

BACKENDS = {"ours": "HTCondor", "baseline": "Condor"}
CONFIG = """# Ganga configuration file ($Name: 8.7.12 $)
[Configuration]
gangadir = {home}/gangadir
RUNTIME_PATH = pulsar_like.hosts.ganga
ReleaseNotes = False
"""
SCRIPT = """
import json, time

job = Job(backend={backend}(), splitter=ArgSplitter(args=[[str(index)] for index in range({subjobs})]))
wall, cpu = time.perf_counter(), time.process_time()
job.submit()
seconds = time.perf_counter() - wall, time.process_time() - cpu
assert [subjob.status for subjob in job.subjobs] == ["submitted"] * {subjobs}
with open("seconds.json", "w") as file:
    json.dump(seconds, file)
"""


def measure(backend: str, subjobs: int) -> tuple[float, float, float]:
    """The seconds that passed, the CPU seconds of Ganga's process in them, and the seconds of the whole session."""
    with tempfile.TemporaryDirectory() as home, Sandbox(config=["DAEMON_LIST = MASTER COLLECTOR SCHEDD"]) as pool:
        Path(home, "gangarc").write_text(CONFIG.format(home=home))
        Path(home, "script.py").write_text(SCRIPT.format(backend=backend, subjobs=subjobs))
        began = time.perf_counter()
        done = subprocess.run(
            [Path(sys.executable).with_name("ganga"), f"--config={home}/gangarc", "script.py"],
            cwd=home,
            env={**os.environ, **pool.environ, "HOME": home},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        session = time.perf_counter() - began
        if not Path(home, "seconds.json").exists():
            sys.exit(f"Ganga failed with the backend {backend}:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
        idle = len(pool.run("condor_q", "-constraint", "JobStatus == 1", "-af", "ProcId").split())
        if idle != subjobs:
            sys.exit(f"The backend {backend} left {idle} idle jobs in the queue, not {subjobs}")
        wall, cpu = json.loads(Path(home, "seconds.json").read_text())
        return wall, cpu, session


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--subjobs", type=int, default=3000)
    options = parser.parse_args()
    if min(options.repeat, options.subjobs) < 1:
        parser.error("--repeat and --subjobs must be at least 1")
    seconds: dict[str, list[float]] = {side: [] for side in BACKENDS}
    for _ in range(options.repeat):
        for side, backend in BACKENDS.items():
            wall, cpu, session = measure(backend, options.subjobs)
            seconds[side].append(round(wall, 3))
            print(f"{side}: {wall:.1f} s ({cpu:.1f} s of Ganga's CPU; {session:.1f} s from start to exit)", flush=True)
    print(f"{statistics.median(seconds['baseline']) / statistics.median(seconds['ours']):.2f} times as fast")
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
