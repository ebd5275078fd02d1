"""Divides a job's rows into the chunks that a store keeps, and reads them back.

A chunk is stored at the index of its first row. A large job also has chunks at negative positions, so that one row can
be found without reading the others. The chunk at -1 has the runs of its keys and the number of its label buckets. The
buckets follow from -2 downwards, and each lists the hashes of its labels with their indices.
"""

import contextlib
import itertools
import json
import math
import zlib
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..stores.base import DamagedRecord
from ..stores.records import Chunk, JobRecord
from . import specs
from .keys import Keys, Run, runs_of
from .packing import pack, unpack
from .specs import Row, encode_row

#: A job with more subjobs than this is large. A client reads only those of its rows and attempts that it needs.
LARGE = 1000
_MOST_CHUNKS_KEPT = 10
_CONTENTS, _FIRST_BUCKET = -1, -2
# JSON has no line break inside a value, so a chunk can be split at this without being parsed.
_BETWEEN_ROWS = ",\n"
# This takes half the time of json.loads, which also looks for spaces around the value.
_decode_row = json.JSONDecoder().raw_decode


def is_large(record: JobRecord) -> bool:
    return record.size > LARGE


def _hash(label: str) -> int:
    return zlib.crc32(label.encode(errors="surrogatepass"))


def chunks_of(rows: Sequence[str], labels: Mapping[str, int], runs: Sequence[Run] = ()) -> list[Chunk]:
    """Return chunks that are small enough for any store. `runs` are the keys of a job that has been updated."""
    starts, size = [0], 0
    for index, row in enumerate(rows):
        size += len(row)
        if index > starts[-1] and (size > specs.MAX_SPEC_BYTES or index - starts[-1] >= specs.CHUNK_ROWS):
            starts.append(index)
            size = len(row)
    spans = itertools.pairwise([*starts, len(rows)])
    chunks = [(start, f"[{_BETWEEN_ROWS.join(rows[start:end])}]") for start, end in spans]
    if len(rows) > LARGE:
        buckets = [array("L") for _ in range(math.ceil(len(labels) / specs.CHUNK_ROWS))]
        for label, index in labels.items():
            hashed = _hash(label)
            buckets[hashed % len(buckets)].extend((hashed, index))
        chunks.append((_CONTENTS, encode_row({"buckets": len(buckets), "runs": pack(encode_row(runs).encode())})))
        chunks += [(_FIRST_BUCKET - number, encode_row(bucket.tolist())) for number, bucket in enumerate(buckets)]
    return chunks


class StoredSpecs:
    """The rows of one generation of a job. They stay in memory as text, which is a tenth of their parsed size.

    `read` is a store's `chunk`. Unless all the rows are given or `read_all` has been called, chunks are read as they
    are needed. That raises DamagedRecord also if an update has deleted them.
    """

    def __init__(
        self, read: Callable[[str, int], Chunk | None], store: str, record: JobRecord, rows: Sequence[str] | None = None
    ) -> None:
        self._read, self._key, self._size = read, record.specs_key(), record.size
        self._lost = f"{store} is damaged: it has lost the description of {record.name!r}"
        self._rows = rows
        self._chunks: list[tuple[int, list[str]]] = []
        self._contents: dict[str, Any] | None = None
        self._last_bucket: dict[int, list[int]] = {}
        self._index_of_label: dict[str, int] | None = None

    def __len__(self) -> int:
        return self._size if self._rows is None else len(self._rows)

    def read_all(self) -> "StoredSpecs":
        """Read the rows up to the first chunk that is missing or damaged, and keep them."""
        if self._rows is None:
            rows: list[str] = []
            while len(rows) < self._size and (found := self._chunk(len(rows))):
                rows += found[1]
            self._rows, self._chunks = rows, []
        return self

    def _chunk(self, index: int) -> tuple[int, list[str]] | None:
        """Read the chunk that has this row, and return the index of its first row and all its rows."""
        first, text = self._read(self._key, index) or (-1, "")
        try:
            # Format 1 has no line breaks between its rows.
            rows = text[1:-1].split(_BETWEEN_ROWS) if _BETWEEN_ROWS in text else list(map(encode_row, json.loads(text)))
        except (ValueError, TypeError):
            return None
        return (first, rows) if 0 <= first <= index < first + len(rows) else None

    def _text(self, index: int) -> str:
        if self._rows is not None:
            return self._rows[index]
        for first, rows in self._chunks:
            if first <= index < first + len(rows):
                return rows[index - first]
        if not (found := self._chunk(index)):
            raise DamagedRecord(self._lost)
        self._chunks = [found, *self._chunks][:_MOST_CHUNKS_KEPT]
        first, rows = found
        return rows[index - first]

    def row(self, index: int) -> Row:
        try:
            row: Row = _decode_row(self._text(index))[0]
            if row["command"]:
                return row
        except (ValueError, LookupError, TypeError):
            pass
        raise DamagedRecord(self._lost)

    @contextlib.contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError):
            raise DamagedRecord(self._lost) from None

    def _json_at(self, position: int) -> Any:
        first, text = self._read(self._key, position) or (0, "")
        return json.loads(text) if first == position else None

    def _listed(self) -> dict[str, Any]:
        """Return the chunk at -1. It is empty if the rows are in memory, or if format 1 stored them."""
        if self._contents is None and self._rows is None:
            self._contents = self._json_at(_CONTENTS)
        return self._contents or {} if self._rows is None else {}

    def all_keys(self, size: int) -> Iterator[str]:
        return (self.row(index).get("key", str(index)) for index in range(size))

    def keys(self) -> Keys:
        """Return the keys of a job that has been updated."""
        with self._parsing():
            if listed := self._listed():
                return Keys([Run(*run) for run in json.loads(unpack(listed["runs"]))])
            return Keys(runs_of(self.all_keys(self._size)))

    def index_of(self, label: str) -> int | None:
        if not label:
            return None
        if self._index_of_label is None:
            with self._parsing():
                if listed := self._listed():
                    return self._index_in_bucket(label, listed["buckets"]) if listed["buckets"] else None
            if self._rows is None:
                first, text = self._read(self._key, 0) or (-1, "")
                if first != 0:
                    raise DamagedRecord(self._lost)
                if _BETWEEN_ROWS not in text:
                    return None  # Format 1 has no labels.
            self._index_of_label = {self.row(index).get("label", ""): index for index in range(len(self))}
        return self._index_of_label.get(label)

    def _index_in_bucket(self, label: str, buckets: int) -> int | None:
        hashed = _hash(label)
        position = _FIRST_BUCKET - hashed % buckets
        if position not in self._last_bucket:
            self._last_bucket = {position: self._json_at(position)}
        numbers = iter(self._last_bucket[position])
        alike = (index for other, index in zip(numbers, numbers, strict=True) if other == hashed)
        return next((index for index in alike if self.row(index).get("label") == label), None)
