"""Fetches the output of spooled jobs.

The schedd keeps a job until a fetch has succeeded, and marks its ad then. Only that mark lets a job end, so a crash or
a failure here only means fetching again.
"""

from __future__ import annotations

from typing import Mapping, Sequence

from ..core.attempt import Attempt
from ..core.errors import ScheddError
from ..core.holds import OUTPUT_HOLDS
from ..core.machine_lock import machine_lock
from ..core.retrying import Backoff
from ..core.status import FAILED, FAILURE_FILES, HELD, RUNNING, JobStatus
from ..eventlog.summary import EventLogSummary
from ..schedd.base import Ad
from ..schedd.lookup import Lookup
from ..submitfile.expressions import UNFETCHED

DISCARDED = JobStatus(
    FAILED, FAILURE_FILES, message="The job ended, but the schedd discarded its output files unfetched."
)
_UNDER_WAY = JobStatus(RUNNING, message="The job has ended, and its output is being fetched.")
_ATTRIBUTES = ("JobStatus", "StageOutFinish", "NumJobStarts", "JobCurrentStartDate")
# The schedd marks an ad a moment after the transfer has ended.
_MARK_SECONDS = 5.0


def _is_fetched(ad: Ad) -> bool:
    """This is the opposite of the expression UNFETCHED."""
    fetched, restarted = ad.get("StageOutFinish"), (ad.get("NumJobStarts") or 0) > 1
    return bool(fetched and not (restarted and fetched <= (ad.get("JobCurrentStartDate") or 0)))


def awaits_fetching(ad: Ad) -> bool:
    return ad.get("JobStatus") == 4 and not _is_fetched(ad)


def is_held_with_output(ad: Ad) -> bool:
    """Whether a job was held after its program had ended, so that the schedd has what there is of its output."""
    if ad.get("JobStatus") != 5:
        return False
    summary = EventLogSummary.from_ad(ad)
    return ad.get("HoldReasonCode") in OUTPUT_HOLDS or summary.exit_code is not None or summary.signal is not None


def fetch(lookup: Lookup, attempts: Sequence[Attempt], owner: str) -> dict[str, JobStatus]:
    """Fetch the output of these ended jobs, and return what still stands in the way of each where something does."""
    if not attempts:
        return {}
    # A second fetch would truncate files that the first has reported.
    with machine_lock(f"fetch {owner}") as ours:
        if not ours:
            return {attempt.job_id: _UNDER_WAY for attempt in attempts}
        obstacles = _retrieve(lookup, attempts)
        fetched, backoff = [attempt for attempt in attempts if attempt.job_id not in obstacles], Backoff(_MARK_SECONDS)
        while True:
            found = lookup.find(fetched, _ATTRIBUTES)
            if not _unfetched(fetched, found) or not backoff.pause():
                break
    # One that was removed meanwhile has no mark either. The next question tells what became of it.
    return {**obstacles, **{job_id: _UNDER_WAY for job_id, ads in found.items() if not _is_fetched(ads[0])}}


def fetch_held(lookup: Lookup, attempts: Sequence[Attempt], owner: str) -> dict[str, JobStatus]:
    """Do the same for held jobs. HTCondor sends all that a job has, but ends the call if one of its files is absent."""
    obstacles = {}
    for attempt in attempts:
        with machine_lock(f"fetch {owner}") as ours:
            if not ours:
                obstacles[attempt.job_id] = _UNDER_WAY
                continue
            try:
                for constraint in lookup.constraints([attempt]):
                    lookup.client.retrieve(f"{constraint} && JobStatus == 5")
            except ScheddError as error:
                if "reading from file" not in str(error):
                    obstacles[attempt.job_id] = _not_here(error)
    return obstacles


def _not_here(error: ScheddError) -> JobStatus:
    message = f"The job has ended and its output is safe with the schedd, but not yet here. {error}"
    return JobStatus(HELD, FAILURE_FILES, message=message)


def _unfetched(attempts: Sequence[Attempt], found: Mapping[str, list[Ad]]) -> list[Attempt]:
    return [attempt for attempt in attempts if any(map(awaits_fetching, found.get(attempt.job_id, ())))]


def _retrieve(lookup: Lookup, attempts: Sequence[Attempt]) -> dict[str, JobStatus]:
    try:
        for constraint in lookup.constraints(attempts):
            lookup.client.retrieve(f"{constraint} && JobStatus == 4 && {UNFETCHED}")
    except ScheddError as error:
        # This raises if the trouble is with the schedd rather than with a job's files.
        left = _unfetched(attempts, lookup.queued(attempts, _ATTRIBUTES))
        if len(attempts) > 1:
            return {**_retrieve(lookup, left[: len(left) // 2]), **_retrieve(lookup, left[len(left) // 2 :])}
        return {attempt.job_id: _not_here(error) for attempt in left}
    return {}
