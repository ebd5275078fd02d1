"""Runs queued calls on a limited number of threads."""

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

log = logging.getLogger(__name__)


class Workers:
    """Unlike a ThreadPoolExecutor, this takes work after the main thread has ended, and the process waits for it."""

    def __init__(self, limit: int, name: str) -> None:
        self._limit, self._name = limit, name
        self._lock = threading.Lock()
        self._calls: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._threads: list[threading.Thread] = []
        self._working = 0

    def submit(self, function: Callable[..., object], *arguments: Any) -> None:
        """The call is always made. If the process can have no thread for it, it is made in the caller's."""
        with self._lock:
            if self._working < self._limit:
                with contextlib.suppress(RuntimeError):
                    thread = threading.Thread(target=self._work, name=self._name, daemon=False)
                    thread.start()
                    self._working += 1
                    self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            if self._working:
                self._calls.append((function, arguments))
                return
        function(*arguments)

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._calls:
                    self._working -= 1
                    return
                function, arguments = self._calls.popleft()
            try:
                function(*arguments)
            except Exception:
                log.exception("A call on the thread %r failed", self._name)

    def shutdown(self) -> None:
        """Wait until every call has been made."""
        for thread in self._threads:
            thread.join()
