"""The default store, which is one SQLite file."""

import contextlib
import functools
import hashlib
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..htcondor import Attempt, StoreError
from ..htcondor.core.group_commit import GroupCommit
from ..htcondor.core.retrying import retry_store
from ..htcondor.ledger.base import Change
from ..htcondor.ledger.encoding import encode
from .base import FORMAT_VERSION, LITTER_SECONDS, Store, T, id_range
from .records import Chunk, JobRecord
from .sqlite_file import SQLiteFile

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
)
_ADDED_IN_FORMAT_2 = (
    "ALTER TABLE attempts ADD COLUMN summarized INTEGER",
    "CREATE INDEX unsummarized ON attempts (job_id) WHERE summarized IS NULL",
)
_IDS_PER_QUERY = 500


class SQLiteStore(Store):
    patience = 20.0

    def __init__(self, path: str) -> None:
        self.path = self.address = os.path.abspath(os.path.expanduser(path))
        self._file = SQLiteFile(self.path, self._prepare)
        self.label = self._file.label
        self._commits = GroupCommit(functools.partial(_commit_together, self._file))
        identity = f"{retry_store(lambda: self._rows('SELECT id FROM store'), self.patience)}"
        # With the path in it, a copy of the file cannot take the original's clusters for its own.
        self.owner = hashlib.sha256(os.fsencode(f"{identity}:{os.path.realpath(self.path)}")).hexdigest()[:24]

    def _prepare(self, db: sqlite3.Connection) -> str:
        """Make the tables of a new store or migrate an old one, and return the store's id."""
        if self._version(db) < FORMAT_VERSION or not _has_marks(db):
            with db:
                db.execute("BEGIN IMMEDIATE")
                for statement in () if self._version(db) else _SCHEMA:
                    db.execute(statement)
                for statement in () if _has_marks(db) else _ADDED_IN_FORMAT_2:
                    db.execute(statement)
                db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        return "".join(found for (found,) in db.execute("SELECT id FROM store"))

    def _version(self, db: sqlite3.Connection) -> int:
        """Return the file's format, or 0 if it has no tables yet."""
        [(application, version, tables)] = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        )
        if tables and application != _APPLICATION_ID:
            raise StoreError(f"{self.label} is another program's database")
        self._check_version(version)
        return int(version) if tables else 0

    def _writing(self) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        return _transaction(self._file)

    def _commit(self, statements: Callable[[sqlite3.Connection], T]) -> T:
        """Run statements in a transaction that those of other threads may share, and return once it is synced."""
        result: T = self._commits.run_or_repeat_alone(statements)
        return result

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._file.connection() as db:
            return db.execute(query, values).fetchall()

    def _attempt_rows(self, job_ids: Sequence[str]) -> list[tuple[str, int, str]]:
        with self._file.connection() as db:
            return list(_select_attempts(db, "revision, data", job_ids))

    def write(self, changes: Sequence[Change]) -> bool:
        def statements(db: sqlite3.Connection) -> bool:
            found = _select_attempts(db, "revision, tag", [old.job_id for old, _ in changes])
            stored = {job_id: (revision, tag) for job_id, revision, tag in found}
            valid = [new for old, new in changes if stored.get(old.job_id, (0, "")) == (old.revision, old.tag)]
            rows = ((new.job_id, new.revision, new.tag, new.settled, encode(new)) for new in valid)
            db.executemany("REPLACE INTO attempts VALUES (NULL, ?, ?, ?, ?, ?, NULL)", rows)
            return len(valid) == len(changes)

        return self._commit(statements)

    def unsettled(self) -> list[str]:
        return [job_id for (job_id,) in self._rows("SELECT job_id FROM attempts WHERE NOT settled")]

    def unsummarized(self, uid: str) -> list[str]:
        query = (
            "SELECT job_id FROM attempts INDEXED BY unsummarized WHERE summarized IS NULL AND job_id BETWEEN ? AND ?"
        )
        with self._file.connection() as db:
            return [job_id for (job_id,) in db.execute(query, id_range(uid))]

    def mark_summarized(self, attempts: Sequence[Attempt]) -> None:
        with self._writing() as db:
            rows = ((attempt.job_id, attempt.revision) for attempt in attempts)
            db.executemany("UPDATE attempts SET summarized = 1 WHERE job_id = ? AND revision = ?", rows)

    def changes(self, cursor: int | None) -> tuple[dict[str, int], int]:
        if cursor is None:
            return {}, self._rows("SELECT max(written) FROM attempts")[0][0] or 0
        rows = self._rows("SELECT job_id, revision, written FROM attempts WHERE written > ?", cursor)
        return {job_id: revision for job_id, revision, _ in rows}, max((last for _, _, last in rows), default=cursor)

    def add_job(self, record: JobRecord, chunks: Sequence[Chunk]) -> JobRecord:
        def statements(db: sqlite3.Connection) -> JobRecord:
            taken = db.execute("SELECT name, uid, data FROM jobs WHERE name = ?", (record.name,)).fetchall()
            if taken:
                return self._jobs_from(taken, None)[0]
            row = (record.name, record.uid, record.revision, record.claimed, record.encode())
            db.execute("INSERT INTO jobs VALUES (?, ?, ?, ?, ?)", row)
            _insert_specs(db, record, chunks)
            return record

        return self._commit(statements)

    def _job_rows(self, claimed_only: bool = False, name: str | None = None) -> list[tuple[str, str, str]]:
        if name is not None:
            return self._rows("SELECT name, uid, data FROM jobs WHERE name = ?", name)
        return self._rows("SELECT name, uid, data FROM jobs" + " WHERE claimed = 1" * claimed_only)

    def update_job(self, record: JobRecord, chunks: Sequence[Chunk] = ()) -> bool:
        query = "UPDATE jobs SET revision = revision + 1, claimed = ?, data = ? WHERE (name, uid, revision) = (?, ?, ?)"

        def statements(db: sqlite3.Connection) -> bool:
            values = (record.claimed, record.encode(), record.name, record.uid, record.revision - 1)
            made = db.execute(query, values).rowcount == 1
            _insert_specs(db, record, chunks if made else ())
            return made

        return self._commit(statements)

    def delete_job(self, record: JobRecord) -> None:
        with self._writing() as db:
            db.execute("DELETE FROM jobs WHERE name = ? AND uid = ?", (record.name, record.uid))
            db.execute("DELETE FROM attempts WHERE job_id BETWEEN ? AND ?", id_range(record.uid))
            db.execute("DELETE FROM specs WHERE uid = ? OR uid BETWEEN ? AND ?", (record.uid, *id_range(record.uid)))

    def chunk(self, key: str, index: int) -> Chunk | None:
        query = "SELECT first, data FROM specs WHERE uid = ? AND first <= ? ORDER BY first DESC LIMIT 1"
        return next(iter(self._rows(query, key, index)), None)

    def delete_specs(self, key: str) -> None:
        with self._writing() as db:
            db.execute("DELETE FROM specs WHERE uid = ?", (key,))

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
        self._file.close()


def _has_marks(db: sqlite3.Connection) -> bool:
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = 'unsummarized'").fetchall())


@contextlib.contextmanager
def _transaction(file: SQLiteFile) -> Iterator[sqlite3.Connection]:
    with file.connection() as db, db:
        db.execute("BEGIN IMMEDIATE")
        yield db


def _commit_together(file: SQLiteFile, writers: Sequence[Callable[[sqlite3.Connection], Any]]) -> list[Any]:
    with _transaction(file) as db:
        return [statements(db) for statements in writers]


def _select_attempts(db: sqlite3.Connection, columns: str, job_ids: Sequence[str]) -> Iterator[Any]:
    for start in range(0, len(job_ids), _IDS_PER_QUERY):
        ids = job_ids[start : start + _IDS_PER_QUERY]
        yield from db.execute(
            f"SELECT job_id, {columns} FROM attempts WHERE job_id IN ({','.join('?' * len(ids))})", ids
        )


def _insert_specs(db: sqlite3.Connection, record: JobRecord, chunks: Sequence[Chunk]) -> None:
    db.executemany("INSERT INTO specs VALUES (?, ?, ?)", [(record.specs_key(), *chunk) for chunk in chunks])
