"""The start barrier, which keeps a new cluster from starting until its id is recorded, and the tags that find it.

The barrier is an attribute of the job. The job's requirements are false until an edit sets it to "open", so no release
by a person or by a site's policy can start the job. Where a site's transform replaces the requirements, the closed job
asks for no machines instead (MaxHosts is 0), so that the schedd does not count it as runnable.
"""

from __future__ import annotations

from typing import Any, Mapping

from ..core.holds import BARRIER_ATTRIBUTE, BARRIER_OPEN, HOLD_REASON_SUBMITTED_ON_HOLD, is_closed
from ..core.quoting import quote_path

TAG_ATTRIBUTE = "PulsarLikeTag"
JOB_ATTRIBUTE = "PulsarLikeJob"
OWNER_ATTRIBUTE = "PulsarLikeOwner"

#: The value that opens the barrier.
OPEN = f'"{BARRIER_OPEN}"'
#: A job that is still closed after this many seconds holds itself. Idle, it would slow its owner's matchmaking.
IDLE_LIFETIME = 120
#: A job that is still closed after this many seconds removes itself.
LIFETIME = 86400
# Our own hold's reason begins so. Any other reason that names the attribute is quoting an expression.
_HOLD_REASON = f"{BARRIER_ATTRIBUTE} is closed"
#: A constraint for the holds that are part of the barrier. Hold 15 is also the whole barrier of stored format 1.
ON_BARRIER_HOLD = (
    f"JobStatus == 5 && (HoldReasonCode =?= {HOLD_REASON_SUBMITTED_ON_HOLD}"
    f' || regexp("^{_HOLD_REASON}", HoldReason) =?= true)'
)
#: What the functions below read of an ad.
ATTRIBUTES = (BARRIER_ATTRIBUTE, "JobStatus", "HoldReasonCode", "HoldReason")

_CLOSED = f"{BARRIER_ATTRIBUTE} =!= {OPEN}"
# The grid universe ignores a job's requirements. The other two are started by the schedd itself, and 25.14 looks
# for such jobs again after a release, but not for minutes after an edit.
_HELD_UNIVERSES = ("grid", "9", "scheduler", "7", "local", "12")


def is_on_barrier_hold(ad: Mapping[str, Any]) -> bool:
    code, reason = ad.get("HoldReasonCode"), str(ad.get("HoldReason"))
    return ad.get("JobStatus") == 5 and (code == HOLD_REASON_SUBMITTED_ON_HOLD or reason.startswith(_HOLD_REASON))


def is_behind_barrier(ad: Mapping[str, Any]) -> bool:
    """Whether a job is in the queue, and cannot start until we let it."""
    return is_on_barrier_hold(ad) or (is_closed(ad) and ad.get("JobStatus") in (1, 5))


def needs_hold(commands: Mapping[str, str]) -> bool:
    """Whether jobs with these commands are submitted on hold as well, and released in step 4."""
    return commands.get("universe", "").strip().lower() in _HELD_UNIVERSES


def with_barrier(commands: Mapping[str, str], spool: bool = False) -> dict[str, str]:
    """Add the barrier to a job's commands. The user's own policy applies only once the barrier is open."""

    def while_closed(key: str, ours: str, default: str) -> str:
        return f"ifThenElse({_CLOSED}, {ours}, {commands.get(key, default)})"

    def spelling(attribute: str) -> str:
        return next((key for key in commands if key.lower() == attribute.lower()), attribute)

    opened, requirements = f"MY.{BARRIER_ATTRIBUTE} =?= {OPEN}", commands.get("requirements")
    idle_for_long = f"JobStatus == 1 && time() - EnteredCurrentStatus > {IDLE_LIFETIME}"
    reason_key, flock_key = spelling("My.PeriodicRemoveReason"), spelling("My.FlockTo")
    ours = {
        f"My.{BARRIER_ATTRIBUTE}": '"closed"',
        "requirements": f"{opened} && ({requirements})" if requirements else opened,
        "periodic_hold": while_closed("periodic_hold", idle_for_long, "false"),
        "periodic_hold_reason": while_closed(
            "periodic_hold_reason", f'"{_HOLD_REASON} until the id is recorded"', "undefined"
        ),
        "periodic_remove": while_closed("periodic_remove", f"time() - QDate > {LIFETIME}", "false"),
        reason_key: while_closed(reason_key, f'"{BARRIER_ATTRIBUTE} was never opened"', "undefined"),
    }
    if not {"machine_count", "node_count", "my.maxhosts"} & set(map(str.lower, commands)):
        replaced = f'!regexp("{BARRIER_ATTRIBUTE}", unparse(Requirements))'
        ours["My.MaxHosts"] = f"ifThenElse({_CLOSED} && {replaced}, 0, 1)"
        # The schedd keeps its list of runnable jobs for 20 minutes, unless an attribute changes that matchmaking
        # reads. It counts FlockTo and all that FlockTo names among those, so opening the barrier renews the list.
        ours[flock_key] = while_closed(flock_key, "undefined", "undefined")
    if needs_hold(commands) and not spool:  # A spooled job is on a hold of its own.
        ours["hold"] = "true"
    return {**commands, **ours}


def tag_commands(tag: str, owner: str, log: str | None, log_command: str = "log") -> dict[str, str]:
    """The commands by which a cluster is found again, in the queue and in its event log."""
    commands = {f"My.{TAG_ATTRIBUTE}": f'"{tag}"', f"My.{OWNER_ATTRIBUTE}": f'"{owner}"'}
    if log:
        # Which of the two notes reaches the log depends on the version and on batch_name.
        commands.update({log_command: quote_path(log)}, submit_event_notes=tag, submit_event_user_notes=tag)
    return commands
