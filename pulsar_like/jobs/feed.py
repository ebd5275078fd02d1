"""Keeping tallies in step with the store, whichever process wrote to it."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

from ..htcondor.ledger import answered
from ..stores.base import Store
from .tally import Tally, split_id

_IDS_PER_READ = 5000


class Feed:
    def __init__(self, store: Store) -> None:
        #: Guards every tally, and is notified when anything that a waiter may care about has changed.
        self.changed = threading.Condition()
        self._store = store
        self._reading = threading.Lock()
        self._tallies: weakref.WeakValueDictionary[str, Tally] = weakref.WeakValueDictionary()
        self._cursor: Any = None

    def open(self, uid: str, size: int, new: bool = False) -> Tally:
        """A tally that is kept up to date for as long as it is referred to. A `new` job has nothing to read."""
        with self._reading:
            tally = self._tallies.get(uid)
            if tally is None:
                if not self._tallies:
                    self._cursor = answered(lambda: self._store.changes(None), self._store.patience)[1]
                tally = Tally(uid, size)
                self._read([] if new else [tally.job_id(index) for index in range(size)], {uid: tally})
                self._tallies[uid] = tally
            return tally

    def sync(self, written: Sequence[str] = ()) -> None:
        """Take in what has changed. The subjobs that the caller knows to be `written` are read in any case."""
        with self._reading:
            revisions, cursor = answered(lambda: self._store.changes(self._cursor), self._store.patience)
            stale = dict.fromkeys(written)
            tallies: dict[str, Tally] = {}
            for job_id, revision in {**dict.fromkeys(written, 0), **revisions}.items():
                uid, _, index = job_id.partition(".")
                tally = tallies.get(uid) or self._tallies.get(uid)
                if tally is not None:
                    tallies[uid] = tally
                    if tally.attempts[int(index)].revision < revision:
                        stale[job_id] = None
            self._read(list(stale), tallies)
            self._cursor = cursor

    def _read(self, job_ids: list[str], tallies: dict[str, Tally]) -> None:
        for start in range(0, len(job_ids), _IDS_PER_READ):
            part = job_ids[start : start + _IDS_PER_READ]
            found = answered(lambda: self._store.read(part), self._store.patience)  # noqa: B023
            with self.changed:
                for job_id in filter(found.__contains__, part):
                    uid, index = split_id(job_id)
                    tallies[uid].update(index, found[job_id])
                self.changed.notify_all()

    def notify(self) -> None:
        with self.changed:
            self.changed.notify_all()
