"""Reads what subjobs have printed: from their files, or from the execute machine while the files are still there."""

import logging
import math
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..htcondor import (
    CANCELLED,
    FAILURE_EXECUTABLE,
    FAILURE_FILES,
    FAILURE_SUBMIT,
    HELD,
    RUNNING,
    Attempt,
    ConfigurationError,
    ScheddError,
)
from ..htcondor.core.log_once import LogOnce
from ..htcondor.schedd.base import client_environment
from .results import Result

log = logging.getLogger(__name__)

#: No more than this is fetched from a running subjob.
MAX_FETCHED_BYTES = 32 * 1024 * 1024
_PIECE_BYTES = 1024 * 1024
#: The pickled results of a map's subjob begin with this. They follow what it has printed, and are no part of that.
_RESULTS = b"\0pulsar_like result "
_MACRO = re.compile(r"\$\w*\(")
_LAST_LINE_BYTES = 8192
_FAILURES_BEFORE_THE_START = (FAILURE_SUBMIT, FAILURE_FILES, FAILURE_EXECUTABLE)
_POLL_SECONDS = 0.5
# condor_tail goes on trying to reach a machine that is gone.
_FETCH_SECONDS = 15.0
# After this many fetches in a row have failed, the other subjobs are not tried until the next look.
_MOST_FAILED_FETCHES = 5
# condor_tail has no offset, so each call fetches everything. The pause between calls grows with the output.
_FETCH_PAUSE_SECONDS, _FETCHED_BYTES_PER_SECOND = 2.0, 256 * 1024


Subjobs = Iterable[tuple[Result, Attempt | None]]


class Output(NamedTuple):
    """A piece of what one subjob has printed."""

    subjob: Result
    data: bytes


def file_pieces(path: str, offset: int = 0) -> Iterator[bytes]:
    """Yield a file's bytes from an offset on. A path that is absent, or is a pipe or a device, has none."""
    if os.path.isfile(path):
        with open(path, "rb") as file:
            file.seek(offset)
            while piece := file.read(_PIECE_BYTES):
                yield piece


def _size(path: str, since: float = 0) -> int:
    """Return a file's size, or 0 if it is absent or was last written before `since`."""
    try:
        found = os.stat(path)
    except OSError:
        return 0
    return found.st_size if found.st_mtime >= since else 0


def _failed_to_start(subjob: Result) -> bool:
    return subjob.failure in _FAILURES_BEFORE_THE_START and subjob.usage.wall_seconds is None


def last_stderr_line(subjob: Result) -> str:
    """Return the last line of stderr that is not blank, or an empty string if there is none that can be read."""
    if _failed_to_start(subjob):
        return ""  # The file, if there is one, is an earlier attempt's.
    try:
        end = next(file_pieces(subjob.stderr, max(0, _size(subjob.stderr) - _LAST_LINE_BYTES)), b"")
    except OSError:
        return ""
    return re.split(r"[\r\n]", end.decode(errors="backslashreplace").rstrip())[-1].strip()


def _fetch(attempt: Attempt, stderr: bool) -> bytes:
    """Ask a running subjob's execute machine for the end of one stream. The bindings have no call for this."""
    pool = attempt.route
    timeout = min(pool.timeout, _FETCH_SECONDS)
    command = ["condor_tail", "-maxbytes", str(MAX_FETCHED_BYTES)]
    if stderr:
        command += ["-no-stdout", "-stderr"]
    for option, value in (("-pool", pool.collector), ("-name", pool.name or pool.schedd)):
        command += [option, value] if value else []
    try:
        done = subprocess.run(
            [*command, f"{attempt.cluster}.{attempt.proc or 0}"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=client_environment(pool.config),
            timeout=timeout,
        )
    except OSError as error:
        raise ScheddError(f"condor_tail cannot be run: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise ScheddError(f"condor_tail did not answer within {timeout:g} s") from None
    if done.returncode:
        raise ScheddError(f"condor_tail says: {' '.join(done.stderr.decode(errors='replace').split())[:300]}")
    return done.stdout + done.stderr


def _earliest_write(subjob: Result, attempt: Attempt | None) -> float:
    """Return the time before which this attempt cannot have written. A file's time may be rounded down."""
    if attempt is None:
        return 0
    if _failed_to_start(subjob):
        return math.inf
    if subjob.state == CANCELLED:
        return attempt.began - 1 if attempt.tag or attempt.cluster else math.inf
    if subjob.final:
        return 0
    return attempt.began - 1 if subjob.state in (RUNNING, HELD) else math.inf


@dataclass
class _Position:
    """How far one attempt's stream has been read."""

    offset: int = 0
    #: When condor_tail may next be asked, on the monotonic clock, and how often it has failed.
    next_fetch: float = 0
    failures: int = 0
    at_results: bool = False


class _Reader:
    def __init__(self, stderr: bool, follow: bool) -> None:
        self._stderr, self._follow = stderr, follow
        self._positions: dict[tuple[str | int, int], _Position] = {}
        self._failures_in_a_row, self._warned = 0, False
        self._notes = LogOnce(log)

    def read(self, subjobs: Subjobs) -> Iterator[Output]:
        """Yield what these subjobs have printed since the last call."""
        self._failures_in_a_row = 0
        for subjob, attempt in subjobs:
            position = _Position()
            if self._follow:
                position = self._positions.setdefault((subjob.label or subjob.index, subjob.attempt), position)
            for data in filter(None, self._new_pieces(subjob, attempt, position)):
                position.offset += len(data)
                if position.at_results:
                    break
                is_of_map = any(path.endswith("/pulsar-like-worker") for path in subjob.inputs[:1])
                position.at_results = is_of_map and _RESULTS in data
                if printed := data.partition(_RESULTS)[0] if position.at_results else data:
                    yield Output(subjob, printed)

    def _new_pieces(self, subjob: Result, attempt: Attempt | None, position: _Position) -> Iterator[bytes]:
        path = subjob.stderr if self._stderr else subjob.stdout
        # A file that the user has named can be left from an earlier attempt, until this one replaces it.
        size = _size(path, _earliest_write(subjob, attempt))
        if subjob.final and subjob.external_id and _MACRO.search(path) and not os.path.exists(path):
            self._notes.warning(
                f"The name of {path} cannot be known: HTCondor filled in its macro at the submit, and logs no file"
                " names. Look in that directory, or name the file with $(Cluster) and $(Process)."
            )
        if 0 < size < position.offset:  # HTCondor has started the subjob again, and it has written its file anew.
            position.offset = 0
        if size > position.offset:
            yield from file_pieces(path, position.offset)
        elif not size and subjob.state == RUNNING and attempt and attempt.cluster:
            if time.monotonic() >= position.next_fetch and self._failures_in_a_row < _MOST_FAILED_FETCHES:
                yield self._fetched(subjob, attempt, position)

    def _fetched(self, subjob: Result, attempt: Attempt, position: _Position) -> bytes:
        """Return what is new on the execute machine."""
        if subjob.message:  # A running subjob has one only if its machine is out of reach, or is done with it.
            self._notes.warning(f"What subjob {subjob.index} has printed is not here yet. {subjob.message}")
            return b""
        try:
            data = _fetch(attempt, self._stderr)
        except (ScheddError, ConfigurationError) as error:
            self._failures_in_a_row += 1
            position.failures += 1
            position.next_fetch = time.monotonic() + min(_FETCH_PAUSE_SECONDS * position.failures, 60)
            if "outside sandbox" in str(error):  # The subjob writes straight to its file, so nothing is to be fetched.
                position.next_fetch = math.inf
            elif position.failures >= (3 if self._follow else 1) and not self._warned:
                self._warned = True  # A follower is patient, because condor_tail also fails just as a subjob ends.
                log.warning("Output that is transferred will come when subjob %d ends. %s", subjob.index, error)
            return b""
        self._failures_in_a_row = 0
        position.next_fetch = time.monotonic() + _FETCH_PAUSE_SECONDS + len(data) / _FETCHED_BYTES_PER_SECOND
        if len(data) >= MAX_FETCHED_BYTES:
            then = "The rest will come when it ends" if self._follow else "This is the end of it"
            log.warning("Subjob %d has printed more than 32 MiB, and is still running. %s.", subjob.index, then)
            position.next_fetch = math.inf
            return b"" if self._follow else data
        return data[position.offset :]


def read_output(look: Callable[[], tuple[Subjobs, bool]], stderr: bool, follow: bool) -> Iterator[Output]:
    """Yield the output of the subjobs that `look` reports. With `follow`, go on until it says that all have ended."""
    reader = _Reader(stderr, follow)
    while True:
        began, (subjobs, ended) = time.monotonic(), look()
        looking_took = time.monotonic() - began
        yield from reader.read(subjobs)
        if ended or not follow:
            return
        time.sleep(max(_POLL_SECONDS, 4 * looking_took))
