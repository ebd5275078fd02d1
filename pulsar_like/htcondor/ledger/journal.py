"""The files in which a file ledger keeps its attempts, and how they are written durably."""

from __future__ import annotations

import contextlib
import os
import re
import threading
import uuid
from pathlib import Path
from typing import BinaryIO, Iterator, Mapping, Sequence

from ..core.attempt import Attempt
from ..core.errors import StoreError
from .base import Change, applies
from .encoding import decode, encode

FORMAT_VERSION = 2
_HEADING = "pulsar_like ledger"


class DamagedJournal(StoreError):
    """A file of a journal can be read, and does not hold what was written. Waiting will not mend that."""


class Journal:
    """A directory of numbered files, each with the attempts that one write changed.

    A file is written aside, synced and then linked to the next number. link() fails if the name is taken, so of two
    writers who read the same state exactly one succeeds. No lock can be left behind.
    """

    def __init__(self, directory: str) -> None:
        self.directory = directory
        #: A thread holds this while it uses the journal, so that it sees no file of this process before that is synced.
        self.lock = threading.Lock()
        self.attempts: dict[str, Attempt] = {}
        #: Why the latest line of each of these jobs cannot be read.
        self.damaged: dict[str, str] = {}
        #: The directories in which a write has made an entry for this journal, and which it has not synced.
        self.unsynced: set[str] = set()
        self._count = 0
        self._last: bytes | None = None

    @property
    def is_empty(self) -> bool:
        return not self._count

    def _content(self, number: int) -> bytes | None:
        try:
            with open(os.path.join(self.directory, f"{number}.jsonl"), "rb") as file:
                return file.read()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise _unusable(self.directory, error) from None

    def forget(self) -> None:
        """Have the next `catch_up` read every file again."""
        self.attempts, self.damaged, self._count = {}, {}, 0

    def sync(self) -> None:
        for directory in list(self.unsynced):
            if os.path.isdir(directory):  # The host may have removed it since a write failed.
                _sync(directory)
            self.unsynced.remove(directory)

    def catch_up(self) -> None:
        self.sync()  # Nobody may act on what a failed write has left until that is durable.
        if self._count and self._content(self._count) != self._last:  # The host has replaced the directory.
            self.forget()
        while True:
            content = self._content(self._count + 1)
            if content is None:
                return
            path = os.path.join(self.directory, f"{self._count + 1}.jsonl")
            try:
                heading, *lines = content.decode().splitlines()
                version, count = map(int, heading[len(_HEADING) :].split()[:2])
                if version > FORMAT_VERSION:
                    raise StoreError(f"{path} was written by a newer pulsar_like (format {version}): upgrade this one")
                if count != len(lines):
                    raise ValueError("it is cut short")
                for line in lines:
                    self._take(line, path)
            except ValueError as error:
                raise DamagedJournal(f"The ledger file {path} is damaged: {error}") from None
            self._count, self._last = self._count + 1, content

    def _take(self, line: str, path: str) -> None:
        try:
            attempt = decode(line)
        except ValueError as error:
            named = re.match(r'{"job_id":"([\w.-]+)"', line)
            if not named:  # It could be any job's.
                raise
            self.damaged[named[1]] = f"The ledger file {path} is damaged: {error}"
        else:
            self.attempts[attempt.job_id] = attempt
            self.damaged.pop(attempt.job_id, None)

    def check(self, job_ids: Sequence[str]) -> None:
        """Raise if the record of one of these jobs is damaged."""
        for job_id in filter(self.damaged.__contains__, job_ids if self.damaged else ()):
            raise DamagedJournal(self.damaged[job_id])

    def link(self, draft: str, attempts: Sequence[Attempt], content: bytes) -> bool:
        """Make a synced draft the next file. Return False if another writer has come first."""
        self.unsynced.add(self.directory)
        try:
            os.link(draft, os.path.join(self.directory, f"{self._count + 1}.jsonl"))
        except FileExistsError:
            # NFS reports this for a link that it made, if the reply was lost.
            if os.stat(draft).st_nlink < 2:
                return False
        self.attempts.update((attempt.job_id, attempt) for attempt in attempts)
        self._count, self._last = self._count + 1, content
        return True


def salvage(directory: str) -> Attempt | None:
    """Return the latest attempt that can still be read in the damaged journal of one job."""
    attempts = []
    with _using(directory):
        for path in Path(directory).glob("*.jsonl"):
            for line in path.read_text(errors="replace").splitlines():
                with contextlib.suppress(ValueError):
                    attempts.append(decode(line))
    return max(attempts, key=lambda attempt: attempt.revision, default=None)


def write_to(job_ids: Mapping[Journal, Sequence[str]], changes: Mapping[str, Change]) -> int:
    """Make those changes to each journal's jobs whose condition holds, and return how many that was."""
    made: dict[Journal, list[Attempt]] = {}
    pending = list(job_ids)
    while pending:
        for journal in pending:
            journal.check(job_ids[journal])
            wanted = (changes[job_id] for job_id in job_ids[journal])
            made[journal] = [new for old, new in wanted if applies(old, journal.attempts.get(old.job_id))]
        pending = _append({journal: made[journal] for journal in pending if made[journal]})
        for journal in pending:
            journal.catch_up()
    return sum(map(len, made.values()))


def _append(entries: Mapping[Journal, Sequence[Attempt]]) -> list[Journal]:
    """Durably add a file to each journal, and return the journals in which another writer came first.

    Each step is taken for all journals before the next, so that the first sync of a step does most of the others' work.
    """
    with contextlib.ExitStack() as afterwards:
        drafts = []
        parents: set[str] = set()
        for journal, attempts in entries.items():
            lines = (f"{_HEADING} {FORMAT_VERSION} {len(attempts)}", *map(encode, attempts), "")
            path, content = os.path.join(journal.directory, f".{uuid.uuid4().hex}"), "\n".join(lines).encode()
            with _using(journal.directory):
                if journal.is_empty:
                    _make_directory(journal.directory, parents)
                    journal.unsynced.update(p for p in parents if journal.directory.startswith(os.path.join(p, "")))
                afterwards.callback(_discard, path)
                file = afterwards.enter_context(open(path, "xb", buffering=0))
                _write_whole(file, content)
                if len(entries) > 1:
                    _begin_writing_back(file)
            drafts.append((journal, file, path, content))
        for parent in parents:
            _sync(parent)
        for journal in entries:
            journal.unsynced -= parents
        for journal, file, _, _ in drafts:
            with _using(journal.directory):
                os.fsync(file.fileno())
                file.close()
        outrun = []
        for journal, _, path, content in drafts:
            with _using(journal.directory):
                if journal.link(path, entries[journal], content):
                    afterwards.callback(journal.sync)
                else:
                    outrun.append(journal)
        return outrun


def _unusable(directory: str, error: OSError) -> StoreError:
    return StoreError(f"The ledger in {directory} cannot be used: {error}")


@contextlib.contextmanager
def _using(directory: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _unusable(directory, error) from None


def _write_whole(file: BinaryIO, content: bytes) -> None:
    while content:
        content = content[file.write(content) :]


def _begin_writing_back(file: BinaryIO) -> None:
    """Have Linux send a file to the disk without waiting for it, so that the syncs of several files overlap."""
    with contextlib.suppress(AttributeError, OSError):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _discard(draft: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(draft)


def _sync(directory: str) -> None:
    with _using(directory):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _make_directory(directory: str, changed: set[str]) -> None:
    """Make a directory if there is none, and add to `changed` the directories that have gained an entry."""
    if os.path.isdir(directory):
        return
    parent = os.path.dirname(directory)
    _make_directory(parent, changed)
    try:
        os.mkdir(directory)
    except FileExistsError:
        if not os.path.isdir(directory):
            raise
    changed.add(parent)
