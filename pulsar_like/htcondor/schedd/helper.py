"""The default schedd client: the bindings in a child process, so that a stalled schedd cannot freeze this one."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import select
import subprocess
import sys
import tempfile
import threading
import time
from typing import Any, Sequence

from ..core import errors
from ..core.destination import Pool, ambient_config
from ..core.errors import ConfigurationError, ScheddError, ScheddUnreachable
from .base import Ad, ScheddClient, client_environment
from .child_process import ChildProcess

# Loads the shared module under a name of its own, so it works in any copy and runs no __init__ of the host's.
_BOOT = (
    "import sys; here, collector, schedd, *path = sys.argv[1:]; sys.path[:] = path;"
    "sys.modules['_shared'] = package = type(sys)('_shared'); package.__path__ = [here];"
    "from _shared.schedd.helper_process import main; main(collector or None, schedd or None)"
)
_START_SECONDS = 60.0
_import_lock = threading.Lock()
_imported_config: str | None = None


class _Helper:
    """One child process, until its first mishap."""

    def __init__(self, pool: Pool) -> None:
        arguments = [
            os.path.dirname(os.path.dirname(os.path.abspath(__file__))),
            pool.collector or "",
            pool.schedd or "",
        ]
        environment = client_environment(pool.config)
        self.parent = os.getpid()
        self.ready = False
        self._output = tempfile.TemporaryFile()
        self._child = ChildProcess(
            [sys.executable, "-c", _BOOT, *arguments, *(os.path.abspath(path) for path in sys.path if path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env=environment,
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

    def receive(self, deadline: float) -> tuple[str, Any]:
        data = bytearray()
        while not data.endswith(b"\n"):
            self._wait(self._pipes[1], select.POLLIN, deadline)
            piece = self._pipes[1].read(65536)
            if not piece:
                raise BrokenPipeError
            data += piece
        kind, value = json.loads(data)
        return kind, value

    def await_start(self, config: str) -> None:
        try:
            kind, problem = self.receive(time.monotonic() + _START_SECONDS)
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


class HelperClient(ScheddClient):
    """Every call has a deadline. A helper that dies or hangs is replaced, and none outlives this process."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._lock = threading.Lock()
        self._helper: _Helper | None = None
        self._closed = False

    def _started(self) -> _Helper:
        if self._closed:
            raise ScheddUnreachable("The connection to the pool has been shut down")
        if self._helper and self._helper.parent != os.getpid():
            self._helper = None  # After a fork, the helper is the parent's.
        if self._helper and self._helper.process.poll() is not None and self._helper.ready:
            self._discard()
        self._helper = self._helper or _Helper(self._pool)
        return self._helper

    def _discard(self) -> None:
        helper, self._helper = self._helper, None
        if helper and helper.parent == os.getpid():
            helper.close()

    def warm_up(self) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            if self._lock.acquire(blocking=False):
                held.callback(self._lock.release)
                self._started()

    def _call(self, *request: Any, timeout: float | None = None) -> Any:
        timeout = timeout or self._pool.timeout
        deadline = time.monotonic() + timeout
        if not self._lock.acquire(timeout=timeout):
            raise ScheddUnreachable(f"The schedd has been busy with another call for {timeout:g} s (htcondor_timeout)")
        try:
            helper = self._started()
            if not helper.ready:
                began = time.monotonic()
                helper.await_start(self._pool.config)
                deadline += time.monotonic() - began
            if not request:
                return None
            helper.send(request, deadline)
            kind, value = helper.receive(deadline)
        except BaseException as error:
            # Whatever interrupted the call, its reply must not be taken for the next one's.
            self._discard()
            if isinstance(error, TimeoutError):
                raise ScheddError(f"The schedd did not answer within {timeout:g} s (htcondor_timeout)") from None
            if isinstance(error, OSError):
                raise ScheddError(f"The helper process that talks to the schedd failed: {error!r}") from None
            raise
        finally:
            self._lock.release()
        if kind != "ok":
            raise getattr(errors, kind)(value)
        return value

    def submit(self, description: str, spool: bool = False) -> tuple[int, int]:
        cluster, count = self._call("submit", description, spool)
        return cluster, count

    def spool(self, cluster: int) -> None:
        self._call("spool", cluster, timeout=self._pool.transfer_timeout)

    def retrieve(self, constraint: str) -> None:
        self._call("retrieve", constraint, timeout=self._pool.transfer_timeout)

    def query(self, constraint: str, attributes: Sequence[str]) -> list[Ad]:
        return list(self._call("query", constraint, attributes))

    def history(self, constraint: str, attributes: Sequence[str], until: str) -> list[Ad]:
        return list(self._call("history", constraint, attributes, until))

    def act(self, action: str, constraint: str) -> None:
        self._call("act", action, constraint)

    def edit(self, constraint: str, attribute: str, value: str) -> None:
        self._call("edit", constraint, attribute, value)

    def machines(self, constraint: str, attributes: Sequence[str]) -> list[Ad]:
        return list(self._call("machines", constraint, attributes))

    def close(self) -> None:
        self._closed = True
        helper = self._helper
        if helper and helper.parent == os.getpid():
            helper.process.kill()  # Ends a call in progress, which holds the lock.
        with self._lock:
            self._discard()


def bindings_config() -> str:
    """The configuration that the bindings have, or will have, in this process. They read it once."""
    return _imported_config or ambient_config()


def import_bindings() -> Any:
    """htcondor2, once a helper has survived importing it: with a bad configuration it exits the process."""
    global _imported_config
    with _import_lock:
        config = bindings_config()
        if "htcondor2" not in sys.modules:
            probe = HelperClient(Pool(config=config))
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
