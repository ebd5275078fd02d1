"""Turns what formats 1 and 2 stored into format 3.

They kept a job's specs in chunks of JSON under `<uid>` or `<uid>.<generation>`, and each attempt that had been written
under its id. An update made a new generation, whose rows name their ids in `key`. While the record listed `superseded`
generations, the attempts of replaced rows had not yet been cancelled and handed on to their successors.
"""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ..htcondor import CANCELLED, Attempt, overlaid
from .records import NOBODY, DamagedRecord, JobRecord, JobRow, Subjob, decoded_attempt, indexed_label, subjob_key
from .stages import DROPPED, REPLACED


class OldStore(NamedTuple):
    #: The name, uid and JSON of each job.
    jobs: Iterable[tuple[str, str, str]]
    #: This gives the JSON of the chunks under a key, in order.
    chunks: Callable[[str], Iterable[str]]
    #: This gives the id and JSON of each attempt whose id lies between two texts.
    attempts: Callable[[str, str], Iterable[tuple[str, str]]]
    #: The ids of all attempts.
    ids: Iterable[str]


def converted(old: OldStore, now: float) -> Iterator[tuple[JobRow | None, Iterable[Subjob]]]:
    """Yield each job with its subjobs, and last the attempts of no job. What is damaged is carried over as it is."""
    for name, uid, data in old.jobs:
        attempts = dict(old.attempts(f"{uid}.", f"{uid}/"))
        try:
            fields = dict(json.loads(data))
            generation, superseded = fields.pop("generation", ""), fields.pop("superseded", ())
            record = _record(fields, bool(superseded))
        except (ValueError, TypeError, KeyError):
            yield JobRow(name, uid, 1, False, False, data), _subjobs(uid, [], attempts, False, now)
            continue
        specs = _specs(old.chunks(f"{uid}.{generation}" if generation else uid))
        yield record.row(), _subjobs(uid, itertools.islice(specs, record.size), attempts, bool(superseded), now)
    loose = [job_id for job_id in old.ids if not subjob_key(job_id) and not job_id.endswith(".summary")]
    found = (pair for job_id in loose for pair in old.attempts(job_id, f"{job_id} "))
    yield None, (_with_stored(Subjob(job_id, "", job_id, added=now), data) for job_id, data in found)


def _record(fields: dict[str, Any], is_being_updated: bool) -> JobRecord:
    if fields.get("flat_outputs") is None:  # Format 1 has the files of all its subjobs in one directory.
        fields["flat_outputs"] = max(10_000, fields.get("numbers_used") or fields["size"])
    record = JobRecord.decode(json.dumps(fields))
    return record._replace(submitter=record.submitter or NOBODY) if is_being_updated else record


def _specs(chunks: Iterable[str]) -> Iterator[dict[str, Any]]:
    """Yield the rows up to the first chunk that is damaged."""
    for chunk in chunks:
        try:
            rows = [dict(row) for row in json.loads(chunk)]
        except (ValueError, TypeError):
            return
        yield from rows


def _with_stored(subjob: Subjob, data: str) -> Subjob:
    try:
        attempt = decoded_attempt(subjob.id, data)
    except DamagedRecord:  # As a queued subjob it is looked at, so that the damage is reported.
        return subjob._replace(revision=1, stage="queued", data=data)
    return subjob._replace(revision=attempt.revision - 1).with_attempt(attempt)


def _subjobs(
    uid: str, specs: Iterable[dict[str, Any]], attempts: dict[str, str], is_being_updated: bool, now: float
) -> Iterator[Subjob]:
    ids_by_key: dict[str, list[str]] = {}
    for job_id in attempts:
        if key := subjob_key(job_id):
            ids_by_key.setdefault(key, []).append(job_id)

    def latest(subjob: Subjob, job_ids: Iterable[str]) -> Subjob:
        return max((_with_stored(subjob._replace(id=job_id), attempts[job_id]) for job_id in job_ids), key=_progress)

    for position, spec in enumerate(specs):
        job_id = f"{uid}.{spec.pop('key', position)}"
        subjob = Subjob(job_id.partition("-")[0], uid, job_id, position, indexed_label(spec.get("label")), added=now)
        others = [other for other in ids_by_key.pop(subjob.key, ()) if other != job_id]
        if job_id in attempts:
            subjob = _with_stored(subjob, attempts[job_id])
        own = _readable_attempt(subjob)
        if retried := (own.notes or {}).get("settings"):
            spec["overrides"] = overlaid(spec.get("overrides", {}), retried)
        subjob = subjob._replace(spec=json.dumps(spec, separators=(",", ":"), sort_keys=True))
        # A row that was cancelled in the middle of an update has not been given the history of the one it replaced.
        if others and not own.earlier and not own.tag and (is_being_updated or own.status.state == CANCELLED):
            predecessor = latest(subjob, others)
            if is_being_updated or _readable_attempt(predecessor).tag:
                subjob = _marked(predecessor, REPLACED, CANCELLED if own.status.state == CANCELLED else True)
                subjob = subjob if is_being_updated else subjob.with_successor()
        yield subjob
    for key, job_ids in ids_by_key.items():
        yield _marked(latest(Subjob(key, uid, key, added=now), job_ids), DROPPED, True)


def _readable_attempt(subjob: Subjob) -> Attempt:
    try:
        return subjob.attempt()
    except DamagedRecord:
        return Attempt(subjob.id)


def _progress(subjob: Subjob) -> tuple[bool, bool, int]:
    """Of a subjob's attempts under several ids, only the latest that was sent can still be in a queue."""
    attempt = _readable_attempt(subjob)
    return bool(attempt.tag) and not attempt.settled, bool(attempt.tag), attempt.status.attempt


def _marked(subjob: Subjob, mark: str, value: object) -> Subjob:
    attempt = _readable_attempt(subjob)
    return subjob.with_attempt(attempt._replace(notes={**(attempt.notes or {}), mark: value}))
