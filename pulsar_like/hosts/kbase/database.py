"""Wraps whichever database object a service has, as blocking collections with durable options."""

import asyncio
import concurrent.futures
import inspect
import logging
from collections.abc import Awaitable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import pymongo
from bson import CodecOptions
from pymongo.database import Database
from pymongo.errors import PyMongoError

from ...htcondor import ConfigurationError, Ledger, StoreError, retry_store
from ...stores.mongo_calls import DURABLE, Conditional, Document, translated, write_if
from .schema import Schema

log = logging.getLogger(__package__)
T = TypeVar("T")
#: In a thread that works for a coroutine, this holds the coroutine's loop.
LOOP: ContextVar[asyncio.AbstractEventLoop] = ContextVar("loop")


def on_loop(awaitable: Awaitable[T]) -> T:
    """From a worker thread, have the caller's loop await something."""

    async def wait() -> T:
        return await awaitable

    loop = LOOP.get(None)
    if loop is None:
        if inspect.iscoroutine(awaitable):
            awaitable.close()
        raise ConfigurationError("An asynchronous database or roll_up needs AsyncResolver")
    future = asyncio.run_coroutine_threadsafe(wait(), loop)
    while not concurrent.futures.wait([future], 1).done:
        if loop.is_closed():  # A longer wait would keep the process from exiting.
            raise StoreError("The event loop was closed")
    return future.result()


def connect(url: str) -> Database[Document]:
    """Open the database that a URL names. The caller closes its client."""
    try:
        return pymongo.MongoClient[Document](url, connect=False).get_default_database()
    except (PyMongoError, ValueError) as error:
        raise ConfigurationError(f"Expected a URL such as mongodb://host/database: {error}") from None


class _Bridge:
    """Lets a worker thread use a collection of AsyncMongoClient, which is bound to its loop."""

    def __init__(self, collection: Any) -> None:
        self._collection = collection

    def aggregate(self, pipeline: object) -> Any:
        return on_loop(on_loop(self._collection.aggregate(pipeline)).to_list(None))

    def bulk_write(self, requests: object, ordered: bool) -> Any:
        return on_loop(self._collection.bulk_write(requests, ordered=ordered))


#: A conditional update, and a sentence that says what it does.
Write = tuple[Conditional, str]


def report(sentence: str, dry_run: bool) -> None:
    """Log a change to the database or to a queue."""
    log.info("%s%s", "Dry run: " if dry_run else "", sentence)


class Collection:
    """Reads from the primary, makes conditional writes to a majority, and repeats each call until it is answered.

    Callers use KBase's names, which `schema` translates. With `dry_run`, writes are logged and not made.
    """

    def __init__(self, database: Any, name: str, schema: Schema, dry_run: bool) -> None:
        self.schema, self.dry_run = schema, dry_run
        # These objects answer any attribute with a collection, so only their types can be asked.
        makers = {kind.__module__.partition(".")[0] for kind in type(database).__mro__}
        if not makers & {"pymongo", "motor"} or not hasattr(type(database), "get_collection"):
            raise ConfigurationError(f"Expected a database of pymongo or motor, not {type(database).__name__}")
        database = database.delegate if "motor" in makers else database
        collection = database.get_collection(name, codec_options=CodecOptions(tz_aware=True), **DURABLE)
        self._collection: Any = collection if isinstance(database, Database) else _Bridge(collection)

    def read(self, match: Mapping[str, Any], *stages: Mapping[str, Any]) -> list[Document]:
        def read() -> list[Document]:
            with translated():
                pipeline = [{"$match": self.schema.filter(match)}, *map(self.schema.expression, stages)]
                return list(map(self.schema.document, self._collection.aggregate(pipeline)))

        return retry_store(read, Ledger.patience)

    def ids(self, match: Mapping[str, Any]) -> set[str]:
        """Return the job ids in the matching documents."""
        return {group["_id"] for group in self.read(match, {"$group": {"_id": "$id"}}) if isinstance(group["_id"], str)}

    def write(self, writes: Sequence[Write]) -> int:
        """Return how many writes matched. One whose first reply was lost does not match again, and is not counted."""
        matched = len(writes)
        if not self.dry_run:
            theirs = [(self.schema.filter(match), self.schema.expression(update)) for (match, update), _ in writes]
            matched = retry_store(lambda: write_if(self._collection, theirs), Ledger.patience)
        if matched:
            caveat = " (unless another writer came first)" if matched < len(writes) else ""
            for _, sentence in writes:
                report(sentence + caveat, self.dry_run)
        return matched

    def await_majority(self, job_id: str) -> None:
        """Wait until a majority has what was saved with w=1 a moment ago, by a write that changes nothing."""
        same = {self.schema.path("id"): job_id}
        if not self.dry_run:
            retry_store(lambda: write_if(self._collection, [(same, {"$set": same})]), Ledger.patience)
