"""Says what an update has done to a job's rows, or would do."""

import itertools
from collections.abc import Sequence

from ..jobs import Job, RowUpdate
from .options import Common
from .output import notice, one_line, show, show_json
from .subjob_selection import name_of

_MOST_NAMED = 10


def _line(row: RowUpdate) -> str:
    action = "drop" if row.dropped else "run"
    if row.cancelled:
        action = f"cancel and {action}"
    stays = f". Its output stays: {', '.join(row.outputs)}" if row.dropped and row.outputs else ""
    return f"  {action} {name_of(row)}: {one_line(row.reason + stays)}"


def print_dry_run(name: str, rows: Sequence[RowUpdate], common: Common) -> None:
    if common.as_json:
        show_json([row._asdict() for row in rows])
        return
    for job, of_job in itertools.groupby(rows, lambda row: row.job):
        show(f"{one_line(job)} would:")
        for row in of_job:
            show(_line(row))
    if not rows:
        show(f"{one_line(name)} is up to date, and nothing would run.")


def print_update(job: Job) -> None:
    """Print the counts of an update, and name the outputs of dropped rows, which a later stage might take in."""
    assert job.changes
    words = ("new", "changed", "failed before", "removed", "kept")
    counts = ", ".join(f"{count:,} {word}" for count, word in zip(job.changes, words, strict=True) if count)
    notice(f"Updated {job.name}: {counts}.{' There was nothing to run.' if job.ran_nothing else ''}")
    left = [row for row in job.updated if row.dropped and row.outputs]
    for row in left[:_MOST_NAMED]:
        notice(f"  Subjob {name_of(row)} is dropped. Its output stays: {one_line(', '.join(row.outputs))}")
    if len(left) > _MOST_NAMED:
        notice(f"  So does that of {len(left) - _MOST_NAMED:,} more dropped subjobs.")
