"""Hands each outcome to a callback at least once: again after an exception or a crash, until the call has returned."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..htcondor import Attempt, JobStatus
from ..htcondor.core.log_once import LogOnce
from ..htcondor.ledger.base import update
from ..stores.base import Damaged
from .codes import delivered
from .context import Context
from .errors import NoSuchJob
from .open_job import OpenJob
from .results import Result
from .subjob_table import SubjobTable

log = logging.getLogger(__name__)

#: How often to look in the store for jobs whose listener has died.
SEARCH_SECONDS = 5.0
_LONGEST_PAUSE = 60.0


class _Failure(NamedTuple):
    """When a callback that raised is called again, and the pause before that."""

    retry_at: float = -math.inf
    pause: float = 0.25


class CallbackDispatcher:
    """Calls back on a thread of its own, one outcome at a time. It gives the jobs that it takes over to `follow`."""

    def __init__(
        self, context: Context, callback: Callable[[Result], object], follow: Callable[[OpenJob], object]
    ) -> None:
        self._context = context
        self._callback = callback
        self._follow = follow
        #: The jobs whose listener we are, each with the failures of its callbacks by subjob id.
        self._jobs: dict[OpenJob, dict[str, _Failure]] = {}
        #: The jobs for which the store has refused to record a delivery, and when to try each again.
        self._stalled: dict[OpenJob, float] = {}
        self._warned = LogOnce(log)
        self.thread = threading.Thread(target=self._run, name="pulsar_like callbacks", daemon=True)

    def __contains__(self, job: OpenJob) -> bool:
        return job in self._jobs

    def listen(self, job: OpenJob, has_lease: bool = False) -> None:
        """Deliver this job's outcomes, unless a live client already does."""
        leases = self._context.leases
        if has_lease or leases.take(job.record, "listener").listener == leases.me:
            with self._context.cache.changed:
                self._jobs.setdefault(job, {})
                self._context.cache.changed.notify_all()

    def is_behind(self, job: OpenJob) -> bool:
        """Say whether the callback has yet to be given an outcome for the first time. The caller holds the lock."""
        if job not in self._jobs or job in self._stalled or threading.current_thread() is self.thread:
            return False
        return self._next(job, -math.inf) is not None

    def _next(self, job: OpenJob, now: float) -> int | None:
        failures, table = self._jobs[job], job.table
        for index in table.undelivered:
            due = failures.get(table.job_id(index), _Failure()).retry_at <= now
            if due and not (job.wanted and index in table.interrupted):
                return index
        return None

    def search(self) -> None:
        """Take over the jobs that have outcomes to deliver and no live listener."""
        with self._context.cache.changed:
            ours = {job.record.uid for job in self._jobs}
        for record in self._context.store.jobs(claimed_only=True, damaged=Damaged()):
            with self._surviving(f"Taking over the outcomes of {record.name}"), contextlib.suppress(NoSuchJob):
                if record.listener and record.uid not in ours and self._context.leases.is_open(record.listener):
                    job = self._context.open_job(record)
                    self.listen(job)
                    self._follow(job)

    @contextlib.contextmanager
    def _surviving(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._context.closed.is_set():
                self._warned.warning(f"{doing} failed, and will be tried again: {error}")

    def _run(self) -> None:
        closed, search_at = self._context.closed, time.monotonic() + SEARCH_SECONDS
        while not closed.is_set():
            if time.monotonic() > search_at:
                with self._surviving("Looking for undelivered outcomes"):
                    self.search()
                search_at = time.monotonic() + SEARCH_SECONDS
            for job in self._await_due_jobs():
                if not closed.is_set():
                    with self._surviving(f"Delivering the outcomes of {job.name}"):
                        self._serve(job)

    def _await_due_jobs(self) -> list[OpenJob]:
        changed, now = self._context.cache.changed, time.monotonic()
        with changed:
            ready = [job for job in self._jobs if self._stalled.get(job, now) <= now]
            due = [job for job in ready if self._next(job, now) is not None or _is_over(job)]
            if not due and not self._context.closed.is_set():
                changed.wait(1)
        return due

    def _serve(self, job: OpenJob) -> None:
        try:
            if not self._deliver_one(job):
                self._release(job)
        except Exception:
            self._stalled[job] = time.monotonic() + 1
            raise
        else:
            if self._stalled.pop(job, None):
                self._warned.clear()
        finally:
            self._context.cache.notify()

    def _deliver_one(self, job: OpenJob) -> bool:
        """Return False if no outcome was due."""
        changed = self._context.cache.changed

        def due() -> tuple[SubjobTable, int, Attempt, JobStatus, Result] | None:
            while (index := self._next(job, time.monotonic())) is not None:
                attempt = job.table.attempt(index)
                if index in job.table.undelivered:  # Reading the attempt may have brought news of it.
                    status = (*attempt.earlier, attempt.status)[delivered(attempt)]
                    return job.table, index, attempt, status, job.result(index, status)
            return None

        try:
            found = job.read(due)
        except NoSuchJob:
            found = None
        if not found:
            return False
        table, index, attempt, status, result = found
        try:
            # The callback does not get an interrupted attempt if the subjob has been sent again since.
            if status is attempt.status or not status.interrupted:
                self._callback(result)
        except BaseException:
            log.exception("The callback failed on subjob %d of %s, and will be called again", index, job.name)
            with changed:
                pause = min(2 * self._jobs[job].get(attempt.job_id, _Failure()).pause, _LONGEST_PAUSE)
                self._jobs[job][attempt.job_id] = _Failure(time.monotonic() + pause, pause)
            return True

        def mark(stored: Attempt) -> Attempt:
            if not stored.revision or delivered(stored) >= status.attempt:
                return stored
            return stored._replace(notes={**(stored.notes or {}), "delivered": status.attempt})

        [stored] = update(self._context.cache, [attempt], mark)
        with changed:
            table.update(index, stored)
            self._jobs[job].pop(attempt.job_id, None)
            if not stored.revision:  # The job has been forgotten.
                del self._jobs[job]
        return True

    def _release(self, job: OpenJob) -> None:
        """Give up the lease of a job that has nothing left to deliver."""
        leases, cache = self._context.leases, self._context.cache
        with cache.changed:
            failures = self._jobs.pop(job)
        released = False
        try:
            # The record is read before the subjobs, so that a retry is either seen or makes the release fail.
            record = job.reload()
            cache.sync()
            released = record.listener != leases.me or (_is_over(job) and leases.replace(record._replace(listener="")))
        except NoSuchJob:
            released = True
        finally:
            if not released:
                with cache.changed:
                    self._jobs.setdefault(job, failures)
        if not released:
            self._follow(job)


def _is_over(job: OpenJob) -> bool:
    forgotten = isinstance(job.follow_error, NoSuchJob)
    return forgotten or not (job.has_work or job.table.in_flight or job.table.undelivered)
