"""Makes `type: queued_htcondor` known to Pulsar, which looks for managers in one directory of its own and no other."""

import contextlib
import os
import re
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from ..htcondor import ConfigurationError

__all__: list[str] = []

# Not queued_htcondor.py, which a later Pulsar may bring: its installer would overwrite ours.
_NAME = "pulsar_like_htcondor.py"
_MARK = "# Written by `pulsar-like plug pulsar`, format 1. Remove it with `pulsar-like plug pulsar --undo`.\n"
_TEXT = f"{_MARK}from pulsar_like.hosts.pulsar import HTCondorQueueManager  # noqa: F401\n".encode()
_RIVAL = re.compile(rb"""manager_type\s*(:[^=\n]+)?=\s*["']queued_htcondor["']""")


def _path() -> Path:
    """Find where our file belongs without importing Pulsar, so that a broken Pulsar can still be unplugged."""
    pulsar = find_spec("pulsar")
    managers = pulsar and PathFinder.find_spec("pulsar.managers", list(pulsar.submodule_search_locations or ()))
    if not managers or not managers.submodule_search_locations:
        raise ConfigurationError(
            "Pulsar (pulsar-app) is not installed for this Python. Install pulsar_like in Pulsar's environment,"
            " and run its pulsar-like."
        )
    return Path(next(iter(managers.submodule_search_locations)), _NAME)


def _is_there(path: Path) -> bool:
    if not os.path.lexists(path):
        return False
    if path.is_symlink() or path.read_bytes() != _TEXT:
        raise ConfigurationError(f"{path} is not as pulsar-like wrote it, and is left alone. Move it away first.")
    return True


def _rival(path: Path) -> Path | None:
    return next((other for other in path.parent.glob("*.py") if _RIVAL.search(other.read_bytes())), None)


def knows_our_type() -> bool:
    """Whether the installed Pulsar has a `queued_htcondor`. It raises ConfigurationError if there is no Pulsar."""
    path = _path()
    return path.exists() or _rival(path) is not None


def plug() -> tuple[Path, bool]:
    """Write our file into Pulsar. Return its path, and whether it had to be written."""
    path = _path()
    draft = path.with_name(f"_{_NAME}.{os.getpid()}")
    try:
        if other := _rival(path):
            raise ConfigurationError(f"This Pulsar has a queued_htcondor of its own, in {other}.")
        if _is_there(path):
            return path, False
        draft.write_bytes(_TEXT)
        draft.chmod(0o644)  # Pulsar may run under another account than its installer.
        os.link(draft, path)
    except OSError as error:
        raise ConfigurationError(f"Cannot write {path}: {error}. Run this as the account that owns Pulsar.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    return path, True


def unplug() -> tuple[Path, bool]:
    """Remove our file from Pulsar. Return its path, and whether it was there."""
    path = _path()
    try:
        if not _is_there(path):
            return path, False
        for file in (path, *path.parent.glob(f"__pycache__/{path.stem}.*.pyc")):
            file.unlink()
    except OSError as error:
        raise ConfigurationError(f"Cannot remove {path}: {error}. Run this as the account that owns Pulsar.") from None
    return path, True
