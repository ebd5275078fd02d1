"""Writes calls to files, and describes the jobs that make them."""

import contextlib
import hashlib
import io
import itertools
import os
import pickle
import re
import shlex
import sys
import threading
import weakref
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..htcondor import ConfigurationError, JobSpec, StoreError
from ..htcondor.core.atomic_file import write_atomically
from . import worker

#: A piece of a pickle that is larger than this has a file of its own, which all the calls that hold it share.
LARGE_BYTES = 32 * 1024
_WORKER = "pulsar-like-worker"
# The files are in the job's scratch directory if they were transferred, and otherwise where they were written.
# This line is part of a stored map's work, so after a change to it the same map would no longer find its job.
_START = f'[ -e {_WORKER} ] && exec /bin/sh "$PWD/{_WORKER}" "$@"; exec /bin/sh "$0" "$@"'
# The worker file is this script followed by a zip, and Python skips whatever comes before a zip.
# A Python that is started by a bare name, in a job that has no PATH, would not know its own path.
_FIND_PYTHON = """\
for python in {candidates}; do
    version=$("$python" -S -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null) || continue
    [ "$version" = {version} ] && exec "$(command -v "$python")" "$0" "$@"
    others="$others $python is Python $version."
done
echo "The call needs Python {version}, the caller's version, which $(uname -n) does not have.$others" \\
    "Name one with python=, or choose other machines with requirements or container_image." >&2
exit 127
"""
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_ENTRY_POINTS = {
    "__main__.py": "__import__('pulsar_like_worker').main()",
    f"{worker.SCRIPT}.py": "globals().update(__import__('pulsar_like_worker').script_definitions())",
}


class Stored:
    """A piece of a pickle that is in a file."""

    def __init__(self, name: str, digest: bytes, size: int) -> None:
        self.name, self.digest, self._size = name, digest, size

    def __len__(self) -> int:
        return self._size


Piece = bytes | Stored


class Call(NamedTuple):
    cwd: str
    pieces: tuple[Piece, ...]
    #: Its place among the calls in those pieces.
    position: int


def import_cloudpickle() -> Any:
    try:
        import cloudpickle
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "Running functions needs cloudpickle: install pulsar_like with its extra `functions`.", name=error.name
        ) from None
    return cloudpickle


@contextlib.contextmanager
def writing(directory: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"The files of the calls cannot be written in {directory}: {error}") from None


def current_directory() -> tuple[str, int]:
    """Return the current directory's path and its inode."""
    try:
        return os.getcwd(), os.stat(".").st_ino
    except OSError as error:
        raise ConfigurationError(f"The current directory cannot be used: {error.strerror}") from None


class CallFiles:
    """Keeps the files of calls in `directory`. If they are `temporary`, a piece's file goes with its last call."""

    def __init__(self, directory: str, temporary: bool = False, large_bytes: float = LARGE_BYTES) -> None:
        self.directory = directory
        self._temporary, self._large_bytes, self._process = temporary, large_bytes, os.getpid()
        self._stored = weakref.WeakValueDictionary[bytes, Stored]() if temporary else dict[bytes, Stored]()
        self._numbers, self._lock = itertools.count(), threading.RLock()

    def path(self, name: str) -> str:
        return f"{self.directory}/{name}"

    def delete(self, *names: str) -> None:
        if os.getpid() == self._process:
            for name in names:
                with contextlib.suppress(OSError):
                    os.unlink(self.path(name))

    def create(self, name: str, *blocks: Any) -> None:
        """Write a file for its owner alone to read."""
        with writing(self.directory):
            with open(os.open(self.path(name), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.writelines(blocks)

    def write_worker(self, python: str | os.PathLike[str] | None) -> None:
        cloudpickle = import_cloudpickle()
        candidates = [os.fspath(python)] if python else [sys.executable, f"python{PYTHON_VERSION}", "python3"]
        script = _FIND_PYTHON.format(candidates=shlex.join(candidates), version=PYTHON_VERSION)
        sources = {f"cloudpickle/{path.name}": path for path in Path(cloudpickle.__file__).parent.glob("*.py")}
        sources["pulsar_like_worker.py"] = Path(worker.__file__)
        zipped = io.BytesIO()
        with zipfile.ZipFile(zipped, "w") as archive:
            for name, text in _ENTRY_POINTS.items():
                archive.writestr(zipfile.ZipInfo(name), text)
            for name, path in sorted(sources.items()):
                archive.writestr(zipfile.ZipInfo(name), path.read_bytes())
        with writing(self.directory):  # A job of a map may be reading the worker that is there.
            write_atomically(self.path(_WORKER), os.fsencode(script) + zipped.getvalue(), 0o600)

    def python_version(self) -> str | None:
        """Return the version of Python that wrote the calls, or None if they are gone."""
        with contextlib.suppress(OSError):
            if found := re.search(rb'"\$version" = (\S+)', Path(self.path(_WORKER)).read_bytes()):
                return found[1].decode()
        return None

    def piece(self, blocks: Sequence[Any]) -> Piece:
        """Join blocks of bytes. If they are large, they go into a file, unless one has the same bytes already."""
        size, checksum = sum(map(len, blocks)), hashlib.sha256()
        if size <= self._large_bytes:
            return b"".join(blocks)
        for block in blocks:
            checksum.update(block)
        with self._lock:
            stored = self._stored.get(checksum.digest())
            if stored is None:
                stored = Stored(f"pulsar-like-piece-{next(self._numbers)}", checksum.digest(), size)
                if self._temporary:
                    weakref.finalize(stored, self.delete, stored.name).atexit = False
                self.create(stored.name, *blocks)
                self._stored[stored.digest] = stored
            return stored

    def write(self, name: str, calls: Sequence[Call], **options: object) -> list[str]:
        """Write the file of one job's calls, and return the names of all the files that the job needs, with it last."""
        pickles = {id(call.pieces): call.pieces for call in calls}
        plain = {
            key: [piece if isinstance(piece, bytes) else (piece.name, piece.digest) for piece in pieces]
            for key, pieces in pickles.items()
        }
        body = pickle.dumps((options, [(plain[id(call.pieces)], call.position) for call in calls]))
        self.create(name, worker.frame(worker.CALL, body))
        stored = (piece.name for pieces in pickles.values() for piece in pieces if isinstance(piece, Stored))
        return [*dict.fromkeys(stored), name]

    def spec(self, *names: str, **fields: Any) -> JobSpec:
        """Describe the job that makes the calls in these files."""
        inputs = [self.path(name) for name in (_WORKER, *names)]
        return JobSpec(["/bin/sh", "-c", _START, *inputs], inputs=inputs, **fields)
