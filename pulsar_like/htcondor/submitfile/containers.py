"""Makes up for the ways in which HTCondor treats a job in a container differently from any other."""

from __future__ import annotations

import os

from ..core.destination import Destination
from ..core.quoting import quote_path
from .layout import Program, in_container
from .paths import is_url

#: With any of these, HTCondor has to see for itself how a job ended, so a missing marker must not hold it.
_RERUN_COMMANDS = ("max_retries", "retry_until", "on_exit_remove", "periodic_release")


def sent_image(destination: Destination, cwd: str) -> str | None:
    """Return the full path of the image, if it is a file or directory that HTCondor sends with the job."""
    image = destination["container_image"]
    if not image or is_url(image) or destination["transfer_container"] == "false":
        return None
    path = os.path.join(cwd, image).rstrip("/")
    return path if os.path.exists(path) else None


def image_commands(image: str | None) -> dict[str, str]:
    """The machine looks for the image under its last name. A relative path or a final slash would put it elsewhere."""
    return {"container_image": quote_path(image, "The image")} if image else {}


def needs_path_search(program: Program, destination: Destination) -> bool:
    """Say whether HTCondor would look for a bare name in the job's directory instead of on the image's PATH."""
    return bool(destination["container_image"]) and "/" not in program.path and "=" not in program.path


def hides_signals(destination: Destination) -> bool:
    """Say whether the launcher has to report a signal. A container's first process makes an exit code of it."""
    return in_container(destination) and not any(destination[key] for key in _RERUN_COMMANDS)
