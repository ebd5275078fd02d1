"""Picks the subjobs that a report or a log shows, and describes them. The functions need the cache's lock."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from ..htcondor import FAILED, SUBMITTING, ConfigurationError
from ..htcondor.core.status import FINAL_STATES
from . import codes
from .open_job import OpenJob
from .output import Subjobs
from .results import WAITING, Report, Result, job_state, ordered
from .specs import CHUNK_ROWS
from .subjob_table import SubjobTable, pages

#: A brief report lists this many of each kind that needs attention, unless they are spread over too many chunks.
_MOST_TROUBLED, _MOST_CHUNKS = 2000, 50
_TROUBLED = (codes.FAILED, codes.NOTED, codes.HELD)
_MOST_OTHERS = 20


def readable_results(job: OpenJob, indices: Sequence[int]) -> list[Result]:
    """Describe these subjobs, and raise if the record of one of them is damaged."""
    results, damaged = job.results(indices), job.table.damaged
    for index in filter(damaged.__contains__, indices) if damaged else ():
        raise damaged[index]
    return results


def report(job: OpenJob, picked: list[int] | None, brief: bool) -> Report:
    if brief and picked is None and job.table.partial:
        subjobs = job.results(_first_of_each_kind(job.table))
        if job.damage:
            raise job.damage
        counts = job.counts
    else:
        subjobs = readable_results(job, job.table.present(picked))
        counts = ordered(Counter(result.state for result in subjobs))
    if not subjobs:
        raise ConfigurationError("No subjob was picked")
    return Report(job.name, job_state(counts), counts, subjobs)


def _first_of_each_kind(table: SubjobTable) -> list[int]:
    """Return some subjobs of each kind, and the last one, which shows over which directories the output is spread."""
    indices = {table.size - 1}
    for kind in codes.STATE_OF_KIND:
        most, most_chunks = (_MOST_TROUBLED, _MOST_CHUNKS) if kind in _TROUBLED else (_MOST_OTHERS, 1)
        chunks = itertools.groupby(itertools.islice(table.of_kind(kind), most), lambda index: index // CHUNK_ROWS)
        for _, chunk in itertools.islice(chunks, most_chunks):
            indices.update(chunk)
    return sorted(indices)


def indices_in_state(job: OpenJob, state: str) -> list[int]:
    table = job.table
    if state in (WAITING, SUBMITTING) and job.waiting:
        return list(table.unsent) if state == WAITING else []
    if state == SUBMITTING and job.interrupted_unwritten:
        return list(table.of_kind(codes.UNSENT))
    if state == FAILED and job.interrupted_unwritten:
        return list(table.of_kind(codes.UNWRITTEN, codes.FAILED, codes.INTERRUPTED))
    return list(table.in_state(state))


class OutputSources:
    """Finds, at each look of `Job.logs`, the subjobs that may have printed something since the last one."""

    def __init__(self, job: OpenJob, picked: list[int] | None) -> None:
        self._job, self._picked = job, picked
        self._table: SubjobTable | None = None
        self._outcomes_seen = 0

    def next(self) -> tuple[Subjobs, bool]:
        """Return those subjobs, and whether all had ended or were waiting for a failed job. It takes the lock."""
        job = self._job
        with job.context.cache.changed:
            table = job.table
            indices: Iterable[int] = table.present(self._picked)
            if self._picked is not None or not table.partial:
                subjobs = self._described(indices)
            elif table is self._table:
                subjobs = self._described(sorted({*table.in_flight, *table.outcomes[self._outcomes_seen :]}))
            else:
                written = codes.codes_of(*codes.STATE_OF_KIND) - {codes.UNWRITTEN}
                subjobs = self._described(codes.positions(bytes(table.codes), written))
            self._table, self._outcomes_seen = table, len(table.outcomes)
            states = set(job.counts if self._picked is None else map(self._state, indices))
            if self._picked is None and job.damage:
                raise job.damage
            return subjobs, states <= FINAL_STATES | ({WAITING} if job.blocked else set())

    def _state(self, index: int) -> str:
        job = self._job
        if job.table.codes[index] == codes.UNWRITTEN and job.interrupted_unwritten:
            return FAILED
        return WAITING if index in job.table.unsent and job.waiting else job.table.state(index)

    def _described(self, indices: Iterable[int]) -> Subjobs:
        job = self._job

        def describe(page: list[int]) -> Subjobs:
            present = job.table.present(page)
            return list(zip(readable_results(job, present), job.attempts(present).values(), strict=True))

        for page in pages(indices):
            yield from job.read(functools.partial(describe, page))
