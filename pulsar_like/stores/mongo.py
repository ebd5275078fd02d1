"""A store in MongoDB, which processes on several machines can share. Its collections are named pulsar_like_*."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any

from bson.codec_options import CodecOptions
from pymongo import MongoClient
from pymongo.database import Database
from pymongo.errors import PyMongoError

from ..htcondor import ConfigurationError
from ..htcondor.ledger import Change, answered, encode
from .base import LITTER_SECONDS, Chunk, JobRecord, Store, id_range
from .mongo_calls import DURABLE, Document, translated, write_if

FORMAT_VERSION = 1
_IDS_PER_CALL = 2000
# A write can be read only some time after it was stamped: a moment as a rule, but far longer across a failover.
_NEAR, _FAR, _FAR_EVERY = timedelta(seconds=2), timedelta(minutes=5), timedelta(seconds=15)
_TIMEOUTS = {"serverSelectionTimeoutMS": 5_000, "socketTimeoutMS": 45_000}


def _connect(url: str) -> Database[Document]:
    timeouts: dict[str, Any] = {name: ms for name, ms in _TIMEOUTS.items() if name.lower() not in url.lower()}
    try:
        return MongoClient[Document](url, **timeouts).get_default_database("pulsar_like")
    except (PyMongoError, ValueError) as error:
        # With an unescaped / or ? in the password, pymongo takes a piece of it for the port or an option.
        why = "percent-encode its user name and password, and check its options" if "@" in url else error
        raise ConfigurationError(f"The MongoDB URL is not usable: {why}") from None


class MongoStore(Store):
    """In the database of a URL, or in the caller's own database object, whose client is then left open."""

    def __init__(self, where: Any) -> None:
        self._own_client = isinstance(where, str)
        if type(where).__module__.startswith("motor"):
            where = where.delegate
        database = _connect(where) if self._own_client else where
        if not isinstance(database, Database):
            raise ConfigurationError(f"store: expected a path, a URL or a pymongo Database, not {type(where).__name__}")
        self._db: Database[Document] = database.with_options(CodecOptions(), **DURABLE)
        self.label = f"The store in the MongoDB database {database.name.rpartition('@')[2]}"
        self._jobs, self._specs = self._db.pulsar_like_jobs, self._db.pulsar_like_specs
        self._attempts, self._clients = self._db.pulsar_like_attempts, self._db.pulsar_like_clients
        try:
            answered(self._open, 5)
        except BaseException:
            self.close()
            raise

    def _open(self) -> None:
        about = self._db.pulsar_like_store
        with translated():
            found = about.find_one({"_id": "format"})
            if found is None:
                self._attempts.create_index([("written", 1), ("revision", 1), ("_id", 1)])
                self._jobs.create_index("claimed")
                self._specs.create_index([("uid", 1), ("first", 1)], unique=True)
                write_if(about, [({"_id": "format"}, {"$setOnInsert": {"version": FORMAT_VERSION}})], upsert=True)
                found = about.find_one({"_id": "format"}) or {}
            self._check_version(found.get("version"), FORMAT_VERSION)
            # A restored dump has new collection ids, so a copy cannot take the original's clusters for its own.
            listed = self._db.list_collections(filter={"name": about.name}).next()
        self.owner = hashlib.sha256(bytes(listed["info"]["uuid"])).hexdigest()[:24]

    def _now(self) -> datetime:
        now: datetime = self._db.command("hello")["localTime"]
        return now

    def _records(self, job_ids: Sequence[str]) -> Iterator[tuple[str, int, str]]:
        with translated():
            for start in range(0, len(job_ids), _IDS_PER_CALL):
                wanted = {"_id": {"$in": list(job_ids[start : start + _IDS_PER_CALL])}}
                for found in self._attempts.find(wanted, {"revision": 1, "data": 1}, batch_size=_IDS_PER_CALL):
                    yield found["_id"], found.get("revision", 0), found.get("data", "")

    def write(self, changes: Sequence[Change]) -> bool:
        made = 0
        for start, absent in itertools.product(range(0, len(changes), _IDS_PER_CALL), (True, False)):
            writes = [
                (
                    {"_id": old.job_id, "revision": old.revision, "tag": old.tag},
                    {
                        "$set": {"revision": new.revision, "tag": new.tag, "settled": new.settled, "data": encode(new)},
                        "$currentDate": {"written": True},
                    },
                )
                for old, new in changes[start : start + _IDS_PER_CALL]
                if (old.revision == 0) == absent
            ]
            made += write_if(self._attempts, writes, upsert=absent)
        return made == len(changes)

    def unsettled(self) -> list[str]:
        with translated():
            return [document["_id"] for document in self._attempts.find({"settled": False}, {"_id": 1})]

    def changes(self, cursor: tuple[datetime, datetime] | None) -> tuple[dict[str, int], tuple[datetime, datetime]]:
        with translated():
            now = self._now()
            if cursor is None:
                return {}, (now, now)
            last, last_far = cursor
            far = abs(now - last_far) > _FAR_EVERY
            since = last_far - _FAR if far else last - _NEAR
            found = self._attempts.find({"written": {"$gte": since}}, {"revision": 1}, batch_size=_IDS_PER_CALL)
            return {document["_id"]: document["revision"] for document in found}, (now, now if far else last_far)

    @staticmethod
    def _fields(record: JobRecord) -> Document:
        return {"uid": record.uid, "revision": record.revision, "claimed": record.claimed, "data": record.encode()}

    def add_job(self, record: JobRecord, chunks: Sequence[Chunk]) -> JobRecord:
        # The specs go first, under the fresh uid, so that a job that can be seen is whole.
        stamp = {"$currentDate": {"written": True}}
        specs = [({"uid": record.uid, "first": first}, {"$set": {"data": data}, **stamp}) for first, data in chunks]
        write_if(self._specs, specs, upsert=True)
        stored = None
        while stored is None:
            write_if(self._jobs, [({"_id": record.name}, {"$setOnInsert": self._fields(record)})], upsert=True)
            stored = self.job(record.name)
        if stored.uid != record.uid:
            self._delete_parts(record.uid)
        return stored

    def _find_jobs(self, wanted: Document) -> list[JobRecord]:
        with translated():
            return [self._decoded(JobRecord.decode, document.get("data")) for document in self._jobs.find(wanted)]

    def job(self, name: str) -> JobRecord | None:
        return next(iter(self._find_jobs({"_id": {"$eq": name}})), None)

    def jobs(self, claimed_only: bool = False) -> list[JobRecord]:
        return self._find_jobs({"claimed": True} if claimed_only else {})

    def update_job(self, record: JobRecord) -> bool:
        unchanged = {"_id": record.name, "uid": record.uid, "revision": record.revision - 1}
        return write_if(self._jobs, [(unchanged, {"$set": self._fields(record)})]) == 1

    def delete_job(self, record: JobRecord) -> None:
        with translated():
            self._jobs.delete_one({"_id": record.name, "uid": record.uid})
        self._delete_parts(record.uid)

    def _delete_parts(self, uid: str) -> None:
        low, high = id_range(uid)
        with translated():
            self._attempts.delete_many({"_id": {"$gte": low, "$lt": high}})
            self._specs.delete_many({"uid": uid})  # Last, as `prune` finds litter by them.

    def chunk(self, uid: str, index: int) -> Chunk | None:
        with translated():
            found = self._specs.find_one({"uid": uid, "first": {"$lte": index}}, sort=[("first", -1)])
        return (found["first"], found.get("data", "")) if found else None

    def beat(self, client: str, alive: bool = True) -> None:
        if alive:
            write_if(self._clients, [({"_id": client}, {"$currentDate": {"beat": True}})], upsert=True)
        else:
            with translated():
                self._clients.delete_one({"_id": client})

    def silence(self, client: str) -> float | None:
        with translated():
            found = self._clients.find_one({"_id": client})
            return (self._now() - found["beat"]).total_seconds() if found else None

    def prune(self) -> None:
        with translated():
            old = {"$lt": self._now() - timedelta(seconds=LITTER_SECONDS)}
            self._clients.delete_many({"beat": old})
            parts = {document["uid"] for document in self._specs.find({"written": old}, {"uid": 1})}
            for uid in parts - {document["uid"] for document in self._jobs.find({}, {"uid": 1})}:
                self._delete_parts(uid)

    def close(self) -> None:
        if self._own_client:
            self._db.client.close()
