"""Changes the work of a job that exists.

What a subjob's id stands for never changes, so a client that has not yet seen an update cannot run the wrong work under
an id. A row that is to run again gets a new id instead. An update has two steps.

1. One conditional write gives the job a new generation of rows, and lists the old one as `superseded`.
2. The holder of the submitter's lease cancels the subjobs that only superseded generations have, waits until they have
   left the queue, hands their history to the subjobs that replace them, and clears the list. Only then does it send.

The first step is all or nothing, and any client can repeat the second, so a kill at any moment does no harm.
"""

import json
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..htcondor import CANCELLED, COMPLETE, FAILED, SUBMITTING, Attempt, JobSpec, JobStatus
from ..htcondor.core.settings import overlaid
from ..htcondor.core.values import excerpt
from ..htcondor.ledger.base import load, update
from ..stores.records import JobRecord
from .codes import STATE_OF_KIND, UNWRITTEN, delivered
from .keys import number_of, runs_of
from .leases import with_work_to_send
from .output_paths import flat_outputs_after_update
from .results import Changes
from .specs import MAX_SUBJOBS, Request, Row, encode_row, row_hash
from .stored_specs import StoredSpecs, chunks_of

if TYPE_CHECKING:
    from .open_job import OpenJob

_WORK_FIELDS = [name for name in JobSpec._fields if name != "label"]


def _all_rows(job: "OpenJob") -> StoredSpecs:
    """Return a job's rows, all in memory, which those of a large job otherwise are not."""
    specs = job.stored_specs(job.record).read_all() if job.table.partial else job.specs
    specs.row(job.record.size - 1)  # This raises if some are missing.
    return specs


def _whole(job: "OpenJob") -> tuple[JobRecord, StoredSpecs, list[Attempt]]:
    """Return a job's record, its rows, and its attempts with only the fields that an update goes by."""
    blanks = {state: Attempt("", status=JobStatus(state)) for state in STATE_OF_KIND.values()}
    attempts = [blanks[job.table.state(index)] for index in range(job.record.size)]
    # A complete subjob is never run again as it is, so the settings of its retries are not needed.
    for index, attempt in job.table.each(job.table.in_state(*blanks.keys() - {COMPLETE})):
        interrupted = not attempt.revision and job.interrupted_unwritten
        blank = blanks[FAILED if interrupted else job.table.state(index)]
        attempts[index] = blank._replace(notes=attempt.notes) if attempt.notes else blank
    return job.record, _all_rows(job), attempts


class _Generation:
    """The next generation of a job, while it is worked out from the present one."""

    def __init__(self, job: "OpenJob") -> None:
        job.context.cache.sync()
        job.reload()
        self.record, self.specs, self.attempts = job.read(lambda: _whole(job))
        if job.damage:
            raise job.damage
        self.name = os.urandom(4).hex()
        self.numbers_used = self.record.numbers_used or self.record.size
        self.rows: list[str] = []
        self._keys: list[str] = []
        self._labels: dict[str, int] = {}

    def old_row(self, index: int) -> Row:
        return {"key": str(index), **self.specs.row(index)}

    def keep(self, row: Row) -> None:
        if "label" in row:
            self._labels[row["label"]] = len(self.rows)
        self._keys.append(row["key"])
        self.rows.append(encode_row(row))

    def add(self, row: Row, replacing: Row | None = None) -> None:
        """Add a row that is to run."""
        number = number_of(replacing["key"]) if replacing else self.numbers_used
        self.numbers_used += not replacing
        self.keep({**row, "key": f"{number}-{self.name}"})

    def run_again(self, row: Row, index: int, settings: Mapping[str, Any]) -> None:
        """Add a row again, with the settings of its retries so far and with `settings`."""
        retried = overlaid(row.get("overrides", {}), (self.attempts[index].notes or {}).get("settings", {}))
        self.add({**row, "overrides": overlaid(retried, settings)}, replacing=row)

    def commit(self, job: "OpenJob", record: JobRecord) -> bool:
        """Store the generation with this record, and return False if the job has been written to since it was read."""
        superseded = (*record.superseded, record.generation)
        record = record._replace(size=len(self.rows), generation=self.name, superseded=superseded)
        record = record._replace(numbers_used=self.numbers_used, flat_outputs=flat_outputs_after_update(self.record))
        chunks = chunks_of(self.rows, self._labels, runs_of(self._keys))
        made = job.context.leases.replace(with_work_to_send(record._replace(interrupted=False)), chunks)
        stored = job.reload()  # A write whose answer was lost is made, and then fails when it is repeated.
        return made or self.name in (stored.generation, *stored.superseded)


def update_job(job: "OpenJob", request: Request, change_record: Callable[[JobRecord, Changes], JobRecord]) -> Changes:
    """Give a job the requested work. New, changed and failed rows are to run, and the others keep their subjobs."""
    while True:
        generation, counts = _Generation(job), Counter[str]()
        record = generation.record
        for text, index in zip(request.rows, _matches(generation.specs, request), strict=True):
            counts[_add_row(generation, json.loads(text), index)] += 1
        changes = Changes(**counts, removed=record.size - (len(request.rows) - counts["new"]))
        if changes.kept == record.size and record.digest == request.digest:
            return changes
        pools = list({repr(pool): pool for pool in (*record.pools, *request.pools)}.values())
        if generation.commit(job, change_record(record._replace(digest=request.digest, pools=pools), changes)):
            return changes


def _add_row(generation: _Generation, row: Row, index: int | None) -> str:
    """Add a requested row that matches the old one at `index`, and return the field of Changes that counts it."""
    if index is None:
        generation.add(row)
        return "new"
    old = generation.old_row(index)
    if _differing_fields(old, row):
        generation.add(row, replacing=old)
        return "changed"
    same = {**{name: value for name, value in old.items() if name not in (*JobSpec._fields, "asked")}, **row}
    if generation.attempts[index].status.state == FAILED:
        generation.run_again(same, index, {})
        return "failed"
    generation.keep(same)
    return "kept"


def replace_subjobs(job: "OpenJob", job_ids: Sequence[str], states: set[str], settings: Mapping[str, Any]) -> list[int]:
    """Have those of these subjobs that are still in one of `states` run anew with `settings`. Return their indices."""
    chosen = {job_id.partition(".")[2] for job_id in job_ids}
    while True:
        generation, replaced = _Generation(job), []
        for index in range(generation.record.size):
            row = generation.old_row(index)
            if row["key"] in chosen and generation.attempts[index].status.state in states:
                generation.run_again(row, index, settings)
                replaced.append(index)
            else:
                generation.keep(row)
        if not replaced or generation.commit(job, generation.record):
            return replaced


def _matches(old: StoredSpecs, request: Request) -> list[int | None]:
    """Find the old index of each requested row: by label, or else by position if one of the two has no label."""
    labels = {index: label for label, index in request.labels.items()}
    by_label = [old.index_of(labels.get(index, "")) for index in range(len(request.rows))]
    taken = set(by_label)

    def by_position(index: int) -> int | None:
        free = index < len(old) and index not in taken
        return index if free and not (index in labels and old.row(index).get("label")) else None

    return [by_position(index) if found is None else found for index, found in enumerate(by_label)]


def _differing_fields(old: Row, new: Row) -> list[str]:
    fields = [name for name in _WORK_FIELDS if old.get(name) != new.get(name)]
    # The same request from another shell can have found its program in another place.
    return [] if fields and "asked" in old and old["asked"] == new.get("asked", row_hash(encode_row(new))) else fields


def differences(job: "OpenJob", request: Request, manager_name: str) -> str:
    """Say how a request differs from a job's work. Values that may be secret are not shown."""
    record, specs = job.read(lambda: (job.record, _all_rows(job)))
    found = []
    if manager_name != record.manager["name"]:
        found.append(f"its manager is {record.manager['name']}, not {manager_name}")
    if len(request.rows) != record.size:
        found.append(f"it has {record.size:,} subjob{'s' * (record.size > 1)}, not {len(request.rows):,}")
    matches = _matches(specs, request)
    pairs = ((n, specs.row(old), json.loads(request.rows[n])) for n, old in enumerate(matches) if old is not None)
    differing = [(index, old, new) for index, old, new in pairs if _differing_fields(old, new)]
    for index, old, new in differing[:3]:
        subjob = excerpt(repr(new["label"])) if "label" in new else index
        words = (_difference(name, old.get(name), new.get(name)) for name in _differing_fields(old, new))
        found.append(f"subjob {subjob} differs in {' and '.join(words)}")
    if len(differing) > 3:
        found.append(f"{len(differing) - 3:,} more differ")
    return "; ".join(found) or "its subjobs have other labels or another order"


def _difference(field: str, old: Any, new: Any) -> str:
    if field in ("env", "settings"):
        old, new = old or {}, new or {}
        return f"{field} ({excerpt(', '.join(sorted(key for key in {*old, *new} if old.get(key) != new.get(key))))})"
    if field == "command" and len(old) == len(new):
        old, new = next((was, now) for was, now in zip(old, new, strict=True) if was != now)
    return f"{field} ({excerpt(repr(old))}, now {excerpt(repr(new))})"


def cancel_replaced(job: "OpenJob", record: JobRecord) -> list[str]:
    """Cancel the subjobs that only superseded generations have, and return their ids once they have left the queue."""
    if not record.superseded:
        return []
    keys: dict[str, None] = {}
    for generation in record.superseded:
        specs = job.stored_specs(record._replace(generation=generation, size=MAX_SUBJOBS)).read_all()
        keys.update(dict.fromkeys(specs.all_keys(len(specs))))
    table = job.table  # If this is of a later generation than `record`, it only lacks more of the old subjobs.
    job_ids = [job_id for key in keys if table.index_of(job_id := f"{record.uid}.{key}") is None]
    if unsettled := [attempt.job_id for attempt in load(job.context.cache, job_ids) if not attempt.settled]:
        job.manager.kill(unsettled)
        job.drain(unsettled)
    return job_ids


def finish_update(job: "OpenJob") -> None:
    """Take the second step of an update, if one is due. The caller holds the submitter's lease."""
    record, cache = job.reload(), job.context.cache
    if not record.superseded:
        return
    successors: dict[int, Attempt] = {}
    replaced = cancel_replaced(job, record)
    if job.table.partial:  # No table has these any more, and every opening of the job would list them.
        cache.summarize(record.uid, replaced)
    for attempt in sorted(map(_successor, load(cache, replaced)), key=lambda a: a.status.attempt):
        successors[_number(attempt.job_id)] = attempt
    with cache.changed:
        unwritten = job.table.ids(job.table.of_kind(UNWRITTEN))

    def inherit(attempt: Attempt) -> Attempt:
        successor = successors[_number(attempt.job_id)]
        return attempt if attempt.revision or not successor.earlier else successor._replace(job_id=attempt.job_id)

    update(cache, [Attempt(job_id) for job_id in unwritten if _number(job_id) in successors], inherit)

    def clear(stored: JobRecord) -> JobRecord:
        return stored._replace(superseded=tuple(name for name in stored.superseded if name not in record.superseded))

    job.apply(job.context.leases.update(record, clear))
    for generation in record.superseded:
        job.context.store.delete_specs(record.specs_key(generation))


def _number(job_id: str) -> int:
    return number_of(job_id.partition(".")[2])


def _successor(old: Attempt) -> Attempt:
    """Return the unsent attempt that follows a replaced one. One that was never sent leaves no trace in it."""
    never_sent = old.status.state in (SUBMITTING, CANCELLED) and not old.tag
    earlier = old.earlier if never_sent else (*old.earlier, old.status)
    notes = {**(old.notes or {}), "settings": {}, "delivered": min(delivered(old), len(earlier))}
    return Attempt(old.job_id, status=JobStatus(SUBMITTING, attempt=len(earlier) + 1), earlier=earlier, notes=notes)
