"""Builds the ClassAd expressions by which the schedd enforces our policy, and combines them with the user's own."""

from __future__ import annotations

from ..core.destination import Destination
from ..core.holds import RUNS_PER_MEMORY_SIZE, SUBCODE_IDLE, SUBCODE_NO_START, SUBCODE_WALLTIME, memory_hold_expression
from ..core.values import format_duration
from .layout import in_container

#: A spooled job's output has not been fetched since its latest start. It is also fetched when the job is held.
UNFETCHED = "(isUndefined(StageOutFinish) || (NumJobStarts > 1 && StageOutFinish <= JobCurrentStartDate) =?= true)"
_SPOOL_LIFETIME = 10 * 86400
#: The schedd of 23.9 cuts each spooled input down to its last name, even one that it has stored under a relative path.
#: For the jobs that meet this constraint, TransferInput is therefore set to the original list, less its full paths.
SPOOLED_WITH_PATHS = "PreserveRelativePaths =?= true && SUBMIT_TransferInput =!= undefined"
SPOOLED_INPUTS = 'replaceAll("(?<![^, ])/[^,]*/", SUBMIT_TransferInput, "")'
# In a scratch directory the launcher keeps the time limit, and the schedd allows this long for outputs to come back.
_SECONDS_FOR_OUTPUTS = 600
# After a job has ended without one of its outputs or markers, 23.9 keeps its slot until this time is up. The machine's
# own default is ten minutes.
_VACATE_TIME = 'ifThenElse(regexp("Version: 2[34][.]", TARGET.CondorVersion), 10, undefined)'
# This is the number of holds by execute machines (codes 21 and 34). The counts of policy holds are too high to use.
_MACHINE_HOLDS = "((NumHoldsByReason.StartdHeldJob ?: 0) + (NumHoldsByReason.JobOutOfResources ?: 0))"
# Where older versions hold a job whose container does not start, newer ones try it again without end.
_FAILED_STARTS = "((NumVacatesByReason.SingularityTestFailed ?: 0) + (NumVacatesByReason.InvalidDockerImage ?: 0))"


def policy_commands(destination: Destination, launched: bool = False) -> dict[str, str]:
    """Return the submit commands that replace the destination's own. `launched` is for jobs that have the launcher."""
    commands = _limits(destination, launched)
    if destination["spool"] or launched:
        commands.update(_success_code(destination))
    if launched and not destination["job_max_vacate_time"]:
        commands["job_max_vacate_time"] = _VACATE_TIME
    if destination["spool"]:
        # A user's leave_in_queue would replace HTCondor's default, which before 25 also keeps fetched jobs.
        unfetched = f"JobStatus == 4 && {UNFETCHED} && time() - CompletionDate < {_SPOOL_LIFETIME}"
        commands["leave_in_queue"] = f"({unfetched}) || ({destination['leave_in_queue'] or 'false'})"
    asks_for_reruns = any(destination[key] for key in ("max_retries", "retry_until", "on_exit_remove"))
    if destination["success_exit_code"] and not asks_for_reruns:
        commands["max_retries"] = "0"  # HTCondor would take success_exit_code as a request to rerun a failed job twice.
    releases = [f"({destination['periodic_release']})"] if destination["periodic_release"] else []
    if destination.memory_steps:
        commands["request_memory"], release = _memory_steps(destination)
        releases.insert(0, release)
    if releases:
        commands["periodic_release"] = f"HoldReasonCode =!= 15 && HoldReasonCode =!= 16 && ({' || '.join(releases)})"
    return commands


def _success_code(destination: Destination) -> dict[str, str]:
    """Keep success_exit_code from the execute machine, and let the schedd still end its retries at that code.

    With that command, 23.9 brings nothing back from a job that fails, not even its stdout.
    """
    code = destination["success_exit_code"]
    if code is None:
        return {}
    ends = f"ExitCode =?= {code} || ({destination['on_exit_remove'] or 'false'})"
    return {"My.JobSuccessExitCode": f'"{code}"', "on_exit_remove": ends}


def _limits(destination: Destination, launched: bool) -> dict[str, str]:
    hold = destination["periodic_hold"]
    subcode = destination["periodic_hold_subcode"] or "0"
    reason = destination["periodic_hold_reason"] or "undefined"
    limits = []
    if in_container(destination) and destination["max_held_count"]:
        over = f"(JobStatus == 1 && {_FAILED_STARTS} >= {destination['max_held_count']})"
        why = f'strcat("its container failed to start ", {_FAILED_STARTS}, " time(s). ", VacateReason ?: "")'
        limits.append((over, SUBCODE_NO_START, why))
    idle_time, walltime = destination["max_idle_time"], destination["request_walltime"]
    if idle_time:
        over = f"(JobStatus == 1 && time() - EnteredCurrentStatus > {idle_time})"
        limits.append((over, SUBCODE_IDLE, f'"max_idle_time of {format_duration(idle_time)} exceeded"'))
    if walltime:
        over = f"(JobStatus == 2 && {_has_run_longer_than(walltime, launched)})"
        limits.append((over, SUBCODE_WALLTIME, f'"request_walltime of {format_duration(walltime)} exceeded"'))
    for over, ours, why in limits:
        # Our test goes first, so that an undefined or erroneous expression of the user's cannot mask it.
        hold = f"{over} || ({hold})" if hold else over
        subcode = f"ifThenElse({over}, {ours}, {subcode})"
        reason = f"ifThenElse({over}, {why}, {reason})"
    return {"periodic_hold": hold, "periodic_hold_subcode": subcode, "periodic_hold_reason": reason} if limits else {}


def _has_run_longer_than(seconds: int, launched: bool) -> str:
    """HTCondor calls a job running while it still waits for its inputs. That time is not the job's."""
    has_inputs = "(TransferInFinished >= JobCurrentStartDate) =?= true"
    expects_no_inputs = "TransferringInput =!= true"
    allowed_in_scratch = seconds
    if launched:  # The launcher itself is copied, so a transfer is certain to come.
        expects_no_inputs += ' && ShouldTransferFiles =!= "YES"'
        allowed_in_scratch += _SECONDS_FOR_OUTPUTS
    return (
        f"ifThenElse({has_inputs}, time() - TransferInFinished > {allowed_in_scratch},"
        f" {expects_no_inputs} && time() - EnteredCurrentStatus > {seconds})"
    )


def _memory_steps(destination: Destination) -> tuple[str, str]:
    """Return request_memory, and the periodic_release that reruns a job which has outgrown it.

    HTCondor's own retry_request_memory is ignored before version 25. No counter in a job ad counts memory holds alone,
    so the request follows from the slot of the last run. Just after a memory hold it is the next size above that slot,
    and otherwise it is the same size again. A match that comes to nothing erases the sign of "just after". So the
    request is also kept at least as many sizes up as execute machines have held the job.
    """
    sizes, rules = destination.memory_steps, destination.hold_rules
    first, last = sizes[0], sizes[-1]
    following, same, by_count = str(last), str(first), str(first)
    for size in reversed(sizes[1:-1]):
        following = f"ifThenElse(MemoryProvisioned < {size}, {size}, {following})"
    for holds, size in enumerate(sizes[1:], 1):
        same = f"ifThenElse(MemoryProvisioned >= {size}, {size}, {same})"
        by_count = f"ifThenElse({_MACHINE_HOLDS} >= {holds}, {size}, {by_count})"
    stepped = f"ifThenElse(JobStatus == 1 && LastJobStatus =?= 5, {following}, max({{{same}, {by_count}}}))"
    rerun = f"ifThenElse({memory_hold_expression('LastHoldReason', rules)}, {stepped}, {same})"
    can_grow = f"(MemoryProvisioned < {last}) =?= true && {_MACHINE_HOLDS} < {RUNS_PER_MEMORY_SIZE * len(sizes)}"
    release = f"({memory_hold_expression('HoldReason', rules)} && {can_grow})"
    return f"ifThenElse(isUndefined(MemoryProvisioned), {first}, {rerun})", release
