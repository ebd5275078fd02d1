"""Parses durations, sizes, counts and booleans as people write them. A parser's ValueError says what it expects."""

from __future__ import annotations

import enum
import json
import math
import os
import re
from typing import Any, Iterator, Mapping

from .errors import redact

_NUMBER = r"(?:\d{1,15}(?:\.\d*)?|\.\d+)"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_SPAN = rf"({_NUMBER})\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?|w(?:eeks?)?)\s*"
_CLOCK = re.compile(r"(?:(\d{1,6})-(?=\d+:\d+:))?(?:(\d{1,9}):)?(\d{1,9}):([0-5]?\d)")
# This is how Python prints a timedelta, and so how one is stored.
_TIMEDELTA = re.compile(r"(?:(\d{1,9}) days?, )?(\d\d?):([0-5]\d):([0-5]\d(?:\.\d{1,6})?)")
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgtp])(?:i?b|i)?|(b))?")
_KIB = {"b": 1 / 1024, "k": 1, "m": 1024, "g": 1024**2, "t": 1024**3, "p": 1024**4}
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_SECRET = re.compile(r"(?i)((?:passw|secret|(?<!sci)token|credential|api.?key)\w{0,40}['\"]?\s?[=:]\s?).+")


def _text(value: object) -> str:
    return str(value).strip().lower()


def storable(value: Any) -> Any:
    """Turn a setting's value, or a mapping of settings, into JSON data that means the same.

    Destination passes every value through this before it parses it, so what is checked is what is stored.
    """
    if isinstance(value, enum.Enum):
        return storable(value.value)
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, Mapping):
        return {str(storable(key)): storable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, range)):
        return [storable(item) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted(map(storable, value), key=lambda item: (len(str(item)), str(item)))
    if isinstance(value, (bytes, os.PathLike)):
        return os.fsdecode(value)
    # An object that has no text of its own is left for Destination to refuse.
    return value if str(value) == object.__repr__(value) or isinstance(value, Iterator) else str(value)


def conceal(text: str) -> str:
    """Prepare a user's text for a message, by blanking the rest of any line that names a password or token."""
    return _SECRET.sub(r"\1***", redact(text))


def excerpt(text: str) -> str:
    """Return the start of a text. It is concealed first, since half of a URL does not show where its password ends."""
    text = conceal(text[:4000])
    return text[:200] + "..." if len(text) > 200 else text


def parse_duration(value: object) -> float:
    """Return the seconds in a number, a timedelta, MM:SS, HH:MM:SS, D-HH:MM:SS or spans such as `1h 30m`."""
    text = _text(value)
    if re.fullmatch(_NUMBER, text):
        return float(text)
    clock = _CLOCK.fullmatch(text)
    if clock and (clock.group(2) is None or int(clock.group(3)) < 60):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60.0 + seconds
    printed = _TIMEDELTA.fullmatch(text)
    if printed:
        parts = (float(part or 0) for part in printed.groups())
        return sum(part * _SECONDS[unit] for part, unit in zip(parts, "dhms"))
    if len(text) < 80 and re.fullmatch(f"(?:{_SPAN})+", text):
        return sum(float(number) * _SECONDS[unit[0]] for number, unit in re.findall(_SPAN, text))
    raise ValueError("expected a duration such as 3600, 90m, 2h, MM:SS, HH:MM:SS or D-HH:MM:SS")


def parse_size(value: object, unit: str = "m") -> int:
    """Return a size in whole `unit`s (k or m), rounded up. A bare number is in `unit`. K, M, G and T count in 1024s."""
    size = _SIZE.fullmatch(_text(value))
    if not size or not float(size.group(1)):
        raise ValueError(f"expected a size above zero such as 512M, 4G or 4 GiB (a bare number is {unit.upper()}iB)")
    exact = float(size.group(1)) * _KIB[size.group(2) or size.group(3) or unit] / _KIB[unit]
    # Templates render 4 as 4.000000000000001, which should not cost another unit.
    return max(1, math.ceil(round(exact, 6)))


def parse_count(value: object) -> int:
    count = re.fullmatch(r"(\d{1,15})(?:\.0*)?", _text(value))
    if not count:
        raise ValueError("expected a whole number, 0 or more")
    return int(count.group(1))


def parse_boolean(value: object) -> bool:
    try:
        return _BOOLEANS[_text(value)]
    except KeyError:
        raise ValueError("expected true or false") from None


def parse_list(value: object) -> list[str]:
    """Return the items of a list, or of a comma-separated text."""
    items = value if isinstance(value, (list, tuple)) else str(value).split(",")
    return [str(item).strip() for item in items if str(item).strip()]


def format_duration(seconds: float) -> str:
    parts = []
    left = round(seconds)
    for unit in "dhms":
        amount, left = divmod(left, _SECONDS[unit])
        if amount:
            parts.append(f"{amount}{unit}")
    return " ".join(parts) or "0s"


def format_size(mib: float) -> str:
    return f"{mib / 1024:g} GiB" if mib >= 1024 and mib % 256 == 0 else f"{mib:.0f} MiB"


def decode_text(data: bytes) -> str:
    """Decode UTF-8, -16 or -32 with any line ends. What does not decode becomes U+FFFD."""
    return data.decode(json.detect_encoding(data), "replace").replace("\r\n", "\n").replace("\r", "\n")
