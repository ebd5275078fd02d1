"""What callers are told of a job and its subjobs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..htcondor import CANCELLED, COMPLETE, FAILED, HELD, QUEUED, RUNNING, SUBMITTING, JobStatus, Usage
from ..htcondor.core.status import FINAL_STATES

#: A job is in the first of these states that any of its subjobs is in.
STATE_ORDER = (SUBMITTING, RUNNING, QUEUED, HELD, FAILED, CANCELLED, COMPLETE)


def job_state(counts: Mapping[str, int]) -> str:
    return next(state for state in STATE_ORDER if counts.get(state))


class Result(NamedTuple):
    """One subjob: its JobStatus, and where its output is. Read it by field name: later releases may add fields."""

    job: str
    index: int  # type: ignore[assignment]
    state: str
    failure: str | None
    exit_code: int | None
    signal: int | None
    message: str
    external_id: str | None
    usage: Usage
    attempt: int
    interrupted: bool
    #: Paths.
    stdout: str
    stderr: str
    #: The outcomes of its earlier attempts.
    earlier: tuple[JobStatus, ...]

    @property
    def final(self) -> bool:
        return self.state in FINAL_STATES

    def as_dict(self) -> dict[str, Any]:
        """As JSON data."""
        return dict(self._asdict(), usage=self.usage._asdict(), earlier=[status.as_dict() for status in self.earlier])


class Report(NamedTuple):
    """A job at one moment. `state` and `counts` are of the subjobs listed."""

    name: str
    state: str
    counts: dict[str, int]
    subjobs: list[Result]

    def as_dict(self) -> dict[str, Any]:
        """As JSON data."""
        return dict(self._asdict(), subjobs=[result.as_dict() for result in self.subjobs])
