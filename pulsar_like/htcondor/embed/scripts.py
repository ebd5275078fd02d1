"""The engine for hosts that give each job a directory, and run a script there that writes the tool's exit code."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import threading
import weakref
from typing import Any, Callable, Mapping, NamedTuple, Sequence

from ..core.attempt import Attempt
from ..core.destination import Destination
from ..core.errors import ConfigurationError, ScheddError, StoreError
from ..core.log_once import LogOnce
from ..core.policy import parse_terms
from ..core.retrying import SYSTEM_TIMER, Timer
from ..core.spec import JobSpec, check_job_id
from ..core.status import COMPLETE, FAILED, FAILURE_EXIT_CODE, FAILURE_UNKNOWN, HELD, LOST, RUNNING, JobStatus
from ..engine.engine import Engine
from ..ledger.base import Change, load, update
from ..ledger.files import FileLedger
from ..ledger.journal import DamagedJournal, salvage

log = logging.getLogger(__name__)

#: Every user of a schedd can read a job's environment, so a job inherits only the variables that a script needs.
_INHERITED = (
    "PATH, HOME, USER, LOGNAME, SHELL, LANG, LC_*, TZ, LD_LIBRARY_PATH, PYTHONPATH, PYTHONHOME, VIRTUAL_ENV,"
    " CONDA_PREFIX*, CONDA_DEFAULT_ENV, CONDA_EXE, CONDA_PYTHON_EXE, CONDA_SHLVL"
)
#: In an attempt's notes: the number of the attempt that was failed for want of an exit code.
_NO_EXIT_CODE = "no_exit_code"


def host_destination(*layers: Mapping[str, Any], source: str = "") -> Destination:
    """Return a destination with a host's settings laid over the defaults for job scripts."""
    defaults = {"transfer_executable": True, "getenv": _INHERITED, "outage_grace": "never"}
    return Destination(defaults, *layers, source=source, lenient=True)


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

    ledger_directory = os.devnull
    #: The attempt as it was last read or written, by which the job can be removed if its ledger is lost.
    attempt: Attempt | None = None
    missing_since: float | None = None
    #: The reason for the hold that was last logged.
    hold = ""


class _ScriptLedger(FileLedger):
    """Keeps each job in its own directory, and knows that directory for as long as somebody holds the job's `_Job`.

    A call holds it while it works, and the engine while the job is live. So nothing is left of a job that has ended,
    and no background work can write to a directory that the host is deleting.
    """

    def __init__(self, root: str, name: str) -> None:
        self._name, self._adding = name, threading.Lock()
        self._jobs: weakref.WeakValueDictionary[str, _Job] = weakref.WeakValueDictionary()
        super().__init__(root, lambda job_id: self._jobs.get(job_id, _Job()).ledger_directory)

    def job(self, script: Script) -> _Job:
        with self._adding:
            job = self._jobs.setdefault(check_job_id(script.job_id), _Job())
            job.ledger_directory = os.path.join(script.directory, self._name)
            return job

    def read(self, job_ids: Sequence[str]) -> dict[str, Attempt]:
        found = super().read(job_ids)
        for job_id, attempt in found.items():
            self._jobs.get(job_id, _Job()).attempt = attempt
        return found

    def write(self, changes: Sequence[Change]) -> bool:
        made = super().write(changes)
        if made:
            for _, attempt in changes:
                self._jobs.get(attempt.job_id, _Job()).attempt = attempt
        return made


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
        timer: Timer = SYSTEM_TIMER,
    ) -> None:
        ledger, destination = _ScriptLedger(root, ledger_name), host_destination(settings, source=source)
        super().__init__(ledger, destination, lenient=True, timer=timer, removal_directory=root)
        self._job, self._now = ledger.job, timer.now
        self._live: dict[str, _Job] = {}
        self._repairing, self._store_errors = threading.Lock(), LogOnce(log)
        self._is_shutting_down = False

    def _attempt(self, script: Script, adopt: Callable[[], None] = lambda: None) -> Attempt:
        """Read a job's record. A damaged one is set aside and its job failed, after `adopt` has recorded its id."""
        job = self._job(script)
        with contextlib.suppress(DamagedJournal):
            return load(self.ledger, [script.job_id])[0]
        with self._repairing:
            try:  # Another thread may have replaced the record meanwhile.
                return load(self.ledger, [script.job_id])[0]
            except DamagedJournal as error:
                outcome = JobStatus(FAILED, FAILURE_UNKNOWN, message=f"The job cannot be followed any more. {error}")
            job.attempt = job.attempt or salvage(job.ledger_directory)
            self._remove_without_ledger(job, outcome)
            try:
                os.rename(job.ledger_directory, f"{job.ledger_directory}.damaged-{os.urandom(4).hex()}")
            except OSError as error:
                raise StoreError(f"A damaged ledger cannot be set aside: {error}") from None
            adopt()
            update(self.ledger, load(self.ledger, [script.job_id]), lambda attempt: attempt.closed(outcome))
            self.detach_removals([script.job_id])
            return load(self.ledger, [script.job_id])[0]

    def about(self, script: Script) -> str:
        """Name this engine, the job and the job's schedd, for the start of a log message."""
        route = self.destination.route
        with contextlib.suppress(StoreError, ConfigurationError):
            attempt = self._attempt(script)
            route = attempt.route if attempt.terms else route
        source, job = self.destination.source, f"{script.job_id} on {route.label}"
        return f"{source}: job {job}" if source else f"Job {job}"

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
        """Begin another attempt in the same directory. `start` sends it once the old one has left the queue."""
        self._release(script)
        self._live[script.job_id] = self._job(script)
        renewed = bool(self.reopen({script.job_id: outcome}))
        if renewed:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(script.exit_code_file)
        return renewed

    def start(self, script: Script, settings: Mapping[str, Any]) -> JobStatus:
        """Submit the script, or adopt it. It stays `submitting` while it waits for a schedd, and after a shutdown."""
        job_id = script.job_id
        self._live[job_id] = self._job(script)
        spec = JobSpec([script.path], script.directory, settings=settings)
        spec = spec._replace(stdout=script.stdout, stderr=script.stderr, log=script.log)
        try:
            earlier = self._attempt(script).status
            if earlier.interrupted:
                self.reopen({job_id: earlier})
            if self.destination_for(settings).patience == math.inf:
                self.launch_later({job_id: spec})
            else:
                self.launch({job_id: spec})
        except (ScheddError, ConfigurationError) as error:
            if not self._is_shutting_down:
                self.abandon([job_id], f"The job could not be submitted. {error}")
        status = self._attempt(script).status
        if status.final:
            self._release(script)
        return status

    def take_over(self, script: Script, external_id: str, settings: Mapping[str, Any]) -> None:
        """Follow a job that the host's own integration submitted. That may have ignored a setting which we refuse."""

        def adopt() -> None:
            usable = {}
            for key, value in settings.items():
                with contextlib.suppress(ConfigurationError):
                    self.destination_for({key: value})
                    usable[key] = value
            self.adopt(script.job_id, external_id, script.log, usable)

        self._live[script.job_id] = self._job(script)
        if not self._attempt(script, adopt).revision:
            adopt()

    def cancel(self, script: Script) -> None:
        """Cancel the job, whether or not it has been started. A later `start` in that directory does nothing."""
        job = self._job(script)
        was_known = job.attempt is not None  # One that another thread is starting just now has not lost its ledger.
        if not self.knows(script) and was_known:
            self._remove_without_ledger(job, JobStatus(FAILED, FAILURE_UNKNOWN))
        if os.path.isdir(script.directory):
            self.kill([script.job_id])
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
            self._live[script.job_id] = job
            polled = found.get(script.job_id)
            try:
                if polled is None or polled.state == LOST:
                    self._attempt(script)  # This fails the job if its record is damaged.
                    polled = self.status([script.job_id])[script.job_id]
                status = self._judge(script, job, polled)
                if status is not None:
                    if status.state == HELD and status.message != job.hold:  # The hosts have no such state to show.
                        log.warning("%s is held: %s", self.about(script), status.message)
                    job.hold = status.message if status.state == HELD else ""
                    if status.final:
                        self._release(script)
                    statuses[script.job_id] = status
            except StoreError as error:
                if polled is None or polled.state != LOST:  # Otherwise `status` has logged it.
                    self._store_errors.warning(f"Job {script.job_id} keeps its state: {error}")
        return statuses

    def shutdown(self, timeout: float = 10.0) -> None:
        """Stop as any engine does. A job that is being sent stays `submitting`, for the next start to send."""
        self._is_shutting_down = True
        super().shutdown(timeout)

    def _judge(self, script: Script, job: _Job, status: JobStatus) -> JobStatus | None:
        """Turn the script's status into the tool's. Return None while a missing ledger may yet appear."""
        if status.state == LOST:
            if not self._missed_for_long(job):
                return None
            message = f"The job's outcome cannot be learned: its record {job.ledger_directory} is missing."
            outcome = JobStatus(FAILED, FAILURE_UNKNOWN, message=message)
            self._remove_without_ledger(job, outcome)
            return outcome
        # A job that is held after a failure has an exit code too, but can still be released and run again.
        if status.state != COMPLETE and (status.state, status.failure) != (FAILED, FAILURE_EXIT_CODE):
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
        now = self._now()
        job.missing_since = now if job.missing_since is None else job.missing_since
        policy = job.attempt.policy if job.attempt and job.attempt.terms else parse_terms(self.destination.terms)
        return now >= job.missing_since + policy.missing_log_grace

    def _remove_without_ledger(self, job: _Job, outcome: JobStatus) -> None:
        attempt, job.attempt = job.attempt, None
        if attempt and attempt.closed(outcome).removal_owed:
            self.remove_detached([attempt.closed(outcome)])

    def _release(self, script: Script) -> None:
        """Move any pending removal out of the job's directory, so that the host may delete that directory."""
        job = self._job(script)
        self.detach_removals([script.job_id])
        job.attempt = job.missing_since = None
        self._live.pop(script.job_id, None)


def cluster_id(status: JobStatus) -> str:
    """Return the id as Pulsar's and Galaxy's own integrations save it, so that they can take a job back."""
    return (status.external_id or "").partition(".")[0]
