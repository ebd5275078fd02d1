"""An attempt as JSON."""

from __future__ import annotations

import json
import sys
from typing import Any

from ..core.attempt import Attempt
from ..core.status import SUBMITTING, JobStatus, Usage

_UNSENT = JobStatus(SUBMITTING)
_DEFAULTS = Attempt("")
_encoder = json.JSONEncoder(separators=(",", ":"), check_circular=False)


def _encode_status(status: JobStatus) -> dict[str, Any]:
    data: dict[str, Any]
    data = {name: value for name, value, default in zip(JobStatus._fields, status, _UNSENT) if value != default}
    if "usage" in data:
        data["usage"] = status.usage._asdict()
    return data


def _decode_status(data: dict[str, Any]) -> JobStatus:
    if "usage" in data:
        data["usage"] = Usage(**data["usage"])
    return JobStatus(sys.intern(data.pop("state", SUBMITTING)), **data)


def encode(attempt: Attempt) -> str:
    """JSON without the fields that have their default. This is part of every stored format."""
    data: dict[str, Any]
    data = {name: value for name, value, default in zip(Attempt._fields, attempt, _DEFAULTS) if value != default}
    data["status"] = _encode_status(attempt.status)
    if attempt.earlier:
        data["earlier"] = [_encode_status(status) for status in attempt.earlier]
    return _encoder.encode(data)


def decode(text: str) -> Attempt:
    """Raises ValueError if the text is damaged."""
    try:
        data = json.loads(text)
        data["status"] = _decode_status(data["status"])
        if "earlier" in data:
            data["earlier"] = tuple(map(_decode_status, data["earlier"]))
        for name in ("tag", "terms", "log"):  # The same for a whole batch.
            data[name] = sys.intern(data.get(name, ""))
        return Attempt(**data)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"not an attempt: {error}") from None
