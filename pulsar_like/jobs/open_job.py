"""The state of one job that a client's handles, sender, watcher and callbacks share."""

import enum
import functools
import inspect
import operator
import re
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..htcondor import SUBMITTING, Attempt, ConfigurationError, Destination, JobSpec, JobStatus, ScheddError
from ..htcondor.core.settings import canonical_key, overlaid
from ..htcondor.ledger.base import load
from ..managers import ManagerInterface
from ..stores.records import JobRecord
from .environment import picked_variables
from .pipelines import Upstream
from .results import WAITING, Requested, Result, ordered
from .sender import Sender
from .specs import Row, StoredSpecs, number_of
from .subjob_table import SubjobTable

if TYPE_CHECKING:
    from .context import Context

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
        self._manager: ManagerInterface | None = None
        self._requested: dict[str, Requested] = {}
        self._last_requested: tuple[Mapping[str, Any] | None, Requested] = None, Requested()
        #: This returns an equal word that it has seen lately, so that the results share their commands' common words.
        self._shared_word = functools.lru_cache(256)(str)
        self._variables: dict[str, Mapping[str, str]] = {}
        self._applying = threading.Lock()

    def _load(self, record: JobRecord, rows: Sequence[str] | None) -> tuple[JobRecord, StoredSpecs, SubjobTable]:
        specs = StoredSpecs(self.context.store, record, rows)
        if len(specs) < record.size:  # An update may have come since, and deleted these specs.
            latest = self.context.leases.current(record)
            if latest.generation != record.generation:
                return self._load(latest, None)
        table = SubjobTable(record.uid, record.size, specs.keys(record.size) if record.generation else None)
        return record, specs, self.context.cache.attach(table, new=rows is not None)

    def apply(self, record: JobRecord) -> None:
        """Take in a record that has been read, unless a later one is already known."""
        with self._applying:
            if record.revision <= self.record.revision:
                return
            specs, table = self.specs, self.table
            if record.generation != self.record.generation:
                record, specs, table = self._load(record, None)
            with self.context.cache.changed:
                if table is not self.table:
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
        return bool(
            table.unsent or self.sender.launching or self.record.superseded or self.wanted and table.interrupted
        )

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
        return ordered(counts)

    def attempts(self, picked: Sequence[int] | None = None) -> dict[int, Attempt]:
        """Return the attempts that can be read, by index."""
        with self.context.cache.changed:
            table = self.table
            attempts = ((index, table.attempts[index]) for index in table.present(picked) if index not in table.damaged)
            return {index: a if a.revision else Attempt(table.job_id(index)) for index, a in attempts}

    def result(self, index: int, status: JobStatus | None = None) -> Result:
        """Describe a subjob as it is now, or with an earlier status. The caller holds the cache's lock."""
        attempt, row = self.table.attempts[index], self.specs.row(index)
        status = status or attempt.status
        if status.state == SUBMITTING and self.waiting:
            status = status._replace(state=WAITING, message=self.upstream.message)
        stdout, stderr = self._streams(row, index, status.attempt)
        earlier = attempt.earlier[: status.attempt - 1]
        command = list(map(self._shared_word, row["command"]))
        requested = self._requests_in(settings_of(row, attempt))
        details = (stdout, stderr, earlier, row.get("label"), command, requested)
        return Result._make((self.name, index, *_status_fields(status), *details))

    def _streams(self, row: Row, index: int, attempt: int) -> tuple[str, str]:
        """Return the paths of stdout and stderr. By default each attempt has its own."""
        number = number_of(row["key"]) if "key" in row else index
        stem = f"{self.record.directory}/{number}" + (f".{attempt}" if attempt > 1 else "")
        return row.get("stdout") or f"{stem}.out", row.get("stderr") or f"{stem}.err"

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
        fields = {"log": self.record.directory, **{name: row[name] for name in row.keys() & JobSpec._fields}}
        fields["stdout"], fields["stderr"] = self._streams(row, index, attempt.status.attempt)
        settings = fields["settings"] = settings_of(row, attempt)
        if self.record.environment:
            fields["env"] = {**self._variables_for(settings), **fields.get("env", {})}
        return JobSpec(**fields)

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
