"""Records which client sends a job and which delivers its outcomes, and tells whether those are still alive.

A lease only saves work, and keeps recovery away from a live submitter's subjobs. It is the submit-once protocol that
keeps a subjob from starting twice, whoever believes that they hold the lease.
"""

import contextlib
import enum
import math
import os
from collections.abc import Callable, Iterator
from typing import Literal

from ..htcondor import StoreError
from ..managers.processes import is_alive, this_process
from ..stores import NOBODY, JobRecord, Store
from .errors import NoSuchJob

HEARTBEAT_SECONDS = 10.0
#: A client on another host is taken for dead after this long without a heartbeat.
SILENCE_SECONDS = 60.0


class Lease(enum.Enum):
    #: Nobody holds it, because nothing is left to do.
    UNNEEDED = enum.auto()
    #: Work is left, and its holder has died or handed it back.
    FREE = enum.auto()
    OURS = enum.auto()
    THEIRS = enum.auto()


def reread(store: Store, record: JobRecord) -> JobRecord:
    """Read a job's record again. Raises NoSuchJob."""
    found = store.job(record.name)
    if found is None or found.uid != record.uid:
        raise NoSuchJob(f"The job {record.name!r} has been forgotten")
    return found


def replace_record(store: Store, *records: JobRecord) -> bool:
    """Store each changed record, unless another write has come since it was read. Return True if all were stored."""
    return store.update_job(*(record._replace(revision=record.revision + 1) for record in records))


def change_record(store: Store, record: JobRecord, change: Callable[[JobRecord], JobRecord]) -> JobRecord:
    """Apply `change` to the stored record, and return the result. It returns its argument to leave the record alone."""
    while True:
        record = reread(store, record)
        new = change(record)
        if new is record:
            return record
        if replace_record(store, new):
            return new._replace(revision=new.revision + 1)


def with_work_to_do(record: JobRecord) -> JobRecord:
    """Return a record that tells recovery, the driver and clients with a callback that the job has more to come."""
    listener = record.listener or (NOBODY if record.notify else "")
    return record._replace(submitter=record.submitter or NOBODY, listener=listener)


class Leases:
    def __init__(self, store: Store) -> None:
        self.me = f"{this_process()}#{os.urandom(4).hex()}"
        #: The uids of the jobs whose sending was cut short, so that a start barrier may still be closed. Their lease is
        #: not given up until the schedd has said otherwise, because nobody looks after a job that has no submitter.
        self.cut_short: set[str] = set()
        self._store = store
        self._last_heartbeat = -math.inf

    def heartbeat(self) -> None:
        """Record a heartbeat if one is due. One has to be recorded before a lease is taken."""
        now = self._store.timer.monotonic()
        if now - self._last_heartbeat > HEARTBEAT_SECONDS:
            self._store.beat(self.me)
            self._last_heartbeat = now

    def release_all(self) -> None:
        """Open all our leases to others. If the store does not answer at once, they open when this process ends."""
        self._store.patience = 0
        with contextlib.suppress(StoreError):
            if self._last_heartbeat > -math.inf:
                self._store.beat(self.me, alive=False)

    def held_by(self, holder: str) -> Lease:
        """Say what it means that a record names this holder."""
        known = {"": Lease.UNNEEDED, NOBODY: Lease.FREE, self.me: Lease.OURS}
        if holder in known:
            return known[holder]
        alive = is_alive(holder.rpartition("#")[0])
        if alive is False:
            return Lease.FREE
        silence = self._store.silence(holder)
        return Lease.FREE if silence is None or (alive is None and silence > SILENCE_SECONDS) else Lease.THEIRS

    def claimed(self, record: JobRecord) -> JobRecord:
        """Return the record with this client as its submitter, unless a live client is. The caller stores it."""
        lease = self.held_by(record.submitter)
        if lease in (Lease.OURS, Lease.THEIRS):
            return record
        if lease is Lease.FREE:
            self.cut_short.add(record.uid)
        self.heartbeat()
        return with_work_to_do(record._replace(submitter=self.me))

    def acquire(self, record: JobRecord, role: Literal["submitter", "listener"]) -> JobRecord:
        """Take a job's lease unless a live client holds it, and return the record as it then is."""

        def change(stored: JobRecord) -> JobRecord:
            if role == "submitter":
                return self.claimed(stored)
            if self.held_by(stored.listener) in (Lease.OURS, Lease.THEIRS):
                return stored
            self.heartbeat()
            return stored._replace(listener=self.me, notify=True)

        return change_record(self._store, record, change)

    @contextlib.contextmanager
    def as_submitter(self, record: JobRecord, then: str = "") -> Iterator[bool]:
        """Hold the submitter's lease for a moment, if it can be had, and `then` pass it on.

        After an error, or if the job was changed meanwhile, the lease is left for the next client to find.
        """
        taken, successor = self.acquire(record, "submitter"), NOBODY

        def pass_on(stored: JobRecord) -> JobRecord:
            if stored.submitter != self.me:
                return stored
            is_unchanged = (stored.version, stored.waiting_for) == (record.version, record.waiting_for)
            return stored._replace(submitter=successor if is_unchanged else NOBODY)

        try:
            yield taken.submitter == self.me
            successor = then
        finally:
            with contextlib.suppress(StoreError, NoSuchJob):
                change_record(self._store, record, pass_on)
