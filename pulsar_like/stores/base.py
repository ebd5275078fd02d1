"""What a store keeps beside the ledger of subjobs."""

import json
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ..htcondor import Attempt, Ledger, StoreError
from ..htcondor.ledger.encoding import decode

T = TypeVar("T")

#: The index of its first subjob, and the specs of a run of subjobs.
Chunk = tuple[int, str]
#: After this many seconds, `prune` takes a client's sign of life or a half-written job for litter.
LITTER_SECONDS = 86400


class JobRecord(NamedTuple):
    """A job. Its subjobs are in the ledger as `<uid>.<index>`, where one that is absent is yet to be sent."""

    name: str
    #: Tells this job from a forgotten one of the same name.
    uid: str
    size: int
    #: Of what was asked for, to tell a repeated request from another one.
    digest: str
    created: float
    #: Of its output and event logs.
    directory: str
    #: The name, type and settings of its manager.
    manager: Mapping[str, Any]
    #: The settings by which its subjobs choose pools other than the manager's.
    pools: Sequence[Mapping[str, Any]] = ()
    #: Some subjob names its own stdout or stderr.
    own_streams: bool = False
    keep_going: bool = True
    max_in_flight: int | None = None
    batch_size: int = 1000
    #: Its outcomes go to a callback.
    notify: bool = False
    #: The clients that send its subjobs and deliver its outcomes. Each is empty once there is nothing left to do.
    submitter: str = ""
    listener: str = ""
    #: Goes up with every write.
    revision: int = 1

    @property
    def claimed(self) -> bool:
        return bool(self.submitter or self.listener)

    def encode(self) -> str:
        return json.dumps(self._asdict(), separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> "JobRecord":
        return cls(**json.loads(text))


class Store(Ledger):
    """Every operation is durable when it returns, safe from any thread, and can be repeated after StoreUnavailable."""

    #: Names the store in messages.
    label: str

    def read(
        self, job_ids: Sequence[str], known: Callable[[str], Attempt | None] = lambda _: None
    ) -> dict[str, Attempt]:
        """An attempt that the caller has, and that is still current, is not decoded again."""
        return {
            job_id: have if (have := known(job_id)) and have.revision == revision else self._decoded(decode, data)
            for job_id, revision, data in self._records(job_ids)
        }

    @abstractmethod
    def _records(self, job_ids: Sequence[str]) -> Iterable[tuple[str, int, str]]:
        """The id, revision and JSON of each attempt."""

    @abstractmethod
    def add_job(self, record: JobRecord, chunks: Sequence[Chunk]) -> JobRecord:
        """Add a job unless its name is taken, and return the one that has the name."""

    @abstractmethod
    def job(self, name: str) -> JobRecord | None: ...

    @abstractmethod
    def jobs(self, claimed_only: bool = False) -> list[JobRecord]: ...

    @abstractmethod
    def update_job(self, record: JobRecord) -> bool:
        """Replace a job, if the stored one has this uid and the revision before this one."""

    @abstractmethod
    def delete_job(self, record: JobRecord) -> None:
        """With its specs and its subjobs."""

    @abstractmethod
    def chunk(self, uid: str, index: int) -> Chunk | None:
        """The chunk that has this subjob's spec."""

    @abstractmethod
    def changes(self, cursor: Any) -> tuple[dict[str, int], Any]:
        """The revisions of the subjobs written since `cursor` (None: since now), maybe more, and the next cursor."""

    @abstractmethod
    def beat(self, client: str, alive: bool = True) -> None:
        """Record a client's sign of life, or that it has closed."""

    @abstractmethod
    def silence(self, client: str) -> float | None:
        """The seconds since a client's last sign of life, by the store's clock. None if it has closed."""

    @abstractmethod
    def prune(self) -> None:
        """Drop the litter that crashes leave."""

    @abstractmethod
    def close(self) -> None: ...

    def _decoded(self, decode: Callable[[Any], T], data: Any) -> T:
        try:
            return decode(data)
        except (ValueError, TypeError, KeyError) as error:
            raise StoreError(f"{self.label} is damaged: it holds a record that cannot be read ({error})") from None

    def _check_version(self, found: object, known: int) -> None:
        if not isinstance(found, int):
            raise StoreError(f"{self.label} is damaged: it does not say which format it has")
        if found > known:
            raise StoreError(
                f"{self.label} was written by a newer pulsar_like (format {found}; this one reads up to {known}):"
                " upgrade this one"
            )


def id_range(uid: str) -> tuple[str, str]:
    """The ids of a job's subjobs sort between these."""
    return f"{uid}.", f"{uid}/"
