"""Prints subjobs as CSV, in which no text of a job's becomes a spreadsheet's formula."""

import csv
import io
import shlex
from collections.abc import Iterable
from datetime import datetime

from ..jobs import Result
from ..jobs.output import last_stderr_line
from .output import one_line, show

_COLUMNS = """job index label state failure exit_code signal message last_stderr_line attempt external_id host
cpu_seconds wall_seconds peak_memory_mib requested_cpus requested_memory_mib requested_walltime_seconds command stdout
stderr cwd inputs outputs image started_at ended_at""".split()
# A spreadsheet computes a cell that starts with one of these, even if the cell is in quotes.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def _time(moment: float | None) -> str | None:
    return None if moment is None else datetime.fromtimestamp(moment).astimezone().isoformat(timespec="seconds")


def _values(result: Result) -> dict[str, object]:
    return {
        **result._asdict(),
        **result.usage._asdict(),
        **{f"requested_{name}": amount for name, amount in result.requested._asdict().items()},
        **{name: shlex.join(getattr(result, name) or ()) for name in ("command", "inputs", "outputs")},
        "last_stderr_line": last_stderr_line(result) if result.state == "failed" else None,
        "started_at": _time(result.usage.started_at),
        "ended_at": _time(result.usage.ended_at),
    }


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = one_line(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def show_csv(results: Iterable[Result]) -> None:
    """Print a header, and a row for each subjob. Text is in quotes, and numbers are not."""
    show(",".join(_COLUMNS))
    for result in results:
        line, values = io.StringIO(), _values(result)
        writer = csv.writer(line, quoting=csv.QUOTE_NONNUMERIC, lineterminator="")
        writer.writerow(_cell(values[column]) for column in _COLUMNS)
        show(line.getvalue())
