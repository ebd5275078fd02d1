"""Talking to MongoDB so that a failover or a lost reply loses nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pymongo import InsertOne, ReadPreference, UpdateMany, UpdateOne, WriteConcern
from pymongo.collection import Collection
from pymongo.errors import BulkWriteError, ConnectionFailure, OperationFailure, PyMongoError, WriteConcernError
from pymongo.read_concern import ReadConcern

from ..htcondor import StoreError, StoreUnavailable

Document = dict[str, Any]
#: A filter, and the update or pipeline to apply if it matches.
Conditional = tuple[Mapping[str, Any], Mapping[str, Any] | Sequence[Mapping[str, Any]]]

#: Whatever is acknowledged or read under these arguments of `with_options` survives a failover.
DURABLE: dict[str, Any] = {
    "write_concern": WriteConcern("majority", wtimeout=30_000, j=True),
    "read_concern": ReadConcern("majority"),
    "read_preference": ReadPreference.PRIMARY,
}
_DUPLICATE_KEY = 11000
# The server's codes for: unreachable, timed out, write conflict, shutting down, stepping down, no majority yet.
_PASSING = frozenset((6, 7, 43, 50, 64, 89, 91, 112, 134, 175, 189, 262, 9001, 10107, 11600, 11602, 13435, 13436))


@contextlib.contextmanager
def translated() -> Iterator[None]:
    """Raise pymongo's errors as StoreUnavailable where the call can be repeated, and as StoreError otherwise."""
    try:
        yield
    except PyMongoError as error:
        passing, text = isinstance(error, ConnectionFailure | WriteConcernError) or error.timeout, str(error)
        if isinstance(error, BulkWriteError):  # Its own text quotes the documents.
            faults = [*error.details["writeErrors"], *error.details["writeConcernErrors"]]
            passing = all(fault["code"] in (_DUPLICATE_KEY, *_PASSING) for fault in error.details["writeErrors"])
            text = faults[0]["errmsg"]
        elif isinstance(error, OperationFailure):
            passing, text = passing or error.code in _PASSING, text.partition(", full error")[0]
        text = text.partition(" (configured timeouts")[0].partition(", Topology Description")[0]
        if passing:
            raise StoreUnavailable(f"MongoDB did not answer: {text}") from None
        raise StoreError(f"MongoDB refused: {text}") from None


def write_if(collection: Collection[Document], writes: Sequence[Conditional], upsert: bool = False) -> int:
    """Make each update whose filter matches, and return how many did.

    After StoreUnavailable any of them may have been made, or may still be. Repeat the call: a read can miss it.
    With `upsert` a filter that matches nothing inserts, unless that would duplicate a unique key.
    """
    return _bulk(collection, [UpdateOne(*write, upsert=upsert) for write in writes])


def write_all_if(collection: Collection[Document], writes: Sequence[Conditional]) -> int:
    """Update every document that a filter matches, as `write_if` does one, and return how many that was."""
    return _bulk(collection, [UpdateMany(*write) for write in writes])


def insert_new(collection: Collection[Document], documents: Sequence[Document]) -> int:
    """Insert those that duplicate no unique key, and return how many that was. It too can be repeated."""
    return _bulk(collection, [InsertOne(document) for document in documents])


def _bulk(collection: Collection[Document], operations: Sequence[Any]) -> int:
    if not operations:
        return 0
    with translated():
        try:
            done: Mapping[str, Any] = collection.bulk_write(operations, ordered=False).bulk_api_result
        except BulkWriteError as error:
            done = error.details
            if done["writeConcernErrors"] or any(fault["code"] != _DUPLICATE_KEY for fault in done["writeErrors"]):
                raise
    return int(done["nMatched"] + done["nUpserted"] + done["nInserted"])
