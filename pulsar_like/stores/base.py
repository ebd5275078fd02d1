"""The interface of a store, which is a ledger of subjobs that also keeps jobs, their specs and clients' heartbeats."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from ..htcondor import Attempt, Ledger, StoreError
from ..htcondor.core.retrying import retry_store
from ..htcondor.ledger.encoding import decode
from .records import Chunk, JobRecord

T = TypeVar("T")

FORMAT_VERSION = 2
#: After this many seconds, `prune` drops a client's heartbeat and the specs that no job refers to.
LITTER_SECONDS = 86400
#: A reader that is given one of these notes each damaged record in it, by id or name, and goes on to the next.
Damaged = dict[str, StoreError]


class Store(Ledger):
    """Every operation is durable when it returns, and is safe from any thread.

    An operation that gets no answer is repeated for `patience` seconds, and then raises StoreUnavailable. The ledger's
    `read` and `write` are exceptions, because whoever uses a ledger repeats those. So is `mark_summarized`, which only
    saves later work.
    """

    #: This names the store in messages.
    label: str
    #: Another process can open the same store with this path or URL. It is None for a caller's own database object.
    address: str | None

    def __init_subclass__(cls) -> None:
        repeated = Store.__abstractmethods__ - {"_attempt_rows", "write", "mark_summarized", "close"}
        for name in repeated & vars(cls).keys():
            setattr(cls, name, _repeated_until_answered(vars(cls)[name]))

    def read(
        self,
        job_ids: Sequence[str],
        known: Callable[[str], Attempt | None] = lambda _: None,
        damaged: Damaged | None = None,
    ) -> dict[str, Attempt]:
        """Read attempts. One that the caller has `known` all along, and that is still current, is not decoded again."""
        found = {}
        for job_id, revision, data in self._attempt_rows(job_ids):
            have = known(job_id)
            if have and have.revision == revision:
                found[job_id] = have
            elif attempt := self._decoded(decode, data, "subjob", job_id, damaged):
                found[job_id] = attempt
        return found

    def job(self, name: str) -> JobRecord | None:
        return next(iter(self._jobs_from(self._job_rows(name=name), None)), None)

    def jobs(self, claimed_only: bool = False, damaged: Damaged | None = None) -> list[JobRecord]:
        """Return all jobs, or those that have something left to send or to deliver, oldest first."""
        return sorted(self._jobs_from(self._job_rows(claimed_only), damaged), key=lambda record: record.created)

    def _jobs_from(self, rows: Iterable[tuple[str, str, str]], damaged: Damaged | None) -> list[JobRecord]:
        return list(
            filter(None, (self._decoded(JobRecord.decode, data, "job", name, damaged) for name, _, data in rows))
        )

    def uid_of(self, name: str) -> str | None:
        """Return a job's uid, even if its record is damaged."""
        return next((uid for _, uid, _ in self._job_rows(name=name)), None)

    @abstractmethod
    def _attempt_rows(self, job_ids: Sequence[str]) -> Iterable[tuple[str, int, str]]:
        """Give the id, revision and JSON of each attempt."""

    @abstractmethod
    def _job_rows(self, claimed_only: bool = False, name: str | None = None) -> list[tuple[str, str, str]]:
        """Return the name, uid and JSON of each job."""

    @abstractmethod
    def add_job(self, record: JobRecord, chunks: Sequence[Chunk]) -> JobRecord:
        """Add a job unless its name is taken, and return the one that has the name."""

    @abstractmethod
    def update_job(self, record: JobRecord, chunks: Sequence[Chunk] = ()) -> bool:
        """Replace a job if the stored one has this uid and the revision before this one.

        `chunks` are the specs of a new generation. Whoever can read the new record can read them too.
        """

    @abstractmethod
    def delete_job(self, record: JobRecord) -> None:
        """Delete a job with its specs and its subjobs."""

    @abstractmethod
    def chunk(self, key: str, index: int) -> Chunk | None:
        """Return the chunk that has this subjob's spec."""

    @abstractmethod
    def delete_specs(self, key: str) -> None:
        """Delete the specs of one generation of a job."""

    @abstractmethod
    def changes(self, cursor: Any) -> tuple[dict[str, int], Any]:
        """Return the revisions of at least the subjobs written since `cursor` (None is now), and the next cursor."""

    @abstractmethod
    def unsummarized(self, uid: str) -> list[str]:
        """Return the ids of a job's attempts that have no mark. The time that it takes does not grow with the rest."""

    @abstractmethod
    def mark_summarized(self, attempts: Sequence[Attempt]) -> None:
        """Mark those of these attempts that still have their revision. The next write of one takes its mark away."""

    @abstractmethod
    def beat(self, client: str, alive: bool = True) -> None:
        """Record a client's heartbeat, or that it has closed."""

    @abstractmethod
    def silence(self, client: str) -> float | None:
        """Return the seconds since a client's last heartbeat, by the store's clock, or None if it has closed."""

    @abstractmethod
    def prune(self) -> None:
        """Drop what crashed clients have left behind."""

    @abstractmethod
    def close(self) -> None: ...

    def _decoded(self, decode: Callable[[Any], T], data: Any, kind: str, key: str, damaged: Damaged | None) -> T | None:
        try:
            return decode(data)
        except (ValueError, TypeError, KeyError) as cause:
            error = DamagedRecord(f"{self.label} is damaged: its record of the {kind} {key!r} cannot be read ({cause})")
        if damaged is None:
            raise error
        damaged[key] = error
        return None

    def _check_version(self, found: object) -> None:
        if not isinstance(found, int):
            raise StoreError(f"{self.label} is damaged: it does not say which format it has")
        if found > FORMAT_VERSION:
            raise StoreError(
                f"{self.label} was written by a newer pulsar_like (format {found}; this one reads up to"
                f" {FORMAT_VERSION}): upgrade this one"
            )


class DamagedRecord(StoreError):
    """One record cannot be read, and the rest of the store is not affected."""


class StoreGone(StoreError):
    """The store's file was deleted, emptied or replaced while it was in use."""


def _repeated_until_answered(operation: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(operation)
    def repeated(store: Store, *arguments: Any, **options: Any) -> T:
        return retry_store(lambda: operation(store, *arguments, **options), store.patience)

    return repeated


def id_range(uid: str) -> tuple[str, str]:
    """Return two texts between which the ids of a job's subjobs, and the keys of its later specs, sort."""
    return f"{uid}.", f"{uid}/"
