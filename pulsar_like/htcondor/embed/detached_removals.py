"""Keeps a removal on record when the host is about to delete or reuse the directory that holds the job's ledger."""

from __future__ import annotations

import logging
import os
import shutil
import time
import uuid

from ..core.attempt import Attempt
from ..core.errors import StoreError
from ..engine.removals import RemovalQueue
from ..ledger.base import Ledger, load, update
from ..ledger.files import FileLedger

log = logging.getLogger(__name__)
# A cluster that was never opened removes itself after a day, and the name of its schedd may be a misspelling.
_UNRECORDED_LIFETIME = 7 * 86400


class _OneRemoval(FileLedger):
    def __init__(self, directory: str) -> None:
        super().__init__(directory, lambda _: os.path.join(directory, "ledger"))

    def delete(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)


class DetachedRemovals:
    """Stores each removal as a ledger of its own under `root`, and hands it to the engine's queue of removals."""

    def __init__(self, root: str, queue: RemovalQueue) -> None:
        self._root = root
        self._queue = queue
        queue.on_confirmed = self._confirmed

    def add(self, attempt: Attempt) -> None:
        ledger = _OneRemoval(os.path.join(self._root, uuid.uuid4().hex))
        self._queue.add(ledger, update(ledger, [Attempt(attempt.job_id)], lambda _: attempt))

    def resume(self) -> None:
        """Take up the removals that an earlier process left."""
        try:
            names = sorted(os.listdir(self._root))
        except FileNotFoundError:
            return
        for ledger in (_OneRemoval(os.path.join(self._root, name)) for name in names):
            try:
                attempts = load(ledger, ledger.unsettled())
            except StoreError as error:
                log.warning("An ended job may still be in the queue, and cannot be removed: %s", error)
                continue
            unremoved = [a for a in attempts if a.cluster is not None or time.time() < a.began + _UNRECORDED_LIFETIME]
            # An empty directory may be one that another process is filling just now.
            if not unremoved and (attempts or _is_old(ledger.root)):
                ledger.delete()
            self._queue.add(ledger, unremoved)

    @staticmethod
    def _confirmed(ledger: Ledger) -> None:
        if isinstance(ledger, _OneRemoval):
            ledger.delete()


def _is_old(directory: str) -> bool:
    try:
        return time.time() > os.path.getmtime(directory) + 3600
    except OSError:
        return False
