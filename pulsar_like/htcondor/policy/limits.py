"""The messages for a job that went over its memory, disk or time. They name the limit that really applied."""

from __future__ import annotations

import re
from typing import Callable, NamedTuple

from ..core.holds import HOLD_REASON_EXECUTE_DURATION, HOLD_REASON_JOB_DURATION, Hold, is_walltime_hold
from ..core.policy import Policy
from ..core.status import DETAIL_POOL_LIMIT
from ..core.values import format_duration, format_size, parse_duration
from ..eventlog.summary import EventLogSummary

_DURATION_COMMANDS = {
    HOLD_REASON_JOB_DURATION: "allowed_job_duration",
    HOLD_REASON_EXECUTE_DURATION: "allowed_execute_duration",
}
_LIMIT_IN_REASON = re.compile(r"(?:request_walltime|duration) of +([\d+:. dhms]+)")


class Cause(NamedTuple):
    message: str
    failure_detail: str | None = None


def memory_cause(summary: EventLogSummary, policy: Policy) -> Cause:
    steps, slot = policy.memory_steps, summary.provisioned_memory_mib
    use = f" (it reached {format_size(summary.peak_memory_mib)})" if summary.peak_memory_mib else ""
    if not steps:
        return _size_cause("memory", policy, summary.requested_memory_mib, slot, use, format_size)
    if slot and slot < steps[-1]:
        over = f"The job used more memory than its limit of {format_size(slot)}{use}."
        return Cause(f"{over} The pool did not give it the {format_size(steps[-1])} of retry_request_memory.")
    tried = ", ".join(map(format_size, steps))
    return Cause(f"The job ran out of memory at each size tried: {tried}{use}. Raise retry_request_memory.")


def disk_cause(summary: EventLogSummary, policy: Policy) -> Cause:
    use = f" (it reached {_format_kib(summary.peak_disk_kib)})" if summary.peak_disk_kib else ""
    slot = summary.provisioned_disk_kib
    return _size_cause("disk", policy, summary.requested_disk_kib, slot, use, _format_kib)


def time_cause(summary: EventLogSummary, hold: Hold, policy: Policy) -> Cause:
    ran = summary.usage.wall_seconds
    use = f" (it ran for {format_duration(ran)})" if ran else ""
    setting = "request_walltime" if is_walltime_hold(hold) else _DURATION_COMMANDS.get(hold.code)
    if setting is None:
        advice = "Ask for more time in the way that the site documents."
        return Cause(f"The job ran longer than the pool allows{use}. {advice}", DETAIL_POOL_LIMIT)
    asked = policy.limits.get(setting)
    limit = _limit_in(hold.reason) or asked
    of = f" of {format_duration(limit)}" if limit else ""
    return _with_advice(f"The job ran longer than its time limit{of}{use}.", setting, asked, limit, format_duration)


def _size_cause(
    resource: str, policy: Policy, in_ad: int | None, slot: int | None, use: str, show: Callable[[int], str]
) -> Cause:
    """The job's request can be changed twice: in the job's ad by a transform, and by the size of the slot."""
    setting = f"request_{resource}"
    asked = policy.limits.get(setting)
    limit = min(filter(None, (asked and (in_ad or asked), slot)), default=None)
    of = f" of {show(limit)}" if limit else ""
    if limit and slot and show(slot) != show(limit):
        of += f", which the machine raised to {show(slot)}"
    return _with_advice(f"The job used more {resource} than its limit{of}{use}.", setting, asked, limit, show)


def _with_advice(over: str, setting: str, asked: int | None, limit: int | None, show: Callable[[int], str]) -> Cause:
    if asked and limit and limit < asked:
        advice = f"The pool lowered {setting} from {show(asked)}, so ask its administrator how to get more."
        return Cause(f"{over} {advice}", DETAIL_POOL_LIMIT)
    return Cause(f"{over} Raise {setting}.")


def _limit_in(reason: str) -> int | None:
    match = _LIMIT_IN_REASON.search(reason)
    try:
        return int(parse_duration(match[1].replace("+", "-").rstrip(". "))) if match else None
    except ValueError:
        return None


def _format_kib(kib: int) -> str:
    return format_size(kib / 1024) if kib >= 1024 else f"{kib} KiB"
