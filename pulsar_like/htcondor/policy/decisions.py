"""Decides what a job's status is, and when to stop waiting for it. Nothing here does I/O or reads a clock."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..core.attempt import Attempt
from ..core.holds import HOLD_REASON_SYSTEM_POLICY, HOLD_REASON_USER, RUNS_PER_MEMORY_SIZE, classify_hold, is_idle_hold
from ..core.policy import Policy
from ..core.status import (
    FAILED,
    FAILURE_EXIT_CODE,
    FAILURE_HOLD,
    FAILURE_KILLED,
    FAILURE_MEMORY,
    FAILURE_UNKNOWN,
    HELD,
    QUEUED,
    RUNNING,
    JobStatus,
)
from ..core.values import format_duration
from ..eventlog.summary import EventLogSummary
from .outcomes import hold_status, status_of, stopped, with_note

#: A job stays on a hold that something may still release for this many seconds.
DEFAULT_HOLD_GRACE = 600.0
#: A failure is delayed for at most this many seconds while the pool is asked for its cause.
CAUSE_GRACE = 30.0


class Evidence(NamedTuple):
    """What a monitor knows about a job at one moment."""

    #: The summary from the log or from the schedd, whichever is later. It is None if neither knows the job.
    summary: EventLogSummary | None
    from_schedd: bool = False
    #: These say what is wrong with a log that gives no answer, and whether it is unreadable rather than absent.
    log_problem: str = ""
    log_error: bool = False
    #: When the schedd answered that it has no such job, if that is its latest answer.
    unknown_at: float | None = None
    #: Why the job does not start, if the pool has been asked.
    idle_reason: str | None = None
    #: A status that keeps the job from ending, such as the one for output files that cannot be fetched.
    obstacle: JobStatus | None = None
    #: Until this time, a failure waits for the schedd to say how the program ended.
    exit_wanted_until: float = -math.inf
    #: The outcome of a job that has left the queue, and that the schedd's history has long failed to tell of.
    given_up: JobStatus | None = None
    #: When the schedd was asked for its latest answer.
    asked_at: float = math.inf


class Decision(NamedTuple):
    #: What the ledger should hold. If it is closed with a removal owed, the job is to be removed.
    attempt: Attempt
    #: When to decide again even if nothing has changed.
    review_at: float = math.inf


def doubt_grace(evidence: Evidence, policy: Policy) -> float:
    """Return for how long a job keeps its state when its log gives no answer, or its schedd does not know it."""
    if not evidence.log_problem and not evidence.from_schedd and evidence.summary and evidence.summary.phase is RUNNING:
        return policy.forgotten_job_grace
    return policy.status_error_grace if evidence.log_error else policy.missing_log_grace


def decide(attempt: Attempt, evidence: Evidence, now: float) -> Decision:
    """Work out what the ledger should hold for a job, given the evidence and the time."""
    if attempt.status.final or _is_only_submitted(attempt, evidence):
        return Decision(attempt)
    decision = _decide(attempt, evidence, now)
    if decision.attempt.status.final and now < evidence.exit_wanted_until:
        # A final state never changes, so it is not given before its cause is known.
        waiting = decision.attempt._replace(status=attempt.status, removal_owed=attempt.removal_owed)
        return Decision(waiting, evidence.exit_wanted_until)
    return decision


def _is_only_submitted(attempt: Attempt, evidence: Evidence) -> bool:
    """Tell whether the ledger and the log say only that. Most of a large job can then skip the rules."""
    summary, status = evidence.summary, attempt.status
    if summary is None or not summary.untouched or summary.event_count != 1 or summary.hold or summary.ended:
        return False
    if evidence.log_problem or evidence.unknown_at is not None or evidence.obstacle or evidence.given_up:
        return False
    plain = JobStatus(QUEUED, external_id=status.external_id, attempt=status.attempt)
    return status == plain and attempt.doubted_since is None and attempt.held_since is None


def _decide(attempt: Attempt, evidence: Evidence, now: float) -> Decision:
    policy, summary = attempt.policy, evidence.summary
    if summary is not None and summary.ended:
        return Decision(attempt.closed(status_of(summary, policy), remove=False))
    if evidence.given_up:
        return Decision(attempt.closed(evidence.given_up))

    doubted = evidence.log_problem or evidence.unknown_at is not None
    since = (now if attempt.doubted_since is None else attempt.doubted_since) if doubted else None
    if since != attempt.doubted_since:
        attempt = attempt._replace(doubted_since=since)
    if since is not None and evidence.unknown_at is not None:
        # Only an answer to a question that was asked after the grace period can fail the job.
        if evidence.unknown_at >= since + doubt_grace(evidence, policy):
            problem = evidence.log_problem or "no event log tells how it ended"
            message = f"The job's outcome cannot be learned: {problem}, and the schedd has no record of it."
            return Decision(attempt.closed(JobStatus(FAILED, FAILURE_UNKNOWN, message=message)))
    if summary is None:
        return Decision(attempt)
    if evidence.obstacle and evidence.obstacle.final:
        return Decision(attempt.closed(evidence.obstacle, remove=False))

    review_at = math.inf
    # A held job is not given up while its output is still to be fetched.
    if is_counted_hold(summary) and not evidence.obstacle:
        # An ad shows one hold (its NumHolds overcounts), and a log may have lost some. Then we count those we see.
        holds = len(summary.holds)
        if evidence.from_schedd or holds < attempt.holds:
            holds = attempt.holds + (attempt.held_since is None)
            # A monitor whose copy of the log lags behind the schedd can make another see the same hold twice.
            holds = min(holds, summary.most_holds or holds)
        since = attempt.held_since if attempt.held_since is not None and holds == attempt.holds else now
        attempt = attempt._replace(holds=holds, held_since=since)
        # An ad does not show a release that came after the question.
        held_until = max(since, min(now, evidence.asked_at)) if evidence.from_schedd else now
        status, review_at = judge_hold(summary, policy, holds, since, held_until, evidence.idle_reason)
    else:
        attempt = attempt._replace(held_since=None)
        status = evidence.obstacle or status_of(summary, policy)
        # A job that is released as fast as it is held may never be seen on hold. A run that has begun may finish.
        if summary.phase is QUEUED and summary.holds and not evidence.from_schedd:
            why = _held_too_often(summary, policy, len(summary.holds))
            if why is not None:
                held = hold_status(summary, summary.holds[-1], policy)._replace(usage=status.usage)
                status = stopped(with_note(held, why), summary, policy)
    if status.final:
        return Decision(attempt.closed(status))
    status = status._replace(attempt=attempt.status.attempt, external_id=attempt.status.external_id)
    return Decision(attempt._replace(status=status), review_at)


def is_counted_hold(summary: EventLogSummary) -> bool:
    """Tell whether a job is on a hold that can fail it, which is any hold but a person's."""
    return summary.phase is HELD and summary.hold is not None and summary.hold.code != HOLD_REASON_USER


def judge_hold(
    summary: EventLogSummary, policy: Policy, holds: int, since: float, now: float, idle_reason: str | None
) -> tuple[JobStatus, float]:
    """Return the status of a job that has been on its `holds`-th hold from `since`, and when that status expires.

    The status is `failed` once the job should not be waited for any longer.
    """
    status = status_of(summary, policy)
    stepping = status.failure == FAILURE_MEMORY and _gets_more_memory(summary, policy, holds)
    if stepping:
        grace = max(policy.hold_grace or 0, DEFAULT_HOLD_GRACE)
    elif is_idle_hold(summary.hold):
        grace = CAUSE_GRACE if idle_reason is None else 0
        status = with_note(status, idle_reason or "")
    elif policy.hold_grace is not None:
        grace = policy.hold_grace
    else:
        grace = DEFAULT_HOLD_GRACE if _may_be_released(summary, status, policy) else 0

    why = None if stepping else _held_too_often(summary, policy, holds)
    if why is None and now >= since + grace:
        why = f"Nothing released it within {format_duration(grace)} (hold_grace)." if grace else ""
    if why is not None:
        return stopped(with_note(status, why), summary, policy), math.inf
    if stepping:
        status = status._replace(message="The job ran out of memory, and is about to run again with more.")
    return status, since + grace


def _may_be_released(summary: EventLogSummary, status: JobStatus, policy: Policy) -> bool:
    """Tell whether to expect a release. A site that holds failed jobs may do so in order to run them again."""
    by_site = summary.hold is not None and summary.hold.code == HOLD_REASON_SYSTEM_POLICY
    site_may_retry = by_site and status.failure in (FAILURE_EXIT_CODE, FAILURE_KILLED)
    return site_may_retry or status.failure == FAILURE_HOLD or policy.periodic_release


def _gets_more_memory(summary: EventLogSummary, policy: Policy, holds: int) -> bool:
    """Tell whether the schedd is about to release a job from its memory hold with a larger request."""
    steps = policy.memory_steps
    if not steps or (summary.provisioned_memory_mib or 0) >= steps[-1]:
        return False
    return _stepping_holds(summary, policy, holds) < RUNS_PER_MEMORY_SIZE * len(steps)


def _stepping_holds(summary: EventLogSummary, policy: Policy, holds: int) -> int:
    """Count the memory holds below the last size of retry_request_memory. Holds that the summary lacks may be such."""
    steps, rules = policy.memory_steps, policy.hold_rules
    if not steps:
        return 0
    known = zip(summary.holds, summary.memory_at_holds)
    others = sum((size or 0) >= steps[-1] or classify_hold(hold, rules) != FAILURE_MEMORY for hold, size in known)
    return holds - others


def _held_too_often(summary: EventLogSummary, policy: Policy, holds: int) -> str | None:
    """Return the words for a job that has reached max_held_count, or None. Memory retries do not count towards it."""
    most_steps = RUNS_PER_MEMORY_SIZE * len(policy.memory_steps)
    counted = holds - min(most_steps, _stepping_holds(summary, policy, holds))
    if not 0 < policy.max_held_count <= counted:
        return None
    return f"It has been held {counted} times (max_held_count)." if counted > 1 else ""
