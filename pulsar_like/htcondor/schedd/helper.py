"""The default schedd client: the bindings in a child process, so that a stalled schedd cannot freeze this one."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import json
import math
import os
import select
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from typing import Any, Hashable, Iterator, Sequence

from ..core import errors
from ..core.destination import ScheddRoute
from ..core.errors import ConfigurationError, HistoryIncomplete, ScheddError, ScheddUnreachable
from ..core.settings import ambient_config
from .base import NAME_SECONDS, Ad, ScheddClient, client_environment
from .child_process import ChildProcess
from .messages import submit_warnings

# Loads the shared module under a name of its own, so it works in any copy and runs no __init__ of the host's.
_BOOT = (
    "import sys; here, *path = sys.argv[1:]; sys.path[:] = path;"
    "sys.modules['_shared'] = package = type(sys)('_shared'); package.__path__ = [here];"
    "from _shared.schedd.helper_process import main; main()"
)
_START_SECONDS = 60.0
#: Files are sent and fetched by helpers of their own, of which a schedd has at most this many.
_MOST_TRANSFER_HELPERS = 8
_SHUT_DOWN = "The connection to the pool has been shut down"
_client_numbers = itertools.count()
_import_lock = threading.Lock()
_imported_config: str | None = None


class _Helper:
    """One child process. It is replaced after any failure."""

    def __init__(self, config: str) -> None:
        here = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
        self.environment = client_environment(config)
        self.ready = False
        self._output = tempfile.TemporaryFile()
        self._child = ChildProcess(
            [sys.executable, "-c", _BOOT, here, *(os.path.abspath(path) for path in sys.path if path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env=self.environment,
            cwd="/",
            bufsize=0,
        )
        self.process = self._child.process
        assert self.process.stdin and self.process.stdout
        self._pipes = self.process.stdin, self.process.stdout
        os.set_blocking(self.process.stdin.fileno(), False)

    @staticmethod
    def _wait(pipe: Any, event: int, deadline: float) -> None:
        poller = select.poll()  # select() fails on descriptors above 1023
        poller.register(pipe, event)
        if not poller.poll(min(max(0.0, deadline - time.monotonic()) * 1000, 2**31 - 1)):
            raise TimeoutError

    def send(self, request: Sequence[Any], deadline: float) -> None:
        data = memoryview(json.dumps(request).encode() + b"\n")
        while data:
            self._wait(self._pipes[0], select.POLLOUT, deadline)
            data = data[self._pipes[0].write(data) or 0 :]

    def receive(self, deadline: float) -> tuple[str, Any, list[str]]:
        data = bytearray()
        while not data.endswith(b"\n"):
            self._wait(self._pipes[1], select.POLLIN, deadline)
            piece = self._pipes[1].read(65536)
            if not piece:
                raise BrokenPipeError
            data += piece
        kind, value, warnings = json.loads(data)
        return kind, value, warnings

    def await_start(self, config: str) -> None:
        try:
            kind, problem, _ = self.receive(time.monotonic() + _START_SECONDS)
        except BrokenPipeError:
            if self.process.wait() < 0:
                raise
            # A syntax error in the configuration makes the bindings exit.
            raise ConfigurationError(
                f"HTCondor cannot load its configuration ({config}): {self.last_words()}"
            ) from None
        if kind != "ok":
            raise ConfigurationError(problem)
        self.ready = True

    def last_words(self) -> str:
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 1000))
        return " ".join(self._output.read().decode(errors="replace").split())

    def close(self) -> None:
        self._child.close()
        for file in (*self._pipes, self._output):
            file.close()


class _SharedHelper:
    """A helper that serves all clients of this process that reach their schedd in one way, one call at a time."""

    def __init__(self, config: str) -> None:
        #: Until this time a transfer is using the helper, or is about to.
        self.booked_until = -math.inf
        self._config = config
        self._changed = threading.Condition()
        self._clients: weakref.WeakSet[HelperClient] = weakref.WeakSet()
        self._caller: HelperClient | None = None
        self._helper: _Helper | None = None

    def join(self, client: HelperClient) -> None:
        with self._changed:
            self._clients.add(client)

    def leave(self, client: HelperClient) -> None:
        """End the client's calls, and the helper if no other client is left."""
        with self._changed:
            self._clients.discard(client)
            if self._caller is client and self._helper:
                self._helper.process.kill()
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._caller is not client)
            if not self._clients and not self._caller:
                self._discard()

    @contextlib.contextmanager
    def turn(self, client: HelperClient, timeout: float) -> Iterator[_Helper]:
        """Wait until the helper is free, and start it if need be. An exception in the block ends the helper."""
        with self._changed:
            if not self._changed.wait_for(lambda: not self._caller or client not in self._clients, timeout):
                raise ScheddUnreachable(
                    f"The schedd has been busy with another call for {timeout:g} s (htcondor_timeout)"
                )
            if client not in self._clients:
                raise ScheddUnreachable(_SHUT_DOWN)
            if self._helper and self._helper.ready and self._helper.process.poll() is not None:
                self._discard()
            helper = self._helper = self._helper or _Helper(self._config)
            self._caller = client
        try:
            yield helper
        except BaseException:
            # Whatever interrupted the call, its reply must not be taken for the next one's.
            with self._changed:
                self._discard()
            raise
        finally:
            with self._changed:
                self._caller = None
                self._changed.notify_all()

    def _discard(self) -> None:
        helper, self._helper = self._helper, None
        if helper:
            helper.close()


# Both are keyed by process id, so that a forked child uses neither its parent's helpers nor its parent's lock.
_sharing_locks: dict[int, threading.Lock] = {}
_shared_helpers: weakref.WeakValueDictionary[Hashable, _SharedHelper] = weakref.WeakValueDictionary()


def _sharing_lock() -> threading.Lock:
    return _sharing_locks.setdefault(os.getpid(), threading.Lock())


class HelperClient(ScheddClient):
    """Every call has a deadline. A helper that dies or hangs is replaced, and none outlives this process."""

    def __init__(self, route: ScheddRoute) -> None:
        self._route = route
        self._number = next(_client_numbers)
        #: The helpers that this client has joined, by process id and number. Number 0 makes all calls but transfers.
        self._joined: dict[tuple[int, int], _SharedHelper] = {}
        #: Only the helper that has submitted a cluster can send its files.
        self._unspooled: dict[int, _SharedHelper] = {}
        self._closed = False
        self._name: str | None = None
        self._named_at = 0.0

    def _join(self, number: int) -> _SharedHelper:
        """Return one of the schedd's helpers. The caller holds the sharing lock."""
        if self._closed:
            raise ScheddUnreachable(_SHUT_DOWN)
        key, route = (os.getpid(), number), self._route
        if key not in self._joined:
            way = (key, route.config, route.collector, route.schedd)
            self._joined[key] = _shared_helpers.setdefault(way, _SharedHelper(route.config))
            self._joined[key].join(self)
        return self._joined[key]

    def _main_helper(self) -> _SharedHelper:
        with _sharing_lock():
            return self._join(0)

    @contextlib.contextmanager
    def _transfer_helper(self, shared: _SharedHelper | None = None, keep_for: float = 0) -> Iterator[_SharedHelper]:
        """Book this helper, or the first free one. If all are booked, the calls take turns.

        The booking lasts for the block and, if that succeeds, for `keep_for` seconds more.
        """
        with _sharing_lock():
            now = time.monotonic()
            helpers = (self._join(number + 1) for number in range(_MOST_TRANSFER_HELPERS))
            shared = shared or min(helpers, key=lambda helper: max(now, helper.booked_until))
            shared.booked_until = now + self._route.transfer_timeout
        try:
            yield shared
        except BaseException:
            shared.booked_until = -math.inf
            raise
        shared.booked_until = time.monotonic() + keep_for

    def warm_up(self) -> None:
        with contextlib.suppress(OSError, ScheddUnreachable), self._main_helper().turn(self, 0):
            pass

    def _call(self, *request: Any, timeout: float | None = None, shared: _SharedHelper | None = None) -> Any:
        try:
            kind, value, warnings = self._exchange(
                shared or self._main_helper(), request, timeout or self._route.timeout
            )
            for warning in warnings:
                submit_warnings.warning(warning)
            if kind == HistoryIncomplete.__name__:
                raise HistoryIncomplete(*value)
            if kind != "ok":
                raise getattr(errors, kind)(value)
        except ScheddError:
            self._name = None
            raise
        return value

    def _exchange(self, shared: _SharedHelper, request: Sequence[Any], timeout: float) -> tuple[str, Any, list[str]]:
        """Send a request and return the reply. An empty request only waits for the helper to start."""
        deadline = time.monotonic() + timeout
        try:
            with shared.turn(self, timeout) as helper:
                if not helper.ready:
                    began = time.monotonic()
                    helper.await_start(self._route.config)
                    deadline += time.monotonic() - began
                if not request:
                    return "ok", None, []
                # Like condor_submit, the helper is to see today's variables, for getenv and for credentials.
                environment = client_environment(self._route.config, check=False)
                changed, helper.environment = environment != helper.environment, environment
                helper.send([self._number, self._route, environment if changed else None, *request], deadline)
                return helper.receive(deadline)
        except TimeoutError:
            raise ScheddError(f"The schedd did not answer within {timeout:g} s (htcondor_timeout)") from None
        except OSError as error:
            raise ScheddError(f"The helper process that talks to the schedd failed: {error!r}") from None

    def name(self) -> str:
        name = self._name
        if not name or time.monotonic() - self._named_at > NAME_SECONDS:
            name = self._name = str(self._call("name"))
            self._named_at = time.monotonic()
        return name

    def submit(self, description: str, spool: bool = False) -> tuple[int, int]:
        if not spool:
            cluster, count = self._call("submit", description, spool)
            return cluster, count
        # The booking runs out by itself, because a cluster that loses the race to be recorded is never spooled.
        with self._transfer_helper(keep_for=self._route.timeout) as shared:
            cluster, count = self._call("submit", description, spool, shared=shared)
        self._unspooled[cluster] = shared
        return cluster, count

    def spool(self, cluster: int) -> None:
        with self._transfer_helper(self._unspooled.pop(cluster, None)) as shared:
            self._call("spool", cluster, timeout=self._route.transfer_timeout, shared=shared)

    def retrieve(self, constraint: str) -> None:
        with self._transfer_helper() as shared:
            self._call("retrieve", constraint, timeout=self._route.transfer_timeout, shared=shared)

    def query(self, constraint: str, attributes: Sequence[str]) -> list[Ad]:
        return list(self._call("query", constraint, attributes))

    def owner(self) -> str:
        return str(self._call("owner"))

    def is_remote(self) -> bool:
        return bool(self._call("is_remote"))

    def job_count(self) -> int:
        return int(self._call("job_count"))

    def history(self, constraint: str, attributes: Sequence[str], until: str) -> list[Ad]:
        return list(self._call("history", constraint, attributes, until))

    def act(self, action: str, constraint: str) -> None:
        self._call("act", action, constraint)

    def edit(self, constraint: str, attribute: str, value: str) -> None:
        self._call("edit", constraint, attribute, value)

    def machines(self, constraint: str, attributes: Sequence[str], timeout: float | None = None) -> list[Ad]:
        return list(self._call("machines", constraint, attributes, timeout=timeout))

    def parameter(self, name: str, timeout: float | None = None) -> str:
        return str(self._call("parameter", name, timeout=timeout))

    def close(self) -> None:
        with _sharing_lock():
            self._closed = True
        for (pid, _), shared in self._joined.items():
            if pid == os.getpid():
                shared.leave(self)


def bindings_config() -> str:
    """Return the configuration that the bindings have, or will have, in this process. They read it once."""
    return _imported_config or ambient_config()


def import_bindings() -> Any:
    """Import htcondor2. With a bad configuration that exits the process, so a helper tries it first."""
    global _imported_config
    with _import_lock:
        config = bindings_config()
        if "htcondor2" not in sys.modules:
            probe = HelperClient(ScheddRoute(config=config))
            try:
                probe._call()
            except ScheddError as error:
                raise ConfigurationError(str(error)) from None
            finally:
                probe.close()
        unset = "CONDOR_CONFIG" not in os.environ
        bindings = importlib.import_module("htcondor2")
        if unset:
            # Finding no configuration, the import sets it to /dev/null for this process and all its children.
            os.environ.pop("CONDOR_CONFIG", None)
        _imported_config = config
        return bindings
