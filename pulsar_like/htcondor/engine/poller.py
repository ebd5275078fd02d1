"""A background loop for the work that needs one schedd, so that a stalled schedd holds up nothing else.

A poller runs rounds of its `work` on a thread that exists only while there is work. A round begins when one is
requested. If `work` reports that it has more to do, another round follows by itself after a growing pause.
"""

from __future__ import annotations

import logging
import math
import threading
from typing import Callable

from ..core.errors import PulsarLikeError, ScheddError
from ..core.log_once import LogOnce
from ..core.retrying import Backoff, Timer, backoff_delay

log = logging.getLogger(__name__)

IDLE, DUE, RUNNING, RUNNING_AND_DUE = "idle", "due", "running", "running, and due again"
BACKING_OFF, STOPPED = "backing off", "stopped"

#: The next state for each state and event. Any other event changes nothing, but that "stop" always leads to STOPPED.
TRANSITIONS = {
    IDLE: {"request": DUE},
    DUE: {"begin": RUNNING},
    RUNNING: {"request": RUNNING_AND_DUE, "succeed": IDLE, "fail": BACKING_OFF},
    RUNNING_AND_DUE: {"succeed": DUE, "fail": DUE},
    BACKING_OFF: {"request": DUE},
    STOPPED: {},
}


class ScheddPoller:
    """Runs `work` in rounds. `has_more` says whether to go on without a request.

    A round fails if `work` raises. The warning then begins with `about()`, which names the jobs and the schedd.
    """

    def __init__(
        self,
        about: Callable[[], str],
        work: Callable[[], None],
        has_more: Callable[[], bool],
        clock: Callable[[], float],
        timer: Timer,
    ) -> None:
        self.state = IDLE
        #: Why the last round failed, if it did.
        self.error: PulsarLikeError | None = None
        self._about, self._work, self._has_more, self._clock, self._timer = about, work, has_more, clock, timer
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._warnings = LogOnce(log)
        self._rounds = self._failures_in_a_row = self._unrequested_rounds = 0
        self._retry_at = -math.inf

    def _apply(self, event: str) -> None:
        self.state = STOPPED if event == "stop" else TRANSITIONS[self.state].get(event, self.state)
        self._changed.notify_all()

    def request(self, urgent: bool = False) -> int:
        """Have a round run, unless it is not `urgent` and the last one failed only a moment ago.

        Return the number of that round for `wait`, or 0 if the schedd is failing or slow and not worth waiting for.
        """
        with self._changed:
            # After a fork, the thread that was running a round is gone.
            if self._thread and not self._thread.is_alive():
                self._thread, self.state = None, STOPPED if self.state == STOPPED else IDLE
            busy = self.state in (RUNNING, RUNNING_AND_DUE)
            if self.state == STOPPED:
                return 0
            if not urgent and (busy or self._clock() < self._retry_at):
                if self._has_more():  # The thread has ended if the failed round left nothing to do.
                    self._start_thread()
                return 0
            number = 0 if self.error else self._rounds + 1 + busy
            self._unrequested_rounds = 0
            self._apply("request")
            self._start_thread()
        if not self._timer.threads:
            self._run_round()
        return number

    def _start_thread(self) -> None:
        if self._timer.threads and not self._thread:
            thread = threading.Thread(target=self._run, name="pulsar_like poller", daemon=True)
            thread.start()
            self._thread = thread

    def wait(self, number: int, timeout: float) -> None:
        """Wait until the round of this number is over."""
        with self._changed:
            self._changed.wait_for(lambda: self._rounds >= number or self.state == STOPPED, self._waitable(timeout))

    def run_once(self, timeout: float) -> None:
        """Have a round run that begins after this call, and wait for it even if the last one failed."""
        with self._changed:
            number = self._rounds + 1 + (self.state in (RUNNING, RUNNING_AND_DUE))
        self.request(urgent=True)
        self.wait(number, timeout)

    def run_until(self, done: Callable[[], bool], timeout: float) -> None:
        """Have rounds run until `done()`, a failed round or the timeout. Earlier failures do not count."""
        with self._changed:
            first = self._rounds + 1 + (self.state in (RUNNING, RUNNING_AND_DUE))

        def over() -> bool:
            return done() or self.state == STOPPED or (self.error is not None and self._rounds >= first)

        backoff = Backoff(timeout, timer=self._timer)
        while not over():
            self.request(urgent=True)
            with self._changed:
                if self._changed.wait_for(over, self._waitable(timeout)) or self._timer.threads:
                    return
            if not backoff.pause():
                return

    def _waitable(self, timeout: float) -> float:
        return min(max(timeout, 0), threading.TIMEOUT_MAX) if self._timer.threads else 0

    def stop(self) -> None:
        with self._changed:
            self._apply("stop")

    def _run(self) -> None:
        took = 0.0
        while True:
            with self._changed:
                if self.state in (IDLE, BACKING_OFF) and self._has_more():
                    # A schedd that is busy removing thousands of jobs is not helped by listing them over and over.
                    pause = backoff_delay(self._unrequested_rounds // 2, 0.05, 30.0 if self.error else 5.0)
                    self._changed.wait_for(lambda: self.state in (DUE, STOPPED), max(pause, min(took, 2.0)))
                    self._unrequested_rounds += 1
                    self._apply("request")
                if self.state != DUE:
                    self._thread = None
                    return
            began = self._timer.monotonic()
            self._run_round()
            took = self._timer.monotonic() - began

    def _run_round(self) -> None:
        with self._changed:
            if self.state != DUE:
                return
            self._apply("begin")
        error: PulsarLikeError | None = None
        unexpected = None
        try:
            self._work()
        except PulsarLikeError as caught:
            error = caught
        except Exception as caught:
            error, unexpected = ScheddError(repr(caught)), caught
        if not error:
            self._warnings.clear()
        elif self.state != STOPPED:
            self._warnings.warning(f"{self._about()}. {str(error).rstrip('.')}. This is tried again.", unexpected)
        with self._changed:
            self.error, self._rounds = error, self._rounds + 1
            self._retry_at = self._clock() + backoff_delay(self._failures_in_a_row, 1, 30) if error else -math.inf
            self._failures_in_a_row = self._failures_in_a_row + 1 if error else 0
            self._apply("fail" if error else "succeed")
