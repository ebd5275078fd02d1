"""Says where state is kept."""

import os


def default_home() -> str:
    """Return the directory in which state is kept: PULSAR_LIKE_HOME, or else one under XDG_STATE_HOME."""
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return os.path.abspath(os.path.expanduser(os.environ.get("PULSAR_LIKE_HOME") or os.path.join(state, "pulsar-like")))
