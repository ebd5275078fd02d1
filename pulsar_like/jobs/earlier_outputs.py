"""Sets aside what a subjob's earlier attempts left at its outputs, so that those are its last attempt's alone.

The manager lists the files of each attempt in a manifest, which it writes after them. A file is moved only if it is
listed, has not changed since, and is no input. Every step can be repeated, and the manifest is deleted last.

A `stem` is the path of a subjob's files in its job's directory, without an ending: that directory and its number.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path

from ..htcondor import JobSpec, StoreError
from ..htcondor.submitfile.paths import contains, is_url


def _manifest(spec: JobSpec, stem: str, attempt: int) -> str:
    """A manifest's paths start at the subjob's `cwd`, which an update can change, so its name depends on that."""
    return f"{stem}.{attempt}.files-{zlib.crc32(os.fsencode(spec.cwd or '')):08x}"


def set_aside_in(stem: str, attempt: int) -> str | None:
    """Return the directory that has the outputs of the attempts before this one, each under its number, if any."""
    return f"{stem}.earlier" if attempt > 1 and os.path.isdir(f"{stem}.earlier") else None


def former_paths(stem: str, cwd: str) -> Iterator[str]:
    """Yield the paths from which a subjob's outputs have been set aside."""
    for attempt in Path(f"{stem}.earlier").glob("*"):
        yield from (os.path.join(cwd, path.relative_to(attempt)) for path in attempt.rglob("*") if not path.is_dir())


def set_aside(spec: JobSpec, stem: str, attempt: int) -> JobSpec:
    """Clear the way for this attempt, and return its spec with a manifest of its own. Raises StoreError."""
    if not spec.outputs:
        return spec
    for earlier in range(1, attempt):
        try:
            _move_listed(spec, _manifest(spec, stem, earlier), f"{stem}.earlier/{earlier}")
        except OSError as error:
            raise StoreError(f"An earlier attempt's output cannot be set aside. Move or delete it: {error}") from None
    return spec._replace(manifest=_manifest(spec, stem, attempt))


def _move_listed(spec: JobSpec, manifest: str, directory: str) -> None:
    try:
        file = open(manifest, "r+b")
    except FileNotFoundError:
        return
    with file:
        with contextlib.suppress(OSError):  # Some network filesystems have no locks.
            fcntl.flock(file, fcntl.LOCK_EX)
        listed = os.fstat(file.fileno())
        if not listed.st_nlink:  # Another caller has done it.
            return
        cwd = spec.cwd or ""
        outputs = [os.path.realpath(os.path.join(cwd, path)) for path in spec.outputs]
        needed = [path for path in (spec.command[0], *spec.inputs) if not is_url(path)]
        inputs = [os.path.realpath(os.path.join(cwd, path)) for path in needed]
        # What is in a directory comes before it.
        for name in sorted(map(os.fsdecode, file.read().split(b"\0")[:-1]), reverse=True):
            path = os.path.normpath(os.path.join(cwd, name))
            real = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
            if any(contains(each, real) for each in inputs) or not any(contains(each, real) for each in outputs):
                continue
            if name.endswith("/"):
                with contextlib.suppress(OSError):
                    os.rmdir(path)
            elif _is_unchanged(path, listed.st_mtime_ns):
                inside = [part for part in name.split("/") if part not in ("", ".", "..")]
                _move(path, os.path.join(directory, *inside))
        with contextlib.suppress(FileNotFoundError):
            os.unlink(manifest)


def _is_unchanged(path: str, since_ns: int) -> bool:
    try:
        return os.lstat(path).st_ctime_ns <= since_ns
    except (FileNotFoundError, NotADirectoryError):
        return False


def _move(source: str, target: str) -> None:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with contextlib.suppress(FileNotFoundError):  # A crash may have left half a copy.
            os.unlink(target)
        shutil.copy2(source, target, follow_symlinks=False)
        os.unlink(source)
