"""Keeps the subjob tables of open jobs in step with the store, whichever process wrote to it."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..htcondor import Attempt, Ledger
from ..htcondor.core.retrying import retry_store
from ..htcondor.ledger.base import Change
from ..stores.base import Damaged, Store
from .subjob_table import SubjobTable

#: The id in the ledger of the record about the store's driver. The ids of the driver's runs start with it.
DRIVER_ID = "pulsar-like-driver"
_IDS_PER_READ = 5000
_Locator = Callable[[str], tuple[SubjobTable, int] | None]


class CachedStore(Ledger):
    """A ledger that writes through to the store and to the tables, so that each attempt is in memory only once."""

    def __init__(self, store: Store) -> None:
        self.owner, self.patience = store.owner, store.patience
        #: This guards every table, and is notified when anything that a waiter may care about has changed.
        self.changed = threading.Condition()
        self.store = store
        self._reading = threading.Lock()
        self._tables: weakref.WeakValueDictionary[str, SubjobTable] = weakref.WeakValueDictionary()
        self._cursor: Any = None

    def _locator(self, opening: SubjobTable | None = None) -> _Locator:
        """Return a function that finds a subjob's table and its index there."""
        table_of = functools.cache(self._tables.get)

        def locate(job_id: str) -> tuple[SubjobTable, int] | None:
            table = opening or table_of(job_id.partition(".")[0])
            index = table.index_of(job_id) if table else None
            return None if table is None or index is None else (table, index)

        return locate

    def _cached(self) -> Callable[[str], Attempt | None]:
        locate = self._locator()

        def cached(job_id: str) -> Attempt | None:
            table, index = locate(job_id) or (None, 0)
            return table.attempts[index] if table else None

        return cached

    def read(self, job_ids: Sequence[str]) -> dict[str, Attempt]:
        return self.store.read(job_ids, self._cached())

    def write(self, changes: Sequence[Change]) -> bool:
        made = self.store.write(changes)
        if made:
            self._update_tables((new for _, new in changes), {}, self._locator())
        return made

    def _update_tables(self, attempts: Iterable[Attempt], damaged: Damaged, locate: _Locator) -> None:
        with self.changed:
            for attempt in attempts:
                if place := locate(attempt.job_id):
                    table, index = place
                    table.update(index, attempt)
            for job_id, error in damaged.items():
                if place := locate(job_id):
                    table, index = place
                    table.mark_damaged(index, error)
            self.changed.notify_all()

    def attach(self, table: SubjobTable, new: bool = False) -> SubjobTable:
        """Fill a table, and keep it up to date while it is its job's latest. A `new` job has nothing to read."""
        with self._reading:
            if not self._tables:
                _, self._cursor = self.store.changes(None)
            self._read([] if new else table.ids(range(table.size)), table)
            self._tables[table.uid] = table
        return table

    def sync(self, written: Sequence[str] = ()) -> None:
        """Read what has changed. The subjobs that the caller knows to have been `written` are read in any case."""
        with self._reading:
            revisions, cursor = self.store.changes(self._cursor)
            cached = self._cached()
            stale = [key for key, latest in revisions.items() if (have := cached(key)) and have.revision < latest]
            self._read(list(dict.fromkeys([*stale, *written])))
            self._cursor = cursor

    def _read(self, job_ids: list[str], opening: SubjobTable | None = None) -> None:
        for start in range(0, len(job_ids), _IDS_PER_READ):
            damaged = Damaged()
            read = functools.partial(self.store.read, job_ids[start : start + _IDS_PER_READ], self._cached(), damaged)
            self._update_tables(retry_store(read, self.patience).values(), damaged, self._locator(opening))

    def notify(self) -> None:
        with self.changed:
            self.changed.notify_all()


class ManagerLedger(Ledger):
    """The cached store as one manager sees it. The subjobs of other managers' jobs are not listed as its own."""

    def __init__(self, cache: CachedStore, name: str, kind: str | None) -> None:
        self.owner, self.patience = cache.owner, cache.patience
        self._cache, self._manager = cache, (name, kind)

    def read(self, job_ids: Sequence[str]) -> dict[str, Attempt]:
        return self._cache.read(job_ids)

    def write(self, changes: Sequence[Change]) -> bool:
        return self._cache.write(changes)

    def unsettled(self) -> list[str]:
        store, damaged = self._cache.store, Damaged()
        job_ids = store.unsettled()
        jobs = store.jobs(damaged=damaged)
        others = {job.uid for job in jobs if (job.manager["name"], job.manager["type"]) != self._manager}
        others.update(filter(None, map(store.uid_of, damaged)), [DRIVER_ID])
        return [job_id for job_id in job_ids if job_id.partition(".")[0] not in others]
