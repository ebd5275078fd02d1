"""Holds what all the jobs of one client share."""

import contextlib
import json
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from ..htcondor import PulsarLikeError
from ..htcondor.core.values import storable
from ..htcondor.engine.launch import LARGEST_SHARED_BATCH
from ..managers import ManagerConfig, ManagerInterface
from ..stores.base import Store
from ..stores.records import JobRecord
from .cached_store import CachedStore, ManagerLedger
from .leases import Leases
from .open_job import OpenJob


class LaunchSlots:
    """Bounds one manager's launches in progress, however many jobs are being submitted."""

    def __init__(self) -> None:
        # Large launches take much memory. Small ones have to overlap in order to share a cluster.
        self._large, self._small = threading.Semaphore(4), threading.Semaphore(32)

    def for_batch(self, subjobs: int) -> threading.Semaphore:
        return self._small if subjobs <= LARGEST_SHARED_BATCH else self._large


class Context:
    def __init__(self, store: Store, home: str) -> None:
        self.store = store
        self.home = home
        self.cache = CachedStore(store)
        self.leases = Leases(store)
        self.closed = threading.Event()
        self.launch_slots: dict[ManagerInterface, LaunchSlots] = {}
        self._pid = os.getpid()
        self._managers: dict[str, ManagerInterface] = {}
        self._managers_lock = threading.Lock()
        self._jobs: weakref.WeakValueDictionary[str, OpenJob] = weakref.WeakValueDictionary()
        self._jobs_lock = threading.Lock()

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child, which has the parent's objects but none of its threads."""
        return self._pid != os.getpid()

    def check_process(self) -> None:
        if self.inherited:
            raise PulsarLikeError(
                "This Client was opened before a fork, and works only in the parent process. Open a new Client in the"
                " child: Client().job(name) finds the same job."
            )

    def check_open(self) -> None:
        self.check_process()
        if self.closed.is_set():
            raise PulsarLikeError("The client has been closed")

    def open_job(self, record: JobRecord, new_rows: Sequence[str] | None = None) -> OpenJob:
        """Return this client's one OpenJob for a record. `new_rows` are the specs of a job that is not stored yet."""
        with self._jobs_lock:
            job = self._jobs.get(record.uid)
            if job is None:
                job = self._jobs[record.uid] = OpenJob(self, record, new_rows)
        job.apply(record)
        return job

    @property
    def open_jobs(self) -> list[OpenJob]:
        with self._jobs_lock:
            return list(self._jobs.values())

    def build(self, config: ManagerConfig) -> tuple[dict[str, Any], ManagerInterface]:
        """Return the JSON data from which any process can build a configuration's manager, and that manager."""
        config = config.resolved()
        with self._managers_lock:
            self.check_open()
            ledger = ManagerLedger(self.cache, config.name, config.type)
            manager = config.build(ledger, os.path.join(self.home, "managers", config.name))
            self.launch_slots[manager] = LaunchSlots()
            key = _key({"name": config.name, "type": config.type, "settings": manager.settings})
            return json.loads(key), self._managers.setdefault(key, manager)

    def manager(self, described: Mapping[str, Any]) -> ManagerInterface:
        """Return the manager that `build` described with this data."""
        key = _key(described)
        if key not in self._managers:
            config = ManagerConfig(described["name"], described["type"], described["settings"])
            _, built = self.build(config.already_accepted())
            self._managers.setdefault(key, built)
        return self._managers[key]

    def shut_down_managers(self) -> None:
        """Shut every manager down, even if one of them raises."""
        with self._managers_lock, contextlib.ExitStack() as closing:
            for manager in self.launch_slots:
                closing.callback(manager.shutdown)


def _key(described: Mapping[str, Any]) -> str:
    return json.dumps(storable(described), sort_keys=True, default=str)
