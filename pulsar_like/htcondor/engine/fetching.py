"""Fetches the output of spooled jobs.

The schedd keeps a job until a fetch has succeeded, and marks its ad then. Only that mark lets a job end, so a crash or
a failure here only means fetching again.
"""

from __future__ import annotations

import contextlib
import errno
import socket
from typing import Iterator, Mapping, Sequence

from ..core.attempt import Attempt
from ..core.errors import ScheddError
from ..core.retrying import Backoff
from ..core.status import FAILED, FAILURE_FILES, HELD, RUNNING, JobStatus
from ..schedd.base import Ad
from ..schedd.lookup import Lookup

DISCARDED = JobStatus(
    FAILED, FAILURE_FILES, message="The job ended, but the schedd discarded its output files unfetched."
)
_UNDER_WAY = JobStatus(RUNNING, message="The job has ended, and its output is being fetched.")
_ATTRIBUTES = ("JobStatus", "StageOutFinish")
# The schedd marks an ad a moment after the transfer has ended.
_MARK_SECONDS = 5.0


def awaits_fetching(ad: Ad) -> bool:
    return ad.get("JobStatus") == 4 and not ad.get("StageOutFinish")


def fetch(lookup: Lookup, attempts: Sequence[Attempt], owner: str) -> dict[str, JobStatus]:
    """Fetch the output of these ended jobs, and return what still stands in the way of each where something does."""
    if not attempts:
        return {}
    with _turn(owner) as ours:
        if not ours:
            return {attempt.job_id: _UNDER_WAY for attempt in attempts}
        obstacles = _retrieve(lookup, attempts)
        fetched, backoff = [attempt for attempt in attempts if attempt.job_id not in obstacles], Backoff(_MARK_SECONDS)
        while True:
            found = lookup.find(fetched, _ATTRIBUTES)
            if not _unfetched(fetched, found) or not backoff.pause():
                break
    # One that was removed meanwhile has no mark either. The next question tells what became of it.
    return {**obstacles, **{job_id: _UNDER_WAY for job_id, ads in found.items() if not ads[0].get("StageOutFinish")}}


@contextlib.contextmanager
def _turn(owner: str) -> Iterator[bool]:
    """Whether no other process of this machine is fetching for the same ledger.

    A second fetch would truncate files that the first has reported. The lock is a name in Linux's abstract socket
    namespace, which nobody listens on: it needs no directory, and goes with its process.
    """
    with socket.socket(socket.AF_UNIX) as lock:
        try:
            lock.bind(f"\0pulsar_like fetch {owner}"[:100])
            taken = False
        except OSError as error:
            taken = error.errno == errno.EADDRINUSE
        yield not taken


def _unfetched(attempts: Sequence[Attempt], found: Mapping[str, list[Ad]]) -> list[Attempt]:
    return [attempt for attempt in attempts if any(map(awaits_fetching, found.get(attempt.job_id, ())))]


def _retrieve(lookup: Lookup, attempts: Sequence[Attempt]) -> dict[str, JobStatus]:
    try:
        for constraint in lookup.constraints(attempts):
            lookup.client.retrieve(f"{constraint} && JobStatus == 4 && isUndefined(StageOutFinish)")
    except ScheddError as error:
        # This raises if the trouble is with the schedd rather than with a job's files.
        left = _unfetched(attempts, lookup.queued(attempts, _ATTRIBUTES))
        if len(attempts) > 1:
            return {**_retrieve(lookup, left[: len(left) // 2]), **_retrieve(lookup, left[len(left) // 2 :])}
        message = f"The job has ended and its output is safe with the schedd, but not yet here. {error}"
        return {attempt.job_id: JobStatus(HELD, FAILURE_FILES, message=message) for attempt in left}
    return {}
