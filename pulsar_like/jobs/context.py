"""What all the jobs of one client share."""

import contextlib
import json
import os
import threading
from collections.abc import Mapping
from typing import Any

from ..htcondor import PulsarLikeError
from ..managers import ManagerConfig, ManagerInterface
from ..stores.base import Store
from .claims import Claims
from .feed import Feed

_LAUNCHES_AT_ONCE = 4


class Context:
    def __init__(self, store: Store, home: str) -> None:
        self.store = store
        self.home = home
        self.feed = Feed(store)
        self.claims = Claims(store)
        self.closed = threading.Event()
        #: For each manager, bounds the launches in progress however many jobs are being submitted.
        self.turns: dict[ManagerInterface, threading.Semaphore] = {}
        self._managers: dict[str, ManagerInterface] = {}
        self._lock = threading.Lock()

    def check_open(self) -> None:
        if self.closed.is_set():
            raise PulsarLikeError("The client has been closed")

    def build(self, config: ManagerConfig) -> tuple[dict[str, Any], ManagerInterface]:
        """A configuration's manager, and the JSON data from which `manager` gives the same one in any process."""
        config = config.resolved()
        with self._lock:
            self.check_open()
            manager = config.build(self.feed, os.path.join(self.home, "managers", config.name))
            self.turns[manager] = threading.Semaphore(_LAUNCHES_AT_ONCE)
            key = _key({"name": config.name, "type": config.type, "settings": manager.settings})
            return json.loads(key), self._managers.setdefault(key, manager)

    def manager(self, described: Mapping[str, Any]) -> ManagerInterface:
        key = _key(described)
        if key not in self._managers:
            self._managers.setdefault(key, self.build(ManagerConfig(**described))[1])
        return self._managers[key]

    def shut_down_managers(self) -> None:
        """All of them, even if one raises."""
        with self._lock, contextlib.ExitStack() as closing:
            for manager in self.turns:
                closing.callback(manager.shutdown)


def _key(described: Mapping[str, Any]) -> str:
    return json.dumps(described, sort_keys=True, default=str)
