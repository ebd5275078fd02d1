"""Checks the specs that a caller gives, and turns them into the rows that a store keeps.

A stored spec is a row: a JSON object with those fields of the JobSpec that are set, and perhaps with these.

- `asked` is a hash of the row as the caller gave it, if something in it has been pinned since.
- `key` ends the subjob's id in the ledger, if that is not its index. keys.py explains it.
- `overrides` are the settings of retries that came before the row was replaced.
"""

import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

from ..htcondor import ConfigurationError, JobSpec
from ..htcondor.core.settings import canonical_key, with_absolute_paths
from ..htcondor.core.spec import current_directory, normalized
from ..htcondor.core.values import excerpt, storable
from ..managers import ManagerInterface
from ..managers.shared_outputs import SharedOutputs

MAX_SUBJOBS = 1_000_000
MAX_SPEC_BYTES = 4 * 1024 * 1024
CHUNK_ROWS = 1000

#: A spec, or just its command.
Subjob = JobSpec | Sequence[str | os.PathLike[str]]
Row = dict[str, Any]

encode_row = json.JSONEncoder(separators=(",", ":"), sort_keys=True, default=str).encode


def _row(spec: JobSpec) -> Row:
    row = {name: value for name, value in zip(JobSpec._fields, spec, strict=True) if value}
    if spec.settings:
        row["settings"] = storable(spec.settings)
    return row


def row_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def check_size(subjobs: int) -> None:
    if subjobs > MAX_SUBJOBS:
        raise ConfigurationError(f"The job has more than the limit of {MAX_SUBJOBS:,} subjobs: split it")


def _subjobs(work: Subjob | Iterable[Subjob]) -> Iterator[JobSpec]:
    if isinstance(work, str | bytes | os.PathLike | Mapping) or not isinstance(work, Iterable):
        raise ConfigurationError(f"Expected a command as a list of words, a JobSpec or a list of these, not {work!r}")
    check_size(len(work) if isinstance(work, Sized) else 0)
    items: Iterator[Any] = iter([work] if isinstance(work, JobSpec) else work)
    first = list(itertools.islice(items, 1))
    if not first:
        raise ConfigurationError("The job has no subjobs")
    one_command = isinstance(first[0], str | bytes | os.PathLike)
    for count, item in enumerate([[*first, *items]] if one_command else itertools.chain(first, items), 1):
        check_size(count)
        yield item if isinstance(item, JobSpec) else JobSpec(item)


def pool_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the settings that choose a pool."""
    return with_absolute_paths({key: value for key, value in settings.items() if "htcondor_" in canonical_key(key)})


class Request:
    """What a caller asks to have run, checked and ready to store. Raises ConfigurationError."""

    def __init__(self, work: Subjob | Iterable[Subjob], manager: ManagerInterface) -> None:
        #: The JSON of each subjob's row.
        self.rows: list[str] = []
        self._pools: dict[str, dict[str, Any]] = {}
        #: The index of each subjob that has a label.
        self.labels: dict[str, int] = {}
        digest, cwd, subjobs = hashlib.sha256(ascii(manager.name).encode()), current_directory(), _subjobs(work)
        outputs = SharedOutputs()
        while asked := [normalized(spec, cwd) for spec in itertools.islice(subjobs, CHUNK_ROWS)]:
            self.program = os.path.basename(asked[0].command[0])
            outputs.add(asked)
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
