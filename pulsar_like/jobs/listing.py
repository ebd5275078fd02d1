"""Lists a store's jobs with their counts. Only the unfinished ones cost a question each."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..htcondor import PulsarLikeError
from ..stores import Damaged, pages
from . import reports
from .errors import NoSuchJob
from .overview import Overview, read_overviews
from .session import Session

_JOBS_PER_PAGE = 500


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


def list_jobs(session: Session) -> Iterator[JobListing]:
    store, damaged = session.store, Damaged()
    for records in pages(store.jobs(damaged=damaged), _JOBS_PER_PAGE):
        overviews = read_overviews(store, [record.name for record in records], upstream=False)
        for record in records:
            listed, job = JobListing(record.name, record.created, record.after), overviews.get(record.name)
            try:
                if not isinstance(job, Overview) or not job.finished:
                    listed = listed._replace(as_of=reports.as_of(session, reports.refresh(session, record)))
                    job = reports.overview(store, record, upstream=False)
                listed = listed._replace(counts=job.counts)
            except NoSuchJob:  # Another process has just forgotten it.
                continue
            except PulsarLikeError as error:
                listed = listed._replace(error=error)
            yield listed
    yield from (JobListing(name, error=error) for name, error in damaged.items())
