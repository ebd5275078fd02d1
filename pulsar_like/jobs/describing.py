"""Turns a subjob's row into the Result that a caller gets, and into the JobSpec that a manager gets."""

import functools
import math
import operator
import re
from collections.abc import Mapping
from typing import Any

from ..htcondor import CANCELLED, Attempt, ConfigurationError, Destination, JobSpec, JobStatus, overlaid
from ..htcondor.core.attempt import INTERRUPTION
from ..htcondor.core.mistakes import already_accepted
from ..htcondor.core.settings import canonical_key
from ..stores import JobRecord, Subjob, stages
from .earlier_outputs import set_aside_in
from .environment import picked_variables
from .overview import state_of
from .results import WAITING, Requested, Result
from .specs import Row, setting_text, settings_of

#: A job of more subjobs than this has a subdirectory for the files of each thousand.
MOST_FLAT = 10_000
PER_DIRECTORY = 1000
_REQUESTS = ("request_cpus", "request_memory", "request_walltime", "request_disk")
_FORMATTED_CLUSTER = re.compile(r"\$INT\((?i:cluster(id)?)(,(?P<format>[^%)]*%0?\d{0,2}(\.\d\d?)?[dixX][^%)]*))?\)")
# A Result is made without keywords, which are slow in a report of many thousands.
_status_fields = operator.attrgetter(*(name for name in JobStatus._fields if name != "failure_detail"))


def directory_of(record: JobRecord, number: int) -> str:
    """Return where a subjob's output and event log go. It never changes."""
    if number < record.flat_outputs:
        return record.directory
    return f"{record.directory}/{number - number % PER_DIRECTORY}"


def stem_of(record: JobRecord, number: int) -> str:
    """Return the path of a subjob's files in the job's directory, without an ending."""
    return f"{directory_of(record, number)}/{number}"


def shown_attempt(subjob: Subjob) -> Attempt:
    """Return a subjob's attempt, or the one that is to follow it if it has been replaced."""
    return (subjob.with_successor() if subjob.stage == stages.REPLACED else subjob).attempt()


class RowDescriber:
    """It describes the subjobs of one job, and works out only once what they have in common."""

    def __init__(self, record: JobRecord, waiting_message: str = "") -> None:
        self._record, self._waiting_message = record, waiting_message
        self._needs: dict[str, tuple[Requested, str | None]] = {}
        self._variables: dict[str, Mapping[str, str]] = {}
        #: This returns an equal word that it has seen lately, so that the results share their commands' common words.
        self._shared_word = functools.lru_cache(256)(str)

    def result(self, subjob: Subjob, status: JobStatus | None = None) -> Result:
        """Describe a subjob as it is now, or with the status of one of its attempts."""
        record, attempt, row = self._record, shown_attempt(subjob), subjob.fields()
        if status is None:
            status = attempt.status
            if state_of(record, subjob.stage) == WAITING and status.state != CANCELLED:
                status = JobStatus(WAITING, message=self._waiting_message, attempt=status.attempt)
            elif subjob.stage == stages.UNTOUCHED and record.interrupted:
                status = INTERRUPTION
        stdout, stderr = self._streams(row, subjob.number, status.attempt)
        if "submit_commands" in row and status.external_id:
            stdout, stderr = _with_ids(stdout, status.external_id), _with_ids(stderr, status.external_id)
        command = list(map(self._shared_word, row["command"]))
        settings = row["ran_with"] if "ran_with" in row else settings_of(row)
        earlier = attempt.earlier[: status.attempt - 1]
        requested, image = self._requests_and_image(settings)
        set_aside = set_aside_in(stem_of(record, subjob.number), status.attempt) if earlier else None
        origin = (self._shared_word(row["cwd"]), row.get("inputs", ()), row.get("outputs", ()), image)
        details = (stdout, stderr, earlier, row.get("label"), command, requested, set_aside, *origin)
        last = (status.failure_detail, subjob.key)
        return Result._make((record.name, subjob.position, *_status_fields(status), *details, *last))

    def spec(self, subjob: Subjob) -> JobSpec:
        """Return what the manager is to run for a subjob's present attempt."""
        row, number = subjob.fields(), subjob.number
        fields = {name: row[name] for name in row.keys() & JobSpec._fields}
        fields.setdefault("log", directory_of(self._record, number))
        fields["stdout"], fields["stderr"] = self._streams(row, number, subjob.attempt_number())
        fields["settings"] = settings_of(row)
        if self._record.environment:
            fields["env"] = {**self._variables_for(fields["settings"]), **fields.get("env", {})}
        return JobSpec(**{**fields, "settings": already_accepted(fields["settings"])})

    def _streams(self, row: Row, number: int, attempt: int) -> tuple[str, str]:
        """Return the paths of stdout and stderr. By default each attempt has its own."""
        stem = stem_of(self._record, number)
        if attempt > 1:
            stem += f".{attempt}"
        return row.get("stdout") or f"{stem}.out", row.get("stderr") or f"{stem}.err"

    def _requests_and_image(self, settings: Mapping[str, Any]) -> tuple[Requested, str | None]:
        key, of_manager = repr(settings), self._record.manager["settings"]
        if key not in self._needs:
            image = setting_text(overlaid(of_manager, settings), "container_image")
            self._needs[key] = _requested(of_manager, settings), image or None
        return self._needs[key]

    def _variables_for(self, settings: Mapping[str, Any]) -> Mapping[str, str]:
        key, record = repr(settings), self._record
        if key not in self._variables:
            self._variables[key] = picked_variables(record.manager["settings"], settings, record.environment or {})
        return self._variables[key]


def _with_ids(path: str, external_id: str) -> str:
    """Fill in the macros of a submit file's path that stand for the id which HTCondor gave to the proc."""
    cluster = int(external_id.partition(".")[0])
    path = re.sub(r"(?i)\$\(cluster(id)?\)", str(cluster), re.sub(r"(?i)\$\(jobid\)", external_id, path))
    return _FORMATTED_CLUSTER.sub(lambda macro: (macro["format"] or "%d") % cluster, path)


def with_batch_name(specs: dict[str, JobSpec], name: str, destination: object) -> dict[str, JobSpec]:
    """Have condor_q show these subjobs under the job's name, unless their settings give another."""
    if not isinstance(destination, Destination) or _has_batch_name(destination.commands):
        return specs
    # HTCondor would read these characters as a macro, an escape or the end of the text.
    setting = {"batch_name": re.sub(r"""[$\\"']""", "_", name)}
    return {
        job_id: spec if _has_batch_name(spec.settings) else spec._replace(settings={**spec.settings, **setting})
        for job_id, spec in specs.items()
    }


def _has_batch_name(settings: Mapping[str, Any]) -> bool:
    return any(canonical_key(key).lower() in ("batch_name", "+jobbatchname") for key in settings)


def _requested(*layers: Mapping[str, Any]) -> Requested:
    try:
        asked = Destination(*({k: v for k, v in layer.items() if canonical_key(k) in _REQUESTS} for layer in layers))
    except ConfigurationError:  # Another package's manager may give these keys a meaning of its own.
        return Requested()
    values = (str(asked[key]) for key in _REQUESTS)
    cpus, memory, walltime, disk_kib = (int(value) or None if value.isdigit() else None for value in values)
    return Requested(cpus, memory, walltime, disk_kib and math.ceil(disk_kib / 1024))
