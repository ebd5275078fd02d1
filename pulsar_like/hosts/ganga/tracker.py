"""Holds the session's engine, and the one thread that follows jobs and settles what a killed session left."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import GangaCore.Core
from GangaCore.Core.GangaRepository import getRegistry
from GangaCore.Core.GangaRepository.Registry import RegistryLockError
from GangaCore.Core.GangaThread import GangaThread
from GangaCore.GPIDev.Base.Proxy import stripProxy
from GangaCore.GPIDev.Lib.Job.utils import lazyLoadJobStatus
from GangaCore.Utility.Config import getConfig

from ... import metrics
from ...htcondor import Destination, Engine, FileLedger, JobStatus, PulsarLikeError
from . import NAME
from .jobs import LIVE, UNSENT, apply_status, flush, ledger_directory, log, roll_up, set_status, statuses_of, subjobs_in

#: This file marks a master for recovery. It is made before the first job is sent, and a start-up removes it once all
#: the master's jobs have ended and left the queue.
_OPEN = "open"
#: How long start-up waits for recovery before leaving it to the background.
_START_SECONDS = 10


class Tracker(GangaThread):  # type: ignore[misc]
    """Follows jobs while Ganga's monitoring is on, including a master that is being submitted, which Ganga skips."""

    def __init__(self) -> None:
        super().__init__(name=NAME)
        self._root = ledger_directory("any").parents[1]
        self._removals = self._root / "pulsar_like_removals"
        #: This is held while statuses are fetched and put on jobs, so that an old one never lands on a new attempt.
        self.lock = threading.RLock()
        self._submitting: dict[int, Any] = {}
        self._unsaved: list[Any] = []
        self._began = _now()
        self._due, self._tried_recovery = threading.Event(), threading.Event()
        self._complaints: dict[int, str] = {}

    @functools.cached_property
    def engine(self) -> Engine:
        """Return the engine. It is made on first use, so that a mistake in the settings does not stop Ganga's start."""
        ledger = FileLedger(self._root, lambda job_id: _ledger_of(job_id.partition(".")[0]))
        defaults = {"should_transfer_files": "YES"}
        destination = Destination(defaults, getConfig(NAME)["settings"], source=f"[{NAME}] settings")
        engine = Engine(ledger, destination, removal_directory=str(self._removals))
        metrics.observe(engine, "ganga")
        return engine

    def begin(self) -> None:
        self.start()
        self._tried_recovery.wait(_START_SECONDS)

    def wake(self) -> None:
        self._due.set()

    def stop(self) -> None:
        super().stop()
        self.wake()

    def mark_for_recovery(self, job: Any) -> None:
        directory = ledger_directory((job.master or job).id)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / _OPEN).touch()

    @contextlib.contextmanager
    def submitting(self, owner: Any) -> Iterator[None]:
        master = owner.master or owner
        with self.lock:
            self._submitting[master.id] = owner
        try:
            yield
        finally:
            with self.lock:
                self._submitting.pop(master.id, None)

    def apply_statuses(self, jobs: Mapping[str, Any], statuses: Mapping[str, JobStatus]) -> None:
        with self.lock:
            for key, job in jobs.items():
                try:
                    apply_status(job, statuses[key])
                except Exception as error:  # A post-processor's error must not keep the other jobs from being updated.
                    log.error("Job %s could not be updated: %s", key, error)

    def save_later(self, jobs: Iterable[Any]) -> None:
        """Leave these subjobs to Ganga's background flush, and not to `submit()`. The ledger has all that is new."""
        with self.lock:
            for job in jobs:
                job._dirty = False
                self._unsaved.append(job)

    def _allow_saving(self) -> None:
        with self.lock:
            if not self._submitting or self.should_stop():
                while self._unsaved:
                    self._unsaved.pop()._setDirty()

    def run(self) -> None:
        if any(self._removals.glob("*")):
            try:  # A new engine takes up the removals of jobs that were removed during an outage.
                log.info("%d removed job(s) may still be in HTCondor's queue", self.engine.census().pending_removals)
            except PulsarLikeError as error:
                log.warning("Removed jobs cannot be taken out of HTCondor's queue yet: %s", error)
        left = self._jobs_to_recover()
        while not self.should_stop():
            left = [job for job in left if not self._try_step(self._recover, job)]
            self._tried_recovery.set()
            monitor = GangaCore.Core.monitoring_component
            if monitor and monitor.enabled:
                for job in [*monitor.active_backends.get(NAME, ()), *list(self._submitting.values())]:
                    self._try_step(self._follow, job)
            self._due.wait(getConfig(NAME)["poll_rate"])
            self._due.clear()
            self._allow_saving()
        if "engine" in vars(self):
            self.engine.shutdown()
        self.unregister()

    def _try_step(self, step: Callable[[Any], None], job: Any) -> bool:
        try:
            step(job)
        except RegistryLockError:  # Another session has locked the job. If that session is dead, its lock will expire.
            return False
        except Exception as error:
            if self._complaints.get(job.id) != str(error):
                log.warning("Job %s cannot be brought up to date yet: %s", job.id, error)
            self._complaints[job.id] = str(error)
            return False
        return True

    def _follow(self, job: Any) -> None:
        if job.id not in self._submitting and lazyLoadJobStatus(job) not in LIVE:
            return
        job._getSessionLock()
        with self.lock:
            busy = (job.master or job).id in self._submitting
            if busy and not job.subjobs:  # Ganga is about to set its status.
                return
            jobs = subjobs_in(job, LIVE)
            self.apply_statuses(jobs, self.engine.status(jobs))
            if not busy and job.status in LIVE:
                roll_up(job)

    def _jobs_to_recover(self) -> list[Any]:
        """Return the jobs that need recovery. Ganga's index is as of its last clean exit, so it cannot tell alone."""
        registry, left = getRegistry("jobs"), []
        for key, job in registry.items():
            with contextlib.suppress(OSError, AttributeError):
                if (ledger_directory(key) / _OPEN).exists() or (
                    lazyLoadJobStatus(job) in UNSENT
                    and f'name="{NAME}"'.encode() in Path(registry.repository.get_fn(key)).read_bytes()
                ):
                    left.append(job)
        return left

    def _recover(self, job: Any) -> None:
        if lazyLoadJobStatus(job) == "removed":
            return
        ours_since = _now()
        if not _claim(job):
            ours_since = self._began
        with self.lock:
            if type(job.backend).__name__ != NAME or job.time.timestamps.get("submitting", datetime.min) > ours_since:
                return
            if (ledger_directory(job.id) / _OPEN).exists():
                self._settle(job)
            elif job.status == "submitting" or (job.status == "new" and job.subjobs):  # Nothing was sent.
                set_status(job, "submitting")
                job.updateStatus("new")
        flush(job)
        if job.status != "submitting":
            job._releaseSessionLockAndFlush()

    def _settle(self, job: Any) -> None:
        ids, jobs = list(statuses_of(job)), subjobs_in(job, (*UNSENT, *LIVE))
        self.apply_statuses(jobs, self.engine.recover(ids))
        if jobs or job.status in (*UNSENT, *LIVE):
            roll_up(job)
        elif all(attempt.settled for attempt in self.engine.ledger.read(ids).values()):
            (ledger_directory(job.id) / _OPEN).unlink()


@functools.lru_cache(maxsize=256)
def _ledger_of(master_id: str) -> str:
    return str(ledger_directory(master_id))


def _now() -> datetime:
    return datetime.now(timezone.utc).replace(tzinfo=None)


def _claim(job: Any) -> bool:
    """Lock the job and load it afresh, since another session may have changed it. Return False if we held the lock."""
    if getattr(job, "_registry_locked", False):
        return False
    job._getSessionLock()
    registry = job._getRegistry()
    with registry._flush_lock, job.const_lock:
        registry.repository.load([job.id])
        if job.subjobs:
            stripProxy(job._subjobs_proxy()).objects = job.subjobs
    return True


@functools.cache
def tracker() -> Tracker:
    return Tracker()
