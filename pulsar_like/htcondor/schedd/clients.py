"""Chooses the kind of schedd client, and keeps one client for each pool."""

from __future__ import annotations

import contextlib
import threading

from ..core.destination import Pool
from ..core.errors import ConfigurationError, ScheddUnreachable
from .base import ScheddClient
from .tools import ToolsClient


def connect(pool: Pool) -> ScheddClient:
    """Return a new client for a destination's pool. Nothing is sent until it is first used."""
    if pool.client == "tools":
        return ToolsClient(pool)
    try:
        from .bindings import BindingsClient
        from .helper import HelperClient, bindings_config, import_bindings
    except ModuleNotFoundError:
        raise ConfigurationError(
            "This copy was vendored without the bindings. Set `htcondor_client: tools`, or vendor it `--with bindings`."
        ) from None
    # The bindings read their configuration once for the whole process, so any other one needs a helper.
    if pool.client == "in_process" and pool.config == bindings_config():
        return BindingsClient(import_bindings(), pool)
    return HelperClient(pool)


class Clients:
    """The clients of one engine, made on first use."""

    def __init__(self) -> None:
        self._clients: dict[Pool, ScheddClient] = {}
        self._lock = threading.Lock()
        self._closed = False

    def connect(self, pool: Pool) -> ScheddClient:
        return connect(pool)

    def __getitem__(self, pool: Pool) -> ScheddClient:
        with self._lock:
            if self._closed:
                raise ScheddUnreachable("The connection to the pool has been shut down")
            if pool not in self._clients:
                self._clients[pool] = self.connect(pool)
            return self._clients[pool]

    def close(self) -> None:
        """Close every client, even if one of them raises."""
        with self._lock, contextlib.ExitStack() as closing:
            self._closed = True
            while self._clients:
                closing.callback(self._clients.popitem()[1].close)
