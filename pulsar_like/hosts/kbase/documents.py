"""Describes the service's documents, and builds the updates that keep to the service's rules."""

import time
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

from ...htcondor import CANCELLED, COMPLETE, FAILED
from ...stores.mongo_calls import Document

CREATED = "created"
SUBMITTED = "download_submitted"
ERROR = "error"
#: The service is resetting this job's failed subjobs and releasing their procs. We leave it alone meanwhile.
RECOVERING = "recovering"
#: A job in one of these states needs nothing more from HTCondor. Each maps to our own name for it.
ENDED = {"complete": COMPLETE, ERROR: FAILED, "canceling": CANCELLED, "canceled": CANCELLED}
#: The states in which a job or a subjob is still under way. We change no state that is not in this list.
UNDER_WAY = (
    CREATED,
    SUBMITTED,
    *(f"{step}_{stage}" for step in ("job", "upload", "error_processing") for stage in ("submitting", "submitted")),
)
STATES = (*UNDER_WAY, RECOVERING, *ENDED)

#: The one field that holds our own marks, on jobs and on subjobs.
MARKS = "pulsar_like"
MARKS_VERSION = 3
STATS_VERSION = 1
#: This mark says that the detector still has to call `roll_up`, or to remove a proc.
PENDING = f"{MARKS}.owed"
#: This projection gives the time at which the document was saved, and the time that `now` reads.
TIMES = {"_began": {"$ifNull": [{"$min": "$transition_times.time"}, "$_update_time"]}, "_now": "$$NOW"}
#: The fields that our updates extend, and the type that each has to have unless it is absent or null.
_EXTENDED = {"transition_times": "array", "_update_time": "date", "htcondor_details": "object", MARKS: "object"}
#: This projection gives what `odd_fields` reads.
TYPES = {"_types": {name: {"$type": f"${name}"} for name in _EXTENDED}}


def odd_fields(document: Mapping[str, Any]) -> list[str]:
    """Name the fields that hold something which we could only replace, and not add to."""
    return [name for name, kind in _EXTENDED.items() if document["_types"][name] not in (kind, "missing", "null")]


def field(source: object, *path: str) -> Any:
    """Return a nested value of a document or of a model object, or None if any part of the path is absent."""
    for name in path:
        source = source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)
    return source


def now(document: Mapping[str, Any]) -> float:
    """Return when a document was read, by the slower of MongoDB's clock and ours, so that no job is given up early."""
    return float(min(document["_now"].timestamp(), time.time()))


def merged(name: str, values: Mapping[str, Any]) -> Document:
    """Return the fields of a pipeline's $set that add to a subdocument, which may be absent or null."""
    return {name: {"$mergeObjects": [f"${name}", {"$literal": values}]}}


def unless_set(**values: object) -> Document:
    """Return the fields of a pipeline's $set that store these values only where the service has stored none."""
    return {name: {"$ifNull": [f"${name}", {"$literal": value}]} for name, value in values.items()}


def marked(**marks: object) -> Document:
    return merged(MARKS, {"version": MARKS_VERSION, **marks})


def transition(state: str, **entry: object) -> Document:
    """Return the fields of a pipeline's $set that enter a state. The service's `_update_time` must never go back."""
    stamp = {"$max": [datetime.now(timezone.utc), "$_update_time"]}
    entry = {"state": state, "time": stamp, "_retry": {"$ifNull": ["$_retry", 0]}, **entry}
    times = {"$concatArrays": [{"$ifNull": ["$transition_times", []]}, [entry]]}
    return {"state": state, "_update_time": stamp, "transition_times": times}
