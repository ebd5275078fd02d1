"""This is the process that a pool runs under: `python _keeper.py MASTER OWNER_PID [DIRECTORY_TO_REMOVE]`.

It is a subreaper, so everything that the pool starts stays its descendant, even a job that
daemonizes. It ends them all at an order on its standard input (a FIFO), when its owner or the
master is gone, or when the FIFO is deleted. It runs as a script, and so imports nothing of ours.
"""

import ctypes
import os
import select
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

STOP = b"s"
DETACH = b"d"

_GRACE = 5.0  # The daemons get this many seconds to shut down by themselves.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_CLONE_NEWUSER = 0x10000000


class Process(NamedTuple):
    pid: int
    parent: int
    started: int
    alive: bool


def process(pid: int) -> Process | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return Process(pid, int(fields[1]), int(fields[19]), fields[0] not in b"ZX")
    except (OSError, IndexError):
        return None


def processes() -> Iterator[Process]:
    return filter(None, (process(int(name)) for name in os.listdir("/proc") if name.isdigit()))


def _libc(function: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*map(ctypes.c_ulong, arguments)):
        raise OSError(f"{function}: {os.strerror(ctypes.get_errno())}")


def _hide_root() -> None:
    """Enter a user namespace where root, its files and its clients all appear as uid 1."""
    gid = os.getegid()
    try:
        _libc("unshare", _CLONE_NEWUSER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text("1 0 1")
        Path("/proc/self/gid_map").write_text(f"1 {gid} 1")
    except OSError as error:
        raise OSError(
            f"HTCondor runs no jobs for root, and the user namespace that would hide root was refused ({error}). "
            "Use an ordinary account, or allow user namespaces."
        ) from error


def _start(master: str) -> int:
    if pid := os.fork():
        return pid
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        if os.geteuid() == 0:
            _hide_root()
        _libc("prctl", _PR_SET_PDEATHSIG, signal.SIGQUIT, 0, 0, 0)
        os.execv(master, [master, "-f"])
    except OSError as error:
        print(error, file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def _has_ended(master: int) -> bool:
    """Collect every child that has exited, and say whether the master was among them."""
    ended = False
    try:
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            ended |= pid == master
    except ChildProcessError:
        return True
    return ended


def _watch(master: int, owner: int, signalled: list[int]) -> bool:
    """Wait until the pool should end. False means that the master went first."""
    detached = False
    while not _has_ended(master):
        orphaned = os.getppid() != owner  # This comes first: an owner may detach and exit at once.
        orders = os.read(0, 4096) if select.select([0], [], [], 0 if orphaned and not detached else 0.25)[0] else b""
        detached |= DETACH in orders
        if STOP in orders or signalled or (orphaned and not detached) or os.fstat(0).st_nlink == 0:
            return True
    return False


def _shut_down(master: int) -> None:
    # SIGTERM evicts the jobs. After SIGQUIT, a pool restarted here would show them as running until their leases end.
    os.kill(master, signal.SIGTERM)
    deadline = time.monotonic() + _GRACE
    while not _has_ended(master) and time.monotonic() < deadline:
        time.sleep(0.02)


def _kill_descendants() -> None:
    """Kill one generation at a time. A child's pid cannot be reused until it is collected here."""
    while children := [each.pid for each in processes() if each.parent == os.getpid()]:
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)


def main(master_path: str, owner: str, temporary: str = "") -> None:
    signalled: list[int] = []
    for ending in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(ending, lambda number, _: signalled.append(number))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _libc("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    master = _start(master_path)
    try:
        if deliberate := _watch(master, int(owner), signalled):
            _shut_down(master)
    finally:
        _kill_descendants()
    if temporary and deliberate:  # After a crash, the owner still wants the logs.
        shutil.rmtree(temporary, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
