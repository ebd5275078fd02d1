"""`local`: child processes of this one, for when there is no pool."""

import logging
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..htcondor import (
    CANCELLED,
    FAILED,
    FAILURE_SUBMIT,
    FAILURE_UNKNOWN,
    LOST,
    QUEUED,
    RUNNING,
    SUBMITTING,
    Attempt,
    ConfigurationError,
    Destination,
    JobSpec,
    JobStatus,
    PulsarLikeError,
    StoreError,
)
from ..htcondor.core.attempt import INTERRUPTED, NOT_SUBMITTED, cancelled
from ..htcondor.core.spec import check_job_id, id_list, normalized
from ..htcondor.core.values import parse_count
from ..htcondor.engine.submit_once import new_tag
from ..htcondor.ledger.base import give_up, load, update
from .base import ManagerInterface
from .local_run import run
from .processes import is_alive, place_of, this_process

log = logging.getLogger(__name__)

_ORPHANED = JobStatus(FAILED, FAILURE_UNKNOWN, message="The process that ran this local job ended before the job did.")
_SHUT_DOWN = JobStatus(CANCELLED, message="The job was cancelled: a local job ends when its manager is shut down.")


class LocalManager(ManagerInterface):
    """Runs as many jobs at a time as there are CPUs, or `num_concurrent_jobs`. It enforces `request_walltime` only.

    In the ledger, an attempt's `terms` name the process that runs it.
    """

    durable = False
    #: The keys that are this type's own rather than a destination's.
    own_keys: tuple[str, ...] = ("num_concurrent_jobs",)

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        #: The settings seen so far that mean nothing here. Each is logged once.
        self.unhonoured: set[str] = set()
        self._own = {key.lower(): value for key, value in self._settings.items() if key.lower() in self.own_keys}
        self._base = {key: value for key, value in self._settings.items() if key.lower() not in self.own_keys}
        self._walltime({})
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        wanted = self._own.get("num_concurrent_jobs") or 0
        try:
            self.slots = parse_count(wanted) or cpus
        except ValueError as error:
            raise ConfigurationError(f"{self.source}: num_concurrent_jobs = {wanted!r}: {error}") from None
        self._workers = ThreadPoolExecutor(self.slots, "pulsar_like local")
        self._changed = threading.Condition()
        self._running: dict[str, Attempt] = {}
        self._unrecorded: dict[str, tuple[Attempt, JobStatus]] = {}
        self._stopping = False

    def _walltime(self, settings: Mapping[str, Any]) -> float:
        destination = Destination(self._base, settings, source=self.source)
        new = set(destination.as_dict()) - {"request_walltime"} - self.unhonoured
        if new:
            self.unhonoured |= new
            log.warning("Local jobs cannot honour %s.", ", ".join(sorted(new)))
        return float(destination["request_walltime"])

    def prepare(self, specs: Sequence[JobSpec]) -> list[JobSpec]:
        for settings in {repr(spec.settings): spec.settings for spec in specs}.values():
            self._walltime(settings)
        return list(specs)

    def _load(self, job_ids: Iterable[str]) -> list[Attempt]:
        return load(self.ledger, [check_job_id(job_id) for job_id in id_list(job_ids)])

    def _admit(self, job_id: str, spec: JobSpec) -> tuple[JobSpec, float]:
        """Raises ConfigurationError to refuse a job."""
        return normalized(spec, os.getcwd()), self._walltime(spec.settings)

    def launch(self, jobs: Mapping[str, JobSpec], keep_going: bool = True) -> dict[str, JobStatus]:
        if self._stopping:
            raise PulsarLikeError(f"The manager {self.name} has been shut down")
        stopped = False
        for attempt in self._load(jobs):
            if attempt.status.state != SUBMITTING:
                continue
            if stopped:
                give_up(self.ledger, [attempt], NOT_SUBMITTED)
                continue
            try:
                self._start(attempt, *self._admit(attempt.job_id, jobs[attempt.job_id]))
            except ConfigurationError as error:
                give_up(self.ledger, [attempt], JobStatus(FAILED, FAILURE_SUBMIT, message=str(error)))
                stopped = not keep_going
        return self.status(jobs)

    def _start(self, attempt: Attempt, spec: JobSpec, walltime: float) -> None:
        tag = new_tag()

        def claim(stored: Attempt) -> Attempt:
            if stored.status.state != SUBMITTING:
                return stored
            return stored._replace(tag=tag, terms=this_process(), status=stored.status._replace(state=QUEUED))

        [attempt] = update(self.ledger, [attempt], claim)
        if attempt.tag == tag:
            self._workers.submit(self._run, attempt, spec, walltime)

    def _run(self, attempt: Attempt, spec: JobSpec, walltime: float) -> None:
        def is_open(stored: Attempt) -> bool:
            return stored.tag == attempt.tag and not stored.status.final

        def begin(stored: Attempt) -> Attempt:
            return stored._replace(status=stored.status._replace(state=RUNNING)) if is_open(stored) else stored

        def unwanted() -> bool:
            try:
                return self._stopping or not any(map(is_open, self.ledger.read([attempt.job_id]).values()))
            except StoreError:
                return False

        with self._changed:
            self._running[attempt.tag] = attempt
        outcome = _SHUT_DOWN
        try:
            if not self._stopping and is_open(update(self.ledger, [attempt], begin)[0]):
                outcome = run(spec, walltime, unwanted)
                outcome = _SHUT_DOWN if self._stopping and outcome.exit_code != 0 else outcome
        except Exception as error:
            outcome = JobStatus(FAILED, FAILURE_UNKNOWN, message=f"The job could not be run: {error}")
        with self._changed:
            self._unrecorded[attempt.tag] = (attempt, outcome)
            del self._running[attempt.tag]
            self._changed.notify_all()
            try:
                self._record()
            except StoreError as error:
                log.warning("A local job's outcome could not be recorded yet: %s", error)

    def _record(self) -> None:
        with self._changed:
            for tag, (attempt, outcome) in list(self._unrecorded.items()):
                self._close(attempt, outcome)
                del self._unrecorded[tag]

    def _close(self, attempt: Attempt, outcome: JobStatus) -> None:
        stored = self._load([attempt.job_id])
        update(self.ledger, stored, lambda a: a.closed(outcome, remove=False) if a.tag == attempt.tag else a)

    def status(self, job_ids: Iterable[str]) -> dict[str, JobStatus]:
        return self._status(job_ids, restarted=False)

    def _status(self, job_ids: Iterable[str], restarted: bool) -> dict[str, JobStatus]:
        self._record()
        attempts = self._load(job_ids)
        live = {attempt.terms for attempt in attempts if attempt.tag and not attempt.status.final}
        dead = {process for process in live if _has_ended(process, restarted)}
        attempts = update(self.ledger, attempts, lambda a: a.closed(_ORPHANED, remove=False) if a.terms in dead else a)
        return {a.job_id: a.status if a.revision else JobStatus(LOST) for a in attempts}

    def kill(self, job_ids: Iterable[str]) -> dict[str, JobStatus]:
        # Whichever process runs the job sees this in the ledger, and stops it.
        job_ids = list(self.status(job_ids))
        update(self.ledger, self._load(job_ids), lambda attempt: cancelled(attempt)._replace(removal_owed=False))
        return self.status(job_ids)

    def recover(self, job_ids: Iterable[str] | None = None) -> dict[str, JobStatus]:
        attempts = self._load(self.ledger.unsettled() if job_ids is None else job_ids)
        give_up(self.ledger, [attempt for attempt in attempts if attempt.status.state == SUBMITTING], INTERRUPTED)
        return self._status([attempt.job_id for attempt in attempts], restarted=True)

    def why_idle(self, job_ids: Iterable[str]) -> dict[str, str]:
        reason = f"This machine runs {self.slots} local job(s) at a time, and is busy."
        return {job_id: reason for job_id, status in self.status(job_ids).items() if status.state == QUEUED}

    def drain(self, timeout: float = 30.0) -> None:
        def none_dying() -> bool:
            return not any(a.status.final for a in self._load(attempt.job_id for attempt in self._running.values()))

        with self._changed:
            if not self._changed.wait_for(none_dying, timeout):
                raise PulsarLikeError("A cancelled local job is still running")

    def shutdown(self) -> None:
        self._stopping = True
        self._workers.shutdown()
        self._record()


def _has_ended(process: str, restarted: bool) -> bool:
    alive = is_alive(process)
    if alive is not None:
        return not alive
    # Out of sight on this host and since its boot is a container: another one, or ours before it was `restarted`.
    (host, boot), (our_host, our_boot) = place_of(process), place_of(this_process())
    return host == our_host and (restarted or boot != our_boot)
