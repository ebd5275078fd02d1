"""Holds what all the jobs of one client share: its store, its leases and its managers."""

import contextlib
import json
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from ..htcondor import COMPLETE, SUBMITTING, Attempt, Change, Ledger, PulsarLikeError
from ..htcondor.core.values import storable
from ..managers import ManagerConfig, ManagerInterface
from ..stores import Damaged, DamagedRecord, Store, pages, stages, subjob_key
from .leases import Leases
from .staleness import Edits

#: The id in the ledger of the record about the store's driver. The ids of the driver's runs start with it.
DRIVER_ID = "pulsar-like-driver"


class ManagerLedger(Ledger):
    """The store as one manager sees it. The subjobs of other managers' jobs are not listed as its own."""

    def __init__(self, store: Store, home: str, name: str, kind: str | None) -> None:
        self.owner, self.patience, self.timer = store.owner, store.patience, store.timer
        self._store, self._home, self._manager = store, home, (name, kind)

    def read(self, job_ids: Sequence[str]) -> dict[str, Attempt]:
        return self._store.read(job_ids)

    def write(self, changes: Sequence[Change]) -> bool:
        self._note_edits([new for old, new in changes if new.status.state == COMPLETE and not old.status.final])
        return self._store.write(changes)

    def _note_edits(self, completed: Sequence[Attempt]) -> None:
        edits = Edits(self._home)
        for page in pages(completed):
            by_id, pairs = {attempt.job_id: attempt for attempt in page}, []
            for subjob in self._store.subjobs_by_key(list(filter(None, map(subjob_key, by_id)))):
                with contextlib.suppress(DamagedRecord):
                    if subjob.id in by_id and (noted := edits.noted(subjob, by_id[subjob.id])) != subjob:
                        pairs.append((subjob, noted))
            self._store.replace_subjobs(pairs)

    def unsettled(self) -> list[str]:
        jobs = self._store.jobs(damaged=Damaged())
        uids = [job.uid for job in jobs if (job.manager["name"], job.manager["type"]) == self._manager]
        found = self._store.find(["", *uids], [SUBMITTING, *stages.IN_FLIGHT, *stages.OUTGOING])
        return [entry.id for entry in found if not entry.id.startswith(DRIVER_ID)]


class Session:
    def __init__(self, store: Store, home: str) -> None:
        self.store, self.home, self.timer = store, home, store.timer
        self.leases = Leases(store)
        self.closed = threading.Event()
        #: The run of the driver that last answered this client, and when it did.
        self.answering_driver: str | None = None
        self.driver_answered_at = 0.0
        #: These managers have been seen to record what they launch, which another package's may fail to do.
        self.recording_managers: set[ManagerInterface] = set()
        self._pid = os.getpid()
        self._built: list[ManagerInterface] = []
        self._managers: dict[str, ManagerInterface] = {}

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

    def build(self, config: ManagerConfig) -> tuple[dict[str, Any], ManagerInterface]:
        """Return the JSON data from which any process can build a configuration's manager, and that manager."""
        self.check_open()
        config = config.resolved()
        ledger = ManagerLedger(self.store, self.home, config.name, config.type)
        manager = config.build(ledger, os.path.join(self.home, "managers", config.name))
        self._built.append(manager)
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
        with contextlib.ExitStack() as closing:
            while self._built:
                closing.callback(self._built.pop().shutdown)


def _key(described: Mapping[str, Any]) -> str:
    return json.dumps(storable(described), sort_keys=True, default=str)
