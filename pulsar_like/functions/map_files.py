"""Keeps the calls of a durable map in a directory, from before its job is recorded until it has all its values."""

import contextlib
import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .calls import LARGE_BYTES, CallFiles, writing
from .pickling import CallPickler, shared_parts

#: Files of calls that no job has claimed by then were left by a process that died before it submitted them.
_UNCLAIMED_SECONDS = 24 * 3600
#: Each job of a map that an earlier release stored names this file, then its own, and no other.
_FUNCTION = "call-function"


class _Unwritten(CallFiles):
    """Works out the names of files that are there already."""

    def create(self, name: str, *blocks: Any) -> None:
        pass


def _write(files: CallFiles, function: Callable[..., Any], chunks: Sequence[Any]) -> list[list[str]]:
    pickler = CallPickler(files, function, shared_parts(function, chunks[0][0], chunks[-1][-1]))
    calls = (pickler.calls(chunk, {}) for chunk in chunks)
    return [files.write(f"call-{index}", each, print_exceptions=True) for index, each in enumerate(calls)]


def write_calls(
    directory: Path,
    function: Callable[..., Any],
    chunks: Sequence[Any],
    python: str | os.PathLike[str] | None,
    is_earlier_format: bool,
) -> list[list[str]]:
    """Make the directory appear whole, unless it is there already. Return the names of each job's files."""
    earlier_names = [[_FUNCTION, f"call-{index}"] for index in range(len(chunks))] if is_earlier_format else []
    if directory.exists():
        if is_earlier_format:  # Only the worker that is there can read these calls.
            return earlier_names
        CallFiles(str(directory)).write_worker(python)
        return _write(_Unwritten(str(directory)), function, chunks)
    with writing(str(directory)):
        directory.parent.mkdir(parents=True, exist_ok=True)
        place = tempfile.mkdtemp(prefix="map-draft-", dir=directory.parent)
        draft = CallFiles(place, large_bytes=math.inf if is_earlier_format else LARGE_BYTES)
        try:
            names = _write(draft, function, chunks)
            draft.write_worker(python)
            if is_earlier_format:
                draft.create(_FUNCTION)
            os.rename(place, directory)
        except OSError:
            if not directory.exists():  # Otherwise another process has just written the same calls.
                raise
        finally:
            shutil.rmtree(place, ignore_errors=True)
    return earlier_names or names


def claim(calls: Path, results: Path) -> None:
    """Make the job's directory private, and link to it from the calls. The link breaks if that is removed."""
    with writing(str(results)):
        results.mkdir(parents=True, exist_ok=True)
        results.chmod(0o700)
        # Another process may have made the link, or finished the job and removed the calls.
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            (calls / "jobs").mkdir(exist_ok=True)
            (calls / "jobs" / results.name).symlink_to(results)


def remove_unclaimed(root: Path) -> None:
    for directory in root.glob("map-*"):
        with contextlib.suppress(OSError):
            links = list(directory.glob("jobs/*"))
            if not any(map(Path.exists, links)):
                if links or time.time() - directory.stat().st_mtime > _UNCLAIMED_SECONDS:
                    shutil.rmtree(directory)
