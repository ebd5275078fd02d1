"""A ledger in plain files, for hosts that keep a directory for each job."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import threading
import weakref
from typing import Callable, Iterator, Sequence

from ..core.attempt import Attempt
from ..core.errors import StoreError
from ..core.spec import check_job_id
from .base import Change, Ledger
from .journal import Journal, write_to

log = logging.getLogger(__name__)

_CACHED_JOURNALS = 32
# Each of them has a file open meanwhile.
_JOURNALS_AT_ONCE = 16


class FileLedger(Ledger):
    """Keeps each job in `root`/<job id>, or in the directory that `locate(job_id)` names.

    Jobs may share a directory, which makes a batch one write. `root` also tells this ledger's clusters from others'.
    """

    def __init__(self, root: str | os.PathLike[str], locate: Callable[[str], str] | None = None) -> None:
        self.root = os.path.abspath(root)
        self.owner = hashlib.sha256(os.fsencode(f"{os.uname().nodename}:{os.path.realpath(root)}")).hexdigest()[:24]
        self._locate = locate or (lambda job_id: os.path.join(self.root, check_job_id(job_id)))
        self._has_own_directories = locate is None
        # The first has the journals that are in use or were used lately. The second keeps the latter alive.
        self._journals: weakref.WeakValueDictionary[str, Journal] = weakref.WeakValueDictionary()
        self._recent: dict[str, Journal] = {}
        # This keeps alive the journals that a failed write has left with something to sync.
        self._unsynced: set[Journal] = set()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def _journal(self, directory: str) -> Iterator[Journal]:
        """Lend a directory's journal to this thread, up to date. Take several only in the order of their names."""
        with self._lock:
            journal = self._journals.get(directory) or Journal(os.path.abspath(directory))
            self._recent.pop(directory, None)
            self._journals[directory] = self._recent[directory] = journal
            if len(self._recent) > _CACHED_JOURNALS:
                del self._recent[next(iter(self._recent))]
        with journal.lock:
            try:
                journal.catch_up()
                self._unsynced.discard(journal)
                yield journal
            except BaseException:
                journal.forget()
                if journal.unsynced:
                    self._unsynced.add(journal)
                raise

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
        groups = sorted(self._by_directory(list(by_id)).items())
        made = 0
        for start in range(0, len(groups), _JOURNALS_AT_ONCE):
            with contextlib.ExitStack() as held:
                part = groups[start : start + _JOURNALS_AT_ONCE]
                made += write_to({held.enter_context(self._journal(name)): group for name, group in part}, by_id)
        return made == len(changes)

    def unsettled(self) -> list[str]:
        """Look in the directories right under `root`. A job whose record is damaged is listed, if it can be named."""
        job_ids: list[str] = []
        for name in sorted(os.listdir(self.root)) if os.path.isdir(self.root) else ():
            try:
                job_ids += self._unsettled_in(os.path.join(self.root, name))
            except StoreError as error:
                log.warning("%s", error)
                job_ids += [name] if self._has_own_directories and not name.startswith(".") else []
        return job_ids

    def _unsettled_in(self, directory: str) -> list[str]:
        with self._journal(directory) as journal:
            unsettled = [job_id for job_id, attempt in journal.attempts.items() if not attempt.settled]
            return list(dict.fromkeys((*unsettled, *journal.damaged)))
