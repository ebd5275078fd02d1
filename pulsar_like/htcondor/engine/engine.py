"""The front of the shared module: launch, status, kill and recover, on any ledger."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import os
from typing import Any, Container, Iterable, Mapping, NamedTuple, Sequence

from ..core.attempt import INTENDED, INTERRUPTION, LIVE, NEW, Attempt, by_route, cancelled, is_ours
from ..core.destination import Destination, ScheddRoute
from ..core.errors import ConfigurationError, ScheddError, needs_part
from ..core.retrying import SYSTEM_TIMER, Timer
from ..core.spec import JobSpec, check_job_id, id_list
from ..core.status import FAILED, FAILURE_SUBMIT, QUEUED, SUBMITTING, JobStatus
from ..ledger.base import Ledger, Notes, give_up, load, load_readable, reopen, update
from ..schedd.clients import Clients
from ..submitfile.checks import check_streams
from .asking import SCHEDD_WAIT_SECONDS, Asker
from .batching import Batcher
from .deferred import DeferredLaunches
from .detached_removals import DetachedRemovals
from .launch import Launch
from .monitor import Monitor, unreadable
from .observer import ObservedLedger, Observer, notify
from .removals import RemovalQueue
from .schedds import Schedds

log = logging.getLogger(__name__)
_LONGEST_REOPEN_WAIT = 3600.0
_MOST_CANCEL_PARTS, _FEWEST_PER_CANCEL = 10, 2500


class Census(NamedTuple):
    #: The number of unfinished jobs that the engine follows or waits to send, by state.
    jobs: dict[str, int]
    #: The number of ended jobs that may still be in a queue.
    pending_removals: int


class Engine:
    """Runs jobs on HTCondor. Every method takes a batch of jobs, and may be called from any thread.

    The ledger is all the state there is, so any engine on the same ledger, in any process, can carry on with a job.
    Each job's own settings are laid over `destination`, and `lenient` is as for Destination. A job whose spec names no
    event log gets one in `log_directory`. `timer` replaces the real time in tests.
    Warnings begin with `name`. `detach_removals` keeps its records in `removal_directory`.

    A job whose record is damaged is reported as `lost`, with the reason. StoreError is raised only if none of the jobs
    of a call can be read.
    """

    def __init__(
        self,
        ledger: Ledger,
        destination: Destination | None = None,
        *,
        lenient: bool = False,
        log_directory: str | None = None,
        clients: Clients | None = None,
        timer: Timer = SYSTEM_TIMER,
        name: str = "",
        removal_directory: str | None = None,
    ) -> None:
        if not isinstance(destination or Destination(), Destination):
            raise ConfigurationError(f"Expected a Destination(settings), not a {type(destination).__name__}")
        self.ledger = ledger
        self.destination = destination or Destination()
        self._lenient, self._timer = lenient, timer
        self._log_directory = log_directory and os.path.abspath(log_directory)
        self._ledger = ObservedLedger(ledger)
        self._schedds = Schedds(self._ledger, clients or Clients(), name or self.destination.source, timer)
        # A stray cannot start, so nobody waits for its removal.
        self._removals, self._strays = RemovalQueue(self._schedds), RemovalQueue(self._schedds)
        self._monitor = Monitor(self._ledger, self._removals, timer)
        self._asker = Asker(self._monitor, self._schedds)
        self._deferred = DeferredLaunches(self._send_deferred, self._schedds)
        self._detached = DetachedRemovals(removal_directory, self._removals) if removal_directory else None

    @property
    def observer(self) -> Observer | None:
        """The engine reports outcomes, errors and times to this object, if one is set."""
        return self._ledger.observer

    @observer.setter
    def observer(self, observer: Observer | None) -> None:
        self._ledger.observer = observer

    def census(self) -> Census:
        """Count what this engine is at work on. It asks no one."""
        if self._schedds.stopping.is_set():
            return Census({}, 0)
        waiting = {SUBMITTING: len(self._deferred)} if len(self._deferred) else {}
        return Census({**waiting, **self._monitor.census()}, len(self._removals))

    def destination_for(self, settings: Mapping[str, Any]) -> Destination:
        """Return the destination of a job with these settings. Raises ConfigurationError."""
        destination = self.destination.for_job(settings, self._lenient)
        check_streams(destination)
        return destination

    def _load(self, job_ids: Iterable[str]) -> list[Attempt]:
        """Read the jobs that an engine can act on. It leaves out damaged records, and what a local manager runs."""
        attempts, errors = load_readable(self._ledger, [check_job_id(job_id) for job_id in id_list(job_ids)])
        if errors and not attempts:
            raise next(iter(errors.values()))
        # Whatever this engine reports of an outcome that another process has recorded, it must go on reporting.
        self._monitor.note_stored([attempt for attempt in attempts if attempt.status.final and is_ours(attempt)])
        return list(filter(is_ours, attempts))

    def launch(self, jobs: Mapping[str, JobSpec], keep_going: bool = True) -> dict[str, JobStatus]:
        """Submit each job that has not been submitted, and adopt each that has. No job is ever started twice.

        A job that cannot be submitted fails with the reason. Without `keep_going`, so do the jobs after it. If the
        schedd stays out of reach this raises ScheddError, and the jobs that are not in the queue stay `submitting`:
        launch them again, or `abandon` them. Where several schedds share the work, one of them can fail just after it
        has taken a job. That job is returned as `queued` with a message, and needs `status` or `open_barriers`.

        Similar jobs of one call share a cluster. The jobs of different calls never do.
        """
        job_ids = _ids_of(jobs, JobSpec)
        self._await_removal(self._earlier_runs(jobs))
        statuses = self._launch(jobs, self._load(job_ids), keep_going, math.inf)
        return statuses if len(statuses) == len(jobs) else {**self.status(jobs), **statuses}

    def _launch(
        self, jobs: Mapping[str, JobSpec], attempts: Sequence[Attempt], keep_going: bool, most_patience: float
    ) -> dict[str, JobStatus]:
        left_closed = []
        if len(self.destination.routes) > 1:
            left_closed = self._schedds.try_to_open_barriers(filter(_may_be_closed, attempts))
        else:
            for route, group in by_route(filter(_may_be_closed, attempts)).items():
                steps = self._schedds.submit_once(route, min(group[0].policy.patience, most_patience))
                steps.retry_schedd(functools.partial(steps.open_abandoned_barriers, group), group)
        batcher = Batcher(self.destination_for, self._log_directory)
        launch = Launch(self._schedds, batcher, self._strays, keep_going, most_patience)
        try:
            launch.run(jobs, attempts)
        finally:
            self._monitor.followed.note_opened(launch.opened)
            self._monitor.note_stored([attempt for attempt in launch.attempts.values() if attempt.status.final])
        return {attempt.job_id: attempt.status for attempt in (*launch.attempts.values(), *left_closed)}

    def launch_later(self, jobs: Mapping[str, JobSpec]) -> dict[str, JobStatus]:
        """Record these jobs, and send them in the background for as long as it takes a schedd to answer.

        It returns within about a second, and the jobs may still be `submitting` then. Their specs are not stored, so
        after a restart call this again for those that are. Raises ConfigurationError for unusable settings.
        """
        groups: dict[tuple[ScheddRoute, ...], dict[str, JobSpec]] = {}
        job_ids = _ids_of(jobs, JobSpec)
        for job_id, spec in jobs.items():
            pinned = spec._replace(cwd=os.path.abspath(spec.cwd or "."))
            groups.setdefault(self.destination_for(spec.settings).routes, {})[job_id] = pinned
        update(self._ledger, self._load(job_ids), _waiting)
        if not self._schedds.stopping.is_set():
            for routes, group in groups.items():
                self._deferred.add(routes, group)
        return self.status(jobs)

    def _send_deferred(self, jobs: Mapping[str, JobSpec]) -> Container[str]:
        """Send these jobs, and return those whose records cannot be read or whose last run has yet to leave."""
        leaving = {attempt.job_id for attempt in self._earlier_runs(jobs)}
        attempts, errors = load_readable(self._ledger, [job_id for job_id in jobs if job_id not in leaving])
        for job_id, error in errors.items():
            self._monitor.warnings.warning(f"Job {job_id} cannot be submitted yet: {error}")
        # A job whose record is gone has been deleted by its host.
        self._launch(jobs, [attempt for attempt in attempts if attempt.revision and is_ours(attempt)], True, 0)
        return {*errors, *leaving}

    def _earlier_runs(self, job_ids: Container[str]) -> list[Attempt]:
        """Return the attempts of these jobs that may still be running, although the ledger no longer says so."""
        return self._detached.may_be_running(job_ids) if self._detached else []

    def _await_removal(self, attempts: Sequence[Attempt]) -> None:
        if attempts:
            patience = min(attempts[0].policy.patience, _LONGEST_REOPEN_WAIT)
            wait = functools.partial(self._removals.drain, 5, [attempt.job_id for attempt in attempts])
            self._schedds.submit_once(attempts[0].route, patience).retry_schedd(wait)

    def status(self, job_ids: Iterable[str]) -> dict[str, JobStatus]:
        """Return each job's status, which is recorded first. A schedd that does not answer is no error here."""
        began, observer, job_ids = self._timer.monotonic(), self.observer, id_list(job_ids)
        self._schedds.workers.catch_up()
        watches = self._monitor.look(job_ids)
        removing = self._removals.add(self._ledger, [watch.attempt for watch in watches])
        self._schedds.workers.wait([*removing, *self._asker.start_due_rounds(watches)], SCHEDD_WAIT_SECONDS)
        self._monitor.review([watch for watch in watches if watch.answer])
        if observer:
            notify(observer.polled, self._timer.monotonic() - began)
        return dict(zip(job_ids, [watch.status for watch in watches]))

    def as_of(self, job_ids: Iterable[str]) -> float | None:
        """Return None if these jobs' statuses are current, and otherwise the Unix time of the oldest that may not be.

        Only the schedd knows of a job that has no event log, so this waits for its answer for `htcondor_timeout`.
        """
        return self._asker.as_of(id_list(job_ids))

    def kill(self, job_ids: Iterable[str]) -> dict[str, JobStatus]:
        """Cancel the jobs that have not ended, whether or not they are in the queue yet."""
        job_ids, outcomes = id_list(job_ids), {}
        # The schedd removes one part of very many jobs while the next is recorded. The last jobs go first, so that
        # they do not start in the slots that the earlier ones leave.
        count = max(1, min(_MOST_CANCEL_PARTS, len(job_ids) // _FEWEST_PER_CANCEL))
        for part in reversed(range(count)):
            start, end = len(job_ids) * part // count, len(job_ids) * (part + 1) // count
            outcomes.update(self._cancel(job_ids[start:end], wait=part == 0))
        if len(outcomes) < len(job_ids):  # Some records are damaged, or not an engine's.
            return self.status(job_ids)
        return {job_id: outcomes[job_id] for job_id in job_ids}

    def _cancel(self, job_ids: Sequence[str], wait: bool) -> dict[str, JobStatus]:
        left = job_ids
        outcomes: dict[str, JobStatus] = {}
        while left:  # A job that is submitted or retried meanwhile may have ended too, so it gets another look.
            seen = {a.job_id: (a.tag, a.cluster) for a in self._asker.look_before_cancel(left)}
            stored = update(self._ledger, self._load(left), functools.partial(_cancelled_if_seen, seen))
            self._deferred.discard(left)
            self._note_ended(stored, SCHEDD_WAIT_SECONDS if wait else 0)
            outcomes.update((attempt.job_id, attempt.status) for attempt in stored if attempt.status.final)
            left = [attempt.job_id for attempt in stored if attempt.phase == LIVE]
        return outcomes

    def _note_ended(self, attempts: Sequence[Attempt], timeout: float) -> None:
        """Take in attempts that we have just ended, and give the schedd a moment to remove them."""
        self._schedds.workers.wait(self._monitor.note_stored(attempts), timeout)

    def abandon(self, job_ids: Iterable[str], reason: str) -> dict[str, JobStatus]:
        """Fail as `submit` the jobs that have no recorded cluster. This is safe if the schedd commits one later."""
        job_ids = id_list(job_ids)
        unrecorded = [attempt for attempt in self._load(job_ids) if attempt.unrecorded]
        outcome = JobStatus(FAILED, FAILURE_SUBMIT, message=reason)
        self._note_ended(give_up(self._ledger, unrecorded, outcome), SCHEDD_WAIT_SECONDS)
        return self.status(job_ids)

    def recover(self, job_ids: Iterable[str] | None = None) -> dict[str, JobStatus]:
        """Settle the jobs whose submitter has died: adopt those that the schedd has, and fail the rest as `submit`.

        The default is all that the ledger can list. If a schedd gives no answer where one is needed, its jobs stay
        `submitting`, and ScheddError is raised once the other jobs are settled.
        """
        listed, job_ids = job_ids is None, self.ledger.unsettled() if job_ids is None else id_list(job_ids)
        readable, damaged = load_readable(self._ledger, job_ids) if listed else ([], {})
        if damaged and not readable:  # A host's start-up is not to fail over the one job that it cannot read.
            return {job_id: unreadable(error) for job_id, error in damaged.items()}
        attempts = self._load(job_ids)
        unsent, errors = [attempt for attempt in attempts if attempt.phase == NEW], []
        for route, group in by_route(attempt for attempt in attempts if attempt.phase == INTENDED).items():
            try:
                group = self._schedds.submit_once(route).resolve(group)
                self._schedds.submit_once(route).remove_strays(group)
                unsent += [attempt for attempt in group if attempt.unrecorded]
            except (ScheddError, ConfigurationError) as error:
                errors.append(error)
        self._schedds.try_to_open_barriers(filter(_may_be_closed, attempts))
        self._note_ended(give_up(self._ledger, unsent, INTERRUPTION), SCHEDD_WAIT_SECONDS)
        if errors:
            raise errors[0]
        return self.status(job_ids)

    def open_barriers(self, job_ids: Iterable[str]) -> None:
        """Make sure that those of the jobs that are queued are free to start. Raises ScheddError.

        `recover` and `status` open barriers too, but say nothing if the schedd does not answer. So this is for a caller
        that is not going to look at the jobs again.
        """
        errors = []
        for route, group in by_route(filter(_may_be_closed, self._load(job_ids))).items():
            try:
                self._schedds.submit_once(route).open_abandoned_barriers(group)
            except (ScheddError, ConfigurationError) as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def reopen(self, outcomes: Mapping[str, JobStatus], notes: Notes | None = None) -> list[str]:
        """Begin a new attempt, for `launch` to send, of each job whose latest outcome is still the one given.

        It waits for the old attempt to leave the queue, and raises ScheddError if it does not. It returns the jobs that
        are open again.
        """
        stored = self._load(_ids_of(outcomes, JobStatus))
        owing = [a for a in stored if a.removal_owed and a.status.attempt == outcomes[a.job_id].attempt]
        self._monitor.note_stored(owing)
        self._await_removal(owing)
        attempts = reopen(self._ledger, outcomes, notes)
        self._monitor.note_stored(attempts)
        return [attempt.job_id for attempt in attempts]

    def detach_removals(self, job_ids: Iterable[str]) -> None:
        """Move the removals that these jobs owe to `removal_directory`, so that the host may delete their records.

        Any engine with that directory repeats them, and sends no job with the same id until they are confirmed.
        """
        attempts = self._load(job_ids)
        owing = [attempt for attempt in attempts if attempt.removal_owed]
        self.remove_detached(owing)
        if owing:
            self._monitor.note_stored(update(self._ledger, owing, Attempt.removal_confirmed))
        self._monitor.note_stored([attempt for attempt in attempts if not attempt.revision])

    def remove_detached(self, attempts: Sequence[Attempt]) -> None:
        """Store and carry out the removals that these ended attempts owe. The ledger need not have them any more."""
        if not self._detached:
            raise ConfigurationError("This engine has no removal_directory")
        if attempts:
            self._detached.add(attempts)

    def adopt(self, job_id: str, external_id: str, log: str, settings: Mapping[str, Any] | None = None) -> None:
        """Follow a job that another program submitted with this event log, unless the ledger already has `job_id`."""
        cluster, _, proc = external_id.strip().partition(".")
        if not cluster.isdigit() or not (proc or "0").isdigit():
            raise ConfigurationError(f"{external_id!r} is not an HTCondor job id")
        terms, began = self.destination_for(settings or {}).for_job({"spool": False}, True).terms, 0.0
        with contextlib.suppress(OSError):  # It cannot have left the queue before its log was last written.
            began = os.path.getmtime(log)
        adopted = Attempt(job_id).adopted(int(cluster), int(proc or 0), terms, os.path.abspath(log), began)
        update(
            self._ledger,
            load(self._ledger, [check_job_id(job_id)]),
            lambda attempt: attempt if attempt.revision else adopted,
        )

    def why_idle(self, job_ids: Iterable[str]) -> dict[str, str]:
        """Say, for those of the jobs that are queued, why they have not started. Raises ScheddError."""
        with needs_part("idle", "why_idle"):
            from ..schedd.idle import why_idle
        watches = self._monitor.look(id_list(job_ids))
        queued = [watch.attempt for watch in watches if watch.status.state == QUEUED and is_ours(watch.attempt)]
        reasons = {}
        for route, group in by_route(queued).items():
            reasons.update(why_idle(self._schedds.lookup(route), group))
        return reasons

    def sweep(self, settings: Mapping[str, Any] | None = None) -> list[str]:
        """Remove from a destination's schedds this ledger's procs that no live job owns, and return their ids.

        If a schedd does not answer, the others are swept before ScheddError is raised.
        """
        removed, errors = [], []
        for route in self.destination.for_job(settings or {}, self._lenient).routes:
            try:
                removed += self._schedds.submit_once(route).sweep()
            except (ScheddError, ConfigurationError) as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return removed

    def drain(self, timeout: float = 30.0, job_ids: Iterable[str] | None = None) -> None:
        """Wait until the jobs that we failed or cancelled have left the queue. Raises ScheddError if some have not.

        It gives up when none has left for `timeout` seconds. With `job_ids`, only those jobs are waited for, and no
        other job's trouble is raised.
        """
        self._removals.drain(timeout, None if job_ids is None else id_list(job_ids))

    def shutdown(self, timeout: float = 10.0) -> None:
        """Give the pending removals `timeout` seconds, and stop. Jobs stay in the pool, and removals stay on record."""
        if self._schedds.stopping.is_set():
            return
        self._schedds.stopping.set()
        try:
            self._removals.drain(timeout, renew=False)
        except ScheddError as error:
            log.warning("%s", error)
        finally:
            self._schedds.close()


def _ids_of(given: Mapping[str, object], kind: type) -> list[str]:
    """Return the keys of an argument that has to map job ids to values of one kind."""
    if not isinstance(given, Mapping) or not all(isinstance(value, kind) for value in given.values()):
        raise ConfigurationError(f"Expected a mapping from each job's id to its {kind.__name__}")
    return list(given)


def _cancelled_if_seen(seen: Mapping[str, tuple[str, int | None]], attempt: Attempt) -> Attempt:
    unseen = attempt.phase == LIVE and seen[attempt.job_id] != (attempt.tag, attempt.cluster)
    return attempt if unseen else cancelled(attempt)


def _may_be_closed(attempt: Attempt) -> bool:
    return attempt.phase == LIVE and attempt.status.state == QUEUED and bool(attempt.tag)


def _waiting(attempt: Attempt) -> Attempt:
    waiting = attempt.status._replace(message="The job is on record, and waits for a schedd to take it.")
    return attempt._replace(status=waiting) if attempt.unrecorded else attempt
