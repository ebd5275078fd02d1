"""An attempt as JSON text, which is part of every stored format.

Fields that have their default are left out. Fields that a later release has added are kept in `unknown_fields`, by the
place in which they were found, and are written back there.
"""

from __future__ import annotations

import json
import sys
from typing import Any, Mapping, Sequence

from ..core.attempt import NOT_SENT_YET, Attempt
from ..core.status import SUBMITTING, JobStatus, Usage

_DEFAULTS = Attempt("")
_STORED_FIELDS = frozenset(Attempt._fields) - {"unknown_fields"}
_STATUS_FIELDS, _USAGE_FIELDS = frozenset(JobStatus._fields), frozenset(Usage._fields)
_encoder = json.JSONEncoder(separators=(",", ":"), check_circular=False)


def _without_defaults(names: Sequence[str], values: Sequence[Any], defaults: Sequence[Any]) -> dict[str, Any]:
    return {name: value for name, value, default in zip(names, values, defaults) if value != default}


def _encode_status(status: JobStatus, unknown: Mapping[str, Any]) -> dict[str, Any]:
    data = _without_defaults(JobStatus._fields, status, NOT_SENT_YET)
    if "usage" in data:
        data["usage"] = status.usage._asdict()
    if unknown:
        data.update(unknown.get(f"status {status.attempt}", {}))
        if f"usage {status.attempt}" in unknown:
            data["usage"] = {**data.get("usage", {}), **unknown[f"usage {status.attempt}"]}
    return data


def encode(attempt: Attempt) -> str:
    data = _without_defaults(Attempt._fields, attempt, _DEFAULTS)
    unknown = data.pop("unknown_fields", {})
    data["status"] = _encode_status(attempt.status, unknown)
    if attempt.earlier:
        data["earlier"] = [_encode_status(status, unknown) for status in attempt.earlier]
    return _encoder.encode({**data, **unknown.get("attempt", {})} if unknown else data)


def _known(data: dict[str, Any], names: frozenset[str], place: str, unknown: dict[str, Any]) -> dict[str, Any]:
    """Move the fields that are not among `names` into `unknown`, and return the rest."""
    if not names.issuperset(data.keys()):
        unknown[place] = {name: data.pop(name) for name in sorted(data.keys() - names)}
    return data


def _decode_status(data: dict[str, Any], unknown: dict[str, Any]) -> JobStatus:
    number = data.get("attempt", 1)
    if "usage" in data:
        data["usage"] = Usage(**_known(data["usage"], _USAGE_FIELDS, f"usage {number}", unknown))
    state = sys.intern(data.pop("state", SUBMITTING))
    return JobStatus(state, **_known(data, _STATUS_FIELDS, f"status {number}", unknown))


def decode(text: str) -> Attempt:
    """Read an attempt. Raises ValueError if the text is damaged."""
    unknown: dict[str, Any] = {}
    try:
        data = _known(json.loads(text), _STORED_FIELDS, "attempt", unknown)
        data["status"] = _decode_status(data["status"], unknown)
        if "earlier" in data:
            data["earlier"] = tuple(_decode_status(status, unknown) for status in data["earlier"])
        for name in ("tag", "terms", "log", "schedd"):  # A whole batch has the same ones.
            data[name] = sys.intern(data.get(name, ""))
        return Attempt(**data, unknown_fields=unknown or None)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"not an attempt: {error}") from None
