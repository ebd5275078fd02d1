"""Drops a finished job from the store, with its directory."""

import contextlib
import shutil
from collections import Counter

from ..htcondor import StoreError
from ..htcondor.core.status import FINAL_STATES
from . import pipelines, updates
from .coordinator import Coordinator
from .errors import JobNotFinished, NoSuchJob
from .open_job import OpenJob
from .results import job_state


def forget_job(coordinator: Coordinator, job: OpenJob, force: bool) -> None:
    """Do what `Job.forget` describes to a job that has just been brought up to date."""
    context = job.context
    with context.cache.changed:  # Our own sender stops a moment after the last subjob has been sent or cancelled.
        context.cache.changed.wait_for(lambda: not job.sender.running or not FINAL_STATES.issuperset(job.counts), 30)
    _check_finished(job, force)
    waiting = coordinator.dependents(job, directly=True)
    if waiting and not force and not pipelines.is_complete(job):
        raise JobNotFinished(f"The job {waiting[0].name!r} waits for {job.name!r}: cancel it first, or use force")
    if job.table.in_flight and not force:
        job.drain([attempt.job_id for attempt in job.attempts(job.table.in_flight).values() if attempt.removal_owed])
    # While we hold the lease, no retry can send a subjob whose record is about to go.
    with context.leases.as_submitter(job.record) as ours:
        if not ours:
            raise JobNotFinished(f"Another process is still at work on the job {job.name!r}")
        if not force:
            updates.finish_update(job)
        context.cache.sync()
        job.reload()
        _check_finished(job, force)
        for dependent in waiting if pipelines.is_complete(job) else ():
            with contextlib.suppress(NoSuchJob):
                pipelines.stop_waiting_for(context, dependent.record, [job.name])
        remove_directory(job.record.directory)
        context.store.delete_job(job.record)


def _check_finished(job: OpenJob, force: bool) -> None:
    with job.context.cache.changed:
        damage = job.damage
        if damage and not force:
            raise damage
        states = Counter(job.counts) - Counter(map(job.table.state, job.table.damaged))
        if not FINAL_STATES.issuperset(states) or job.sender.launching or (job.wanted and job.table.interrupted):
            state = job_state(job.counts)
            raise JobNotFinished(f"The job {job.name!r} is still {state}: wait for it, or cancel it")


def remove_directory(directory: str) -> None:
    try:
        shutil.rmtree(directory)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise StoreError(f"The job is kept, as its files cannot be removed: {error}") from None
