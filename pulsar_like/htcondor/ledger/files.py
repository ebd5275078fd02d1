"""A ledger in plain files, for hosts that keep a directory for each job."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import re
import threading
import uuid
from typing import Callable, Iterator, Sequence

from ..core.attempt import Attempt
from ..core.errors import StoreError
from ..core.spec import check_job_id
from .base import Change, Ledger, applies
from .encoding import decode, encode

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
_HEADING = "pulsar_like ledger"
_CACHED_JOURNALS = 32


class _Journal:
    """A directory of numbered files, each with the attempts that one write changed.

    A file is written aside, synced and then linked to the next number. link() fails if the name is taken, so of two
    writers who read the same state exactly one succeeds. No lock can be left behind.
    """

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.attempts: dict[str, Attempt] = {}
        #: Why the latest line of each of these jobs cannot be read.
        self.damaged: dict[str, str] = {}
        self._count = 0
        self._last: bytes | None = None

    def _content(self, number: int) -> bytes | None:
        try:
            with open(os.path.join(self.directory, f"{number}.jsonl"), "rb") as file:
                return file.read()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def catch_up(self) -> None:
        if self._count and self._content(self._count) != self._last:  # The host has replaced the directory.
            self.attempts, self.damaged, self._count = {}, {}, 0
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
                raise StoreError(f"The ledger file {path} is damaged: {error}") from None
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
            raise StoreError(self.damaged[job_id])

    def append(self, attempts: Sequence[Attempt]) -> bool:
        if not self._count:
            _make_directory(self.directory)
        content = "\n".join((f"{_HEADING} {FORMAT_VERSION} {len(attempts)}", *map(encode, attempts), "")).encode()
        draft = os.path.join(self.directory, f".{uuid.uuid4().hex}")
        try:
            with open(draft, "xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            try:
                os.link(draft, os.path.join(self.directory, f"{self._count + 1}.jsonl"))
            except FileExistsError:
                # NFS reports this for a link that it made, if the reply was lost.
                if os.stat(draft).st_nlink < 2:
                    return False
            _sync(self.directory)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)
        self.attempts.update((attempt.job_id, attempt) for attempt in attempts)
        self._count, self._last = self._count + 1, content
        return True


def _sync(directory: str) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _make_directory(directory: str) -> None:
    if not os.path.isdir(directory):
        _make_directory(os.path.dirname(directory))
        os.makedirs(directory, exist_ok=True)
        _sync(os.path.dirname(directory))


class FileLedger(Ledger):
    """Keeps each job in `root`/<job id>, or in the directory that `locate(job_id)` names.

    Jobs may share a directory, which makes a batch one write. `root` also tells this ledger's clusters from others'.
    """

    def __init__(self, root: str | os.PathLike[str], locate: Callable[[str], str] | None = None) -> None:
        self.root = os.path.abspath(root)
        self.owner = hashlib.sha256(os.fsencode(f"{os.uname().nodename}:{os.path.realpath(root)}")).hexdigest()[:24]
        self._locate = locate or (lambda job_id: os.path.join(self.root, check_job_id(job_id)))
        self._has_own_directories = locate is None
        self._journals: dict[str, _Journal] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def _journal(self, directory: str) -> Iterator[_Journal]:
        with self._lock:
            journal = self._journals.pop(directory, None) or _Journal(os.path.abspath(directory))
            try:
                journal.catch_up()
                yield journal
            except OSError as error:
                raise StoreError(f"The ledger in {directory} cannot be used: {error}") from None
            self._journals[directory] = journal
            if len(self._journals) > _CACHED_JOURNALS:
                del self._journals[next(iter(self._journals))]

    def _by_directory(self, job_ids: Sequence[str]) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for job_id in job_ids:
            groups.setdefault(self._locate(job_id), []).append(job_id)
        return groups

    def read(self, job_ids: Sequence[str]) -> dict[str, Attempt]:
        found = {}
        for directory, group in self._by_directory(job_ids).items():
            with self._journal(directory) as journal:
                journal.check(group)
                found.update({job_id: journal.attempts[job_id] for job_id in group if job_id in journal.attempts})
        return found

    def write(self, changes: Sequence[Change]) -> bool:
        by_id = {old.job_id: (old, new) for old, new in changes}
        made = 0
        for directory, group in self._by_directory(list(by_id)).items():
            with self._journal(directory) as journal:
                while True:
                    journal.check(group)
                    valid = [by_id[key][1] for key in group if applies(by_id[key][0], journal.attempts.get(key))]
                    if not valid or journal.append(valid):
                        break
                    journal.catch_up()
                made += len(valid)
        return made == len(changes)

    def unsettled(self) -> list[str]:
        """Look in the directories right under `root`. A job whose record is damaged is listed, if it can be named."""
        job_ids: list[str] = []
        for name in sorted(os.listdir(self.root)) if os.path.isdir(self.root) else ():
            try:
                with self._journal(os.path.join(self.root, name)) as journal:
                    unsettled = [job_id for job_id, attempt in journal.attempts.items() if not attempt.settled]
                    job_ids += dict.fromkeys((*unsettled, *journal.damaged))
            except StoreError as error:
                log.warning("%s", error)
                job_ids += [name] if self._has_own_directories and not name.startswith(".") else []
        return job_ids
