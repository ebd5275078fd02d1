"""Names the markers by which the launcher reports, and says what it means when one is missing.

A marker is an empty file among a job's outputs. HTCondor holds a job that ends without one, and gives its name.
"""

from __future__ import annotations

import re
import zlib
from urllib.parse import quote, unquote

from .holds import HOLD_REASON_JOB_POLICY, OUTPUT_HOLDS, SUBCODE_WALLTIME, Hold

#: The name of the launcher's file begins so.
LAUNCHER_PREFIX = "pulsar-like-launcher-"
ENDED = ".pulsar-like-ended"
STARTED = ".pulsar-like-started"
IN_TIME = ".pulsar-like-in-time"
#: The program ended with an exit code. It is asked for only in a container, which hides a death by signal.
EXITED = ".pulsar-like-exited"
GATHERED = ".pulsar-like-gathered"
WITHIN_LIMIT = ".pulsar-like-within-limit"
_MADE = ".pulsar-like-made-"
#: Outside a scratch directory there are no markers, and the launcher dies of this real-time signal in STARTED's place.
NOT_STARTED_SIGNAL = 63

#: A job that names no outputs gets its subdirectories back only if they hold no more than this.
MOST_FILES, MOST_BYTES = 10_000, 1024**3

#: The launcher has stopped the job at its time limit, so its files were not lost with its scratch directory.
STOPPED_IN_TIME = Hold(HOLD_REASON_JOB_POLICY, SUBCODE_WALLTIME, "the job was stopped, and what it wrote has come back")
KILLED = Hold(12, 0, "its program was killed by a signal")
_HOLDS = {
    ENDED: Hold(12, 0, "its launcher was killed before it could gather the job's files"),
    STARTED: Hold(6, 0, "it is missing on the machine, or its interpreter is, or it cannot run there: see its stderr"),
    IN_TIME: STOPPED_IN_TIME,
    EXITED: KILLED,
    GATHERED: Hold(12, 0, "the job's files could not be gathered on its machine: see its stderr"),
    WITHIN_LIMIT: Hold(
        12,
        0,
        f"the job wrote more than 1 GiB or {MOST_FILES:,} files in subdirectories, so only the files at the top have"
        " come back. Name its outputs with --output, or ask for none with --output /dev/null",
    ),
}
_MISSING = re.compile(r"reading from file .*?/(\.pulsar-like-[\w.%~-]+): \(errno 2\)")


def made(output: str) -> str:
    """Return the marker which says that the job has made this output."""
    name = quote(output, safe="", errors="surrogateescape")
    return _MADE + (name if len(name) <= 200 else f"{name[:200]}...{zlib.crc32(name.encode()):08x}")


def interpreted(hold: Hold) -> Hold:
    """Return the hold that a missing marker stands for, or any other hold as it is."""
    missing = _MISSING.search(hold.reason) if hold.code in OUTPUT_HOLDS else None
    if not missing:
        return hold
    if missing[1].startswith(_MADE):
        return hold._replace(reason=f"the job did not write its output {unquote(missing[1][len(_MADE) :])!r}")
    return _HOLDS.get(missing[1], hold)
