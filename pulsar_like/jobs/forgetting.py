"""Drops a finished job from the store, with its directory."""

import contextlib
import shutil
from pathlib import Path

from ..htcondor import StoreError
from ..htcondor.core.status import FINAL_STATES
from ..stores import Damaged, DamagedRecord, JobRecord
from . import changes, pipelines, reports, updates
from .driver_job import delete_ended_runs
from .errors import JobNotFinished, NoSuchJob
from .leases import change_record
from .overview import Overview
from .results import job_state
from .session import Session


def forget_job(session: Session, record: JobRecord, force: bool) -> None:
    """Do what `Job.forget` describes."""
    store = session.store
    with contextlib.suppress(*([DamagedRecord] if force else [])):
        record = reports.refresh(session, record)
        job = _finished(session, record)
        waiting = [
            other.record for other in pipelines.dependents(store, record.name) if record.name in other.record.after
        ]
        if waiting and not force and not job.complete:
            raise JobNotFinished(
                f"The job {waiting[0].name!r} waits for {record.name!r}: cancel it first, or use force"
            )
        if not force:
            changes.retire(session, record)
            reports.drain(session, record)
    # While we hold the lease, no retry can send a subjob whose record is about to go.
    with session.leases.as_submitter(record) as ours:
        if not ours:
            raise JobNotFinished(f"Another process is still at work on the job {record.name!r}")
        with contextlib.suppress(*([DamagedRecord] if force else [])):
            job = _finished(session, reports.refresh(session, record))
            updates.check_later_jobs_now(session, record.name)
            _tell_dependents(session, job)
        remove_files(session.home, record.directory)
        store.delete_job(record.name, record.uid)
    delete_ended_runs(session.home, 0)


def _finished(session: Session, record: JobRecord) -> Overview:
    job = reports.overview(session.store, record, upstream=False)
    if not FINAL_STATES.issuperset(job.counts):
        raise JobNotFinished(f"The job {record.name!r} is still {job_state(job.counts)}: wait for it, or cancel it")
    return job


def _tell_dependents(session: Session, job: Overview) -> None:
    """A job that waits goes on without a complete one that is forgotten, and waits for a new one of any other."""
    name = job.record.name

    def change(stored: JobRecord) -> JobRecord:
        if not stored.waiting_for:
            return stored
        others = tuple(other for other in stored.waiting_for if other != name)
        # The empty name is no job's. It keeps the job waiting until a client has checked the rest of `after`.
        return stored._replace(waiting_for=(others or ("",)) if job.complete else (*others, name))

    for record in session.store.jobs(only="dependent", damaged=Damaged()):
        if name in record.after:
            with contextlib.suppress(NoSuchJob):
                change_record(session.store, record, change)


def remove_files(home: str, directory: str) -> None:
    """Remove a job's directory and, if it is a map, the directory of its calls, which has a link to that."""
    for claims in Path(home).glob("functions/map-*/jobs"):
        if (claims / Path(directory).name).is_symlink():
            shutil.rmtree(claims.parent, ignore_errors=True)
    try:
        shutil.rmtree(directory)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise StoreError(f"The job is kept, as its files cannot be removed: {error}") from None
