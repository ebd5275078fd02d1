"""Every speed target, each against its baseline in the same run: python -m benchmarks [--repeat N] [ROW...]"""

import argparse
import contextlib
import itertools
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from support.mongod import Mongod

from . import cancelling, looking, scaling, submitting, updating

ROWS = ("submit", "file", "threads", "single", "cancel", "million", "wait", "update")


def spread(seconds: Sequence[float]) -> str:
    scale, unit = (1, "s") if statistics.median(seconds) >= 0.3 else (1000, "ms")
    median, low, high = (f"{pick(seconds) * scale:.3g}" for pick in (statistics.median, min, max))
    return f"{median} {unit} ({low}-{high})"


def line(*cells: str, met: bool) -> None:
    print(f"| {' | '.join(cells)} | {'met' if met else '**missed**'} |", flush=True)


def row(work: str, ours: Sequence[float], baseline: Sequence[float], at_most: float) -> None:
    ratio = statistics.median(ours) / statistics.median(baseline)
    line(work, spread(ours), spread(baseline), f"{ratio:.2f}x", f"{at_most}x", met=ratio <= at_most)


def within(work: str, costs: Sequence[scaling.Cost], seconds: float, megabytes: float) -> None:
    times, peak = [cost.seconds for cost in costs], max(cost.megabytes for cost in costs)
    met = statistics.median(times) <= seconds and peak <= megabytes
    line(work, f"{spread(times)}, {peak:.0f} MB", "", "", f"{seconds} s, {megabytes} MB", met=met)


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
        row(f"600 single jobs from 16 threads: {name}", seconds, bare, at_most=1.6)


def update(new_store: Callable[[], str], repeat: int) -> None:
    (large, shared), (small, _) = (updating.one_changed(new_store(), rows, repeat) for rows in (50_000, 5000))
    within("Update 50,000 rows, of which one has changed", large, seconds=5, megabytes=150)
    large_times, shared_times, small_times = ([cost.seconds for cost in costs] for costs in (large, shared, small))
    row("The same; 5,000 rows", large_times, small_times, at_most=12)
    added = statistics.median(shared_times) - statistics.median(large_times)
    cells = spread(shared_times), spread(large_times), f"{added:+.2f} s", "1 s"
    line("The same with an input of 10 GB that all share; without", *cells, met=added < 1)


def measure(rows: Sequence[str], repeat: int, directory: Path) -> None:
    print("| Work | Ours | Baseline | Ratio | Target | |\n|---|---|---|---|---|---|")
    with stores(directory) as kinds:
        if "submit" in rows:
            runs = [
                [submitting.bare(), *(submitting.durably(new()) for new in kinds.values())] for _ in range(repeat + 1)
            ]
            bare, *ours = zip(*runs[1:], strict=True)  # The first run fills the caches.
            for kind, seconds in zip(kinds, ours, strict=True):
                row(f"Submit 3,000, {kind}; one bare submit", seconds, bare, at_most=1.5)
        if "file" in rows:
            pairs = [(submitting.submit_file(kinds["SQLite"]()), submitting.submit_file(None)) for _ in range(repeat)]
            row("A submit file of 3,000 procs, SQLite; `condor_submit`", *zip(*pairs, strict=True), at_most=2)
        if "threads" in rows:
            from_threads(kinds, repeat)
        if "single" in rows:
            for kind, new in kinds.items():
                single, bare = zip(*(submitting.one_by_one(new()) for _ in range(repeat)), strict=True)
                row(f"Submit one, {kind}", single, bare, at_most=2.5)
        if "cancel" in rows:
            for work, subjobs, per_cluster in cancelling.CASES:
                cancel, remove = cancelling.measure(kinds["SQLite"](), subjobs, per_cluster)
                row(f"{work}, SQLite; `condor_rm`", [cancel], [remove], at_most=2)
        if "million" in rows:
            for kind, new in kinds.items():
                within(f"The counts of 1,000,000, {kind}", looking.counts(new(), 1_000_000, repeat), 1, 100)
        if "wait" in rows:
            peak = scaling.wait_in_three_schedds(kinds["SQLite"](), 300_000).megabytes
            line("`wait` on 300,000 in flight, SQLite", f"{peak:.0f} MB", "", "", "500 MB", met=peak <= 500)
        if "update" in rows:
            update(kinds["SQLite"], repeat)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--repeat", type=int, default=3, help="runs of each row but cancel and wait")
    options = parser.parse_args()
    if not set(options.rows) <= set(ROWS):
        parser.error(f"the rows are {', '.join(ROWS)}")
    with tempfile.TemporaryDirectory() as directory:
        # As when installed, no process has to compile its modules.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = os.path.join(directory, "bytecode")
        measure(options.rows or ROWS, options.repeat, Path(directory))


if __name__ == "__main__":
    main()
