"""Changes many subjobs of a job as one step, for an update or a retry, in a store that has no transactions.

1. The new rows are staged beside the job's own, where no reader sees them.
2. One conditional write of the job's record gives it the next version, and marks it as `changing`.
3. Each staged row is copied to its subjob, the jobs after this one are made to wait, and the mark is taken off.

Whoever reads a record that has the mark takes the third step before going on. So a kill at any moment leaves either the
old job or the new one. A subjob that is still in a queue is only marked as replaced: `retire` gives it its next attempt
once it has left.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from ..htcondor import CANCELLED, SUBMITTING, Attempt
from ..htcondor.core.attempt import cancelled
from ..stores import NO_POSITION, Damaged, JobRecord, Store, Subjob, pages, stages
from .leases import change_record, replace_record, reread, with_work_to_do
from .session import Session

T = TypeVar("T")


class RowChange(NamedTuple):
    """What one subjob is to become. It is dropped if it has no position."""

    number: int
    position: int = NO_POSITION
    label: str | None = None
    spec: str = ""
    #: Whether it gets a new attempt.
    runs: bool = False


def commit(
    store: Store, record: JobRecord, changes: Iterable[RowChange], amend: Callable[[JobRecord], JobRecord | None]
) -> JobRecord | None:
    """Make changes that were worked out from `record`, and return the new record.

    `amend` makes that from the stored one. If it returns None, or if another change came first, nothing is changed, and
    the result is None.
    """
    name, now = os.urandom(4).hex(), store.timer.now()
    group = f"{record.uid}+{name}"
    for page in pages(enumerate(changes)):
        store.add_subjobs([_staged(group, order, change, now) for order, change in page])

    def next_version(stored: JobRecord) -> JobRecord:
        amended = amend(stored) if stored.version == record.version else None
        if amended is None:
            return stored
        return with_work_to_do(amended)._replace(
            version=stored.version + 1, last_change=name, changing=True, interrupted=False
        )

    stored = change_record(store, record, next_version)
    if stored.last_change == name:
        return finish_change(store, stored)
    store.delete_subjobs(group)
    return None


def _staged(group: str, order: int, change: RowChange, now: float) -> Subjob:
    """A staged row's position is its place among the changes, so the subjob's own is kept in `version`."""
    key = f"{group}.{change.number}"
    return Subjob(
        key=key,
        job=group,
        id=key,
        position=order,
        label=change.label,
        spec=change.spec,
        version=change.position,
        added=now,
        stage=SUBMITTING if change.runs else "",
    )


def _unstaged(row: Subjob) -> RowChange:
    return RowChange(row.number, position=row.version, label=row.label, spec=row.spec, runs=bool(row.stage))


def finish_change(store: Store, record: JobRecord) -> JobRecord:
    """Take step 3 if the record still has its mark, and return the record without it. Raises NoSuchJob."""
    while record.changing:
        group, anything_runs = f"{record.uid}+{record.last_change}", False
        for rows in pages(store.subjobs_in(group, ("", SUBMITTING))):
            changes = list(map(_unstaged, rows))
            _apply(store, record, changes)
            anything_runs = anything_runs or any(change.runs for change in changes)
        if anything_runs or record.recheck:
            _make_later_jobs_wait(store, record)

        def done(stored: JobRecord, version: int = record.version) -> JobRecord:
            return stored._replace(changing=False) if stored.changing and stored.version == version else stored

        record = change_record(store, record, done)
        store.delete_subjobs(group)
    return record


def _apply(store: Store, record: JobRecord, changes: Sequence[RowChange]) -> None:
    by_key, now = {f"{record.uid}.{change.number}": change for change in changes}, store.timer.now()

    def changed(subjob: Subjob) -> Subjob:
        if subjob.version >= record.version:
            return subjob
        change = by_key[subjob.key]
        subjob = subjob._replace(version=record.version, position=change.position, label=change.label)
        if change.position == NO_POSITION:
            return subjob.with_attempt(_marked(cancelled(subjob.attempt()), stages.DROPPED))
        if not change.runs:
            return subjob._replace(spec=change.spec)
        subjob, attempt = subjob._replace(spec=change.spec, files=""), subjob.attempt()
        if _is_at_rest(attempt) and subjob.stage != stages.REPLACED:  # An earlier mark may say that it is cancelled.
            return subjob.with_successor()
        return subjob.with_attempt(_marked(attempt, stages.REPLACED))

    present = {subjob.key for subjob in rewrite(store, list(by_key), changed)}
    if added := [(key, change) for key, change in by_key.items() if key not in present]:
        store.add_subjobs(
            [Subjob(key, record.uid, key, c.position, c.label, c.spec, "", record.version, now) for key, c in added]
        )


def rewrite(store: Store, keys: Sequence[str], change: Callable[[Subjob], Subjob]) -> list[Subjob]:
    """Store `change(row)` for each of these rows that exists, and return them. It has to leave its own result alone."""
    while True:
        pairs = [(subjob, change(subjob)) for subjob in store.subjobs_by_key(keys)]
        if store.replace_subjobs([(old, new) for old, new in pairs if new != old]):
            return [new for _, new in pairs]


def _is_at_rest(attempt: Attempt) -> bool:
    return attempt.settled or (attempt.status.state == SUBMITTING and not attempt.tag)


def _marked(attempt: Attempt, mark: str, value: object = True) -> Attempt:
    return attempt._replace(notes={**(attempt.notes or {}), mark: value})


def later_jobs(store: Store, name: str) -> list[tuple[JobRecord, str]]:
    """Return the jobs that run after this one, directly or not. Each comes with, and after, a job that it follows."""
    following: dict[str, list[JobRecord]] = {}
    for record in store.jobs(only="dependent", damaged=Damaged()):
        for parent in record.after:
            following.setdefault(parent, []).append(record)
    found: dict[str, tuple[JobRecord, str]] = {}
    names = [name]
    for parent in names:
        for record in following.pop(parent, ()):
            if record.name not in found and record.name != name:
                found[record.name] = record, parent
                names.append(record.name)
    return list(found.values())


def earlier_jobs(store: Store, record: JobRecord) -> list[JobRecord]:
    """Return the jobs after which this one runs, directly or not."""
    found: list[JobRecord] = []
    asked, names = {record.name}, set(record.after)
    while names := names - asked:
        asked |= names
        parents = store.jobs(sorted(names), damaged=Damaged())
        found, names = found + parents, {name for parent in parents for name in parent.after}
    return found


def waiting_again(store: Store, record: JobRecord, parents: Sequence[str]) -> JobRecord:
    """Return the record of a job that is to wait for these jobs, if any, and then to have its results checked."""
    if not parents:
        return record
    since = record.recheck_since if record.recheck else store.timer.now()
    return record._replace(waiting_for=tuple({*record.waiting_for, *parents}), recheck=True, recheck_since=since)


def _make_later_jobs_wait(store: Store, record: JobRecord) -> None:
    """None of them can stop waiting while this job is changing, so a client that is late here changes nothing."""
    marked: set[str] = set()
    while later := [pair for pair in later_jobs(store, record.name) if pair[0].uid not in marked]:
        now = reread(store, record)
        if (now.version, now.changing) != (record.version, True):
            return
        for job, parent in later:
            if not replace_record(store, with_work_to_do(waiting_again(store, job, [parent]))):
                break
            marked.add(job.uid)


def at_one_version(store: Store, record: JobRecord, look: Callable[[JobRecord], T], is_recent: bool = False) -> T:
    """Call `look` with a job's present record, and again if the job has been changed meanwhile. Raises NoSuchJob.

    A change that is half made is finished first. With `is_recent`, the first call is given `record` itself.
    """
    now = record if is_recent else reread(store, record)
    while True:
        record = finish_change(store, now)
        try:
            found = look(record)
        except Exception:  # The rows of two versions need not fit together.
            if (now := reread(store, record)).version == record.version:
                raise
        else:
            if (now := reread(store, record)).version == record.version:
                return found


def cancel_successors(store: Store, record: JobRecord, positions: Iterable[int] | None) -> None:
    """Have the next attempts of the replaced subjobs, or of those at these positions, begin as cancelled."""

    def change(subjob: Subjob) -> Subjob:
        if subjob.stage != stages.REPLACED:
            return subjob
        attempt = subjob.attempt()
        marked = _marked(attempt, stages.REPLACED, CANCELLED)
        return subjob if marked == attempt else subjob.with_attempt(marked)

    for job_ids in pages(store.ids_in(record.uid, [stages.REPLACED], positions)):
        rewrite(store, _keys(job_ids), change)


def retire(session: Session, record: JobRecord, timeout: float = 30.0) -> None:
    """Cancel the replaced and dropped attempts, wait until they have left the queue, and begin the next attempts."""

    def change(subjob: Subjob) -> Subjob:
        is_due = subjob.stage == stages.REPLACED and subjob.attempt().settled
        return subjob.with_successor() if is_due else subjob

    if job_ids := [entry.id for entry in session.store.find([record.uid], stages.OUTGOING)]:
        manager = session.manager(record.manager)
        manager.kill(job_ids)
        manager.drain(timeout, job_ids=job_ids)
        for page in pages(job_ids):
            rewrite(session.store, _keys(page), change)


def _keys(job_ids: Iterable[str]) -> list[str]:
    return [job_id.partition("-")[0] for job_id in job_ids]
