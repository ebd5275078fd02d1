"""What a store keeps: one record for each job, and one row for each subjob."""

import json
import re
from collections.abc import Mapping, Sequence
from numbers import Real
from types import MappingProxyType
from typing import Any, NamedTuple

from ..htcondor import CANCELLED, Attempt, StoreError
from ..htcondor.core.attempt import CANCELLATION, NOT_SENT_YET, cancelled
from ..htcondor.ledger.encoding import decode, encode
from .stages import REPLACED, UNTOUCHED, is_undelivered, stage_of

#: The position of a subjob that has been dropped from its job.
NO_POSITION = -1
#: As the holder of a lease, this says that there is work to do and that any client may take it.
NOBODY = "nobody"
#: A subjob's id is `<job's uid>.<number>`. After its first attempt, a dash and a name for the attempt follow.
_SUBJOB_ID = re.compile(r"([0-9a-f]{16}\.\d+)(-\w+)?")


class DamagedRecord(StoreError):
    """One record cannot be read, and the rest of the store is not affected."""


class JobRecord(NamedTuple):
    name: str
    #: This tells the job from a forgotten one of the same name.
    uid: str
    size: int
    #: A hash of what was asked for, which tells a repeated request from another one.
    digest: str
    created: float
    #: The job's output and event logs go here.
    directory: str
    #: The name, type and settings of its manager.
    manager: Mapping[str, Any]
    #: The settings by which its subjobs choose pools other than the manager's.
    pools: Sequence[Mapping[str, Any]] = ()
    keep_going: bool = True
    max_in_flight: int | None = None
    batch_size: int = 1000
    #: Whether its outcomes go to a callback.
    notify: bool = False
    #: The clients that send its subjobs and deliver its outcomes. Each is empty once there is nothing left to do.
    submitter: str = ""
    listener: str = ""
    #: Every write adds one to this.
    revision: int = 1
    #: The names of the jobs that it runs after. While `waiting_for` names any of them, it waits for them all.
    after: Sequence[str] = ()
    waiting_for: Sequence[str] = ()
    #: Whether a job before it has run again, so that its own results have to be checked once the wait is over.
    recheck: bool = False
    #: When that began. A subjob that was in the queue then may have read a file that was being written again.
    recheck_since: float = 0.0
    #: Whether the store's driver is to send it.
    detached: bool = False
    #: The variables that `getenv` picked in the process that detached it, since the driver has others.
    environment: Mapping[str, str] | None = None
    #: Each update or retry adds one to this, and names itself in `last_change`.
    version: int = 0
    last_change: str = ""
    #: Whether some subjobs may still lack the last change.
    changing: bool = False
    #: How many subjob numbers have been given out, if updates have made that differ from `size`.
    numbers_used: int = 0
    #: The subjobs whose number is below this have their files in `directory` itself.
    flat_outputs: int = 10_000
    #: Whether its untouched subjobs count as interrupted, because their submitter stopped.
    interrupted: bool = False
    #: The directory from which it was submitted. It is empty in what formats 1 and 2 stored.
    project: str = ""
    #: The fields that another release wrote and this one does not know. They are written back as they are.
    unknown_fields: Mapping[str, Any] = MappingProxyType({})

    @property
    def claimed(self) -> bool:
        return bool(self.submitter or self.listener)

    def encode(self) -> str:
        fields = self._asdict()
        return json.dumps({**fields.pop("unknown_fields"), **fields}, separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> "JobRecord":
        """Raises ValueError, TypeError or KeyError if the text is damaged."""
        data = dict(json.loads(text))
        known = {name: data.pop(name) for name in cls._fields if name in data and name != "unknown_fields"}
        known.update({name: tuple(known[name]) for name in ("after", "waiting_for") if name in known})
        record = cls(**known, unknown_fields=data)
        for name, kind in _TYPES.items():
            if not isinstance(getattr(record, name), kind):
                raise ValueError(f"its {name} is not a {kind.__name__}")
        if record.size < 1 or not {"name", "type", "settings"} <= record.manager.keys():
            raise ValueError("it has no subjobs or no manager")
        return record

    def row(self) -> "JobRow":
        return JobRow(self.name, self.uid, self.revision, self.claimed, bool(self.after), self.encode())


_TYPES: dict[str, type] = {
    **dict.fromkeys(("name", "uid", "directory", "submitter", "listener", "last_change"), str),
    **dict.fromkeys(("size", "batch_size", "revision", "version"), int),
    "created": Real,
    "manager": dict,
}


class JobRow(NamedTuple):
    """A job's record as JSON, with the fields by which a store finds it."""

    name: str
    uid: str
    revision: int
    claimed: bool
    dependent: bool
    data: str


class AttemptColumns(NamedTuple):
    """The part of a subjob's row that follows from its attempt."""

    id: str
    revision: int
    tag: str
    stage: str
    undelivered: bool
    data: str

    @classmethod
    def of(cls, attempt: Attempt) -> "AttemptColumns":
        data = encode(attempt) if attempt.revision else ""
        return cls(attempt.job_id, attempt.revision, attempt.tag, stage_of(attempt), is_undelivered(attempt), data)


class Subjob(NamedTuple):
    """One row. What an id stands for never changes, so a subjob that is to run again gets a new id."""

    #: `<job>.<number>`. The number stays with the subjob through every update, and names its output files.
    key: str
    #: The uid of its job. It is empty for an attempt that belongs to no job, such as the driver's.
    job: str
    id: str
    position: int = NO_POSITION
    #: Its label as `indexed_label` gives it.
    label: str | None = None
    #: The JSON of what it runs, and of the fingerprints of the files on which its attempt depends.
    spec: str = ""
    files: str = ""
    #: The version of the job that last changed it.
    version: int = 0
    #: When the row was added, and when its attempt's outcome was recorded.
    added: float = 0.0
    ended: float | None = None
    revision: int = 0
    tag: str = ""
    stage: str = UNTOUCHED
    undelivered: bool = False
    #: The JSON of its attempt. It is empty while the subjob is untouched.
    data: str = ""

    @property
    def number(self) -> int:
        return int(self.key.rpartition(".")[2])

    def attempt(self) -> Attempt:
        return decoded_attempt(self.id, self.data) if self.revision else Attempt(self.id)

    def attempt_number(self) -> int:
        return self.attempt().status.attempt if self.revision else 1

    def with_attempt(self, attempt: Attempt) -> "Subjob":
        """Return the row with another attempt, which takes the next revision unless it is a blank one."""
        if attempt != Attempt(attempt.job_id):
            attempt = attempt._replace(revision=self.revision + 1)
        return self._replace(**AttemptColumns.of(attempt)._asdict())

    def with_successor(self) -> "Subjob":
        """Return the row with its next attempt under a new id. One that was never sent leaves no trace in it."""
        old = self.attempt()
        notes = dict(old.notes or {})
        is_cancelled = notes.pop(REPLACED, None) == CANCELLED
        outcome = old.status if old.status.final else cancelled(old).status
        earlier = old.earlier if outcome.state == CANCELLED and not old.tag else (*old.earlier, outcome)
        if "delivered" in notes:
            notes["delivered"] = min(notes["delivered"], len(earlier))
        status = (CANCELLATION if is_cancelled else NOT_SENT_YET)._replace(attempt=len(earlier) + 1)
        new = Attempt(f"{self.key}-v{self.version}", status=status, earlier=earlier, notes=notes or None)
        return self._replace(ended=None).with_attempt(new._replace(unknown_fields=old.unknown_fields))

    def fields(self) -> dict[str, Any]:
        """Return the spec as JSON data."""
        try:
            fields: dict[str, Any] = json.loads(self.spec)
            if fields["command"]:
                return fields
        except (ValueError, LookupError, TypeError):
            pass
        raise DamagedRecord(f"The store is damaged: it has lost the description of the subjob {self.id!r}")


class Entry(NamedTuple):
    """A subjob as the index of stages has it."""

    job: str
    stage: str
    position: int
    id: str


def indexed_label(label: str | None) -> str | None:
    """Return a label as ASCII text, since a store cannot keep every string that Python can."""
    return json.dumps(label) if label else None


def subjob_key(job_id: str) -> str | None:
    """Return the key of the subjob that has or had this id, or None if the id is no subjob's."""
    found = _SUBJOB_ID.fullmatch(job_id)
    return found[1] if found else None


def decoded_attempt(job_id: str, data: str) -> Attempt:
    try:
        return decode(data)
    except (ValueError, TypeError) as cause:
        raise DamagedRecord(
            f"The store is damaged: the record of the subjob {job_id!r} is unreadable ({cause})"
        ) from None
