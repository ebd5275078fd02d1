"""Kills the migration of a copy of a store at each of its steps, and sees that the next client gets the same store."""

import contextlib
import itertools
import os
import signal
import sqlite3
import sys

import pymongo
from pymongo import monitoring

from pulsar_like.stores import NO_POSITION, open_store

_MONGO_WRITES = ("insert", "update", "create", "createIndexes", "renameCollection", "drop")


def copy(store, suffix):
    if "://" not in store:
        with (
            contextlib.closing(sqlite3.connect(store)) as db,
            contextlib.closing(sqlite3.connect(store + suffix)) as to,
        ):
            db.backup(to)
        return store + suffix
    with pymongo.MongoClient(store) as mongo:
        db = mongo.get_default_database()
        for name in db.list_collection_names():
            if documents := list(db[name].find()):
                mongo[db.name + suffix][name].insert_many(documents)
    return store.replace(db.name, db.name + suffix)


def contents(address):
    """Return all that a store has once it is migrated, but for the time of that."""
    store = open_store(address)
    records = store.jobs()
    rows = [row for job in records for row in store.subjobs(job.uid, range(NO_POSITION, job.size))]
    store.close()
    return records, sorted(row._replace(added=0) for row in rows)


def open_and_die(store, fatal):
    """A step is a statement for SQLite, and a command that writes for MongoDB."""
    steps, connect = itertools.count(1), sqlite3.connect

    def step(*_):
        if next(steps) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    def traced(*arguments, **options):
        db = connect(*arguments, **options)
        db.set_trace_callback(step)
        return db

    class Listener(monitoring.CommandListener):
        def started(self, event):
            if event.command_name in _MONGO_WRITES:
                step()

        def succeeded(self, event):
            pass

        failed = succeeded

    sqlite3.connect = traced
    monitoring.register(Listener())
    open_store(store)


def is_killed(store, step):
    if not (child := os.fork()):
        open_and_die(store, step)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return bool(code)


def main(store):
    """Print how many steps there are."""
    expected = contents(copy(store, "_whole"))
    for step in itertools.count(1):
        address = copy(store, f"_{step}")
        if not is_killed(address, step):
            return print(step - 1)
        assert contents(address) == expected, step


if __name__ == "__main__":
    main(sys.argv[1])
