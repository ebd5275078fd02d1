"""The three formats of an event log: classic text, XML and JSON."""

from __future__ import annotations

import json
import re
from typing import Any, Iterator

from .events import Event, Reader, details_from_attributes

#: Longer than any real event by far. What grows past it without an end is skipped as damage.
MAX_EVENT_BYTES = 4 * 1024 * 1024

_FIRST = re.compile(rb"(?m)^\s*(?:(?P<text>\d\d\d \()|(?P<xml><c>|<\?xml)|(?P<json>\{\s*\"))")
_ENDS = {"text": (b"\n...\n", b"\n...\r\n"), "xml": (b"\n</c>\n", b"\n</c>\r\n"), "json": (b"}\n", b"}\r\n")}
_XML_PART = re.compile(r'<a n="(\w+)">|<(/?c)>|<([sir])>([^<]*)</|<b v="([tf])')


def detect_format(data: bytes) -> str:
    first = _FIRST.search(data[:65536])
    return (first and first.lastgroup) or "text"


def whole_events(data: bytes) -> int:
    """How many of these bytes are whole events. The rest is still being written."""
    form = detect_format(data)
    if form == "json":
        # An indented brace closes a nested ad, not an event.
        return max((end.end() for end in re.finditer(rb"(?m)^(?:\{.*)?\}\r?\n", data)), default=0)
    return max(data.rfind(end) + len(end) if end in data else 0 for end in _ENDS[form])


def read_events(data: bytes, reader: Reader) -> tuple[list[Event], int]:
    """The events in bytes of any format, and the number of damaged stretches. `reader` reads the classic one."""
    form = detect_format(data)
    text = data.decode("utf-8", "replace")
    if "\r" in text:
        text = text.replace("\r\n", "\n")
    if form == "text":
        return reader(text)
    events, damage = [], 0
    for ad in _xml_ads(text) if form == "xml" else _json_ads(text):
        try:
            number, when = int(ad["EventTypeNumber"]), str(ad["EventTime"])[:19]
            details = details_from_attributes(number, ad)
            events.append((number, int(ad.get("Cluster", -1)), int(ad.get("Proc", -1)), when, details))
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            damage += 1
    return events, damage


def _json_ads(text: str) -> Iterator[Any]:
    """Each event's attributes, and an empty mapping for each damaged stretch."""
    decoder = json.JSONDecoder(strict=False)
    for piece in re.split(r"\n(?=\{)", text):
        piece = piece.strip(" \t\n.,[]")
        if piece:
            try:
                ad, end = decoder.raw_decode(piece)
            except (ValueError, RecursionError):
                ad, end = {}, len(piece)
            yield ad
            if end < len(piece):
                yield {}


def _xml_ads(text: str) -> Iterator[Any]:
    from html import unescape

    # The log is no XML document (it has no root until it is closed), and a parser would stop at the first damage.
    for piece in re.split(r"\n(?=<c>)", "\n" + text)[1:]:
        stack: list[dict[str, Any]] = [{}]
        name = ""
        for attribute, bracket, kind, value, boolean in _XML_PART.findall(piece):
            if attribute:
                name = attribute
            elif bracket == "c":
                stack[-1][name] = nested = {}  # type: ignore[var-annotated]
                stack.append(nested)
            elif bracket and len(stack) > 1:
                stack.pop()
            elif boolean:
                stack[-1][name] = boolean == "t"
            elif kind:
                number = kind != "s" and re.fullmatch(r"[-+]?\d+(\.\d*)?([eE][-+]?\d\d?)?", value)
                stack[-1][name] = float(value) if number else unescape(value)
        yield stack[0].get("", {}) if len(stack) == 1 else {}
