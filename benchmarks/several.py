"""Three real schedds behind one manager: python -m benchmarks.several faults [SUBJOBS] | stalled"""

import contextlib
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from support import pools, several

from pulsar_like.htcondor import Destination, Engine, FileLedger, JobSpec


def submit_times(directory: Path, rounds: int = 3, submits: int = 100) -> tuple[list[float], list[float]]:
    """Time single launches with one of three schedds stopped, and with none, in turns."""
    times: dict[bool, list[float]] = {True: [], False: []}
    with several.three_schedds(*pools.NO_STARTD) as sandboxes:
        destination = Destination(several.settings_for(sandboxes, htcondor_timeout=10))
        engine = Engine(FileLedger(directory), destination, log_directory=str(directory / ".logs"))
        for number in range(2 * rounds):
            stalled = number % 2 == 1
            with pools.paused(sandboxes[number // 2 % 3].pid("schedd")) if stalled else contextlib.nullcontext():
                for index in range(submits):
                    began = time.perf_counter()
                    [status] = engine.launch({f"{number}-{index}": JobSpec(["/bin/true"])}).values()
                    times[stalled].append(time.perf_counter() - began)
                    assert status.state == "queued", status
        engine.shutdown()
    return times[True], times[False]


def why_repeated(ad: dict[str, Any]) -> str:
    """Return the reason that a proc's event log gives for a lost run: an eviction, or its shadow's failure."""
    event = rf"(?m)^(?:004|007|024) \(0*{ad['ClusterId']}\.0*{ad['ProcId']}\.0+\) \S+ \S+ (.*)\n\s*(.*)"
    found = re.search(event, Path(ad["UserLog"]).read_text())
    return f"{found[1]}: {found[2]}" if found else "The event log gives no reason"


def main(which: str = "faults", subjobs: str = "1000") -> None:
    with tempfile.TemporaryDirectory() as directory:
        if which == "faults":
            faults, placed, repeated = several.trial(Path(directory), int(subjobs))
            print(f"Each of {subjobs} subjobs was let into a queue once, and completed. Faults: {dict(faults)}.")
            print(f"Subjobs by schedd: {sorted(placed.values())}. Runs that HTCondor itself repeated: {len(repeated)}.")
            for reason, count in Counter(map(why_repeated, repeated)).most_common():
                print(f"{count:5} {reason}")
        else:
            for name, seconds in zip(("One stalled", "None stalled"), submit_times(Path(directory)), strict=True):
                print(f"{name}: median {statistics.median(seconds) * 1000:.1f} ms, longest {max(seconds):.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
