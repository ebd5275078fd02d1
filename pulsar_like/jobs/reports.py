"""Brings a job up to date with its manager, and reads its subjobs for a caller."""

import itertools
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence

from ..htcondor import FAILED, HELD, LOST, QUEUED, ConfigurationError
from ..managers import ManagerInterface
from ..stores import DamagedRecord, Entry, JobRecord, Store, Subjob, pages, stages
from . import changes
from .describing import RowDescriber
from .errors import NoSuchJob
from .leases import reread
from .overview import Overview, read_overviews
from .results import Report, Result, job_state, ordered
from .session import Session

#: A brief report of a larger job than this lists only the first subjobs of each stage.
_MOST_LISTED_WHOLE = 1000
_MOST_TROUBLED, _MOST_OTHERS = 2000, 20
_TROUBLED = {stages.NOTED, *stages.stages_of(FAILED, HELD)} - {*stages.ANY_INTERRUPTED}
_IDS_PER_QUESTION = 20_000


def ask(manager: ManagerInterface, entries: Iterable[Entry]) -> tuple[int, set[str]]:
    """Have a manager record the state of subjobs in flight. Return their number, and the uids of the jobs with news."""
    asked, changed = 0, set()
    for page in pages(entries, _IDS_PER_QUESTION):
        asked += len(page)
        statuses = manager.status([entry.id for entry in page])
        for entry in page:
            status = statuses[entry.id]
            if status.state == LOST and status.failure:  # Without a failure, its job has just been forgotten.
                raise DamagedRecord(status.message)
            if status.state != stages.STATE_OF[entry.stage]:
                changed.add(entry.job)
    return asked, changed


def overview(store: Store, record: JobRecord, upstream: bool = True) -> Overview:
    """Return a job as the store has it now. Raises NoSuchJob."""
    while True:
        found = read_overviews(store, [record.name], upstream).get(record.name)
        if isinstance(found, Exception):
            raise found
        if found is None or found.record.uid != record.uid:
            raise NoSuchJob(f"The job {record.name!r} has been forgotten")
        if not found.record.changing:
            return found
        changes.finish_change(store, reread(store, record))


def refresh(session: Session, record: JobRecord) -> JobRecord:
    """Bring a job up to date, and the jobs for which it waits. Return its record. Only its own errors are raised."""
    store = session.store
    record = changes.finish_change(store, reread(store, record))
    if store.find([record.uid], stages.IN_FLIGHT, limit=1):
        ask(session.manager(record.manager), store.each(record.uid, stages.IN_FLIGHT))
    if record.waiting_for:
        for before in read_overviews(store, record.after).values():
            if isinstance(before, Overview) and before.count(stages.IN_FLIGHT):
                try:
                    ask(session.manager(before.record.manager), store.each(before.record.uid, stages.IN_FLIGHT))
                except Exception:  # Whoever asks about that job gets its error.
                    continue
    return record


def drain(session: Session, record: JobRecord, timeout: float = 30.0, positions: Iterable[int] | None = None) -> None:
    """Wait until the ended subjobs, or those at these positions, have left the queue. Raises ScheddError."""
    if job_ids := list(session.store.ids_in(record.uid, stages.LEAVING, positions)):
        session.manager(record.manager).drain(timeout, job_ids=job_ids)


def as_of(session: Session, record: JobRecord, positions: Iterable[int] | None = None) -> float | None:
    """Do what `Job.as_of` describes."""
    job_ids = list(session.store.ids_in(record.uid, stages.IN_FLIGHT, positions))
    return session.manager(record.manager).as_of(job_ids) if job_ids else None


def why_idle(session: Session, record: JobRecord, positions: Container[int]) -> dict[int, str]:
    """Do what `Job.why_idle` describes."""
    queued = (entry for entry in session.store.each(record.uid, [QUEUED]) if entry.position in positions)
    found: dict[int, str] = {}
    for page in pages(queued, _IDS_PER_QUESTION):
        reasons = session.manager(record.manager).why_idle([entry.id for entry in page])
        found.update((entry.position, reasons[entry.id]) for entry in page if entry.id in reasons)
    return found


def subjobs(store: Store, record: JobRecord, positions: Iterable[int] | None = None) -> Iterator[Subjob]:
    """Yield the rows at these positions, or all. A position that an update has dropped is left out."""
    for page in pages(range(record.size) if positions is None else positions):
        yield from store.subjobs(record.uid, page)


def results(store: Store, record: JobRecord, positions: Iterable[int] | None) -> list[Result]:
    """Describe subjobs of one version of a job. A position that an update has dropped is left out."""
    message = overview(store, record).upstream.message if record.waiting_for else ""
    return list(map(RowDescriber(record, message).result, subjobs(store, record, positions)))


def report(store: Store, record: JobRecord, picked: Sequence[int] | None, brief: bool) -> Report:
    """Describe one version of a job. The caller reads again if the job has changed meanwhile, even after an error."""
    if brief and picked is None and record.size > _MOST_LISTED_WHOLE:
        job = overview(store, record, upstream=False)
        listed, counts = results(store, record, _first_of_each_stage(store, job)), job.counts
    else:
        listed = results(store, record, picked)
        counts = ordered(Counter(result.state for result in listed))
        if picked is None and len(listed) != record.size:
            raise DamagedRecord(f"{store.label} is damaged: it has lost subjobs of {record.name!r}")
    if not listed:
        dropped = f"An update has dropped the subjobs that were picked: {record.name!r} now has {record.size:,}"
        raise ConfigurationError(dropped if picked else "No subjob was picked")
    return Report(record.name, job_state(counts), counts, listed)


def _first_of_each_stage(store: Store, job: Overview) -> list[int]:
    """Return some subjobs of each stage, and the last, which shows over which directories the output is spread."""
    firsts = (
        store.find([job.record.uid], [stage], limit=_MOST_TROUBLED if stage in _TROUBLED else _MOST_OTHERS)
        for stage in job.stages.keys() & stages.STATE_OF.keys()
    )
    return sorted({job.record.size - 1, *(entry.position for entry in itertools.chain(*firsts))})
