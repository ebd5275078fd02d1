"""The changes to a ledger that need no schedd: giving up, cancelling, and beginning another attempt."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Optional, Sequence

from .ledger import Attempt, Ledger, amend, load
from .status import CANCELLED, FAILED, FAILURE_SUBMIT, JobStatus

#: Makes the next attempt's notes from the attempt that has ended.
Notes = Callable[[Attempt], Optional[Mapping[str, Any]]]

CANCELLATION = JobStatus(CANCELLED, message="The job was cancelled.")
NOT_SUBMITTED = JobStatus(FAILED, FAILURE_SUBMIT, message="Not submitted, because an earlier job could not be.")
INTERRUPTED = JobStatus(
    FAILED, FAILURE_SUBMIT, message="Not submitted: its submitter stopped first. It never ran.", interrupted=True
)


def give_up(ledger: Ledger, attempts: Sequence[Attempt], outcome: JobStatus) -> list[Attempt]:
    """Close these attempts with `outcome`, but for any that has been given an id or a new tag since it was read."""
    seen = {attempt.job_id: (attempt.tag, attempt.cluster, attempt.status.attempt) for attempt in attempts}
    return amend(
        ledger, attempts, lambda a: a.closed(outcome) if seen[a.job_id] == (a.tag, a.cluster, a.status.attempt) else a
    )


def cancelled(attempt: Attempt) -> Attempt:
    """The change that a cancel makes. For a job that waits to be sent again, it is the next attempt that it ends."""
    if attempt.status.interrupted:
        status = CANCELLATION._replace(attempt=attempt.status.attempt + 1)
        return attempt._replace(status=status, earlier=(*attempt.earlier, attempt.status))
    return attempt.closed(CANCELLATION._replace(usage=attempt.status.usage))


def reopen(ledger: Ledger, outcomes: Mapping[str, JobStatus], notes: Notes | None) -> list[Attempt]:
    """Begin a new attempt of each job that is settled with the given outcome. Returns those that are now open."""

    def change(attempt: Attempt) -> Attempt:
        if not attempt.settled or attempt.status != outcomes[attempt.job_id]:
            return attempt
        return attempt.reopened()._replace(notes=notes(attempt)) if notes else attempt.reopened()

    return [attempt for attempt in amend(ledger, load(ledger, list(outcomes)), change) if not attempt.status.final]
