"""A store in MongoDB, which processes on several machines can share. Its collections are named pulsar_like_*."""

import hashlib
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any

from bson.codec_options import CodecOptions
from pymongo import MongoClient
from pymongo.database import Database
from pymongo.errors import OperationFailure, PyMongoError

from ..htcondor import Attempt, ConfigurationError
from ..htcondor.core.group_commit import GroupCommit
from ..htcondor.core.retrying import retry_store
from ..htcondor.ledger.base import Change
from ..htcondor.ledger.encoding import encode
from .base import FORMAT_VERSION, LITTER_SECONDS, Damaged, Store, id_range
from .mongo_calls import DURABLE, Conditional, Document, insert_new, translated, write_if
from .records import Chunk, JobRecord

_IDS_PER_CALL = 2000
_MANY, _MOST_BYTES = 10, 8_000_000
_BY_MARK = [("summarized", 1), ("_id", 1)]
# Specs of up to this many characters are kept in their job's own document, which saves a wait for the journal.
_LONGEST_INLINE_SPECS = 4000
_PAST_EVERY_INDEX = 2**62
_STAMP = {"$currentDate": {"written": True}}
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
    """The store is in the database of a URL, or in the caller's own database object, whose client is left open."""

    def __init__(self, where: Any) -> None:
        self._own_client = isinstance(where, str)
        self.address = where if self._own_client else None
        if type(where).__module__.startswith("motor"):
            where = where.delegate
        database = _connect(where) if self._own_client else where
        if not isinstance(database, Database):
            raise ConfigurationError(f"store: expected a path, a URL or a pymongo Database, not {type(where).__name__}")
        self._db: Database[Document] = database.with_options(CodecOptions(), **DURABLE)
        self.label = f"The store in the MongoDB database {database.name.rpartition('@')[2]}"
        self._jobs, self._specs = self._db.pulsar_like_jobs, self._db.pulsar_like_specs
        self._attempts, self._clients = self._db.pulsar_like_attempts, self._db.pulsar_like_clients
        self._inserts, self._updates = GroupCommit(self._insert_jobs), GroupCommit(self._update_jobs)
        try:
            retry_store(self._open, 5)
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
            self._check_version(found.get("version"))
            if found["version"] < FORMAT_VERSION or not found.get("marks"):
                self._attempts.create_index(_BY_MARK)
                self._jobs.create_index("uid")
                write_if(about, [({"_id": "format"}, {"$max": {"version": FORMAT_VERSION}, "$set": {"marks": True}})])
            # A restored dump has new collection ids, so a copy cannot take the original's clusters for its own.
            listed = self._db.list_collections(filter={"name": about.name}).next()
        self.owner = hashlib.sha256(bytes(listed["info"]["uuid"])).hexdigest()[:24]

    def _now(self) -> datetime:
        now: datetime = self._db.command("hello")["localTime"]
        return now

    def _attempt_rows(self, job_ids: Sequence[str]) -> Iterator[tuple[str, int, str]]:
        with translated():
            for start in range(0, len(job_ids), _IDS_PER_CALL):
                wanted = {"_id": {"$in": list(job_ids[start : start + _IDS_PER_CALL])}}
                for found in self._attempts.find(wanted, {"revision": 1, "data": 1}, batch_size=_IDS_PER_CALL):
                    yield found["_id"], found.get("revision", 0), found.get("data", "")

    def write(self, changes: Sequence[Change]) -> bool:
        starts = range(0, len(changes), _IDS_PER_CALL)
        return sum(self._write(changes[start : start + _IDS_PER_CALL]) for start in starts) == len(changes)

    def _write(self, changes: Sequence[Change]) -> int:
        alike: dict[tuple[Any, ...], dict[str, str]] = {}
        for old, new in changes:
            alike.setdefault((old.revision, old.tag, new.revision, new.tag, new.settled), {})[new.job_id] = encode(new)
        made, singly = 0, dict[bool, list[Conditional]]()
        for (revision, tag, *values), data in alike.items():
            old_fields = {"revision": revision, "tag": tag}
            fields = dict(zip(("revision", "tag", "settled"), values, strict=True), summarized=None)
            if len(data) >= _MANY and sum(map(len, data.values())) < _MOST_BYTES:
                made += self._write_alike(old_fields, fields, data)
            else:
                singly.setdefault(revision == 0, []).extend(
                    ({"_id": job_id, **old_fields}, {"$set": {**fields, "data": text}, **_STAMP})
                    for job_id, text in data.items()
                )
        return made + sum(write_if(self._attempts, writes, upsert=absent) for absent, writes in singly.items())

    def _write_alike(self, old_fields: Document, fields: Document, data: dict[str, str]) -> int:
        """Make conditional writes that differ only in their data as one operation, which is far cheaper."""
        with translated():
            if old_fields["revision"] == 0:
                fields = {**fields, "written": self._now()}
                return insert_new(self._attempts, [{"_id": key, **fields, "data": text} for key, text in data.items()])
            position = {"$indexOfArray": [{"$literal": list(data)}, "$_id"]}
            values = {name: {"$literal": value} for name, value in fields.items()}
            own = {"data": {"$arrayElemAt": [{"$literal": list(data.values())}, position]}, "written": "$$NOW"}
            unchanged = {"_id": {"$in": list(data)}, **old_fields}
            return self._attempts.update_many(unchanged, [{"$set": {**values, **own}}]).matched_count

    def unsettled(self) -> list[str]:
        with translated():
            return [document["_id"] for document in self._attempts.find({"settled": False}, {"_id": 1})]

    def unsummarized(self, uid: str) -> list[str]:
        low, high = id_range(uid)
        wanted = {"summarized": None, "_id": {"$gte": low, "$lt": high}}  # None also matches a field that is absent.
        with translated():
            try:
                return [found["_id"] for found in self._attempts.find(wanted, {"_id": 1}, hint=_BY_MARK)]
            except OperationFailure:  # A copy of the collection may have been made without its indexes.
                self._attempts.create_index(_BY_MARK)
                return [found["_id"] for found in self._attempts.find(wanted, {"_id": 1}, hint=_BY_MARK)]

    def mark_summarized(self, attempts: Sequence[Attempt]) -> None:
        by_revision: dict[int, list[str]] = {}
        for attempt in attempts:
            by_revision.setdefault(attempt.revision, []).append(attempt.job_id)
        with translated():
            for revision, job_ids in by_revision.items():
                unchanged = {"_id": {"$in": job_ids}, "revision": revision}
                self._attempts.update_many(unchanged, {"$set": {"summarized": True}})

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
        document = {"_id": record.name, **self._fields(record)}
        if len(chunks) == 1 and len(chunks[0][1]) <= _LONGEST_INLINE_SPECS:
            document["specs"] = chunks[0][1]
        else:
            self._write_specs(record, chunks)
        stored = None
        while stored is None:
            stored = record if self._inserts.run_or_repeat_alone(document) else self.job(record.name)
        if stored.uid != record.uid and "specs" not in document:
            self._delete_parts(record.uid)
        return stored

    def _insert_jobs(self, documents: Sequence[Document]) -> list[bool]:
        """Say of each job whether it has certainly been inserted."""
        return [insert_new(self._jobs, documents) == len(documents)] * len(documents)

    def _write_specs(self, record: JobRecord, chunks: Sequence[Chunk]) -> None:
        """The specs go in before their record, under a fresh key, so that a job that can be seen is whole."""
        key = record.specs_key()
        specs = [({"uid": key, "first": first}, {"$set": {"data": data}, **_STAMP}) for first, data in chunks]
        write_if(self._specs, specs, upsert=True)

    def _job_rows(self, claimed_only: bool = False, name: str | None = None) -> list[tuple[str, str, str]]:
        wanted: Document = {"_id": {"$eq": name}} if name is not None else {"claimed": True} if claimed_only else {}
        with translated():
            found = self._jobs.find(wanted, {"uid": 1, "data": 1})
            return [(job["_id"], job.get("uid", ""), job.get("data", "")) for job in found]

    def update_job(self, record: JobRecord, chunks: Sequence[Chunk] = ()) -> bool:
        self._write_specs(record, chunks)
        return self._updates.run_or_repeat_alone(record)

    def _update_jobs(self, records: Sequence[JobRecord]) -> list[bool]:
        """Say of each record whether it has been written. If one is overwritten at once, that can be taken for no."""
        first = {record.name: record for record in reversed(records)}  # Of two writers of one job, the second loses.
        writes = [
            ({"_id": name, "uid": record.uid, "revision": record.revision - 1}, {"$set": self._fields(record)})
            for name, record in first.items()
        ]
        count = write_if(self._jobs, writes)
        made = set(first) if count else set()
        if 0 < count < len(writes):  # MongoDB does not say which ones matched.
            with translated():
                stored = self._jobs.find({"_id": {"$in": list(first)}}, {"data": 1})
                made = {job["_id"] for job in stored if job.get("data") == first[job["_id"]].encode()}
        return [record.name in made and first[record.name] is record for record in records]

    def delete_job(self, record: JobRecord) -> None:
        # `prune` finds the rest of a half-deleted job through this collection, where a small job has nothing else.
        write_if(self._specs, [({"uid": record.uid, "first": _PAST_EVERY_INDEX}, _STAMP)], upsert=True)
        with translated():
            self._jobs.delete_one({"_id": record.name, "uid": record.uid})
        self._delete_parts(record.uid)

    def _delete_parts(self, uid: str) -> None:
        low, high = id_range(uid)
        with translated():
            self._attempts.delete_many({"_id": {"$gte": low, "$lt": high}})
            # The specs go last, because `prune` finds the rest of a half-deleted job through them.
            self._specs.delete_many({"$or": [{"uid": uid}, {"uid": {"$gte": low, "$lt": high}}]})

    def delete_specs(self, key: str) -> None:
        with translated():
            self._specs.delete_many({"uid": key})
            self._jobs.update_one({"uid": key}, {"$unset": {"specs": True}})

    def chunk(self, key: str, index: int) -> Chunk | None:
        with translated():
            found = self._specs.find_one({"uid": key, "first": {"$lte": index}}, sort=[("first", -1)])
            if found:
                return found["first"], found.get("data", "")
            job = self._jobs.find_one({"uid": key, "specs": {"$exists": True}}, {"specs": 1})
        return (0, job["specs"]) if job else None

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
            keys = {document["uid"] for document in self._specs.find({"written": old}, {"uid": 1})}
        rows, damaged = self._job_rows(), Damaged()
        for uid in {key.partition(".")[0] for key in keys} - {uid for _, uid, _ in rows}:
            self._delete_parts(uid)
        # An update that was killed, or that lost to another one, has left specs of a generation that never began.
        jobs = {job.uid: job for job in self._jobs_from(rows, damaged)}
        for key in keys:
            job = jobs.get(key.partition(".")[0])
            if job and key not in map(job.specs_key, (job.generation, *job.superseded)):
                self.delete_specs(key)

    def close(self) -> None:
        if self._own_client:
            self._db.client.close()
