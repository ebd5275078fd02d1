"""The default store, which is one SQLite file."""

import functools
import hashlib
import json
import os
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..htcondor import StoreError, retry_store
from ..htcondor.core.group_commit import GroupCommit
from .base import FORMAT_VERSION, LITTER_SECONDS, AttemptWrite, Selection, Store, T, check_format, key_range
from .migration import OldStore, converted
from .records import Entry, JobRecord, JobRow, Subjob
from .sqlite_file import SQLiteFile

_APPLICATION_ID = 0x504C494B
_IN_EVERY_FORMAT = (
    "CREATE TABLE store (id TEXT NOT NULL)",
    "INSERT INTO store VALUES (hex(randomblob(16)))",
    "CREATE TABLE clients (name TEXT PRIMARY KEY, beat REAL) WITHOUT ROWID",
    f"PRAGMA application_id = {_APPLICATION_ID}",
)
# No table has its name from format 2, so a client of that format that still has the file open can only fail.
_FORMAT_3 = (
    "CREATE TABLE named_jobs (name TEXT PRIMARY KEY, uid TEXT, revision INTEGER, claimed INTEGER, dependent INTEGER,"
    " data TEXT) WITHOUT ROWID",
    "CREATE INDEX claimed ON named_jobs (claimed) WHERE claimed = 1",
    "CREATE INDEX dependent ON named_jobs (dependent) WHERE dependent = 1",
    "CREATE TABLE subjobs (key TEXT PRIMARY KEY, job TEXT, id TEXT, position INTEGER, label TEXT, spec TEXT,"
    " files TEXT, version INTEGER, added REAL, ended REAL, revision INTEGER, tag TEXT, stage TEXT,"
    " undelivered INTEGER, data TEXT)",
    "CREATE INDEX by_position ON subjobs (job, position)",
    "CREATE INDEX by_label ON subjobs (job, label) WHERE label IS NOT NULL",
    "CREATE INDEX by_stage ON subjobs (job, stage, position, id)",
    "CREATE INDEX undelivered ON subjobs (job, stage, position, id) WHERE undelivered = 1",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_INSERT_JOB = "INSERT OR IGNORE INTO named_jobs VALUES (?, ?, ?, ?, ?, ?)"
_INSERT_SUBJOB = f"INSERT OR IGNORE INTO subjobs VALUES ({', '.join('?' * len(Subjob._fields))})"
_WRITE_ATTEMPT = (
    "UPDATE subjobs SET revision = ?2, tag = ?3, stage = ?4, undelivered = ?5, data = ?6, ended = coalesce(?7, ended)"
    " WHERE key = ?8 AND id = ?1 AND revision = ?9 AND tag = ?10"
)
_REPLACE_SUBJOB = (
    f"UPDATE subjobs SET {', '.join(f'{name} = ?' for name in Subjob._fields[2:])}"
    " WHERE key = ? AND id = ? AND revision = ? AND version = ? AND files = ?"
)
#: A list of any length is passed as one JSON value.
_IN_LIST = "IN (SELECT value FROM json_each(?))"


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
        """Make the tables of a new store or migrate an old one, in one transaction, and return the store's id."""
        if self._version(db) < FORMAT_VERSION:
            with db:
                db.execute("BEGIN IMMEDIATE")
                version = self._version(db)
                if version == 0:
                    for statement in (*_IN_EVERY_FORMAT, *_FORMAT_3):
                        db.execute(statement)
                elif version < FORMAT_VERSION:
                    _migrate(db, self.timer.now())
        return "".join(found for (found,) in db.execute("SELECT id FROM store"))

    def _version(self, db: sqlite3.Connection) -> int:
        """Return the file's format, or 0 if it has no tables yet."""
        [(application, version, tables)] = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        )
        if tables and application != _APPLICATION_ID:
            raise StoreError(f"{self.label} is another program's database")
        return check_format(self.label, version) if tables else 0

    def _commit(self, statements: Callable[[sqlite3.Connection], T]) -> T:
        """Run statements in a transaction that those of other threads may share, and return once it is synced."""
        result: T = self._commits.run_or_repeat_alone(statements)
        return result

    def _change(self, statement: str, rows: Sequence[Sequence[Any]]) -> int:
        return self._commit(lambda db: db.executemany(statement, rows).rowcount)

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._file.connection() as db:
            return db.execute(query, values).fetchall()

    def _attempts(self, keys: Sequence[str]) -> dict[str, str]:
        return dict(self._rows(f"SELECT id, data FROM subjobs WHERE key {_IN_LIST}", json.dumps(keys)))

    def _write_attempts(self, writes: Sequence[AttemptWrite]) -> int:
        return self._change(_WRITE_ATTEMPT, [(*w.new, w.ended, w.key, w.old_revision, w.old_tag) for w in writes])

    def job_rows(self, names: Sequence[str] | None = None, only: Selection = None) -> list[tuple[str, str, str]]:
        query = "SELECT name, uid, data FROM named_jobs"
        if names is not None:
            return self._rows(f"{query} WHERE name {_IN_LIST}", json.dumps(names))
        return self._rows(f"{query} WHERE {only} = 1" if only else query)

    def _insert_job(self, row: JobRow, subjobs: Sequence[Subjob]) -> bool:
        def statements(db: sqlite3.Connection) -> bool:
            db.executemany(_INSERT_SUBJOB, subjobs)
            return db.execute(_INSERT_JOB, row).rowcount == 1

        return self._commit(statements)

    def update_job(self, *records: JobRecord) -> bool:
        statement = (
            "UPDATE named_jobs SET revision = ?3, claimed = ?4, dependent = ?5, data = ?6"
            " WHERE name = ?1 AND uid = ?2 AND revision = ?3 - 1"
        )
        return self._change(statement, [record.row() for record in records]) == len(records)

    def delete_job(self, name: str, uid: str) -> None:
        def statements(db: sqlite3.Connection) -> None:
            db.execute("DELETE FROM named_jobs WHERE name = ? AND uid = ?", (name, uid))
            db.execute("DELETE FROM subjobs WHERE key BETWEEN ? AND ?", key_range(uid))

        self._commit(statements)

    def add_subjobs(self, subjobs: Sequence[Subjob]) -> None:
        self._change(_INSERT_SUBJOB, subjobs)

    def replace_subjobs(self, changes: Sequence[tuple[Subjob, Subjob]]) -> bool:
        rows = [(*new[2:], old.key, old.id, old.revision, old.version, old.files) for old, new in changes]
        return not rows or self._change(_REPLACE_SUBJOB, rows) == len(rows)

    def delete_subjobs(self, uid: str) -> None:
        self._change("DELETE FROM subjobs WHERE job = ?", [(uid,)])

    def subjobs(self, uid: str, positions: Sequence[int]) -> list[Subjob]:
        query = f"SELECT * FROM subjobs INDEXED BY by_position WHERE job = ? AND position {_IN_LIST} ORDER BY position"
        return list(map(Subjob._make, self._rows(query, uid, json.dumps(list(positions)))))

    def subjobs_by_key(self, keys: Sequence[str]) -> list[Subjob]:
        return list(map(Subjob._make, self._rows(f"SELECT * FROM subjobs WHERE key {_IN_LIST}", json.dumps(keys))))

    def position_of(self, uid: str, label: str) -> int | None:
        rows = self._rows("SELECT position FROM subjobs INDEXED BY by_label WHERE job = ? AND label = ?", uid, label)
        return next((position for (position,) in rows), None)

    def find(
        self, uids: Sequence[str], stages: Sequence[str], start: int = -1, limit: int = 0, undelivered: bool = False
    ) -> list[Entry]:
        query = (
            f"SELECT job, stage, position, id {_from_index(undelivered)} AND stage {_IN_LIST} AND position >= ?"
            " ORDER BY position LIMIT ?"
        )
        return list(map(Entry._make, self._rows(query, json.dumps(uids), json.dumps(stages), start, limit or -1)))

    def count(self, sizes: Mapping[str, int], undelivered: bool = False) -> list[tuple[str, str, int]]:
        query = f"SELECT job, stage, count(*) {_from_index(undelivered)} GROUP BY job, stage"
        return self._rows(query, json.dumps(list(sizes)))

    def _groups_added_before(self, moment: float) -> list[str]:
        return [job for (job,) in self._rows("SELECT job FROM subjobs GROUP BY job HAVING max(added) < ?", moment)]

    def beat(self, client: str, alive: bool = True) -> None:
        if alive:
            self._change("REPLACE INTO clients VALUES (?, ?)", [(client, self.timer.now())])
        else:
            self._change("DELETE FROM clients WHERE name = ?", [(client,)])

    def silence(self, client: str) -> float | None:
        rows = self._rows("SELECT beat FROM clients WHERE name = ?", client)
        return self.timer.now() - rows[0][0] if rows else None

    def _prune_clients(self) -> float:
        old = self.timer.now() - LITTER_SECONDS
        self._change("DELETE FROM clients WHERE beat < ?", [(old,)])
        return old

    def close(self) -> None:
        self._file.close()


def _from_index(undelivered: bool) -> str:
    if undelivered:
        return f"FROM subjobs INDEXED BY undelivered WHERE undelivered = 1 AND job {_IN_LIST}"
    return f"FROM subjobs INDEXED BY by_stage WHERE job {_IN_LIST}"


def _commit_together(file: SQLiteFile, writers: Sequence[Callable[[sqlite3.Connection], Any]]) -> list[Any]:
    with file.connection(writing=True) as db, db:
        db.execute("BEGIN IMMEDIATE")
        return [statements(db) for statements in writers]


def _migrate(db: sqlite3.Connection, now: float) -> None:
    def column(query: str, *values: str) -> Any:
        return (value for (value,) in db.cursor().execute(query, values))

    old = OldStore(
        db.execute("SELECT name, uid, data FROM jobs").fetchall(),
        lambda key: list(column("SELECT data FROM specs WHERE uid = ? AND first >= 0 ORDER BY first", key)),
        lambda *ends: db.execute("SELECT job_id, data FROM attempts WHERE job_id BETWEEN ? AND ?", ends).fetchall(),
        column("SELECT job_id FROM attempts"),
    )
    for statement in _FORMAT_3:
        db.execute(statement)
    for job, subjobs in converted(old, now):
        db.executemany(_INSERT_SUBJOB, subjobs)
        if job:
            db.execute(_INSERT_JOB, job)
    for table in ("jobs", "specs", "attempts"):
        db.execute(f"DROP TABLE {table}")
