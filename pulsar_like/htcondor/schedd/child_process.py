"""Making a child process end with this one, however this one ends."""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
from typing import Any, Sequence


class ChildProcess:
    """A child in a process group of its own, which the kernel kills when this process is gone.

    The child inherits the read end of a pipe that is set to signal its group when the write end closes. That works
    while the child is stuck in C code, and unlike PR_SET_PDEATHSIG it does not fire when the starting thread ends.
    """

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        inherited, self._lifeline = os.pipe()
        try:
            self.process = subprocess.Popen(command, pass_fds=(inherited,), start_new_session=True, **options)
            fcntl.fcntl(inherited, fcntl.F_SETOWN, -self.process.pid)
            if hasattr(fcntl, "F_SETSIG"):
                fcntl.fcntl(inherited, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(inherited, fcntl.F_SETFL, os.O_ASYNC)
        except BaseException:
            os.close(self._lifeline)
            raise
        finally:
            os.close(inherited)

    def signal(self, number: int) -> None:
        """Signal the child's whole group."""
        try:
            os.killpg(self.process.pid, number)
        except (ProcessLookupError, PermissionError):
            pass

    def close(self) -> None:
        """Kill what is left of the group, and reap the child."""
        if self.process.returncode is None:
            self.signal(signal.SIGKILL)
        os.close(self._lifeline)
        self.process.wait()
