"""A background loop for the work that needs one schedd, so that a stalled schedd holds up nothing else.

A poller runs rounds of its `work` on a thread that exists only while there is work. A round begins when one is
requested. If `work` reports that it has more to do, another round follows by itself after a growing pause.
"""

from __future__ import annotations

import functools
import logging
import math
import threading
from typing import Callable, Generic, Hashable, TypeVar

from ..core.errors import PulsarLikeError, ScheddError
from ..core.log_once import LogOnce
from ..core.retrying import Timer, backoff_delay

log = logging.getLogger(__name__)
Place = TypeVar("Place", bound=Hashable)
Key = TypeVar("Key")
Item = TypeVar("Item")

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
        timer: Timer,
    ) -> None:
        self.state = IDLE
        #: Why the last round failed, if it did.
        self.error: PulsarLikeError | None = None
        self._about, self._work, self._has_more, self._timer = about, work, has_more, timer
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
            busy = self.busy
            if self.state == STOPPED:
                return 0
            if not urgent and (busy or self._timer.now() < self._retry_at):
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

    @property
    def busy(self) -> bool:
        return self.state in (RUNNING, RUNNING_AND_DUE)

    def finish_round(self, timeout: float) -> None:
        """Wait for the round that is under way, if there is one."""
        with self._changed:
            number = self._rounds + self.busy
        self.wait(number, timeout)

    def run_once(self, timeout: float) -> None:
        """Have a round run that begins after this call, and wait for it even if the last one failed."""
        with self._changed:
            number = self._rounds + 1 + self.busy
        self.request(urgent=True)
        self.wait(number, timeout)

    def run_until(self, done: Callable[[], bool], time_left: Callable[[], float]) -> None:
        """Have rounds run until `done()`, a failed round, or no time is left. Earlier failures do not count."""
        with self._changed:
            first = self._rounds + 1 + self.busy

        def over() -> bool:
            return done() or self.state == STOPPED or (self.error is not None and self._rounds >= first)

        if not over():
            self.request(urgent=True)
        pauses = 0
        while not over() and time_left() > 0:
            if self._timer.threads:
                with self._changed:
                    if not over():
                        self._changed.wait(self._waitable(time_left()))
            else:
                self._timer.sleep(min(backoff_delay(pauses, 0.1, 5.0), max(time_left(), 0.001)))
                pauses += 1
                self.request(urgent=True)

    def note_progress(self) -> None:
        """Begin again with short pauses between the rounds that nobody requests."""
        self._unrequested_rounds = 0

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
                    self._changed.wait_for(lambda: self.state in (DUE, STOPPED), max(pause, min(took / 2, 1.0)))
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
            self._retry_at = self._timer.now() + backoff_delay(self._failures_in_a_row, 1, 30) if error else -math.inf
            self._failures_in_a_row = self._failures_in_a_row + 1 if error else 0
            self._apply("fail" if error else "succeed")


class Backlog(Generic[Place, Key, Item]):
    """Items that wait for a schedd, kept by the place that they wait for. Each place has a poller to work them off."""

    def __init__(self, timer: Timer) -> None:
        self._timer = timer
        self._lock = threading.Lock()
        self._stopped = False
        self._waiting: dict[Place, dict[Key, Item]] = {}
        self._pollers: dict[Place, ScheddPoller] = {}

    def __len__(self) -> int:
        return sum(map(len, list(self._waiting.values())))

    def _round(self, place: Place) -> None:
        """Work on the items of one place, and delete those that are done."""
        raise NotImplementedError

    def _describe(self, place: Place) -> str:
        """Return the words with which the warning about a failed round begins."""
        raise NotImplementedError

    def _items_of(self, place: Place) -> dict[Key, Item]:
        """Return the items of a place, which gets its poller if it is new. The caller holds the lock."""
        if place not in self._waiting:
            items = self._waiting[place] = {}
            about, work = functools.partial(self._describe, place), functools.partial(self._round, place)
            self._pollers[place] = ScheddPoller(about, work, lambda: bool(items), self._timer)
            if self._stopped:
                self._pollers[place].stop()
        return self._waiting[place]

    def stop(self) -> None:
        self._stopped = True
        for poller in list(self._pollers.values()):
            poller.stop()
