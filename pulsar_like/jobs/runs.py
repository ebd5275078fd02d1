"""Tells from their attempts when subjobs were running, and so when they can have read or written files."""

import bisect
import math
from collections.abc import Iterable
from typing import NamedTuple

from ..htcondor import COMPLETE, FAILURE_UNKNOWN, QUEUED, RUNNING, Attempt, JobStatus
from ..stores import Subjob, stages
from .fingerprints import Written, declared_outputs

#: The clock that stamps files runs up to this many seconds behind the one that a program reads.
TICK = 0.02


class Run(NamedTuple):
    start: float
    end: float


def runs_of(subjob: Subjob) -> list[Run]:
    """Return the times during which a subjob's attempts may have written. An event log has only whole seconds."""
    attempt = subjob.attempt()
    earlier = (status.usage for status in attempt.earlier)
    runs = [Run(used.started_at - TICK, used.ended_at + 1) for used in earlier if used.started_at and used.ended_at]
    # A spooled subjob, which has no log, writes here only while its output is fetched.
    if not attempt.tag or not _may_have_started(attempt.status) or (not attempt.log and attempt.status.state == QUEUED):
        return runs
    usage, end = attempt.status.usage, end_of(attempt, subjob.ended)
    start = usage.started_at if usage.started_at and usage.started_at <= end else 0
    return [*runs, Run(max(attempt.fetch_began or start, attempt.began) - TICK, end)]


def end_of(attempt: Attempt, recorded_at: float | None) -> float:
    """Return the time by which an attempt had ended, as its log or its record shows, or infinity."""
    ended_at = attempt.status.usage.ended_at
    by_the_log = ended_at + 1 if attempt.log and ended_at and ended_at + 1 >= attempt.began else math.inf
    return min(recorded_at or math.inf, by_the_log)


def _may_have_started(status: JobStatus) -> bool:
    signs = (status.usage.started_at, status.usage.host, status.exit_code, status.signal)
    has_left_signs = any(sign is not None for sign in signs)
    return has_left_signs or status.state in (RUNNING, COMPLETE) or status.failure == FAILURE_UNKNOWN


class Rivals:
    """The latest runs of earlier jobs' subjobs that had not ended by a given moment."""

    def __init__(self, subjobs: Iterable[Subjob], since: float) -> None:
        runs, paths, are_all_known = [], [], True
        for subjob in subjobs:
            # A row that an earlier release has finished does not say when it ended.
            if subjob.stage in stages.LIVE or (subjob.ended or 0) >= since:
                runs += runs_of(subjob)[-1:]
                paths += declared_outputs(row := subjob.fields())
                are_all_known = are_all_known and "outputs" in row
        self._starts, self._ends = sorted(run.start for run in runs), sorted(run.end for run in runs)
        self._written = Written(paths, are_all_known)

    def may_have_written(self, path: str, moment: float) -> bool:
        was_running = bisect.bisect(self._starts, moment) > bisect.bisect_left(self._ends, moment)
        return was_running and (path in self._written or not self._written.are_all_known)
