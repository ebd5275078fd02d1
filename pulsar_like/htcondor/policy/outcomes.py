"""Turns a job's summary into a status with a message. Whether a held job should fail is left to `decisions`."""

from __future__ import annotations

import signal
import time

from ..core.attempt import INTERRUPTION
from ..core.errors import redact
from ..core.holds import (
    BARRIER_ATTRIBUTE,
    HOLD_REASON_SPOOLING,
    NEW_JOB_HOLDS,
    OUTPUT_HOLDS,
    SUBCODE_NO_START,
    Hold,
    classify_hold,
    classify_removal,
    is_idle_hold,
    may_follow_exit,
    without_expression,
)
from ..core.markers import KILLED, NOT_STARTED_SIGNAL, STOPPED_IN_TIME
from ..core.policy import Policy
from ..core.status import (
    COMPLETE,
    DETAIL_CONTAINER,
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
    RUNNING,
    JobStatus,
)
from ..eventlog.summary import ABORTED, TERMINATED, EventLogSummary
from .limits import Cause, disk_cause, memory_cause, time_cause

_SCRATCH_NOTE = (
    "It ran in a scratch directory, because its machine does not share this one's files. Only new files at the top of"
    " that directory were copied back, and any that it wrote in subdirectories were dropped: name its inputs and"
    " outputs."
)
_SPOOL_NOTE = "What it wrote to stdout and stderr was lost with its scratch directory."


def exit_status(exit_code: int | None, signal_number: int | None, success_code: int = 0) -> JobStatus:
    """Return the outcome of a program that has ended with this exit code or signal."""
    if signal_number is not None:
        name = next((f" ({known.name})" for known in signal.Signals if known == signal_number), "")
        hint = " A likely cause is that it ran out of memory; see request_memory." if signal_number == 9 else ""
        message = f"The job was killed by signal {signal_number}{name}.{hint}"
        return JobStatus(FAILED, FAILURE_KILLED, signal=signal_number, message=message)
    if exit_code is None:
        return JobStatus(FAILED, FAILURE_UNKNOWN, message="The job ended, but HTCondor has no record of how.")
    if exit_code == success_code:
        return JobStatus(COMPLETE, exit_code=exit_code)
    expected = f", and its success_exit_code is {success_code}" if success_code else ""
    return JobStatus(FAILED, FAILURE_EXIT_CODE, exit_code, message=f"The job exited with code {exit_code}{expected}.")


def status_of(summary: EventLogSummary, policy: Policy) -> JobStatus:
    """Return the status that a summary shows. A held job has the state `held`, and its cause as the failure."""
    if summary.phase is TERMINATED and summary.signal == NOT_STARTED_SIGNAL and not summary.in_scratch:
        status = JobStatus(FAILED, FAILURE_EXECUTABLE, message="The job's program could not be started: see stderr.")
    elif summary.phase is TERMINATED:
        status = exit_status(summary.exit_code, summary.signal, policy.success_exit_code)
        if summary.in_scratch and policy.runs_in_place:
            status = with_note(status, _SCRATCH_NOTE)
    elif summary.phase is HELD and summary.hold:
        status = hold_status(summary, summary.hold, policy)
    elif summary.phase is ABORTED:
        status = _removal_status(summary, policy)
    elif summary.phase is RUNNING and summary.contact_lost:
        status = JobStatus(RUNNING, message=_lost_contact_message(summary))
    else:
        status = JobStatus(summary.phase)
    return status._replace(external_id=f"{summary.cluster}.{summary.proc}", usage=summary.usage)


def _lost_contact_message(summary: EventLogSummary) -> str:
    until = "the job's lease ends"
    if summary.lease_ends:
        until = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(summary.lease_ends))
    return (
        f"Contact with its machine is lost. HTCondor waits for it until {until} (job_lease_duration), and then starts"
        " the job again."
    )


def hold_status(summary: EventLogSummary, hold: Hold, policy: Policy) -> JobStatus:
    """Name the cause of a hold. If the program had failed before it, the hold is only a detail of that failure."""
    if hold == KILLED:
        number = summary.signal or (summary.exit_code and summary.exit_code - 128)
        if not number:
            return JobStatus(HELD, FAILURE_KILLED, message="The job was killed by a signal.")
        return exit_status(None, number)._replace(state=HELD)
    kind, reason = classify_hold(hold, policy.hold_rules), _readable(hold.reason)
    if kind in (FAILURE_FILES, FAILURE_HOLD) and may_follow_exit(hold) and _has_exited(summary):
        ending = exit_status(summary.exit_code, summary.signal, policy.success_exit_code)
        if ending.state != COMPLETE:
            then = "Its output could not be copied back" if hold.code in OUTPUT_HOLDS else "It was then put on hold"
            return with_note(ending._replace(state=HELD), f"{then}: {reason}.")
    if kind != FAILURE_HOLD:
        cause, detail = _cause(summary, hold, kind, policy)
        return JobStatus(HELD, kind, message=f"{cause} HTCondor: {reason}.", failure_detail=detail)
    if is_idle_hold(hold):
        message = f"The job did not start in time: {reason}."
    else:
        message = f"The job was put on hold (code {hold.code}, subcode {hold.subcode}): {reason}."
    return JobStatus(HELD, kind, message=message)


def stopped(status: JobStatus, summary: EventLogSummary, policy: Policy) -> JobStatus:
    """Make a failure of a held or removed job's status, and say so if the job's stdout and stderr are lost."""
    status = status._replace(state=FAILED)
    if not summary.in_scratch or status.failure == FAILURE_EXECUTABLE or summary.hold in (STOPPED_IN_TIME, KILLED):
        return status
    # A program that ends by itself has its stdout and stderr copied back, even when another output file is missing.
    if _has_exited(summary) or summary.exit_unknown or status.failure == FAILURE_FILES:
        return status
    if policy.spool:
        return with_note(status, _SPOOL_NOTE)
    lost = {}
    if not policy.stream_output:
        lost["stdout"] = "stream_output = true"
    if not policy.stream_error:
        lost["stderr"] = "stream_error = true"
    streams, cure = " and ".join(lost), " and ".join(lost.values())
    note = f"What it wrote to {streams} was lost with its scratch directory. To keep it, set {cure}."
    return with_note(status, note) if lost else status


def with_note(status: JobStatus, note: str) -> JobStatus:
    return status._replace(message=f"{status.message} {note}".strip())


def _has_exited(summary: EventLogSummary) -> bool:
    return summary.exit_code is not None or summary.signal is not None


def _removal_status(summary: EventLogSummary, policy: Policy) -> JobStatus:
    hold, reason = summary.hold, _readable(summary.remove_reason)
    if _removed_at_barrier(summary):
        return INTERRUPTION
    status = hold_status(summary, hold, policy) if hold else None
    kind = classify_removal(summary.remove_reason, policy.hold_rules)
    if status and status.failure != FAILURE_HOLD:
        status = with_note(status, f"It was then removed: {reason}.")
    elif kind != FAILURE_REMOVED:
        cause, detail = _cause(summary, Hold(0), kind, policy)
        status = JobStatus(FAILED, kind, message=f"{cause} The pool removed it: {reason}.", failure_detail=detail)
    else:
        held = f" It was on hold: {_readable(hold.reason)}." if hold and hold.code not in NEW_JOB_HOLDS else ""
        status = JobStatus(FAILED, kind, message=f"The job was removed from the queue: {reason}.{held}")
    return stopped(status, summary, policy)


def _removed_at_barrier(summary: EventLogSummary) -> bool:
    """Tell whether a job was removed because nobody opened its start barrier or sent its spooled input."""
    reason = summary.remove_reason
    if f"{BARRIER_ATTRIBUTE} was never opened" in without_expression(reason):
        return True
    # In stored format 1 the barrier was hold 15, and the reason quotes the expression that tested for it.
    expired = "HoldReasonCode =?= 15" in reason.replace(" is ", " =?= ") and "PeriodicRemove" in reason
    return summary.untouched and (expired or (summary.hold is not None and summary.hold.code == HOLD_REASON_SPOOLING))


def _cause(summary: EventLogSummary, hold: Hold, kind: str, policy: Policy) -> Cause:
    if kind == FAILURE_MEMORY:
        return memory_cause(summary, policy)
    if kind == FAILURE_DISK:
        return disk_cause(summary, policy)
    if kind == FAILURE_WALLTIME:
        return time_cause(summary, hold, policy)
    if kind == FAILURE_EXECUTABLE:
        # HTCondor has no code of its own for a container that fails its test.
        is_container = hold.subcode == SUBCODE_NO_START or "Singularity test failed" in hold.reason
        return Cause("The job's program could not be started.", DETAIL_CONTAINER if is_container else None)
    unusable = "An input file, an output file or a directory of the job is missing or unusable."
    if summary.exit_unknown and hold.code in OUTPUT_HOLDS:
        return Cause(f"{unusable} The program may have failed first, but the log does not say: see its stderr.")
    return Cause(unusable)


def _readable(reason: str) -> str:
    return redact(reason).rstrip(".") or "no reason given"
