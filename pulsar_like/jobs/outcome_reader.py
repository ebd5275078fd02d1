"""Gives a waiter each outcome of a job once, even if the job is updated meanwhile."""

from array import array
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from ..htcondor import CANCELLED, SUBMITTING
from . import codes
from .open_job import OpenJob
from .results import Result
from .subjob_table import pages


class OutcomeReader:
    """It reads the outcomes of the subjobs at `indices`, or of all. It needs the cache's lock.

    The outcomes that a partial table has at the start come first, in the order of their indices.
    """

    def __init__(self, job: OpenJob, indices: Iterable[int] | None) -> None:
        self._job, self._table = job, job.table
        job.awaited = True
        self._chosen = None if indices is None else set(indices)
        #: By index, the latest attempt whose outcome has been given.
        self._given: array[int] | defaultdict[int, int] = defaultdict(int)
        self._started = False
        self._position = 0
        self._earlier_pages: Iterator[list[int]] = iter(())
        self._earlier: deque[int] = deque()

    def _start_on_current_table(self) -> None:
        old, table = self._table, self._job.table
        if self._started and old is table:
            return
        given = self._given.items() if isinstance(self._given, dict) else enumerate(self._given)
        self._given = defaultdict(int)
        for index, attempt in given:
            if attempt and (moved := table.index_of(old.job_id(index))) is not None:
                self._given[moved] = attempt
        self._table, self._started = table, True
        self._position, self._earlier = 0, deque()
        if table.partial:
            self._position = len(table.outcomes)
            if self._chosen is None:
                finished = codes.positions(bytes(table.codes), codes.codes_of(*codes.FINISHED))
            else:
                finished = filter(table.is_finished, table.present(sorted(self._chosen)))
            self._earlier_pages = pages(finished)
            self._earlier += next(self._earlier_pages, ())

    def next(self) -> Result | None:
        """Return the next outcome, or None if there is none yet."""
        self._start_on_current_table()
        job, table = self._job, self._table
        while self._earlier:
            index = self._earlier[0]
            if not table.in_memory(index):
                table.load(list(self._earlier))
            if table.state(index) == CANCELLED and job.confirmed < table.last_cancellation:
                return None
            result = self._take(index, table.attempt(index).status.attempt) if table.is_finished(index) else None
            self._earlier.popleft()
            self._earlier += () if self._earlier else next(self._earlier_pages, ())
            if result:
                return result
        while self._position < len(table.outcomes):
            index, attempt = table.outcomes[self._position], table.outcome_attempts[self._position]
            if self._is_chosen(index) and table.partial and not table.in_memory(index):
                table.load(list(filter(self._is_chosen, table.outcomes[self._position : self._position + 1000])))
            if table.state(index) == CANCELLED and self._position >= job.confirmed:
                return None
            result = self._take(index, attempt) if self._is_chosen(index) else None
            self._position += 1
            if result:
                return result
        return None

    def _take(self, index: int, attempt: int) -> Result | None:
        """Return this outcome, unless it has been given, a later attempt has begun, or its record is damaged."""
        if self._given[index] >= attempt:
            return None
        stored = self._table.attempt(index)
        if not stored.revision or stored.status.attempt != attempt:
            return None
        result = self._job.result(index)
        self._given[index] = attempt
        if isinstance(self._given, dict) and len(self._given) > 1000:  # An array is far smaller when most are given.
            many = array("i", [0]) * self._table.size
            for other, number in self._given.items():
                many[other] = number
            self._given = many
        return result

    def skip(self) -> None:
        """Pass over the outcomes so far without reading them, once none of them is an unconfirmed cancellation."""
        self._start_on_current_table()
        if not self._job.has_unconfirmed_cancellation:
            self._position, self._earlier = len(self._table.outcomes), deque()

    def _is_chosen(self, index: int) -> bool:
        return self._chosen is None or index in self._chosen

    @property
    def done(self) -> bool:
        """Whether every subjob's outcome has been given, or the rest wait for a job that has failed."""
        table, blocked = self._table, self._job.blocked
        if self._earlier or self._position < len(table.outcomes):
            return False
        if table.partial and any(map(self._is_chosen, table.damaged)):  # Its summary may count these as finished.
            return False
        if table.unfinished <= (len(table.unsent) if blocked else 0):
            return True
        chosen = (index for index in self._chosen or () if index < table.size)
        return self._chosen is not None and all(
            table.is_finished(index) or (blocked and table.state(index) == SUBMITTING) for index in chosen
        )

    def still_waiting(self) -> list[Result]:
        """Return the results of the subjobs that are `waiting`."""
        unsent = self._table.unsent
        chosen = unsent if self._chosen is None else self._table.present(sorted(self._chosen))
        return self._job.results([index for index in chosen if index in unsent])
