"""Starts a child process that ends with this one, however this one ends."""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
import threading
from typing import Any, Sequence

# These are the write ends of the children's pipes. A forked copy of this process closes them, or it would keep the
# children alive. The lock keeps a fork from coming between a change of a descriptor and the change of this set.
_write_ends: set[int] = set()
_fork_lock = threading.RLock()


def _close_write_ends() -> None:
    global _fork_lock
    _fork_lock = threading.RLock()
    while _write_ends:
        os.close(_write_ends.pop())


os.register_at_fork(
    before=lambda: _fork_lock.acquire(), after_in_parent=lambda: _fork_lock.release(), after_in_child=_close_write_ends
)


class ChildProcess:
    """A child in a process group of its own, which the kernel kills when this process is gone.

    The child inherits the read end of a pipe that is set to signal its group when the write end closes. That works
    while the child is stuck in C code, and unlike PR_SET_PDEATHSIG it does not fire when the starting thread ends.
    """

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self._parent = os.getpid()
        with _fork_lock:
            inherited, self._write_end = os.pipe()
            _write_ends.add(self._write_end)
        try:
            self.process = subprocess.Popen(command, pass_fds=(inherited,), start_new_session=True, **options)
            fcntl.fcntl(inherited, fcntl.F_SETOWN, -self.process.pid)
            if hasattr(fcntl, "F_SETSIG"):
                fcntl.fcntl(inherited, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(inherited, fcntl.F_SETFL, os.O_ASYNC)
        except BaseException:
            self._close_write_end()
            raise
        finally:
            os.close(inherited)

    def _close_write_end(self) -> None:
        with _fork_lock:
            _write_ends.discard(self._write_end)
            os.close(self._write_end)

    def signal(self, number: int) -> None:
        """Signal the child's whole group."""
        try:
            os.killpg(self.process.pid, number)
        except (ProcessLookupError, PermissionError):
            pass

    def close(self) -> None:
        """Kill what is left of the group, and reap the child. In a forked copy of the parent, this does nothing."""
        if os.getpid() != self._parent:
            return
        if self.process.returncode is None:
            self.signal(signal.SIGKILL)
        self._close_write_end()
        self.process.wait()
