"""Starts and stops the keeper process, through a lock file and a FIFO in the pool's directory.

The lock is held for as long as the keeper lives, and the FIFO carries its orders. Neither can go stale.
"""

import fcntl
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from . import _keeper, _members
from ._config import CONFIG_FILE, SUBDIRECTORIES
from ._errors import SandboxError

OUTPUT = "log/keeper.out"
_LOCK = "sandbox.lock"
_FIFO = "run/keeper"
_STOP_TIMEOUT = 10.0


@contextmanager
def claimed(directory: Path) -> Iterator[IO[bytes]]:
    """Lock a directory that has no running pool, and no files that a pool would destroy."""
    if not (directory / _LOCK).exists():
        taken = [name for name in (CONFIG_FILE, *SUBDIRECTORIES) if os.path.lexists(directory / name)]
        if taken:
            raise SandboxError(f"{directory} is not a sandbox and already holds {', '.join(taken)}: choose another")
    with open(directory / _LOCK, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as lock:
        if not _acquire(lock) or _members.members(directory):
            raise SandboxError(f"a pool is already running in {directory}: stop it, or choose another directory")
        yield lock


def launch(
    directory: Path, lock: IO[bytes], master: Path, env: Mapping[str, str], temporary: bool
) -> "subprocess.Popen[bytes]":
    os.mkfifo(directory / _FIFO, 0o600)
    argv = [sys.executable, "-I", "-S", _keeper.__file__, str(master), str(os.getpid())]
    # The FIFO is open before the keeper exists, so no order is lost, and for writing too, so it never reads as ended.
    with open(directory / _FIFO, "r+b", buffering=0) as orders, open(directory / OUTPUT, "wb") as output:
        return subprocess.Popen(
            [*argv, str(directory)] if temporary else argv,
            env={**env, **_members.mark(directory)},
            cwd="/",
            stdin=orders,
            stdout=output,
            stderr=output,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )


def order(directory: Path, what: bytes) -> None:
    """Write an order to the keeper's FIFO, if a keeper is running."""
    with suppress(OSError):
        fifo = os.open(directory / _FIFO, os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(fifo, what)
        finally:
            os.close(fifo)


def halt(directory: Path) -> None:
    """Return once no process of the directory's pool is left."""
    deadline = time.monotonic() + _STOP_TIMEOUT
    with suppress(FileNotFoundError), open(directory / _LOCK, "r+b") as lock:
        while not _acquire(lock) and time.monotonic() < deadline:
            order(directory, _keeper.STOP)
            time.sleep(0.02)
    _members.kill_all(directory, _STOP_TIMEOUT)


def _acquire(lock: IO[bytes]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
