"""Looks at a store without making, migrating or changing it."""

import contextlib
import os
import sqlite3
from typing import NamedTuple
from urllib.parse import quote

from ..htcondor import StoreError
from .base import FORMAT_VERSION, check_format, check_mongo
from .sqlite import _APPLICATION_ID
from .sqlite_file import check_not_deleted


class Contents(NamedTuple):
    #: This is 0 for a store that has not been made yet.
    format: int
    #: The name of each job, by its uid.
    names: dict[str, str]


def peek(where: str) -> Contents:
    """Raises StoreError if this release could not use the store, and ConfigurationError for an unusable URL."""
    found = _mongo(where) if "://" in where else _sqlite(os.path.realpath(os.path.expanduser(where)))
    check_format("The store", found.format)
    return found


def _sqlite(path: str) -> Contents:
    directory = os.path.dirname(path)
    while not os.path.lexists(directory):
        directory = os.path.dirname(directory)
    if not os.path.isdir(directory) or not os.access(directory, os.W_OK | os.X_OK):
        raise StoreError(f"The store {path} cannot be written: {directory} is not a writable directory")
    if not os.path.exists(path):
        check_not_deleted(path)
        return Contents(0, {})
    if not os.path.isfile(path) or not os.access(path, os.R_OK | os.W_OK):
        raise StoreError(f"The store {path} is not a file that this account can read and write")
    # A reader of a file that nobody has open would leave a write-ahead log behind, unless it takes it as immutable.
    in_use = os.path.exists(f"{path}-wal") or os.path.exists(f"{path}-journal")
    uri = f"file:{quote(os.fsencode(path))}?{'mode=ro' if in_use else 'immutable=1'}"
    try:
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as db:
            if not db.execute("SELECT 1 FROM sqlite_master").fetchall():
                return Contents(0, {})
            [(application, version)] = db.execute("SELECT * FROM pragma_application_id, pragma_user_version")
            if application != _APPLICATION_ID:
                raise StoreError(f"The store {path} is another program's database")
            if version > FORMAT_VERSION:
                return Contents(version, {})
            table = "named_jobs" if version == FORMAT_VERSION else "jobs"
            return Contents(version, dict(db.execute(f"SELECT uid, name FROM {table}")))
    except sqlite3.Error as error:
        raise StoreError(f"The store {path} cannot be read: {error}") from None


def _mongo(url: str) -> Contents:
    check_mongo(url)
    from .mongo import connect
    from .mongo_calls import translated

    database = connect(url)
    with translated(), database.client:
        about = database.pulsar_like_store.find_one({"_id": "format"}) or {"version": 0}
        jobs = database.pulsar_like_jobs if about.get("version") in (1, 2) else database.pulsar_like_named_jobs
        names = {job.get("uid", ""): job["_id"] for job in jobs.find({}, {"uid": 1})}
    return Contents(about.get("version", ""), names)
