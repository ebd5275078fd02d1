"""Handing outcomes to a callback: at least once each, and again after a crash until it has returned."""

import logging
import math
import threading
import time
from collections.abc import Callable

from ..htcondor import Attempt
from ..htcondor.ledger.base import update
from ..stores.base import JobRecord
from .context import Context
from .errors import NoSuchJob
from .results import Result
from .submitter import Submitter
from .tally import delivered

log = logging.getLogger(__name__)

#: How often to look in the store for jobs whose listener has died.
SEARCH_SECONDS = 5.0
_LONGEST_PAUSE = 60.0


class Delivery:
    """Calls back on a thread of its own, one outcome at a time. `adopt` is to follow a job found in the store."""

    def __init__(
        self, context: Context, callback: Callable[[Result], object], adopt: Callable[[JobRecord], object]
    ) -> None:
        self._context = context
        self._callback = callback
        self._adopt = adopt
        #: For each job, by index: when a callback that raised is tried again, and the pause before that.
        self._jobs: dict[Submitter, dict[int, tuple[float, float]]] = {}
        self._broken = False
        self.thread = threading.Thread(target=self._run, name="pulsar_like callbacks", daemon=True)

    def __contains__(self, job: Submitter) -> bool:
        return job in self._jobs

    def listen(self, job: Submitter, claimed: bool = False) -> None:
        """Deliver this job's outcomes, unless a live client already does."""
        claims = self._context.claims
        if claimed or claims.take(job.record, "listener").listener == claims.me:
            with self._context.feed.changed:
                self._jobs.setdefault(job, {})
                self._context.feed.changed.notify_all()

    def is_behind(self, job: Submitter) -> bool:
        """Has the job an outcome that the callback is yet to be given for the first time? Needs the feed's lock."""
        if job not in self._jobs or self._broken or threading.current_thread() is self.thread:
            return False
        return self._next(job, -math.inf) is not None

    def _next(self, job: Submitter, now: float) -> int | None:
        failed, tally = self._jobs[job], job.tally
        for index in tally.undelivered:
            if (index not in failed or failed[index][0] <= now) and not (job.wanted and index in tally.interrupted):
                return index
        return None

    def search(self) -> None:
        """Take up the jobs whose outcomes are owed to a callback, and that no live client attends to."""
        with self._context.feed.changed:
            ours = {job.record.uid for job in self._jobs}
        for record in self._context.store.jobs(claimed_only=True):
            if record.listener and record.uid not in ours and self._context.claims.is_open(record.listener):
                self._adopt(record)

    def _run(self) -> None:
        changed, closed = self._context.feed.changed, self._context.closed
        search_at = time.monotonic() + SEARCH_SECONDS
        while not closed.is_set():
            try:
                if time.monotonic() > search_at:
                    search_at = time.monotonic() + SEARCH_SECONDS
                    self.search()
                with changed:
                    due = [(job, self._next(job, time.monotonic())) for job in self._jobs]
                    due = [(job, index) for job, index in due if index is not None or _is_over(job)]
                    if not due and not closed.is_set():
                        changed.wait(1)
                for job, index in due:
                    if not closed.is_set():
                        self._release(job) if index is None else self._deliver(job, index)
                self._broken = False
            except Exception as error:
                if not self._broken and not closed.is_set():
                    log.warning("Delivering outcomes failed, and will be tried again: %s", error)
                self._broken = True
                self._context.feed.notify()
                closed.wait(1)

    def _deliver(self, job: Submitter, index: int) -> None:
        attempt = job.tally.attempts[index]
        status = (*attempt.earlier, attempt.status)[delivered(attempt)]
        try:
            # An interruption that has been made good is no news.
            if status is attempt.status or not status.interrupted:
                self._callback(job.result(index, status))
        except BaseException:
            log.exception("The callback failed on subjob %d of %s, and will be called again", index, job.record.name)
            with self._context.feed.changed:
                pause = min(2 * self._jobs[job].get(index, (0, 0.25))[1], _LONGEST_PAUSE)
                self._jobs[job][index] = (time.monotonic() + pause, pause)
                self._context.feed.changed.notify_all()
            return

        def mark(stored: Attempt) -> Attempt:
            if not stored.revision or delivered(stored) >= status.attempt:
                return stored
            return stored._replace(notes={**(stored.notes or {}), "delivered": status.attempt})

        [stored] = update(self._context.store, [attempt], mark)
        with self._context.feed.changed:
            job.tally.update(index, stored)
            self._jobs[job].pop(index, None)
            if not stored.revision:  # The job has been forgotten.
                del self._jobs[job]
            self._context.feed.changed.notify_all()

    def _release(self, job: Submitter) -> None:
        """Give up the claim of a job with nothing left to deliver."""
        claims, feed = self._context.claims, self._context.feed
        with feed.changed:
            failed = self._jobs.pop(job)
        released = False
        try:
            record = claims.current(job.record)  # Before the subjobs, so that a retry is seen or spoils the release.
            feed.sync()
            released = record.listener != claims.me or (_is_over(job) and claims.replace(record._replace(listener="")))
        except NoSuchJob:
            released = True
        finally:
            if not released:
                with feed.changed:
                    self._jobs.setdefault(job, failed)


def _is_over(job: Submitter) -> bool:
    gone = isinstance(job.follow_error, NoSuchJob)
    return gone or not (job.has_work or job.tally.in_flight or job.tally.undelivered)
