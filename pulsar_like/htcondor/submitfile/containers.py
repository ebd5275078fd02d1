"""Makes up for the ways in which HTCondor treats a job in a container differently from any other."""

from __future__ import annotations

import os

from ..core.destination import Destination
from ..core.quoting import quote_path
from .layout import Program
from .paths import is_url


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
