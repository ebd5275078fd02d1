"""Knows about file systems: whether other machines may share a file and see its locks, and how files are dated."""

import contextlib
import os
import re
import sys
import time
from typing import NamedTuple

MOUNTS = "/proc/self/mounts"
# A type that is not listed is taken for a network's, since that mistake costs only speed.
_LOCAL = re.compile(r"ext[234]|xfs|btrfs|zfs|f2fs|bcachefs|jfs|tmpfs|ramfs|overlay|rootfs|ecryptfs|apfs|hfs")
_LOCAL_LOCKS = re.compile(r"nolock|local_lock=(all|posix)|localflock|nobrl|fuse\.(sshfs|s3fs|gcsfuse|rclone)")
# Linux dates files by CLOCK_REALTIME_COARSE, which moves on every 1 to 10 ms. Python has no name for it.
_FILE_CLOCK, _LONGEST_LAG = 5, 0.05


def wait_for_file_clock(moment: float) -> None:
    """Return once a file that is changed is dated later than this moment, which has just passed."""
    while sys.platform == "linux" and 0 <= moment - time.clock_gettime(_FILE_CLOCK) < _LONGEST_LAG:
        time.sleep(0.001)


class Mount(NamedTuple):
    #: This is empty where the system does not tell.
    type: str = ""
    options: tuple[str, ...] = ()

    @property
    def is_local(self) -> bool:
        return bool(_LOCAL.fullmatch(self.type))


def mount_of(path: str) -> Mount:
    """Return the mount that has this file, or would get it."""
    real, deepest, found = os.path.realpath(path), 0, Mount()
    with contextlib.suppress(OSError), open(MOUNTS, errors="surrogateescape") as mounts:
        for _, escaped, kind, options, *_ in (fields for fields in map(str.split, mounts) if len(fields) > 3):
            point = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), escaped)
            # Of two mounts at one place, the later one covers the earlier.
            if len(point) >= deepest and real.startswith(os.path.join(point, "")):
                deepest, found = len(point), Mount(kind, tuple(options.split(",")))
    return found


def locking_problem(path: str) -> str | None:
    """Say why a SQLite store at this path must not be used from several machines, if there is a reason."""
    mount = mount_of(path)
    cause = next(filter(_LOCAL_LOCKS.fullmatch, (mount.type, *mount.options)), None)
    return cause and (
        f"The store {path} is on a network filesystem whose locks do not reach other machines ({cause})."
        " Use it from one machine only, or name another with store: in the configuration."
    )
