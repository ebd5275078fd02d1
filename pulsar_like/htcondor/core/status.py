"""The vocabulary: states, failures, and the status that carries them."""

from __future__ import annotations

from typing import Any, NamedTuple

SUBMITTING = "submitting"
QUEUED = "queued"
RUNNING = "running"
HELD = "held"
LOST = "lost"
COMPLETE = "complete"
FAILED = "failed"
CANCELLED = "cancelled"
FINAL_STATES = frozenset((COMPLETE, FAILED, CANCELLED))

FAILURE_EXIT_CODE = "exit_code"
FAILURE_KILLED = "killed"
FAILURE_MEMORY = "memory"
FAILURE_DISK = "disk"
FAILURE_WALLTIME = "walltime"
FAILURE_FILES = "files"
FAILURE_EXECUTABLE = "executable"
FAILURE_HOLD = "hold"
FAILURE_REMOVED = "removed"
FAILURE_SUBMIT = "submit"
FAILURE_UNKNOWN = "unknown"


class Usage(NamedTuple):
    """What a job's latest run used. None is "not known", which is not zero."""

    cpu_seconds: float | None = None
    wall_seconds: float | None = None
    peak_memory_mib: int | None = None
    host: str | None = None


class JobStatus(NamedTuple):
    """Where a job stands. Read it by field name: later releases may add fields."""

    state: str
    failure: str | None = None
    exit_code: int | None = None
    signal: int | None = None
    message: str = ""
    external_id: str | None = None
    usage: Usage = Usage()
    #: Counts from 1. A final state never changes; a retry is the next attempt.
    attempt: int = 1
    #: Failed as `submit` only because its submitter stopped, so sending it again is safe.
    interrupted: bool = False

    @property
    def final(self) -> bool:
        return self.state in FINAL_STATES

    def as_dict(self) -> dict[str, Any]:
        """The status as JSON data."""
        return dict(self._asdict(), usage=dict(self.usage._asdict()))
