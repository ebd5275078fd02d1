"""The state of one job that a client's handles, sender, watcher and callbacks share."""

import enum
import functools
import inspect
import operator
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from ..htcondor import FAILED, SUBMITTING, Attempt, ConfigurationError, Destination, JobSpec, JobStatus, ScheddError
from ..htcondor.core.attempt import INTERRUPTED
from ..htcondor.core.mistakes import already_accepted
from ..htcondor.core.settings import canonical_key, overlaid
from ..htcondor.ledger.base import load
from ..managers import ManagerInterface
from ..stores.base import DamagedRecord
from ..stores.records import JobRecord
from .earlier_outputs import set_aside_in
from .environment import picked_variables
from .keys import number_of
from .output_paths import directory_of
from .pipelines import Upstream
from .results import WAITING, Requested, Result, ordered
from .sender import Sender
from .specs import Row
from .stored_specs import StoredSpecs, is_large
from .subjob_table import SubjobTable

if TYPE_CHECKING:
    from .context import Context

_T = TypeVar("_T")
#: The submitter of a larger job than this does not keep its rows, and reads them back as it sends them.
_MOST_ROWS_KEPT = 10_000
_REQUESTS = ("request_cpus", "request_memory", "request_walltime")
# A Result is made without keywords, which are slow in a report of many thousands.
_status_fields = operator.attrgetter(*(name for name in Result._fields if name in JobStatus._fields))


class Interest(enum.IntEnum):
    """What a client has undertaken to do for a job. It only ever rises."""

    #: It reports what it sees.
    LOOK = 0
    #: Somebody here wants the job to run, so the client sends what is left, and sends interrupted subjobs again.
    RUN = 1
    #: It has submitted or retried the job, and also finishes sending it before it closes.
    SEND = 2


class OpenJob:
    """An update replaces `specs` and `table` together, under the cache's lock."""

    def __init__(self, context: "Context", record: JobRecord, new_rows: Sequence[str] | None) -> None:
        self.context, self.name = context, record.name
        self.record, self.specs, self.table = self._load(record, new_rows)
        self.interest = Interest.LOOK
        self.sender = Sender(self)
        self.upstream = Upstream()
        #: Why following the job failed when that was last tried.
        self.follow_error: Exception | None = None
        #: How many of the table's outcomes were there before the record was last read. A later cancellation may be
        #: that of a subjob which an update has replaced, and which is no longer part of the job.
        self.confirmed = 0
        #: Whether anybody here has waited for the job's outcomes.
        self.awaited = False
        self._manager: ManagerInterface | None = None
        self._requested: dict[str, Requested] = {}
        self._last_requested: tuple[Mapping[str, Any] | None, Requested] = None, Requested()
        #: This returns an equal word that it has seen lately, so that the results share their commands' common words.
        self._shared_word = functools.lru_cache(256)(str)
        self._variables: dict[str, Mapping[str, str]] = {}
        self._applying = threading.Lock()

    def _load(self, record: JobRecord, rows: Sequence[str] | None) -> tuple[JobRecord, StoredSpecs, SubjobTable]:
        cache, large = self.context.cache, is_large(record)
        specs = self.stored_specs(record, rows if record.size <= _MOST_ROWS_KEPT else None)
        lost = not large and len(specs.read_all()) < record.size
        try:
            keys, error = specs.keys() if record.generation else None, None
        except DamagedRecord as damage:
            keys, error = None, damage
        if lost or error:  # An update may have come since, and deleted these specs.
            latest = self.context.leases.current(record)
            if latest.generation != record.generation:
                return self._load(latest, None)
        if error:
            raise error
        table = SubjobTable(record.uid, record.size, keys, cache.read_for_table if large else None)
        return record, specs, cache.attach(table, new=rows is not None)

    def stored_specs(self, record: JobRecord, rows: Sequence[str] | None = None) -> StoredSpecs:
        return StoredSpecs(self.context.cache.chunk, self.context.store.label, record, rows)

    def read(self, look: Callable[[], _T]) -> _T:
        """Call `look` under the cache's lock, which the caller does not hold. Raises NoSuchJob.

        A large job's rows are read when they are needed. If an update has deleted them, `look` is called again.
        """
        while True:
            with self.context.cache.changed:
                table = self.table
                try:
                    return look()
                except DamagedRecord as damage:
                    error = damage
            if not table.partial or self.context.closed.is_set():
                raise error
            self.reload()
            if self.table is table:
                raise error

    def apply(self, record: JobRecord) -> None:
        """Take in a record that has been read, unless a later one is already known."""
        with self._applying:
            if record.revision <= self.record.revision:
                return
            specs, table = self.specs, self.table
            if record.generation != self.record.generation:
                record, specs, table = self._load(record, None)
            with self.context.cache.changed:
                if table is not self.table or record.manager != self.record.manager:
                    self.confirmed, self._manager, self._requested = 0, None, {}
                    self._last_requested = None, Requested()
                self.record, self.specs, self.table, self._variables = record, specs, table, {}
                self.context.cache.changed.notify_all()

    def reload(self) -> JobRecord:
        """Read the job's record again, and return it. Raises NoSuchJob."""
        table, seen = self.table, len(self.table.outcomes)
        self.apply(self.context.leases.current(self.record))
        with self.context.cache.changed:
            if table is self.table and seen > self.confirmed:
                self.confirmed = seen
                self.context.cache.changed.notify_all()
            return self.record

    def raise_interest(self, interest: Interest) -> None:
        with self.context.cache.changed:
            self.interest = max(self.interest, interest)

    @property
    def manager(self) -> ManagerInterface:
        manager = self._manager = self._manager or self.context.manager(self.record.manager)
        return manager

    @property
    def wanted(self) -> bool:
        return self.interest >= Interest.RUN

    @property
    def must_finish_sending(self) -> bool:
        return self.interest is Interest.SEND and self.has_work

    @property
    def has_work(self) -> bool:
        """Whether anything is left to send, now or once the jobs that this one waits for are complete."""
        table = self.table
        unsent = len(table.unsent) - (0 if self.wanted else self.interrupted_unwritten)
        return bool(unsent or self.sender.launching or self.record.superseded or self.wanted and table.interrupted)

    @property
    def interrupted_unwritten(self) -> int:
        """The number of subjobs that have no record of their own, and that the job's record says were interrupted."""
        return self.table.unwritten if self.record.interrupted and not self.record.waiting_for else 0

    @property
    def waiting(self) -> bool:
        return bool(self.record.waiting_for and self.table.unsent)

    @property
    def blocked(self) -> bool:
        """Whether it waits for a job that will not be complete until somebody steps in."""
        return self.waiting and self.upstream.blocked

    @property
    def has_unconfirmed_cancellation(self) -> bool:
        return self.table.last_cancellation > self.confirmed

    @property
    def damage(self) -> Exception | None:
        with self.context.cache.changed:
            return next(iter(self.table.damaged.values()), None)

    @property
    def trouble(self) -> Exception | None:
        """The error to raise to whoever waits for the job."""
        own = self.follow_error or self.damage or (self.sender.error if self.has_work else None)
        return own or (self.upstream.error if self.waiting else None)

    @property
    def counts(self) -> dict[str, int]:
        with self.context.cache.changed:
            counts = dict(self.table.counts)
            if self.waiting:
                counts[WAITING] = counts.pop(SUBMITTING)
            elif interrupted := self.interrupted_unwritten:
                counts[SUBMITTING] -= interrupted
                counts[FAILED] = counts.get(FAILED, 0) + interrupted
        return ordered(counts)

    def attempts(self, picked: Iterable[int]) -> dict[int, Attempt]:
        """Return those of these subjobs' attempts that can be read, by index."""
        with self.context.cache.changed:
            table = self.table
            attempts = ((index, a) for index, a in table.each(table.present(picked)) if index not in table.damaged)
            return {index: a if a.revision else Attempt(table.job_id(index)) for index, a in attempts}

    def results(self, indices: Iterable[int]) -> list[Result]:
        """Describe these subjobs as they are now. The caller holds the cache's lock."""
        return [self.result(index) for index, _ in self.table.each(indices)]

    def result(self, index: int, status: JobStatus | None = None) -> Result:
        """Describe a subjob as it is now, or with an earlier status. The caller holds the cache's lock."""
        attempt, row = self.table.attempt(index), self.specs.row(index)
        status = status or (INTERRUPTED if not attempt.revision and self.interrupted_unwritten else attempt.status)
        if status.state == SUBMITTING and self.waiting:
            status = status._replace(state=WAITING, message=self.upstream.message)
        stdout, stderr = self._streams(row, index, status.attempt)
        earlier = attempt.earlier[: status.attempt - 1]
        command = list(map(self._shared_word, row["command"]))
        requested = self._requests_in(settings_of(row, attempt))
        number = _number(row, index)
        set_aside = set_aside_in(f"{directory_of(self.record, number)}/{number}", status.attempt)
        details = (stdout, stderr, earlier, row.get("label"), command, requested, set_aside)
        return Result._make((self.name, index, *_status_fields(status), *details))

    def _streams(self, row: Row, index: int, attempt: int) -> tuple[str, str]:
        """Return the paths of stdout and stderr. By default each attempt has its own."""
        number = _number(row, index)
        stem = f"{directory_of(self.record, number)}/{number}" + (f".{attempt}" if attempt > 1 else "")
        return row.get("stdout") or f"{stem}.out", row.get("stderr") or f"{stem}.err"

    def directories(self, indices: Iterable[int]) -> set[str]:
        """Return the directories that have to exist before these subjobs are sent."""
        return {directory_of(self.record, number_of(self.table.keys.key(index))) for index in indices}

    def _requests_in(self, settings: Mapping[str, Any]) -> Requested:
        last_settings, requested = self._last_requested
        if settings != last_settings:
            key = repr(settings)
            if key not in self._requested:
                self._requested[key] = _requested(self.record.manager["settings"], settings)
            requested = self._requested[key]
            self._last_requested = settings, requested
        return requested

    def spec(self, index: int, attempt: Attempt) -> JobSpec:
        """Return what the manager is to run for this attempt of a subjob. The caller holds the cache's lock."""
        row = self.specs.row(index)
        fields = {name: row[name] for name in row.keys() & JobSpec._fields}
        fields.setdefault("log", directory_of(self.record, _number(row, index)))
        fields["stdout"], fields["stderr"] = self._streams(row, index, attempt.status.attempt)
        settings = fields["settings"] = settings_of(row, attempt)
        if self.record.environment:
            fields["env"] = {**self._variables_for(settings), **fields.get("env", {})}
        return JobSpec(**{**fields, "settings": already_accepted(fields.get("settings", {}))})

    def _variables_for(self, settings: Mapping[str, Any]) -> Mapping[str, str]:
        key, record = repr(settings), self.record
        if key not in self._variables:
            self._variables[key] = picked_variables(record.manager["settings"], settings, record.environment or {})
        return self._variables[key]

    def with_batch_name(self, specs: dict[str, JobSpec]) -> dict[str, JobSpec]:
        """Have condor_q show these subjobs under the job's name, unless their settings give another."""
        destination = getattr(self.manager, "destination", None)
        if not isinstance(destination, Destination) or _has_batch_name(destination.commands):
            return specs
        # HTCondor would read these characters as a macro, an escape or the end of the text.
        name = {"batch_name": re.sub(r"""[$\\"']""", "_", self.name)}
        return {
            job_id: spec if _has_batch_name(spec.settings) else spec._replace(settings={**spec.settings, **name})
            for job_id, spec in specs.items()
        }

    def drain(self, job_ids: Sequence[str], timeout: float = 30.0) -> None:
        """Wait until those of these subjobs that were ended have left the queue, and raise if they have not."""
        drain: Any = self.manager.drain
        if "job_ids" in inspect.signature(drain).parameters:
            drain(timeout, job_ids=job_ids)
            return
        try:
            drain(timeout)
        except ScheddError:  # This manager can only wait for all its jobs, so the trouble may be another job's.
            if any(attempt.removal_owed for attempt in load(self.context.cache, job_ids)):
                raise


def _number(row: Row, index: int) -> int:
    return number_of(row["key"]) if "key" in row else index


def settings_of(row: Row, attempt: Attempt) -> Mapping[str, Any]:
    """Return a subjob's own settings, with those of its retries laid over them."""
    settings: Mapping[str, Any] = row.get("settings", {})
    if not attempt.notes and "overrides" not in row:
        return settings
    for layer in (row.get("overrides"), (attempt.notes or {}).get("settings")):
        settings = overlaid(settings, layer) if layer else settings
    return settings


def _has_batch_name(settings: Mapping[str, Any]) -> bool:
    return any(canonical_key(key).lower() in ("batch_name", "+jobbatchname") for key in settings)


def _requested(*layers: Mapping[str, Any]) -> Requested:
    try:
        asked = Destination(*({k: v for k, v in layer.items() if canonical_key(k) in _REQUESTS} for layer in layers))
    except ConfigurationError:  # Another package's manager may give these keys a meaning of its own.
        return Requested()
    values = (str(asked[key]) for key in _REQUESTS)
    return Requested(*(int(value) or None if value.isdigit() else None for value in values))
