"""Keeping tallies in step with the store, whichever process wrote to it."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..htcondor import Attempt, Ledger
from ..htcondor.core.retrying import retry_store
from ..htcondor.ledger.base import Change, load
from ..stores.base import Store
from .tally import Tally

_IDS_PER_READ = 5000


class Feed(Ledger):
    """As a ledger, it is the store. What a manager writes through it is in the tallies at once, and in memory once."""

    def __init__(self, store: Store) -> None:
        self.owner, self.patience = store.owner, store.patience
        #: Guards every tally, and is notified when anything that a waiter may care about has changed.
        self.changed = threading.Condition()
        self._store = store
        self._reading = threading.Lock()
        self._tallies: weakref.WeakValueDictionary[str, Tally] = weakref.WeakValueDictionary()
        self._cursor: Any = None

    def _known(self) -> Callable[[str], Attempt | None]:
        tally_of = functools.cache(self._tallies.get)

        def known(job_id: str) -> Attempt | None:
            uid, _, index = job_id.partition(".")
            tally = tally_of(uid)
            return tally.attempts[int(index)] if tally else None

        return known

    def read(self, job_ids: Sequence[str]) -> dict[str, Attempt]:
        return self._store.read(job_ids, self._known())

    def write(self, changes: Sequence[Change]) -> bool:
        made = self._store.write(changes)
        if made:
            self._take(new for _, new in changes)
        return made

    def unsettled(self) -> list[str]:
        return self._store.unsettled()

    def _take(self, attempts: Iterable[Attempt], opening: Tally | None = None) -> None:
        tally_of = functools.cache(self._tallies.get)
        with self.changed:
            for attempt in attempts:
                uid, _, index = attempt.job_id.partition(".")
                if tally := opening or tally_of(uid):
                    tally.update(int(index), attempt)
            self.changed.notify_all()

    def open(self, uid: str, size: int, new: bool = False) -> Tally:
        """A tally that is kept up to date for as long as it is referred to. A `new` job has nothing to read."""
        with self._reading:
            tally = self._tallies.get(uid)
            if tally is None:
                if not self._tallies:
                    self._cursor = retry_store(lambda: self._store.changes(None), self._store.patience)[1]
                tally = Tally(uid, size)
                self._read([] if new else [tally.job_id(index) for index in range(size)], tally)
                self._tallies[uid] = tally
            return tally

    def sync(self, written: Sequence[str] = ()) -> None:
        """Take in what has changed. The subjobs that the caller knows to be `written` are read in any case."""
        with self._reading:
            revisions, cursor = retry_store(lambda: self._store.changes(self._cursor), self.patience)
            known = self._known()
            stale = [
                job_id for job_id, latest in revisions.items() if (have := known(job_id)) and have.revision < latest
            ]
            self._read(list(dict.fromkeys([*stale, *written])))
            self._cursor = cursor

    def _read(self, job_ids: list[str], opening: Tally | None = None) -> None:
        for start in range(0, len(job_ids), _IDS_PER_READ):
            self._take(load(self, job_ids[start : start + _IDS_PER_READ]), opening)

    def notify(self) -> None:
        with self.changed:
            self.changed.notify_all()
