"""Gives a waiter each outcome of a job once, even if the job is updated meanwhile."""

from collections.abc import Iterable

from ..htcondor import CANCELLED, SUBMITTING
from .open_job import OpenJob
from .results import Result
from .subjob_table import is_finished


class OutcomeReader:
    """It reads the outcomes of the subjobs at `indices`, or of all. It does no I/O, and needs the cache's lock."""

    def __init__(self, job: OpenJob, indices: Iterable[int] | None) -> None:
        self._job, self._table = job, job.table
        self._chosen = None if indices is None else set(indices)
        self._position = 0
        #: The id and attempt of each outcome that was given from an earlier table.
        self._given: set[tuple[str, int]] = set()

    def next(self) -> Result | None:
        """Return the next outcome, or None if there is none yet."""
        job = self._job
        if self._table is not job.table:
            old, read = self._table, self._table.outcomes[: self._position]
            self._given.update((old.job_id(index), attempt) for index, attempt in read if self._is_chosen(index))
            self._table, self._position = job.table, 0
        table = self._table
        while self._position < len(table.outcomes):
            index, attempt = table.outcomes[self._position]
            status = table.attempts[index].status
            if status.state == CANCELLED and self._position >= job.confirmed:
                return None
            self._position += 1
            repeated = self._given and (table.job_id(index), attempt) in self._given
            if self._is_chosen(index) and status.attempt == attempt and not repeated:
                return job.result(index)
        return None

    def _is_chosen(self, index: int) -> bool:
        return self._chosen is None or index in self._chosen

    @property
    def done(self) -> bool:
        """Whether every subjob's outcome has been given, or the rest wait for a job that has failed."""
        table, blocked = self._table, self._job.blocked
        if self._position < len(table.outcomes):
            return False
        if table.unfinished <= (len(table.unsent) if blocked else 0):
            return True
        chosen = (table.attempts[index] for index in self._chosen or () if index < table.size)
        return self._chosen is not None and all(
            is_finished(attempt) or (blocked and attempt.status.state == SUBMITTING) for attempt in chosen
        )

    def still_waiting(self) -> list[Result]:
        """Return the results of the subjobs that are `waiting`."""
        return [self._job.result(index) for index in self._table.unsent if self._is_chosen(index)]
