"""Defines the results and reports that describe a job and its subjobs to callers."""

import heapq
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..htcondor import CANCELLED, COMPLETE, FAILED, HELD, QUEUED, RUNNING, SUBMITTING, JobStatus, Usage
from ..htcondor.core.status import FINAL_STATES

#: The state of a subjob that is not sent until other jobs are complete.
WAITING = "waiting"
#: A job is in the first of these states that any of its subjobs is in.
STATE_ORDER = (WAITING, SUBMITTING, RUNNING, QUEUED, HELD, FAILED, CANCELLED, COMPLETE)
_TABLE_ROWS = 10
_CELL_WIDTH = 60


def job_state(counts: Mapping[str, int]) -> str:
    return next(state for state in STATE_ORDER if counts.get(state))


def ordered(counts: Mapping[str, int]) -> dict[str, int]:
    return {state: counts[state] for state in STATE_ORDER if counts.get(state)}


class Requested(NamedTuple):
    """What a subjob asks of the pool. None means that it does not ask, or asks with an expression."""

    cpus: int | None = None
    memory_mib: int | None = None
    walltime_seconds: int | None = None
    disk_mib: int | None = None


class Changes(NamedTuple):
    """How many subjobs an update added, ran again because they had changed or failed, dropped, and left alone."""

    new: int = 0
    changed: int = 0
    failed: int = 0
    removed: int = 0
    kept: int = 0

    @property
    def to_run(self) -> int:
        return self.new + self.changed + self.failed


class RowUpdate(NamedTuple):
    """A row that an update runs or drops, and why. Read it by field name: later releases may add fields."""

    job: str
    #: Its index after the update, or before it if it is dropped.
    index: int  # type: ignore[assignment]
    label: str | None
    reason: str
    dropped: bool = False
    #: Whether an attempt of it is in the queue, and is cancelled.
    cancelled: bool = False
    #: Its directory, and the files that it declares. Those of a dropped row stay where they are.
    cwd: str = ""
    outputs: Sequence[str] = ()


class Result(NamedTuple):
    """A subjob's JobStatus, and where its output is. Read it by field name: later releases may add fields."""

    job: str
    index: int  # type: ignore[assignment]
    state: str
    failure: str | None
    exit_code: int | None
    signal: int | None
    message: str
    external_id: str | None
    usage: Usage
    attempt: int
    interrupted: bool
    #: The paths of its output.
    stdout: str
    stderr: str
    #: The outcomes of its earlier attempts.
    earlier: tuple[JobStatus, ...]
    label: str | None = None
    command: list[str] | None = None
    requested: Requested = Requested()
    #: The directory with what earlier attempts left at its outputs, each attempt's under its number.
    set_aside: str | None = None
    #: Where the result came from: the job's own directory, the files that it declared, and its container image.
    cwd: str = ""
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    image: str | None = None
    failure_detail: str | None = None
    #: No other subjob has this, and it stays the same through every retry and update, whereas the index can change.
    subjob_id: str = ""

    @property
    def final(self) -> bool:
        return self.state in FINAL_STATES

    def as_dict(self) -> dict[str, Any]:
        """Return the result as JSON data."""
        earlier = [status.as_dict() for status in self.earlier]
        data = dict(self._asdict(), usage=self.usage._asdict(), earlier=earlier, requested=self.requested._asdict())
        return dict(data, inputs=list(self.inputs), outputs=list(self.outputs))


class Report(NamedTuple):
    """A job at one moment. `state` and `counts` are of the subjobs listed. It prints as a short table."""

    name: str
    state: str
    counts: dict[str, int]
    subjobs: list[Result]

    def as_dict(self) -> dict[str, Any]:
        """Return the report as JSON data."""
        return dict(self._asdict(), subjobs=[result.as_dict() for result in self.subjobs])

    def __repr__(self) -> str:
        title, rows, rest = _table(self)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(filter(None, (title, *lines, rest)))

    def _repr_html_(self) -> str:
        from html import escape

        def line(tag: str, cells: list[str]) -> str:
            return "".join(("<tr>", *(f'<{tag} style="text-align:left">{escape(c)}</{tag}>' for c in cells), "</tr>"))

        title, (header, *rows), rest = _table(self)
        body = "".join(line("td", row) for row in rows)
        return f"<p><b>{escape(title)}</b></p><table>{line('th', header)}{body}</table>{rest and f'<p>{rest}</p>'}"


def _table(report: Report) -> tuple[str, list[list[str]], str]:
    """Return a title, a header with the rows that most need attention, and a line about the rows left out."""
    shown = heapq.nsmallest(_TABLE_ROWS, report.subjobs, lambda r: (r.state != FAILED, r.state == COMPLETE, r.index))
    rows = [["index", "label", "state", "attempt", "message"]]
    for result in sorted(shown, key=lambda result: result.index):
        state = f"{result.state} ({result.failure})" if result.failure else result.state
        rows.append([str(result.index), _cell(result.label or ""), state, str(result.attempt), _cell(result.message)])
    used = [column for column in zip(*rows, strict=True) if any(column[1:])] or [(name,) for name in rows[0]]
    counts = ", ".join(f"{count:,} {state}" for state, count in report.counts.items())
    left_out = len(report.subjobs) - len(shown)
    rest = f"... and {left_out:,} more" if left_out else ""
    return f"{_cell(report.name)}: {report.state} ({counts})", [list(row) for row in zip(*used, strict=True)], rest


def _cell(text: str) -> str:
    cut = text if len(text) <= _CELL_WIDTH else text[: _CELL_WIDTH - 3] + "..."
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in cut)
