"""Event-log text to events. Pure: nothing here opens a file."""

from __future__ import annotations

import re
from typing import Any, Callable, Dict, List, Mapping, Tuple

SUBMIT = 0
EXECUTE = 1
EVICTED = 4
TERMINATED = 5
IMAGE_SIZE = 6
SHADOW_EXCEPTION = 7
ABORTED = 9
HELD = 12
RELEASED = 13
RECONNECTED = 23
RECONNECT_FAILED = 24

#: Number, cluster, proc, time as written, and details. The details depend on the number:
#:   SUBMIT      our tag, or None          EXECUTE     (host, MiB provisioned)
#:   EVICTED     CPU seconds               TERMINATED  (exit code, signal, CPU seconds, peak MiB)
#:   IMAGE_SIZE  peak MiB                  ABORTED     the reason
#:   HELD        (code, subcode, reason)   any other   None
#: Plain tuples, because a log can hold hundreds of thousands.
Event = Tuple[int, int, int, str, Any]
#: Turns the text of whole events into events, and counts the damaged stretches that it skipped.
Reader = Callable[[str], Tuple[List[Event], int]]

TERMINATOR = "\n...\n"
_HEADER = re.compile(
    r"(\d\d\d) \((-?\d{1,10})\.(-?\d{1,10})\.-?\d+\) "
    r"((?:\d{4}-[01]\d-[0-3]\d[ T]|[01]\d/[0-3]\d(?:/\d+)? )[0-2]\d:[0-5]\d:[0-6]\d)"
)
_TAG = re.compile(r"\bpl-[0-9a-f]{20}\b")
_SLOT = re.compile(r"\tSlotName: (\S+)")
_ADDRESS = re.compile(r"host: (\S+)")
_HOST = re.compile(r"alias=([^&>]+)|^<?(\[[^]]*\]|[^:>?]+)(?!.*alias=)")
_PROVISIONED = re.compile(r"\tMemory = (\d{1,15})")
_CPU = re.compile(r"Usr (\d{1,9}) (\d\d):(\d\d):(\d\d), Sys (\d{1,9}) (\d\d):(\d\d):(\d\d)")
_EXIT = re.compile(r"termination \((?:return value (-?\d{1,10})|signal (\d{1,10}))\)")
_MEMORY_ROW = re.compile(r"Memory \(MB\) +: +(\d{1,15})(?:\.\d+)? +\d+ +\d")
_MEMORY_USAGE = re.compile(r"\t(\d{1,15})  -  MemoryUsage")
_HOLD_CODES = re.compile(r"\n\s*Code (\d{1,10}) Subcode (-?\d{1,10})\s*$")
# Events that quote a person's words, which could look like the start of another event.
_FREE_TEXT = ("000", "004", "007", "008", "009", "012", "013", "021", "028")


def _number(match: re.Match[str] | None) -> int | None:
    return int(match.group(1)) if match else None


def _tag(text: str) -> str | None:
    match = _TAG.search(text)
    return match.group() if match else None


def _host(slot: str, address: str) -> str | None:
    if "@" in slot:
        return slot.rpartition("@")[2]
    match = _HOST.search(address)
    return match.group(1) or match.group(2) if match else None


def _cpu(text: str) -> int | None:
    match = _CPU.search(text)
    if not match:
        return None
    d, h, m, s, sys_d, sys_h, sys_m, sys_s = map(int, match.groups())
    return (d + sys_d) * 86400 + (h + sys_h) * 3600 + (m + sys_m) * 60 + s + sys_s


def _execute(text: str) -> tuple[str | None, int | None]:
    slot = _SLOT.search(text)
    if slot and "@" in slot.group(1):
        host = _host(slot.group(1), "")
    else:
        address = _ADDRESS.search(text)
        host = _host("", address.group(1) if address else "")
    return host, _number(_PROVISIONED.search(text))


def _terminated(text: str) -> tuple[int | None, int | None, int | None, int | None]:
    match = _EXIT.search(text)
    if not match:
        raise ValueError("no exit status")
    code, signal = match.groups()
    return int(code) if code else None, int(signal) if signal else None, _cpu(text), _number(_MEMORY_ROW.search(text))


def _reason(text: str) -> str:
    return text.partition("\n")[2].lstrip().partition("\n")[0].strip()


def _held(text: str) -> tuple[int, int, str]:
    codes = _HOLD_CODES.search(text)
    if not codes:
        return 0, 0, _reason(text)
    return int(codes.group(1)), int(codes.group(2)), _reason(text[: codes.start()])


DETAILS: Dict[int, Callable[[str], Any]] = {
    SUBMIT: _tag,
    EXECUTE: _execute,
    EVICTED: _cpu,
    TERMINATED: _terminated,
    IMAGE_SIZE: lambda text: _number(_MEMORY_USAGE.search(text)),
    ABORTED: _reason,
    HELD: _held,
}


def details_from_attributes(number: int, ad: Mapping[str, Any]) -> Any:
    """The same details from an event's attributes, as the bindings and XML or JSON logs give them."""
    if number == SUBMIT:
        return _tag(f"{ad.get('LogNotes')} {ad.get('UserNotes')}")
    if number == EXECUTE:
        memory = (ad.get("ExecuteProps") or {}).get("Memory")
        return _host(str(ad.get("SlotName", "")), str(ad.get("ExecuteHost", ""))), whole(memory)
    if number == EVICTED:
        return _cpu(str(ad.get("RunRemoteUsage")))
    if number == TERMINATED:
        normal = ad["TerminatedNormally"]
        code, signal = (int(ad["ReturnValue"]), None) if normal else (None, int(ad["TerminatedBySignal"]))
        return code, signal, _cpu(str(ad.get("RunRemoteUsage"))), whole(ad.get("MemoryUsage"))
    if number == IMAGE_SIZE:
        return whole(ad.get("MemoryUsage"))
    if number == ABORTED:
        return str(ad.get("Reason", "")).strip()
    if number == HELD:
        reason = str(ad.get("HoldReason", "")).strip()
        return int(ad.get("HoldReasonCode", 0)), int(ad.get("HoldReasonSubCode", 0)), reason
    return None


def whole(value: object) -> int | None:
    """An attribute as an integer, or None if it is undefined or an expression."""
    return int(value) if type(value) in (int, float) and isinstance(value, (int, float)) else None


def split_events(text: str) -> tuple[list[str], int]:
    """The text of each whole event, without the junk and torn events between them, and how often that was."""
    blocks = text.split(TERMINATOR)
    rest = blocks.pop()
    # Every header holds ".000) ", so this count finds a torn event without looking at each block.
    if not rest and text.count(".000) ") == len(blocks) and "\0" not in text and all(map(_HEADER.match, blocks)):
        return blocks, 0
    sound, damage = [], 0
    for block in re.split(r"\n\.\.\.[ \t]*(?=\n)", text)[:-1]:
        headers = [match.start() for match in _HEADER.finditer(block)]
        start = headers[0] if headers else len(block)
        for later in headers[1:]:
            line = block.rfind("\n", 0, later) + 1
            if not (block.startswith(_FREE_TEXT, start) and line > start and block[line] in " \t"):
                start = later
        damage += bool(block[:start].strip()) or "\0" in block or len(headers) > 1
        if headers:
            sound.append(re.sub(r"\n\s*\n", "\n", block[start:].replace("\0", "")).rstrip())
    return sound, damage


def parse_events(blocks: list[str], details: Mapping[int, Callable[[str], Any]] = DETAILS) -> list[Event]:
    """An event for each block of `split_events`, but for those that lack what their number promises."""
    events = []
    for header in filter(None, map(_HEADER.match, blocks)):
        digits, cluster, proc, when = header.groups()
        number = int(digits)
        parse = details.get(number)
        try:
            events.append((number, int(cluster), int(proc), when, parse(header.string) if parse else None))
        except ValueError:
            continue
    return events


def read_text(text: str) -> tuple[list[Event], int]:
    """The reader that needs no bindings."""
    blocks, damage = split_events(text)
    events = parse_events(blocks)
    return events, damage + len(blocks) - len(events)
