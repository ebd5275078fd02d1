"""What to make of what is known, and when to stop waiting. Pure: the time is an argument."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..core.attempt import Attempt
from ..core.destination import NEVER, Destination, from_terms
from ..core.holds import HOLD_REASON_USER, NAMED_CAUSES, classify_hold
from ..core.status import FAILED, FAILURE_MEMORY, FAILURE_UNKNOWN, HELD, QUEUED, RUNNING, JobStatus
from ..core.values import format_duration
from ..eventlog.summary import EventLogSummary
from .outcomes import hold_status, is_idle_hold, status_of

#: For a hold that something may still release.
DEFAULT_HOLD_GRACE = 600.0
#: How long a job that waited too long is kept while we ask the pool why.
IDLE_REASON_GRACE = 30.0


class Evidence(NamedTuple):
    """What a monitor knows of a job at one moment."""

    #: The later word of the log and the schedd. None if neither has one.
    summary: EventLogSummary | None
    from_schedd: bool = False
    #: What is wrong with the log, if it gives no answer, and whether that is an error rather than its absence.
    log_problem: str = ""
    log_error: bool = False
    #: When the schedd last answered that it has no such job, if that is its latest answer.
    unknown_at: float | None = None
    #: Why the job does not start, if the pool has been asked.
    idle_reason: str | None = None
    #: Something of ours that keeps the job from ending, such as output files that cannot be fetched.
    obstacle: JobStatus | None = None


class Decision(NamedTuple):
    #: What the ledger should hold. If it is closed with a removal owed, the job is to be removed.
    attempt: Attempt
    #: When to decide again even if nothing has changed.
    review_at: float = math.inf


def doubt_grace(evidence: Evidence, destination: Destination) -> float:
    """How long a job keeps its state when its log gives no answer, or its schedd does not know it."""
    if not evidence.log_problem and not evidence.from_schedd and evidence.summary and evidence.summary.phase is RUNNING:
        return float(destination["forgotten_job_grace"])
    return float(destination["status_error_grace" if evidence.log_error else "missing_log_grace"])


def decide(attempt: Attempt, evidence: Evidence, now: float) -> Decision:
    if attempt.status.final:
        return Decision(attempt)
    destination, summary = from_terms(attempt.terms), evidence.summary
    if summary is not None and summary.ended:
        return Decision(attempt.closed(status_of(summary, destination), remove=False))

    doubted = evidence.log_problem or evidence.unknown_at is not None
    since = (now if attempt.doubted_since is None else attempt.doubted_since) if doubted else None
    if since != attempt.doubted_since:
        attempt = attempt._replace(doubted_since=since)
    if since is not None and evidence.unknown_at is not None:
        # The grace period has to have passed before the question that fails a job, not only after it.
        if evidence.unknown_at >= since + doubt_grace(evidence, destination):
            problem = evidence.log_problem or "no event log tells how it ended"
            message = f"The job's outcome cannot be learned: {problem}, and the schedd has no record of it."
            return Decision(attempt.closed(JobStatus(FAILED, FAILURE_UNKNOWN, message=message)))
    if summary is None:
        return Decision(attempt)
    if evidence.obstacle and evidence.obstacle.final:
        return Decision(attempt.closed(evidence.obstacle, remove=False))

    status = (evidence.obstacle or status_of(summary, destination))._replace(
        attempt=attempt.status.attempt, external_id=attempt.status.external_id
    )
    if summary.phase is HELD and summary.hold and summary.hold.code != HOLD_REASON_USER:
        return _decide_hold(attempt, status, summary, evidence, now)
    # A job that is released as fast as it is held may never be seen on hold. A run that has begun is left to finish.
    if summary.phase is QUEUED and summary.holds and not evidence.from_schedd:
        counted = _counted(len(summary.holds), evidence, destination)
        if 0 < destination["max_held_count"] <= counted:
            held = hold_status(summary, summary.holds[-1], destination)._replace(usage=status.usage)
            return Decision(attempt.closed(held._replace(state=FAILED, message=held.message + _too_often(counted))))
    return Decision(attempt._replace(status=status, held_since=None))


def _will_step(summary: EventLogSummary, status: JobStatus, destination: Destination) -> bool:
    """Is this a memory hold that the schedd is about to release with a larger request?"""
    steps = destination.memory_steps
    if not steps or status.failure != FAILURE_MEMORY:
        return False
    return (summary.provisioned_memory_mib or 0) < steps[-1] and _memory_holds(summary, destination) < len(steps)


def _memory_holds(summary: EventLogSummary, destination: Destination) -> int:
    return sum(classify_hold(hold, destination.hold_rules) == FAILURE_MEMORY for hold in summary.holds)


def _counted(holds: int, evidence: Evidence, destination: Destination) -> int:
    """Towards max_held_count. The holds by which memory is stepped up were asked for, and do not count."""
    steps = max(0, len(destination.memory_steps) - 1)
    if evidence.summary and not evidence.from_schedd:
        steps = min(steps, _memory_holds(evidence.summary, destination))
    return holds - steps


def _too_often(counted: int) -> str:
    return f" It has been held {counted} times (max_held_count)." if counted > 1 else ""


def _decide_hold(
    attempt: Attempt, status: JobStatus, summary: EventLogSummary, evidence: Evidence, now: float
) -> Decision:
    destination = from_terms(attempt.terms)
    # An ad tells of one hold (its NumHolds overcounts), and a log may have lost some. Then we count the ones we see.
    holds = len(summary.holds)
    if evidence.from_schedd or holds < attempt.holds:
        holds = attempt.holds + (attempt.held_since is None)
    since = attempt.held_since if attempt.held_since is not None and holds == attempt.holds else now
    attempt = attempt._replace(holds=holds, held_since=since)

    configured = math.inf if destination["hold_grace"] == NEVER else destination["hold_grace"]
    stepping = _will_step(summary, status, destination)
    if stepping:
        grace = max(configured or 0, DEFAULT_HOLD_GRACE)
    elif is_idle_hold(summary.hold):
        grace = IDLE_REASON_GRACE if evidence.idle_reason is None else 0
        status = status._replace(message=f"{status.message} {evidence.idle_reason or ''}".rstrip())
    elif configured is not None:
        grace = configured
    else:
        grace = 0 if status.failure in NAMED_CAUSES and not destination["periodic_release"] else DEFAULT_HOLD_GRACE

    counted = _counted(holds, evidence, destination)
    if not stepping and 0 < destination["max_held_count"] <= counted:
        why = _too_often(counted)
    elif now >= since + grace:
        why = f" Nothing released it within {format_duration(grace)} (hold_grace)." if grace else ""
    else:
        if stepping:
            status = status._replace(message="The job ran out of memory, and is about to run again with more.")
        return Decision(attempt._replace(status=status), since + grace)
    return Decision(attempt.closed(status._replace(state=FAILED, message=status.message + why)))
