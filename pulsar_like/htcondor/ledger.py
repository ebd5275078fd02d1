"""What must outlive a process, and the two operations that keep it."""

from __future__ import annotations

import json
import sys
import threading
import uuid
from abc import ABC, abstractmethod
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence, Tuple, TypeVar

from .backoff import Backoff
from .errors import StoreUnavailable
from .status import SUBMITTING, JobStatus, Usage

T = TypeVar("T")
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


#: An attempt as it was read, and what is to replace it.
Change = Tuple[Attempt, Attempt]


class Ledger(ABC):
    """Durable attempts by job id. Both operations raise StoreError, or StoreUnavailable if they can be repeated."""

    #: Marks this ledger's clusters in the queue: letters and digits that no other ledger has.
    owner: str
    #: For how many seconds an unanswered read or write is repeated.
    patience = 60.0

    @abstractmethod
    def read(self, job_ids: Sequence[str]) -> dict[str, Attempt]:
        """The attempts of those jobs that the ledger has."""

    @abstractmethod
    def write(self, changes: Sequence[Change]) -> bool:
        """Durably make each change whose job still has the old tag and revision. True if that was all of them."""

    def unsettled(self) -> list[str]:
        """The jobs that are open or owe a removal, if the ledger can list them."""
        return []


def answered(call: Callable[[], T], patience: float) -> T:
    """Repeat a store's operation until it is answered."""
    backoff = Backoff(patience)
    while True:
        try:
            return call()
        except StoreUnavailable:
            if not backoff.pause():
                raise


def load(ledger: Ledger, job_ids: Sequence[str]) -> list[Attempt]:
    """An attempt for each id, in order: a blank one where the ledger has none."""
    found = answered(lambda: ledger.read(job_ids), ledger.patience) if job_ids else {}
    return [found.get(job_id) or Attempt(job_id) for job_id in job_ids]


def amend(ledger: Ledger, attempts: Iterable[Attempt], change: Callable[[Attempt], Attempt]) -> list[Attempt]:
    """Store `change(attempt)` for each, and return what the ledger then holds.

    Where another writer came first, `change` is applied again to what they wrote. It returns its argument to leave it
    alone, and must do so once it finds its own change there: an unanswered write is repeated, since it can still land
    after a read has missed it.
    """
    current = {attempt.job_id: attempt for attempt in attempts}
    pending = list(current.values())
    while True:
        changes = []
        for old in pending:
            new = change(old)
            if new is not old and new != old:
                changes.append((old, Attempt._make((new.job_id, old.revision + 1, *new[2:]))))
        if not changes or answered(lambda: ledger.write(changes), ledger.patience):  # noqa: B023
            current.update((new.job_id, new) for _, new in changes)
            return list(current.values())
        pending = load(ledger, [old.job_id for old, _ in changes])
        current.update((attempt.job_id, attempt) for attempt in pending)


def applies(old: Attempt, stored: Attempt | None) -> bool:
    """The condition of every write."""
    return (old.revision, old.tag) == (stored.revision, stored.tag) if stored else old.revision == 0


_DEFAULTS = Attempt("")
_encoder = json.JSONEncoder(separators=(",", ":"), check_circular=False)


def _encode_status(status: JobStatus) -> dict[str, Any]:
    data: dict[str, Any]
    data = {name: value for name, value, default in zip(JobStatus._fields, status, _UNSENT) if value != default}
    if "usage" in data:
        data["usage"] = status.usage._asdict()
    return data


def _decode_status(data: dict[str, Any]) -> JobStatus:
    if "usage" in data:
        data["usage"] = Usage(**data["usage"])
    return JobStatus(sys.intern(data.pop("state", SUBMITTING)), **data)


def encode(attempt: Attempt) -> str:
    """JSON without the fields that have their default. This is part of every stored format."""
    data: dict[str, Any]
    data = {name: value for name, value, default in zip(Attempt._fields, attempt, _DEFAULTS) if value != default}
    data["status"] = _encode_status(attempt.status)
    if attempt.earlier:
        data["earlier"] = [_encode_status(status) for status in attempt.earlier]
    return _encoder.encode(data)


def decode(text: str) -> Attempt:
    """Raises ValueError if the text is damaged."""
    try:
        data = json.loads(text)
        data["status"] = _decode_status(data["status"])
        if "earlier" in data:
            data["earlier"] = tuple(map(_decode_status, data["earlier"]))
        for name in ("tag", "terms", "log"):  # The same for a whole batch.
            data[name] = sys.intern(data.get(name, ""))
        return Attempt(**data)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"not an attempt: {error}") from None


class MemoryLedger(Ledger):
    """Forgets everything with its process, so it is for tests and for jobs that end with the process too."""

    def __init__(self) -> None:
        self.owner = uuid.uuid4().hex
        self._attempts: dict[str, Attempt] = {}
        self._lock = threading.Lock()

    def read(self, job_ids: Sequence[str]) -> dict[str, Attempt]:
        with self._lock:
            return {job_id: self._attempts[job_id] for job_id in job_ids if job_id in self._attempts}

    def write(self, changes: Sequence[Change]) -> bool:
        with self._lock:
            made = [new for old, new in changes if applies(old, self._attempts.get(old.job_id))]
            self._attempts.update((new.job_id, new) for new in made)
        return len(made) == len(changes)

    def unsettled(self) -> list[str]:
        with self._lock:
            return [job_id for job_id, attempt in self._attempts.items() if not attempt.settled]
