"""An attempt to run a job."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

from .status import CANCELLED, FAILED, FAILURE_SUBMIT, SUBMITTING, JobStatus

_UNSENT = JobStatus(SUBMITTING)


class Attempt(NamedTuple):
    """A job's latest attempt. The jobs of a batch share a tag, and each goes through the protocol in its own right."""

    job_id: str
    #: Goes up with every write. 0 is a job that the ledger does not have.
    revision: int = 0
    #: As last recorded. A cancel request is the final state `cancelled`.
    status: JobStatus = _UNSENT
    #: Empty until the intent to submit is recorded, and for an adopted job that another program submitted.
    tag: str = ""
    #: When the intent was recorded, which bounds a look at history.
    began: float = 0.0
    #: Destination.terms
    terms: str = ""
    log: str = ""
    cluster: int | None = None
    #: None stands for the whole cluster.
    proc: int | None = None
    removal_owed: bool = False
    #: How many holds have counted so far, and when the grace period of the present one began.
    holds: int = 0
    held_since: float | None = None
    #: When the log stopped giving an answer, or the schedd first did not know the job.
    doubted_since: float | None = None
    #: The outcomes of earlier attempts.
    earlier: tuple[JobStatus, ...] = ()
    #: JSON data of the ledger's user, which is carried from one attempt to the next.
    notes: Mapping[str, Any] | None = None

    @property
    def unrecorded(self) -> bool:
        """Open, and without a cluster id."""
        return self.cluster is None and not self.status.final

    @property
    def settled(self) -> bool:
        return self.status.final and not self.removal_owed

    def closed(self, status: JobStatus, remove: bool = True) -> Attempt:
        """With its outcome, unless it has one. A removal is owed if anything may have reached the schedd."""
        if self.status.final:
            return self
        status = status._replace(attempt=self.status.attempt, external_id=self.status.external_id)
        return self._replace(status=status, removal_owed=remove and (bool(self.tag) or self.cluster is not None))

    def reopened(self) -> Attempt:
        """The next attempt, not yet sent."""
        status = JobStatus(SUBMITTING, attempt=self.status.attempt + 1)
        return Attempt(self.job_id, self.revision, status, earlier=(*self.earlier, self.status), notes=self.notes)


CANCELLATION = JobStatus(CANCELLED, message="The job was cancelled.")
NOT_SUBMITTED = JobStatus(FAILED, FAILURE_SUBMIT, message="Not submitted, because an earlier job could not be.")
INTERRUPTED = JobStatus(
    FAILED, FAILURE_SUBMIT, message="Not submitted: its submitter stopped first. It never ran.", interrupted=True
)


def cancelled(attempt: Attempt) -> Attempt:
    """The change that a cancel makes. For a job that waits to be sent again, it is the next attempt that it ends."""
    if attempt.status.interrupted:
        status = CANCELLATION._replace(attempt=attempt.status.attempt + 1)
        return attempt._replace(status=status, earlier=(*attempt.earlier, attempt.status))
    return attempt.closed(CANCELLATION._replace(usage=attempt.status.usage))
