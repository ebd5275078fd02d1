"""The service's documents: their states, and the updates that keep to their rules."""

import time
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

from ...htcondor import CANCELLED, COMPLETE, FAILED
from ...stores.mongo_calls import Document

CREATED = "created"
SUBMITTED = "download_submitted"
ERROR = "error"
#: The states in which a job wants nothing more from HTCondor, in our words.
ENDED = {"complete": COMPLETE, ERROR: FAILED, "canceling": CANCELLED, "canceled": CANCELLED}

#: The one field that holds our own marks, on jobs and on subjobs.
MARKS = "pulsar_like"
VERSION = 1
#: The marks that say that the detector still has something to do.
OWED = f"{MARKS}.owed"
#: For a projection: when the document was saved, and what `now` reads.
TIMES = {"_began": {"$ifNull": [{"$min": "$transition_times.time"}, "$_update_time"]}, "_now": "$$NOW"}


def field(source: object, *path: str) -> Any:
    """A nested value of a document or of a model object. None if any part of the path is absent."""
    for name in path:
        source = source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)
    return source


def now(document: Mapping[str, Any]) -> float:
    """When it was read, by the slower of MongoDB's clock and ours: one fast clock then gives no job up early."""
    return float(min(document["_now"].timestamp(), time.time()))


def merged(name: str, values: Mapping[str, Any]) -> Document:
    """For a pipeline's $set: add to a subdocument, which may be absent or null."""
    return {name: {"$mergeObjects": [f"${name}", {"$literal": values}]}}


def marked(**marks: object) -> Document:
    return merged(MARKS, {"version": VERSION, **marks})


def transition(state: str, **entry: object) -> Document:
    """For a pipeline's $set: go to a state. The service requires that `_update_time` never goes back."""
    stamp = {"$max": [datetime.now(timezone.utc), "$_update_time"]}
    entry = {"state": state, "time": stamp, "_retry": {"$ifNull": ["$_retry", 0]}, **entry}
    times = {"$concatArrays": [{"$ifNull": ["$transition_times", []]}, [entry]]}
    return {"state": state, "_update_time": stamp, "transition_times": times}
