"""Removals that are still owed when a host is about to delete or reuse the job's directory."""

from __future__ import annotations

import logging
import os
import shutil
import threading
import time
import uuid
from typing import Callable

from ..core.attempt import Attempt
from ..core.destination import Destination, Pool, from_terms
from ..core.errors import PulsarLikeError
from ..ledger.base import MemoryLedger, load, update
from ..ledger.files import FileLedger
from ..schedd.lookup import Lookup
from .submit_once import SubmitOnce

log = logging.getLogger(__name__)


def _lapsed(attempt: Attempt) -> bool:
    """A cluster that was never released removes itself after a day, and its schedd may be a misspelling."""
    return attempt.cluster is None and time.time() > attempt.began + 7 * 86400


class RemovalQueue:
    """Keeps each debt as a ledger of its own under `root`, and pays on a thread that runs only while there is any."""

    def __init__(self, root: str, lookup: Callable[[Destination], Lookup], stop: threading.Event) -> None:
        self._root = root
        self._lookup = lookup
        self._stop = stop
        self._lock = threading.Lock()
        self._paying = False
        self._complaint = ""

    def _ledger(self, name: str) -> FileLedger:
        directory = os.path.join(self._root, name)
        return FileLedger(directory, lambda _: os.path.join(directory, "ledger"))

    def _names(self) -> list[str]:
        return sorted(os.listdir(self._root)) if os.path.isdir(self._root) else []

    def add(self, attempt: Attempt) -> None:
        with self._lock:
            update(self._ledger(uuid.uuid4().hex), [Attempt(attempt.job_id)], lambda _: attempt)
        self.resume()

    def resume(self) -> None:
        with self._lock:
            if not self._paying and self._names():
                self._paying = True
                threading.Thread(target=self._run, name="pulsar_like debts", daemon=True).start()

    def _run(self) -> None:
        pause = 0.2
        while not self._stop.wait(pause):
            with self._lock:
                names = self._names()
                if not names:
                    self._paying = False
                    return
            self._pay(names)
            pause = min(pause * 1.5, 30.0)

    def _pay(self, names: list[str]) -> None:
        # A job id can owe twice, for two of its host's attempts, and a call to the schedd takes it once.
        batches: dict[Pool, dict[str, tuple[str, Attempt]]] = {}
        for name in names:
            try:
                ledger = self._ledger(name)
                attempts = [a for a in load(ledger, ledger.unsettled()) if not _lapsed(a)]
                for attempt in attempts:
                    batches.setdefault(from_terms(attempt.terms).pool, {}).setdefault(attempt.job_id, (name, attempt))
                if not attempts:
                    self._clear(name)
            except PulsarLikeError as error:
                self._complain(error)
        for batch in batches.values():
            attempts, scratch = [attempt for _, attempt in batch.values()], MemoryLedger()
            scratch.write([(Attempt(attempt.job_id), attempt) for attempt in attempts])
            try:
                for attempt in SubmitOnce(scratch, self._lookup(from_terms(attempts[0].terms)), 0).remove(attempts):
                    if attempt.settled:
                        self._clear(batch[attempt.job_id][0])
            except PulsarLikeError as error:
                self._complain(error)

    def _clear(self, name: str) -> None:
        shutil.rmtree(os.path.join(self._root, name), ignore_errors=True)

    def _complain(self, error: PulsarLikeError) -> None:
        if str(error) != self._complaint and not self._stop.is_set():
            log.warning("Ended jobs may still be in the queue, and their removal is tried again: %s", error)
        self._complaint = str(error)
