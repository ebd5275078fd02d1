"""A job's subjobs as the store last had them. It does no I/O, and an update costs the same however many there are."""

from collections import Counter
from collections.abc import Iterable, Sequence

from ..htcondor import CANCELLED, SUBMITTING, Attempt, StoreError

_UNSENT = Attempt("")


def delivered(attempt: Attempt) -> int:
    """Return the number of the last attempt whose outcome a callback has taken."""
    return int(attempt.notes.get("delivered", 0)) if attempt.notes else 0


def is_finished(attempt: Attempt) -> bool:
    return attempt.status.final and not attempt.status.interrupted


class SubjobTable:
    """A subjob's id in the ledger is `<uid>.<key>`. Its key is its index, unless an update has given it another."""

    def __init__(self, uid: str, size: int, keys: Sequence[str] | None = None) -> None:
        self.uid, self.size = uid, size
        self._keys = keys
        self._index_of_key = {key: index for index, key in enumerate(keys or ())}
        self.attempts = [_UNSENT] * size
        self.counts = Counter({SUBMITTING: size})
        #: The indices that are `submitting`, in the order in which to send them.
        self.unsent = dict.fromkeys(range(size))
        #: The indices that failed only because their submitter stopped.
        self.interrupted: set[int] = set()
        #: The ids, by index, of the subjobs that a manager has to follow, because they may be in the queue.
        self.in_flight: dict[int, str] = {}
        #: The index and attempt of every outcome but an interruption, in the order in which they were seen.
        self.outcomes: list[tuple[int, int]] = []
        #: The position in `outcomes` just after the latest cancellation.
        self.last_cancellation = 0
        #: The indices with an outcome that no callback has taken.
        self.undelivered: dict[int, None] = {}
        #: How many have no outcome yet, or were interrupted.
        self.unfinished = size
        #: The errors, by index, of the subjobs whose record cannot be read. These are neither sent nor followed.
        self.damaged: dict[int, StoreError] = {}

    def job_id(self, index: int) -> str:
        return f"{self.uid}.{self._keys[index] if self._keys else index}"

    def ids(self, indices: Iterable[int]) -> list[str]:
        return list(map(self.job_id, indices))

    def index_of(self, job_id: str) -> int | None:
        """Return None for a subjob that the table does not have, which is one of another generation of the job."""
        key = job_id.partition(".")[2]
        if self._keys:
            return self._index_of_key.get(key)
        return int(key) if key.isdigit() and int(key) < self.size else None

    def present(self, picked: Iterable[int] | None) -> Sequence[int]:
        """Return the picked indices, or all, less any that an update has dropped since they were picked."""
        return range(self.size) if picked is None else [index for index in picked if index < self.size]

    def update(self, index: int, new: Attempt) -> None:
        old = self.attempts[index]
        if new.revision <= old.revision and not self.damaged.pop(index, None):
            return
        self.damaged.pop(index, None)
        self.attempts[index] = new
        status = new.status
        self.counts[old.status.state] -= 1
        self.counts[status.state] += 1
        _keep_if(self.unsent, index, None, status.state == SUBMITTING)
        _keep_if(self.in_flight, index, new.job_id, status.state != SUBMITTING and not new.settled)
        _keep_if(self.undelivered, index, None, delivered(new) < status.attempt - (not status.final))
        (self.interrupted.add if status.interrupted else self.interrupted.discard)(index)
        was, now = is_finished(old), is_finished(new)
        self.unfinished += was - now
        if now and not (was and old.status.attempt == status.attempt):
            self.outcomes.append((index, status.attempt))
            if status.state == CANCELLED:
                self.last_cancellation = len(self.outcomes)

    def mark_damaged(self, index: int, error: StoreError) -> None:
        self.damaged[index] = error
        self.interrupted.discard(index)
        for indices in (self.unsent, self.in_flight, self.undelivered):
            indices.pop(index, None)


def _keep_if(mapping: dict[int, None] | dict[int, str], index: int, value: str | None, wanted: bool) -> None:
    if wanted:
        mapping[index] = value  # type: ignore[assignment]
    else:
        mapping.pop(index, None)
