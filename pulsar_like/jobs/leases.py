"""Records which client sends a job and which delivers its outcomes, and tells whether those are still alive.

A lease only saves work, and keeps recovery away from a live submitter's subjobs. It is the submit-once protocol that
keeps a subjob from starting twice, whoever believes that they hold the lease.
"""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from ..htcondor import StoreError
from ..managers.processes import is_alive, this_process
from ..stores.base import Store
from ..stores.records import Chunk, JobRecord
from .errors import NoSuchJob

#: As the holder of a lease, this says that there is work to do and that any client may take it.
NOBODY = "nobody"
HEARTBEAT_SECONDS = 10.0
#: A client on another host is taken for dead after this long without a heartbeat.
SILENCE_SECONDS = 60.0


def expecting_outcomes(record: JobRecord) -> JobRecord:
    """Return a new record, which tells the clients with a callback that the job will have more outcomes."""
    return record._replace(listener=record.listener or (NOBODY if record.notify else ""))


def with_work_to_send(record: JobRecord) -> JobRecord:
    """Return a new record, which also tells recovery and the driver that the job has something to send."""
    return expecting_outcomes(record._replace(submitter=record.submitter or NOBODY))


class Leases:
    def __init__(self, store: Store) -> None:
        self.me = f"{this_process()}#{os.urandom(4).hex()}"
        self._store = store
        self._last_heartbeat = -math.inf

    def heartbeat(self) -> None:
        """Record a heartbeat if one is due. One has to be recorded before a lease is taken."""
        now = time.monotonic()
        if now - self._last_heartbeat > HEARTBEAT_SECONDS:
            self._store.beat(self.me)
            self._last_heartbeat = now

    def release_all(self) -> None:
        """Open all our leases to others. If the store does not answer at once, they open when this process ends."""
        self._store.patience = 0
        with contextlib.suppress(StoreError):
            if self._last_heartbeat > -math.inf:
                self._store.beat(self.me, alive=False)

    def is_open(self, holder: str) -> bool:
        """Say whether a lease is ours already, or is free to take."""
        if holder in ("", NOBODY, self.me):
            return True
        alive = is_alive(holder.rpartition("#")[0])
        if alive is False:
            return True
        silence = self._store.silence(holder)
        return silence is None or (alive is None and silence > SILENCE_SECONDS)

    def current(self, record: JobRecord) -> JobRecord:
        """Read a job's record again. Raises NoSuchJob."""
        found = self._store.job(record.name)
        if found is None or found.uid != record.uid:
            raise NoSuchJob(f"The job {record.name!r} has been forgotten")
        return found

    def replace(self, record: JobRecord, chunks: Sequence[Chunk] = ()) -> bool:
        """Store a changed record, unless another write has come since it was read."""
        return self._store.update_job(record._replace(revision=record.revision + 1), chunks)

    def update(self, record: JobRecord, change: Callable[[JobRecord], JobRecord]) -> JobRecord:
        """Apply `change` to the stored record. It returns its argument to leave the record alone."""
        while True:
            record = self.current(record)
            new = change(record)
            if new is record:
                return record
            if self.replace(new):
                return new._replace(revision=new.revision + 1)

    def take(self, record: JobRecord, role: Literal["submitter", "listener"]) -> JobRecord:
        """Take a job's lease unless a live client holds it, and return the record as it then is."""

        def change(stored: JobRecord) -> JobRecord:
            holder = getattr(stored, role)
            if holder == self.me or not self.is_open(holder):
                return stored
            self.heartbeat()
            if role == "listener":
                return stored._replace(listener=self.me, notify=True)
            return expecting_outcomes(stored._replace(submitter=self.me))

        return self.update(record, change)

    @contextlib.contextmanager
    def as_submitter(self, record: JobRecord, then: str = "") -> Iterator[bool]:
        """Hold the submitter's lease for a moment, if it is open, and `then` pass it on.

        After an error, or if the job was updated meanwhile, the lease is left for recovery to find.
        """
        ours, successor = self.take(record, "submitter").submitter == self.me, NOBODY

        def pass_on(stored: JobRecord) -> JobRecord:
            if stored.submitter != self.me:
                return stored
            return stored._replace(submitter=NOBODY if stored.superseded else successor)

        try:
            yield ours
            successor = then
        finally:
            with contextlib.suppress(StoreError, NoSuchJob):
                self.update(record, pass_on)
