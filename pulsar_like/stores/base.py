"""The interface of a store, which keeps jobs, their subjobs and clients' heartbeats, and is every manager's ledger."""

import functools
import importlib
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from ..htcondor import Attempt, Change, ConfigurationError, Ledger, StoreError, retry_store
from ..htcondor.core.attempt import CANCELLATION
from .filesystems import wait_for_file_clock
from .records import AttemptColumns, DamagedRecord, Entry, JobRecord, JobRow, Subjob, decoded_attempt, subjob_key

T = TypeVar("T")

FORMAT_VERSION = 3
#: After this many seconds, `prune` drops a client's heartbeat and the rows that no job refers to.
LITTER_SECONDS = 86400
#: Work on very many subjobs is done for this many at a time, which bounds its memory and each transaction.
PAGE = 5000
#: A reader that is given one of these notes each damaged record in it, by name, and goes on to the next.
Damaged = dict[str, StoreError]
#: Claimed jobs have something left to send or to deliver. Dependent ones run after other jobs.
Selection = Literal["claimed", "dependent"] | None
_PAST_EVERY_REVISION = 2**62


class StoreGone(StoreError):
    """The store's file was deleted, emptied or replaced while it was in use."""


class AttemptWrite(NamedTuple):
    """A write of one attempt, which is made if the row still has its id and the old revision and tag."""

    key: str
    old_revision: int
    old_tag: str
    new: AttemptColumns
    #: The present time if this write records the outcome, and otherwise None.
    ended: float | None


def pages(items: Iterable[T], size: int = PAGE) -> Iterator[list[T]]:
    rest = iter(items)
    while page := list(itertools.islice(rest, size)):
        yield page


class Store(Ledger):
    """Every operation is durable when it returns, and is safe from any thread.

    An operation that gets no answer is repeated for `patience` seconds, and then raises StoreUnavailable. The ledger's
    `read` and `write` are exceptions, because whoever uses a ledger repeats those.
    """

    #: This names the store in messages.
    label: str
    #: Another process can open the same store with this path or URL. It is None for a caller's own database object.
    address: str | None

    def __init_subclass__(cls) -> None:
        repeated = Store.__abstractmethods__ - {"_attempts", "_write_attempts", "close"}
        for name in repeated & vars(cls).keys():
            setattr(cls, name, _repeated_until_answered(vars(cls)[name]))

    def read(self, job_ids: Sequence[str]) -> dict[str, Attempt]:
        """An id that its subjob no longer has reads as cancelled, so that nobody can run anything under it."""
        found = {}
        for page in pages(job_ids):
            keys = list(map(subjob_key, page))
            rows = self._attempts([key or job_id for key, job_id in zip(keys, page, strict=True)])
            for key, job_id in zip(keys, page, strict=True):
                if rows.get(job_id):
                    found[job_id] = decoded_attempt(job_id, rows[job_id])
                elif key and job_id not in rows:
                    found[job_id] = Attempt(job_id, _PAST_EVERY_REVISION, CANCELLATION)
        return found

    def write(self, changes: Sequence[Change]) -> bool:
        now, writes, loose = self.timer.now(), [], []
        for old, new in changes:
            key = subjob_key(old.job_id)
            if not key and not old.revision:
                loose.append(Subjob(old.job_id, "", old.job_id, added=now))
            ended = now if new.status.final and not old.status.final else None
            writes.append(AttemptWrite(key or old.job_id, old.revision, old.tag, AttemptColumns.of(new), ended))
        if loose:
            self.add_subjobs(loose)
        if any(write.ended for write in writes):
            wait_for_file_clock(now)  # An edit by whoever learns of an outcome must not look like the job's own work.
        return sum(map(self._write_attempts, pages(writes))) == len(writes)

    def job(self, name: str) -> JobRecord | None:
        return next(iter(self.jobs([name])), None)

    def jobs(
        self, names: Sequence[str] | None = None, only: Selection = None, damaged: Damaged | None = None
    ) -> list[JobRecord]:
        """Return the jobs of these names, or all, oldest first."""
        records = []
        for name, _, data in self.job_rows(names, only):
            try:
                records.append(JobRecord.decode(data))
            except (ValueError, TypeError, KeyError) as cause:
                error = DamagedRecord(
                    f"{self.label} is damaged: its record of the job {name!r} is unreadable ({cause})"
                )
                if damaged is None:
                    raise error from None
                damaged[name] = error
        return sorted(records, key=lambda record: record.created)

    def uid_of(self, name: str) -> str | None:
        """Return a job's uid, even if its record is damaged."""
        return next((uid for _, uid, _ in self.job_rows([name])), None)

    def add_job(self, record: JobRecord, subjobs: Iterable[Subjob]) -> JobRecord:
        """Add a job unless its name is taken, and return the one that has the name. A job that can be seen is whole."""
        last: list[Subjob] = []
        for page in pages(subjobs):
            if last:
                self.add_subjobs(last)
            last = page
        while not self._insert_job(record.row(), last):
            if stored := self.job(record.name):
                if stored.uid != record.uid:
                    self.delete_subjobs(record.uid)
                return stored
        return record

    def each(self, uid: str, stages: Sequence[str], start: int = -1, undelivered: bool = False) -> Iterator[Entry]:
        """Yield what `find` gives for one job, however many that are. It is not for dropped subjobs."""
        while True:
            page = self.find([uid], stages, start, PAGE, undelivered)
            yield from page
            if len(page) < PAGE:
                return
            start = page[-1].position + 1

    def ids_in(self, uid: str, stages: Sequence[str], among: Iterable[int] | None = None) -> Iterator[str]:
        """Yield the ids of a job's subjobs in these stages, or of those of them whose positions are `among` these."""
        chosen = None if among is None else set(among)
        return (entry.id for entry in self.each(uid, stages) if chosen is None or entry.position in chosen)

    def subjobs_in(self, uid: str, stages: Sequence[str], among: Iterable[int] | None = None) -> Iterator[Subjob]:
        """Yield the rows of the same subjobs."""
        for positions in pages((entry.position for entry in self.each(uid, stages)) if among is None else among):
            yield from (subjob for subjob in self.subjobs(uid, positions) if subjob.stage in stages)

    def prune(self) -> None:
        """Drop what crashed clients have left behind."""
        groups, uids = self._groups_added_before(self._prune_clients()), {uid for _, uid, _ in self.job_rows()}
        for group in groups:
            if group and group.partition("+")[0] not in uids:
                self.delete_subjobs(group)

    @abstractmethod
    def _attempts(self, keys: Sequence[str]) -> dict[str, str]:
        """Return the JSON of the attempts of these rows, by id."""

    @abstractmethod
    def _write_attempts(self, writes: Sequence[AttemptWrite]) -> int:
        """Return how many of the writes were made."""

    @abstractmethod
    def job_rows(self, names: Sequence[str] | None = None, only: Selection = None) -> list[tuple[str, str, str]]:
        """Return the name, uid and JSON of each job."""

    @abstractmethod
    def _insert_job(self, row: JobRow, subjobs: Sequence[Subjob]) -> bool:
        """Add the subjobs and then the job. Return False if the name may have been taken."""

    @abstractmethod
    def update_job(self, *records: JobRecord) -> bool:
        """Replace each job that is stored with this uid and the revision before this one. Return True if all were."""

    @abstractmethod
    def delete_job(self, name: str, uid: str) -> None:
        """Delete a job with its subjobs, and with the changes that are staged under `<uid>+...`."""

    @abstractmethod
    def add_subjobs(self, subjobs: Sequence[Subjob]) -> None:
        """Add those of the rows whose keys are free."""

    @abstractmethod
    def replace_subjobs(self, changes: Sequence[tuple[Subjob, Subjob]]) -> bool:
        """Replace each row that still has its old id, revision, version and files. Return True if all were."""

    @abstractmethod
    def delete_subjobs(self, uid: str) -> None: ...

    @abstractmethod
    def subjobs(self, uid: str, positions: Sequence[int]) -> list[Subjob]:
        """Return a job's rows at up to a page of positions, in the order of their positions."""

    @abstractmethod
    def subjobs_by_key(self, keys: Sequence[str]) -> list[Subjob]:
        """Return up to a page of rows, in any order."""

    @abstractmethod
    def position_of(self, uid: str, label: str) -> int | None:
        """Find a subjob by its `indexed_label`."""

    @abstractmethod
    def find(
        self, uids: Sequence[str], stages: Sequence[str], start: int = -1, limit: int = 0, undelivered: bool = False
    ) -> list[Entry]:
        """Return these jobs' subjobs that are in these stages, from a position on, in the order of their positions."""

    @abstractmethod
    def count(self, sizes: Mapping[str, int], undelivered: bool = False) -> list[tuple[str, str, int]]:
        """Return each uid in `sizes` with each stage that its job has, and the number of subjobs in that stage.

        A subjob whose stage changes during the call may be missed or, unless it has finished, be counted twice.
        """

    @abstractmethod
    def _groups_added_before(self, moment: float) -> list[str]:
        """Return every value that rows have as their `job`, unless one of those rows has been added since."""

    @abstractmethod
    def beat(self, client: str, alive: bool = True) -> None:
        """Record a client's heartbeat, or that it has closed."""

    @abstractmethod
    def silence(self, client: str) -> float | None:
        """Return the seconds since a client's last heartbeat, by the store's clock, or None if it has closed."""

    @abstractmethod
    def _prune_clients(self) -> float:
        """Drop the heartbeats that are older than LITTER_SECONDS, and return the time before which they were."""

    @abstractmethod
    def close(self) -> None:
        """Disconnect. A later call connects again, so that a job's results can be read after its client has closed."""


def check_format(label: str, found: object) -> int:
    if not isinstance(found, int):
        raise StoreError(f"{label} is damaged: it does not say which format it has")
    if found > FORMAT_VERSION:
        raise StoreError(
            f"{label} was written by a newer pulsar_like (format {found}; this one reads up to {FORMAT_VERSION}):"
            " upgrade this one"
        )
    return found


def check_mongo(where: object) -> None:
    """Raise ConfigurationError if a URL is not MongoDB's, or if pymongo is missing."""
    if isinstance(where, str) and not where.startswith(("mongodb://", "mongodb+srv://")):
        raise ConfigurationError(f"store = {where.partition('://')[0]}://...: expected mongodb://... or a file's path")
    try:
        importlib.import_module(".mongo", __package__)
    except ImportError as error:
        raise ConfigurationError(f"A MongoDB store needs pymongo: install the `mongo` extra ({error})") from None


def _repeated_until_answered(operation: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(operation)
    def repeated(store: Store, *arguments: Any, **options: Any) -> T:
        return retry_store(lambda: operation(store, *arguments, **options), store.patience, store.timer)

    return repeated


def key_range(uid: str) -> tuple[str, str]:
    """Return two texts between which the keys of a job's subjobs and of its staged changes sort."""
    return f"{uid}+", f"{uid}/"
