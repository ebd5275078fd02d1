"""Runs a program that cannot see some directories: `python hiding.py VIEW PROGRAM [ARGUMENT...]`.

VIEW is a JSON file. Each directory in its "hidden" looks empty, but for the directories in "kept". "uid" is the account
that the program seems to have. The mounts are in a namespace of the program's own, and end with it.
"""

import ctypes
import json
import os
import signal
import sys
from pathlib import Path

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000


def libc(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(f"{function}{arguments}: {os.strerror(ctypes.get_errno())}")


def mount(source, target, kind=None, flags=0):
    libc("mount", os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), None)


def enter_namespace(uid):
    real_uid, real_gid = os.geteuid(), os.getegid()
    libc("unshare", CLONE_NEWUSER | CLONE_NEWNS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{uid or real_uid} {real_uid} 1")
    Path("/proc/self/gid_map").write_text(f"{uid or real_gid} {real_gid} 1")
    mount("none", "/", flags=MS_REC | MS_PRIVATE)


def hide(hidden, kept):
    handles = {path: os.open(path, os.O_PATH) for path in kept}
    for path in sorted({*hidden, *kept}):  # A directory comes before those inside it.
        if path not in kept:
            if os.path.isdir(path):
                mount("none", path, b"tmpfs")
        elif not os.path.exists(path):
            os.makedirs(path)
            mount(f"/proc/self/fd/{handles[path]}", path, flags=MS_BIND | MS_REC)


def main(view_file, *command):
    view = json.loads(Path(view_file).read_text())
    enter_namespace(view["uid"])
    hide(view["hidden"], view["kept"])
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the program would inherit that.
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
