"""Names the stages of a subjob, which a store indexes in order to count and find subjobs.

A stage is a state, told apart further where a client has to treat subjobs differently. It follows from the attempt
alone. Stages are stored, so their names never change.
"""

from ..htcondor import (
    CANCELLED,
    COMPLETE,
    FAILED,
    FAILURE_EXECUTABLE,
    FAILURE_FILES,
    FAILURE_SUBMIT,
    HELD,
    QUEUED,
    RUNNING,
    SUBMITTING,
    Attempt,
)

#: No manager has written the attempt yet.
UNTOUCHED = "untouched"
#: It is complete, and has a message.
NOTED = "noted"
#: It failed without reaching a queue.
REFUSED = "refused"
#: It failed only because its submitter stopped.
INTERRUPTED = "interrupted"
#: It is to run again, once its present attempt has left the queue. The attempt's notes have this key, with the
#: value `cancelled` if the next attempt has been cancelled already.
REPLACED = "replaced"
#: It is no longer part of its job, and is kept for its history. The attempt's notes have this key.
DROPPED = "dropped"
#: This ends the stage of a subjob that has its outcome, and of which something may still be in the queue.
_LEAVING = ", leaving"
DROPPED_LEAVING = DROPPED + _LEAVING

_OUTCOMES = {
    COMPLETE: COMPLETE,
    NOTED: COMPLETE,
    FAILED: FAILED,
    REFUSED: FAILED,
    INTERRUPTED: FAILED,
    CANCELLED: CANCELLED,
}
#: The state that a caller sees for each stage. Dropped subjobs are not seen.
STATE_OF = {
    **dict.fromkeys((UNTOUCHED, SUBMITTING, REPLACED), SUBMITTING),
    **{state: state for state in (QUEUED, RUNNING, HELD)},
    **_OUTCOMES,
    **{stage + _LEAVING: state for stage, state in _OUTCOMES.items()},
}

UNSENT = (UNTOUCHED, SUBMITTING)
LIVE = (QUEUED, RUNNING, HELD)
LEAVING = tuple(stage + _LEAVING for stage in _OUTCOMES)
IN_FLIGHT = (*LIVE, *LEAVING)
ANY_INTERRUPTED = (INTERRUPTED, INTERRUPTED + _LEAVING)
ANY_REFUSED = (REFUSED, REFUSED + _LEAVING)
#: These attempts have to leave the queue before anything more of their job is sent.
OUTGOING = (REPLACED, DROPPED_LEAVING)
#: These have an outcome, and are not sent again unless somebody asks for it.
FINISHED = tuple(stage for stage in (*_OUTCOMES, *LEAVING) if stage not in ANY_INTERRUPTED)
UNFINISHED = (*UNSENT, *LIVE, *ANY_INTERRUPTED, REPLACED)


def stages_of(*states: str) -> list[str]:
    return [stage for stage, state in STATE_OF.items() if state in states]


def stage_of(attempt: Attempt) -> str:
    notes, status = attempt.notes or {}, attempt.status
    if DROPPED in notes:
        return DROPPED if attempt.settled else DROPPED_LEAVING
    if REPLACED in notes:
        return REPLACED
    if not attempt.revision:
        return UNTOUCHED
    stage = status.state
    if status.interrupted:
        stage = INTERRUPTED
    elif status.failure == FAILURE_SUBMIT or (
        status.failure in (FAILURE_FILES, FAILURE_EXECUTABLE) and not attempt.tag
    ):
        stage = REFUSED
    elif stage == COMPLETE and status.message:
        stage = NOTED
    return stage + _LEAVING if attempt.removal_owed else stage


def delivered(attempt: Attempt) -> int:
    """Return the number of the last attempt whose outcome a callback has taken."""
    return int(attempt.notes.get("delivered", 0)) if attempt.notes else 0


def is_undelivered(attempt: Attempt) -> bool:
    """Say whether a subjob has an outcome that no callback has taken."""
    if attempt.notes and (DROPPED in attempt.notes or REPLACED in attempt.notes):
        return False
    outcomes = attempt.status.attempt if attempt.status.final else attempt.status.attempt - 1
    return delivered(attempt) < outcomes
