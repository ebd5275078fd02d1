"""The policy that the schedd enforces for us, as ClassAd expressions, each combined with the user's own."""

from __future__ import annotations

from ..core.destination import Destination
from ..core.holds import SUBCODE_IDLE, SUBCODE_WALLTIME, memory_hold_expression
from ..core.values import format_duration

_SPOOL_LIFETIME = 10 * 86400


def policy_commands(destination: Destination) -> dict[str, str]:
    """The submit commands that replace the destination's own of the same name."""
    commands = _limits(destination)
    if destination["spool"]:
        # HTCondor's own would be replaced by the user's, and before 25 keeps a job even once it has been fetched.
        unfetched = f"JobStatus == 4 && isUndefined(StageOutFinish) && time() - CompletionDate < {_SPOOL_LIFETIME}"
        commands["leave_in_queue"] = f"({unfetched}) || ({destination['leave_in_queue'] or 'false'})"
    releases = [f"({destination['periodic_release']})"] if destination["periodic_release"] else []
    if destination.memory_steps:
        commands["request_memory"], release = _memory_steps(destination)
        releases.insert(0, release)
    if releases:
        commands["periodic_release"] = f"HoldReasonCode =!= 15 && HoldReasonCode =!= 16 && ({' || '.join(releases)})"
    return commands


def _limits(destination: Destination) -> dict[str, str]:
    hold = destination["periodic_hold"]
    subcode = destination["periodic_hold_subcode"] or "0"
    reason = destination["periodic_hold_reason"] or "undefined"
    commands = {}
    for key, status, ours in (("max_idle_time", 1, SUBCODE_IDLE), ("request_walltime", 2, SUBCODE_WALLTIME)):
        if destination[key]:
            # Ours goes first, so that an undefined or erroneous expression of the user's cannot mask it.
            over = f"(JobStatus == {status} && time() - EnteredCurrentStatus > {destination[key]})"
            hold = f"{over} || ({hold})" if hold else over
            subcode = f"ifThenElse({over}, {ours}, {subcode})"
            reason = f'ifThenElse({over}, "{key} of {format_duration(destination[key])} exceeded", {reason})'
            commands = {"periodic_hold": hold, "periodic_hold_subcode": subcode, "periodic_hold_reason": reason}
    return commands


def _memory_steps(destination: Destination) -> tuple[str, str]:
    """request_memory and the release that steps it. HTCondor's own retry_request_memory is ignored before version 25.

    No counter in a job ad counts memory holds alone, so the step follows from what the last run was given: the next
    size above it if that run outgrew it, and otherwise the same size again.
    """
    sizes, rules = destination.memory_steps, destination.hold_rules
    following, same = str(sizes[-1]), str(sizes[0])
    for size in reversed(sizes[1:-1]):
        following = f"ifThenElse(MemoryProvisioned < {size}, {size}, {following})"
    for size in sizes[1:]:
        same = f"ifThenElse(MemoryProvisioned >= {size}, {size}, {same})"
    outgrown = f"JobStatus == 1 && LastJobStatus =?= 5 && {memory_hold_expression('LastHoldReason', rules)}"
    request = f"ifThenElse(isUndefined(MemoryProvisioned), {sizes[0]}, ifThenElse({outgrown}, {following}, {same}))"
    return request, f"({memory_hold_expression('HoldReason', rules)} && (MemoryProvisioned < {sizes[-1]}) =?= true)"
