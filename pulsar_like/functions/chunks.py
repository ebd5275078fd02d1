"""Decides how many calls of a map share a job. It does no I/O."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..htcondor import ConfigurationError

#: A call that takes this long gets a job to itself.
LONG_SECONDS = 10.0
#: A job that has run for this long is taken as a sign that its call is not short.
SLOW_JOB_SECONDS = 2.0
_LEAST_CHUNK_SECONDS, _MOST_CHUNK_SECONDS = 3.0, 30.0
_MOST_CALLS, MOST_FILES, MOST_BYTES = 10_000, 200, 64 * 1024 * 1024
#: A small map is sent at once. A larger one begins with a few jobs, and each that is slow or ends allows more.
_SMALL_MAP, _FIRST_JOBS, _JOBS_FOR_EACH_SEEN = 20, 4, 10


def in_chunks(rows: Iterable[tuple[Any, ...]], chunksize: int | None) -> Iterator[list[tuple[Any, ...]]]:
    if chunksize is not None and (not isinstance(chunksize, int) or chunksize < 1):
        raise ConfigurationError(f"chunksize = {chunksize!r}: expected a whole number above zero")
    rows = iter(rows)
    return iter(lambda: list(itertools.islice(rows, chunksize or 1)), [])


class Chunking:
    """Sizes the jobs of a map that has `calls` calls so far, from how long its calls have taken."""

    def __init__(self, calls: int, walltime: float) -> None:
        self.calls = calls
        #: A job begins no call after this time, which leaves nine tenths of the walltime to the last one.
        self._total_seconds = walltime / 10 or math.inf
        self._call_seconds: float | None = None
        #: The number of jobs that have ended or have been slow.
        self.jobs_seen = 0

    def measured(self, seconds: Sequence[float]) -> None:
        """Take in the times of one job's calls. The latest count most, since later items may be of another kind."""
        if seconds:
            mean = max(sum(seconds) / len(seconds), 1e-6)
            self._call_seconds = max(mean, (mean + (self._call_seconds or mean)) / 2)

    def _chunk_seconds(self) -> float:
        """Short jobs use more machines and long ones start less often, so both grow with the root of the work."""
        balanced = math.sqrt(self.calls * (self._call_seconds or 0)) / 2
        return min(max(balanced, _LEAST_CHUNK_SECONDS), _MOST_CHUNK_SECONDS, self._total_seconds / 2)

    @property
    def size(self) -> int:
        if self._call_seconds is None or self._call_seconds >= LONG_SECONDS:
            return 1
        return max(1, min(_MOST_CALLS, int(self._chunk_seconds() / self._call_seconds)))

    @property
    def most_jobs(self) -> int:
        """Return how many jobs the map may have in the queue now."""
        return _SMALL_MAP if self.calls <= _SMALL_MAP else max(_FIRST_JOBS, _JOBS_FOR_EACH_SEEN * self.jobs_seen)

    @property
    def limits(self) -> dict[str, float]:
        """Return the times after which a job hands back the calls that it has not begun."""
        return {"working_seconds": 3 * self._chunk_seconds(), "total_seconds": self._total_seconds}
