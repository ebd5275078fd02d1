"""Logs a message once, however often its cause recurs."""

from __future__ import annotations

import logging
import threading

_MOST_REMEMBERED = 1000


class LogOnce:
    """Logs each distinct message once, until `clear` says that the trouble is over."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._seen: dict[str, None] = {}
        self._lock = threading.Lock()

    def warning(self, message: str, exc_info: BaseException | None = None) -> None:
        with self._lock:
            if message in self._seen:
                return
            self._seen[message] = None
            if len(self._seen) > _MOST_REMEMBERED:
                del self._seen[next(iter(self._seen))]
        self._logger.warning("%s", message, exc_info=exc_info)

    def clear(self) -> None:
        with self._lock:
            self._seen.clear()
