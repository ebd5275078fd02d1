"""Adds up the figures of all the processes that have one target.

prometheus_client's own multiprocess mode needs an environment variable to be set before the host starts, changes the
host's own metrics too, and leaves files behind for each process. Here one JSON file holds the sum of all counts, and
the gauges of each process. A process holds a lock on one byte of a second file for as long as it lives, so its gauges
go when it does, however it ends.
"""

import contextlib
import errno
import fcntl
import json
import logging
import os
import secrets
from collections.abc import Iterator
from typing import Any

from ..htcondor.core.atomic_file import write_atomically
from .series import Figures, add

log = logging.getLogger(__name__)

#: These bytes of the lock file are held while the totals are changed, and by the process that listens.
_WRITER, _LISTENER = 0, 1


class Totals:
    """A process makes one of these for a target, and uses it from one thread at a time. Any call can raise OSError."""

    def __init__(self, stem: str) -> None:
        self._path = f"{stem}.json"
        os.makedirs(os.path.dirname(stem), exist_ok=True)
        self._locks = os.open(f"{stem}.lock", os.O_RDWR | os.O_CREAT, 0o666)
        self._byte = 2 + secrets.randbits(30)
        try:
            fcntl.lockf(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self._byte)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._locks)

    def _try_lock(self, byte: int) -> bool:
        try:
            fcntl.lockf(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
            return False
        return True

    def _unlock(self, byte: int) -> None:
        fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, byte)

    def become_listener(self) -> bool:
        """Return False if another of these processes listens."""
        return self._try_lock(_LISTENER)

    def stop_being_listener(self) -> None:
        self._unlock(_LISTENER)

    def _is_alive(self, byte: int) -> bool:
        if free := self._try_lock(byte):
            self._unlock(byte)
        return not free

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        """Give whether this process may `update` now. It does not wait, since the other process may be suspended."""
        taken = self._try_lock(_WRITER)
        try:
            yield taken
        finally:
            if taken:
                self._unlock(_WRITER)

    def update(self, counts: Figures, levels: Figures) -> None:
        """Add to the counts, and replace this process's gauges."""
        total, gauges = self._read()
        gauges = {byte: one for byte, one in {**gauges, self._byte: levels}.items() if one}
        document = {"counts": _rows(add(total, counts)), "gauges": {byte: _rows(one) for byte, one in gauges.items()}}
        write_atomically(self._path, json.dumps(document).encode())

    def figures(self) -> Figures:
        """Return all counts, and the sum of the gauges of the processes that live."""
        total, gauges = self._read()
        for levels in gauges.values():
            add(total, levels)
        return total

    def _read(self) -> tuple[Figures, dict[int, Figures]]:
        try:
            with open(self._path) as file:
                document = json.load(file)
            counts = _figures(document["counts"])
            gauges = {int(byte): _figures(rows) for byte, rows in document["gauges"].items()}
        except FileNotFoundError:
            return {}, {}
        except (ValueError, LookupError, TypeError, AttributeError):
            log.warning("%s is damaged, so the metrics start again from zero", self._path)
            return {}, {}
        # A process cannot see its own locks, so it does not ask about its own byte.
        return counts, {byte: one for byte, one in gauges.items() if byte == self._byte or self._is_alive(byte)}


def _rows(figures: Figures) -> list[list[Any]]:
    return [[*key, value] for key, value in figures.items()]


def _figures(rows: list[list[Any]]) -> Figures:
    return {(str(name), *map(str, labels)): float(value) for name, *labels, value in rows}
