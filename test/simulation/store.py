"""The real SQLite store on a database in memory, with every statement as a call that can fail.

It has no transactions, as MongoDB has none: others can run between two statements, and between the rows of one.
"""

import functools
import re
import sqlite3
import types

from pulsar_like.stores import SQLiteStore

from .world import OWNER


@functools.cache
def _database():
    db = sqlite3.connect(":memory:", isolation_level=None)
    FaultyStore(None, db, None, 0)._prepare(db)
    return db


def empty_database():
    """All schedules of a process use one database, which saves compiling its statements again."""
    db = _database()
    for table in ("named_jobs", "subjobs", "clients"):
        db.execute(f"DELETE FROM {table}")
    return db


class _Rows(list):
    """The trace shows only how many there are."""

    def __str__(self):
        return f"{len(self)} rows"


class FaultyStore(SQLiteStore):
    """`checks.stored` is called after each write."""

    label, address, owner = "The store", None, OWNER

    def __init__(self, world, db, checks, patience):
        self._world, self._db, self._checks, self.patience = world, db, checks, patience

    def _rows(self, query, *values):
        return self._world.read(("  read", _in_short(query)), lambda: _Rows(self._db.execute(query, values)))

    def _change(self, statement, rows):
        def write(batch):
            count = self._db.executemany(statement, batch).rowcount if batch else 0
            if count and "clients" not in statement:
                self._checks.stored(self._db, self._world.note)
            return count

        parts = [rows[:1], rows[1:]] if len(rows) > 1 and self._world.random.random() < 0.3 else [rows]
        return sum(self._world.write(("  write", _in_short(statement)), write, part) for part in parts)

    def _commit(self, statements):
        def execute(statement, row):
            return types.SimpleNamespace(rowcount=self._change(statement, [row]))

        return statements(types.SimpleNamespace(execute=execute, executemany=self._change))

    def close(self):
        pass


@functools.cache
def _in_short(statement):
    return re.sub(r" (VALUES|WHERE|SET) .*", "", statement)
