"""A clock that a test controls."""

from __future__ import annotations

import time
from typing import Callable

from ..core.retrying import Timer


class FakeTimer(Timer):
    """Time passes only when somebody sleeps, and then at once. An engine on this timer starts no thread."""

    threads = False

    def __init__(self, start: float | None = None) -> None:
        self._now = time.time() if start is None else start
        #: Each of these is called whenever time has passed.
        self.listeners: list[Callable[[], None]] = []

    def now(self) -> float:
        return self._now

    def sleep(self, seconds: float) -> None:
        self._now += max(0.0, seconds)
        for listener in self.listeners:
            listener()
