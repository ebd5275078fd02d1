"""A chain of five trivial stages, by our driver and by DAGMan on the same pool: python -m benchmarks.chain [RUNS]"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from support import pools, wait_for

from pulsar_like.sandbox import Sandbox

STAGES = [f"stage{number}" for number in range(5)]


def ours(pool: Sandbox, directory: Path) -> None:
    for before, stage in zip([None, *STAGES], STAGES, strict=False):
        how = ["--after", before] if before else ["--detach"]
        command = [sys.executable, "-m", "pulsar_like.cli", "submit", *how, "--name", stage, "--", "touch", stage]
        environment = {**pool.environ, "PULSAR_LIKE_HOME": str(directory)}
        subprocess.run(command, cwd=directory, env={**os.environ, **environment}, check=True, capture_output=True)


def dagman(pool: Sandbox, directory: Path) -> None:
    (directory / "stage.sub").write_text("executable = /usr/bin/touch\narguments = $(JOB)\nqueue\n")
    # DAGMan refuses a log under /tmp unless it is told not to be strict. Its other settings are the defaults.
    (directory / "dagman.conf").write_text("DAGMAN_USE_STRICT = 0\n")
    lines = ["CONFIG dagman.conf", *(f"JOB {stage} stage.sub" for stage in STAGES)]
    lines += [f"PARENT {before} CHILD {stage}" for before, stage in itertools.pairwise(STAGES)]
    (directory / "chain.dag").write_text("\n".join([*lines, ""]))
    environment = {**os.environ, **pool.environ}
    subprocess.run(["condor_submit_dag", "chain.dag"], cwd=directory, env=environment, check=True, capture_output=True)


def seconds(pool: Sandbox, submit: Callable[[Sandbox, Path], None]) -> float:
    """Return the time from the start of the first command until the last stage has run."""
    with tempfile.TemporaryDirectory() as directory:
        began, last = time.time(), Path(directory, STAGES[-1])
        submit(pool, Path(directory))
        wait_for(last.exists, 600)
        pools.assert_empty(pool)
        times = [Path(directory, stage).stat().st_mtime for stage in STAGES]
        assert times == sorted(times)
        return times[-1] - began


def main() -> None:
    with Sandbox() as pool:
        runs = [(seconds(pool, ours), seconds(pool, dagman)) for _ in range(int(sys.argv[1]) if sys.argv[1:] else 3)]
    medians = []
    for name, times in zip(("pulsar-like", "DAGMan"), zip(*runs, strict=True), strict=True):
        medians.append(statistics.median(times))
        print(f"{name}: {medians[-1]:.1f} s ({min(times):.1f}-{max(times):.1f})")
    print(f"Ratio: {medians[0] / medians[1]:.2f} (the target is at most 0.5)")


if __name__ == "__main__":
    main()
