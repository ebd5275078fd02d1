"""A job's specs on their way into the store, and out of it to a manager."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

from ..htcondor import Attempt, ConfigurationError, JobSpec, StoreError
from ..htcondor.core.destination import canonical_key, overlaid
from ..htcondor.core.retrying import retry_store
from ..htcondor.core.spec import current_directory, normalized
from ..managers import ManagerInterface
from ..stores.base import Chunk, JobRecord, Store

MAX_SUBJOBS = 1_000_000
MAX_SPEC_BYTES = 4 * 1024 * 1024
_CHUNK_SPECS = 1000

#: A spec, or just its command.
Subjob = JobSpec | Sequence[str | os.PathLike[str]]


def _plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else str(value)


_encoder = json.JSONEncoder(separators=(",", ":"), sort_keys=True, default=_plain)


def _encode(spec: JobSpec) -> str:
    return _encoder.encode({name: value for name, value in zip(JobSpec._fields, spec, strict=True) if value})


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


class Request:
    """What a caller asks to have run, checked and ready to store. Raises ConfigurationError."""

    def __init__(self, work: Subjob | Iterable[Subjob], manager: ManagerInterface) -> None:
        self.size = 0
        self.chunks: list[Chunk] = []
        self.own_streams = False
        self._pools: dict[str, dict[str, Any]] = {}
        digest, cwd, subjobs = hashlib.sha256(ascii(manager.name).encode()), current_directory(), _subjobs(work)
        while asked := [normalized(spec, cwd) for spec in itertools.islice(subjobs, _CHUNK_SPECS)]:
            self.program = os.path.basename(asked[0].command[0])
            lines = list(map(_encode, asked))
            # Taken before the manager pins anything, so that the same request from another shell is the same.
            digest.update("\n".join([*lines, ""]).encode())
            prepared = zip(asked, manager.prepare(asked), lines, strict=True)
            self._add([line if pinned is spec else _encode(pinned) for spec, pinned, line in prepared])
            self.own_streams |= any(spec.stdout or spec.stderr for spec in asked)
            for settings in {repr(spec.settings): spec.settings for spec in asked}.values():
                pool = {key: str(value) for key, value in settings.items() if "htcondor_" in canonical_key(key)}
                self._pools[repr(pool)] = pool
        self.digest = digest.hexdigest()

    @property
    def pools(self) -> list[dict[str, Any]]:
        return list(filter(None, self._pools.values()))

    def _add(self, lines: list[str]) -> None:
        if sum(map(len, lines)) <= MAX_SPEC_BYTES:
            self.chunks.append((self.size, f"[{','.join(lines)}]"))
            self.size += len(lines)
        elif len(lines) == 1:
            raise ConfigurationError(f"Subjob {self.size} takes more than the limit of 4 MiB to describe")
        else:
            self._add(lines[: len(lines) // 2])
            self._add(lines[len(lines) // 2 :])


class Specs:
    """A stored job's specs, read a chunk at a time."""

    def __init__(self, store: Store, record: JobRecord) -> None:
        self._store, self._record = store, record
        self._chunk: tuple[int, list[dict[str, Any]]] = (0, [])
        #: The stdout and stderr that subjobs have named themselves.
        self._streams: list[tuple[str | None, str | None]] = []
        if record.own_streams:
            self._streams = [(data.get("stdout"), data.get("stderr")) for data in map(self._data, range(record.size))]

    def keep(self, chunk: Chunk) -> tuple[int, list[dict[str, Any]]]:
        kept = self._chunk = chunk[0], json.loads(chunk[1])
        return kept

    def _data(self, index: int) -> dict[str, Any]:
        first, specs = self._chunk
        try:
            if not first <= index < first + len(specs):
                stored = retry_store(lambda: self._store.chunk(self._record.uid, index), self._store.patience)
                first, specs = self.keep(stored or (0, "[]"))
            return specs[index - first]
        except (ValueError, LookupError):
            raise StoreError(f"{self._store.label} has lost the description of {self._record.name!r}") from None

    def streams(self, index: int, attempt: int) -> tuple[str, str]:
        """The paths of stdout and stderr. By default each attempt has its own."""
        stem = f"{self._record.directory}/{index}" + (f".{attempt}" if attempt > 1 else "")
        stdout, stderr = self._streams[index] if self._streams else (None, None)
        return stdout or f"{stem}.out", stderr or f"{stem}.err"

    def for_attempt(self, index: int, attempt: Attempt) -> JobSpec:
        data = {"log": self._record.directory, **self._data(index)}
        data["stdout"], data["stderr"] = self.streams(index, attempt.status.attempt)
        if attempt.notes and attempt.notes.get("settings"):
            data["settings"] = overlaid(data.get("settings", {}), attempt.notes["settings"])
        return JobSpec(**data)

    def release(self) -> None:
        self._chunk = (0, [])
