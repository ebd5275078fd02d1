"""Makes our manager known to Pulsar, which looks for managers in one directory of its own and no other."""

import contextlib
import os
import re
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ..htcondor import ConfigurationError

__all__: list[str] = []

DEFAULT_TYPE = "queued_htcondor"
#: We suggest this name for a Pulsar that has a `queued_htcondor` of its own.
OTHER_TYPE = "pulsar_like_htcondor"

# The file is not called queued_htcondor.py, because the installer of a later Pulsar would overwrite that.
_STEM = "pulsar_like_htcondor"
_MARK = "# Written by `pulsar-like plug pulsar`, format 1. Remove it with `pulsar-like plug pulsar --undo`.\n"
_IMPORT = "from pulsar_like.hosts.pulsar import HTCondorQueueManager  # noqa: F401\n"
# Pulsar registers every class that it finds in a module, so this one must not import the base class by name.
_SUBCLASS = """from pulsar_like.hosts import pulsar as adapter


class HTCondorQueueManager(adapter.HTCondorQueueManager):
    manager_type = "{}"
"""
_DECLARATION = re.compile(rb"""manager_type\s*(?::[^=\n]+)?=\s*["'](\w+)["']""")


class Types(NamedTuple):
    """Lists the manager types that the installed Pulsar has, with the file of each."""

    ours: dict[str, Path]
    theirs: dict[str, Path]

    def clash(self) -> str | None:
        """Say what to do if an upgrade of Pulsar has brought a type under which ours was plugged."""
        name = min(self.ours.keys() & self.theirs.keys(), default=None)
        return name and (
            f"This Pulsar now has a {name} of its own beside ours, and may run either. Run"
            f" `pulsar-like plug pulsar --undo --type {name}`, and plug ours as `--type {OTHER_TYPE}`."
        )


def _directory() -> Path:
    """Find where our files belong without importing Pulsar, so that a broken Pulsar can still be unplugged."""
    pulsar = find_spec("pulsar")
    managers = pulsar and PathFinder.find_spec("pulsar.managers", list(pulsar.submodule_search_locations or ()))
    if not managers or not managers.submodule_search_locations:
        raise ConfigurationError(
            "Pulsar (pulsar-app) is not installed for this Python. Install pulsar_like in Pulsar's environment,"
            " and run its pulsar-like."
        )
    return Path(next(iter(managers.submodule_search_locations)))


def _path(name: str) -> Path:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,63}", name):
        raise ConfigurationError(
            f"--type {name!r}: expected small letters, digits and underscores, such as {OTHER_TYPE}"
        )
    return _directory() / (f"{_STEM}.py" if name == DEFAULT_TYPE else f"{_STEM}_as_{name}.py")


def _text(name: str) -> bytes:
    return (_MARK + (_IMPORT if name == DEFAULT_TYPE else _SUBCLASS.format(name))).encode()


def _is_there(path: Path, name: str) -> bool:
    if not os.path.lexists(path):
        return False
    if path.is_symlink() or path.read_bytes() != _text(name):
        raise ConfigurationError(f"{path} is not as pulsar-like wrote it, and is left alone. Move it away first.")
    return True


def installed_types() -> Types:
    """Return the manager types of the installed Pulsar. Raises ConfigurationError if there is no Pulsar."""
    types = Types({}, {})
    for path in sorted(_directory().glob("*.py")):
        if found := re.fullmatch(rf"{_STEM}(?:_as_(\w+))?", path.stem):
            types.ours[found[1] or DEFAULT_TYPE] = path
        else:
            with contextlib.suppress(OSError):  # Pulsar skips a module that it cannot read.
                types.theirs.update({name.decode(): path for name in _DECLARATION.findall(path.read_bytes())})
    return types


def plug(name: str = DEFAULT_TYPE) -> tuple[Path, bool]:
    """Write the file for this type into Pulsar. Return its path, and whether it had to be written."""
    path = _path(name)
    if other := installed_types().theirs.get(name):
        raise ConfigurationError(
            f"This Pulsar has a {name} of its own, in {other}."
            f" Give ours another name: pulsar-like plug pulsar --type {OTHER_TYPE}"
        )
    draft = path.with_name(f"_{path.name}.{os.getpid()}")
    try:
        if _is_there(path, name):
            return path, False
        draft.write_bytes(_text(name))
        draft.chmod(0o644)  # Pulsar may run under another account than its installer.
        os.link(draft, path)
    except OSError as error:
        raise ConfigurationError(f"Cannot write {path}: {error}. Run this as the account that owns Pulsar.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    return path, True


def unplug(name: str = DEFAULT_TYPE) -> tuple[Path, bool]:
    """Remove the file for this type from Pulsar. Return its path, and whether it was there."""
    path = _path(name)
    try:
        if not _is_there(path, name):
            return path, False
        for file in (path, *path.parent.glob(f"__pycache__/{path.stem}.*.pyc")):
            file.unlink()
    except OSError as error:
        raise ConfigurationError(f"Cannot remove {path}: {error}. Run this as the account that owns Pulsar.") from None
    return path, True
