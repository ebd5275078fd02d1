"""Checks the specs that a caller gives, and turns them into the rows that a store keeps.

A stored spec is a row: a JSON object with those fields of the JobSpec that are set, and perhaps with these.

- `asked` is a hash of the row as the caller gave it, if something in it has been pinned since.
- `overrides` are the settings of its retries.
- `ran_with` are the settings of its present attempt, if an update has changed its requests since.
"""

import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..htcondor import ConfigurationError, JobSpec, overlaid, with_absolute_paths
from ..htcondor.core.commands import command_value
from ..htcondor.core.settings import canonical_key
from ..htcondor.core.spec import current_directory, normalized
from ..htcondor.core.values import excerpt, storable
from ..managers import ManagerInterface
from ..managers.shared_outputs import SharedOutputs

MAX_SUBJOBS = 1_000_000
MAX_SPEC_BYTES = 4 * 1024 * 1024
_ROWS_PER_CHECK = 1000

#: A spec, or just its command.
Spec = JobSpec | Sequence[str | os.PathLike[str]]
Work = Spec | Iterable[Spec]
Row = dict[str, Any]

encode_row = json.JSONEncoder(separators=(",", ":"), sort_keys=True, default=str).encode


def _row(spec: JobSpec) -> Row:
    row = {name: value for name, value in zip(JobSpec._fields, spec, strict=True) if value}
    if spec.settings:
        row["settings"] = storable(spec.settings)
    return row


def settings_of(row: Row) -> Mapping[str, Any]:
    """Return a subjob's own settings, with those of its retries laid over them."""
    settings: Mapping[str, Any] = row.get("settings", {})
    return overlaid(settings, row["overrides"]) if row.get("overrides") else settings


def setting_text(settings: Mapping[str, Any], command: str) -> str:
    """Return what the settings give a submit command, however its key is spelt."""
    values = [value for key, value in settings.items() if canonical_key(key) == command and value is not None]
    try:
        return command_value(command, values[-1]) if values else ""
    except ValueError:  # Another package's manager may give the key a meaning of its own.
        return ""


def row_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def check_size(subjobs: int) -> None:
    if subjobs > MAX_SUBJOBS:
        raise ConfigurationError(f"The job has more than the limit of {MAX_SUBJOBS:,} subjobs: split it")


def _subjobs(work: Work) -> Iterator[JobSpec]:
    if isinstance(work, str | bytes | os.PathLike | Mapping) or not isinstance(work, Iterable):
        raise ConfigurationError(f"Expected a command as a list of words, a JobSpec or a list of these, not {work!r}")
    items: Any = [work] if isinstance(work, JobSpec) else work
    if not isinstance(items, Sequence):  # It may never end.
        items = list(itertools.islice(items, MAX_SUBJOBS + 1))
    check_size(len(items))
    if not items:
        raise ConfigurationError("The job has no subjobs")
    for item in [items] if isinstance(items[0], str | bytes | os.PathLike) else items:
        yield item if isinstance(item, JobSpec) else JobSpec(item)


def pool_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the settings that choose a pool."""
    return with_absolute_paths({key: value for key, value in settings.items() if "htcondor_" in canonical_key(key)})


class Request:
    """What a caller asks to have run, checked and ready to store. Raises ConfigurationError."""

    def __init__(self, work: Work, manager: ManagerInterface) -> None:
        #: The JSON of each subjob's row.
        self.rows: list[str] = []
        self._pools: dict[str, dict[str, Any]] = {}
        #: The index of each subjob that has a label.
        self.labels: dict[str, int] = {}
        #: The directories in which the subjobs run.
        self.directories: set[str | None] = set()
        digest, cwd, subjobs = hashlib.sha256(ascii(manager.name).encode()), current_directory(), _subjobs(work)
        outputs = SharedOutputs()
        while asked := [normalized(spec, cwd) for spec in itertools.islice(subjobs, _ROWS_PER_CHECK)]:
            self.program = os.path.basename(asked[0].command[0])
            outputs.add(asked)
            self.directories.update(spec.cwd for spec in asked)
            for spec, pinned in zip(asked, manager.prepare(asked), strict=True):
                text = encode_row(_row(spec))
                # The digest is of what was asked, so that the same request from another shell is the same.
                digest.update(f"{text}\n".encode())
                pinned = self._with_pool_pinned(pinned) if pinned.settings else pinned
                self._add(text if pinned is spec else encode_row({**_row(pinned), "asked": row_hash(text)}), spec.label)
        self.digest = digest.hexdigest()

    @property
    def pools(self) -> list[dict[str, Any]]:
        return list({repr(pool): pool for pool in self._pools.values() if pool}.values())

    def _with_pool_pinned(self, spec: JobSpec) -> JobSpec:
        key = repr(spec.settings)
        if key not in self._pools:
            self._pools[key] = pool_settings(spec.settings)
        return spec._replace(settings={**spec.settings, **self._pools[key]}) if self._pools[key] else spec

    def _add(self, row: str, label: str | None) -> None:
        index = len(self.rows)
        if len(row) > MAX_SPEC_BYTES:
            raise ConfigurationError(f"Subjob {index} takes more than the limit of 4 MiB to describe")
        if label and self.labels.setdefault(label, index) != index:
            raise ConfigurationError(f"Subjobs {self.labels[label]} and {index} have one label, {excerpt(repr(label))}")
        self.rows.append(row)
