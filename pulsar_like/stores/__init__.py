"""Where durable jobs are kept: SQLite or MongoDB, behind one interface."""

import os
from typing import Any

from . import stages
from .base import LITTER_SECONDS, PAGE, Damaged, Store, StoreGone, check_mongo, pages
from .records import NO_POSITION, NOBODY, DamagedRecord, Entry, JobRecord, Subjob, indexed_label, subjob_key
from .sqlite import SQLiteStore

__all__ = [
    "LITTER_SECONDS",
    "NOBODY",
    "NO_POSITION",
    "PAGE",
    "Damaged",
    "DamagedRecord",
    "Entry",
    "JobRecord",
    "Store",
    "StoreGone",
    "Subjob",
    "indexed_label",
    "open_store",
    "pages",
    "stages",
    "subjob_key",
]


def open_store(where: str | os.PathLike[str] | Any) -> Store:
    """Open the store in a SQLite file, at a MongoDB URL, or in a pymongo database object. A new one is made."""
    if isinstance(where, Store):
        return where
    if isinstance(where, os.PathLike) or (isinstance(where, str) and "://" not in where):
        return SQLiteStore(os.fspath(where))
    check_mongo(where)
    from .mongo import MongoStore

    return MongoStore(where)
