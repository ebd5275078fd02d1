"""Reports what happened to each job in any event log, with no pool and no ledger."""

from __future__ import annotations

import io
import logging
import os
import re

from ..core.destination import Destination
from ..core.errors import ConfigurationError
from ..core.policy import policy_of
from ..core.status import JobStatus
from ..core.values import decode_text
from ..eventlog.events import Reader, read_text
from ..eventlog.formats import read_pieces
from ..eventlog.summary import EventLogSummary, fold
from .outcomes import status_of

log = logging.getLogger(__name__)
#: The whole file is read at once, as its encoding is not known.
MAX_LOG_BYTES = 1024**3


def _read(path: str | os.PathLike[str]) -> bytes:
    """Read a log, and undo the changes of encoding and whitespace that an editor may have made."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size  # A pipe has no size.
            data = b"" if size > MAX_LOG_BYTES else file.read(size or MAX_LOG_BYTES + 1)
    except OSError as error:
        raise ConfigurationError(f"{path} cannot be read: {error.strerror}") from None
    if max(size, len(data)) > MAX_LOG_BYTES:
        raise ConfigurationError(f"{path} is larger than the limit of 1 GiB for an event log: split it")
    text = re.sub(r"\n(\.\.\.|</c>|\})[ \t]+(?=\n)", r"\n\1", decode_text(data))
    return text.encode("utf-8", "replace").rstrip(b" \t\n\x1a") + b"\n"


def summarize(path: str | os.PathLike[str], reader: Reader = read_text) -> list[EventLogSummary]:
    """Return a summary of each job in a log of any format and encoding. Damage is skipped, with a warning."""
    data = _read(path)
    summaries: dict[tuple[int, int], EventLogSummary] = {}
    displaced, damage, offset, count = [], 0, 0, 0
    for piece, events, skipped in read_pieces(io.BytesIO(data), 0, len(data), reader):
        displaced += fold(events, summaries)
        damage, offset, count = damage + skipped, offset + len(piece), count + len(events)
    if not count and data.strip():
        raise ConfigurationError(f"{path} is not an HTCondor event log: it holds no whole event")
    if data[offset:].strip() not in (b"", b"</classads>", b"]", b"..."):
        log.warning("%s ends in the middle of an event, which was left out", path)
    if damage:
        log.warning("%s: skipped %d damaged part%s; events may be missing", path, damage, "s" if damage > 1 else "")
    return sorted([*displaced, *summaries.values()], key=lambda summary: (summary.cluster, summary.proc))


def explain(path: str | os.PathLike[str], destination: Destination | None = None) -> list[JobStatus]:
    """Return the status of each job in a log. No policy is applied, so a log that ends in a hold gives `held`."""
    policy = policy_of(destination or Destination())
    return [status_of(summary, policy) for summary in summarize(path)]
