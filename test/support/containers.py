"""Real Apptainer from conda-forge, and an image for it that is made of this machine's own shell and tools."""

import re
import shutil
import subprocess
from pathlib import Path

from .programs import from_conda_forge

#: What /etc/marker says in the image. No host has that file.
MARKER = "in the image\n"
#: Where a container sees the directory that all hosts of the site share.
SHARED = "/mnt"
_TOOLS = """sh cat chmod cp cut date env find head ln ls mkdir mv readlink rm rmdir sleep sort stat tail touch tr uniq
    xargs"""


def find_apptainer():
    """Raises RuntimeError if there is none to be had."""
    return from_conda_forge("apptainer", "apptainer", "apptainer")


def build_image(image):
    """Make an image directory, in which `only-here` is a program that no host has."""
    for name in (
        "bin",
        "usr/bin",
        "dev",
        "proc",
        "sys",
        "tmp",
        "var/tmp",
        "srv",
        "mnt",
        "etc",
        ".singularity.d/actions",
    ):
        (image / name).mkdir(parents=True)
    tools = {name: shutil.which(name, path="/usr/bin:/bin") for name in _TOOLS.split()}
    for name, path in tools.items():
        shutil.copy(path, image / ("bin" if name == "sh" else "usr/bin") / name)
    linked = subprocess.run(["ldd", *tools.values()], capture_output=True, text=True, check=True).stdout
    for library in map(Path, set(re.findall(r"(/\S+) \(0x", linked))):
        copy = image / library.relative_to("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, copy)
    for name, text in {"passwd": "", "group": "", "marker": MARKER}.items():
        (image / "etc" / name).write_text(text)
    scripts = {f".singularity.d/actions/{name}": 'exec "$@"' for name in ("exec", "run")}
    for name, line in {
        **scripts,
        ".singularity.d/actions/test": "true",
        "usr/bin/only-here": "cat /etc/marker",
    }.items():
        (image / name).write_text(f"#!/bin/sh\n{line}\n")
        (image / name).chmod(0o755)
    return image
