"""The event-log reader that goes through htcondor2.JobEventLog. It is used with `event_log_reader: bindings`."""

from __future__ import annotations

import functools
import logging
import os
import tempfile

from ..core.errors import ConfigurationError
from ..eventlog import events as ev
from .helper import import_bindings

log = logging.getLogger(__name__)

# Other events say all that we need in their first lines, and the bindings take 50 times as long over each.
# The bindings also drop the resource table of an eviction, which has the requests that a job was held for.
_WITH_DETAILS = (ev.EXECUTE, ev.TERMINATED, ev.IMAGE_SIZE, ev.ABORTED, ev.HELD)


@functools.lru_cache(maxsize=None)
def _importable() -> bool:
    try:
        import_bindings()
    except ConfigurationError as error:
        # A destination's own htcondor_config can be sound while this process's configuration is not.
        log.warning("Reading event logs without the bindings: %s", error)
        return False
    return True


def read_with_bindings(text: str) -> tuple[list[ev.Event], int]:
    """Give JobEventLog a copy of the whole, sound events.

    On the live file it would hold two descriptors, sleep for a second on an event that is half written, lose the event
    after a torn one and miss a replaced file.
    """
    headers, damage = ev.split_events(text)
    wanted = [header.string for header in headers if int(header[1]) in _WITH_DETAILS]
    if not wanted or damage or not _importable():
        return ev.read_text(text)
    bindings = import_bindings()
    try:
        with tempfile.NamedTemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as copy:
            copy.write((ev.TERMINATOR.join(wanted) + ev.TERMINATOR).encode())
            copy.flush()
            with bindings.JobEventLog(copy.name) as reader:
                details = [ev.details_from_attributes(int(event.type), event) for event in reader.events(0)]
    except (bindings.HTCondorException, KeyError, ValueError, OSError):
        details = []
    if len(details) != len(wanted):
        return ev.read_text(text)
    parsed = iter(details)
    return ev.parse_events(headers, {**ev.DETAILS, **dict.fromkeys(_WITH_DETAILS, lambda _: next(parsed))}), 0
