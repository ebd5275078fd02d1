"""Detects and reads the three formats of an event log: classic text, XML and JSON."""

from __future__ import annotations

import json
import re
from typing import Any, BinaryIO, Iterator

from .events import Event, Reader, details_from_attributes

#: No real event is nearly this long. Text that grows past this size without an ending is skipped as damage.
MAX_EVENT_BYTES = 4 * 1024 * 1024
# This much is read at a time. The events of a small piece are freed before the garbage collector looks at them twice.
_PIECE_BYTES = 128 * 1024

_FIRST = re.compile(rb'(?P<text>\d\d\d \(-?\d+\.)|(?P<xml><a n=")|(?P<json>"(?:MyType|EventTypeNumber)" ?:)')
_ENDS = {"text": (b"\n...\n", b"\n...\r\n"), "xml": (b"\n</c>\n", b"\n</c>\r\n")}
_XML_PART = re.compile(r'<a n="(\w+)">|<(/?c)>|<([sir])>([^<]*)</|<b v="([tf])')
_XML_FRAME = re.compile(r"<\?xml[^<>]*>|<!DOCTYPE[^<>]*>|</?classads>")


def read_pieces(file: BinaryIO, offset: int, size: int, reader: Reader) -> Iterator[tuple[bytes, list[Event], int]]:
    """Read the whole events between `offset` and `size`. Yield each piece's bytes, events and count of damage."""
    most = _PIECE_BYTES
    while offset < size:
        file.seek(offset)
        data = file.read(min(size - offset, most))
        end = whole_events(data)
        if end:
            yield (data[:end], *read_events(data[:end], reader))
        elif len(data) == MAX_EVENT_BYTES:
            end = len(data)
            yield data, [], 1
        elif len(data) < most:
            return
        offset, most = offset + end, _PIECE_BYTES if end else MAX_EVENT_BYTES


def detect_format(data: bytes) -> str:
    first = _FIRST.search(data)
    return (first and first.lastgroup) or "text"


def whole_events(data: bytes) -> int:
    """Return how many of these bytes are whole events. The rest is still being written."""
    form = detect_format(data)
    if form == "json":
        # An indented brace closes a nested ad, not an event.
        return max((end.end() for end in re.finditer(rb"(?m)^(?:\{.*)?\}\r?\n", data)), default=0)
    last = 0
    for end in _ENDS[form]:
        found = data.rfind(end, max(0, last - 1))
        last = last if found < 0 else found + len(end)
    return last


def read_events(data: bytes, reader: Reader) -> tuple[list[Event], int]:
    """Return the events in bytes of any format, and the number of damaged stretches. `reader` reads classic text."""
    form = detect_format(data)
    text = data.decode("utf-8", "replace")
    if "\r" in text:
        text = text.replace("\r\n", "\n")
    if form == "text":
        return reader(text)
    events, damage = [], 0
    for ad in _xml_ads(text) if form == "xml" else _json_ads(text):
        try:
            number, when = int(ad["EventTypeNumber"]), str(ad["EventTime"])
            details = details_from_attributes(number, ad)
            events.append((number, int(ad.get("Cluster", -1)), int(ad.get("Proc", -1)), when, details))
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            damage += 1
    return events, damage


def _json_ads(text: str) -> Iterator[Any]:
    """Yield each event's attributes, and an empty mapping for each damaged stretch."""
    decoder = json.JSONDecoder(strict=False)
    for piece in re.split(r'\n(?=\{)|(?=\{\n  ")', text):
        piece = piece.strip(" \t\n.,[]")
        if "\0" in piece:
            yield {}
        elif piece:
            try:
                ad, end = decoder.raw_decode(piece)
            except (ValueError, RecursionError):
                ad, end = {}, len(piece)
            yield ad
            if end < len(piece):
                yield {}


def _xml_ads(text: str) -> Iterator[Any]:
    # The log is no XML document (it has no root until it is closed), and a parser would stop at the first damage.
    for piece in re.split(r'(?<!">)(?=<c>)|(?=<c>\n    <a)', _XML_FRAME.sub("", text)):
        event, end, junk = piece.partition("\n</c>")
        if end:
            yield {} if "\0" in event else _xml_ad(event + end)
        if (junk if end else event).strip():
            yield {}


def _xml_ad(text: str) -> Any:
    stack: list[dict[str, Any]] = [{}]
    name = ""
    for attribute, bracket, kind, value, boolean in _XML_PART.findall(text):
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
            stack[-1][name] = float(value) if number else _xml_string(value)
    return stack[0].get("", {}) if len(stack) == 1 else {}


def _xml_string(text: str) -> str:
    """Undo XML's escapes, and then those of a ClassAd string, which has each byte beyond ASCII in octal."""
    from html import unescape

    def byte(escape: re.Match[bytes]) -> bytes:
        return bytes([int(escape[1], 8)]) if escape[1] else {b"n": b"\n", b"t": b"\t"}.get(escape[2], escape[2])

    return re.sub(rb'\\(?:([0-3][0-7]{2})|([nt"\\]))', byte, unescape(text).encode()).decode("utf-8", "replace")
