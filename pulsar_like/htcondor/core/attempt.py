"""An attempt to run a job, and every transition that it can make.

An attempt is always in one of six phases, which follow from its stored fields:

    NEW         Nothing has been sent, and nothing may be until the intent is recorded.
    INTENDED    It has a tag and, once one has answered, a schedd. Clusters with that tag may exist, and none can start.
    LIVE        One cluster is recorded. Only that cluster may start.
    REMOVING    It has its outcome, and something of it may still be in the queue.
    DONE        It has its outcome, and nothing is left to do.
    RESENDABLE  It never ran because its submitter stopped, so another attempt may be sent without asking anyone.

Each method that makes a transition returns the attempt unchanged if TRANSITIONS has no such event in its phase. So when
two processes race, the loser applies its event to what the winner wrote, and it changes nothing. No event changes an
outcome: `reopen`, and `cancel` of an interrupted attempt, begin the next attempt.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterable, Mapping, NamedTuple, TypeVar

from .destination import ScheddRoute
from .policy import Policy, parse_terms
from .status import CANCELLED, FAILED, FAILURE_SUBMIT, FINAL_STATES, QUEUED, SUBMITTING, JobStatus

Key = TypeVar("Key")

NEW, INTENDED, LIVE, REMOVING, DONE, RESENDABLE = "new", "intended", "live", "removing", "done", "resendable"
_ENDED = (REMOVING, DONE, RESENDABLE)

#: For each event, the phases in which it can happen, and the phases that it can lead to from each.
TRANSITIONS: Mapping[str, Mapping[str, tuple[str, ...]]] = {
    "intend": {NEW: (INTENDED,), INTENDED: (INTENDED,)},
    "adopt": {NEW: (LIVE,)},
    "record": {INTENDED: (LIVE,)},
    "record late": {REMOVING: (REMOVING,)},
    "close": {NEW: (DONE, RESENDABLE), INTENDED: _ENDED, LIVE: _ENDED},
    "cancel the resend": {REMOVING: (REMOVING,), RESENDABLE: (DONE,)},
    "confirm removal": {REMOVING: (DONE, RESENDABLE)},
    "reopen": {DONE: (NEW,), RESENDABLE: (NEW,)},
}

NOT_SENT_YET = JobStatus(SUBMITTING)
CANCELLATION = JobStatus(CANCELLED, message="The job was cancelled.")
NOT_SUBMITTED = JobStatus(FAILED, FAILURE_SUBMIT, message="Not submitted, because an earlier job could not be.")
INTERRUPTION = JobStatus(
    FAILED, FAILURE_SUBMIT, message="Not submitted: its submitter stopped first. It never ran.", interrupted=True
)


class Attempt(NamedTuple):
    """A job's latest attempt, as a ledger stores it. Read it by field name: later releases may add fields."""

    job_id: str
    #: This goes up with every write. It is 0 for a job that the ledger does not have.
    revision: int = 0
    #: The status as it was last recorded. A request to cancel is the final state `cancelled`.
    status: JobStatus = NOT_SENT_YET
    #: The jobs of a batch share this. It is empty before the intent, and for a job that another program submitted.
    tag: str = ""
    #: When the intent was recorded. A search of the schedd's history stops there.
    began: float = 0.0
    #: The job's pool, limits and policy, as `Destination.terms` gives them.
    terms: str = ""
    #: The path of the event log. A spooled job has none.
    log: str = ""
    cluster: int | None = None
    #: None stands for the whole cluster.
    proc: int | None = None
    #: The job has ended, and the queue has not yet shown that nothing of it is left.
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
    #: The name of the one schedd that the attempt belongs to. It is empty in what format 1 stored.
    schedd: str = ""
    #: The stored fields that this release does not know. They are written back as they were.
    unknown_fields: Mapping[str, Any] | None = None
    #: When the schedd's answer last changed the state of this live job. It is 0 for a job that its log tells of.
    changed_at: float = 0.0
    #: When the fetch of a spooled job's output began. It is 0 if that is not known.
    fetch_began: float = 0.0

    @property
    def policy(self) -> Policy:
        """The terms as typed values."""
        return parse_terms(self.terms)

    @property
    def route(self) -> ScheddRoute:
        """The way to the one schedd that the attempt belongs to."""
        return _named_route(self.terms, self.schedd)

    @property
    def phase(self) -> str:
        if self.status.state in FINAL_STATES:
            return REMOVING if self.removal_owed else RESENDABLE if self.status.interrupted else DONE
        return LIVE if self.cluster is not None else INTENDED if self.tag else NEW

    @property
    def unrecorded(self) -> bool:
        """Whether the attempt has neither an outcome nor a cluster id."""
        return self.cluster is None and not self.status.final

    @property
    def settled(self) -> bool:
        """Whether the attempt has its outcome, and nothing of it is left in the queue."""
        return self.status.final and not self.removal_owed

    def _after(self, event: str, changed: Attempt) -> Attempt:
        allowed = TRANSITIONS[event].get(self.phase)
        if allowed is None:
            return self
        assert changed.phase in allowed, f"{event} led from {self.phase} to {changed.phase}"
        return changed

    def intended(self, tag: str, schedd: str, terms: str, log: str, now: float) -> Attempt:
        """Record the intent to submit. A new tag gives up every cluster that carries the old one."""
        return self._after("intend", self._replace(tag=tag, schedd=schedd, terms=terms, log=log, began=now))

    def adopted(self, cluster: int, proc: int, terms: str, log: str, began: float) -> Attempt:
        """Take up a job that another program has submitted."""
        status = JobStatus(QUEUED, external_id=f"{cluster}.{proc}", attempt=self.status.attempt)
        changed = self._replace(status=status, cluster=cluster, proc=proc, terms=terms, log=log, began=began)
        return self._after("adopt", changed)

    def recorded(self, cluster: int, proc: int | None, schedd: str = "") -> Attempt:
        """Record the cluster that may start.

        A whole cluster (`proc` is None) may have been submitted by its application, with no start barrier. Its id is
        worth having even after the job has ended, so it is recorded for as long as a removal is owed.
        """
        schedd = self.schedd or schedd
        if proc is None and self.cluster is None and self.status.final:
            return self._after("record late", self._replace(cluster=cluster, schedd=schedd))
        external_id = str(cluster) if proc is None else f"{cluster}.{proc}"
        status = JobStatus(QUEUED, external_id=external_id, attempt=self.status.attempt)
        return self._after("record", self._replace(cluster=cluster, proc=proc, status=status, schedd=schedd))

    def closed(self, status: JobStatus, remove: bool = True) -> Attempt:
        """Give the attempt its outcome. With `remove`, a removal is owed if anything may have reached the schedd."""
        status = status._replace(attempt=self.status.attempt, external_id=self.status.external_id)
        sent = bool(self.tag) or self.cluster is not None
        return self._after("close", self._replace(status=status, removal_owed=remove and sent))

    def removal_confirmed(self) -> Attempt:
        return self._after("confirm removal", self._replace(removal_owed=False))

    def reopened(self) -> Attempt:
        """Begin the next attempt, which has not been sent."""
        status, earlier = JobStatus(SUBMITTING, attempt=self.status.attempt + 1), (*self.earlier, self.status)
        kept = Attempt(self.job_id, self.revision, notes=self.notes, unknown_fields=self.unknown_fields)
        return self._after("reopen", kept._replace(status=status, earlier=earlier))


@functools.lru_cache(maxsize=1024)
def _named_route(terms: str, name: str) -> ScheddRoute:
    return parse_terms(terms).route._replace(name=name or None)


def grouped(attempts: Iterable[Attempt], key: Callable[[Attempt], Key]) -> dict[Key, list[Attempt]]:
    groups: dict[Key, list[Attempt]] = {}
    for attempt in attempts:
        groups.setdefault(key(attempt), []).append(attempt)
    return groups


def by_route(attempts: Iterable[Attempt]) -> dict[ScheddRoute, list[Attempt]]:
    return grouped(attempts, lambda attempt: attempt.route)


def is_ours(attempt: Attempt) -> bool:
    """Whether an attempt can be an engine's. A manager that runs jobs elsewhere may share the ledger."""
    return attempt.terms[:1] in ("", "{")


def cancelled(attempt: Attempt) -> Attempt:
    """Cancel an attempt. If it was interrupted, this cancels the attempt that would have followed it."""
    if attempt.status.interrupted:
        status, earlier = CANCELLATION._replace(attempt=attempt.status.attempt + 1), (*attempt.earlier, attempt.status)
        return attempt._after("cancel the resend", attempt._replace(status=status, earlier=earlier))
    return attempt.closed(CANCELLATION._replace(usage=attempt.status.usage))
