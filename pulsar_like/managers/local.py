"""Implements the manager `local`, which runs jobs as child processes of this one when there is no pool."""

import logging
import os
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..htcondor import (
    CANCELLED,
    COMPLETE,
    FAILED,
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
    Usage,
)
from ..htcondor.core.attempt import INTERRUPTION, NOT_SUBMITTED, cancelled
from ..htcondor.core.policy import parse_terms
from ..htcondor.core.spec import check_job_id, current_directory, id_list, normalized
from ..htcondor.core.values import parse_count
from ..htcondor.engine.submit_once import new_tag
from ..htcondor.ledger.base import give_up, load_readable, update
from ..htcondor.submitfile.checks import refusal
from .base import ManagerInterface
from .local_files import HONOURED, REFUSED, LocalLayouts
from .local_run import LocalJob, run
from .processes import is_alive, place_of, this_process
from .workers import Workers

log = logging.getLogger(__name__)

_ORPHANED = JobStatus(FAILED, FAILURE_UNKNOWN, message="The process that ran this local job ended before the job did.")
_SHUT_DOWN = JobStatus(CANCELLED, message="The job was cancelled: a local job ends when its manager is shut down.")


class LocalManager(ManagerInterface):
    """Runs as many jobs at a time as there are CPUs, or `num_concurrent_jobs`. It ignores most other settings.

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
        base = {key: value for key, value in self._settings.items() if key.lower() not in self.own_keys}
        self._destination = Destination(base, source=self.source)
        self._destination_for({})
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        wanted = self._own.get("num_concurrent_jobs") or 0
        try:
            self.slots = parse_count(wanted) or cpus
        except ValueError as error:
            raise ConfigurationError(f"{self.source}: num_concurrent_jobs = {wanted!r}: {error}") from None
        self._workers = Workers(self.slots, "pulsar_like local")
        self._changed = threading.Condition()
        self._running: dict[str, Attempt] = {}
        self._unrecorded: dict[str, tuple[Attempt, JobStatus]] = {}
        self._stopping = False

    def _destination_for(self, settings: Mapping[str, Any]) -> Destination:
        destination = self._destination.for_job(settings)
        inherited = {"htcondor_config"} - self._destination.as_dict().keys()  # for_job adds this key.
        ignored = destination.as_dict().keys() - {"request_walltime", "success_exit_code", *HONOURED, *inherited}
        for key in sorted(ignored.intersection(REFUSED)):
            raise ConfigurationError(
                f"Local jobs cannot honour {key}, and would give other results without it. Leave it out, or run the job"
                " on a pool, such as that of --sandbox."
            )
        new = ignored - self.unhonoured
        if new:
            self.unhonoured |= new
            log.warning("Local jobs cannot honour %s.", ", ".join(sorted(new)))
        return destination

    def prepare(self, specs: Sequence[JobSpec]) -> list[JobSpec]:
        _refuse_submit_files(specs)
        for settings in {repr(spec.settings): spec.settings for spec in specs}.values():
            self._destination_for(settings)
        return list(specs)

    def _load(self, job_ids: Iterable[str]) -> list[Attempt]:
        """Read the jobs whose records are not damaged."""
        return load_readable(self.ledger, [check_job_id(job_id) for job_id in id_list(job_ids)])[0]

    def _admit(self, job_id: str, spec: JobSpec, layouts: LocalLayouts) -> LocalJob:
        """Check a job and work out how to run it. A ConfigurationError refuses the job."""
        _refuse_submit_files([spec])
        spec = normalized(spec, "/" if os.path.isabs(spec.cwd or "") else current_directory())
        destination = self._destination_for(spec.settings)
        return LocalJob(
            spec,
            layouts.of(spec, destination),
            float(destination["request_walltime"]),
            parse_terms(destination.terms).success_exit_code,
        )

    def launch(self, jobs: Mapping[str, JobSpec], keep_going: bool = True) -> dict[str, JobStatus]:
        if self._stopping:
            raise PulsarLikeError(f"The manager {self.name} has been shut down")
        stopped, layouts = False, LocalLayouts()
        for attempt in self._load(jobs):
            if attempt.status.state != SUBMITTING or not _is_local(attempt):
                continue
            if stopped:
                give_up(self.ledger, [attempt], NOT_SUBMITTED)
                continue
            try:
                self._start(attempt, self._admit(attempt.job_id, jobs[attempt.job_id], layouts))
            except ConfigurationError as error:
                give_up(self.ledger, [attempt], refusal(error))
                stopped = not keep_going
        return self.status(jobs)

    def _start(self, attempt: Attempt, job: LocalJob) -> None:
        tag = new_tag()

        def claim(stored: Attempt) -> Attempt:
            if stored.status.state != SUBMITTING:
                return stored
            status = stored.status._replace(state=QUEUED)
            return stored._replace(tag=tag, terms=this_process(), status=status, began=self.ledger.timer.now())

        [attempt] = update(self.ledger, [attempt], claim)
        if attempt.tag == tag:
            self._workers.submit(self._run, attempt, job)

    def _run(self, attempt: Attempt, job: LocalJob) -> None:
        def is_open(stored: Attempt) -> bool:
            return stored.tag == attempt.tag and not stored.status.final

        def begin(stored: Attempt) -> Attempt:
            return stored._replace(status=running) if is_open(stored) else stored

        def unwanted() -> bool:
            try:
                return self._stopping or not any(map(is_open, self.ledger.read([attempt.job_id]).values()))
            except StoreError:
                return False

        with self._changed:
            self._running[attempt.tag] = attempt
        outcome, running = _SHUT_DOWN, attempt.status._replace(state=RUNNING, usage=Usage(started_at=time.time()))
        try:
            if not self._stopping and is_open(update(self.ledger, [attempt], begin)[0]):
                outcome = run(job, unwanted)
                if self._stopping and outcome.state != COMPLETE:
                    outcome = _SHUT_DOWN._replace(usage=outcome.usage)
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
                for stored in self._load([attempt.job_id]):  # The outcome is kept while its record cannot be read.
                    self._close(stored, tag, outcome)
                    del self._unrecorded[tag]

    def _close(self, stored: Attempt, tag: str, outcome: JobStatus) -> None:
        update(self.ledger, [stored], lambda a: a.closed(outcome, remove=False) if a.tag == tag else a)

    def status(self, job_ids: Iterable[str]) -> dict[str, JobStatus]:
        return self._status(job_ids, restarted=False)

    def _status(self, job_ids: Iterable[str], restarted: bool, strict: bool = True) -> dict[str, JobStatus]:
        """Return statuses, with `lost` for a damaged record. With `strict`, raise StoreError if all are damaged."""
        self._record()
        job_ids = [check_job_id(job_id) for job_id in id_list(job_ids)]
        attempts, damaged = load_readable(self.ledger, job_ids)
        if strict and damaged and not attempts:
            raise next(iter(damaged.values()))
        live = {a.terms for a in attempts if a.tag and not a.status.final and _is_local(a)}
        dead = {process for process in live if _has_ended(process, restarted)}
        attempts = update(self.ledger, attempts, lambda a: _orphaned(a) if a.terms in dead else a)
        found = {a.job_id: a.status if a.revision else JobStatus(LOST) for a in attempts}
        found.update((key, JobStatus(LOST, FAILURE_UNKNOWN, message=str(error))) for key, error in damaged.items())
        return {job_id: found[job_id] for job_id in job_ids}

    def kill(self, job_ids: Iterable[str]) -> dict[str, JobStatus]:
        # Whichever process runs the job sees this in the ledger, and stops it.
        job_ids = list(self.status(job_ids))
        update(self.ledger, self._load(job_ids), _cancelled)
        return self.status(job_ids)

    def recover(self, job_ids: Iterable[str] | None = None) -> dict[str, JobStatus]:
        wanted = self.ledger.unsettled() if job_ids is None else id_list(job_ids)
        attempts = self._load(wanted)
        of_pools = {attempt.job_id for attempt in attempts if job_ids is None and not _is_local(attempt)}
        give_up(self.ledger, [a for a in attempts if a.status.state == SUBMITTING and _is_local(a)], INTERRUPTION)
        return self._status([key for key in wanted if key not in of_pools], restarted=True, strict=job_ids is not None)

    def why_idle(self, job_ids: Iterable[str]) -> dict[str, str]:
        reason = f"This machine runs {self.slots} local job(s) at a time, and is busy."
        return {job_id: reason for job_id, status in self.status(job_ids).items() if status.state == QUEUED}

    def drain(self, timeout: float = 30.0, job_ids: Iterable[str] | None = None) -> None:
        wanted = None if job_ids is None else set(id_list(job_ids))

        def none_dying() -> bool:
            running = {attempt.job_id for attempt in self._running.values()}
            return not any(a.status.final for a in self._load(running if wanted is None else running & wanted))

        with self._changed:
            if not self._changed.wait_for(none_dying, timeout):
                raise PulsarLikeError("A cancelled local job is still running")

    def shutdown(self) -> None:
        self._stopping = True
        self._workers.shutdown()
        self._record()
        for attempt, _ in list(self._unrecorded.values()):
            log.warning("The outcome of job %s is lost, because its record cannot be read.", attempt.job_id)


def _is_local(attempt: Attempt) -> bool:
    """Say whether an attempt is local. A shared store also has pools' attempts, whose terms are a JSON object."""
    return not attempt.terms.startswith("{")


def _orphaned(attempt: Attempt) -> Attempt:
    """End the attempt of a dead process. `running` is recorded before a job starts, so a queued one has never run."""
    return attempt.closed(INTERRUPTION if attempt.status.state == QUEUED else _ORPHANED, remove=False)


def _cancelled(attempt: Attempt) -> Attempt:
    """Cancel an attempt. One that is on a pool keeps its pending removal, which that pool's manager carries out."""
    return cancelled(attempt)._replace(removal_owed=False) if _is_local(attempt) else cancelled(attempt)


def _has_ended(process: str, restarted: bool) -> bool:
    alive = is_alive(process)
    if alive is not None:
        return not alive
    # A process of this host and this boot that we cannot see is in a container. After a restart we take that container
    # for our own earlier one, and otherwise for another that is still running.
    (host, boot), (our_host, our_boot) = place_of(process), place_of(this_process())
    return host == our_host and (restarted or boot != our_boot)


def _refuse_submit_files(specs: Sequence[JobSpec]) -> None:
    if any(spec.submit_commands for spec in specs):
        raise ConfigurationError("A submit file needs HTCondor: configure a pool, or try it with `run --sandbox`")
