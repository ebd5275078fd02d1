"""Takes an executor's calls to a manager, and their outcomes to their futures.

One thread sends, so that a slow schedd delays no result. Another collects outcomes and removes cancelled jobs. A call
is in `_open` until its future is settled, and whoever takes it out of `_open` is the one to settle it.
"""

import contextlib
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from ..htcondor import (
    CANCELLED,
    FAILED,
    FAILURE_SUBMIT,
    FAILURE_UNKNOWN,
    RUNNING,
    JobStatus,
    PulsarLikeError,
    ScheddFull,
)
from .calls import CallFiles, read_result
from .errors import JobFailed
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


class _Call(Future[Any]):
    def __init__(self, dispatcher: "Dispatcher", job_id: str) -> None:
        super().__init__()
        self.job_id = job_id
        self._dispatcher = dispatcher

    def cancel(self) -> bool:
        self._dispatcher.cancel([self])
        return self.cancelled()


class Dispatcher:
    """Runs the calls of one executor, with at most `limit` of them in the queue."""

    def __init__(self, workspace: Workspace, files: CallFiles, limit: int) -> None:
        self._workspace, self._manager, self._files, self._limit = workspace, workspace.manager, files, limit
        self._process = os.getpid()
        self._numbers = itertools.count()
        self._changed = threading.Condition()
        self._open: dict[str, _Call] = {}
        #: The open calls that the sender has not taken yet, and those that it has.
        self._unsent: dict[str, _Call] = {}
        self._sent: dict[str, _Call] = {}
        #: The batch that is being launched, and since when.
        self._launching: dict[str, _Call] = {}
        self._launch_began = 0.0
        self._to_remove: list[str] = []
        self._last_submit = 0.0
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

    def _check_open(self) -> None:
        if self._inherited:
            raise RuntimeError("An executor cannot be used after a fork: create another in this process")
        if self._closing:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def submit(self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Future[Any]:
        self._check_open()
        call = _Call(self, f"call-{next(self._numbers)}")
        try:
            self._files.write(call.job_id, function, arguments, keywords)
        except Exception as error:
            self._check_open()
            self._delete(call.job_id)
            call.set_exception(error)
            return call
        with self._changed:
            self._check_open()
            self._open[call.job_id] = self._unsent[call.job_id] = call
            self._last_submit = time.monotonic()
            if len(self._unsent) in (1, BATCH_SIZE):
                self._changed.notify_all()
        return call

    def _delete(self, *names: str) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                os.unlink(self._files.path(name))

    def _take(self, call: _Call, remove_job: bool) -> bool:
        """Take a call out of the tables, and return whether it was still open."""
        with self._changed:
            if not self._open.pop(call.job_id, None):
                return False
            self._sent.pop(call.job_id, None)
            if not self._unsent.pop(call.job_id, None) and remove_job:
                self._to_remove.append(call.job_id)
            self._changed.notify_all()
            return True

    def _mark_started(self, statuses: dict[str, JobStatus]) -> None:
        with self._changed:
            for job_id, status in statuses.items():
                if status.state == RUNNING or status.final:
                    call = self._open.get(job_id)
                    if call and not call.running():
                        call.set_running_or_notify_cancel()

    def cancel(self, calls: Iterable[_Call] | None = None) -> None:
        """Cancel those of the calls that have not started. The default is all calls."""
        if self._inherited:
            return
        with self._changed:
            waiting = [call for call in (self._open.values() if calls is None else calls) if not call.running()]
            launched = [call.job_id for call in waiting if call.job_id in self._sent]
        if launched:
            with contextlib.suppress(PulsarLikeError):
                self._mark_started(self._manager.status(launched))
        with self._changed:
            taken = [call for call in waiting if not call.running() and self._take(call, remove_job=True)]
        # A job that starts before it is removed finds no call to make.
        self._delete(*(call.job_id for call in taken))
        for call in taken:
            Future.cancel(call)
            call.set_running_or_notify_cancel()

    def _fail(self, calls: Iterable[_Call], status: JobStatus) -> None:
        for call in calls:
            if self._take(call, remove_job=True):
                self._delete(call.job_id)
                call.set_exception(JobFailed(status))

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
                calls = list(self._open.values())
            self._fail(calls, status)

    def join(self) -> None:
        """Wait until the threads have ended. On one of them, as in a future's callback, that could never be."""
        if not self._inherited and threading.current_thread() not in (self._sender, self._collector):
            self._closed.wait()

    def _room(self) -> int:
        return min(BATCH_SIZE, self._limit - len(self._sent))

    def _next_batch(self) -> dict[str, _Call] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._room() > 0 if self._unsent else self._closing)
            if not self._unsent:
                return None
            deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
            while len(self._unsent) < self._room() and not self._closing:
                pause = min(deadline, self._last_submit + _QUIET_SECONDS) - time.monotonic()
                if pause <= 0:
                    break
                self._changed.wait(pause)
            batch = {job_id: self._unsent.pop(job_id) for job_id in list(itertools.islice(self._unsent, self._room()))}
            self._sent.update(batch)
            self._launching, self._launch_began = batch, time.monotonic()
            self._changed.notify_all()
            return batch

    def _streams(self, job_id: str) -> dict[str, str]:
        return {"stdout": self._files.path(f"{job_id}.out"), "stderr": self._files.path(f"{job_id}.err")}

    def _send_all(self) -> None:
        with self._failing_all_on_error():
            while (batch := self._next_batch()) is not None:
                self._send(batch)
                self._launching = {}

    def _send(self, batch: dict[str, _Call]) -> None:
        while job_ids := [job_id for job_id in batch if job_id in self._open]:
            try:
                self._manager.launch({job_id: self._files.spec(job_id, **self._streams(job_id)) for job_id in job_ids})
                return
            except ScheddFull as error:
                log.warning("Calls are waiting. %s", error)
            except PulsarLikeError as error:
                message = f"The call could not be submitted: {error}"
                self._fail(batch.values(), JobStatus(FAILED, FAILURE_SUBMIT, message=message))

    def _remove_jobs(self) -> None:
        job_ids = self._to_remove[:]
        if job_ids:
            self._manager.kill(job_ids)
            del self._to_remove[: len(job_ids)]

    def _collect(self) -> bool:
        """Settle the calls that have ended, and return whether any call has ended or is running."""
        with self._changed:
            skipped = self._launching if time.monotonic() - self._launch_began < _SLOW_LAUNCH_SECONDS else {}
            sent = {job_id: call for job_id, call in self._sent.items() if job_id not in skipped}
        statuses = self._manager.status(list(sent))
        self._mark_started(statuses)
        for job_id, status in statuses.items():
            if status.final:
                value, error = read_result(status, **self._streams(job_id), echo=True)
                self._delete(job_id, f"{job_id}.out", f"{job_id}.err")
                if not self._take(sent[job_id], remove_job=False):
                    continue
                if error is None:
                    sent[job_id].set_result(value)
                else:
                    sent[job_id].set_exception(error)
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
