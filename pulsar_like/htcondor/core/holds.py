"""Why a job is held: one table, read by code, subcode and text together."""

from __future__ import annotations

import re
from typing import Any, Mapping, NamedTuple, Sequence

from .status import FAILURE_DISK, FAILURE_EXECUTABLE, FAILURE_FILES, FAILURE_HOLD, FAILURE_MEMORY, FAILURE_WALLTIME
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

#: Our subcodes of HOLD_REASON_JOB_POLICY. They are in job ads and logs, so they never change.
SUBCODE_WALLTIME = 7601
SUBCODE_IDLE = 7602

#: The holds that keep a new cluster from running until its id is recorded.
GATES = (HOLD_REASON_SUBMITTED_ON_HOLD, HOLD_REASON_SPOOLING)
#: A job cannot start until this attribute of its ad is BARRIER_OPEN.
BARRIER_ATTRIBUTE = "PulsarLikeBarrier"
BARRIER_OPEN = "open"
NAMED_CAUSES = (FAILURE_MEMORY, FAILURE_DISK, FAILURE_WALLTIME, FAILURE_FILES, FAILURE_EXECUTABLE)
# The start of many reasons. Rules do not look at it, since a machine may well be called bigmemory or disk07.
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
    # Standard streams (7-10), transfers (12, 13), the initial directory (14), the log (22), transfer caps (32, 33).
    *(HoldRule(FAILURE_FILES, code) for code in (7, 8, 9, 10, 12, 13, 14, 22, 32, 33)),
)


def is_closed(ad: Mapping[str, Any]) -> bool:
    """Tell whether a job's start barrier is closed. Jobs of earlier releases and of other programs have no barrier."""
    return bool(ad.get(BARRIER_ATTRIBUTE, BARRIER_OPEN) != BARRIER_OPEN)


def without_expression(reason: str) -> str:
    """Drop the policy expression that HTCondor's default reason quotes, since any part of it may have been true."""
    return re.sub(r"(?s) expression '.*' evaluated to ", " evaluated to ", reason, count=1)


def classify_hold(hold: Hold, rules: Sequence[HoldRule] = ()) -> str:
    """The FAILURE_* kind of a hold. A destination's `rules` come before the built-in ones."""
    reason = re.sub(f"^{_SENDER}", "", hold.reason).lower()
    for rule in (*rules, *RULES):
        if (
            rule.code in (None, hold.code)
            and rule.subcode in (None, hold.subcode)
            and (rule.text or "").lower() in reason
        ):
            return rule.failure
    return FAILURE_HOLD


def memory_hold_expression(attribute: str, rules: Sequence[HoldRule]) -> str:
    """The same table for the schedd: is the hold in `attribute` (HoldReason or LastHoldReason) for memory?"""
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
