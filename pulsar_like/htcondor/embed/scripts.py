"""The engine for hosts that give each job a directory, and run a script there that writes the tool's exit code."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import threading
import weakref
from typing import Any, Callable, ContextManager, Mapping, NamedTuple, Sequence

from ..core.attempt import Attempt
from ..core.destination import Destination, from_terms
from ..core.errors import ConfigurationError, ScheddError, StoreError
from ..core.spec import JobSpec, check_job_id
from ..core.status import COMPLETE, FAILED, FAILURE_EXIT_CODE, FAILURE_UNKNOWN, LOST, RUNNING, JobStatus
from ..engine.engine import Engine
from ..engine.submit_once import pool_of
from ..ledger.base import load, update
from ..ledger.files import FileLedger
from .detached_removals import DetachedRemovals
from .getenv import NEEDED, InheritingClients

log = logging.getLogger(__name__)
#: In an attempt's notes: the number of the attempt that was failed for want of an exit code.
_NO_EXIT_CODE = "no_exit_code"


def host_destination(*layers: Mapping[str, Any], source: str = "") -> Destination:
    """Return a destination with a host's settings laid over the defaults for job scripts."""
    return Destination({"transfer_executable": True, "getenv": NEEDED}, *layers, source=source, lenient=True)


class Script(NamedTuple):
    """Describes a host's job script and its files. All paths are absolute."""

    job_id: str
    directory: str
    path: str
    stdout: str
    stderr: str
    log: str
    exit_code_file: str


class _Job:
    """Holds what the engine remembers of a script from one call to the next."""

    def __init__(self, ledger_directory: str) -> None:
        self.ledger_directory = ledger_directory
        #: The attempt as it was last read is kept in case the ledger goes missing.
        self.attempt: Attempt | None = None
        self.missing_since: float | None = None


class ScriptEngine(Engine):
    """Runs job scripts. A job's ledger is `ledger_name` in its directory, so a new directory is a new attempt.

    Once a final status has been returned the host may delete that directory: a removal that is still owed has moved to
    `root`. `complete` means here that the script ran to its end, and the tool's exit code is the host's to judge.
    """

    def __init__(
        self,
        root: str,
        settings: Mapping[str, Any],
        source: str = "",
        ledger_name: str = ".pulsar_like",
        clock: Callable[[], float] | None = None,
    ) -> None:
        self._ledger_name = ledger_name
        # A job can be located while it is live, or some thread is at work on it.
        self._jobs: weakref.WeakValueDictionary[str, _Job] = weakref.WeakValueDictionary()
        self._live: dict[str, _Job] = {}
        ledger = FileLedger(root, lambda job_id: getattr(self._jobs.get(job_id), "ledger_directory", os.devnull))
        destination = host_destination(settings, source=source)
        super().__init__(ledger, destination, lenient=True, clock=clock, clients=InheritingClients())
        self._lock = threading.Lock()
        self._detached = DetachedRemovals(ledger.root, self._removals)
        self._detached.resume()

    def _job(self, script: Script) -> _Job:
        directory = os.path.join(script.directory, self._ledger_name)
        with self._lock:
            job = self._jobs.setdefault(script.job_id, _Job(directory))
            job.ledger_directory = directory
            return job

    def _held(self, script: Script) -> ContextManager[_Job]:
        """Return a context in which the ledger can locate the job's directory."""
        return contextlib.nullcontext(self._job(script))

    def _attempt(self, script: Script) -> Attempt:
        job = self._job(script)
        [attempt] = load(self.ledger, [check_job_id(script.job_id)])
        job.attempt = attempt if attempt.revision else job.attempt
        return attempt

    def about(self, script: Script) -> str:
        """Name this engine, the job and the job's schedd, for the start of a log message."""
        pool = self.destination.pool
        with contextlib.suppress(StoreError, ConfigurationError):
            attempt = self._attempt(script)
            pool = pool_of(attempt) if attempt.terms else pool
        return self._about(pool, [script.job_id])

    def knows(self, script: Script) -> bool:
        """Say whether the ledger has the script, which may then be running and must not be written again."""
        return bool(self._attempt(script).revision)

    def unsent(self, script: Script) -> bool:
        """Say whether the script's submitter stopped halfway, so that `start` is needed again."""
        attempt = self._attempt(script)
        return bool(attempt.revision) and (attempt.unrecorded or attempt.status.interrupted)

    def outcome(self, script: Script) -> JobStatus | None:
        """Return the job's recorded outcome, or None if it has none. The log is not read."""
        status = self._attempt(script).status
        return status if status.final else None

    def renew(self, script: Script, outcome: JobStatus) -> bool:
        """Begin another attempt in the same directory, for `start` to send."""
        with self._held(script):
            return bool(self.reopen({script.job_id: outcome}))

    def start(self, script: Script, settings: Mapping[str, Any]) -> JobStatus:
        """Submit the script, or adopt it. It stays `submitting` with `outage_grace: never`, or after a shutdown."""
        job_id, job = script.job_id, self._job(script)
        self._live[job_id] = job
        spec = JobSpec(
            [script.path],
            script.directory,
            settings=settings,
            stdout=script.stdout,
            stderr=script.stderr,
            log=script.log,
        )
        try:
            earlier = self._attempt(script).status
            if earlier.interrupted:
                self.reopen({job_id: earlier})
            waits_for_ever = self.destination_for(settings).patience == math.inf
            self.launch_later({job_id: spec}) if waits_for_ever else self.launch({job_id: spec})
        except (ScheddError, ConfigurationError) as error:
            if not self._stop.is_set():
                self.abandon([job_id], f"The job could not be submitted. {error}")
        status = self._attempt(script).status
        if status.final:
            self._release(script)
        return status

    def take_over(self, script: Script, external_id: str, settings: Mapping[str, Any]) -> None:
        """Follow a job that the host's own integration submitted. That may have ignored a setting which we refuse."""
        if not self.knows(script):
            usable = {}
            for key, value in settings.items():
                with contextlib.suppress(ConfigurationError):
                    self.destination_for({key: value})
                    usable[key] = value
            with self._held(script):
                self.adopt(script.job_id, external_id, script.log, usable)

    def cancel(self, script: Script) -> None:
        """Cancel the job, whether or not it has been started. A later `start` in that directory does nothing."""
        job = self._job(script)
        if os.path.isdir(script.directory):
            self.kill([script.job_id])
        else:
            self._disown(job, JobStatus(FAILED, FAILURE_UNKNOWN))
        self._release(script)

    def poll(self, scripts: Sequence[Script]) -> dict[str, JobStatus]:
        """Return the statuses by job id, never `lost`. A job whose ledger cannot be read just now is left out."""
        jobs = [self._live.get(script.job_id) or self._job(script) for script in scripts]
        try:
            found = self.status([script.job_id for script in scripts])
        except StoreError:
            found = {}  # Each job is read alone below, so that one error does not hide the others.
        statuses = {}
        for script, job in zip(scripts, jobs):
            try:
                self._live[script.job_id] = job
                if job.attempt is None:
                    self._attempt(script)
                polled = found.get(script.job_id)
                if polled is None or polled.state == LOST:  # Asked alone, a damaged record raises.
                    polled = self.status([script.job_id])[script.job_id]
                status = self._judge(script, job, polled)
                if status is not None:
                    if status.final:
                        self._release(script)
                    statuses[script.job_id] = status
            except StoreError as error:
                self._monitor.warnings.warning(f"Job {script.job_id} keeps its state: {error}")
        return statuses

    def _judge(self, script: Script, job: _Job, status: JobStatus) -> JobStatus | None:
        if status.state == LOST:
            if not self._missed_for_long(job):
                return None
            message = f"The job's outcome cannot be learned: its record {job.ledger_directory} is missing."
            return self._disown(job, JobStatus(FAILED, FAILURE_UNKNOWN, message=message))
        if status.state != COMPLETE and status.failure != FAILURE_EXIT_CODE:
            job.missing_since = None
            return status
        attempt, verdict = self._attempt(script), {_NO_EXIT_CODE: status.attempt}
        if (attempt.notes or {}).get(_NO_EXIT_CODE) != status.attempt:
            with contextlib.suppress(OSError, ValueError), open(script.exit_code_file, "rb") as file:
                return status._replace(state=COMPLETE, failure=None, exit_code=int(file.read(20)), message="")
            # Hosts take a missing exit code for success.
            if not self._missed_for_long(job):
                return status._replace(state=RUNNING, failure=None, exit_code=None, message="")
            update(
                self.ledger, [attempt], lambda a: a._replace(notes={**(a.notes or {}), **verdict}) if a.revision else a
            )
        message = (
            f"The job script exited with code {status.exit_code} without writing the tool's exit code to"
            f" {script.exit_code_file}. See {script.stderr}, and check that the pool's machines share that directory."
        )
        return status._replace(state=FAILED, failure=status.failure or FAILURE_UNKNOWN, message=message)

    def _missed_for_long(self, job: _Job) -> bool:
        """Say whether a file has been missing for `missing_log_grace`, since a shared filesystem can show it late."""
        now = self._clock()
        job.missing_since = now if job.missing_since is None else job.missing_since
        destination = from_terms(job.attempt.terms) if job.attempt else self.destination
        return bool(now >= job.missing_since + destination["missing_log_grace"])

    def _disown(self, job: _Job, outcome: JobStatus) -> JobStatus:
        """Have a job removed whose ledger is gone, and return `outcome`."""
        attempt, job.attempt = job.attempt, None
        if attempt is not None and attempt.closed(outcome).removal_owed:
            self._detached.add(attempt.closed(outcome))
        return outcome

    def _release(self, script: Script) -> None:
        """Move any pending removal out of the job's directory, so that the host may delete that directory."""
        job, attempt = self._job(script), self._attempt(script)
        if attempt.removal_owed:
            self._detached.add(attempt)
            [attempt] = update(self.ledger, [attempt], Attempt.removal_confirmed)
        self._monitor.take([attempt])
        job.attempt = None
        self._live.pop(script.job_id, None)


def cluster_id(status: JobStatus) -> str:
    """Return the id as Pulsar's and Galaxy's own integrations save it, so that they can take a job back."""
    return (status.external_id or "").partition(".")[0]
