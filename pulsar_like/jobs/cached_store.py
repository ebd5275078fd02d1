"""Keeps the subjob tables of open jobs in step with the store, whichever process wrote to it."""

import contextlib
import functools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..htcondor import Attempt, Ledger, StoreError
from ..htcondor.core.retrying import retry_store
from ..htcondor.ledger.base import Change
from ..stores import open_store
from ..stores.base import Damaged, DamagedRecord, Store
from ..stores.records import Chunk
from .codes import is_at_rest
from .subjob_table import SubjobTable, pages
from .summaries import read_summary, summarize, summary_id

log = logging.getLogger(__name__)

#: The id in the ledger of the record about the store's driver. The ids of the driver's runs start with it.
DRIVER_ID = "pulsar-like-driver"
_IDS_PER_READ = 5000
#: A client brings a large job's summary up to date when this many subjobs have come to rest.
SUMMARIZE_AFTER = 500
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
        self._partial_tables_attached = 0
        self._closed = False
        self._reopened: Store | None = None

    def close(self) -> None:
        self._closed = True
        self.store.close()

    def _readable_store(self) -> Store:
        """Return the store, opened again if need be, because a large job's results can be read after the close."""
        address = self.store.address
        if not self._closed or address is None:
            return self.store
        if self._reopened is None:
            if "://" not in address and not os.path.exists(address):
                raise StoreError(f"{self.store.label} has been deleted or moved")
            self._reopened = open_store(address)
            weakref.finalize(self, self._reopened.close)
        return self._reopened

    def chunk(self, key: str, index: int) -> Chunk | None:
        return self._readable_store().chunk(key, index)

    def read_for_table(self, job_ids: Sequence[str], damaged: Damaged) -> dict[str, Attempt]:
        return retry_store(lambda: self._readable_store().read(job_ids, damaged=damaged), self.patience)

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
            return table.in_memory(index) if table else None

        return cached

    def read(self, job_ids: Sequence[str]) -> dict[str, Attempt]:
        return self.store.read(job_ids, self._cached())

    def write(self, changes: Sequence[Change]) -> bool:
        attached = self._partial_tables_attached
        made = self.store.write(changes)
        if made:
            written = [new for _, new in changes]
            with self.changed:
                if attached != self._partial_tables_attached:
                    # A new table's summary may be later than this write, and has no revisions that would show it.
                    written = list(self.read_for_table([new.job_id for new in written], Damaged()).values())
                tables = self._update_tables(written, {}, self._locator(), written_here=True)
            for table in tables:
                self._summarize_if_due(table)
        return made

    def _update_tables(
        self,
        attempts: Iterable[Attempt],
        damaged: Damaged,
        locate: _Locator,
        written_here: bool = False,
        opening: bool = False,
    ) -> set[SubjobTable]:
        """Return the tables with more `to_summarize`, which falls to a subjob's writer and to whoever opens its job."""
        tables = set()
        with self.changed:
            for attempt in attempts:
                if place := locate(attempt.job_id):
                    table, index = place
                    table.update(index, attempt, written_here)
                    if (written_here or opening) and table.partial and is_at_rest(attempt):
                        table.to_summarize.append(attempt.job_id)
                        tables.add(table)
            for job_id, error in damaged.items():
                if place := locate(job_id):
                    table, index = place
                    table.mark_damaged(index, error)
            self.changed.notify_all()
        return tables

    def _summarize_if_due(self, table: SubjobTable) -> None:
        with self.changed:
            if len(table.to_summarize) < SUMMARIZE_AFTER:
                return
            job_ids, table.to_summarize = table.to_summarize, []
        self.summarize(table.uid, job_ids)

    def summarize(self, uid: str, job_ids: Sequence[str]) -> None:
        try:
            for page in pages(job_ids, _IDS_PER_READ):
                summarize(self.store, uid, page, self._cached())
        except StoreError as error:  # Their records stay unmarked, so whoever opens the job next does it.
            log.debug("The summary of a job could not be brought up to date: %s", error)

    def attach(self, table: SubjobTable, new: bool = False) -> SubjobTable:
        """Fill a table, and keep it up to date while it is its job's latest. A `new` job has nothing to read."""
        with self._reading:
            if not self._tables:
                _, self._cursor = self.store.changes(None)
            if not new:
                self._read(self._fill_from_summary(table) if table.partial else table.ids(range(table.size)), table)
            with self.changed:
                self._partial_tables_attached += table.partial and not new
                self._tables[table.uid], table.on_news = table, self.notify
        self._summarize_if_due(table)
        return table

    def _fill_from_summary(self, table: SubjobTable) -> Iterable[str]:
        """Give a new table what its job's summary says, and return the subjobs that have to be read as well."""
        job_ids, replaced = list[str](), table.to_summarize
        for job_id in self.store.unsummarized(table.uid):
            if job_id != summary_id(table.uid):
                (replaced if table.index_of(job_id) is None else job_ids).append(job_id)
        with contextlib.suppress(DamagedRecord):
            table.fill(retry_store(lambda: read_summary(self.store, table.uid, table.keys), self.patience))
            return job_ids
        table.codes[:] = bytes(table.size)
        return map(table.job_id, range(table.size))

    def sync(self, written: Sequence[str] = ()) -> None:
        """Read what has changed. The subjobs that the caller knows to have been `written` are read in any case."""
        with self._reading:
            revisions, cursor = self.store.changes(self._cursor)
            locate = self._locator()

            def is_stale(job_id: str) -> bool:
                table, index = locate(job_id) or (None, 0)
                return table is not None and table.revision(index) < revisions[job_id]

            self._read(dict.fromkeys([*filter(is_stale, revisions), *written]))
            self._cursor = cursor

    def _read(self, job_ids: Iterable[str], opening: SubjobTable | None = None) -> None:
        for page in pages(job_ids, _IDS_PER_READ):
            damaged = Damaged()
            found = retry_store(functools.partial(self.store.read, page, self._cached(), damaged), self.patience)
            self._update_tables(found.values(), damaged, self._locator(opening), opening=opening is not None)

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
