"""Remembers a kill that reaches Pulsar before its job's setup message, until that job arrives.

Over a message queue, kills and setups travel in separate queues, and Pulsar has nowhere to record a kill until the
setup has made the job's directory. A kill of an id without a directory can also be late, for a job that has been
cleaned. That kill must not strike the next job with the id, so the ids of cleaned jobs are remembered too.
"""

import contextlib
import hashlib
import logging
import math
import time
from pathlib import Path

__all__: list[str] = []

log = logging.getLogger(__name__)

#: A record counts for this long. That outlasts a weekend's outage, and frees an id whose setup never came.
LIFETIME = 3 * 86400
_PRUNE_INTERVAL = 3600


class EarlyKills:
    """Keeps an empty file in `directory` for each early kill and each cleaned job. A file that fails is logged."""

    def __init__(self, directory: str, source: str) -> None:
        self._directory, self._source = Path(directory), source
        self._pruned_at = -math.inf

    def add(self, job_id: str) -> None:
        """Record the kill of an id that has no job directory, unless the id's last job was cleaned."""
        if not _is_current(self._path("cleaned", job_id)):
            self._write("killed", job_id)

    def __contains__(self, job_id: str) -> bool:
        return _is_current(self._path("killed", job_id))

    def discard(self, job_id: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._path("killed", job_id).unlink()

    def note_cleaned(self, job_id: str) -> None:
        self._write("cleaned", job_id)

    def _path(self, event: str, job_id: str) -> Path:
        return self._directory / f"{event}-{hashlib.sha256(ascii(str(job_id)).encode()).hexdigest()[:32]}"

    def _write(self, event: str, job_id: str) -> None:
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            self._path(event, job_id).touch()
            if time.monotonic() > self._pruned_at + _PRUNE_INTERVAL:
                self._pruned_at = time.monotonic()
                for path in self._directory.iterdir():
                    if not _is_current(path):
                        path.unlink(missing_ok=True)
        except OSError as error:
            log.error("%s: it cannot be recorded that job %s was %s: %s", self._source, job_id, event, error)


def _is_current(path: Path) -> bool:
    try:
        return time.time() < path.stat().st_mtime + LIFETIME
    except OSError:
        return False
