"""Starts the driver, which is a scheduler-universe job that sends a store's detached jobs, and keeps to one of them.

One record in the ledger says which run of the driver is the current one. A client that has written work for the driver
adds one to the record's `asked`, and waits until a driver has copied that to `answered`. A driver retires with a
conditional write to the same record, so either it sees the new work, or the client sees that it has to start another.
A run that finds that it is no longer the current one ends. Two that overlap do no harm, as any two clients do not.
"""

import contextlib
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..htcondor import (
    COMPLETE,
    HELD,
    Attempt,
    ConfigurationError,
    JobSpec,
    JobStatus,
    Ledger,
    PulsarLikeError,
    overlaid,
)
from ..htcondor.core.atomic_file import write_atomically
from ..htcondor.core.settings import canonical_key
from ..htcondor.core.values import conceal
from ..htcondor.ledger.base import load, update
from ..managers import ManagerInterface, QueuedCondorManager, QueuedHTCondorManager
from ..stores import LITTER_SECONDS, Damaged, JobRecord, Store, stages
from .errors import DriverError
from .leases import Lease
from .overview import Overview, read_overviews
from .session import DRIVER_ID, Session

#: How long a new run has to answer, and how long one that has answered before has until it is replaced.
START_SECONDS = 45.0
ANSWER_SECONDS = 5.0
_POLL_SECONDS = 0.05
# The driver takes from a job's settings what leads to the schedd, and what a site may demand of every job.
_INHERITED_SETTINGS = re.compile(
    r"\+.*|htcondor_.*|accounting_group.*|outage_grace|use_oauth_services|.*_oauth_.*|(use_)?(x509userproxy|scitokens.*)"
)
_OWN_SETTINGS = {
    "universe": "scheduler",
    "batch_name": "pulsar-like driver",
    # The schedd starts it again if it is killed. It exits by itself only if it is done or cannot begin.
    "on_exit_remove": "ExitBySignal =?= false",
}
#: Python needs these before it can read the file with the rest of the environment.
_STARTUP_VARIABLES = ("PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE", "LD_LIBRARY_PATH", "HOME")
_VARIABLES = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|LC_\w+|TZ|TMPDIR|XDG_\w+|PYTHON\w+|LD_LIBRARY_PATH|SSL_CERT_\w+"
    r"|CONDOR_CONFIG|(?i:_CONDOR_)\w+|KRB5\w+|X509_\w+|BEARER_TOKEN_FILE"
)


class DriverRecord(NamedTuple):
    #: The ledger id of the current run. It is empty when the last one has retired.
    run: str = ""
    #: The data from which to build the manager that has launched the run.
    manager: Mapping[str, Any] | None = None
    #: The process that last began this run. It is empty until one has.
    process: str = ""
    asked: int = 0
    answered: int = 0


def change_record(ledger: Ledger, change: Callable[[DriverRecord], DriverRecord] = lambda r: r) -> DriverRecord:
    """Apply `change` to the driver's record, and return the record as it then is."""

    def record_in(attempt: Attempt) -> DriverRecord:
        return DriverRecord(
            **{key: value for key, value in (attempt.notes or {}).items() if key in DriverRecord._fields}
        )

    def change_notes(attempt: Attempt) -> Attempt:
        old = record_in(attempt)
        new = change(old)
        notes = {**(attempt.notes or {}), **new._asdict()}
        return attempt if new == old else attempt._replace(status=JobStatus(COMPLETE), notes=notes)

    [stored] = update(ledger, load(ledger, [DRIVER_ID]), change_notes)
    return record_in(stored)


def jobs_to_drive(store: Store) -> list[JobRecord]:
    """Return the detached jobs that have something to send, now or later, unless a failed job is in their way."""
    names = [job.name for job in store.jobs(only="claimed", damaged=Damaged()) if job.detached and job.submitter]
    jobs = (job for job in map(read_overviews(store, names).get, names) if isinstance(job, Overview))
    return [job.record for job in jobs if not job.blocked or job.count(stages.OUTGOING)]


def delete_ended_runs(home: str, seconds: float) -> None:
    """Delete the directories of the driver's runs that ended at least so long ago. A new run's is empty at first."""
    for directory in Path(home).glob("driver/*"):
        with contextlib.suppress(OSError):
            has_ended = any(directory.iterdir()) and not any(directory.glob("private.json*"))
            if has_ended and time.time() - directory.stat().st_mtime >= seconds:
                shutil.rmtree(directory)


class DriverJob:
    """The driver as a client sees it."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def check_possible(self, manager: ManagerInterface) -> None:
        """Raise ConfigurationError if a job of this manager cannot be detached."""
        if not manager.durable or not isinstance(manager, QueuedHTCondorManager | QueuedCondorManager):
            raise ConfigurationError(
                f"A job of the manager {manager.name} cannot be detached: the driver needs an HTCondor pool that"
                " outlives this process. Wait for the job instead."
            )
        if self._session.store.address is None:
            raise ConfigurationError("A job can be detached only if the store is given as a path or a URL")
        if manager.spools_to_another_machine():
            raise ConfigurationError(
                f"A job of the manager {manager.name} cannot be detached, as `submit --after` would do: the driver runs"
                " on the schedd's machine, which does not have this one's files. Use `run`, which takes --after too"
                " and sends the job from here, or submit on the access point."
            )

    def ensure_running(self, job: JobRecord) -> None:
        """Return once a driver has seen what is now in the store. A new one goes to this job's schedd."""
        try:
            self._ensure_running(job)
        except PulsarLikeError as error:
            raise DriverError(
                f"The driver that is to send {job.name!r} did not start. {error}\nNothing is lost: the job is on"
                " record, and waiting for it sends it from that process. Or detach it again once this is put right."
            ) from None

    def _ensure_running(self, job: JobRecord) -> None:
        store = self._session.store
        record = change_record(store, lambda r: r._replace(asked=r.asked + 1))
        asked, session = record.asked, self._session
        # A run does not retire without seeing this, so one that has just answered need not be waited for again.
        if record.run == session.answering_driver and time.monotonic() < session.driver_answered_at + ANSWER_SECONDS:
            return
        while record.answered < asked:
            run, had_begun = record.run, bool(record.process)
            if not run:
                record = self._begin_run(job)
                continue
            problem = self._await_answer(record, asked)
            if problem:
                record = change_record(store, lambda r: r._replace(run="") if r.run == run else r)  # noqa: B023
                self._remove(run, record.manager or {})
                if not had_begun and record.answered < asked:
                    raise DriverError(problem)
            record = change_record(store)
        if record.run:
            session.answering_driver, session.driver_answered_at = record.run, time.monotonic()

    def _directory(self, run: str) -> str:
        return os.path.join(self._session.home, "driver", run.rpartition(".")[2])

    def _begin_run(self, job: JobRecord) -> DriverRecord:
        settings = job.manager["settings"]
        for first in self._session.store.subjobs(job.uid, [0]):
            settings = overlaid(settings, first.fields().get("settings", {}))
        settings = {key: value for key, value in settings.items() if _INHERITED_SETTINGS.fullmatch(canonical_key(key))}
        settings = {key: value for key, value in settings.items() if canonical_key(key).lower() != "+jobbatchname"}
        manager = {**job.manager, "settings": {**settings, **_OWN_SETTINGS}}
        run = f"{DRIVER_ID}.{os.urandom(6).hex()}"
        return change_record(
            self._session.store, lambda r: r if r.run else r._replace(run=run, manager=manager, process="")
        )

    def _await_answer(self, record: DriverRecord, asked: int) -> str:
        """Wait until the run has answered or is no longer the current one. Otherwise return what is wrong with it."""
        seconds = ANSWER_SECONDS if record.process else START_SECONDS
        try:
            manager = self._session.manager(record.manager or {})
            if not record.process:  # The client that began the run may have died, and launching twice is harmless.
                manager.launch({record.run: self._spec(record.run)})
            deadline = time.monotonic() + seconds
            while True:
                status = manager.status([record.run])[record.run]
                now = change_record(self._session.store)
                if now.answered >= asked or now.run != record.run:
                    return ""
                if status.final or (status.state == HELD and time.monotonic() > deadline - seconds + ANSWER_SECONDS):
                    return f"{status.message} {self._last_words(record.run)}".strip()
                if time.monotonic() > deadline:
                    return (
                        f"After {seconds:g} s it was still {status.state}. The schedd may not allow jobs in the"
                        f" scheduler universe (START_SCHEDULER_UNIVERSE). {self._last_words(record.run)}"
                    ).strip()
                self._session.closed.wait(_POLL_SECONDS)
                self._session.check_open()
        except (PulsarLikeError, OSError) as error:
            return str(error)

    def _spec(self, run: str) -> JobSpec:
        """Write the run's private file, and describe its job. Anybody can read a job ad, so that has no secret."""
        directory = self._directory(run)
        os.makedirs(directory, mode=0o700, exist_ok=True)
        delete_ended_runs(self._session.home, LITTER_SECONDS)
        environment = {name: value for name, value in os.environ.items() if _VARIABLES.fullmatch(name)}
        content = {"run": run, "store": self._session.store.address, "home": self._session.home, "env": environment}
        path = os.path.join(directory, "private.json")
        write_atomically(path, json.dumps(content).encode(), 0o600)
        startup = {name: os.environ[name] for name in _STARTUP_VARIABLES if name in os.environ}
        # The package may have been found through a script's own directory, or through a relative path.
        search = [os.path.abspath(__file__).rsplit(os.sep, __name__.count(".") + 1)[0]]
        search += map(os.path.abspath, filter(None, startup.get("PYTHONPATH", "").split(os.pathsep)))
        return JobSpec(
            # HTCondor 23 gives the program another argv[0], from which Python would not find itself or its packages.
            ["/bin/sh", "-c", 'exec "$@"', "sh", sys.executable, "-m", f"{__package__}.driver", path],
            cwd=directory,
            env={**startup, "PYTHONPATH": os.pathsep.join(search)},
            stderr=os.path.join(directory, "stderr"),
            log=directory,
        )

    def _last_words(self, run: str) -> str:
        path = os.path.join(self._directory(run), "stderr")
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            for line in file.read(1 << 20).strip().splitlines()[-1:]:
                return f"The last line of {path} is: {conceal(line)[:500]}"
        return ""

    def _remove(self, run: str, described: Mapping[str, Any]) -> None:
        """Take a run that has been given up out of the queue. If that fails, it ends as soon as it starts."""
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self._directory(run), "private.json"))
        with contextlib.suppress(PulsarLikeError):
            self._session.manager(described).kill([run])

    def why_unsent(self, job: JobRecord) -> str:
        """Return a sentence for the user if a detached job could be sent, and no driver is able to run."""
        if not job.detached or self._session.leases.held_by(job.submitter) is not Lease.FREE:
            return ""
        overview = read_overviews(self._session.store, [job.name]).get(job.name)
        if not isinstance(overview, Overview) or overview.blocked:
            return ""
        record, why = change_record(self._session.store), ""
        if record.run:
            try:
                status = self._session.manager(record.manager or {}).status([record.run])[record.run]
            except PulsarLikeError:
                return ""
            if not status.final and status.state not in (HELD, "lost"):
                return ""
            why = f" ({status.message.rstrip('.')})" if status.message else ""
        return f"No driver is running{why}: `reconcile` starts one, and `wait` sends the job without one."

    def restart_if_needed(self) -> list[str]:
        """Start the driver if a detached job needs it, and return what went wrong."""
        try:
            for job in jobs_to_drive(self._session.store)[:1]:
                self.check_possible(self._session.manager(job.manager))
                self.ensure_running(job)
        except (DriverError, ConfigurationError) as error:
            return [str(error)]
        return []
