"""Defines Sandbox, which starts, uses and stops a private pool."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import final

from . import _config, _control, _install, _keeper, _members
from ._commands import environment, output_of
from ._errors import SandboxError

_START_TIMEOUT = 60.0


@final
class Sandbox:
    """Runs a one-machine HTCondor pool on the loopback interface, which only its owner can use.

    `directory` holds its configuration, queue and logs; the default is a temporary one that `stop` removes.
    `version` picks the daemons, such as "23.9" or "25". `config` is extra lines of HTCondor configuration.
    """

    def __init__(
        self, directory: str | os.PathLike[str] | None = None, *, version: str | None = None, config: Iterable[str] = ()
    ) -> None:
        self._temporary = directory is None
        if directory is None:
            directory = Path(tempfile.gettempdir(), f"pulsar-like-{os.urandom(6).hex()}")
        self.directory = Path(directory).resolve()
        self.config_file = self.directory / _config.CONFIG_FILE
        self._version = version
        self._config = [config] if isinstance(config, str) else list(config)
        self._keeper: subprocess.Popen[bytes] | None = None

    @property
    def environ(self) -> dict[str, str]:
        """The variables to add to a client's environment."""
        path = os.pathsep.join([str(self.directory / "bin"), *os.get_exec_path()])
        return {"CONDOR_CONFIG": str(self.config_file), "PATH": path}

    def start(self, detach: bool = False) -> "Sandbox":
        """Return once the schedd answers. The pool ends with this process, unless it is detached."""
        if sys.platform != "linux":
            raise SandboxError("a sandbox needs Linux: use a Linux container or virtual machine")
        _config.check_path(self.directory, "set TMPDIR to another directory" if self._temporary else "choose another")
        installation = _install.find(self._version)
        try:
            with ExitStack() as on_failure:
                self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
                with _control.claimed(self.directory) as lock:
                    on_failure.callback(self.stop)  # We must not stop a pool that was there already.
                    _config.populate(self.directory, installation, self._config)
                    master, env = installation.prefix / "sbin/condor_master", environment(self.environ)
                    keeper = self._keeper = _control.launch(self.directory, lock, master, env, self._temporary)
                self._await_schedd(keeper)
                if detach:
                    _control.order(self.directory, _keeper.DETACH)
                    threading.Thread(target=keeper.wait, name="sandbox-reaper", daemon=True).start()
                on_failure.pop_all()
        except OSError as error:
            raise SandboxError(f"cannot start a pool in {self.directory}: {error}") from error
        return self

    def stop(self) -> None:
        """End the directory's pool and its jobs, whichever process started it. Does nothing if there is none."""
        try:
            _control.halt(self.directory)
        except OSError as error:
            raise SandboxError(f"cannot stop the pool in {self.directory}: {error}") from error
        if self._keeper:
            self._keeper.wait()
            self._keeper = None
        if self._temporary:
            shutil.rmtree(self.directory, ignore_errors=True)

    def __enter__(self) -> "Sandbox":
        return self if self._keeper and self._keeper.poll() is None else self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def pid(self, daemon: str) -> int:
        """Return the current process id of a daemon, such as "schedd". Raises while that daemon is down."""
        pid = _members.daemon_pid(self.directory, daemon)
        if pid is None:
            raise SandboxError(f"no {daemon} is running in {self.directory}")
        return pid

    def run(self, *argv: str | os.PathLike[str]) -> str:
        """Run a tool against this pool and return its standard output. Raises if it fails."""
        if not self.config_file.exists():
            raise SandboxError(f"no pool has been started in {self.directory}")
        return output_of(*(os.fspath(word) for word in argv), env=environment(self.environ))

    def _await_schedd(self, keeper: "subprocess.Popen[bytes]") -> None:
        deadline = time.monotonic() + _START_TIMEOUT
        problem = "it wrote no address file"
        while keeper.poll() is None:
            if time.monotonic() > deadline:
                raise self._failure(f"the schedd did not answer in {_START_TIMEOUT:.0f} s: {problem}")
            if (self.directory / "run/schedd.address").exists():
                try:
                    output_of("condor_q", "-totals", env=environment(self.environ), timeout=_START_TIMEOUT)
                    return
                except SandboxError as error:
                    problem = str(error)
            time.sleep(0.05)
        raise self._failure("condor_master exited")

    def _failure(self, what: str) -> SandboxError:
        """Return an error that quotes the logs, since a temporary directory is about to be deleted."""
        lines = [f"the pool in {self.directory} did not start: {what}"]
        for name in (_control.OUTPUT, "log/MasterLog", "log/SchedLog"):
            with suppress(OSError):
                tail = (self.directory / name).read_text(errors="replace").splitlines()[-6:]
                lines += [f"  {name}: {line}" for line in tail]
        return SandboxError("\n".join(lines))
