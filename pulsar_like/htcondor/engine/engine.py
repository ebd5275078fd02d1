"""The shared module's front: launch, status, kill and recover, on any ledger."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from typing import Any, Callable, Iterable, Mapping, Sequence

from ..core.attempt import INTERRUPTED, Attempt, cancelled
from ..core.destination import Destination, Pool, from_terms
from ..core.errors import ConfigurationError, ScheddError
from ..core.spec import JobSpec, check_job_id, id_list
from ..core.status import FAILED, FAILURE_SUBMIT, QUEUED, JobStatus
from ..ledger.base import Ledger, Notes, give_up, load, reopen, update
from ..schedd.base import REMOVE
from ..schedd.clients import Clients
from ..schedd.idle import why_idle
from ..schedd.lookup import Lookup
from .launch import Launch
from .monitor import Monitor
from .submit_once import AT_SPOOL_GATE, SubmitOnce

log = logging.getLogger(__name__)


class Engine:
    """Runs jobs on HTCondor. Every method takes a batch, and may be called from any thread.

    The ledger is all the state there is: any engine on the same ledger, in any process, can carry on with a job.
    `destination` is what each job's own settings are laid over; `lenient` is as for Destination.
    """

    def __init__(
        self,
        ledger: Ledger,
        destination: Destination | None = None,
        *,
        lenient: bool = False,
        log_directory: str | None = None,
        clock: Callable[[], float] = time.time,
        clients: Clients | None = None,
    ) -> None:
        self.ledger = ledger
        self.destination = destination or Destination()
        self._base = dict(self.destination.as_dict(), htcondor_config=self.destination.pool.config)
        self._lenient = lenient
        self._log_directory = log_directory and os.path.abspath(log_directory)
        self._clock = clock
        self._clients = clients or Clients()
        self._stop = threading.Event()
        self._monitor = Monitor(ledger, lambda destination: self._protocol(destination, 0), clock)

    def destination_for(self, settings: Mapping[str, Any]) -> Destination:
        """The destination of a job with these settings. Raises ConfigurationError."""
        return Destination(self._base, settings, lenient=self._lenient) if settings else self.destination

    def _protocol(self, destination: Destination, patience: float | None = None) -> SubmitOnce:
        patience = destination["outage_grace"] if patience is None else patience
        return SubmitOnce(self.ledger, Lookup(self._clients[destination.pool]), patience, self._stop)

    def _by_pool(self, attempts: Iterable[Attempt]) -> list[tuple[SubmitOnce, list[Attempt]]]:
        groups: dict[Pool, list[Attempt]] = {}
        for attempt in attempts:
            groups.setdefault(from_terms(attempt.terms).pool, []).append(attempt)
        return [(self._protocol(from_terms(group[0].terms), 0), group) for group in groups.values()]

    def _load(self, job_ids: Iterable[str]) -> list[Attempt]:
        return load(self.ledger, [check_job_id(job_id) for job_id in id_list(job_ids)])

    def launch(self, jobs: Mapping[str, JobSpec], keep_going: bool = True) -> dict[str, JobStatus]:
        """Submit each job that has not been, and adopt each that has: calling it again never starts one twice.

        A job that cannot be submitted fails with the reason; without `keep_going`, so do those after it. If the schedd
        stays out of reach this raises ScheddError, and the jobs not yet in stay `submitting`: launch them again, or
        `abandon` them.
        """
        attempts = self._load(jobs)
        for protocol, group in self._by_pool(a for a in attempts if a.cluster is not None and not a.status.final):
            self._protocol(from_terms(group[0].terms)).retry_schedd(lambda: self._open_gates(protocol, group))  # noqa: B023
        launch = Launch(
            self.ledger,
            self._protocol,
            lambda spec: self.destination_for(spec.settings),
            self._log_directory,
            self._clock(),
        )
        launch.run(jobs, attempts, keep_going)
        self._settle(attempt for attempt in launch.attempts.values() if attempt.removal_owed)
        return {job_id: attempt.status for job_id, attempt in launch.attempts.items()}

    def status(self, job_ids: Iterable[str]) -> dict[str, JobStatus]:
        """Each job's status, recorded before it is returned. A schedd that does not answer is no error here."""
        return self._monitor.status(id_list(job_ids))

    def kill(self, job_ids: Iterable[str]) -> dict[str, JobStatus]:
        """Cancel the jobs that have not ended, whether or not they are in the queue yet."""
        job_ids = id_list(job_ids)
        self._monitor.look(job_ids)  # One that has just ended keeps its true outcome.
        self._settle(update(self.ledger, self._load(job_ids), cancelled))
        return self.status(job_ids)

    def _settle(self, attempts: Iterable[Attempt]) -> None:
        """Hand attempts that have just been closed to the monitor, which pays the removals."""
        job_ids = [self._monitor.follow(attempt).attempt.job_id for attempt in attempts]
        if job_ids:
            self._monitor.status([])

    def abandon(self, job_ids: Iterable[str], reason: str) -> dict[str, JobStatus]:
        """Fail as `submit` the jobs that have no recorded cluster. Safe even if the schedd commits one later."""
        job_ids = id_list(job_ids)
        unrecorded = [attempt for attempt in self._load(job_ids) if attempt.unrecorded]
        self._settle(give_up(self.ledger, unrecorded, JobStatus(FAILED, FAILURE_SUBMIT, message=reason)))
        return self.status(job_ids)

    def recover(self, job_ids: Iterable[str] | None = None) -> dict[str, JobStatus]:
        """Settle jobs whose submitter has died: adopt those that the schedd has, and fail the rest as `submit`.

        The default is all that the ledger can list. Raises ScheddError if an answer was needed and none came; the
        jobs concerned stay `submitting`.
        """
        job_ids = self.ledger.unsettled() if job_ids is None else id_list(job_ids)
        attempts = [attempt for attempt in self._load(job_ids) if not attempt.status.final]
        unsent = [attempt for attempt in attempts if attempt.unrecorded and not attempt.tag]
        for protocol, group in self._by_pool(attempt for attempt in attempts if attempt.tag):
            if any(attempt.unrecorded for attempt in group):
                group = protocol.resolve(group)
                protocol.remove_strays(group)
                unsent += [attempt for attempt in group if attempt.unrecorded]
            # The monitor opens a gate that it finds shut, so an outage need not stop the recovery.
            with contextlib.suppress(ScheddError):
                self._open_gates(protocol, group)
        self._settle(give_up(self.ledger, unsent, INTERRUPTED))
        return self.status(job_ids)

    @staticmethod
    def _open_gates(protocol: SubmitOnce, attempts: Sequence[Attempt]) -> None:
        """Finish step 4 for a submitter that may have died before it."""
        waiting = [a for a in attempts if a.status.state == QUEUED and a.cluster is not None and a.tag]
        protocol.release([attempt for attempt in waiting if attempt.log])
        # Nobody else can send a spooled job's files. The monitor sees it removed at the gate, and fails it.
        protocol.lookup.act(REMOVE, [attempt for attempt in waiting if not attempt.log], AT_SPOOL_GATE)

    def reopen(self, outcomes: Mapping[str, JobStatus], notes: Notes | None = None) -> list[str]:
        """Begin a new attempt, for `launch` to send, of each job whose latest outcome is still the one given.

        It waits for the old attempt to leave the queue, and raises ScheddError if it does not. Returns the jobs
        that are open again.
        """
        current = [a for a in self._load(outcomes) if a.status.final and a.status.attempt == outcomes[a.job_id].attempt]
        for protocol, group in self._by_pool(attempt for attempt in current if attempt.removal_owed):
            self._protocol(from_terms(group[0].terms)).retry_schedd(lambda: _leave_queue(protocol, group))  # noqa: B023
        attempts = reopen(self.ledger, outcomes, notes)
        return [self._monitor.follow(attempt).attempt.job_id for attempt in attempts]

    def adopt(self, job_id: str, external_id: str, log: str, settings: Mapping[str, Any] | None = None) -> None:
        """Follow a job that another program submitted with this event log, unless the ledger already has `job_id`."""
        cluster, _, proc = external_id.strip().partition(".")
        if not cluster.isdigit() or not (proc or "0").isdigit():
            raise ConfigurationError(f"{external_id!r} is not an HTCondor job id")
        terms = Destination(self.destination_for(settings or {}).as_dict(), {"spool": False}).terms
        adopted = Attempt(job_id, terms=terms, log=os.path.abspath(log), cluster=int(cluster), proc=int(proc or 0))
        with contextlib.suppress(OSError):  # It cannot have left the queue before its log was last written.
            adopted = adopted._replace(began=os.path.getmtime(log))
        adopted = adopted._replace(status=JobStatus(QUEUED, external_id=f"{adopted.cluster}.{adopted.proc}"))
        update(self.ledger, self._load([job_id]), lambda attempt: attempt if attempt.revision else adopted)

    def why_idle(self, job_ids: Iterable[str]) -> dict[str, str]:
        """For those of the jobs that are queued, why they have not started. Raises ScheddError."""
        queued = [watch.attempt for watch in self._monitor.look(id_list(job_ids)) if watch.status.state == QUEUED]
        reasons = {}
        for protocol, group in self._by_pool(queued):
            reasons.update(why_idle(protocol.lookup, group))
        return reasons

    def sweep(self, settings: Mapping[str, Any] | None = None) -> list[str]:
        """Remove from a destination's schedd this ledger's procs that no live job owns, and return their ids."""
        return self._protocol(self.destination_for(settings or {}), 0).sweep()

    def drain(self, timeout: float = 30.0) -> None:
        """Wait until the jobs that we failed or cancelled have left the queue. Raises ScheddError if some have not."""
        deadline = time.monotonic() + timeout
        for errands in self._monitor.errands():
            owing = errands.drain(max(0.0, deadline - time.monotonic()))
            if owing:
                why = errands.error or "they are still shutting down"
                raise ScheddError(f"{len(owing)} ended job(s) may still be in the queue; the removal stays owed: {why}")

    def shutdown(self, timeout: float = 10.0) -> None:
        """Give owed removals `timeout` seconds, and stop. Jobs stay in the pool, and what is still owed on record."""
        with contextlib.ExitStack() as closing:
            closing.callback(self._clients.close)
            for errands in self._monitor.errands():
                closing.callback(errands.stop)
            stopped = self._stop.is_set()
            self._stop.set()
            try:
                self.drain(0 if stopped else timeout)
            except ScheddError as error:
                log.log(logging.DEBUG if stopped else logging.WARNING, "%s", error)


def _leave_queue(protocol: SubmitOnce, attempts: Sequence[Attempt]) -> None:
    deadline = time.monotonic() + 5
    while any(attempt.removal_owed for attempt in protocol.remove(attempts)):
        if time.monotonic() > deadline:
            raise ScheddError("The previous attempt has not left the queue yet")
        time.sleep(0.2)
