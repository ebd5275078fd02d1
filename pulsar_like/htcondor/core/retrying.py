"""Provides the clock, and repeats a call through an outage."""

from __future__ import annotations

import random
import threading
import time
from typing import Callable, TypeVar

from .errors import StoreUnavailable

T = TypeVar("T")


class Timer:
    """The source of the time and of every pause. A test replaces it to make time pass at once."""

    #: If this is False, an engine starts no thread: it does its background work inside the caller's calls.
    threads = True

    def now(self) -> float:
        """The seconds since the epoch."""
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def wait(self, event: threading.Event, seconds: float | None = None) -> None:
        """Wait until another thread sets the event, or for so many seconds at most."""
        event.wait(seconds)

    def monotonic(self) -> float:
        return time.monotonic() if self.threads else self.now()


SYSTEM_TIMER = Timer()


class Backoff:
    """Makes pauses that double in length, for `patience` seconds from the first one or until `stop` is set."""

    def __init__(self, patience: float, stop: threading.Event | None = None, timer: Timer = SYSTEM_TIMER) -> None:
        self._patience = patience
        self._stop = stop
        self._timer = timer
        self._deadline: float | None = None
        self._pauses = 0
        self._was_hopeful = False

    def renew(self) -> None:
        """Let the patience begin again with the next pause."""
        self._deadline = None

    def renew_while(self, hopeful: bool) -> None:
        """Renew the patience if there is hope, or was at the last look. What we waited for may just have happened."""
        if hopeful or self._was_hopeful:
            self.renew()
        self._was_hopeful = hopeful

    def pause(self) -> bool:
        """Wait before the next try. Return False if it is time to give up."""
        timer, now = self._timer, self._timer.monotonic()
        if self._deadline is None:
            self._deadline = now + self._patience
        if now >= self._deadline:
            return False
        delay = backoff_delay(self._pauses, 0.1, 5.0) * (random.uniform(0.75, 1.25) if timer.threads else 1)
        delay, self._pauses = min(delay, self._deadline - now), self._pauses + 1
        if self._stop and timer.threads:
            return not self._stop.wait(delay)
        timer.sleep(delay)
        return not (self._stop and self._stop.is_set())


def backoff_delay(count: int, first: float, longest: float) -> float:
    """The length of a pause that follows `count` earlier ones."""
    return min(first * 2.0 ** min(count, 30), longest)


def retry_store(call: Callable[[], T], patience: float, timer: Timer = SYSTEM_TIMER) -> T:
    """Repeat an operation on a store while it raises StoreUnavailable, for at most `patience` seconds."""
    backoff = Backoff(patience, timer=timer)
    while True:
        try:
            return call()
        except StoreUnavailable:
            if not backoff.pause():
                raise
