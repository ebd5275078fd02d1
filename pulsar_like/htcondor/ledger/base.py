"""What must outlive a process, and the two operations that keep it."""

from __future__ import annotations

import threading
import uuid
from abc import ABC, abstractmethod
from typing import Any, Callable, Iterable, Mapping, Optional, Sequence, Tuple

from ..core.attempt import Attempt
from ..core.retrying import retry_store
from ..core.status import JobStatus

#: An attempt as it was read, and what is to replace it.
Change = Tuple[Attempt, Attempt]
#: Makes the next attempt's notes from the attempt that has ended.
Notes = Callable[[Attempt], Optional[Mapping[str, Any]]]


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


def load(ledger: Ledger, job_ids: Sequence[str]) -> list[Attempt]:
    """An attempt for each id, in order: a blank one where the ledger has none."""
    found = retry_store(lambda: ledger.read(job_ids), ledger.patience) if job_ids else {}
    return [found.get(job_id) or Attempt(job_id) for job_id in job_ids]


def update(ledger: Ledger, attempts: Iterable[Attempt], change: Callable[[Attempt], Attempt]) -> list[Attempt]:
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
        if not changes or retry_store(lambda: ledger.write(changes), ledger.patience):  # noqa: B023
            current.update((new.job_id, new) for _, new in changes)
            return list(current.values())
        pending = load(ledger, [old.job_id for old, _ in changes])
        current.update((attempt.job_id, attempt) for attempt in pending)


def give_up(ledger: Ledger, attempts: Sequence[Attempt], outcome: JobStatus) -> list[Attempt]:
    """Close these attempts with `outcome`, but for any that has been given an id or a new tag since it was read."""
    seen = {attempt.job_id: (attempt.tag, attempt.cluster, attempt.status.attempt) for attempt in attempts}
    return update(
        ledger, attempts, lambda a: a.closed(outcome) if seen[a.job_id] == (a.tag, a.cluster, a.status.attempt) else a
    )


def reopen(ledger: Ledger, outcomes: Mapping[str, JobStatus], notes: Notes | None) -> list[Attempt]:
    """Begin a new attempt of each job that is settled with the given outcome. Returns those that are now open."""

    def change(attempt: Attempt) -> Attempt:
        if not attempt.settled or attempt.status != outcomes[attempt.job_id]:
            return attempt
        return attempt.reopened()._replace(notes=notes(attempt)) if notes else attempt.reopened()

    return [attempt for attempt in update(ledger, load(ledger, list(outcomes)), change) if not attempt.status.final]


def applies(old: Attempt, stored: Attempt | None) -> bool:
    """The condition of every write."""
    return (old.revision, old.tag) == (stored.revision, stored.tag) if stored else old.revision == 0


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
