"""Lists a store's jobs with their counts. Small jobs that have ended are read many at a time, and are not opened."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..htcondor import PulsarLikeError
from ..stores.base import Damaged
from ..stores.records import JobRecord
from .context import Context
from .errors import NoSuchJob
from .job import Job
from .results import ordered
from .stored_specs import is_large
from .subjob_table import pages

_JOBS_PER_PAGE = 200


class JobListing(NamedTuple):
    """One job in `Client.listing`. Read it by field name: later releases may add fields."""

    name: str
    created: float = 0.0
    after: Sequence[str] = ()
    #: The number of subjobs in each state. It is None if the job cannot be read, and then `error` says why.
    counts: dict[str, int] | None = None
    error: PulsarLikeError | None = None
    #: What `Job.as_of` returned. It is None if the counts are current.
    as_of: float | None = None


def list_jobs(context: Context, attach: Callable[[str], Job]) -> Iterator[JobListing]:
    store, damaged = context.store, Damaged()
    first_pages = pages(store.jobs(damaged=Damaged()), _JOBS_PER_PAGE)
    ended = {uid: counts for page in first_pages for uid, counts in _ended(context, page)}
    # The records are read again, because an update in the meantime cancels subjobs that are then no part of their job.
    for record in store.jobs(damaged=damaged):
        if record.uid in ended and not record.generation:
            yield JobListing(record.name, record.created, record.after, ended.pop(record.uid))
            continue
        try:
            job = attach(record.name)
            as_of = job.as_of()
            listed = JobListing(job.name, job.created, tuple(job.after), job.status(brief=True).counts, as_of=as_of)
        except NoSuchJob:  # Another process has just forgotten it.
            continue
        except PulsarLikeError as error:
            listed = JobListing(record.name, record.created, record.after, error=error)
        yield listed
    yield from (JobListing(name, error=error) for name, error in damaged.items())


def _ended(context: Context, records: list[JobRecord]) -> Iterator[tuple[str, dict[str, int]]]:
    """Yield the uid and counts of each small job that has never been updated, and whose subjobs are all settled."""
    small = (record for record in records if not record.generation and not is_large(record))
    job_ids = {record.uid: [f"{record.uid}.{index}" for index in range(record.size)] for record in small}
    states: dict[str, str] = {}
    for page in pages(job_id for of_job in job_ids.values() for job_id in of_job):
        attempts = context.cache.read_for_table(page, Damaged()).values()
        states.update((attempt.job_id, attempt.status.state) for attempt in attempts if attempt.settled)
    for uid, of_job in job_ids.items():
        if all(job_id in states for job_id in of_job):
            yield uid, ordered(Counter(map(states.__getitem__, of_job)))
