"""Jobs that run after other jobs.

A job's record names the jobs that it is still `waiting_for`. Any client that wants the job to run strikes out those
that are complete, and sends the job once none is left. Until then nothing of it is in the queue.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..htcondor import COMPLETE, ConfigurationError
from ..stores.base import Damaged, DamagedRecord, Store
from ..stores.records import JobRecord
from .results import job_state

if TYPE_CHECKING:
    from .context import Context
    from .open_job import OpenJob


class Upstream(NamedTuple):
    """What was last seen of the jobs for which one job waits."""

    #: Those of them that are not complete.
    jobs: Sequence["OpenJob"] = ()
    #: Those that are complete, by name.
    complete: Sequence[str] = ()
    #: What has to be put right before the wait can end, as a clause that starts with a job's name.
    obstacle: str = ""
    #: An error that keeps one of them from being sent or followed.
    error: Exception | None = None

    @property
    def blocked(self) -> bool:
        return bool(self.obstacle)

    @property
    def message(self) -> str:
        names = [repr(job.name) for job in self.jobs]
        listed = ", ".join(names[:5]) + f" and {len(names) - 5:,} more" * (len(names) > 5)
        return f"Waiting for {self.obstacle or listed or 'a client or the driver to send it'}."


def is_complete(job: "OpenJob") -> bool:
    return job.table.counts[COMPLETE] == job.table.size and not job.record.superseded


def review(context: "Context", jobs: Iterable["OpenJob"]) -> list["OpenJob"]:
    """Read the records of all that these jobs wait for, directly or not, and set each one's `upstream`.

    It returns the jobs that it has read, each after those for which it waits.
    """
    found: dict[str, OpenJob | str] = {job.name: job for job in jobs}
    done: dict[str, OpenJob] = {}
    stack, entered = list(found), set()
    while stack:  # A pipeline can be longer than Python's limit on recursion.
        job = found[stack[-1]]
        if isinstance(job, str) or job.name in done:
            stack.pop()
            continue
        names = job.record.waiting_for if job.waiting else ()
        if job.name in entered:
            job.upstream = _upstream({name: found[name] for name in names}, done)
            done[stack.pop()] = job
            continue
        entered.add(job.name)
        found.update({name: _open(context, name) for name in names if name not in found})
        stack += [name for name in names if name not in entered]
    return list(done.values())


def _open(context: "Context", name: str) -> "OpenJob | str":
    """Return a job, or the reason why it cannot be had."""
    try:
        record = context.store.job(name)
        job = record and context.open_job(record)
        if job and job.has_unconfirmed_cancellation:
            job.reload()
    except DamagedRecord:
        return "whose record is damaged"
    except ConfigurationError:
        job = None
    return job or "which has been forgotten. Submit a job of that name"


def _upstream(parents: dict[str, "OpenJob | str"], reviewed: dict[str, "OpenJob"]) -> Upstream:
    jobs, complete, obstacles = [], [], []
    for name, parent in parents.items():
        if isinstance(parent, str):
            obstacles.append(f"{name!r}, {parent}")
        elif is_complete(parent):
            complete.append(name)
        else:
            jobs.append(parent)
            if name not in reviewed:
                obstacles.append(f"{name!r}, which waits for this job in turn. Update one of them")
            elif parent.blocked:
                obstacles.append(f"{name!r}, and so for {parent.upstream.obstacle.rpartition(', and so for ')[2]}")
            elif parent.damage:
                obstacles.append(f"{name!r}, whose record is damaged")
            elif not (parent.table.unfinished or parent.has_work or parent.has_unconfirmed_cancellation):
                how = "has failed" if job_state(parent.counts) == "failed" else "was cancelled"
                obstacles.append(f"{name!r}, which {how}. A retry of {name!r} carries the pipeline on")
    error = next(filter(None, (job.trouble for job in jobs if not job.damage)), None)
    return Upstream(jobs, complete, obstacles[0] if obstacles else "", error)


def stop_waiting_for(context: "Context", record: JobRecord, names: Sequence[str]) -> JobRecord:
    """Strike out jobs that have been seen complete, and return the record as it then is.

    With the last of them, it looks again at those that were struck out earlier, since they may have been updated.
    """

    def runs_again(name: str) -> bool:
        parent = _open(context, name)
        return not isinstance(parent, str) and not is_complete(parent)

    def change(stored: JobRecord) -> JobRecord:
        rest = tuple(name for name in stored.waiting_for if name not in names)
        if stored.waiting_for and not rest:
            rest = tuple(name for name in stored.after if name not in names and runs_again(name))
        # After an update, those jobs may be running again, and have to be looked at afresh.
        unchanged = rest == stored.waiting_for or stored.generation != record.generation
        return stored if unchanged else stored._replace(waiting_for=rest)

    return context.leases.update(record, change)


def dependents(store: Store, name: str, directly: bool = False) -> list[JobRecord]:
    """Return the jobs that still wait for this one, each after a job through which it does."""
    waiting: dict[str, list[JobRecord]] = {}
    for record in store.jobs(claimed_only=True, damaged=Damaged()):
        for parent in record.waiting_for if record.submitter else ():
            waiting.setdefault(parent, []).append(record)
    found, names = {}, [name]
    while names:
        for record in waiting.pop(names.pop(0), ()):
            found[record.name] = record
            names += [] if directly else [record.name]
    return list(found.values())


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
