"""Mirrors the shared module into another project, and compares such a copy with it."""

import fnmatch
import glob
import hashlib
import json
import keyword
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from . import htcondor
from .htcondor import ConfigurationError
from .htcondor.core.atomic_file import write_atomically

__all__ = ["compare", "mirror"]

#: The digests of the files as they were written. They tell an older release from a local edit.
RECORD = "VENDORED.json"
FORMAT_VERSION = 1
_SOURCE = Path(htcondor.__file__).parent
#: The parts that a copy can do without, and their files.
PARTS = {
    "bindings": ("schedd/bindings.py", "schedd/helper*", "schedd/child_process.py"),
    "tools": ("schedd/tools.py",),
    "scripts": ("embed/scripts.py",),
    "clusters": ("embed/cluster*", "embed/procs.py", "embed/reporting.py"),
    "files": ("submitfile/job_files.py", "submitfile/launcher*", "submitfile/transfers.py", "core/atomic_file.py"),
    "submit_files": ("submitfile/verbatim.py",),
    "idle": ("schedd/idle.py",),
    "explain": ("policy/explain.py",),
    "log_reader": ("schedd/bindings_reader.py",),
    "fake": ("testing/*",),
}
_PARTS_OF_A_NEW_COPY = ("bindings", "scripts")


def _originals(parts: Collection[str]) -> dict[str, bytes]:
    left_out = [pattern for part in PARTS if part not in parts for pattern in PARTS[part]]
    names = (path.relative_to(_SOURCE).as_posix() for path in (*_SOURCE.rglob("*.py"), _SOURCE / "LICENSE"))
    kept = (name for name in names if not any(fnmatch.fnmatchcase(name, pattern) for pattern in left_out))
    return {name: (_SOURCE / name).read_bytes() for name in kept}


def _parts(directory: Path, add: Collection[str], omit: Collection[str]) -> list[str]:
    """Return the parts that a copy is to have.

    A record names the parts that the copy is without, so a copy keeps what a later release makes a part of.
    """
    for part in (*add, *omit):
        if part not in PARTS:
            raise ConfigurationError(f"{part!r} is no part of the shared module. Choose from {', '.join(PARTS)}.")
        if part in add and part in omit:
            raise ConfigurationError(f"A copy cannot be both with and without {part}.")
    try:
        had = PARTS.keys() - json.loads((directory / RECORD).read_bytes())["without"]
    except FileNotFoundError:
        had = set(_PARTS_OF_A_NEW_COPY)
    except (ValueError, KeyError, TypeError):
        had = set(PARTS)
    return [part for part in PARTS if part in (*had, *add) and part not in omit]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _record(directory: Path) -> tuple[str, dict[str, str]]:
    """Return the version and the digests of a copy. Without a usable record, no file is known to be unedited."""
    try:
        record = json.loads((directory / RECORD).read_bytes())
        return str(record["version"]), dict(record["sha256"]) if record["format"] == FORMAT_VERSION else {}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return "", {}


@contextmanager
def _package(directory: str | os.PathLike[str]) -> Iterator[Path]:
    path = Path(os.path.abspath(directory))
    if not path.name.isidentifier() or keyword.iskeyword(path.name):
        raise ConfigurationError(f"{path} cannot be imported: {path.name!r} is not a Python name")
    if path.resolve() == _SOURCE.resolve():
        raise ConfigurationError(f"{path} is the shared module itself")
    try:
        yield path
    except OSError as error:
        raise ConfigurationError(f"{error.filename2 or error.filename or path}: {error.strerror}") from None


def _packages(names: Iterable[str]) -> set[str]:
    """Return the sub-packages that hold these files."""
    return {parent.as_posix() for name in names for parent in Path(name).parents[:-1]}


def _entries(directory: Path, packages: set[str], prefix: str = "") -> Iterator[str]:
    """List everything in a copy. A directory that is not one of `packages`, or is a link, counts as one entry."""
    for name in os.listdir(directory) if directory.exists() else ():
        path = directory / name
        if prefix + name in packages and path.is_dir() and not path.is_symlink():
            yield from _entries(path, packages, f"{prefix}{name}/")
        elif name != "__pycache__" and prefix + name != RECORD:
            yield prefix + name


def _differences(directory: Path, originals: dict[str, bytes]) -> dict[str, str]:
    _, written = _record(directory)
    present, needed = set(_entries(directory, _packages([*originals, *written]))), _packages(originals)
    found = dict.fromkeys(originals.keys() - present, "missing")
    for name in present:
        path = directory / name
        if name in needed:  # A file or a link stands where a sub-package belongs.
            found[name] = "edited"
        elif name not in originals and name not in written:
            found[name] = "extra"
        elif not path.is_file():
            found[name] = "edited"
        elif (content := path.read_bytes()) != originals.get(name):
            found[name] = "outdated" if _digest(content) == written.get(name) else "edited"
    return dict(sorted(found.items()))


def compare(
    directory: str | os.PathLike[str], *, add: Collection[str] = (), omit: Collection[str] = ()
) -> dict[str, str]:
    """Return the files by which a copy differs from the shared module: each is missing, outdated, edited or extra."""
    with _package(directory) as path:
        return _differences(path, _originals(_parts(path, add, omit)))


def mirror(
    directory: str | os.PathLike[str], force: bool = False, *, add: Collection[str] = (), omit: Collection[str] = ()
) -> dict[str, str]:
    """Make `directory` a copy of the shared module, and return how it differed. Extra files are never touched.

    `add` and `omit` name PARTS, and the copy remembers the choice.
    Without `force` it raises ConfigurationError, having changed nothing, where that would lose somebody's work.
    """
    with _package(directory) as path:
        parts = _parts(path, add, omit)
        originals = _originals(parts)
        differences = _differences(path, originals)
        if not force and (objection := _objection(path, differences)):
            raise ConfigurationError(f"{path} {objection}. Nothing was changed; --force overrides this.")
        path.mkdir(parents=True, exist_ok=True)
        for name, how in differences.items():
            if name not in originals and how != "extra":
                _remove(path, name)
        for name in differences.keys() & originals.keys():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path / name, originals[name])
        digests = {name: _digest(content) for name, content in sorted(originals.items())}
        without = [part for part in PARTS if part not in parts]
        record = {"format": FORMAT_VERSION, "version": htcondor.__version__, "without": without, "sha256": digests}
        # Last, so that after an interruption each file matches either the old record or its original.
        write_atomically(path / RECORD, json.dumps(record, indent=1).encode() + b"\n")
        return differences


def _objection(directory: Path, differences: dict[str, str]) -> str | None:
    version, _ = _record(directory)
    if _release(version) > _release(htcondor.__version__):
        return f"is a copy of {version}, which is newer than this pulsar_like ({htcondor.__version__})"
    names = [name for name, how in differences.items() if how == "edited" or (how == "extra" and not version)]
    if not names:
        return None
    shown = ", ".join(names[:10]) + (f" and {len(names) - 10} more" if names[10:] else "")
    return f"has local edits: {shown}" if version else f"holds other files: {shown}"


def _remove(directory: Path, name: str) -> None:
    """Delete a file that the copy is no longer to have, its bytecode, and the directories that this empties."""
    path = directory / name
    for file in (*path.parent.glob(f"__pycache__/{glob.escape(path.stem)}.*.pyc"), path):
        file.unlink()
    for emptied in (path.parent / "__pycache__", *(directory / parent for parent in Path(name).parents[:-1])):
        with suppress(OSError):
            emptied.rmdir()
