"""Takes an executor's calls to a manager, and their outcomes to their futures.

One thread sends, so that a slow schedd delays no result. Another collects outcomes and removes cancelled jobs. A call
is in `_open` until its future is settled, and whoever takes it out of `_open` is the one to settle it.
"""

import contextlib
import dataclasses
import itertools
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from ..htcondor import (
    CANCELLED,
    FAILED,
    FAILURE_SUBMIT,
    FAILURE_UNKNOWN,
    LOST,
    RUNNING,
    SUBMITTING,
    JobSpec,
    JobStatus,
    PulsarLikeError,
    ScheddFull,
)
from .calls import Call, Stored
from .chunks import MOST_BYTES, MOST_FILES, SLOW_JOB_SECONDS, Chunking
from .errors import JobFailed
from .results import Results
from .workspace import Workspace

log = logging.getLogger(__name__)

#: Calls are sent once none has come for the first time, or the oldest has waited for the second, or there are so many.
_QUIET_SECONDS, _LONGEST_WAIT_SECONDS, BATCH_SIZE = 0.05, 1.0, 1000
_POLL_SECONDS = 0.05
#: Looking at a batch slows its launch down. One that takes this long, as with a full queue, may have jobs running.
_SLOW_LAUNCH_SECONDS = 5.0
#: When no call has run or ended for this long, the reason is logged. The time doubles after each report.
IDLE_SECONDS = 30.0
TERMINATED = JobStatus(CANCELLED, message="The job was removed, since its executor was terminated.")


def report_idle(why_idle: Callable[[], Iterable[str]]) -> None:
    with contextlib.suppress(PulsarLikeError):
        for reason in list(dict.fromkeys(why_idle()))[:3]:
            log.warning("Calls are waiting. %s", reason)


class _Future(Future[Any]):
    """The future of one call. In a map its result is the Outcome, from which the map's iterator takes the value."""

    def __init__(self, dispatcher: "Dispatcher", in_map: bool) -> None:
        super().__init__()
        self.in_map = in_map
        self._dispatcher = dispatcher

    def cancel(self) -> bool:
        self._dispatcher.cancel([self])
        return self.cancelled()


@dataclasses.dataclass(eq=False)
class Backlog:
    """Calls that wait to be sent. They make one job, unless they have a `chunking`. Some may have been cancelled."""

    chunking: Chunking | None = None
    futures: deque[_Future] = dataclasses.field(default_factory=deque)
    jobs_in_queue: int = 0

    @property
    def may_send(self) -> bool:
        return not self.chunking or self.jobs_in_queue < self.chunking.most_jobs


@dataclasses.dataclass(eq=False)
class _Job:
    id: str
    backlog: Backlog
    futures: list[_Future]
    calls: list[Call]
    #: How many of its calls are open.
    open: int
    started_at: float | None = None
    #: Whether its backlog's chunking has counted it.
    seen: bool = False


class Dispatcher:
    """Runs the calls of one executor, with at most `limit` jobs in the queue."""

    def __init__(self, workspace: Workspace, limit: int) -> None:
        self._workspace, self._manager, self._files, self._limit = workspace, workspace.manager, workspace.files, limit
        self._process = os.getpid()
        self._numbers = itertools.count()
        self._changed = threading.Condition()
        self._open: dict[_Future, Call] = {}
        self._unsent: dict[Backlog, None] = {}
        #: The jobs that the sender has taken and that have open calls, by their ids and by those calls.
        self._sent: dict[str, _Job] = {}
        self._job_of: dict[_Future, _Job] = {}
        #: The batch that is being launched, and since when.
        self._launching: dict[str, _Job] = {}
        self._launch_began = 0.0
        self._to_remove: list[str] = []
        #: The jobs whose records are no longer needed, once nothing is left of them in the queue.
        self._ended: list[str] = []
        self._last_submit = 0.0
        #: Whether the sender is waiting for more calls to join a batch.
        self._gathering = False
        self._closing = False
        self._closed = threading.Event()
        self._sender = threading.Thread(target=self._send_all, name="pulsar_like executor sender", daemon=True)
        self._collector = threading.Thread(target=self._collect_all, name="pulsar_like executor", daemon=True)
        self._cleaner = threading.Thread(target=workspace.clear_abandoned, name="pulsar_like cleaner", daemon=True)
        for thread in (self._cleaner, self._sender, self._collector):
            thread.start()

    @property
    def _inherited(self) -> bool:
        """Whether this is a copy in a forked process, which has none of the threads."""
        return os.getpid() != self._process

    def check_open(self) -> None:
        if self._inherited:
            raise RuntimeError("An executor cannot be used after a fork: create another in this process")
        if self._closing:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def submit(
        self, pickle: Callable[[], list[Call]], count: int, in_map: bool, backlog: Backlog | None = None
    ) -> Sequence[Future[Any]]:
        """Pickle `count` calls now, and return their futures. They make one job, unless they join a map's `backlog`."""
        self.check_open()
        futures, backlog = [_Future(self, in_map) for _ in range(count)], backlog or Backlog()
        try:
            calls = pickle()
        except Exception as error:
            self.check_open()
            for future in futures:
                future.set_exception(error)
            return futures
        with self._changed:
            self.check_open()
            self._open.update(zip(futures, calls, strict=True))
            backlog.futures.extend(futures)
            if backlog.chunking:
                backlog.chunking.calls += count
            is_new, self._unsent[backlog] = backlog not in self._unsent, None
            self._last_submit = time.monotonic()
            if is_new and (not self._gathering or len(self._unsent) >= BATCH_SIZE):
                self._changed.notify_all()
        return futures

    def _take(self, future: _Future) -> bool:
        """Take a call out of the tables, and return whether it was still open. A job with none left is removed."""
        with self._changed:
            if not self._open.pop(future, None):
                return False
            if job := self._job_of.pop(future, None):
                job.open -= 1
                if not job.open and self._drop(job):
                    self._to_remove.append(job.id)
                    self._files.delete(job.id)  # A job that starts before it is removed finds no call to make.
            if not self._open:
                self._changed.notify_all()
            return True

    def _drop(self, job: _Job) -> bool:
        """Take a job out of the tables, and return whether it was still there."""
        if not self._sent.pop(job.id, None):
            return False
        job.backlog.jobs_in_queue -= 1
        job.calls = []
        self._changed.notify_all()
        return True

    def _note_progress(self, statuses: dict[str, JobStatus]) -> None:
        with self._changed:
            now = time.monotonic()
            for job_id, status in statuses.items():
                job = self._sent.get(job_id)
                if not job or not (status.state == RUNNING or status.final):
                    continue
                if job.started_at is None:
                    job.started_at = now
                    # The job may hand back its later calls, and then they can still be cancelled.
                    for future in job.futures[:1] if job.backlog.chunking else job.futures:
                        if future in self._open and not future.running():
                            future.set_running_or_notify_cancel()
                if job.backlog.chunking and not job.seen and (status.final or now - job.started_at > SLOW_JOB_SECONDS):
                    job.seen = True
                    job.backlog.chunking.jobs_seen += 1
                    if not status.final:
                        self._changed.notify_all()

    def cancel(self, futures: Iterable[_Future] | None = None) -> None:
        """Cancel those of the calls that have not started. The default is all calls."""
        if self._inherited:
            return
        with self._changed:
            waiting = [future for future in (self._open if futures is None else futures) if not future.running()]
            launched = {job.id for job in map(self._job_of.get, waiting) if job and job.started_at is None}
        if launched:
            with contextlib.suppress(PulsarLikeError):
                self._note_progress(self._manager.status(list(launched)))
        with self._changed:
            taken = [future for future in waiting if not future.running() and self._take(future)]
        for future in taken:
            Future.cancel(future)
            future.set_running_or_notify_cancel()

    def _fail(self, futures: Iterable[_Future], status: JobStatus) -> None:
        for future in futures:
            if self._take(future):
                future.set_exception(JobFailed(status))

    def close(self) -> None:
        """Take no more calls. The threads end when the open ones have."""
        if not self._inherited:
            with self._changed:
                self._closing = True
                self._changed.notify_all()

    def terminate(self, status: JobStatus = TERMINATED) -> None:
        """Close, and fail every open call with `status`."""
        if not self._inherited:
            self.close()
            with self._changed:
                futures = list(self._open)
            self._fail(futures, status)

    def join(self) -> None:
        """Wait until the threads have ended. On one of them, as in a future's callback, that could never be."""
        if not self._inherited and threading.current_thread() not in (self._sender, self._collector):
            self._closed.wait()

    def _room(self) -> int:
        return min(BATCH_SIZE, self._limit - len(self._sent))

    def _next_job(self, backlog: Backlog) -> _Job | None:
        """Take the open calls of one job from a backlog."""
        futures, pieces, files, size = list[_Future](), set[int](), 0, 0
        most = backlog.chunking.size if backlog.chunking else len(backlog.futures)
        while backlog.futures and len(futures) < most:
            if backlog.chunking and (files >= MOST_FILES or size >= MOST_BYTES):
                break
            if call := self._open.get(future := backlog.futures.popleft()):
                new = [piece for piece in call.pieces if id(piece) not in pieces]
                pieces.update(map(id, new))
                if futures:  # What the first call needs is sent in any case, and the others may share it.
                    files, size = files + sum(isinstance(piece, Stored) for piece in new), size + sum(map(len, new))
                futures.append(future)
        if not backlog.futures:
            del self._unsent[backlog]
        if not futures:
            return None
        job = _Job(f"call-{next(self._numbers)}", backlog, futures, [self._open[f] for f in futures], len(futures))
        backlog.jobs_in_queue += 1
        self._job_of.update(dict.fromkeys(futures, job))
        return job

    def _sendable(self) -> Backlog | None:
        return next((backlog for backlog in self._unsent if backlog.may_send), None) if self._room() > 0 else None

    def _next_batch(self) -> dict[str, _Job] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._sendable() or (self._closing and not self._open))
            if self._closing and not self._open:
                return None
            deadline, self._gathering = time.monotonic() + _LONGEST_WAIT_SECONDS, True
            while len(self._unsent) < self._room() and not self._closing:
                pause = min(deadline, self._last_submit + _QUIET_SECONDS) - time.monotonic()
                if pause <= 0:
                    break
                self._changed.wait(pause)
            batch, self._gathering = dict[str, _Job](), False
            while len(batch) < BATCH_SIZE and (backlog := self._sendable()):
                if job := self._next_job(backlog):
                    batch[job.id] = self._sent[job.id] = job
            self._launching, self._launch_began = batch, time.monotonic()
            self._changed.notify_all()
            return batch

    def _streams(self, job_id: str) -> dict[str, str]:
        return {"stdout": self._files.path(f"{job_id}.out"), "stderr": self._files.path(f"{job_id}.err")}

    def _send_all(self) -> None:
        with self._failing_all_on_error():
            while (batch := self._next_batch()) is not None:
                self._send(batch)
                batch = self._launching = {}

    def _spec(self, job: _Job, calls: list[Call]) -> JobSpec:
        limits = job.backlog.chunking.limits if job.backlog.chunking else {}
        return self._files.spec(*self._files.write(job.id, calls, **limits), cwd=calls[0].cwd, **self._streams(job.id))

    def _send(self, batch: dict[str, _Job]) -> None:
        try:
            specs = {job.id: self._spec(job, calls) for job in batch.values() if (calls := job.calls)}
            while specs := {job_id: spec for job_id, spec in specs.items() if job_id in self._sent}:
                try:
                    self._manager.launch(specs)
                    return
                except ScheddFull as error:
                    log.warning("Calls are waiting. %s", error)
        except PulsarLikeError as error:
            status = JobStatus(FAILED, FAILURE_SUBMIT, message=f"The call could not be submitted: {error}")
            for job_id, found in self._manager.status(batch).items():
                if found.state in (SUBMITTING, LOST):  # The others are in the queue, and may be running.
                    self._fail(batch[job_id].futures, status)

    def _remove_jobs(self) -> None:
        job_ids = self._to_remove[:]
        if job_ids:
            self._manager.kill(job_ids)
            del self._to_remove[: len(job_ids)]
            self._ended += job_ids

    def _settle(self, job: _Job, status: JobStatus) -> None:
        """Give the calls of a job that has ended their outcomes. Those that it has not begun are sent again."""
        outcomes = list(Results(status, **self._streams(job.id), count=len(job.futures), echo=True))
        self._files.delete(job.id, f"{job.id}.out", f"{job.id}.err")
        self._ended.append(job.id)
        with self._changed:
            self._drop(job)
            if job.backlog.chunking:
                job.backlog.chunking.measured([each.seconds for each in outcomes if each.seconds is not None])
            pairs = list(zip(job.futures, outcomes, strict=True))
            for future, outcome in reversed(pairs):
                if not outcome.begun and future in self._job_of:
                    del self._job_of[future]
                    job.backlog.futures.appendleft(future)
                    self._unsent[job.backlog] = None
        for future, outcome in pairs:
            if outcome.begun and self._take(future):
                if outcome.error is not None:
                    future.set_exception(outcome.error)
                else:
                    future.set_result(outcome if future.in_map else outcome.value)

    def _collect(self) -> bool:
        """Settle the calls that have ended, and return whether any call has ended or is running."""
        with self._changed:
            skipped = self._launching if time.monotonic() - self._launch_began < _SLOW_LAUNCH_SECONDS else {}
            sent = [job_id for job_id in self._sent if job_id not in skipped]
        statuses = self._manager.status(sent)
        self._note_progress(statuses)
        for job_id, status in statuses.items():
            if status.final and (job := self._sent.get(job_id)):
                self._settle(job, status)
        if not self._launching:  # Only its record keeps a job that was cancelled meanwhile from being launched.
            self._ended = self._workspace.ledger.forget(self._ended)
        return not sent or any(status.final or status.state == RUNNING for status in statuses.values())

    def _watch(self) -> None:
        idle_since, patience, pause = time.monotonic(), IDLE_SECONDS, _POLL_SECONDS
        while True:
            with self._changed:
                if not self._sent:
                    self._changed.wait_for(lambda: self._sent or self._to_remove or (self._closing and not self._open))
                    idle_since = time.monotonic()
                if self._closing and not self._open:
                    return
            time.sleep(pause)
            began = time.thread_time()
            self._remove_jobs()
            if self._collect():
                idle_since, patience = time.monotonic(), IDLE_SECONDS
            elif time.monotonic() - idle_since > patience:
                patience *= 2
                report_idle(lambda: self._manager.why_idle(list(self._sent)).values())
            # Very many calls must not keep a core busy.
            pause = min(1.0, max(_POLL_SECONDS, 5 * (time.thread_time() - began)))

    def _collect_all(self) -> None:
        with contextlib.ExitStack() as closing:
            closing.callback(self._closed.set)
            closing.enter_context(self._failing_all_on_error())
            closing.callback(self._cleaner.join)
            closing.callback(lambda: self._workspace.close(jobs_are_gone=not self._to_remove))
            # The sender may be waiting out an outage for calls that have been cancelled. Closing the manager ends that.
            closing.callback(self._sender.join, 5)
            closing.callback(self._remove_jobs)
            with self._failing_all_on_error():
                self._watch()

    @contextlib.contextmanager
    def _failing_all_on_error(self) -> Iterator[None]:
        """Keep a thread that dies from leaving futures that nobody would settle."""
        try:
            yield
        except BaseException as error:
            log.exception("The executor has stopped")
            self.terminate(JobStatus(FAILED, FAILURE_UNKNOWN, message=f"The executor has stopped: {error!r}"))
