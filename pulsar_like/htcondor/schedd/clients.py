"""Chooses the kind of schedd client, and keeps one client for each route."""

from __future__ import annotations

import contextlib
import threading

from ..core.destination import ScheddRoute
from ..core.errors import ScheddUnreachable, needs_part
from .base import ScheddClient


def connect(route: ScheddRoute) -> ScheddClient:
    """Return a new client for a route. Nothing is sent until it is first used."""
    if route.client == "tools":
        with needs_part("tools", "`htcondor_client: tools`"):
            from .tools import ToolsClient
        return ToolsClient(route)
    with needs_part("bindings", "Any client but `htcondor_client: tools`"):
        from .bindings import BindingsClient
        from .helper import HelperClient, bindings_config, import_bindings
    # The bindings read their configuration once for the whole process, so any other one needs a helper.
    if route.client == "in_process" and route.config == bindings_config():
        return BindingsClient(import_bindings(), route)
    return HelperClient(route)


class Clients:
    """The clients of one engine, made on first use."""

    def __init__(self) -> None:
        self._clients: dict[ScheddRoute, ScheddClient] = {}
        self._lock = threading.Lock()
        self._closed = False

    def connect(self, route: ScheddRoute) -> ScheddClient:
        return connect(route)

    def __getitem__(self, route: ScheddRoute) -> ScheddClient:
        with self._lock:
            if self._closed:
                raise ScheddUnreachable("The connection to the pool has been shut down")
            if route not in self._clients:
                self._clients[route] = self.connect(route)
            return self._clients[route]

    def close(self) -> None:
        """Close every client, even if one of them raises."""
        with self._lock, contextlib.ExitStack() as closing:
            self._closed = True
            while self._clients:
                closing.callback(self._clients.popitem()[1].close)
