"""Says where state is kept."""

import contextlib
import os
from pathlib import Path


def default_home() -> str:
    """Return the directory in which state is kept: PULSAR_LIKE_HOME, a project's own, or one under XDG_STATE_HOME."""
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    home = os.environ.get("PULSAR_LIKE_HOME") or _project_home() or os.path.join(state, "pulsar-like")
    return os.path.abspath(os.path.expanduser(home))


def _project_home() -> str | None:
    """Find the nearest `.pulsar-like` of our own. Another account's store could make us run its commands."""
    with contextlib.suppress(OSError):
        here = Path.cwd()
        for home in (directory / ".pulsar-like" for directory in (here, *here.parents)):
            if home.is_dir() and home.stat().st_uid == os.geteuid():
                return str(home)
    return None


def make_home(home: str | os.PathLike[str] | None = None) -> str:
    """Return the path of this home or of the default one. If it is missing, make it so that only its owner can enter.

    Call this before anything is written there, since the home holds every job's output.
    """
    home = os.path.abspath(os.path.expanduser(home)) if home else default_home()
    with contextlib.suppress(OSError):  # The caller may never write there, and a write reports the error itself.
        os.makedirs(home, 0o700, exist_ok=True)
    return home
