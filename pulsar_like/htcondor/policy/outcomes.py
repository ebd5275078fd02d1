"""From a summary to a status and its message, with no policy applied."""

from __future__ import annotations

import signal

from ..core.attempt import INTERRUPTED
from ..core.destination import Destination
from ..core.errors import redact
from ..core.holds import (
    BARRIER_ATTRIBUTE,
    GATES,
    HOLD_REASON_JOB_POLICY,
    NAMED_CAUSES,
    SUBCODE_IDLE,
    Hold,
    classify_hold,
    without_expression,
)
from ..core.status import (
    COMPLETE,
    FAILED,
    FAILURE_DISK,
    FAILURE_EXECUTABLE,
    FAILURE_EXIT_CODE,
    FAILURE_FILES,
    FAILURE_HOLD,
    FAILURE_KILLED,
    FAILURE_MEMORY,
    FAILURE_REMOVED,
    FAILURE_UNKNOWN,
    FAILURE_WALLTIME,
    HELD,
    JobStatus,
)
from ..core.values import format_duration, format_size
from ..eventlog.summary import ABORTED, TERMINATED, EventLogSummary

_DURATION_COMMANDS = {3: "request_walltime", 46: "allowed_job_duration", 47: "allowed_execute_duration"}


def exit_status(exit_code: int | None, signal_number: int | None) -> JobStatus:
    """The outcome of a program that has ended."""
    if signal_number is not None:
        name = next((f" ({known.name})" for known in signal.Signals if known == signal_number), "")
        hint = " A likely cause is that it ran out of memory; see request_memory." if signal_number == 9 else ""
        message = f"The job was killed by signal {signal_number}{name}.{hint}"
        return JobStatus(FAILED, FAILURE_KILLED, signal=signal_number, message=message)
    if exit_code is None:
        return JobStatus(FAILED, FAILURE_UNKNOWN, message="The job ended, but HTCondor has no record of how.")
    if exit_code:
        return JobStatus(FAILED, FAILURE_EXIT_CODE, exit_code, message=f"The job exited with code {exit_code}.")
    return JobStatus(COMPLETE, exit_code=0)


def status_of(summary: EventLogSummary, destination: Destination) -> JobStatus:
    """What a summary says by itself. A held job is `held`, with the hold's kind as its failure."""
    status, hold = JobStatus(summary.phase), summary.hold
    kind = classify_hold(hold, destination.hold_rules) if hold else None
    if summary.phase is TERMINATED:
        status = exit_status(summary.exit_code, summary.signal)
    elif summary.phase is HELD and hold:
        status = hold_status(summary, hold, destination)
    elif summary.phase is ABORTED:
        reason = redact(summary.remove_reason).rstrip(".") or "no reason given"
        expired = "HoldReasonCode =?= 15" in reason.replace(" is ", " =?= ") and "PeriodicRemove" in reason
        never_opened = f"{BARRIER_ATTRIBUTE} was never opened" in without_expression(reason)
        if never_opened or (summary.untouched and (expired or (hold and hold.code == GATES[1]))):
            status = INTERRUPTED
        elif hold and kind in NAMED_CAUSES:
            message = f"{_hold_message(summary, hold, kind, destination)} It was then removed: {reason}."
            status = JobStatus(FAILED, kind, message=message)
        else:
            held = f" It was on hold: {redact(hold.reason)}" if hold and hold.code not in GATES else ""
            status = JobStatus(FAILED, FAILURE_REMOVED, message=f"The job was removed from the queue: {reason}.{held}")
    return JobStatus._make((*status[:5], f"{summary.cluster}.{summary.proc}", summary.usage, *status[7:]))


def hold_status(summary: EventLogSummary, hold: Hold, destination: Destination) -> JobStatus:
    kind = classify_hold(hold, destination.hold_rules)
    return JobStatus(HELD, kind, message=_hold_message(summary, hold, kind, destination))


def is_idle_hold(hold: Hold | None) -> bool:
    return hold is not None and (hold.code, hold.subcode) == (HOLD_REASON_JOB_POLICY, SUBCODE_IDLE)


def _hold_message(summary: EventLogSummary, hold: Hold, kind: str | None, destination: Destination) -> str:
    reason = redact(hold.reason).rstrip(".") or "no reason given"
    if kind == FAILURE_HOLD:
        if is_idle_hold(hold):
            return f"The job did not start in time: {reason}."
        return f"The job was put on hold (code {hold.code}, subcode {hold.subcode}): {reason}."
    if kind == FAILURE_MEMORY:
        what = _memory_message(summary, destination)
    elif kind == FAILURE_DISK:
        limit = _number(destination["request_disk"])
        what = f"The job used more disk than its limit{_of(limit and format_size(limit / 1024))}. Raise request_disk."
    elif kind == FAILURE_WALLTIME:
        setting = _DURATION_COMMANDS.get(hold.code, "request_walltime")
        # A site's own time limit, named in hold_rules, is not the one that the destination asked for.
        limit = _number(destination[setting]) if hold.code in _DURATION_COMMANDS else None
        ran = summary.usage.wall_seconds
        use = f" (it ran for {format_duration(ran)})" if ran else ""
        what = f"The job ran longer than its time limit{_of(limit and format_duration(limit))}{use}. Raise {setting}."
    else:
        what = {
            FAILURE_FILES: "An input file, an output file or a directory of the job is missing or unusable.",
            FAILURE_EXECUTABLE: "The job's program could not be started.",
        }[kind or ""]
    return f"{what} HTCondor: {reason}."


def _memory_message(summary: EventLogSummary, destination: Destination) -> str:
    use = f" (it reached {format_size(summary.peak_memory_mib)})" if summary.peak_memory_mib else ""
    steps = destination.memory_steps
    if steps:
        tried = ", ".join(format_size(size) for size in steps if size <= (summary.provisioned_memory_mib or steps[-1]))
        return f"The job ran out of memory at each size tried: {tried}{use}. Raise retry_request_memory."
    limit = _number(destination["request_memory"]) or summary.provisioned_memory_mib
    return f"The job used more memory than its limit{_of(limit and format_size(limit))}{use}. Raise request_memory."


def _number(value: object) -> int | None:
    return int(str(value)) if str(value).isdigit() else None


def _of(limit: object) -> str:
    return f" of {limit}" if limit else ""
