"""Follows an event log on disk without keeping it open."""

from __future__ import annotations

import errno
import os
import stat
import zlib

from .events import Reader, read_text
from .formats import read_pieces
from .summary import EventLogSummary, fold

_ANCHOR_BYTES = 1024


class EventLog:
    """Holds the summaries of the jobs in one log. `poll` costs one stat while the file is unchanged."""

    def __init__(self, path: str, reader: Reader = read_text) -> None:
        self.path = path
        self.summaries: dict[tuple[int, int], EventLogSummary] = {}
        #: Why the file could not be read at the last poll.
        self.error: OSError | None = None
        #: The file has been damaged, truncated or replaced, so events may be missing from it.
        self.suspect = False
        #: This number goes up whenever any of the attributes above changes.
        self.version = 0
        self.modified = 0.0
        self._reader = reader
        self._size = self._inode = -1
        self._offset = self._anchor = 0

    def poll(self) -> None:
        try:
            seen = os.stat(self.path)
            if seen.st_size == self._size and seen.st_mtime == self.modified and seen.st_ino == self._inode:
                return
            if not stat.S_ISREG(seen.st_mode):
                raise OSError(errno.EINVAL, "not a regular file", self.path)
            self._read(seen)
            self._size, self.modified, self._inode = seen.st_size, seen.st_mtime, seen.st_ino
            self.error = None
        except OSError as error:
            if self.error is not None and self.error.errno == error.errno:
                return
            self.error, self._size = error.with_traceback(None), -1
        self.version += 1

    def _read(self, seen: os.stat_result) -> None:
        with open(self.path, "rb") as file:
            # Inode numbers are reused, so the bytes before our offset have to be the ones that we read as well.
            file.seek(max(0, self._offset - _ANCHOR_BYTES))
            last = file.read(min(self._offset, _ANCHOR_BYTES))
            if self._inode not in (-1, seen.st_ino) or zlib.crc32(last) != self._anchor:
                self.suspect, self.summaries, self._offset, self._anchor, last = True, {}, 0, 0, b""
            for data, events, damage in read_pieces(file, self._offset, seen.st_size, self._reader):
                fold(events, self.summaries)
                self.suspect |= damage > 0
                last = (last + data[-_ANCHOR_BYTES:])[-_ANCHOR_BYTES:]
                self._offset, self._anchor = self._offset + len(data), zlib.crc32(last)
