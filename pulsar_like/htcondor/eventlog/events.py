"""Parses the text of an event log into events. Nothing here opens a file."""

from __future__ import annotations

import re
import sys
from typing import Any, Callable, Dict, List, Mapping, Optional, Tuple

SUBMIT = 0
EXECUTE = 1
EVICTED = 4
TERMINATED = 5
IMAGE_SIZE = 6
SHADOW_EXCEPTION = 7
ABORTED = 9
HELD = 12
RELEASED = 13
DISCONNECTED = 22
RECONNECTED = 23
RECONNECT_FAILED = 24
FILE_TRANSFER = 40

#: An event is its number, cluster, proc, time as written, and details. The details depend on the number:
#:   SUBMIT      our tag, or None
#:   EXECUTE     (host, the slot's memory in MiB, the slot's disk in KiB)
#:   EVICTED     Resources                 TERMINATED  (exit code, signal, Resources)
#:   IMAGE_SIZE  peak memory in MiB        ABORTED     the reason
#:   HELD        (code, subcode, reason)   any other   None
#: Events are plain tuples, because a log can hold hundreds of thousands of them.
Event = Tuple[int, int, int, str, Any]
#: These are a run's CPU seconds, its memory used and requested in MiB, and its disk used and requested in KiB.
Resources = Tuple[Optional[int], Optional[int], Optional[int], Optional[int], Optional[int]]
#: A reader turns the text of whole events into events, and counts the damaged stretches that it skipped.
Reader = Callable[[str], Tuple[List[Event], int]]

TERMINATOR = "\n...\n"
_HEADER = re.compile(
    r"(\d\d\d) \((-?\d{1,10})\.(-?\d{1,10})\.-?\d+\) "
    r"((?:\d\d\d\d-[01]\d-[0-3]\d[ T]|[01]\d/[0-3]\d(?:/\d+)? )[0-2]\d:[0-5]\d:[0-6]\d(?:[.\d]*Z)?)(?!\d)",
    re.ASCII,
)
# These patterns start with a literal where they can, which makes a search several times as fast.
_TAG = re.compile(r"pl-(?<!\wpl-)[0-9a-f]{20}\b")
_SLOT = re.compile(r"SlotName: (?:[^\s@]*@)+(\S+)")
_ADDRESS = re.compile(r"host: (\S+)")
_ALIAS = re.compile(r"alias=([^&>]+)")
_HOST = re.compile(r"<?(\[[^]]*\]|[^:>?]+)")
_PROVISIONED = re.compile(r"Memory = (?<=\sMemory = )(\d{1,15})")
_PROVISIONED_DISK = re.compile(r"Disk = (?<=\sDisk = )(\d{1,15})")
_CPU = re.compile(r"Usr (\d{1,9}) (\d\d):(\d\d):(\d\d), Sys (\d{1,9}) (\d\d):(\d\d):(\d\d)")
_EXIT = re.compile(r"termination \((?:return value (-?\d{1,10})|signal (\d{1,10}))\)")
# A row of the resource table has the usage, which can be blank, the request and the allocation.
_ROW = r" +: +(?:(\d{1,15})(?:\.\d+)? +)?(\d{1,15}) +\d"
_MEMORY_ROW = re.compile(r"Memory \(MB\)" + _ROW)
_DISK_ROW = re.compile(r"Disk \(KB\)" + _ROW)
_MEMORY_USAGE = re.compile(r"\n[ \t]*(\d{1,15}) +- +MemoryUsage")
_HOLD_CODES = re.compile(r"\n[ \t]*Code (\d{1,10}) Subcode (-?\d{1,10})\s*$")
# These events give a reason or a note on an indented line. The pattern matches what can follow that line.
_FREE_TEXT = ("000", "004", "007", "009", "012", "013", "021")
_AFTER_FREE_TEXT = re.compile(r".*(?:$|\n[ \t]*(?:Code \d+ Subcode|\d+ +- +Run Bytes|Partitionable Resources))")
# Event 028 lists attributes, reasons among them.
_REST_OF_STRING = re.compile(r'.*"(?:\n|$)')


def _tag(text: str) -> str | None:
    match = _TAG.search(text)
    return sys.intern(match.group()) if match else None


def _host(address: str) -> str | None:
    match = _ALIAS.search(address) or _HOST.match(address)
    return match[1] if match else None


def _cpu(text: str) -> int | None:
    match = _CPU.search(text)
    if not match:
        return None
    d, h, m, s, sys_d, sys_h, sys_m, sys_s = map(int, match.groups())
    return (d + sys_d) * 86400 + (h + sys_h) * 3600 + (m + sys_m) * 60 + s + sys_s


def _execute(text: str) -> tuple[str | None, int | None, int | None]:
    slot, memory, disk = _SLOT.search(text), _PROVISIONED.search(text), _PROVISIONED_DISK.search(text)
    address = None if slot else _ADDRESS.search(text)
    host = slot[1] if slot else _host(address[1] if address else "")
    return host, int(memory[1]) if memory else None, int(disk[1]) if disk else None


def _image_size(text: str) -> int | None:
    match = _MEMORY_USAGE.search(text)
    return int(match[1]) if match else None


def _row(match: re.Match[str] | None) -> tuple[int | None, int | None]:
    return (int(match[1]) if match[1] else None, int(match[2])) if match else (None, None)


def _resources(text: str) -> Resources:
    return (_cpu(text), *_row(_MEMORY_ROW.search(text)), *_row(_DISK_ROW.search(text)))


def _terminated(text: str) -> tuple[int | None, int | None, Resources]:
    match = _EXIT.search(text)
    if not match:
        raise ValueError("no exit status")
    code, signal = match.groups()
    return int(code) if code else None, int(signal) if signal else None, _resources(text)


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
    EVICTED: _resources,
    TERMINATED: _terminated,
    IMAGE_SIZE: _image_size,
    ABORTED: _reason,
    HELD: _held,
}


def details_from_attributes(number: int, ad: Mapping[str, Any]) -> Any:
    """Return the same details from an event's attributes, as the bindings and XML or JSON logs give them."""
    if number == SUBMIT:
        return _tag(f"{ad.get('LogNotes')} {ad.get('UserNotes')}")
    if number == EXECUTE:
        slot = ad.get("ExecuteProps") or {}
        _, at, machine = str(ad.get("SlotName", "")).rpartition("@")
        host = machine if at else _host(str(ad.get("ExecuteHost", "")))
        return host, whole(slot.get("Memory")), whole(slot.get("Disk"))
    if number == EVICTED:
        return _resources_from_attributes(ad)
    if number == TERMINATED:
        normal = ad["TerminatedNormally"]
        code, signal = (int(ad["ReturnValue"]), None) if normal else (None, int(ad["TerminatedBySignal"]))
        return code, signal, _resources_from_attributes(ad)
    if number == IMAGE_SIZE:
        return whole(ad.get("MemoryUsage"))
    if number == ABORTED:
        return str(ad.get("Reason", "")).strip()
    if number == HELD:
        reason = str(ad.get("HoldReason", "")).strip()
        return int(ad.get("HoldReasonCode", 0)), int(ad.get("HoldReasonSubCode", 0)), reason
    return None


def _resources_from_attributes(ad: Mapping[str, Any]) -> Resources:
    memory = whole(ad.get("MemoryUsage")), whole(ad.get("RequestMemory"))
    return (_cpu(str(ad.get("RunRemoteUsage"))), *memory, whole(ad.get("DiskUsage")), whole(ad.get("RequestDisk")))


def whole(value: object) -> int | None:
    """Return an attribute as an integer, or None if it is undefined or an expression."""
    return int(value) if type(value) in (int, float) and isinstance(value, (int, float)) else None


def split_events(text: str) -> tuple[list[re.Match[str]], int]:
    """Return the header of each whole event, and the number of damaged stretches. A header's `string` is its event."""
    blocks = text.split(TERMINATOR)
    rest = blocks.pop()
    headers = list(filter(None, map(_HEADER.match, blocks)))
    # Every header holds ".000) ", so this count finds a torn event without looking at each block.
    if not rest and text.count(".000) ") == len(blocks) == len(headers) and "\0" not in text:
        return headers, 0
    sound, damage = [], 0
    for block in re.split(r"\n\.\.\.[ \t]*(?=\n)", text)[:-1]:
        # NULs stand for lost bytes, and what follows them may be the end of another job's event.
        starts = [match.start() for match in _HEADER.finditer(block, block.rfind("\0") + 1)]
        start = starts[0] if starts else len(block)
        for later in starts[1:]:
            if not _is_quoted(block, start, later):
                start = later
        damage += bool(block[:start].strip()) or len(starts) > 1
        sound.append(re.sub(r"\n\s*\n", "\n", block[start:]).rstrip())
    return list(filter(None, map(_HEADER.match, sound))), damage


def _is_quoted(block: str, start: int, later: int) -> bool:
    """Tell whether the header at `later` is quoted inside the event at `start`, rather than following a torn event."""
    line = block.rfind("\n", start, later) + 1
    if not line or line == later:
        return False
    if block.startswith(_FREE_TEXT, start):
        return block[line] in " \t" and bool(_AFTER_FREE_TEXT.match(block, later))
    return block.startswith("028", start) and bool(_REST_OF_STRING.match(block, later))


def parse_events(headers: list[re.Match[str]], details: Mapping[int, Callable[[str], Any]] = DETAILS) -> list[Event]:
    """Make an event of each header from `split_events`. An event that lacks its essential details is left out."""
    events = []
    for header in headers:
        digits, cluster, proc, when = header.groups()
        number = int(digits)
        parse = details.get(number)
        try:
            events.append((number, int(cluster), int(proc), when, parse(header.string) if parse else None))
        except ValueError:
            continue
    return events


def read_text(text: str) -> tuple[list[Event], int]:
    """Read classic event-log text. This is the default reader, and it needs no bindings."""
    headers, damage = split_events(text)
    events = parse_events(headers)
    return events, damage + len(headers) - len(events)
