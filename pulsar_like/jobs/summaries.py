"""Keeps a summary of each large job in the store, so that opening the job reads only the subjobs that are under way.

A summary has the code of each subjob that was at rest when it was last summarized. The store marks such a subjob's
record, and every write of the record takes the mark away. So the truth about a subjob is its record if that has no
mark, and otherwise its code in the summary. The order of the steps makes that hold through kills and races, without
transactions:

- A writer reads the summary, then reads the records, then writes the summary if it has not changed, and last marks the
  records that have not changed. So no code replaces a later one, and no record is marked before its code is stored.
- A reader lists the records that have no mark, and then reads the summary. So the summary has whatever the list lacks.

The summary is the ledger's record `<uid>.summary`. Its notes hold the codes in blocks, by generation and number.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

from ..htcondor import COMPLETE, Attempt, JobStatus
from ..stores.base import Damaged, DamagedRecord, Store
from .codes import code_of, is_at_rest
from .keys import Keys, parts_of
from .packing import pack, unpack

_BLOCK = 16384


def summary_id(uid: str) -> str:
    return f"{uid}.summary"


def _read(store: Store, uid: str) -> Attempt:
    job_id = summary_id(uid)
    return store.read([job_id]).get(job_id) or Attempt(job_id, status=JobStatus(COMPLETE))


def _block(summary: Attempt, name: str) -> bytes | None:
    text = (summary.notes or {}).get(name)
    try:
        return None if text is None else unpack(text)
    except ValueError:
        raise DamagedRecord(f"The record {summary.job_id} is damaged") from None


def read_summary(store: Store, uid: str, keys: Keys) -> Iterator[tuple[int, bytes]]:
    """Return the summarized codes of these keys, in pieces that each come with the index of their first subjob.

    DamagedRecord is raised here or while the pieces are taken.
    """
    summary = _read(store, uid)
    block = functools.lru_cache(1)(functools.partial(_block, summary))

    def pieces() -> Iterator[tuple[int, bytes]]:
        for run in keys.runs:
            number, end = run.number, run.number + run.length
            while number < end:
                position, offset = divmod(number, _BLOCK)
                length = min(end - number, _BLOCK - offset)
                if codes := block(f"{run.generation}/{position}"):
                    yield run.first_index + number - run.number, codes[offset : offset + length]
                number += length

    return pieces()


def summarize(store: Store, uid: str, job_ids: Sequence[str], known: Callable[[str], Attempt | None]) -> None:
    """Take those of these subjobs that are at rest into their job's summary. `known` is as for `Store.read`."""
    while True:
        old = _read(store, uid)
        attempts = list(filter(is_at_rest, store.read(job_ids, known, Damaged()).values()))
        if not attempts:
            return
        blocks: dict[str, bytearray] = {}
        for attempt in attempts:
            generation, number = parts_of(attempt.job_id.partition(".")[2])
            name = f"{generation}/{number // _BLOCK}"
            if name not in blocks:
                blocks[name] = bytearray(_block(old, name) or _BLOCK)
            blocks[name][number % _BLOCK] = code_of(attempt)
        notes = {**(old.notes or {}), **{name: pack(codes) for name, codes in blocks.items()}}
        if store.write([(old, old._replace(revision=old.revision + 1, notes=notes))]):
            store.mark_summarized(attempts)
            return
