"""Defines the interface that every manager implements."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from ..home import make_home
from ..htcondor import FileLedger, JobSpec, JobStatus, Ledger
from ..htcondor.ledger.base import Notes, reopen

if TYPE_CHECKING:
    from typing_extensions import Self

DEFAULT_MANAGER = "_default_"


class ManagerInterface(ABC):
    """Runs jobs, each under an id of the caller's choosing. Methods take batches, and are safe from any thread.

    A manager keeps its state in `ledger`; the default is files under `directory`. `source` names the settings in
    errors. Used as a context manager, it shuts down at the end.
    """

    #: Whether jobs go on when the process that launched them ends.
    durable: ClassVar[bool] = True

    def __init__(
        self,
        name: str = DEFAULT_MANAGER,
        settings: Mapping[str, Any] | None = None,
        *,
        ledger: Ledger | None = None,
        directory: str | os.PathLike[str] | None = None,
        source: str = "",
    ) -> None:
        self.name = name
        self.source = source or f"manager {name}"
        self.directory = os.path.abspath(directory or os.path.join(make_home(), "managers", name))
        self.ledger = ledger or FileLedger(self.directory)
        self._settings = copy.deepcopy(dict(settings or {}))

    @property
    def settings(self) -> dict[str, Any]:
        """Return a copy of the settings, from which any process can build a manager that finds the same jobs."""
        return copy.deepcopy(self._settings)

    @abstractmethod
    def launch(self, jobs: Mapping[str, JobSpec], keep_going: bool = True) -> dict[str, JobStatus]:
        """Start the jobs that have not been started. A job that cannot start is `failed`, with the reason.

        Without `keep_going`, the jobs after such a one fail as not submitted.
        """

    @abstractmethod
    def status(self, job_ids: Iterable[str]) -> dict[str, JobStatus]:
        """Return each job's status. A job that the ledger does not have is `lost`."""

    @abstractmethod
    def kill(self, job_ids: Iterable[str]) -> dict[str, JobStatus]:
        """Cancel the jobs that have not ended, launched yet or not."""

    @abstractmethod
    def recover(self, job_ids: Iterable[str] | None = None) -> dict[str, JobStatus]:
        """After a restart, settle what a dead process left half done. The default is every unfinished job."""

    def shutdown(self) -> None:  # noqa: B027
        """Release what the manager holds."""

    def prepare(self, specs: Sequence[JobSpec]) -> list[JobSpec]:
        """Check jobs' settings, and pin what depends on this process, before the jobs are stored for later."""
        return list(specs)

    def open_barriers(self, job_ids: Iterable[str]) -> None:  # noqa: B027
        """Make sure that those of the jobs that are queued can start without any further call, or raise."""

    def reopen(self, outcomes: Mapping[str, JobStatus], notes: Notes | None = None) -> list[str]:
        """Begin a new attempt, for `launch` to start, of each job whose latest outcome is still the one given."""
        return [attempt.job_id for attempt in reopen(self.ledger, outcomes, notes)]

    def as_of(self, job_ids: Iterable[str]) -> float | None:
        """Return None if these jobs' statuses are current, and otherwise the time of the oldest that may not be."""
        return None

    def why_idle(self, job_ids: Iterable[str]) -> dict[str, str]:
        """Say why each of the jobs that is queued has not started, where that is known."""
        return {}

    def drain(self, timeout: float = 30.0, job_ids: Iterable[str] | None = None) -> None:  # noqa: B027
        """Wait until nothing is left of the failed and cancelled jobs, or those in `job_ids`. Raise on a timeout."""

    def sweep(self, settings: Mapping[str, Any] | None = None) -> list[str]:
        """Remove this ledger's procs that no live job owns from the pool of `settings`, and return their ids."""
        return []

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
