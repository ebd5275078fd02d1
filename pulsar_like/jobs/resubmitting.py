"""Handles a `submit` under a name that a job already has: it attaches to that job, updates it, or refuses."""

import logging
import os

from ..htcondor import COMPLETE, ConfigurationError
from ..stores import JobRecord, stages
from . import changes, comparing, pipelines, reports, updates
from .comparing import Comparison
from .driver_job import DriverJob
from .errors import DriverError, JobExists
from .leases import Lease, change_record, with_work_to_do
from .loop import Loop
from .overview import Overview
from .plan import Interest
from .session import Session
from .specs import Request

log = logging.getLogger(__name__)

_WAYS_ON = (
    "To run only what has changed, update it (--update, or update=True). Otherwise choose another name, or forget that"
    " job first."
)


def check_update(session: Session, record: JobRecord, asked: JobRecord, request: Request) -> None:
    """Raise JobExists unless the request may update this job."""
    ours, theirs = (f"{manager['name']} ({manager['type']})" for manager in (record.manager, asked.manager))
    if ours != theirs:
        raise JobExists(f"The job {record.name!r} cannot be updated: its manager is {ours}, not {theirs}.")
    for first in session.store.subjobs(record.uid, [0]):
        cwd = first.fields()["cwd"]
        project = record.project or cwd
        if os.path.isdir(project) and cwd not in request.directories and not os.path.samefile(project, asked.project):
            raise JobExists(
                f"The job {record.name!r} belongs to the directory {project}, and can be updated only from there."
                " Choose another name, or give this project names of its own with `mkdir .pulsar-like`."
            )


def _check_same_job(session: Session, job: Overview, asked: JobRecord, request: Request, has_after: bool) -> None:
    """Raise JobExists, with what differs, unless the job is the one that is asked for and its results still hold."""
    record, problem = job.record, ""
    if record.digest != asked.digest:
        manager = asked.manager["name"]
        problem = changes.at_one_version(
            session.store, record, lambda r: comparing.differences(session.store, r, request, manager)
        )
    elif has_after and set(asked.after) != set(record.after):
        problem = f"it runs after {list(record.after) or 'no job'}, not {list(asked.after) or 'no job'}"
    if problem:
        raise JobExists(
            f"The name {record.name!r} belongs to a job with another command, directory, manager or settings:"
            f" {problem}. {_WAYS_ON}"
        )
    if record.recheck:  # Its results are checked when the wait is over.
        return
    if parents := updates.new_unfinished_parents(session.store, job, record.after):
        why = f"since it ran, {parents[0]!r} has been submitted anew"
        raise JobExists(f"The job {record.name!r} is out of date: {why}. {_WAYS_ON}")
    sent = (COMPLETE, *stages.LIVE)
    if job.counts.keys() & sent and (stale := comparing.stale_subjobs(session, record, sent, not job.finished)):
        more = f", and {len(stale) - 1:,} more are out of date" if len(stale) > 1 else ""
        first = f"since subjob {min(stale)} was sent, {stale[min(stale)]}"
        raise JobExists(f"The job {record.name!r} is out of date: {first}{more}. {_WAYS_ON}")


def submit_again(
    loop: Loop, record: JobRecord, asked: JobRecord, request: Request, has_after: bool, update: bool
) -> tuple[Overview, Comparison | None]:
    """Go on with the job that has the name, and with `update` give it the requested work."""
    session, store = loop.session, loop.session.store
    if session.manager(asked.manager).durable and not session.manager(record.manager).durable:
        raise JobExists(
            f"The name {record.name!r} belongs to a job that was run locally. Choose another, or forget it."
        )
    if asked.detached:
        DriverJob(session).check_possible(session.manager(record.manager))
    before = reports.overview(store, reports.refresh(session, record))

    def with_options(stored: JobRecord) -> JobRecord:
        new = stored._replace(keep_going=asked.keep_going, max_in_flight=asked.max_in_flight)
        new = new._replace(batch_size=asked.batch_size, detached=stored.detached or asked.detached)
        new = new._replace(environment=asked.environment or stored.environment)
        if has_after and set(asked.after) != set(stored.after):
            # The empty name is no job's. It keeps the job waiting until its results have been checked again.
            new = new._replace(after=asked.after, waiting_for=asked.after or (("",) if stored.recheck else ()))
        if asked.detached and before.has_work:
            new = with_work_to_do(new._replace(interrupted=False))
        return stored if new == stored else new

    def as_updated(stored: JobRecord) -> JobRecord:
        new = updates.with_manager(with_options(stored), asked.manager)._replace(project=asked.project)
        return changes.waiting_again(store, new, parents)

    found = None
    if update:
        check_update(session, before.record, asked, request)
        parents = updates.new_unfinished_parents(store, before, asked.after if has_after else before.record.after)
        found = updates.update(session, before.record, request, as_updated)
    else:
        _check_same_job(session, before, asked, request, has_after)
    record = change_record(store, record, with_options)
    if record.after != before.record.after:
        try:  # Another client may have added the other half of a cycle at the same moment.
            pipelines.check_no_cycle(store, record.name, record.after)
        except ConfigurationError:
            old = {name: getattr(before.record, name) for name in ("after", "waiting_for", "recheck")}
            change_record(store, record, lambda stored: stored._replace(**old))
            raise
    job = reports.overview(store, record)
    _start_sending(loop, job, asked.detached)
    return job, found


def _start_sending(loop: Loop, job: Overview, detach: bool) -> None:
    """A detached job that waits stays the driver's, even if it was asked for again without `detach`."""
    if detach:
        if loop.callbacks:
            loop.follow(job.record, Interest.LOOK)
        return
    if job.record.detached and job.waiting:
        try:
            DriverJob(loop.session).ensure_running(job.record)
        except DriverError as error:
            log.warning("%s\nThis process stays to send it.", error)
        else:
            loop.follow(job.record, Interest.RUN)
            return
    if not job.waiting and loop.session.leases.held_by(job.record.submitter) is Lease.FREE:
        loop.session.leases.acquire(job.record, "submitter")  # Otherwise `recover` could fail the unsent subjobs first.
    pipelines.send(loop, job.record)
