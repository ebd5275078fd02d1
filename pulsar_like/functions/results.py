"""Reads the results of a job's calls from its standard output, one at a time."""

import contextlib
import dataclasses
import hashlib
import io
import os
import pickle
import sys
from collections.abc import Iterator
from typing import IO, Any

from ..htcondor import (
    COMPLETE,
    FAILED,
    FAILURE_EXIT_CODE,
    FAILURE_FILES,
    FAILURE_KILLED,
    FAILURE_UNKNOWN,
    FAILURE_WALLTIME,
    JobStatus,
    StoreError,
)
from . import worker
from .errors import JobFailed, RemoteTraceback

#: In a map that an earlier release stored, a job has one result: the list of its values, or the first exception.
_RESULT_1 = b"\0pulsar_like result 1\0"
_MARKER = b"\0pulsar_like result "
_BLOCK_BYTES = 1024 * 1024
_STDERR_TAIL_BYTES = 2000


@dataclasses.dataclass
class Outcome:
    """A call's value or exception. It has neither if its job did not begin it."""

    value: Any = None
    error: BaseException | None = None
    seconds: float | None = None
    begun: bool = True

    def pop_value(self) -> Any:
        """Return the value, and keep no reference to it."""
        value, self.value = self.value, None
        return value


def _echo(stream: IO[str] | None, file: IO[bytes], end: float = float("inf")) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # The stream may be absent or closed.
        while line := file.readline(int(min(_BLOCK_BYTES, end - file.tell()))):
            stream.write(line.decode(errors="replace"))  # type: ignore[union-attr]


def _first_result(file: IO[bytes]) -> int:
    """Return the offset of the first result, or the file's size if there is none."""
    before = b""
    while block := file.read(_BLOCK_BYTES):
        if (found := (before + block).find(_MARKER)) >= 0:
            return file.tell() - len(block) - len(before) + found
        before = block[-len(_MARKER) :]
    return file.tell()


def _unpickled(pickles: IO[bytes], remote: str, seconds: float | None) -> Outcome:
    """Load a value, or the exception whose traceback is `remote`."""
    try:
        value = pickle.load(pickles)
        if remote and not isinstance(value, BaseException):
            raise TypeError(f"it came back as a {type(value).__name__}")
    except MemoryError:
        raise
    except BaseException as error:
        what = "exception" if remote else "value"
        value = pickle.UnpicklingError(f"The function's {what} cannot be unpickled here: {worker.describe(error)}")
        value.__cause__ = error
        if not remote:
            return Outcome(error=value, seconds=seconds)
    if not remote:
        return Outcome(value, seconds=seconds)
    # A frozen dataclass refuses a plain assignment.
    BaseException.__setattr__(value, "__cause__", RemoteTraceback(remote))
    return Outcome(error=value, seconds=seconds)


class Results:
    """Reads what a job that has ended has left of its `count` calls. With `echo`, it prints what they printed."""

    def __init__(self, status: JobStatus, stdout: str, stderr: str, count: int, echo: bool = False) -> None:
        self._status, self._stdout, self._stderr, self._count, self._echo = status, stdout, stderr, count, echo
        #: Whether the job has ended well, and some result is missing all the same.
        self.damaged = False

    def failure(self, **changes: Any) -> JobFailed:
        """Return the exception for a call that has no result: the job's outcome, with the end of its stderr."""
        status, tail = self._status._replace(**changes), ""
        with contextlib.suppress(OSError), open(self._stderr, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _STDERR_TAIL_BYTES))
            tail = file.read().decode(errors="replace").strip()
        if tail:
            tail = "".join(character if character.isprintable() or character == "\n" else " " for character in tail)
            status = status._replace(message=f"{status.message} Its standard error ends with:\n{tail}")
        return JobFailed(status)

    def _death(self, code: int) -> JobFailed:
        if self._status.failure == FAILURE_WALLTIME:
            return self.failure()
        if code < 0:
            message = f"The call's process was killed by signal {-code}."
            return self.failure(state=FAILED, failure=FAILURE_KILLED, exit_code=None, signal=-code, message=message)
        message = f"The call's process exited with code {code}, and left no result."
        return self.failure(state=FAILED, failure=FAILURE_EXIT_CODE, exit_code=code, signal=None, message=message)

    def _next(self, file: IO[bytes], left: int) -> list[Outcome]:
        """Read one frame. The list is empty unless that is there and whole."""
        marker, header = file.read(len(worker.RESULT)), file.read(worker.HEADER.size)
        if marker not in (worker.RESULT, _RESULT_1) or len(header) < worker.HEADER.size:
            return []
        length, digest = worker.HEADER.unpack(header)
        if (end := file.tell() + length) > os.fstat(file.fileno()).st_size:
            return []
        try:
            body = file.read(length)
            return self._outcomes(marker, io.BytesIO(body), left) if hashlib.sha256(body).digest() == digest else []
        except MemoryError:
            file.seek(end)
            message = f"The call's result, a pickle of {length:,} bytes, does not fit into this process's memory."
            return [Outcome(error=MemoryError(message))] * (left if marker == _RESULT_1 else 1)

    def _outcomes(self, marker: bytes, pickles: IO[bytes], left: int) -> list[Outcome]:
        if marker == _RESULT_1:
            whole = _unpickled(pickles, pickle.load(pickles), None)
            return [Outcome(value) for value in whole.value] if whole.error is None else [whole] * left
        kind, detail, seconds = pickle.load(pickles)
        if kind == worker.NOT_BEGUN:
            return [Outcome(begun=False)] * left
        return [Outcome(error=self._death(detail)) if kind == worker.DIED else _unpickled(pickles, detail, seconds)]

    def __iter__(self) -> Iterator[Outcome]:
        status, left = self._status, self._count
        # After any other failure, the files that the calls wrote may not have come back.
        usable = status.state == COMPLETE or status.failure in (FAILURE_EXIT_CODE, FAILURE_KILLED, FAILURE_WALLTIME)
        # The results say how each call went, so it is enough that the job was seen to end.
        usable = usable or (status.failure == FAILURE_UNKNOWN and status.usage.ended_at is not None)
        try:
            with contextlib.suppress(FileNotFoundError), open(self._stdout, "rb") as file:
                start = _first_result(file)
                if self._echo:
                    file.seek(0)
                    _echo(sys.stdout, file, start)
                    with contextlib.suppress(OSError), open(self._stderr, "rb") as errors:
                        _echo(sys.stderr, errors)
                file.seek(start)
                while usable and left and (outcomes := self._next(file, left)):
                    left -= len(outcomes)
                    yield from outcomes
        except OSError as error:
            yield from [Outcome(error=StoreError(f"The output of a call cannot be read: {error}"))] * left
            return
        self.damaged = bool(left) and status.state == COMPLETE
        message = "The result is missing, cut short or damaged. A disk or a quota may be full."
        changes = {"state": FAILED, "failure": FAILURE_FILES, "message": message} if self.damaged else {}
        for _ in range(left):
            yield Outcome(error=self.failure(**changes))
