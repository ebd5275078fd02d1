"""Names a process, so that another one can tell later whether it is still there."""

import contextlib
import functools
import os


@functools.cache
def _machine() -> str:
    """Name this machine, so that processes that get the same name see the same process ids."""
    parts = [os.uname().nodename]
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        parts += [boot.read().strip(), os.readlink("/proc/self/ns/pid")]
    return "/".join(parts)


def _birth(pid: int) -> str | None:
    """Return a process's start time, which tells it from an earlier one with its id, or None if it has ended."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        return None if fields[0] == b"Z" else fields[19].decode()
    except (OSError, IndexError):  # There is no /proc, or it hides other users' processes.
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return None
        except PermissionError:
            pass
        return "?"


@functools.cache
def _name(pid: int) -> str:
    return f"{_machine()} {pid} {_birth(pid)}"


def this_process() -> str:
    return _name(os.getpid())


def is_alive(process: str) -> bool | None:
    """Say whether a process is still there. The answer is None if it ran somewhere that cannot be seen from here."""
    machine, pid, birth = process.rsplit(" ", 2)
    return _birth(int(pid)) in (birth, "?") if machine == _machine() else None


def place_of(process: str) -> tuple[str, str]:
    """Return the name of a process's host, and the id of that host's boot."""
    host, boot, *_ = f"{process.rsplit(' ', 2)[0]}/".split("/")
    return host, boot
