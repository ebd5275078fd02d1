"""The one thread that follows all of a client's unfinished jobs."""

import logging
import threading
import time
from collections.abc import Callable, Iterable

from ..htcondor import LOST, PulsarLikeError
from ..managers import ManagerInterface
from .context import Context
from .errors import NoSuchJob
from .submitter import Submitter
from .tally import split_id

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2


class Watcher:
    """`listening` tells for which jobs outcomes are still to be delivered."""

    def __init__(self, context: Context, listening: Callable[[Submitter], bool]) -> None:
        self._context = context
        self._listening = listening
        self._jobs: dict[Submitter, None] = {}
        self._thread: threading.Thread | None = None
        self._complaints: set[str] = set()

    @property
    def jobs(self) -> list[Submitter]:
        with self._context.feed.changed:
            return list(self._jobs)

    def follow(self, job: Submitter) -> None:
        """Until nothing is left to do for it."""
        with self._context.feed.changed:
            self._context.check_open()
            self._jobs[job] = None
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="pulsar_like watcher", daemon=True)
                self._thread.start()

    def join(self) -> None:
        thread = self._thread
        if thread:
            thread.join()

    def look(self, jobs: Iterable[Submitter]) -> None:
        """Have the managers record what has happened, with one call each, and then read it from the store."""
        feed = self._context.feed
        groups: dict[ManagerInterface, list[Submitter]] = {}
        for job in jobs:
            if job.tally.in_flight:
                groups.setdefault(job.manager, []).append(job)
        for manager, group in groups.items():
            with feed.changed:
                job_ids = [job_id for job in group for job_id in job.tally.in_flight.values()]
            lost = {split_id(key)[0] for key, status in manager.status(job_ids).items() if status.state == LOST}
            for job in group:
                if job.record.uid in lost:
                    self._guarded(job, lambda: self._context.claims.current(job.record))  # noqa: B023
        feed.sync()

    def _run(self) -> None:
        changed, pause = self._context.feed.changed, POLL_SECONDS
        while not self._context.closed.wait(pause):
            began = time.process_time()
            self._round(self.jobs)
            # Very many subjobs must not keep a core busy.
            pause = min(max(POLL_SECONDS, 2 * (time.process_time() - began)), 3 * POLL_SECONDS)
            with changed:
                self._jobs = dict.fromkeys(filter(self._is_busy, self._jobs))
                if not self._jobs:
                    self._thread = None
                    return

    def _is_busy(self, job: Submitter) -> bool:
        if isinstance(job.follow_error, NoSuchJob):
            return False
        return bool(job.thread or job.has_work or job.tally.in_flight or self._listening(job))

    def _round(self, jobs: list[Submitter]) -> None:
        jobs = [job for job in jobs if self._guarded(job, lambda: job.tally.in_flight and job.manager)]  # noqa: B023
        try:
            if any(job.thread or job.send_error or self._listening(job) for job in jobs):
                self._context.claims.beat()
            self.look(jobs)
        except Exception as error:
            for job in jobs:
                self._fail(job, error)
            return
        for job in jobs:
            if not isinstance(job.follow_error, NoSuchJob) and self._guarded(job, job.tend):
                job.follow_error = None
            if job.send_error and not job.error_reported:
                self._complain(f"Submitting {job.record.name}", job.send_error)
        if not any(job.thread or job.follow_error or job.send_error for job in jobs):
            self._complaints.clear()

    def _guarded(self, job: Submitter, step: Callable[[], object]) -> bool:
        """One job's trouble is for its own waiters, and stops no other job."""
        try:
            step()
        except Exception as error:
            self._fail(job, error)
            return False
        return True

    def _fail(self, job: Submitter, error: Exception) -> None:
        if job.follow_error and not isinstance(error, NoSuchJob):  # The first time, a waiter may report it.
            self._complain("Following jobs", error)
        job.follow_error = error
        self._context.feed.notify()

    def _complain(self, doing: str, error: Exception) -> None:
        if str(error) not in self._complaints and not self._context.closed.is_set():
            self._complaints.add(str(error))
            unexpected = None if isinstance(error, PulsarLikeError) else error
            log.warning("%s failed, and will be tried again: %s", doing, error, exc_info=unexpected)
