"""Which client submits a job, which delivers its outcomes, and whether they are still alive.

A claim only saves work and spares a live submitter's subjobs from recovery. That none starts twice is the protocol's
doing, whoever believes that they hold the claim.
"""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator

from ..htcondor import StoreError
from ..htcondor.core.retrying import retry_store
from ..managers.processes import is_alive, this_process
from ..stores.base import JobRecord, Store
from .errors import NoSuchJob

#: Holds a claim that is open to anyone.
NOBODY = "nobody"
BEAT_SECONDS = 10.0
#: A client on another host is taken for dead after this long without a sign of life.
SILENCE_SECONDS = 60.0


def expecting_outcomes(record: JobRecord) -> JobRecord:
    """There will be new outcomes, for which a client with a callback has to look out. Always a new record."""
    return record._replace(listener=record.listener or (NOBODY if record.notify else ""))


class Claims:
    def __init__(self, store: Store) -> None:
        self.me = f"{this_process()}#{os.urandom(4).hex()}"
        self._store = store
        self._beaten_at = -math.inf

    def beat(self) -> None:
        """Give a sign of life if one is due. It has to come before a claim."""
        now = time.monotonic()
        if now - self._beaten_at > BEAT_SECONDS:
            retry_store(lambda: self._store.beat(self.me), self._store.patience)
            self._beaten_at = now

    def resign(self) -> None:
        """Open all our claims to others."""
        if self._beaten_at > -math.inf:
            self._store.beat(self.me, alive=False)

    def is_open(self, holder: str) -> bool:
        """Is a claim ours already, or free to take?"""
        if holder in ("", NOBODY, self.me):
            return True
        alive = is_alive(holder.rpartition("#")[0])
        if alive is False:
            return True
        silence = retry_store(lambda: self._store.silence(holder), self._store.patience)
        return silence is None or (alive is None and silence > SILENCE_SECONDS)

    def current(self, record: JobRecord) -> JobRecord:
        found = retry_store(lambda: self._store.job(record.name), self._store.patience)
        if found is None or found.uid != record.uid:
            raise NoSuchJob(f"The job {record.name!r} has been forgotten")
        return found

    def replace(self, record: JobRecord) -> bool:
        """Store a changed record, unless another write has come since it was read."""
        following = record._replace(revision=record.revision + 1)
        return retry_store(lambda: self._store.update_job(following), self._store.patience)

    def amend(self, record: JobRecord, change: Callable[[JobRecord], JobRecord]) -> JobRecord:
        """Apply `change` to the stored record, which it returns as it is to leave it alone."""
        while True:
            record = self.current(record)
            new = change(record)
            if new is record:
                return record
            if self.replace(new):
                return new._replace(revision=new.revision + 1)

    def take(self, record: JobRecord, role: str) -> JobRecord:
        """Become the job's "submitter" or "listener", unless a live client is. Returns the record as it then is."""

        def change(stored: JobRecord) -> JobRecord:
            holder = getattr(stored, role)
            if holder == self.me or not self.is_open(holder):
                return stored
            self.beat()
            if role == "listener":
                return stored._replace(listener=self.me, notify=True)
            return expecting_outcomes(stored._replace(submitter=self.me))

        return self.amend(record, change)

    @contextlib.contextmanager
    def as_submitter(self, record: JobRecord) -> Iterator[bool]:
        """Hold the submitter's claim for a moment, if it is open. After an error it is left for recovery to find."""
        ours, heir = self.take(record, "submitter").submitter == self.me, NOBODY
        try:
            yield ours
            heir = ""
        finally:
            with contextlib.suppress(StoreError, NoSuchJob):
                self.amend(record, lambda r: r._replace(submitter=heir) if r.submitter == self.me else r)
