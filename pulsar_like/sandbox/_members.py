"""Recognizes a pool's processes by a mark in their environment, since a recorded pid could be stale."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from ._errors import SandboxError
from ._keeper import Process, process, processes

_MARK = "PULSAR_LIKE_SANDBOX_ID"


def mark(directory: Path) -> dict[str, str]:
    """Return the mark that a pool's processes inherit. A copy of the directory, in a container too, gets another."""
    status = directory.stat()
    return {_MARK: f"{status.st_dev}:{status.st_ino}:{directory}"}


def members(directory: Path) -> set[Process]:
    """Return the live processes that carry the mark, and their descendants, since jobs do not inherit it."""
    try:
        entry = os.fsencode(f"{_MARK}={mark(directory)[_MARK]}")
    except FileNotFoundError:
        return set()
    everyone = [each for each in processes() if each.alive and each.pid != os.getpid()]
    found: set[Process] = set()
    generation = {each for each in everyone if entry in _strings(each.pid, "environ")}
    while generation:
        found |= generation
        parents = {each.pid for each in generation}
        generation = {each for each in everyone if each.parent in parents} - found
    return found


def daemon_pid(directory: Path, name: str) -> int | None:
    program = f"condor_{name.lower().removeprefix('condor_')}".encode()
    named = [each for each in members(directory) if os.path.basename(_strings(each.pid, "cmdline")[0]) == program]
    # The oldest is the real one, since a daemon forks copies of itself to answer queries.
    return min(named, key=lambda each: (each.started, each.pid)).pid if named else None


def kill_all(directory: Path, timeout: float) -> None:
    """Kill a pool whose keeper is dead or stuck. Its processes are frozen first, so that none can fork unseen."""
    deadline = time.monotonic() + timeout
    frozen: set[Process] = set()
    while (fresh := members(directory) - frozen) and time.monotonic() < deadline:
        frozen |= fresh
        for each in fresh:
            _send(each, signal.SIGSTOP)
    for each in frozen:
        _send(each, signal.SIGKILL)
    while left := sorted(each.pid for each in frozen if _still_there(each)):
        if time.monotonic() > deadline:
            raise SandboxError(f"processes {left} of the pool in {directory} would not end")
        time.sleep(0.02)


def _still_there(known: Process) -> bool:
    now = process(known.pid)
    return now is not None and now.alive and now.started == known.started


def _send(target: Process, number: int) -> None:
    # A descriptor for /proc/PID keeps meaning the same process, so none can take the pid between check and signal.
    with suppress(FileNotFoundError, ProcessLookupError):
        handle = os.open(f"/proc/{target.pid}", os.O_RDONLY)
        try:
            if _still_there(target):
                signal.pidfd_send_signal(handle, number)
        finally:
            os.close(handle)


def _strings(pid: int, name: str) -> list[bytes]:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes().split(b"\0")
    except OSError:
        return [b""]
