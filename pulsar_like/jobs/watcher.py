"""The one thread that follows all of a client's unfinished jobs."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence

from ..htcondor import LOST, PulsarLikeError
from ..htcondor.core.log_once import LogOnce
from ..managers import ManagerInterface
from . import pipelines
from .codes import STATE_OF_CODE
from .context import Context
from .errors import NoSuchJob
from .open_job import Interest, OpenJob
from .subjob_table import BULK

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
#: How often the records of a pipeline's jobs are read, if no job in it has just become complete.
_REVIEW_SECONDS = 1.0
#: A job counts as being sent for this long after each of its batches.
_SENDING_SECONDS = 30.0
#: Each round looks at every subjob in flight, so the pause between rounds grows with their number.
_MOST_LOOKS_PER_SECOND = 50_000


class Watcher:
    """An error is left with the job or the manager that caused it. `listening` says which jobs have a callback."""

    def __init__(self, context: Context, listening: Callable[[OpenJob], bool]) -> None:
        self._context = context
        self._listening = listening
        self._jobs: dict[OpenJob, None] = {}
        self._thread: threading.Thread | None = None
        self._warned = LogOnce(log)
        self._review_at = 0.0

    @property
    def jobs(self) -> list[OpenJob]:
        with self._context.cache.changed:
            return list(self._jobs)

    def follow(self, job: OpenJob) -> None:
        """Watch a job until it has nothing left to send, in the queue or to deliver."""
        with self._context.cache.changed:
            self._context.check_open()
            self._jobs[job] = None
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="pulsar_like watcher", daemon=True)
                thread.start()
                self._thread = thread

    def join(self) -> None:
        thread = self._thread
        if thread:
            thread.join()

    def look(self, job: OpenJob, ask: bool = True) -> None:
        """Bring one job up to date now, and the jobs for which it waits. Only its own errors are raised.

        Without `ask`, the job's own subjobs are only read from the store, and its manager is not asked about them.
        """
        self._context.cache.sync()
        job.reload()
        if ask and job.table.in_flight:
            self._ask(job.manager, [job], every_subjob=True)
        if job.waiting:
            self.look_at_all([other for other in pipelines.review(self._context, [job]) if other is not job])
            pipelines.review(self._context, [job])

    def look_at_all(self, jobs: Sequence[OpenJob]) -> dict[OpenJob, Exception]:
        """Bring jobs up to date, with one call to each manager, and return the errors."""
        errors: dict[OpenJob, Exception] = {}
        groups: dict[ManagerInterface, list[OpenJob]] = {}
        for job in jobs:
            if job.table.in_flight:
                with _Noting(errors, job):
                    groups.setdefault(job.manager, []).append(job)
        for manager, group in groups.items():
            try:
                self._ask(manager, group)
            except Exception as error:
                if len(group) == 1:
                    errors[group[0]] = error
                for job in group if len(group) > 1 else ():
                    with _Noting(errors, job):
                        self._ask(manager, [job])
        with _Noting(errors, *jobs):
            self._context.cache.sync()
        return errors

    def _how_many_to_follow(self, job: OpenJob) -> int:
        """Following a subjob takes a kilobyte, so a client that is only sending very many follows just the oldest."""
        sending = time.monotonic() < job.sender.launched_at + _SENDING_SECONDS
        needs_outcomes = job.awaited or job.record.max_in_flight or self._listening(job)
        return min(len(job.table.in_flight), BULK) if sending and not needs_outcomes else len(job.table.in_flight)

    def _ask(self, manager: ManagerInterface, jobs: list[OpenJob], every_subjob: bool = False) -> None:
        """Ask a manager about the subjobs in flight, and read from the store those of which its answer is news.

        A manager records a status before it gives it, so the store has the whole attempt that lies behind each answer.
        """
        cache = self._context.cache
        with cache.changed:
            asked = []
            for job in jobs:
                most = None if every_subjob or not job.table.partial else self._how_many_to_follow(job)
                asked.append((job, job.table, dict(itertools.islice(job.table.in_flight.items(), most))))
        answer = manager.status([job_id for _, _, in_flight in asked for job_id in in_flight.values()])
        for job, table, in_flight in asked:
            codes = table.codes
            news = [key for index, key in in_flight.items() if answer[key].state != STATE_OF_CODE[codes[index]]]
            if news:
                cache.sync(news)
            if any(answer[job_id].state == LOST for job_id in news):
                job.reload()  # This raises NoSuchJob if the job has been forgotten.

    def _run(self) -> None:
        changed, pause = self._context.cache.changed, POLL_SECONDS
        while not self._context.closed.wait(pause):
            began, jobs = time.process_time(), self.jobs
            try:
                errors = self._round(jobs)
            except BaseException as error:
                errors = dict.fromkeys(jobs, error if isinstance(error, Exception) else PulsarLikeError(repr(error)))
            self._report(jobs, errors)
            # Very many subjobs must not keep a core busy.
            pause = min(max(POLL_SECONDS, 2 * (time.process_time() - began)), 3 * POLL_SECONDS)
            pause = max(
                pause, sum(self._how_many_to_follow(job) for job in jobs if job.table.partial) / _MOST_LOOKS_PER_SECOND
            )
            with changed:
                self._jobs = dict.fromkeys(filter(self._is_busy, self._jobs))
                if not self._jobs:
                    self._thread = None
                    return

    def _is_busy(self, job: OpenJob) -> bool:
        if isinstance(job.follow_error, NoSuchJob):
            return False
        unfinished = job.sender.running or job.has_work or job.table.in_flight
        return bool(unfinished or job.has_unconfirmed_cancellation or self._listening(job))

    def _round(self, jobs: list[OpenJob]) -> dict[OpenJob, Exception]:
        if any(job.sender.running or job.sender.error or self._listening(job) for job in jobs):
            self._context.leases.heartbeat()
        errors = self.look_at_all(jobs)
        waiting = [job for job in jobs if job.waiting and job not in errors]
        progress = any(map(pipelines.is_complete, (parent for job in waiting for parent in job.upstream.jobs)))
        if waiting and (progress or time.monotonic() >= self._review_at):
            self._review_at = time.monotonic() + _REVIEW_SECONDS
            for job in waiting:
                with _Noting(errors, job):
                    job.reload()
            errors.update(self.advance([job for job in waiting if job not in errors]))
        for job in (job for job in jobs if job.has_unconfirmed_cancellation or job.has_work):
            with _Noting(errors, job):
                if job.has_unconfirmed_cancellation:
                    job.reload()
                if job not in errors:
                    job.sender.resume_if_due()
        return errors

    def advance(self, jobs: Sequence[OpenJob]) -> dict[OpenJob, Exception]:
        """Move waiting jobs on: see through the jobs for which they wait, and strike out those that are complete."""
        errors: dict[OpenJob, Exception] = {}
        for job in reversed(pipelines.review(self._context, jobs)):
            with _Noting(errors, job):
                for parent in job.upstream.jobs:
                    parent.raise_interest(min(job.interest, Interest.RUN))
                    if self._is_busy(parent):
                        self.follow(parent)
                if job.wanted and job.waiting and job.upstream.complete:
                    job.apply(pipelines.stop_waiting_for(self._context, job.record, job.upstream.complete))
        self._context.cache.notify()
        return errors

    def _report(self, jobs: list[OpenJob], errors: dict[OpenJob, Exception]) -> None:
        """Leave each error for the job's waiters, and log those that no waiter has taken by the next round."""
        for job in jobs:
            error = errors.get(job)
            if error and job.follow_error and not isinstance(error, NoSuchJob):
                self._warn("Following jobs", error)
            job.follow_error = error
            if job.sender.error and not job.sender.error_reported:
                self._warn(f"Submitting {job.name}", job.sender.error)
        if errors:
            self._context.cache.notify()
        elif not any(job.sender.running or job.sender.error for job in jobs):
            self._warned.clear()

    def _warn(self, doing: str, error: Exception) -> None:
        if not self._context.closed.is_set():
            unexpected = None if isinstance(error, PulsarLikeError) else error
            self._warned.warning(f"{doing} failed, and will be tried again: {error}", unexpected)


class _Noting:
    """A context that notes an error for some jobs instead of raising it. It is far cheaper than a generator."""

    def __init__(self, errors: dict[OpenJob, Exception], *jobs: OpenJob) -> None:
        self._errors, self._jobs = errors, jobs

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        for job in self._jobs:
            self._errors.setdefault(job, error)
        return True
