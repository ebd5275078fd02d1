"""The names of a job's states and failures, and the status that reports them."""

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

#: It is the job's container that could not be started, rather than the program in it.
DETAIL_CONTAINER = "container"
#: The limit that the job went over is the pool's own, so a larger request does not help.
DETAIL_POOL_LIMIT = "pool_limit"


class Usage(NamedTuple):
    """What a job's latest run used. A figure that is not known is None, not zero."""

    cpu_seconds: float | None = None
    wall_seconds: float | None = None
    peak_memory_mib: int | None = None
    host: str | None = None
    peak_disk_mib: int | None = None
    #: The memory of the job's slot, which can be more than the job requested.
    allocated_memory_mib: int | None = None
    #: When the run began and ended, in seconds since the epoch.
    started_at: float | None = None
    ended_at: float | None = None


class JobStatus(NamedTuple):
    """The state of a job and its details. Read it by field name, because later releases may add fields."""

    state: str
    failure: str | None = None
    exit_code: int | None = None
    signal: int | None = None
    message: str = ""
    external_id: str | None = None
    usage: Usage = Usage()
    #: Attempts are numbered from 1. A final state never changes, so a retry is the next attempt.
    attempt: int = 1
    #: The job failed as `submit` only because its submitter stopped, so sending it again is safe.
    interrupted: bool = False
    #: One of the DETAIL_* values, where the failure's usual remedy is the wrong one.
    failure_detail: str | None = None

    @property
    def final(self) -> bool:
        return self.state in FINAL_STATES

    def as_dict(self) -> dict[str, Any]:
        """Return the status as JSON data."""
        return dict(self._asdict(), usage=dict(self.usage._asdict()))
