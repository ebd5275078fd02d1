"""Waiting out an outage."""

from __future__ import annotations

import random
import threading
import time
from typing import Callable, TypeVar

from .errors import StoreUnavailable

T = TypeVar("T")


class Backoff:
    """Pauses that double, for `patience` seconds from the first one or until `stop` is set."""

    def __init__(self, patience: float, stop: threading.Event | None = None) -> None:
        self._patience = patience
        self._stop = stop
        self._deadline: float | None = None
        self._delay = 0.1

    def pause(self) -> bool:
        """Wait before the next try. False means that it is time to give up."""
        now = time.monotonic()
        if self._deadline is None:
            self._deadline = now + self._patience
        if now >= self._deadline:
            return False
        delay = min(self._delay * random.uniform(0.75, 1.25), self._deadline - now)
        self._delay = min(self._delay * 2, 5.0)
        return not (self._stop or threading.Event()).wait(delay)


def retry_store(call: Callable[[], T], patience: float) -> T:
    """Repeat a store's operation until it is answered."""
    backoff = Backoff(patience)
    while True:
        try:
            return call()
        except StoreUnavailable:
            if not backoff.pause():
                raise
