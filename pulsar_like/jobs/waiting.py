"""Lets a caller wait for a job: it follows the loop's views, and reads the outcomes that they announce."""

import threading
from array import array
from collections.abc import Iterator, Sequence

from ..stores import JobRecord, Store, Subjob, pages, stages
from . import changes, reports
from .describing import RowDescriber
from .followed import Lane, View
from .leases import reread
from .loop import Loop
from .overview import Overview, state_of
from .plan import Interest
from .results import WAITING, Result, job_state

_OUTCOMES_PER_READ = 1000


class Waiter:
    """While it exists, the loop follows its job and sends whatever no live client is sending."""

    def __init__(self, loop: Loop, record: JobRecord, timeout: float | None) -> None:
        self._loop, self._timer = loop, loop.session.timer
        self._deadline = None if timeout is None else self._timer.monotonic() + timeout
        loop.session.check_open()
        with loop.changed:
            self._job = loop.follow(record, Interest.RUN)
            self._job.waiters.add(self)
            self._next_round = self._job.asked_in
        self._last: View | None = None

    def await_launch(self) -> bool:
        """If this client sends the job in a single batch, wait for that alone, and say whether it has gone well."""
        if (launched := self._job.launched) and not launched.is_set():
            left = self._seconds_left()
            self._timer.wait(launched, None if left is None else min(left, threading.TIMEOUT_MAX))
        with self._loop.changed:
            return self._job.launched is not None and self._job.launched.is_set()

    def _seconds_left(self) -> float | None:
        return None if self._deadline is None else self._deadline - self._timer.monotonic()

    def poll(self) -> View | None:
        """Return a view that this waiter has not had, if there is one. Raises the job's error once it has had all."""
        self._loop.session.check_open()
        with self._loop.changed:
            view = self._job.view
            self._loop.hurry(self._job)
            if view and view.round >= self._next_round and not view.facts.job.record.changing:
                is_news = self._last is None or view[1:] != self._last[1:]
                self._last, self._next_round = view, view.round + 1
                if is_news:
                    return view
            if error := self._loop.error_of(self._job):
                self._job.error_reported = True
                raise error
        return None

    def next(self) -> View:
        """Wait for such a view. Raises TimeoutError."""
        with self._loop.changed:
            while not (view := self.poll()):
                left = self._seconds_left()
                if left is not None and left <= 0 and self._last:
                    job = self._last.facts.job
                    raise TimeoutError(f"The job {job.record.name!r} is still {job_state(job.counts)}")
                self._loop.wait_for_news(left if left is not None and left > 0 else None)
        return view

    def look_again(self) -> None:
        """Have the next view count as news, and come from a round that begins after this call."""
        with self._loop.changed:
            self._last, self._next_round = None, self._loop.look_again([self._job])

    def callback_is_behind(self, view: View) -> bool:
        callbacks = self._loop.callbacks
        if not callbacks or callbacks.thread is threading.current_thread() or Lane.CALLBACK in self._job.errors:
            return False
        return view.callback_is_behind


def has_ended(job: Overview) -> bool:
    """Say whether every subjob has its outcome, or waits for a job that has failed."""
    return job.finished or (job.blocked and not job.count((*stages.LIVE, *stages.OUTGOING)))


class OutcomeReader:
    """Reads each outcome of the subjobs at `picked`, or of all, once, even if the job is updated meanwhile."""

    def __init__(self, store: Store, picked: Sequence[int] | None) -> None:
        self._store, self._picked = store, picked
        #: By number, the latest attempt whose outcome has been given.
        self._given = array("i")
        #: By position, 1 for a subjob that needs no further look. That holds for one version of the job.
        self._passed = bytearray()
        self._version = -1
        #: Whether every outcome has been given.
        self.ended = False

    def read(self, job: Overview, may_end: bool) -> Iterator[Result]:
        """Yield the outcomes that are new. If the rest wait for a job that has failed, they are given as `waiting`."""
        yield from self._new_outcomes(job)
        if may_end and (rest := self._rest(job)) is not None:
            self.ended = True
            yield from rest

    def _new_outcomes(self, job: Overview) -> Iterator[Result]:
        record = job.record
        if record.version != self._version:
            self._version, self._passed = record.version, bytearray([self._picked is not None]) * record.size
            for position in self._picked or ():
                if position < record.size:
                    self._passed[position] = 0
        finished = [stage for stage in stages.FINISHED if job.stages.get(stage) and state_of(record, stage) != WAITING]
        first, last = self._passed.find(0), self._passed.rfind(0)
        if not finished or first < 0:
            return
        for entries in pages(self._store.each(record.uid, finished, first), _OUTCOMES_PER_READ):
            positions = [e.position for e in entries if e.position <= last and not self._passed[e.position]]
            subjobs = self._store.subjobs(record.uid, positions)
            if positions and reread(self._store, record).version != record.version:
                return
            yield from self._unseen(RowDescriber(record), subjobs)
            if entries[-1].position >= last:
                return

    def _unseen(self, describer: RowDescriber, subjobs: Sequence[Subjob]) -> Iterator[Result]:
        for subjob in subjobs:
            result, number = describer.result(subjob), subjob.number
            self._given.extend([0] * (number + 1 - len(self._given)))
            self._passed[subjob.position] = 1
            if self._given[number] < result.attempt:
                self._given[number] = result.attempt
                yield result

    def _rest(self, job: Overview) -> list[Result] | None:
        """Return None while outcomes are still to come, and otherwise the subjobs that wait for a failed job."""
        if 0 not in self._passed:
            return []
        if not job.blocked:
            return None
        positions = [position for position, passed in enumerate(self._passed) if not passed]
        rest = changes.at_one_version(
            self._store, job.record, lambda record: reports.results(self._store, record, positions)
        )
        return rest if all(result.state == WAITING for result in rest) else None
