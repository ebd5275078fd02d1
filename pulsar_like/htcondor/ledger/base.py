"""The interface of a ledger, and the conditional updates that are built on it."""

from __future__ import annotations

import threading
import uuid
from abc import ABC, abstractmethod
from typing import Callable, Iterable, Mapping, Optional, Sequence, Tuple

from ..core.attempt import Attempt
from ..core.errors import StoreError, StoreUnavailable
from ..core.retrying import SYSTEM_TIMER, retry_store
from ..core.status import JobStatus

#: An attempt as it was read, and what is to replace it.
Change = Tuple[Attempt, Attempt]
#: A function that makes the next attempt's notes from the attempt that has ended.
Notes = Callable[[Attempt], Optional[Mapping[str, object]]]


class Ledger(ABC):
    """Keeps the latest attempt of each job durably. It is the only state that an engine has.

    `read` and `write` raise StoreUnavailable if they got no answer and can be repeated, and StoreError otherwise.
    """

    #: Letters and digits that no other ledger has. They mark this ledger's clusters in the queue.
    owner: str
    #: For how many seconds a read or write that gets no answer is repeated.
    patience = 60.0
    #: Makes the pauses between those tries.
    timer = SYSTEM_TIMER

    @abstractmethod
    def read(self, job_ids: Sequence[str]) -> dict[str, Attempt]:
        """Return, by job id, the attempts of those of the jobs that the ledger has."""

    @abstractmethod
    def write(self, changes: Sequence[Change]) -> bool:
        """Durably make each change whose job still has the old tag and revision. Return True if all were made."""

    def unsettled(self) -> list[str]:
        """Return the jobs that have no outcome or owe a removal, if the ledger can list them."""
        return []


def applies(old: Attempt, stored: Attempt | None) -> bool:
    """Whether a change that was made from `old` may replace `stored`. This is the condition of every write."""
    return (old.revision, old.tag) == (stored.revision, stored.tag) if stored else old.revision == 0


def load(ledger: Ledger, job_ids: Sequence[str]) -> list[Attempt]:
    """Return an attempt for each id, in order. A job that the ledger does not have gets a blank one."""
    found = retry_store(lambda: ledger.read(job_ids), ledger.patience, ledger.timer) if job_ids else {}
    return [found.get(job_id) or Attempt(job_id) for job_id in job_ids]


def load_readable(ledger: Ledger, job_ids: Sequence[str]) -> tuple[list[Attempt], dict[str, StoreError]]:
    """Return the attempts that can be read, and the error of each job whose record is damaged."""
    attempts: list[Attempt] = []
    errors: dict[str, StoreError] = {}
    parts = [job_ids]
    while parts:
        part = parts.pop()
        try:
            attempts += load(ledger, part)
        except StoreUnavailable:
            raise
        except StoreError as error:
            if len(part) == 1:
                errors[part[0]] = error
                continue
            if part is job_ids:
                load(ledger, ["_no_such_job.0"])  # This raises if the trouble is with the whole ledger.
            parts += [part[len(part) // 2 :], part[: len(part) // 2]]
    return attempts, errors


def write(ledger: Ledger, changes: Sequence[Change]) -> list[Attempt] | None:
    """Make these changes, each with the next revision. Return what was written, or None if any condition failed."""
    # This is `new._replace(revision=...)` at a third of the cost, which counts in a batch of thousands.
    numbered = [(old, Attempt._make((new.job_id, old.revision + 1, *new[_AFTER_REVISION:]))) for old, new in changes]
    made = not changes or retry_store(lambda: ledger.write(numbered), ledger.patience, ledger.timer)
    return [new for _, new in numbered] if made else None


_AFTER_REVISION = Attempt._fields.index("revision") + 1


def update(ledger: Ledger, attempts: Iterable[Attempt], change: Callable[[Attempt], Attempt]) -> list[Attempt]:
    """Store `change(attempt)` for each attempt, and return what the ledger then holds.

    Where another writer came first, `change` is applied again to what they wrote. It returns its argument to leave an
    attempt alone. It must do so when it finds its own change already made, because a write that got no answer is
    repeated, and may have been made the first time.
    """
    current = {attempt.job_id: attempt for attempt in attempts}
    pending = list(current.values())
    while True:
        changes = [(old, new) for old, new in zip(pending, map(change, pending)) if new is not old and new != old]
        written = write(ledger, changes)
        pending = load(ledger, [old.job_id for old, _ in changes]) if written is None else written
        current.update((attempt.job_id, attempt) for attempt in pending)
        if written is not None:
            return list(current.values())


def give_up(ledger: Ledger, attempts: Sequence[Attempt], outcome: JobStatus) -> list[Attempt]:
    """Close these attempts with `outcome`. One that has been given an id or a new tag since it was read is left."""
    seen = {attempt.job_id: (attempt.tag, attempt.cluster, attempt.status.attempt) for attempt in attempts}
    return update(
        ledger, attempts, lambda a: a.closed(outcome) if seen[a.job_id] == (a.tag, a.cluster, a.status.attempt) else a
    )


def reopen(ledger: Ledger, outcomes: Mapping[str, JobStatus], notes: Notes | None) -> list[Attempt]:
    """Begin a new attempt of each job that is settled with the given outcome. Return the jobs that are now open."""

    def change(attempt: Attempt) -> Attempt:
        given = outcomes[attempt.job_id]
        if not attempt.settled or (attempt.status.attempt, attempt.status.state) != (given.attempt, given.state):
            return attempt
        return attempt.reopened()._replace(notes=notes(attempt)) if notes else attempt.reopened()

    return [attempt for attempt in update(ledger, load(ledger, list(outcomes)), change) if not attempt.status.final]


class MemoryLedger(Ledger):
    """A ledger that ends with its process. It is for tests, and for jobs that end with the process too."""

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

    def forget(self, job_ids: Iterable[str]) -> list[str]:
        """Drop the records of those of the jobs that are settled, and return the ids of the others."""
        with self._lock:
            known = self._attempts.keys() & set(job_ids)
            for job_id in known:
                if self._attempts[job_id].settled:
                    del self._attempts[job_id]
            return [job_id for job_id in known if job_id in self._attempts]
