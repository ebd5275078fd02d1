"""A lock between the processes of one machine, which needs no directory and goes with its process."""

from __future__ import annotations

import contextlib
import errno
import socket
from typing import Iterator


@contextlib.contextmanager
def machine_lock(name: str) -> Iterator[bool]:
    """Take the lock if it is free, and yield whether it was.

    It is a name in Linux's abstract socket namespace, which nobody listens on. On other systems it is always free.
    """
    with socket.socket(socket.AF_UNIX) as lock:
        try:
            lock.bind(f"\0pulsar_like {name}"[:100])
            taken = False
        except OSError as error:
            taken = error.errno == errno.EADDRINUSE
        yield not taken
