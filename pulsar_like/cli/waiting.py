"""Waits until a job is in the queue or has ended, and prints how it went."""

import codecs
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

from ..htcondor import PulsarLikeError, ScheddError
from ..htcondor.core.status import FINAL_STATES
from ..jobs import Job, Report
from .options import Common
from .output import notice, safe, show_json
from .progress import progress
from .reports import failure_lines, headline


def wait_with_progress(job: Job, common: Common, wait: Callable[[], Report]) -> Report:
    """Call `wait` while showing the job's progress. If that is interrupted, tell the user how to go on."""
    try:
        with progress(job):
            report = wait()
            if job.runs_here and job.state not in FINAL_STATES:  # Leaving would cancel the rest.
                job.wait()
                return job.status(result.index for result in report.subjobs)
            return report
    except KeyboardInterrupt:
        if job.runs_here:
            with contextlib.suppress(PulsarLikeError):
                job.cancel()
            notice(f"Interrupted. {job.name} is cancelled, as it cannot go on without this process.")
        else:
            notice(f"Interrupted. What has been submitted of {job.name} keeps running.")
            _say_how_to_go_on(job, common)
        sys.exit(130)
    except ScheddError:
        if not job.runs_here:
            notice(f"{job.name} is on record, and not all of it is in the queue.")
            _say_how_to_go_on(job, common)
        raise


def _say_how_to_go_on(job: Job, common: Common) -> None:
    notice(f"  To attach, and submit the rest: {common.line('wait', job.name)}")
    notice(f"  To stop it:                     {common.line('cancel', job.name)}")


def print_and_exit(report: Report, common: Common, with_output: bool = False) -> None:
    """Print the outcome so far, and exit with 1 if any of it is bad."""
    if common.as_json:
        show_json(report.as_dict())
    elif with_output and len(report.subjobs) == 1:
        _copy(report.subjobs[0].stdout, sys.stdout)
        _copy(report.subjobs[0].stderr, sys.stderr)
    notice(headline(report.name, report.state, report.counts))
    if with_output and len(report.subjobs) > 1:
        notice(f"Output: {os.path.dirname(report.subjobs[0].stdout)}")
    for line in failure_lines(report, common):
        notice(line)
    sys.exit(1 if report.counts.keys() & {"failed", "cancelled"} else 0)


def _copy(path: str, stream: TextIO) -> None:
    """Copy a file to a stream byte for byte. On a terminal, write control characters out as escapes."""
    if os.path.isfile(path):
        pieces = _pieces(path)
        if stream.isatty():
            texts = codecs.iterdecode(pieces, "utf-8", "backslashreplace")
            pieces = (safe(text.replace("\r\n", "\n")).encode() for text in texts)
        stream.buffer.writelines(pieces)
        stream.flush()


def _pieces(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        while piece := file.read(1 << 20):
            yield piece
