"""Runs background work. Each schedd has one worker with a queue of tasks, so a stalled schedd holds up no other.

A task is one kind of work for one schedd, such as its removals. It is done in rounds. A round is queued when somebody
requests one, and again after a growing pause for as long as the task has more to do.
"""

from __future__ import annotations

import concurrent.futures
import logging
import math
import threading
from concurrent.futures import Future
from typing import Any, Callable, Collection, Hashable

from ..core.errors import PulsarLikeError, ScheddError, ScheddUnreachable
from ..core.log_once import LogOnce
from ..core.retrying import Timer, backoff_delay

log = logging.getLogger(__name__)
_SHUT_DOWN = "The connection to the pool has been shut down."


class Task:
    """Calls `work` in rounds. If that raises, the round has failed, and a warning begins with `about()`."""

    def __init__(
        self, worker: _Worker, work: Callable[[], Any], about: Callable[[], str], has_more: Callable[[], bool]
    ) -> None:
        self.work, self.about, self.has_more = work, about, has_more
        #: Why the last round failed, if it did.
        self.error: PulsarLikeError | None = None
        #: Before this time only an urgent round begins.
        self.rests_until = -math.inf
        #: The pauses grow with this number. Whoever sees progress may set it to 0.
        self.rounds_in_vain = 0
        self.warnings = LogOnce(log)
        self._worker = worker

    @property
    def is_busy(self) -> bool:
        """Whether a round is under way or queued."""
        return self._worker.has(self)

    def request(self, urgent: bool = False) -> Future[Any]:
        """Queue a round, unless one is queued, and return it. It gives the result of `work`, or its error."""
        return self._worker.queue(self, urgent)


class _Worker:
    """Runs the queued rounds one after another, on a thread that exists only while there are any."""

    def __init__(self, timer: Timer, stopped: threading.Event) -> None:
        self._timer, self._stopped = timer, stopped
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        #: The next round of each task, and the time at which it is due.
        self._queued: dict[Task, tuple[Future[Any], float]] = {}
        self._running: dict[Task, Future[Any]] = {}

    def has(self, task: Task) -> bool:
        with self._changed:
            self._keep_thread()
            return task in self._queued or task in self._running

    def queue(self, task: Task, urgent: bool) -> Future[Any]:
        with self._changed:
            future, due_at = self._queued.get(task) or (Future(), max(self._timer.monotonic(), task.rests_until))
            if self._stopped.is_set():
                future = Future()
                future.set_exception(ScheddUnreachable(_SHUT_DOWN))
                return future
            if urgent:
                due_at, task.rounds_in_vain = min(due_at, self._timer.monotonic()), 0
            self._queued[task] = future, due_at
            self._keep_thread()
            self._changed.notify()
        if not self._timer.threads:
            self.run_due()
        return future

    def _keep_thread(self) -> None:
        """Start a thread if one is needed. A forked process has lost the one that was at work."""
        if self._timer.threads and not (self._thread and self._thread.is_alive()):
            self._running.clear()
            if self._queued:
                self._thread = threading.Thread(target=self._run, name="pulsar_like worker", daemon=True)
                self._thread.start()

    def _run(self) -> None:
        while True:
            self.run_due()
            with self._changed:
                if not self._queued:
                    self._thread = None
                    return
                self._changed.wait(max(0, min(due_at for _, due_at in self._queued.values()) - self._timer.monotonic()))

    def run_due(self) -> None:
        """Run one round of each task that is due, the earliest first."""
        done: set[Task] = set()
        while True:
            with self._changed:
                began = self._timer.monotonic()
                due = [task for task, (_, due_at) in self._queued.items() if due_at <= began and task not in done]
                if self._running or not due:
                    return
                task = min(due, key=lambda one: self._queued[one][1])
                self._running[task], _ = self._queued.pop(task)
            done.add(task)
            self._run_round(task, began)

    def _run_round(self, task: Task, began: float) -> None:
        result = None
        error: PulsarLikeError | None = ScheddError("The work was interrupted")
        try:
            result, error = task.work(), None
            task.warnings.clear()
        except Exception as caught:
            error = caught if isinstance(caught, PulsarLikeError) else ScheddError(repr(caught))
            if not self._stopped.is_set():
                message = f"{task.about()}. {str(error).rstrip('.')}. This is tried again."
                task.warnings.warning(message, None if error is caught else caught)
        finally:
            with self._changed:
                self._end_round(task, began, result, error)

    def _end_round(self, task: Task, began: float, result: Any, error: PulsarLikeError | None) -> None:
        future = self._running.pop(task, None)
        if future is None:  # `stop` has ended it.
            return
        now, has_more = self._timer.monotonic(), task.has_more()
        if error or (has_more and self._timer.threads):  # Without threads, the callers set the pace.
            pause = backoff_delay(task.rounds_in_vain // 2, 0.05, 30.0 if error else 5.0)
            # A schedd that is busy removing thousands of jobs is not helped by listing them over and over.
            task.rests_until = now + max(pause, min((now - began) / 2, 1.0))
            task.rounds_in_vain += 1
        else:
            task.rests_until, task.rounds_in_vain = now, 0
        if has_more and task not in self._queued:
            self._queued[task] = Future(), task.rests_until
        task.error = error
        if error:
            future.set_exception(error)
        else:
            future.set_result(result)

    def stop(self) -> None:
        with self._changed:
            for future in (*self._running.values(), *(future for future, _ in self._queued.values())):
                future.set_exception(ScheddUnreachable(_SHUT_DOWN))
            self._running.clear()
            self._queued.clear()
            self._changed.notify()


class ScheddWorkers:
    """The workers of one engine, and their tasks."""

    def __init__(self, timer: Timer) -> None:
        self.timer = timer
        self._stopped = threading.Event()
        self._workers: dict[Hashable, _Worker] = {}
        self._tasks: dict[Hashable, Task] = {}

    def task(
        self,
        worker: Hashable,
        work: Callable[[Any], Any],
        subject: Hashable,
        about: Callable[[Any], str],
        has_more: Callable[[Any], bool] = lambda _: False,
    ) -> Task:
        """Return the one task that does `work` for `subject`, which is the argument of all three functions."""
        if (work, subject) not in self._tasks:
            runner = self._workers.setdefault(worker, _Worker(self.timer, self._stopped))
            task = Task(runner, lambda: work(subject), lambda: about(subject), lambda: has_more(subject))
            self._tasks.setdefault((work, subject), task)
        return self._tasks[work, subject]

    def wait(self, rounds: Collection[Future[Any]], timeout: float) -> None:
        """Wait until these rounds are over. Without threads, they have already run if they could."""
        if rounds and self.timer.threads:
            concurrent.futures.wait(rounds, min(max(timeout, 0), threading.TIMEOUT_MAX))

    def catch_up(self) -> None:
        """Where there are no threads, run the rounds that have become due."""
        if not self.timer.threads:
            for worker in list(self._workers.values()):
                worker.run_due()

    def stop(self) -> None:
        self._stopped.set()
        for worker in list(self._workers.values()):
            worker.stop()
