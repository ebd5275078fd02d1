"""What happened to each job in any event log."""

from __future__ import annotations

import logging
import os

from .destination import Destination
from .errors import ConfigurationError
from .events import Reader, read_text
from .formats import MAX_EVENT_BYTES, read_events, whole_events
from .outcomes import status_of
from .status import JobStatus
from .summary import EventLogSummary, fold
from .values import decode_text

log = logging.getLogger(__name__)
#: The whole file is read at once, as its encoding is not known.
MAX_LOG_BYTES = 1024**3


def summarize(path: str | os.PathLike[str], reader: Reader = read_text) -> list[EventLogSummary]:
    """A summary of each job in a log of any format and encoding. Damage is skipped, with a warning."""
    try:
        if os.stat(path).st_size > MAX_LOG_BYTES:
            raise ConfigurationError(f"{path} is larger than the limit of 1 GiB for an event log: split it")
        with open(path, "rb") as file:
            data = decode_text(file.read(MAX_LOG_BYTES)).encode("utf-8", "replace").rstrip() + b"\n"
    except OSError as error:
        raise ConfigurationError(f"{path} cannot be read: {error.strerror}") from None
    summaries: dict[tuple[int, int], EventLogSummary] = {}
    displaced, damage, offset, count = [], 0, 0, 0
    while offset < len(data):
        piece = data[offset : offset + MAX_EVENT_BYTES]
        end = whole_events(piece)
        if end:
            events, skipped = read_events(piece[:end], reader)
            displaced += fold(events, summaries)
            damage, count = damage + skipped, count + len(events)
        elif len(piece) == MAX_EVENT_BYTES:
            log.warning("%s: skipped an event that is longer than the limit of 4 MiB", path)
        elif count and piece.strip() not in (b"", b"</classads>", b"]", b"..."):
            log.warning("%s ends in the middle of an event, which was left out", path)
        offset += end or len(piece)
    if not count and data.strip():
        raise ConfigurationError(f"{path} is not an HTCondor event log: it holds no whole event")
    if damage:
        log.warning("%s: skipped %d damaged part%s; events may be missing", path, damage, "s" * (damage > 1))
    return sorted([*displaced, *summaries.values()], key=lambda summary: (summary.cluster, summary.proc))


def explain(path: str | os.PathLike[str], destination: Destination | None = None) -> list[JobStatus]:
    """The status of each job in a log. No policy is applied, so a log that ends in a hold gives `held`."""
    destination = destination or Destination()
    return [status_of(summary, destination) for summary in summarize(path)]
