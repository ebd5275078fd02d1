"""A job's subjobs as the store last had them. Pure, and each update costs the same however many there are."""

from collections import Counter

from ..htcondor import SUBMITTING, Attempt

_UNSENT = Attempt("")


def split_id(job_id: str) -> tuple[str, int]:
    """A subjob's id as its job's uid and its index."""
    uid, _, index = job_id.partition(".")
    return uid, int(index)


def delivered(attempt: Attempt) -> int:
    """The last attempt whose outcome a callback has taken."""
    return int(attempt.notes.get("delivered", 0)) if attempt.notes else 0


class Tally:
    def __init__(self, uid: str, size: int) -> None:
        self.uid = uid
        self.attempts = [_UNSENT] * size
        self.counts = Counter({SUBMITTING: size})
        #: The indices that are `submitting`, in the order in which to send them.
        self.unsent = dict.fromkeys(range(size))
        #: The indices that failed only because their submitter stopped.
        self.interrupted: set[int] = set()
        #: The ids, by index, of those that a manager has to follow: live, or still to be removed from the queue.
        self.in_flight: dict[int, str] = {}
        #: The index and attempt of every outcome but an interruption, in the order in which they were seen.
        self.outcomes: list[tuple[int, int]] = []
        #: The indices with an outcome that no callback has taken.
        self.undelivered: dict[int, None] = {}
        #: How many have no outcome yet, or were interrupted.
        self.unfinished = size

    def job_id(self, index: int) -> str:
        return f"{self.uid}.{index}"

    def update(self, index: int, new: Attempt) -> None:
        old = self.attempts[index]
        if new.revision <= old.revision:
            return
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


def is_finished(attempt: Attempt) -> bool:
    return attempt.status.final and not attempt.status.interrupted


def _keep_if(mapping: dict[int, None] | dict[int, str], index: int, value: str | None, wanted: bool) -> None:
    if wanted:
        mapping[index] = value  # type: ignore[assignment]
    else:
        mapping.pop(index, None)
