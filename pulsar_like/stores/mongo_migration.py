"""Moves a MongoDB store of format 1 or 2 to format 3. Any client can repeat or finish any step of it.

Each old collection is renamed, and a view that fails on every use takes its name. So a client of the earlier release
that still has the store open can neither write to it nor take it for empty.
"""

import os
import re
from collections.abc import Iterable, Iterator

from pymongo.collection import Collection
from pymongo.database import Database
from pymongo.errors import OperationFailure

from .migration import OldStore
from .mongo_calls import Document

_NO_SUCH_COLLECTION, _NAME_IS_TAKEN = 26, 48
# The jobs go first, because an old client reads its job before each batch that it sends.
_OLD = ("pulsar_like_jobs", "pulsar_like_attempts", "pulsar_like_specs")
_FAILING = [{"$replaceWith": {"_id": {"$toInt": {"$concat": ["This store has been upgraded to a newer ", "$_id"]}}}}]


def set_aside(db: Database[Document]) -> OldStore:
    """Put the old collections out of old clients' reach, and return a reader of them."""
    for name in _OLD:
        # An old client can make the collection anew between the two steps, so several may be set aside.
        while not db.list_collection_names(filter={"name": name, "type": "view"}):
            try:
                if db.list_collection_names(filter={"name": name, "type": "collection"}):
                    db[name].rename(f"{name}_old_{len(_set_aside(db, name))}_{os.urandom(4).hex()}")
                db.command("create", name, viewOn="pulsar_like_store", pipeline=_FAILING)
            except OperationFailure as error:
                is_fenced = db.list_collection_names(filter={"name": name, "type": "view"})
                if error.code not in (_NO_SUCH_COLLECTION, _NAME_IS_TAKEN) and not is_fenced:
                    raise
    jobs, attempts, specs = (_set_aside(db, name) for name in _OLD)

    def chunks(key: str) -> Iterable[str]:
        found = sorted(_find(specs, {"uid": key, "first": {"$gte": 0}}), key=lambda chunk: chunk["first"])
        inline = (job["specs"] for job in _find(jobs, {"uid": key, "specs": {"$exists": True}}))
        return [chunk["data"] for chunk in found if "data" in chunk] or inline

    def attempts_between(low: str, high: str) -> Iterable[tuple[str, str]]:
        return [(found["_id"], found.get("data", "")) for found in _find(attempts, {"_id": {"$gte": low, "$lt": high}})]

    return OldStore(
        [(job["_id"], job.get("uid", ""), job.get("data", "")) for job in _find(jobs, {})],
        chunks,
        attempts_between,
        (found["_id"] for found in _find(attempts, {}, {"_id": 1})),
    )


def drop_old_collections(db: Database[Document]) -> None:
    for name in _OLD:
        for collection in _set_aside(db, name):
            collection.drop()


def _set_aside(db: Database[Document], name: str) -> list[Collection[Document]]:
    return [db[old] for old in sorted(db.list_collection_names(filter={"name": re.compile(f"^{name}_old_")}))]


def _find(collections: list[Collection[Document]], *query: Document) -> Iterator[Document]:
    for collection in collections:
        yield from collection.find(*query)
