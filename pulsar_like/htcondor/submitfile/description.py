"""From a job and its destination to the text of a submit description."""

from __future__ import annotations

import os
import shutil
from typing import Mapping, Sequence

from ..core.destination import Destination
from ..core.errors import ConfigurationError
from ..core.quoting import protect_end, quote_arguments, quote_environment, quote_path, quote_paths, quote_stream
from ..core.spec import JobSpec
from .expressions import policy_commands

#: Separates the fields of item data, so a job that holds it cannot be part of a batch.
SEPARATOR = "\x1f"


class ProgramNotFound(ConfigurationError):
    """The job's program is not on this machine, and would have had to be."""


def find_program(name: str, destination: Destination) -> str:
    """A bare name as found on this process's PATH. In a container the name is the image's to find."""
    if "/" in name or destination["docker_image"] or destination["container_image"]:
        return name
    found = shutil.which(name)
    if not found:
        raise ProgramNotFound(f"The program {name!r} was not found on PATH.")
    return os.path.abspath(found)


class Describer:
    """Turns the jobs of one destination into submit commands."""

    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        commands = {"notification": "Never", **destination.commands, **policy_commands(destination)}
        #: What the destination gives every job.
        self.base = {("My." + key[1:] if key[0] == "+" else key): protect_end(text) for key, text in commands.items()}
        self._may_transfer = self.base.get("should_transfer_files", "").upper() != "NO"
        self._programs: dict[tuple[str, str], dict[str, str]] = {}

    def shared_commands(self, spec: JobSpec) -> dict[str, str]:
        """The commands that depend on the program alone. Jobs that get the same object can share a cluster."""
        name, cwd = spec.command[0], spec.cwd or ""
        key = (name, cwd if "/" in name and name[0] != "/" else "")
        if key not in self._programs:
            # A script beside the job travels with it. An installed program would not work away from its libraries.
            transfer = self.base.get("transfer_executable", "true" if key[1] else "false")
            path = find_program(name, self.destination)
            if "/" in path:
                path = os.path.normpath(os.path.join(cwd, path)) if key[1] else path
                # condor_submit would refuse it and the bindings would not; this way both give the same answer.
                if transfer == "true" and not os.path.isfile(path):
                    raise ProgramNotFound(f"The program {path!r} does not exist.")
            self._programs[key] = dict(self.base, executable=quote_path(path), transfer_executable=transfer)
        return self._programs[key]

    def own_commands(self, spec: JobSpec) -> dict[str, str]:
        """The commands that can differ between the jobs of a cluster. `spec` is normalized."""
        commands = {"initialdir": quote_path(spec.cwd or ""), "My.Arguments": quote_arguments(spec.command[1:])}
        spooled = self.destination["spool"]
        if spec.stdout:
            commands["output"] = quote_stream(spec.stdout, self._may_transfer, spooled)
        if spec.stderr:
            commands["error"] = quote_stream(spec.stderr, self._may_transfer, spooled)
        if spec.env:
            commands["environment"] = quote_environment(spec.env, self.destination["environment"] or "")
        if spec.inputs or spec.outputs or spooled:
            commands.update(self._transfers(spec))
        return commands

    def _transfers(self, spec: JobSpec) -> dict[str, str]:
        if not self._may_transfer:
            return {}
        commands = {"should_transfer_files": self.base.get("should_transfer_files", "YES")}
        shared = tuple(self.destination["shared_paths"])
        inputs = [path for path in spec.inputs if not (path[:1] == "/" and os.path.normpath(path).startswith(shared))]
        for path in inputs if self.destination["spool"] else ():
            if " " in path or "\t" in path:
                raise ConfigurationError(f"The input file {path!r} cannot be spooled: HTCondor splits it at whitespace")
        for key, paths, what in (
            ("transfer_input_files", inputs, "The input file"),
            ("transfer_output_files", spec.outputs, "The output file"),
        ):
            if paths:
                commands[key] = ", ".join(filter(None, (self.base.get(key), *quote_paths(paths, what))))
        for path in spec.outputs:
            if path[0] == "/" or ".." in path.split("/"):
                raise ConfigurationError(f"The output file {path!r} must be named from the job's directory, inside it")
        nested = [path for path in (*inputs, *spec.outputs) if "/" in path.rstrip("/") and path[0] != "/"]
        if nested and "preserve_relative_paths" not in self.base:
            for path in nested:
                if ".." in path.split("/"):
                    raise ConfigurationError(f"The input file {path!r} leaves the job's directory: give its full path")
            commands["preserve_relative_paths"] = "true"
        return commands


def render(shared: Mapping[str, str], jobs: Sequence[Mapping[str, str]]) -> str:
    """The description of one cluster with a proc for each of `jobs`, which have the same keys and no empty value."""
    first = jobs[0]
    varying = [key for key, value in first.items() if any(job[key] != value for job in jobs)]
    commands = {**shared, **first, **{key: f"$(pl_c{column})" for column, key in enumerate(varying)}}
    lines = [f"{key} = {value}" for key, value in commands.items()]
    if not varying:
        return "\n".join((*lines, f"queue {len(jobs)}\n"))
    # A row is dropped if it starts with # or ) and continued if it ends in a backslash, hence the constant columns.
    lines.append(f"queue pl_first,{','.join(f'pl_c{column}' for column in range(len(varying)))},pl_last from (")
    lines.extend(SEPARATOR.join(("x", *[job[key] for key in varying], "x")) for job in jobs)
    return "\n".join((*lines, ")\n"))


def for_condor_submit(description: str) -> str:
    """What `render` gave, with a macro for each item. It takes three times as long to read.

    The condor_submit of 23.9 splits a row at spaces and commas instead of SEPARATOR, which could shift the fields.
    """
    commands, found, table = description.partition("\nqueue pl_first,")
    if not found:
        return description
    names, *rows = table.split("\n")[:-2]
    lines = [commands]
    for column, items in zip(names.split(",")[:-1], zip(*(row.split(SEPARATOR)[1:-1] for row in rows))):
        lines.append(f"{column} = $({column}_$(Step))")
        lines.extend(f"{column}_{step} = {item}" for step, item in enumerate(items))
    return "\n".join((*lines, f"queue {len(rows)}\n"))
