"""Writes calls to files, describes the jobs that make them, and reads their results back."""

import contextlib
import io
import itertools
import os
import pickle
import shlex
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ..htcondor import (
    COMPLETE,
    FAILED,
    FAILURE_EXIT_CODE,
    FAILURE_FILES,
    ConfigurationError,
    JobSpec,
    JobStatus,
    StoreError,
)
from . import worker
from .errors import JobFailed, RemoteTraceback

_WORKER = "pulsar-like-worker"
# The files are in the job's scratch directory if they were transferred, and otherwise where they were written.
# This line is part of a stored map's work, so after a change to it the same map would no longer find its job.
_START = f'[ -e {_WORKER} ] && exec /bin/sh "$PWD/{_WORKER}" "$@"; exec /bin/sh "$0" "$@"'
# The worker file is this script followed by a zip, and Python skips whatever comes before a zip.
_FIND_PYTHON = """\
for python in {candidates}; do
    version=$("$python" -S -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null) || continue
    [ "$version" = {version} ] && exec "$python" "$0" "$@"
    others="$others $python is Python $version."
done
echo "The call needs Python {version}, the caller's version, which $(uname -n) does not have.$others" \\
    "Name one with python=, or choose other machines with requirements or container_image." >&2
exit 127
"""
_STDERR_TAIL_BYTES = 2000


@contextlib.contextmanager
def writing(directory: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"The files of the calls cannot be written in {directory}: {error}") from None


class CallFiles:
    """Keeps the files of calls in `directory`, for jobs that start in the directory that is current now."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        try:
            self._cwd = os.getcwd()
            self._inode = os.stat(self._cwd).st_ino
        except OSError as error:
            raise ConfigurationError(f"The current directory cannot be used: {error.strerror}") from None

    def path(self, name: str) -> str:
        return f"{self.directory}/{name}"

    def write_worker(self, python: str | os.PathLike[str] | None) -> None:
        from .pickling import cloudpickle

        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        candidates = [os.fspath(python)] if python else [sys.executable, f"python{version}", "python3"]
        with writing(self.directory):
            descriptor, draft = tempfile.mkstemp(dir=self.directory)
            with open(descriptor, "wb") as file:
                file.write(os.fsencode(_FIND_PYTHON.format(candidates=shlex.join(candidates), version=version)))
                with zipfile.ZipFile(file, "w") as archive:
                    archive.writestr(zipfile.ZipInfo("__main__.py"), Path(worker.__file__).read_bytes())
                    for source in sorted(Path(cloudpickle.__file__).parent.glob("*.py")):
                        archive.writestr(zipfile.ZipInfo(f"cloudpickle/{source.name}"), source.read_bytes())
            os.replace(draft, self.path(_WORKER))

    def write(self, name: str, *objects: object) -> None:
        """Write a file of a call. Together, a job's files hold the function, the arguments and the keywords."""
        from .pickling import dumps

        path = [entry or self._cwd for entry in sys.path if isinstance(entry, str)]
        body = pickle.dumps((self._cwd, self._inode, path)) + dumps(objects)
        with writing(self.directory):
            with open(os.open(self.path(name), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(worker.frame(worker.CALL, body))

    def spec(self, *names: str, **fields: Any) -> JobSpec:
        """Describe the job that makes the call in these files."""
        inputs = [self.path(name) for name in (_WORKER, *names)]
        return JobSpec(["/bin/sh", "-c", _START, *inputs], cwd=self._cwd, inputs=inputs, **fields)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise StoreError(f"The output of a call cannot be read: {error}") from None


def _failure(status: JobStatus, stdout: bytes, stderr: bytes) -> JobFailed:
    if status.state == COMPLETE and worker.RESULT in stdout:
        message = "The result is cut short or damaged. A disk or a quota may be full."
        status = status._replace(state=FAILED, failure=FAILURE_FILES, message=message)
    elif status.state == COMPLETE:
        message = "The job exited with code 0 but left no result: the function ended its process, or the file is gone."
        status = status._replace(state=FAILED, failure=FAILURE_FILES, message=message)
    if tail := stderr[-_STDERR_TAIL_BYTES:].decode(errors="replace").strip():
        tail = "".join(character if character.isprintable() or character == "\n" else " " for character in tail)
        status = status._replace(message=f"{status.message} Its standard error ends with:\n{tail}")
    return JobFailed(status)


def read_result(status: JobStatus, stdout: str, stderr: str, echo: bool = False) -> tuple[Any, BaseException | None]:
    """Return the value of a call whose job has ended, or the exception. `echo` prints here what the call printed."""
    try:
        output, errors = _read(stdout), _read(stderr)
    except StoreError as error:
        return None, error
    printed, body = worker.unframe(worker.RESULT, output)
    for stream, data in ((sys.stdout, printed), (sys.stderr, errors)):
        if echo and data:
            with contextlib.suppress(AttributeError, OSError, ValueError):  # The stream may be absent or closed.
                stream.write(data.decode(errors="replace"))
    if body is None or not (status.state == COMPLETE or status.failure == FAILURE_EXIT_CODE):
        return None, _failure(status, output, errors)
    pickles = io.BytesIO(body)
    remote = pickle.load(pickles)
    try:
        value = pickle.load(pickles)
        if remote and not isinstance(value, BaseException):
            raise TypeError(f"it came back as a {type(value).__name__}")
    except BaseException as error:
        what = "exception" if remote else "value"
        value = pickle.UnpicklingError(f"The function's {what} cannot be unpickled here: {worker.describe(error)}")
        value.__cause__ = error
        if not remote:
            return None, value
    if not remote:
        return value, None
    # A frozen dataclass refuses a plain assignment.
    BaseException.__setattr__(value, "__cause__", RemoteTraceback(remote))
    return None, value


def in_chunks(
    function: Callable[..., Any], iterables: Iterable[Iterable[Any]], chunksize: int
) -> tuple[Callable[[Any], list[Any]], Iterator[list[tuple[Any, ...]]]]:
    """Return a function that maps `function` over one chunk of arguments, and the chunks."""
    if not isinstance(chunksize, int) or chunksize < 1:
        raise ConfigurationError(f"chunksize = {chunksize!r}: expected a whole number above zero")

    # A nested function is pickled with its code, so the job does not have to import this module.
    def call_each(chunk: list[tuple[Any, ...]]) -> list[Any]:
        return [function(*arguments) for arguments in chunk]

    rows = zip(*iterables, strict=False)
    return call_each, iter(lambda: list(itertools.islice(rows, chunksize)), [])
