"""A job's subjobs as the store last had them. An update costs the same however many there are."""

import itertools
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from ..htcondor import SUBMITTING, Attempt, StoreError
from ..stores.base import Damaged, DamagedRecord
from . import codes
from .codes import DAMAGED, FINISHED, KIND, STATE_OF_CODE, STATE_OF_KIND, UNDELIVERED, codes_of
from .keys import Keys

_T = TypeVar("_T")
#: This returns the stored attempts of some subjobs, and notes those that are damaged.
Reader = Callable[[Sequence[str], Damaged], dict[str, Attempt]]

_UNSENT = Attempt("")
#: Work on very many subjobs that are not in flight is done for this many at a time, which bounds its memory.
BULK = 10_000
_PAGE = 1000
_MOST_RECENT = 3 * _PAGE
_UNSENT_CODES, _INTERRUPTED_CODES = codes_of(codes.UNWRITTEN, codes.UNSENT), codes_of(codes.INTERRUPTED)
_UNDELIVERED_CODES = frozenset(kind | UNDELIVERED for kind in STATE_OF_KIND)


def pages(items: Iterable[_T], size: int = _PAGE) -> Iterator[list[_T]]:
    rest = iter(items)
    while page := list(itertools.islice(rest, size)):
        yield page


class Indices:
    """The indices, in order, of the subjobs that have one of some codes. The table keeps `size` up to date."""

    def __init__(self, all_codes: bytearray, tally: Counter[int], wanted: frozenset[int]) -> None:
        self._codes, self._tally, self.wanted = all_codes, tally, wanted
        self.size = 0

    def __len__(self) -> int:
        return self.size

    def __contains__(self, index: int) -> bool:
        return self._codes[index] in self.wanted

    def __iter__(self) -> Iterator[int]:
        return codes.positions(self._codes, [code for code in self.wanted if self._tally.get(code)])


class SubjobTable:
    """A subjob's id in the ledger is `<uid>.<key>`.

    A table that is given `read` is partial. Of the subjobs that are at rest it keeps the codes and a few recent
    attempts, and `attempt` and `each` read any other from the store. Nothing else in a table does I/O.
    """

    def __init__(self, uid: str, size: int, keys: Keys | None = None, read: Reader | None = None) -> None:
        self.uid, self.size = uid, size
        self.keys = keys or Keys.of_new_job(size)
        self.partial, self._read = read is not None, read
        self.codes = bytearray(size)
        self._tally: Counter[int] = Counter()
        self._kept: dict[int, Attempt] = {}
        self._recent: dict[int, Attempt] = {}
        #: By page, the revisions of the attempts that have been seen and not kept.
        self._revisions: dict[int, array[int]] = {}
        self.counts: Counter[str] = Counter()
        #: The indices that are `submitting`.
        self.unsent = Indices(self.codes, self._tally, _UNSENT_CODES)
        #: The indices that failed only because their submitter stopped.
        self.interrupted = Indices(self.codes, self._tally, _INTERRUPTED_CODES)
        #: The indices with an outcome that no callback has taken.
        self.undelivered = Indices(self.codes, self._tally, _UNDELIVERED_CODES)
        #: The ids, by index, of the subjobs that a manager has to follow, because they may be in the queue.
        self.in_flight: dict[int, str] = {}
        #: The index of every outcome but an interruption, in the order in which they were seen, and its attempt.
        self.outcomes, self.outcome_attempts = array("i"), array("i")
        #: The position in `outcomes` just after the latest cancellation.
        self.last_cancellation = 0
        #: How many have no outcome yet, or were interrupted.
        self.unfinished = 0
        #: The errors, by index, of the subjobs whose record cannot be read. These are neither sent nor followed.
        self.damaged: dict[int, StoreError] = {}
        #: The ids of subjobs at rest that this client is to take into the job's summary.
        self.to_summarize: list[str] = []
        #: `load` calls this when what it has read changes a subjob's code, for which somebody may be waiting.
        self.on_news: Callable[[], None] = lambda: None
        self._count(codes.UNWRITTEN, size)

    def job_id(self, index: int) -> str:
        return f"{self.uid}.{self.keys.key(index)}"

    def ids(self, indices: Iterable[int]) -> list[str]:
        return list(map(self.job_id, indices))

    def index_of(self, job_id: str) -> int | None:
        """Return None for a subjob that the table does not have, which is one of another generation of the job."""
        return self.keys.index_of(job_id.partition(".")[2])

    def present(self, picked: Iterable[int] | None) -> Sequence[int]:
        """Return the picked indices, or all, less any that an update has dropped since they were picked."""
        return range(self.size) if picked is None else [index for index in picked if index < self.size]

    def state(self, index: int) -> str:
        return STATE_OF_CODE[self.codes[index]]

    def is_finished(self, index: int) -> bool:
        return self.codes[index] & KIND in FINISHED

    @property
    def unwritten(self) -> int:
        """The number of subjobs of which the store has no record yet."""
        return self._tally[codes.UNWRITTEN]

    def of_kind(self, *kinds: int) -> Iterator[int]:
        """Yield in order the indices of the subjobs of these kinds whose records can be read."""
        return codes.positions(self.codes, [code for code in codes_of(*kinds) if self._tally.get(code)])

    def in_state(self, *states: str) -> Iterator[int]:
        return self.of_kind(*(kind for kind, state in STATE_OF_KIND.items() if state in states))

    def in_memory(self, index: int) -> Attempt | None:
        return self._kept.get(index) or self._recent.get(index)

    def revision(self, index: int) -> int:
        """Return the latest revision that has been seen. It is 0 for a subjob that is known only from the summary."""
        if attempt := self._kept.get(index):
            return attempt.revision
        page = self._revisions.get(index // _PAGE)
        return page[index % _PAGE] if page else 0

    def attempt(self, index: int) -> Attempt:
        """Return a subjob's attempt. One that has no record, or a damaged one, gets a blank attempt with no id."""
        if attempt := self.in_memory(index):
            return attempt
        self.load([index])
        return self.in_memory(index) or _UNSENT

    def each(self, indices: Iterable[int]) -> Iterator[tuple[int, Attempt]]:
        """Yield each index with its attempt. This reads the store once for a page of them."""
        for page in pages(indices):
            self.load(page)
            yield from ((index, self.attempt(index)) for index in page)

    def load(self, indices: Sequence[int]) -> None:
        """Have the attempts of up to a page of subjobs in memory for now."""
        if not self._read:
            return
        missing = [index for index in indices if 0 < self.codes[index] < DAMAGED and not self.in_memory(index)]
        job_ids, damaged = self.ids(missing), Damaged()
        found = self._read(job_ids, damaged) if missing else {}
        for index, job_id in zip(missing, job_ids, strict=True):
            code = self.codes[index]
            if job_id in damaged:
                self.mark_damaged(index, damaged[job_id])
            elif job_id not in found:
                raise DamagedRecord(f"The store is damaged: it has lost the record of the subjob {job_id!r}")
            elif found[job_id].revision > self.revision(index):
                self.update(index, found[job_id])
            else:
                self._remember(index, found[job_id])
            if self.codes[index] != code:
                self.on_news()

    def fill(self, pieces: Iterable[tuple[int, bytes]]) -> None:
        """Take the codes of a summary into a new table. Each piece comes with the index of its first subjob."""
        tally: Counter[int] = Counter()
        for first, piece in pieces:
            self.codes[first : first + len(piece)] = piece
            while piece:
                code, before = piece[0], len(piece)
                piece = piece.translate(None, bytes([code]))
                tally[code] += before - len(piece)
        for code, count in tally.items():
            self._count(code, count)
            self._count(codes.UNWRITTEN, -count)
        if (cancelled := next(self.of_kind(codes.CANCELLED), None)) is not None:
            self._note_outcome(cancelled, 0)

    def update(self, index: int, new: Attempt, written_here: bool = False) -> None:
        """Take in an attempt unless a later one is known. A partial table keeps only the first `written_here`."""
        revision = self.revision(index)
        if new.revision <= revision and index not in self.damaged:
            return
        self.damaged.pop(index, None)
        old, old_code, code = self.in_memory(index), self.codes[index], codes.code_of(new)
        one_too_many = written_here and len(self._kept) >= BULK and index not in self._kept
        if self.partial and (one_too_many or codes.is_at_rest(new)):
            self._kept.pop(index, None)
            self._remember(index, new)
        else:
            self._kept[index] = new
            self._recent.pop(index, None)
        self._set(index, code)
        if new.status.state != SUBMITTING and not new.settled:
            self.in_flight[index] = new.job_id
        else:
            self.in_flight.pop(index, None)
        if code & KIND in FINISHED:
            # If the old attempt is no longer in memory, this may note an outcome twice, which its readers allow for.
            same = old.status.attempt == new.status.attempt if old else not revision and not (old_code ^ code) & KIND
            if not (same and old_code & KIND in FINISHED):
                self._note_outcome(index, new.status.attempt)

    def mark_damaged(self, index: int, error: StoreError) -> None:
        self.damaged[index] = error
        self.in_flight.pop(index, None)
        self._set(index, self.codes[index] | DAMAGED)

    def _note_outcome(self, index: int, attempt: int) -> None:
        self.outcome_attempts.append(attempt)
        self.outcomes.append(index)
        if self.codes[index] & KIND == codes.CANCELLED:
            self.last_cancellation = len(self.outcomes)

    def _remember(self, index: int, attempt: Attempt) -> None:
        if index // _PAGE not in self._revisions:
            self._revisions[index // _PAGE] = array("i", [0]) * _PAGE
        self._revisions[index // _PAGE][index % _PAGE] = attempt.revision
        if len(self._recent) >= _MOST_RECENT:
            self._recent = dict(itertools.islice(self._recent.items(), _PAGE, None))
        self._recent[index] = attempt

    def _set(self, index: int, code: int) -> None:
        old = self.codes[index]
        if code != old:
            self.codes[index] = code
            self._count(code, 1)
            self._count(old, -1)

    def _count(self, code: int, change: int) -> None:
        self._tally[code] += change
        self.counts[STATE_OF_CODE[code]] += change
        if code & KIND not in FINISHED:
            self.unfinished += change
        for indices in (self.unsent, self.interrupted, self.undelivered):
            if code in indices.wanted:
                indices.size += change
