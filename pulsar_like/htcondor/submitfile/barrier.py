"""What makes a cluster findable, and keeps it from starting."""

from __future__ import annotations

from ..core.holds import HOLD_REASON_SUBMITTED_ON_HOLD
from ..core.quoting import quote_path

TAG_ATTRIBUTE = "PulsarLikeTag"
JOB_ATTRIBUTE = "PulsarLikeJob"
OWNER_ATTRIBUTE = "PulsarLikeOwner"
AT_GATE = f"JobStatus == 5 && HoldReasonCode =?= {HOLD_REASON_SUBMITTED_ON_HOLD}"
#: A cluster that nobody releases removes itself after this many seconds.
GATE_LIFETIME = 86400


def tag_commands(tag: str, owner: str, log: str | None) -> dict[str, str]:
    """What makes a cluster findable, and keeps it from running until its id is recorded.

    A cluster without a log is spooled, which has a hold of its own.
    """
    commands = {f"My.{TAG_ATTRIBUTE}": f'"{tag}"', f"My.{OWNER_ATTRIBUTE}": f'"{owner}"'}
    if log:
        # Which of the two notes reaches the log depends on the version and on batch_name.
        commands.update(hold="true", log=quote_path(log), submit_event_notes=tag, submit_event_user_notes=tag)
    return commands
