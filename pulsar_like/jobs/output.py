"""Reads what subjobs have printed: from their files, or from the execute machine while the files are still there."""

import logging
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..htcondor import RUNNING, Attempt, ConfigurationError, ScheddError
from ..htcondor.engine.submit_once import pool_of
from ..htcondor.schedd.base import client_environment
from .results import Result

log = logging.getLogger(__name__)

#: No more than this is fetched from a running subjob.
MAX_FETCHED_BYTES = 32 * 1024 * 1024
_PIECE_BYTES = 1024 * 1024
_LAST_LINE_BYTES = 8192
_POLL_SECONDS = 0.5
# condor_tail has no offset, so each call fetches everything. The pause between calls grows with the output.
_FETCH_PAUSE_SECONDS, _FETCHED_BYTES_PER_SECOND = 2.0, 256 * 1024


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


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


def last_line(path: str) -> str:
    """Return the last line of a file that is not blank, or an empty string if there is none that can be read."""
    try:
        end = next(file_pieces(path, max(0, _size(path) - _LAST_LINE_BYTES)), b"")
    except OSError:
        return ""
    return re.split(r"[\r\n]", end.decode(errors="backslashreplace").rstrip())[-1].strip()


def _fetch(attempt: Attempt, stderr: bool) -> bytes:
    """Ask a running subjob's execute machine for the end of one stream. The bindings have no call for this."""
    pool = pool_of(attempt)
    command = ["condor_tail", "-maxbytes", str(MAX_FETCHED_BYTES), *["-no-stdout", "-stderr"] * stderr]
    for option, value in (("-pool", pool.collector), ("-name", pool.name or pool.schedd)):
        command += [option, value] if value else []
    try:
        done = subprocess.run(
            [*command, f"{attempt.cluster}.{attempt.proc or 0}"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=client_environment(pool.config),
            timeout=pool.timeout,
        )
    except OSError as error:
        raise ScheddError(f"condor_tail cannot be run: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise ScheddError(f"condor_tail did not answer within {pool.timeout:g} s") from None
    if done.returncode:
        raise ScheddError(f"condor_tail says: {' '.join(done.stderr.decode(errors='replace').split())[:300]}")
    return done.stdout + done.stderr


class _Stream:
    """Remembers how much of one attempt's stdout or stderr has been read."""

    def __init__(self, stderr: bool, follow: bool) -> None:
        self._stderr, self._follow = stderr, follow
        self._offset, self._next_fetch, self._failures = 0, 0.0, 0

    def read(self, subjob: Result, attempt: Attempt | None) -> Iterator[bytes]:
        path = subjob.stderr if self._stderr else subjob.stdout
        size = _size(path)
        if size:
            if size < self._offset:  # HTCondor has started the subjob again, and it has written its file anew.
                self._offset = 0
            pieces = file_pieces(path, self._offset) if size > self._offset else iter(())
        elif subjob.state == RUNNING and attempt and attempt.cluster and time.monotonic() >= self._next_fetch:
            pieces = iter([self._fetched(subjob, attempt, path)])
        else:
            return
        for piece in filter(None, pieces):
            self._offset += len(piece)
            yield piece

    def _fetched(self, subjob: Result, attempt: Attempt, path: str) -> bytes:
        """Return what is new on the execute machine."""
        try:
            data = _fetch(attempt, self._stderr)
        except (ScheddError, ConfigurationError) as error:
            self._failures += 1
            self._next_fetch = time.monotonic() + min(_FETCH_PAUSE_SECONDS * self._failures, 60)
            # A subjob that writes straight to its file has nothing to fetch, and one that has just started or ended
            # fails for a moment.
            writes_here = "outside sandbox" in str(error) or os.path.exists(path)
            if not writes_here and self._failures == (3 if self._follow else 1):
                log.warning("The output of subjob %d will come when it ends. %s", subjob.index, error)
            return b""
        self._next_fetch = time.monotonic() + _FETCH_PAUSE_SECONDS + len(data) / _FETCHED_BYTES_PER_SECOND
        if len(data) >= MAX_FETCHED_BYTES:
            then = "The rest will come when it ends" if self._follow else "This is the end of it"
            log.warning("Subjob %d has printed more than 32 MiB, and is still running. %s.", subjob.index, then)
            self._next_fetch = float("inf")
            return b"" if self._follow else data
        return data[self._offset :]


def read_output(
    look: Callable[[], list[tuple[Result, Attempt | None]]], stderr: bool, follow: bool
) -> Iterator[Output]:
    """Yield the output of the subjobs that `look` reports. With `follow`, go on until all of them have ended."""
    streams: dict[tuple[str | int, int], _Stream] = {}
    while True:
        began, subjobs = time.monotonic(), look()
        looking_took = time.monotonic() - began
        for subjob, attempt in subjobs:
            stream = streams.setdefault((subjob.label or subjob.index, subjob.attempt), _Stream(stderr, follow))
            for data in stream.read(subjob, attempt):
                yield Output(subjob, data)
        if not follow or all(subjob.final for subjob, _ in subjobs):
            return
        time.sleep(max(_POLL_SECONDS, 4 * looking_took))
