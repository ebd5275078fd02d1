"""A store in MongoDB, which processes on several machines can share. Its collections are named pulsar_like_*."""

import hashlib
import weakref
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta, timezone
from typing import Any

from bson.codec_options import CodecOptions
from pymongo import IndexModel, MongoClient
from pymongo.collection import Collection
from pymongo.database import Database
from pymongo.errors import PyMongoError

from ..htcondor import ConfigurationError, retry_store
from ..htcondor.core.group_commit import GroupCommit
from .base import FORMAT_VERSION, LITTER_SECONDS, AttemptWrite, Selection, Store, check_format, key_range, pages
from .migration import converted
from .mongo_calls import DURABLE, Conditional, Document, insert_new, translated, write_all_if, write_if
from .mongo_migration import drop_old_collections, set_aside
from .records import Entry, JobRecord, JobRow, Subjob

_MANY, _MOST_ALIKE, _MOST_BYTES = 10, 1000, 8_000_000
_BATCH = 20_000
#: A job with more subjobs than this has each stage counted by itself, which MongoDB does several times as fast.
_MOST_GROUPED = 20_000
_BY_STAGE = [("job", 1), ("stage", 1), ("position", 1), ("id", 1)]
_SUBJOB_INDEXES = [
    IndexModel([("job", 1), ("position", 1)], name="by_position"),
    IndexModel([("job", 1), ("label", 1)], name="by_label", partialFilterExpression={"label": {"$exists": True}}),
    IndexModel(_BY_STAGE, name="by_stage"),
    IndexModel([("undelivered", 1), *_BY_STAGE], name="undelivered", partialFilterExpression={"undelivered": True}),
]
_BLANK = Subjob("", "", "")._asdict()
_TIMEOUTS = {"serverSelectionTimeoutMS": 5_000, "socketTimeoutMS": 45_000}


def connect(url: str) -> Database[Document]:
    timeouts: dict[str, Any] = {name: ms for name, ms in _TIMEOUTS.items() if name.lower() not in url.lower()}
    try:
        return MongoClient[Document](url, **timeouts).get_default_database("pulsar_like")
    except (PyMongoError, ValueError) as error:
        # With an unescaped / or ? in the password, pymongo takes a piece of it for the port or an option.
        why = "percent-encode its user name and password, and check its options" if "@" in url else error
        raise ConfigurationError(f"The MongoDB URL is not usable: {why}") from None


def _durable(database: Database[Document]) -> Database[Document]:
    return database.with_options(CodecOptions(), **DURABLE)


class MongoStore(Store):
    """The store is in the database of a URL, or in the caller's own database object, whose client is left open."""

    def __init__(self, where: Any) -> None:
        self.address = where if isinstance(where, str) else None
        if type(where).__module__.startswith("motor"):
            where = where.delegate
        database = connect(where) if self.address else where
        if not isinstance(database, Database):
            raise ConfigurationError(f"store: expected a path, a URL or a pymongo Database, not {type(where).__name__}")
        self._database, self._closed = _durable(database), False
        self.label = f"The store in the MongoDB database {database.name.rpartition('@')[2]}"
        self._inserts = GroupCommit(self._insert_jobs)
        try:
            retry_store(self._open, 5)
        except BaseException:
            self.close()
            raise

    @property
    def _db(self) -> Database[Document]:
        if self._closed and self.address:
            self._database, self._closed = _durable(connect(self.address)), False
            weakref.finalize(self, self._database.client.close)
        return self._database

    @property
    def _jobs(self) -> Collection[Document]:
        return self._db.pulsar_like_named_jobs

    @property
    def _subjobs(self) -> Collection[Document]:
        return self._db.pulsar_like_subjobs

    def _open(self) -> None:
        """`unfinished` in the document `format` names the step of a migration that is still to be taken."""
        about = self._db.pulsar_like_store
        with translated():
            found = about.find_one({"_id": "format"})
            if found:
                check_format(self.label, found.get("version"))
            # A copy of the collection may have been made without its indexes.
            if len(self._subjobs.index_information()) <= len(_SUBJOB_INDEXES):
                self._jobs.create_indexes([IndexModel("claimed"), IndexModel("dependent")])
                self._subjobs.create_indexes(_SUBJOB_INDEXES)
            if not found or found["version"] < FORMAT_VERSION or "unfinished" in found:
                write_if(about, [({"_id": "format"}, {"$setOnInsert": {"version": FORMAT_VERSION}})], upsert=True)
                begin = {"$set": {"version": FORMAT_VERSION, "unfinished": "copy"}}
                about.update_one({"version": {"$lt": FORMAT_VERSION}}, begin)
                self._migrate(about)
            # A restored dump has new collection ids, so a copy cannot take the original's clusters for its own.
            listed = self._db.list_collections(filter={"name": about.name}).next()
        self.owner = hashlib.sha256(bytes(listed["info"]["uuid"])).hexdigest()[:24]

    def _migrate(self, about: Collection[Document]) -> None:
        if about.find_one({"unfinished": "copy"}):
            for job, subjobs in converted(set_aside(self._db), self.timer.now()):
                for page in pages(subjobs):
                    if not about.find_one({"unfinished": "copy"}):  # Another client has finished it.
                        return
                    self.add_subjobs(page)
                if job:
                    insert_new(self._jobs, [_job_document(job)])
            about.update_one({"unfinished": "copy"}, {"$set": {"unfinished": "drop"}})
        if about.find_one({"unfinished": "drop"}):
            drop_old_collections(self._db)
            about.update_one({"_id": "format"}, {"$unset": {"unfinished": True}})

    def _find(self, wanted: Document, fields: Document | None = None, **options: Any) -> list[Document]:
        with translated():
            return list(self._subjobs.find(wanted, fields, batch_size=_BATCH, **options))

    def _attempts(self, keys: Sequence[str]) -> dict[str, str]:
        found = self._find({"_id": {"$in": list(keys)}}, {"_id": 0, "id": 1, "data": 1})
        return {row["id"]: row.get("data", "") for row in found}

    def _write_attempts(self, writes: Sequence[AttemptWrite]) -> int:
        alike: dict[tuple[Any, ...], list[AttemptWrite]] = {}
        for write in writes:
            alike.setdefault((write.old_revision, write.old_tag, *write.new[1:-1], write.ended), []).append(write)
        made, singly = 0, list[Conditional]()
        for group in (page for same in alike.values() for page in pages(same, _MOST_ALIKE)):
            first = group[0]
            old = {"revision": first.old_revision, "tag": first.old_tag}
            new = {name: value for name, value in first.new._asdict().items() if name not in ("id", "data")}
            if first.ended is not None:
                new["ended"] = first.ended
            if len(group) >= _MANY and sum(len(write.new.data) for write in group) < _MOST_BYTES:
                made += self._write_alike(old, new, group)
            else:
                singly += [
                    ({"_id": w.key, "id": w.new.id, **old}, {"$set": {**new, "data": w.new.data}}) for w in group
                ]
        return made + write_if(self._subjobs, singly)

    def _write_alike(self, old: Document, new: Document, writes: Sequence[AttemptWrite]) -> int:
        """Make conditional writes that differ only in their data as one operation, which is far cheaper."""
        job_ids = [write.new.id for write in writes]
        position = {"$indexOfArray": [{"$literal": job_ids}, "$id"]}
        values: Document = {name: {"$literal": value} for name, value in new.items()}
        values["data"] = {"$arrayElemAt": [{"$literal": [write.new.data for write in writes]}, position]}
        unchanged = {"_id": {"$in": [write.key for write in writes]}, "id": {"$in": job_ids}, **old}
        with translated():
            return self._subjobs.update_many(unchanged, [{"$set": values}]).matched_count

    def job_rows(self, names: Sequence[str] | None = None, only: Selection = None) -> list[tuple[str, str, str]]:
        wanted: Document = {only: True} if only else {}
        if names is not None:
            wanted["_id"] = {"$in": list(names)}
        with translated():
            found = self._jobs.find(wanted, {"uid": 1, "data": 1}, batch_size=_BATCH)
            return [(job["_id"], job.get("uid", ""), job.get("data", "")) for job in found]

    def _insert_job(self, row: JobRow, subjobs: Sequence[Subjob]) -> bool:
        return self._inserts.run_or_repeat_alone((row, subjobs))

    def _insert_jobs(self, jobs: Sequence[tuple[JobRow, Sequence[Subjob]]]) -> list[bool]:
        insert_new(self._subjobs, [_document(subjob) for _, subjobs in jobs for subjob in subjobs])
        return [insert_new(self._jobs, [_job_document(row) for row, _ in jobs]) == len(jobs)] * len(jobs)

    def update_job(self, *records: JobRecord) -> bool:
        writes = [
            ({"_id": row.name, "uid": row.uid, "revision": row.revision - 1}, {"$set": _job_document(row)})
            for row in map(JobRecord.row, records)
        ]
        return write_if(self._jobs, writes) == len(writes)

    def delete_job(self, name: str, uid: str) -> None:
        low, high = key_range(uid)
        with translated():
            self._jobs.delete_one({"_id": name, "uid": uid})
            self._subjobs.delete_many({"_id": {"$gte": low, "$lt": high}})

    def add_subjobs(self, subjobs: Sequence[Subjob]) -> None:
        insert_new(self._subjobs, list(map(_document, subjobs)))

    def replace_subjobs(self, changes: Sequence[tuple[Subjob, Subjob]]) -> bool:
        alike: dict[tuple[Any, ...], list[Subjob]] = {}
        for old, new in changes:
            fields = ((name, value) for name, was, value in zip(Subjob._fields, old, new, strict=True) if value != was)
            alike.setdefault((old.revision, old.version, old.files, *fields), []).append(old)
        writes: list[Conditional] = []
        for (revision, version, files, *changed), rows in alike.items():
            same = {"_id": {"$in": [row.key for row in rows]}, "id": {"$in": [row.id for row in rows]}}
            writes.append(({**same, "revision": revision, "version": version, "files": files}, {"$set": dict(changed)}))
        return write_all_if(self._subjobs, writes) == len(changes)

    def delete_subjobs(self, uid: str) -> None:
        with translated():
            self._subjobs.delete_many({"job": uid})

    def subjobs(self, uid: str, positions: Sequence[int]) -> list[Subjob]:
        found = self._find({"job": uid, "position": {"$in": list(positions)}}, hint="by_position")
        return sorted(map(_subjob, found), key=lambda subjob: subjob.position)

    def subjobs_by_key(self, keys: Sequence[str]) -> list[Subjob]:
        return list(map(_subjob, self._find({"_id": {"$in": list(keys)}})))

    def position_of(self, uid: str, label: str) -> int | None:
        found = self._find({"job": uid, "label": {"$eq": label}}, {"position": 1}, hint="by_label")
        return next((row["position"] for row in found), None)

    def find(
        self, uids: Sequence[str], stages: Sequence[str], start: int = -1, limit: int = 0, undelivered: bool = False
    ) -> list[Entry]:
        wanted, index = _of_jobs(uids, undelivered)
        wanted.update(stage={"$in": list(stages)}, position={"$gte": start})
        fields = {"_id": 0, **dict.fromkeys(Entry._fields, 1)}
        found = self._find(wanted, fields, hint=index, limit=limit, sort=[("position", 1)] if limit else None)
        return sorted((Entry(**row) for row in found), key=lambda entry: entry.position)

    def count(self, sizes: Mapping[str, int], undelivered: bool = False) -> list[tuple[str, str, int]]:
        large = [uid for uid, size in sizes.items() if size > _MOST_GROUPED]
        wanted, index = _of_jobs([uid for uid in sizes if uid not in large], undelivered)
        by_stage = {"$group": {"_id": {"job": "$job", "stage": "$stage"}, "count": {"$sum": 1}}}
        with translated():
            found = self._subjobs.aggregate([{"$match": wanted}, by_stage], hint=index, batchSize=_BATCH)
            counts = [(row["_id"]["job"], row["_id"]["stage"], row["count"]) for row in found]
            for uid in large:
                wanted["job"] = uid
                for stage in self._subjobs.distinct("stage", wanted):
                    counts.append((uid, stage, self._subjobs.count_documents({**wanted, "stage": stage}, hint=index)))
        return counts

    def _groups_added_before(self, moment: float) -> list[str]:
        latest = {"$group": {"_id": "$job", "added": {"$max": "$added"}}}
        with translated():
            return [row["_id"] for row in self._subjobs.aggregate([latest, {"$match": {"added": {"$lt": moment}}}])]

    def _now(self) -> datetime:
        now: datetime = self._db.command("hello")["localTime"]
        return now

    def beat(self, client: str, alive: bool = True) -> None:
        if alive:
            write_if(self._db.pulsar_like_clients, [({"_id": client}, {"$currentDate": {"beat": True}})], upsert=True)
        else:
            with translated():
                self._db.pulsar_like_clients.delete_one({"_id": client})

    def silence(self, client: str) -> float | None:
        with translated():
            found = self._db.pulsar_like_clients.find_one({"_id": client})
            return (self._now() - found["beat"]).total_seconds() if found else None

    def _prune_clients(self) -> float:
        with translated():
            old = self._now() - timedelta(seconds=LITTER_SECONDS)
            self._db.pulsar_like_clients.delete_many({"beat": {"$lt": old}})
        return old.replace(tzinfo=timezone.utc).timestamp()

    def close(self) -> None:
        self._closed = True
        if self.address:
            self._database.client.close()


def _of_jobs(uids: Sequence[str], undelivered: bool) -> tuple[Document, str]:
    """Return a filter for these jobs' subjobs, and the name of the index that serves it."""
    wanted: Document = {"job": {"$in": list(uids)}}
    return ({**wanted, "undelivered": True}, "undelivered") if undelivered else (wanted, "by_stage")


def _job_document(row: JobRow) -> Document:
    document = row._asdict()
    return {"_id": document.pop("name"), **document}


def _document(subjob: Subjob) -> Document:
    document = {name: value for name, value in zip(Subjob._fields, subjob, strict=True) if value is not None}
    return {"_id": document.pop("key"), **document}


def _subjob(document: Document) -> Subjob:
    document["key"] = document["_id"]
    return Subjob._make([document.get(name, blank) for name, blank in _BLANK.items()])
