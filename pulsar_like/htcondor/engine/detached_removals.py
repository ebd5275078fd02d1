"""Keeps removals on record when a host is about to delete or reuse the directory that holds their jobs' ledger."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import time
import uuid
from typing import Container, Iterable, Sequence

from ..core.attempt import Attempt
from ..core.errors import StoreError
from ..ledger.base import Ledger, load, update
from ..ledger.files import FileLedger
from .removals import RemovalQueue

log = logging.getLogger(__name__)
# A cluster that was never opened removes itself after a day, and the name of its schedd may be a misspelling.
_UNRECORDED_LIFETIME = 7 * 86400


class _RemovalLedger(FileLedger):
    def __init__(self, directory: str) -> None:
        super().__init__(directory, lambda _: os.path.join(directory, "ledger"))
        #: By job id, the attempts whose removal this process has yet to confirm.
        self.owing: dict[str, Attempt] = {}
        #: Why the ledger could not be read.
        self.error: StoreError | None = None

    def unsettled(self) -> list[str]:
        """Raise StoreError if the one journal cannot be read, since it may name any job."""
        return self._unsettled_in(self._locate(""))


class DetachedRemovals:
    """Stores each batch of removals as a ledger under `root`, and hands it to the engine's queue of removals."""

    def __init__(self, root: str, queue: RemovalQueue) -> None:
        self._root, self._queue = os.path.abspath(root), queue
        #: The ledgers that the queue has been given, by the names of their directories.
        self._ledgers: dict[str, _RemovalLedger] = {}
        queue.on_confirmed = _note_confirmed
        self._read_directory()

    def add(self, attempts: Sequence[Attempt]) -> None:
        """Store attempts of different jobs, which owe a removal."""
        name, by_id = uuid.uuid4().hex, {attempt.job_id: attempt for attempt in attempts}
        ledger = _RemovalLedger(os.path.join(self._root, name))
        self._hand_over(ledger, update(ledger, map(Attempt, by_id), lambda blank: by_id[blank.job_id]))
        self._ledgers[name] = ledger

    def may_be_running(self, job_ids: Container[str]) -> list[Attempt]:
        """Return these jobs' attempts that have yet to leave the queue. Only a recorded cluster can have started.

        Raises StoreError while a ledger is unreadable or damaged, since it may hold such an attempt.
        """
        owing: list[Attempt] = []
        for ledger in self._read_directory():
            if ledger.error:
                raise ledger.error
            owing += ledger.owing.values()
        return [attempt for attempt in owing if attempt.job_id in job_ids and attempt.cluster is not None]

    def _read_directory(self) -> list[_RemovalLedger]:
        """Take up the removals that other engines have stored, and return all the ledgers."""
        try:
            names = os.listdir(self._root)
        except FileNotFoundError:
            return []
        ledgers = {name: self._ledgers.get(name) or self._take_up(name) for name in names}
        self._ledgers = {name: ledger for name, ledger in ledgers.items() if ledger.owing}
        return list(ledgers.values())

    def _take_up(self, name: str) -> _RemovalLedger:
        ledger = _RemovalLedger(os.path.join(self._root, name))
        try:
            attempts = load(ledger, ledger.unsettled())
        except StoreError as error:
            ledger.error = StoreError(
                f"An ended job may still be running, so no job is sent. {error}. If that cannot be mended, remove the"
                f" jobs that should not be in the queue with condor_rm, and then delete {ledger.root}."
            )
            log.warning("%s", ledger.error)
            return ledger
        owing = list(filter(_is_still_owed, attempts))
        with contextlib.suppress(OSError):
            # An empty directory may be one that another process is filling just now.
            if not owing and (attempts or time.time() > os.path.getmtime(ledger.root) + 3600):
                shutil.rmtree(ledger.root)
        self._hand_over(ledger, owing)
        return ledger

    def _hand_over(self, ledger: _RemovalLedger, owing: Sequence[Attempt]) -> None:
        ledger.owing = {attempt.job_id: attempt for attempt in owing}
        self._queue.add(ledger, owing)


def _is_still_owed(attempt: Attempt) -> bool:
    """Another process may have confirmed a removal since its ledger was listed."""
    return attempt.removal_owed and (attempt.cluster is not None or time.time() < attempt.began + _UNRECORDED_LIFETIME)


def _note_confirmed(ledger: Ledger, job_ids: Iterable[str]) -> None:
    if isinstance(ledger, _RemovalLedger):
        for job_id in job_ids:
            ledger.owing.pop(job_id, None)
        if not ledger.owing:
            shutil.rmtree(ledger.root, ignore_errors=True)
