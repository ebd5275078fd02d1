"""Gets a job's subjobs into the queue. After `take_over`, the caller holds the submitter's lease."""

import os
from collections.abc import Iterable, Sequence

from ..htcondor import QUEUED, PulsarLikeError, StoreError
from ..htcondor.core.attempt import NOT_SUBMITTED
from ..htcondor.ledger.base import give_up, load
from ..stores import JobRecord, Store, Subjob, pages, stages
from .describing import RowDescriber, directory_of, stem_of, with_batch_name
from .earlier_outputs import set_aside
from .fingerprints import Fingerprints
from .leases import replace_record, reread
from .session import Session


def take_over(session: Session, record: JobRecord) -> None:
    """Take the submitter's lease, and have the manager recover what is in flight. `send` finishes the rest."""
    if session.leases.acquire(record, "submitter").submitter == session.leases.me:
        for job_ids in pages(session.store.ids_in(record.uid, stages.IN_FLIGHT)):
            session.manager(record.manager).recover(job_ids)


def open_barriers(session: Session, record: JobRecord) -> None:
    for job_ids in pages(session.store.ids_in(record.uid, [QUEUED])):
        session.manager(record.manager).open_barriers(job_ids)
    session.leases.cut_short.discard(record.uid)


def reopen_interrupted(session: Session, record: JobRecord) -> None:
    store = session.store
    if record.interrupted:
        replace_record(store, record._replace(interrupted=False))
    for job_ids in pages(store.ids_in(record.uid, stages.ANY_INTERRUPTED)):
        outcomes = {attempt.job_id: attempt.status for attempt in load(store, job_ids) if attempt.status.interrupted}
        session.manager(record.manager).reopen(outcomes)


def send(session: Session, record: JobRecord, room: int) -> None:
    """Launch up to `room` subjobs, batch by batch, for as long as the job stays as `record` has it."""
    store = session.store
    while room > 0 and not session.closed.is_set():
        if not record.keep_going:
            _give_up_after_a_refusal(store, record)
        unsent = store.find([record.uid], stages.UNSENT, limit=min(room, record.batch_size))
        batch = [subjob for page in pages(unsent) for subjob in store.subjobs(record.uid, [e.position for e in page])]
        # The record is read after the rows, so that they are known to be of a version that may be sent.
        now = reread(store, record)
        if not batch or (now.version, now.submitter) != (record.version, record.submitter):
            return
        if now.waiting_for or now.changing:
            return
        launch(session, now, _with_stored_fingerprints(session, now, batch))
        room -= len(batch)


def with_fingerprints(session: Session, record: JobRecord, batch: Iterable[Subjob]) -> list[Subjob]:
    """Return the rows with what their files are like now."""
    files, is_local = Fingerprints(session.home), not session.manager(record.manager).durable
    settings = record.manager["settings"]
    return [subjob._replace(files=files.of_row(subjob.fields(), settings, searches_path=is_local)) for subjob in batch]


def _with_stored_fingerprints(session: Session, record: JobRecord, batch: Sequence[Subjob]) -> list[Subjob]:
    """Record the fingerprints of a batch, and return those of its rows that are still to be sent as they were read."""
    store, batch = session.store, [subjob for subjob in batch if subjob.stage in stages.UNSENT]
    new = with_fingerprints(session, record, batch)
    if store.replace_subjobs([pair for pair in zip(batch, new, strict=True) if pair[0] != pair[1]]):
        return new
    stored = {subjob for keys in pages(subjob.key for subjob in new) for subjob in store.subjobs_by_key(keys)}
    return [subjob for subjob in new if subjob in stored]


def launch(session: Session, record: JobRecord, batch: Sequence[Subjob]) -> None:
    manager, describer = session.manager(record.manager), RowDescriber(record)
    try:
        for directory in {directory_of(record, subjob.number) for subjob in batch}:
            os.makedirs(directory, exist_ok=True)
    except OSError as error:
        raise StoreError(f"The job's directory cannot be made: {error}") from None
    specs = {s.id: set_aside(describer.spec(s), stem_of(record, s.number), s.attempt_number()) for s in batch}
    named = with_batch_name(specs, record.name, getattr(manager, "destination", None))
    if any(status.state == QUEUED and status.message for status in manager.launch(named, record.keep_going).values()):
        session.leases.cut_short.add(record.uid)  # One of several schedds has failed before it opened a start barrier.
    if batch and manager not in session.recording_managers:  # Otherwise the batch would be launched without end.
        if load(session.store, [batch[0].id])[0].revision == batch[0].revision:
            raise PulsarLikeError(f"The manager {manager.name} did not record in its ledger what it launched")
        session.recording_managers.add(manager)


def _give_up_after_a_refusal(store: Store, record: JobRecord) -> None:
    """Fail the subjobs that are not to be sent without `keep_going`. Those that a caller has retried are sent."""
    for refused in store.find([record.uid], stages.ANY_REFUSED, limit=1):
        for job_ids in pages(entry.id for entry in store.each(record.uid, stages.UNSENT, refused.position)):
            unsent = (a for a in load(store, job_ids) if not a.tag and not a.status.final)
            give_up(store, [a for a in unsent if all(status.interrupted for status in a.earlier)], NOT_SUBMITTED)
