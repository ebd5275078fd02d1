"""Says which rows an update would run or drop, and which rows of later jobs would follow. It changes nothing."""

import graphlib
import json
import os
from collections.abc import Iterator, Sequence

from ..htcondor import SUBMITTING
from ..stores import NO_POSITION, JobRecord, Subjob, stages
from . import changes, comparing, reports, updates
from .fingerprints import Written, full_path
from .results import RowUpdate
from .session import Session
from .specs import Request, Row


def dry_run(session: Session, record: JobRecord, request: Request, after: Sequence[str]) -> list[RowUpdate]:
    store = session.store

    def compare(now: JobRecord) -> tuple[JobRecord, comparing.Comparison]:
        return now, comparing.compare(session, now._replace(after=after), request)

    record, found = changes.at_one_version(store, record, compare)
    rows, by_number = list(found.rows), {change.number: change for change in found.changes}
    is_checked = record.recheck or bool(updates.new_unfinished_parents(store, reports.overview(store, record), after))
    for subjob, row, reason in _due(session, record._replace(after=after), is_checked):
        change = by_number.get(subjob.number) or changes.RowChange(subjob.number, subjob.position)
        if reason and not change.runs and change.position != NO_POSITION:
            rows.append(comparing.to_run(record, subjob, row, reason)._replace(index=change.position))
    _add_later_rows(session, record, request, rows)
    return rows


def _add_later_rows(session: Session, record: JobRecord, request: Request, rows: list[RowUpdate]) -> None:
    later = {job.name: job for job, _ in changes.later_jobs(session.store, record.name)}
    are_all_declared = bool(later) and all("outputs" in json.loads(text) for text in request.rows)
    for name in graphlib.TopologicalSorter({name: job.after for name, job in later.items()}).static_order():
        if name in later:
            job, running = reports.refresh(session, later[name]), [row for row in rows if not row.dropped]
            paths = (os.path.normpath(os.path.join(row.cwd, path)) for row in running for path in row.outputs)
            written = Written(paths, are_all_declared or not running)
            for subjob, row, reason in _due(session, job, is_checked=job.recheck or bool(running)):
                if reason := reason or _reason_in(written, subjob, row):
                    rows.append(comparing.to_run(job, subjob, row, reason))
                    are_all_declared = are_all_declared and "outputs" in row


def _due(session: Session, record: JobRecord, is_checked: bool) -> Iterator[tuple[Subjob, Row, str]]:
    """Yield the rows that have yet to be sent and, if the job is to be checked again, what that finds of the others."""
    if is_checked:
        yield from updates.rechecked(session, record)
    reason = "it is sent once the jobs before it are complete" if record.waiting_for else "it has not been sent yet"
    for subjob in session.store.subjobs_in(record.uid, stages.stages_of(SUBMITTING)):
        yield subjob, subjob.fields(), reason


def _reason_in(written: Written, subjob: Subjob, row: Row) -> str:
    for path in json.loads(subjob.files):
        if full_path(row, path) in written:
            return f"{path} is written again, unless it stays the same"
    return "" if written.are_all_known else "a job before it runs again, unless its inputs stay the same"
