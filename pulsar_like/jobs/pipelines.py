"""Checks the order of jobs, and carries a pipeline on after one of its jobs has been given new work.

While a job's record has names in `waiting_for`, nothing of it is sent. Any client that wants the job to run clears
them once all the jobs before it are complete.
"""

from collections.abc import Sequence

from ..htcondor import ConfigurationError
from ..stores import JobRecord, Store
from . import changes, closing
from .driver_job import DriverJob
from .loop import Loop
from .overview import Overview, read_overviews
from .plan import Interest


def send(loop: Loop, record: JobRecord) -> None:
    """Undertake to send a job before the client closes or the process ends."""
    loop.carried_on.discard(record.uid)
    loop.follow(record, Interest.SEND)
    closing.keep_process_until_sent(loop)


def dependents(store: Store, name: str, has_new_work: bool = False) -> list[Overview]:
    """Return the jobs that still wait for this one, directly or not, each after a job through which it does.

    New work has made all the later jobs wait. If it was short, some are past that already, and they count too.
    """
    names = [record.name for record, _ in changes.later_jobs(store, name) if record.waiting_for or has_new_work]
    jobs = [job for job in map(read_overviews(store, names).get, names) if isinstance(job, Overview)]
    return [job for job in jobs if job.waiting or job.record.changing or (has_new_work and not job.finished)]


def send_dependents(loop: Loop, name: str, has_new_work: bool) -> list[JobRecord]:
    """Return the jobs that wait for this one, and have them sent: by the driver if detached, or else by this client."""
    waiting = dependents(loop.session.store, name, has_new_work)
    free = [job.record for job in waiting if not job.blocked]
    for record in free:
        if not record.detached:
            send(loop, record)
            loop.carried_on.add(record.uid)
    for record in [record for record in free if record.detached][:1]:
        DriverJob(loop.session).ensure_running(record)
    return [job.record for job in waiting]


def check_no_cycle(store: Store, name: str, after: Sequence[str]) -> None:
    """Raise ConfigurationError if one of the jobs in `after` runs after the job `name`, directly or not."""
    if name in after:
        raise ConfigurationError(f"The job {name!r} cannot run after itself")
    follower = dict.fromkeys(after, name)
    names = list(after)
    while names:
        record = store.job(names.pop())
        for parent in record.after if record else ():
            if record and parent not in follower:
                follower[parent] = record.name
                names.append(parent)
        if name in follower:
            chain = [name, follower[name]]
            while chain[-1] != name:
                chain.append(follower[chain[-1]])
            raise ConfigurationError(f"That would make a cycle: {' after '.join(map(repr, reversed(chain)))}")
