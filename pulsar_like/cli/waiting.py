"""Waits until a job is in the queue or has ended, and prints how it went."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Sequence

from ..htcondor import PulsarLikeError, ScheddError
from ..htcondor.core.status import FINAL_STATES
from ..jobs import WAITING, Job, Report
from .options import Common
from .output import notice, show_json
from .progress import progress
from .reports import failure_lines, headline, is_abridged, waiting_lines


def wait_with_progress(job: Job, common: Common, wait: Callable[[], Report], timeout: float | None = None) -> Report:
    """Call `wait` while showing the job's progress. If that is interrupted, tell the user how to go on."""
    began = time.monotonic()
    try:
        with progress(job, common):
            report = wait()
            if job.runs_here and not FINAL_STATES.issuperset((report.state, job.state)):  # Leaving cancels the rest.
                job.wait(timeout=None if timeout is None else max(0, began + timeout - time.monotonic()), brief=True)
                if is_abridged(report):
                    return job.status(brief=True)
                return job.status([result.index for result in report.subjobs if result.index < job.size] or None)
            return report
    except KeyboardInterrupt:
        if job.runs_here:
            with contextlib.suppress(PulsarLikeError):
                job.cancel(brief=True)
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


def finish_dependents(job: Job, common: Common) -> list[Report]:
    """Stay for the jobs that wait for this one and that no driver will send, and return how those have ended."""
    dependents, reports = job.carried_on, []
    for dependent in dependents:
        if dependent.detached:
            notice(f"{dependent.name} will follow by itself.")
    for dependent in (dependent for dependent in dependents if not dependent.detached):
        notice(f"{dependent.name} waits for {job.name} and is not detached, so this command stays to run it.")
        reports.append(wait_with_progress(dependent, common, functools.partial(dependent.wait, brief=True)))
        print_outcome(reports[-1], common._replace(as_json=False, brief=True))
    return reports


def are_complete(reports: Sequence[Report]) -> bool:
    return all(report.state == "complete" for report in reports)


def _say_how_to_go_on(job: Job, common: Common) -> None:
    notice(f"  To attach, and submit the rest: {common.line('wait', job.name)}")
    notice(f"  To stop it:                     {common.line('cancel', job.name)}")


def print_outcome(report: Report, common: Common, *more: str) -> None:
    """Print the outcome so far. `more` are lines to put below the first."""
    if common.as_json:
        show_json(report.as_dict())
    waits = report._replace(subjobs=[result for result in report.subjobs if result.state == WAITING])
    title = headline(report.name, report.state, report.counts)
    for line in (title, *more, *waiting_lines(waits, common), *failure_lines(report, common)):
        notice(line)


def print_and_exit(
    report: Report, common: Common, *more: str, may_wait: bool = False, later: Sequence[Report] = ()
) -> None:
    """Print the outcome so far, and exit with 1 if any of it is bad. A wait ends in `waiting` only after a failure.

    `later` has the outcomes of the later jobs that the command has stayed for.
    """
    print_outcome(report, common, *more)
    bad_states = {"failed", "cancelled"} if may_wait else {"failed", "cancelled", WAITING}
    sys.exit(1 if report.counts.keys() & bad_states or not are_complete(later) else 0)
