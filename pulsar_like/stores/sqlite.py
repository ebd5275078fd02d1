"""The default store: one SQLite file, which the processes of one machine can share."""

import contextlib
import hashlib
import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from ..htcondor import StoreError, StoreUnavailable
from ..htcondor.core.retrying import retry_store
from ..htcondor.ledger.base import Change
from ..htcondor.ledger.encoding import encode
from .base import LITTER_SECONDS, Chunk, JobRecord, Store, id_range

FORMAT_VERSION = 1
_APPLICATION_ID = 0x504C494B
_SCHEMA = (
    "CREATE TABLE store (id TEXT NOT NULL)",
    "INSERT INTO store VALUES (hex(randomblob(16)))",
    "CREATE TABLE jobs (name TEXT PRIMARY KEY, uid TEXT, revision INTEGER, claimed INTEGER, data TEXT) WITHOUT ROWID",
    "CREATE INDEX claimed_jobs ON jobs (claimed) WHERE claimed = 1",
    "CREATE TABLE specs (uid TEXT, first INTEGER, data TEXT, PRIMARY KEY (uid, first))",
    # A row is replaced whole, so `written` puts all changes in order.
    "CREATE TABLE attempts (written INTEGER PRIMARY KEY AUTOINCREMENT,"
    " job_id TEXT UNIQUE, revision INTEGER, tag TEXT, settled INTEGER, data TEXT)",
    "CREATE TABLE clients (name TEXT PRIMARY KEY, beat REAL) WITHOUT ROWID",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_IDS_PER_QUERY = 500


class SQLiteStore(Store):
    patience = 20.0

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        self.label = f"The store {self.path}"
        self._lock = threading.Lock()
        with self._using():
            if not os.path.exists(self.path):
                os.makedirs(os.path.dirname(self.path), exist_ok=True)
                # Jobs' environments are kept here, so it is its owner's alone. Closing a descriptor of a file that
                # SQLite has open would drop its locks, hence mknod.
                with contextlib.suppress(OSError):
                    os.mknod(self.path, 0o600)
            self._db = sqlite3.connect(self.path, timeout=1, isolation_level=None, check_same_thread=False)
        try:
            retry_store(self._open, self.patience)
        except BaseException:
            self._db.close()
            raise

    def _open(self) -> None:
        if self._is_new():
            with self._using():
                self._db.execute("PRAGMA journal_mode = WAL")
            with self._writing() as db:
                if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                    for statement in _SCHEMA:
                        db.execute(statement)
        self._rows("PRAGMA synchronous = FULL")
        identity = f"{self._rows('SELECT id FROM store')}:{os.path.realpath(self.path)}"
        # With the path in it, a copy of the file cannot take the original's clusters for its own.
        self.owner = hashlib.sha256(os.fsencode(identity)).hexdigest()[:24]

    def _is_new(self) -> bool:
        [(application, version, tables)] = self._rows(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        )
        if tables and application != _APPLICATION_ID:
            raise StoreError(f"{self.label} is another program's database")
        self._check_version(version, FORMAT_VERSION)
        return not tables

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (sqlite3.Error, OSError) as error:
            text = str(error)
            if "locked" in text or "locking protocol" in text:
                raise StoreUnavailable(f"{self.label} is locked by another process") from None
            if type(error) is sqlite3.DatabaseError or "no such" in text:
                raise StoreError(f"{self.label} is damaged ({text}): restore it, or move it aside") from None
            hint = ". Is its disk full, or its quota used up?" if "I/O" in text else ""
            raise StoreError(f"{self.label} cannot be used: {text}{hint}") from None

    @contextlib.contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._using(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield self._db

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._using():
            return self._db.execute(query, values).fetchall()

    def _attempts(self, columns: str, job_ids: Sequence[str]) -> Iterator[Any]:
        for start in range(0, len(job_ids), _IDS_PER_QUERY):
            ids = job_ids[start : start + _IDS_PER_QUERY]
            marks = ",".join("?" * len(ids))
            yield from self._db.execute(f"SELECT job_id, {columns} FROM attempts WHERE job_id IN ({marks})", ids)

    def _records(self, job_ids: Sequence[str]) -> Iterator[tuple[str, int, str]]:
        for start in range(0, len(job_ids), _IDS_PER_QUERY):
            with self._using():
                rows = list(self._attempts("revision, data", job_ids[start : start + _IDS_PER_QUERY]))
            yield from rows

    def write(self, changes: Sequence[Change]) -> bool:
        with self._writing() as db:
            stored = {row[0]: row[1:] for row in self._attempts("revision, tag", [old.job_id for old, _ in changes])}
            valid = [new for old, new in changes if stored.get(old.job_id, (0, "")) == (old.revision, old.tag)]
            rows = ((new.job_id, new.revision, new.tag, new.settled, encode(new)) for new in valid)
            db.executemany("REPLACE INTO attempts VALUES (NULL, ?, ?, ?, ?, ?)", rows)
        return len(valid) == len(changes)

    def unsettled(self) -> list[str]:
        return [job_id for (job_id,) in self._rows("SELECT job_id FROM attempts WHERE NOT settled")]

    def changes(self, cursor: int | None) -> tuple[dict[str, int], int]:
        if cursor is None:
            return {}, self._rows("SELECT max(written) FROM attempts")[0][0] or 0
        rows = self._rows("SELECT job_id, revision, written FROM attempts WHERE written > ? ORDER BY written", cursor)
        return {row[0]: row[1] for row in rows}, rows[-1][2] if rows else cursor

    def add_job(self, record: JobRecord, chunks: Sequence[Chunk]) -> JobRecord:
        with self._writing() as db:
            for (data,) in db.execute("SELECT data FROM jobs WHERE name = ?", (record.name,)).fetchall():
                return self._decoded(JobRecord.decode, data)
            row = (record.name, record.uid, record.revision, record.claimed, record.encode())
            db.execute("INSERT INTO jobs VALUES (?, ?, ?, ?, ?)", row)
            db.executemany("INSERT INTO specs VALUES (?, ?, ?)", [(record.uid, *chunk) for chunk in chunks])
        return record

    def job(self, name: str) -> JobRecord | None:
        rows = self._rows("SELECT data FROM jobs WHERE name = ?", name)
        return self._decoded(JobRecord.decode, rows[0][0]) if rows else None

    def jobs(self, claimed_only: bool = False) -> list[JobRecord]:
        rows = self._rows("SELECT data FROM jobs" + " WHERE claimed = 1" * claimed_only)
        return [self._decoded(JobRecord.decode, data) for (data,) in rows]

    def update_job(self, record: JobRecord) -> bool:
        query = "UPDATE jobs SET revision = revision + 1, claimed = ?, data = ? WHERE (name, uid, revision) = (?, ?, ?)"
        with self._writing() as db:
            values = (record.claimed, record.encode(), record.name, record.uid, record.revision - 1)
            return db.execute(query, values).rowcount == 1

    def delete_job(self, record: JobRecord) -> None:
        with self._writing() as db:
            db.execute("DELETE FROM jobs WHERE name = ? AND uid = ?", (record.name, record.uid))
            db.execute("DELETE FROM attempts WHERE job_id BETWEEN ? AND ?", id_range(record.uid))
            db.execute("DELETE FROM specs WHERE uid = ?", (record.uid,))

    def chunk(self, uid: str, index: int) -> Chunk | None:
        query = "SELECT first, data FROM specs WHERE uid = ? AND first <= ? ORDER BY first DESC LIMIT 1"
        return next(iter(self._rows(query, uid, index)), None)

    def beat(self, client: str, alive: bool = True) -> None:
        with self._writing() as db:
            if alive:
                db.execute("REPLACE INTO clients VALUES (?, ?)", (client, time.time()))
            else:
                db.execute("DELETE FROM clients WHERE name = ?", (client,))

    def silence(self, client: str) -> float | None:
        rows = self._rows("SELECT beat FROM clients WHERE name = ?", client)
        return time.time() - rows[0][0] if rows else None

    def prune(self) -> None:
        with self._writing() as db:
            db.execute("DELETE FROM clients WHERE beat < ?", (time.time() - LITTER_SECONDS,))

    def close(self) -> None:
        with self._using():
            self._db.close()
