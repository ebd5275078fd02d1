"""Every speed target, each against its baseline in the same run: python -m benchmarks [--repeat N] [ROW...]"""

import argparse
import contextlib
import itertools
import json
import operator
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from support import pools
from support.mongod import Mongod

from pulsar_like.sandbox import Sandbox

from . import cancelling, latency, looking, polling, reading, scaling, sheets, submitting

ROWS = ("threads", "submit", "tools", "single", "poll", "read", "sheet", "latency", "scale", "cancel", "ganga")
ROWS += ("million", "list", "schedds")


def spread(seconds: Sequence[float]) -> str:
    scale, unit = (1, "s") if statistics.median(seconds) >= 0.3 else (1000, "ms")
    median, low, high = (f"{pick(seconds) * scale:.3g}" for pick in (statistics.median, min, max))
    return f"{median} {unit} ({low}-{high})"


def line(*cells: str, met: bool) -> None:
    print(f"| {' | '.join(cells)} | {'met' if met else '**missed**'} |", flush=True)


def row(work: str, ours: Sequence[float], baseline: Sequence[float], at_most: float = 0, faster: float = 0) -> None:
    ratio = statistics.median(ours) / statistics.median(baseline)
    found, target = (f"{ratio:.2f}x", f"{at_most}x") if at_most else (f"{1 / ratio:.1f}x faster", f"{faster}x faster")
    line(work, spread(ours), spread(baseline), found, target, met=ratio <= (at_most or 1 / faster))


@contextlib.contextmanager
def stores(directory: Path) -> Iterator[dict[str, Callable[[], str]]]:
    numbers = itertools.count()
    with Mongod(directory / "mongod") as mongod:
        yield {
            "SQLite": lambda: str(directory / f"{next(numbers)}.sqlite"),
            "MongoDB": lambda: mongod.url(f"b{next(numbers)}"),
        }


def from_threads(kinds: dict[str, Callable[[], str]], repeat: int) -> None:
    ways = {"`Engine.launch`, file ledger": submitting.engine_from_threads}
    for kind, new in kinds.items():
        ways[f"`Client.submit`, {kind}"] = lambda new=new: submitting.client_from_threads(new())
    runs = [[submitting.bare_loop(), *(way() for way in ways.values())] for _ in range(repeat)]
    bare, *ours = zip(*runs, strict=True)
    for name, seconds in zip(ways, ours, strict=True):
        row(f"600 single jobs from 16 threads: {name}", seconds, bare, at_most=1)


def scale(kind: str, new_store: Callable[[], str], repeat: int) -> None:
    runs = [(scaling.life(new_store, 30_000), scaling.life(new_store, 3000)) for _ in range(repeat)]
    for stage in runs[0][0]:
        large, small = ([run[side][stage].seconds for run in runs] for side in (0, 1))
        row(f"30,000 against 3,000: {stage}, {kind}", large, small, at_most=12)
    _, megabytes, descriptors = map(max, zip(*(cost for run in runs for cost in run[0].values()), strict=True))
    found = f"{megabytes:.0f} MB, {descriptors} descriptors"
    line(f"30,000: the peak, {kind}", found, "", "", "200 MB, 50", met=megabytes < 200 and descriptors < 50)


def million(kind: str, new_store: Callable[[], str], repeat: int) -> None:
    """For each state of the job, print the look whose time has the worst ratio, and the one whose memory has."""
    ours, baseline = (looking.looks_at_a_job(new_store(), size, repeat) for size in (1_000_000, 1000))
    for state, looks in ours.items():
        sides = {look: (costs, baseline[state][look]) for look, costs in looks.items()}
        seconds = {look: [[cost.seconds for cost in side] for side in both] for look, both in sides.items()}
        peaks = {look: [max(cost.megabytes for cost in side) for side in both] for look, both in sides.items()}
        work = f"1,000,000 against 1,000, {state}, {kind}"
        look = max(sides, key=lambda look: operator.truediv(*map(statistics.median, seconds[look])))
        row(f"{work}: time of {look}", *seconds[look], at_most=3)
        look = max(sides, key=lambda look: operator.truediv(*peaks[look]))
        ratio = operator.truediv(*peaks[look])
        line(
            f"{work}: memory of {look}", *(f"{mb:.0f} MB" for mb in peaks[look]), f"{ratio:.2f}x", "3x", met=ratio <= 3
        )


def three_schedds(kind: str, new_store: Callable[[], str]) -> None:
    ours, baseline = (scaling.into_three_schedds(new_store(), subjobs) for subjobs in (300_000, 30_000))
    work = f"300,000 into three schedds against 30,000, {kind}"
    row(f"{work}: time", [ours.seconds], [baseline.seconds], at_most=12)
    peaks = (f"{cost.megabytes:.0f} MB" for cost in (ours, baseline))
    line(f"{work}: the peak", *peaks, "", "500 MB", met=ours.megabytes <= 500)


def measure(rows: Sequence[str], repeat: int, directory: Path, ganga_python: str | None) -> None:
    few = min(repeat, 3)
    print("| Work | Ours | Baseline | Ratio | Target | |\n|---|---|---|---|---|---|")
    with stores(directory) as kinds:
        if "threads" in rows:
            from_threads(kinds, repeat)
        if {"submit", "tools"} & set(rows):
            runs = [
                [submitting.bare(), *(submitting.durably(new()) for new in kinds.values())] for _ in range(repeat + 1)
            ]
            bare, *ours = zip(*runs[1:], strict=True)  # The first run fills the caches.
            tools = [submitting.tool_per_job() for _ in range(few)] if "tools" in rows else []
            for kind, seconds in zip(kinds, ours, strict=True):
                row(f"Submit 3,000, {kind}; one bare submit", seconds, bare, at_most=1.5 if kind == "SQLite" else 2)
                if tools:
                    row(f"Submit 3,000, {kind}; `condor_submit` each", seconds, tools, faster=25)
        for kind, new in kinds.items() if "single" in rows else ():
            single, bare = zip(*(submitting.one_by_one(new()) for _ in range(few)), strict=True)
            row(f"Submit one, {kind}", single, bare, at_most=2.3 if kind == "SQLite" else 3.5)
        for kind, new in kinds.items() if "scale" in rows else ():
            scale(kind, new, few)
        for work, subjobs, per_cluster in cancelling.CASES if "cancel" in rows else ():
            cancel, remove = cancelling.measure(kinds["SQLite"](), subjobs, per_cluster)
            row(f"{work}, SQLite; `condor_rm`", [cancel], [remove], at_most=2)
        for kind, new in kinds.items() if "million" in rows else ():
            million(kind, new, few)
        for kind, new in kinds.items() if "list" in rows else ():
            seconds = (looking.listing(new(), jobs, few) for jobs in (20_000, 2000))
            row(f"`status` of 20,000 finished jobs against 2,000, {kind}", *seconds, at_most=10)
        for kind, new in kinds.items() if "schedds" in rows else ():
            three_schedds(kind, new)
    if "poll" in rows:
        with Sandbox(config=pools.NO_STARTD) as pool:
            row("Idle poll of 10,000 logs", *polling.measure(pool, directory / "poll", 5 * repeat), at_most=2)
    if "read" in rows:
        row("Read 100,000 events", *reading.measure(directory, repeat), faster=3)
    if "sheet" in rows:
        (large, large_mb), (small, small_mb) = sheets.measure(directory, few)
        work, ratio = "A sheet of 100,000 rows against 10,000", large_mb / small_mb
        row(f"{work}: time", large, small, at_most=12)
        line(f"{work}: memory", f"{large_mb:.0f} MB", f"{small_mb:.0f} MB", f"{ratio:.2f}x", "12x", met=ratio <= 12)
    if "latency" in rows:
        seconds = latency.measure(directory / "latency")
        p99 = statistics.quantiles(seconds, n=100)[-1]
        line("Last event to waiter", spread(seconds), "", f"99th percentile {p99:.2f} s", "1 s", met=p99 < 1)
    if "ganga" in rows and ganga_python:
        command = [ganga_python, str(Path(__file__).with_name("ganga.py")), "--repeat", str(few)]
        found = json.loads(subprocess.check_output(command).splitlines()[-1])
        row("Submit 3,000 in Ganga", found["ours"], found["baseline"], faster=2)
    elif "ganga" in rows:
        print("The Ganga row needs --ganga-python, or `tox -e benchmarks`.", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--repeat", type=int, default=5, help="runs of each row (the slow ones: at most 3)")
    parser.add_argument("--ganga-python", help="a Python with this package, ganga 8.7 and htcondor 24.12")
    options = parser.parse_args()
    if not set(options.rows) <= set(ROWS):
        parser.error(f"the rows are {', '.join(ROWS)}")
    with tempfile.TemporaryDirectory() as directory:
        # As when installed, no process has to compile its modules.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = os.path.join(directory, "bytecode")
        measure(options.rows or ROWS, options.repeat, Path(directory), options.ganga_python)


if __name__ == "__main__":
    main()
