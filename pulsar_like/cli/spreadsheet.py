"""Prints subjobs as CSV, in which no text of a job's becomes a spreadsheet's formula."""

import csv
import io
import shlex
from collections.abc import Callable, Iterable
from datetime import datetime

from ..jobs import Result
from ..jobs.output import last_stderr_line
from .output import one_line, show

_COLUMNS: dict[str, Callable[[Result], object]] = {
    "job": lambda result: result.job,
    "index": lambda result: result.index,
    "label": lambda result: result.label,
    "state": lambda result: result.state,
    "failure": lambda result: result.failure,
    "exit_code": lambda result: result.exit_code,
    "signal": lambda result: result.signal,
    "message": lambda result: result.message,
    "last_stderr_line": lambda result: last_stderr_line(result) if result.state == "failed" else None,
    "attempt": lambda result: result.attempt,
    "external_id": lambda result: result.external_id,
    "host": lambda result: result.usage.host,
    "cpu_seconds": lambda result: result.usage.cpu_seconds,
    "wall_seconds": lambda result: result.usage.wall_seconds,
    "peak_memory_mib": lambda result: result.usage.peak_memory_mib,
    "requested_cpus": lambda result: result.requested.cpus,
    "requested_memory_mib": lambda result: result.requested.memory_mib,
    "requested_walltime_seconds": lambda result: result.requested.walltime_seconds,
    "command": lambda result: shlex.join(result.command or ()),
    "stdout": lambda result: result.stdout,
    "stderr": lambda result: result.stderr,
    "cwd": lambda result: result.cwd,
    "inputs": lambda result: shlex.join(result.inputs),
    "outputs": lambda result: shlex.join(result.outputs),
    "image": lambda result: result.image,
    "started_at": lambda result: _time(result.usage.started_at),
    "ended_at": lambda result: _time(result.usage.ended_at),
}
# A spreadsheet computes a cell that starts with one of these, even if the cell is in quotes.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def _time(moment: float | None) -> str | None:
    return None if moment is None else datetime.fromtimestamp(moment).astimezone().isoformat(timespec="seconds")


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = one_line(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def show_csv(results: Iterable[Result]) -> None:
    """Print a header, and a row for each subjob. Text is in quotes, and numbers are not."""
    show(",".join(_COLUMNS))
    for result in results:
        line = io.StringIO()
        writer = csv.writer(line, quoting=csv.QUOTE_NONNUMERIC, lineterminator="")
        writer.writerow(_cell(column(result)) for column in _COLUMNS.values())
        show(line.getvalue())
