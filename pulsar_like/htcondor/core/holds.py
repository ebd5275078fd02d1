"""HTCondor's hold codes, and the rules that find the cause of a hold or removal from its code, subcode and text."""

from __future__ import annotations

import re
from typing import Any, Mapping, NamedTuple, Sequence

from .status import (
    FAILURE_DISK,
    FAILURE_EXECUTABLE,
    FAILURE_FILES,
    FAILURE_HOLD,
    FAILURE_MEMORY,
    FAILURE_REMOVED,
    FAILURE_WALLTIME,
)
from .values import parse_count

HOLD_REASON_USER = 1
HOLD_REASON_JOB_POLICY = 3
HOLD_REASON_SUBMITTED_ON_HOLD = 15
HOLD_REASON_SPOOLING = 16
HOLD_REASON_STARTD_POLICY = 21
HOLD_REASON_SYSTEM_POLICY = 26
HOLD_REASON_OUT_OF_RESOURCES = 34
HOLD_REASON_JOB_DURATION = 46
HOLD_REASON_EXECUTE_DURATION = 47

#: These are our subcodes of HOLD_REASON_JOB_POLICY. They are in job ads and logs, so they never change.
SUBCODE_WALLTIME = 7601
SUBCODE_IDLE = 7602
SUBCODE_NO_START = 7603

#: These holds mean that an output file is missing, cannot be written or is over the size limit.
OUTPUT_HOLDS = (12, 33)
#: These holds mean that a job is new: it was submitted on hold, or its input files are still being spooled.
NEW_JOB_HOLDS = (HOLD_REASON_SUBMITTED_ON_HOLD, HOLD_REASON_SPOOLING)
#: A job cannot start until this attribute of its ad is BARRIER_OPEN.
BARRIER_ATTRIBUTE = "PulsarLikeBarrier"
BARRIER_OPEN = "open"
NAMED_CAUSES = (FAILURE_MEMORY, FAILURE_DISK, FAILURE_WALLTIME, FAILURE_FILES, FAILURE_EXECUTABLE)
#: With retry_request_memory, a job gets at most this many runs for each size, even if the pool gives it less memory.
RUNS_PER_MEMORY_SIZE = 2
# Many reasons start with this. Rules do not look at it, since a machine may well be called bigmemory or disk07.
_SENDER = "Error from [^ ]*: "


class Hold(NamedTuple):
    code: int
    subcode: int = 0
    reason: str = ""


class HoldRule(NamedTuple):
    """A hold is of the kind `failure` if it fits all that is given. `text` is part of its reason, in any case."""

    failure: str
    code: int | None = None
    subcode: int | None = None
    text: str | None = None


# The first row that fits decides. Code 26 has none: its subcodes and texts mean what each site wants them to.
RULES = (
    HoldRule(FAILURE_WALLTIME, HOLD_REASON_JOB_POLICY, SUBCODE_WALLTIME),
    HoldRule(FAILURE_WALLTIME, HOLD_REASON_JOB_DURATION),
    HoldRule(FAILURE_WALLTIME, HOLD_REASON_EXECUTE_DURATION),
    HoldRule(FAILURE_MEMORY, HOLD_REASON_STARTD_POLICY, 102),
    HoldRule(FAILURE_DISK, HOLD_REASON_STARTD_POLICY, 104),
    HoldRule(FAILURE_MEMORY, HOLD_REASON_STARTD_POLICY, None, "memory"),
    HoldRule(FAILURE_DISK, HOLD_REASON_STARTD_POLICY, None, "disk usage"),
    HoldRule(FAILURE_MEMORY, HOLD_REASON_OUT_OF_RESOURCES, 102),
    HoldRule(FAILURE_DISK, HOLD_REASON_OUT_OF_RESOURCES, 104),
    # Older execute nodes give subcode 0 for both.
    HoldRule(FAILURE_DISK, HOLD_REASON_OUT_OF_RESOURCES, None, "disk"),
    HoldRule(FAILURE_DISK, HOLD_REASON_OUT_OF_RESOURCES, None, "scratch"),
    HoldRule(FAILURE_MEMORY, HOLD_REASON_OUT_OF_RESOURCES),
    HoldRule(FAILURE_EXECUTABLE, 6),
    HoldRule(FAILURE_EXECUTABLE, HOLD_REASON_JOB_POLICY, SUBCODE_NO_START),
    # These are for standard streams (7-10), transfers (12, 13, 32, 33), the initial directory (14) and the log (22).
    *(HoldRule(FAILURE_FILES, code) for code in (7, 8, 9, 10, 12, 13, 14, 22, 32, 33)),
)
# Some sites, such as CERN, enforce a limit by removing the job, and say so in a reason of their own.
_REMOVAL_RULES = (
    HoldRule(FAILURE_WALLTIME, text="SYSTEM_PERIODIC_REMOVE due to wall time exceeded"),
    HoldRule(FAILURE_DISK, text="SYSTEM_PERIODIC_REMOVE due to disk usage exceeded"),
    HoldRule(FAILURE_MEMORY, text="SYSTEM_PERIODIC_REMOVE due to memory usage exceeded"),
)


def is_walltime_hold(hold: Hold) -> bool:
    """Tell whether this is our own hold for request_walltime."""
    return (hold.code, hold.subcode) == (HOLD_REASON_JOB_POLICY, SUBCODE_WALLTIME)


def is_idle_hold(hold: Hold | None) -> bool:
    """Tell whether this is our own hold for max_idle_time."""
    return hold is not None and (hold.code, hold.subcode) == (HOLD_REASON_JOB_POLICY, SUBCODE_IDLE)


def may_follow_exit(hold: Hold) -> bool:
    """Tell whether HTCondor gives this hold to jobs whose program has ended. It then logs no exit status."""
    by_policy = hold.code in (HOLD_REASON_JOB_POLICY, HOLD_REASON_SYSTEM_POLICY)
    ours = hold.code == HOLD_REASON_JOB_POLICY and hold.subcode in (SUBCODE_WALLTIME, SUBCODE_IDLE, SUBCODE_NO_START)
    return hold.code in OUTPUT_HOLDS or (by_policy and not ours)


def is_closed(ad: Mapping[str, Any]) -> bool:
    """Tell whether a job's start barrier is closed. Jobs of earlier releases and of other programs have no barrier."""
    return bool(ad.get(BARRIER_ATTRIBUTE, BARRIER_OPEN) != BARRIER_OPEN)


def without_expression(reason: str) -> str:
    """Drop the policy expression that HTCondor's default reason quotes, since any part of it may have been true."""
    return re.sub(r"(?s) expression '.*' evaluated to ", " evaluated to ", reason, count=1)


def classify_hold(hold: Hold, rules: Sequence[HoldRule] = ()) -> str:
    """Return the FAILURE_* kind of a hold. A destination's `rules` come before the built-in ones."""
    reason = re.sub(f"^{_SENDER}", "", hold.reason).lower()
    for rule in (*rules, *RULES):
        fits = rule.code in (None, hold.code) and rule.subcode in (None, hold.subcode)
        if fits and (rule.text or "").lower() in reason:
            return rule.failure
    return FAILURE_HOLD


def classify_removal(reason: str, rules: Sequence[HoldRule] = ()) -> str:
    """Return the FAILURE_* kind of a removal. A removal has no code, so only rules with nothing but a text apply."""
    if "(by user " not in reason:
        for rule in (*rules, *_REMOVAL_RULES):
            if rule.code is None and rule.subcode is None and (rule.text or "").lower() in reason.lower():
                return FAILURE_REMOVED if rule.failure == FAILURE_HOLD else rule.failure
    return FAILURE_REMOVED


def memory_hold_expression(attribute: str, rules: Sequence[HoldRule]) -> str:
    """Return a ClassAd expression that tests whether `attribute` (HoldReason or LastHoldReason) is a memory hold."""
    expression = "false"
    for rule in reversed((*rules, *RULES)):
        if expression == "false" and rule.failure != FAILURE_MEMORY:
            continue
        tests = [] if rule.code is None else [f"{attribute}Code =?= {rule.code}"]
        if rule.subcode is not None:
            tests.append(f"{attribute}SubCode =?= {rule.subcode}")
        if rule.text:
            pattern = re.sub(rb"[^\w ]", b".", rule.text.encode()).decode()
            tests.append(f'regexp("^({_SENDER})?+.*{pattern}", {attribute}, "i") =?= true')
        expression = f"ifThenElse({' && '.join(tests)}, {str(rule.failure == FAILURE_MEMORY).lower()}, {expression})"
    return expression


def parse_rules(value: object) -> list[dict[str, object]]:
    """Check the `hold_rules` setting, and return it as keyword arguments for HoldRule."""
    kinds = (*NAMED_CAUSES, FAILURE_HOLD)
    expected = ValueError(f"expected a list of rules with `failure` ({', '.join(kinds)}) and code, subcode or text")
    value = [value] if isinstance(value, Mapping) else value
    if not isinstance(value, (list, tuple)) or not all(isinstance(row, Mapping) for row in value):
        raise expected
    rules: list[dict[str, object]] = []
    for row in value:
        rule = {str(key).lower(): item for key, item in row.items() if item not in (None, "")}
        rule["failure"] = str(rule.get("failure")).strip().lower()
        if rule["failure"] not in kinds or len(rule) < 2 or not set(rule) <= set(HoldRule._fields):
            raise expected
        rules.append({key: parse_count(item) if key.endswith("code") else str(item) for key, item in rule.items()})
    return rules
