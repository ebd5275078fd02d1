"""Has subjobs run again: for an update, for a retry, and after a job before theirs has run again."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..htcondor import CANCELLED, COMPLETE, FAILED, HELD, QUEUED, RUNNING, SUBMITTING, overlaid
from ..stores import DamagedRecord, JobRecord, Store, Subjob, stages
from . import changes, comparing, reports
from .comparing import Comparison
from .describing import RowDescriber
from .errors import NoSuchJob
from .leases import replace_record
from .overview import Overview, read_overviews
from .session import Session
from .specs import Request, Row, pool_settings

_SENT = (QUEUED, RUNNING, HELD, COMPLETE, FAILED)


def update(
    session: Session, record: JobRecord, request: Request, amend: Callable[[JobRecord], JobRecord]
) -> Comparison:
    """Give a job the requested work. `amend` changes the rest of its record in the same write."""
    store = session.store

    def compare(now: JobRecord) -> tuple[JobRecord, Comparison]:
        return now, comparing.compare(session, now._replace(after=amend(now).after), request)

    while True:
        record, found = changes.at_one_version(store, record, compare)
        if not found.changes and (record.digest, record.recheck) == (request.digest, amend(record).recheck):
            return found

        def with_new_work(stored: JobRecord, found: Comparison = found) -> JobRecord:
            new = _with_pools(amend(stored), request.pools)
            new = new._replace(size=len(request.rows), digest=request.digest, numbers_used=found.numbers_used)
            if found.counts.to_run:  # The jobs before it may be running again too.
                present = [name for name in new.after if name not in new.waiting_for and store.uid_of(name)]
                new = new._replace(waiting_for=(*new.waiting_for, *present))
            return _claimed(session, new)

        if changes.commit(store, record, found.changes, with_new_work):
            return found


def new_unfinished_parents(store: Store, job: Overview, after: Sequence[str]) -> list[str]:
    """Name the jobs in `after` that have yet to complete, and for which this job's sent subjobs have not waited.

    Such a job has just been put before this one, or has taken the name of one that was forgotten.
    """
    record = job.record
    if not job.count(stages.stages_of(*_SENT)):
        return []
    return [
        one.name for one in _unfinished(store, after) if one.name not in record.after or one.created > record.created
    ]


def _unfinished(store: Store, names: Sequence[str]) -> list[JobRecord]:
    found = read_overviews(store, names, upstream=False).values()
    return [job.record for job in found if isinstance(job, Overview) and not job.complete]


def _with_pools(record: JobRecord, pools: Iterable[Mapping[str, Any]]) -> JobRecord:
    """Note the pools to which subjobs are sent, so that `reconcile` looks there too."""
    return record._replace(pools=list({repr(pool): pool for pool in (*record.pools, *pools) if pool}.values()))


def with_manager(record: JobRecord, manager: Mapping[str, Any]) -> JobRecord:
    if manager == record.manager:
        return record
    old_pool = pool_settings(record.manager["settings"])
    moved = [old_pool] if old_pool != pool_settings(manager["settings"]) else []
    return _with_pools(record, moved)._replace(manager=manager)


def _claimed(session: Session, record: JobRecord) -> JobRecord:
    """Take the lease along with the new work, so that nobody else takes that for a dead submitter's."""
    return record if record.detached else session.leases.claimed(record)


def retry(
    session: Session, record: JobRecord, picked: Sequence[int] | None, settings: Mapping[str, Any], force: bool
) -> list[int]:
    """Do what `Job.retry` describes, and return the indices of the subjobs that run again."""
    store, states = session.store, {FAILED}
    if picked is not None:
        states |= {CANCELLED, COMPLETE} if force else {CANCELLED}
    if force:
        states |= {SUBMITTING, QUEUED, HELD}

    def choose(now: JobRecord) -> tuple[JobRecord, list[Subjob]]:
        wanted = [*stages.stages_of(*states), *([stages.UNTOUCHED] if now.interrupted else [])]
        return now, list(store.subjobs_in(now.uid, wanted, picked))

    record, chosen = changes.at_one_version(store, record, choose)
    # Unusable settings are refused while the old outcomes still stand.
    specs = map(RowDescriber(record).spec, chosen)
    session.manager(record.manager).prepare([s._replace(settings=overlaid(s.settings, settings)) for s in specs])
    seen = {subjob.id for subjob in chosen}

    def amend(stored: JobRecord) -> JobRecord:
        # A job that does not wait has an unfinished parent only if that has taken the name of a forgotten one.
        parents = [] if stored.waiting_for else [parent.name for parent in _unfinished(store, stored.after)]
        return _claimed(session, changes.waiting_again(store, _with_pools(stored, [pool_settings(settings)]), parents))

    while chosen:
        record, chosen = changes.at_one_version(store, record, choose)
        chosen = [subjob for subjob in chosen if subjob.id in seen]
        again = (comparing.run_again(subjob, _retried(subjob.fields(), settings)) for subjob in chosen)
        if chosen and changes.commit(store, record, again, amend):
            break
    return [subjob.position for subjob in chosen]


def _retried(row: Row, settings: Mapping[str, Any]) -> Row:
    return {**row, "overrides": overlaid(row.get("overrides", {}), settings)} if settings else row


def stop_waiting(session: Session, record: JobRecord) -> None:
    """End the wait of a job whose earlier jobs were complete when `record` was read, unless it has changed since."""

    def started(stored: JobRecord) -> JobRecord | None:
        if stored.revision != record.revision:
            return None
        return session.leases.claimed(stored._replace(waiting_for=(), recheck=False, interrupted=False))

    again = []
    if record.recheck:
        reports.refresh(session, record)
        again = [comparing.run_again(subjob, row) for subjob, row, reason in rechecked(session, record) if reason]
    if again:
        changes.commit(session.store, record, again, started)
    elif new := started(record):
        replace_record(session.store, new)


def rechecked(session: Session, record: JobRecord) -> Iterator[tuple[Subjob, Row, str]]:
    """Yield each subjob that has been sent, and why it has to run again after an earlier job has, if it has to."""
    stale = comparing.stale_subjobs(session, record, _SENT)
    for subjob in reports.subjobs(session.store, record):
        if stages.STATE_OF[subjob.stage] in _SENT:
            row, reason = subjob.fields(), stale.get(subjob.position, "")
            if not reason and "inputs" not in row:
                reason = "a job before it runs again, and it declares no inputs"
            elif not reason and stages.STATE_OF[subjob.stage] == FAILED:  # Its input may have been set aside just then.
                reason = "a job before it runs again, and it has failed"
            elif not reason and not subjob.files:
                reason = "a job before it runs again, and its inputs have no fingerprint"
            yield subjob, row, reason


def give_up_waiting_results(session: Session, record: JobRecord, picked: Sequence[int] | None) -> None:
    """Before a cancel, give the finished subjobs that wait to be checked again an attempt that can be cancelled."""
    finished = stages.stages_of(COMPLETE, FAILED)
    _rerun_before_the_check(session.store, record, lambda now: session.store.subjobs_in(now.uid, finished, picked))


def check_later_jobs_now(session: Session, name: str) -> None:
    """Before a job is forgotten, find the later rows that it has outdated. Only its record shows what it wrote."""

    def stale(later: JobRecord) -> Iterator[Subjob]:
        return reports.subjobs(session.store, later, sorted(comparing.stale_subjobs(session, later, _SENT)))

    for later, _ in changes.later_jobs(session.store, name):
        with contextlib.suppress(NoSuchJob, DamagedRecord):
            _rerun_before_the_check(session.store, later, stale)


def _rerun_before_the_check(store: Store, record: JobRecord, pick: Callable[[JobRecord], Iterable[Subjob]]) -> None:
    """Give new attempts to some rows of a job that waits to be checked again. It goes on waiting."""
    while record.recheck:
        record, picked = changes.at_one_version(
            store, record, lambda now: (now, list(pick(now)) if now.recheck else [])
        )
        again = [comparing.run_again(subjob, subjob.fields()) for subjob in picked]
        if not again or changes.commit(store, record, again, lambda stored: stored if stored.recheck else None):
            return
