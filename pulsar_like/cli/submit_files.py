"""Recognizes an HTCondor submit file that was given as the command, and reads it."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..htcondor import ConfigurationError, JobSpec, overlaid
from .options import pairs

_OF_A_COMMAND = {"each": "--each", "table": "--table", "inputs": "--input", "outputs": "--output", "env": "--env"}
_OF_A_COMMAND |= {"stdout": "--stdout", "stderr": "--stderr"}


def is_submit_file(path: str) -> bool:
    """A file that is no script or program is one if its name says so, or if it has a queue statement."""
    start = b""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                start = file.read(1 << 20)
    if start.startswith((b"#!", b"\x7fELF")):
        return False
    if path.lower().endswith(".dag"):
        raise ConfigurationError(
            f"{path} is DAGMan's: give it to condor_submit_dag, or submit each stage with --name and --after."
        )
    return path.lower().endswith((".sub", ".submit")) or bool(re.search(rb"(?im)^\s*queue\b", start))


def specs_of(options: Mapping[str, Any], settings: Mapping[str, Any]) -> Sequence[JobSpec]:
    """Read the submit file that is the command. `settings` beat the file's own."""
    from ..inputs import from_submit_file

    path, *variables = options["command"]
    for key, option in _OF_A_COMMAND.items():
        if options[key]:
            raise ConfigurationError(f"{option} cannot be given with a submit file, which says that itself")
    specs = from_submit_file(path, pairs(f"After {path},", tuple(variables)))
    return [spec._replace(settings=overlaid(spec.settings, settings)) for spec in specs] if settings else specs
