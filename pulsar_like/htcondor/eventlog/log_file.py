"""Follows an event log on disk without keeping it open."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import threading
import zlib
from typing import Any, ContextManager, Iterable, Iterator

from .events import SUBMIT, Event, Reader, read_text
from .formats import read_pieces
from .summary import EventLogSummary, fold

_ANCHOR_BYTES = 1024
_MOST_SHARING = 10_000
_UNGUARDED = contextlib.nullcontext()


class _Submitted:
    """The procs of a cluster that share one summary until they have a second event. They can be logged in any order."""

    __slots__ = ("summary", "procs")

    def __init__(self, cluster: int, proc: int, tag: str | None) -> None:
        self.summary = EventLogSummary(cluster, proc)
        self.summary.add(SUBMIT, "", tag)
        #: This has a bit for each proc.
        self.procs = 0

    def __contains__(self, proc: int) -> bool:
        return proc >= 0 and bool(self.procs >> proc & 1)


class EventLog:
    """Holds the summaries of the jobs in one log. `poll` costs one stat while the file is unchanged."""

    __slots__ = (
        *("path", "error", "suspect", "version", "modified", "reading"),
        *("_summaries", "_submitted", "_reader", "_size", "_inode", "_offset", "_anchor"),
    )

    def __init__(self, path: str, reader: Reader = read_text) -> None:
        self.path = path
        #: Why the file could not be read at the last poll.
        self.error: OSError | None = None
        #: The file has been damaged, truncated or replaced, so events may be missing from it.
        self.suspect = False
        #: This number goes up whenever a summary or one of the attributes above changes.
        self.version = 0
        self.modified = 0.0
        #: Threads that share this object hold this lock while they poll it.
        self.reading = threading.Lock()
        self._summaries: dict[tuple[int, int], EventLogSummary] = {}
        self._submitted: dict[int, _Submitted] = {}
        self._reader = reader
        self._size = self._inode = -1
        self._offset = self._anchor = 0

    def summary(self, cluster: int, proc: int) -> EventLogSummary | None:
        """Return what the log says of a job. Jobs that have only been submitted may share it, so do not change it."""
        own = self._summaries.get((cluster, proc))
        shared = None if own else self._submitted.get(cluster)
        return shared.summary if shared and proc in shared else own

    @property
    def summaries(self) -> dict[tuple[int, int], EventLogSummary]:
        """A summary of its own for each job, by cluster and proc."""
        for cluster, shared in self._submitted.items():
            for proc in filter(shared.__contains__, range(shared.procs.bit_length())):
                self._unshare(cluster, proc)
        return self._summaries

    def _unshare(self, cluster: int, proc: int) -> None:
        if (cluster, proc) not in self._summaries:
            fold([(SUBMIT, cluster, proc, "", self._submitted[cluster].summary.tag)], self._summaries)

    def _unshared(self, events: Iterable[Event]) -> Iterator[Event]:
        """Take in the submit events that can share a summary, which saves 400 bytes a job, and yield the others."""
        for event in events:
            number, cluster, proc, _, tag = event
            shared = self._submitted.get(cluster)
            if shared and proc in shared:
                self._unshare(cluster, proc)
            # Proc 0 has a summary of its own, since it is often the only one.
            elif number == SUBMIT and cluster > 0 and 0 < proc < _MOST_SHARING and not self.summary(cluster, proc):
                shared = self._submitted[cluster] = shared or _Submitted(cluster, proc, tag)
                if tag == shared.summary.tag:
                    shared.procs |= 1 << proc
                    continue
            yield event

    def poll(self, guard: ContextManager[Any] = _UNGUARDED) -> None:
        """Read what is new. The summaries change only inside `guard`, and the file is read only outside it."""
        try:
            seen = os.stat(self.path)
            if seen.st_size == self._size and seen.st_mtime == self.modified and seen.st_ino == self._inode:
                return
            if not stat.S_ISREG(seen.st_mode):
                raise OSError(errno.EINVAL, "not a regular file", self.path)
            self._read(seen, guard)
            self._size, self.modified, self._inode = seen.st_size, seen.st_mtime, seen.st_ino
            self.error = None
        except OSError as error:
            if self.error is not None and self.error.errno == error.errno:
                return
            self.error, self._size = error.with_traceback(None), -1
        self.version += 1

    def _read(self, seen: os.stat_result, guard: ContextManager[Any]) -> None:
        with open(self.path, "rb") as file:
            # Inode numbers are reused, so the bytes before our offset have to be the ones that we read as well.
            file.seek(max(0, self._offset - _ANCHOR_BYTES))
            last = file.read(min(self._offset, _ANCHOR_BYTES))
            if self._inode not in (-1, seen.st_ino) or zlib.crc32(last) != self._anchor:
                self.suspect, self._offset, self._anchor, last = True, 0, 0, b""
                with guard:
                    self._summaries, self._submitted = {}, {}
            for data, events, damage in read_pieces(file, self._offset, seen.st_size, self._reader):
                with guard:
                    fold(self._unshared(events), self._summaries)
                self.suspect |= damage > 0
                last = (last + data[-_ANCHOR_BYTES:])[-_ANCHOR_BYTES:]
                self._offset, self._anchor = self._offset + len(data), zlib.crc32(last)
