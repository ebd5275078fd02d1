"""Describes a subjob in one byte, which is all that a client keeps of most of a large job's subjobs.

A code is a kind, and perhaps the flags UNDELIVERED and DAMAGED. Summaries store codes, so their values never change.
"""

import heapq
from collections.abc import Collection, Iterator

from .. import htcondor
from ..htcondor import Attempt

#: The store has no record of an UNWRITTEN subjob. A NOTED one is complete, with a message.
UNWRITTEN, UNSENT, QUEUED, RUNNING, HELD, COMPLETE, NOTED, FAILED, INTERRUPTED, CANCELLED, LOST = range(11)
KIND = 15
#: The subjob has an outcome that no callback has taken.
UNDELIVERED = 16
#: The subjob's record cannot be read.
DAMAGED = 32

STATE_OF_KIND = {
    UNWRITTEN: htcondor.SUBMITTING,
    UNSENT: htcondor.SUBMITTING,
    QUEUED: htcondor.QUEUED,
    RUNNING: htcondor.RUNNING,
    HELD: htcondor.HELD,
    NOTED: htcondor.COMPLETE,
    COMPLETE: htcondor.COMPLETE,
    INTERRUPTED: htcondor.FAILED,
    FAILED: htcondor.FAILED,
    CANCELLED: htcondor.CANCELLED,
    LOST: htcondor.LOST,
}
STATE_OF_CODE = tuple(STATE_OF_KIND.get(code & KIND, htcondor.LOST) for code in range(256))
# Of two kinds with one state, this has the second.
_KIND_OF_STATE = {state: kind for kind, state in STATE_OF_KIND.items()}
#: These kinds have an outcome, and are not sent again unless somebody asks for it.
FINISHED = (COMPLETE, NOTED, FAILED, CANCELLED)


def delivered(attempt: Attempt) -> int:
    """Return the number of the last attempt whose outcome a callback has taken."""
    return int(attempt.notes.get("delivered", 0)) if attempt.notes else 0


def is_at_rest(attempt: Attempt) -> bool:
    """Say whether nothing of a subjob can be in a queue, because it has left or has yet to be sent."""
    return attempt.settled or (attempt.status.state == htcondor.SUBMITTING and not attempt.tag)


def code_of(attempt: Attempt) -> int:
    status = attempt.status
    kind = INTERRUPTED if status.interrupted else _KIND_OF_STATE.get(status.state, LOST)
    if kind == COMPLETE and status.message:
        kind = NOTED
    return kind | UNDELIVERED if delivered(attempt) < status.attempt - (not status.final) else kind


def codes_of(*kinds: int) -> frozenset[int]:
    """Return the codes of the subjobs of these kinds whose records can be read."""
    return frozenset(kind | flag for kind in kinds for flag in (0, UNDELIVERED))


def positions(codes: bytes | bytearray, wanted: Collection[int]) -> Iterator[int]:
    """Yield in order the indices that have one of the wanted codes."""

    def of(code: int) -> Iterator[int]:
        index = -1
        while (index := codes.find(code, index + 1)) >= 0:
            yield index

    return iter(heapq.merge(*map(of, wanted)))
