"""Turns jobs and their destination into the text of a submit description."""

from __future__ import annotations

import json
import logging
import os
from typing import Mapping, Sequence

from ..core.destination import Destination
from ..core.log_once import LogOnce
from ..core.quoting import protect_end, quote_arguments, quote_environment, quote_path, quote_stream
from ..core.spec import JobSpec
from . import launcher
from .containers import image_commands, needs_path_search, sent_image
from .expressions import policy_commands
from .layout import AS_INPUT, COPIED, IN_PLACE, Layouts, Program, expects_shared_directory, in_container, in_environment
from .paths import tidy
from .transfers import Transfers, check_fetch
from .verbatim import verbatim_commands

#: Separates the fields of item data, so a job that holds it cannot be part of a batch.
SEPARATOR = "\x1f"
_TRANSFER_KEYS = ("spool", "should_transfer_files", "transfer_input_files")
_notices = LogOnce(logging.getLogger(__name__))


class Describer:
    """Turns the normalized jobs of one launch to one destination into submit commands, and checks their files.

    The launcher is kept in `launcher_directory`. Without one, no job has a launcher.
    """

    def __init__(self, destination: Destination, launcher_directory: str | None = None) -> None:
        self.destination = destination
        #: The commands that the destination gives to every job that has no launcher.
        self.base = _base_commands(destination, launched=False)
        self._layouts = Layouts(destination)
        self._transfers = Transfers(destination)
        self._shared: dict[tuple[str, bool, bool, str | None], dict[str, str]] = {}
        self._reviewed: set[Program] = set()
        self._launcher_directory = launcher_directory if launcher.allows_launcher(destination) else None
        self._launcher = ""
        self._asks_for_transfer = any(destination[key] for key in _TRANSFER_KEYS)
        self._terms = self._terms_in_place = destination.terms
        if expects_shared_directory(destination):
            marked = dict(json.loads(self._terms), should_transfer_files="IF_NEEDED")
            self._terms_in_place = json.dumps(marked, sort_keys=True, separators=(",", ":"))

    def _has_launcher(self, spec: JobSpec) -> bool:
        if not self._launcher_directory or not (spec.inputs or spec.outputs or self._asks_for_transfer):
            return False
        has_to_report = self.destination["request_walltime"] or in_container(self.destination)
        return list(spec.outputs) != [os.devnull] or bool(has_to_report)

    def _installed_launcher(self) -> str:
        self._launcher = self._launcher or launcher.install(self._launcher_directory or "")
        return self._launcher

    def shared_commands(self, spec: JobSpec) -> dict[str, str]:
        """Return the commands that depend on the program alone. Jobs that get the same object can share a cluster."""
        if spec.submit_commands:
            return self.base
        program, launched = self._layouts.program(spec), self._has_launcher(spec)
        # Without the ./ HTCondor would take that input for the executable, and move it to the top after all.
        path, copied = f"./{program.name}" if program.way == AS_INPUT else program.path, program.way == COPIED
        if not launched and needs_path_search(program, self.destination):
            path = "/usr/bin/env"
        image = sent_image(self.destination, spec.cwd or "")
        key = (path, copied, launched, image)
        if key not in self._shared:
            if launched:
                path, copied = self._installed_launcher(), True
            base = _base_commands(self.destination, launched) if launched else self.base
            self._shared[key] = dict(base, executable=quote_path(path), transfer_executable=str(copied).lower())
            self._shared[key].update(image_commands(image))
        return self._shared[key]

    def own_commands(self, spec: JobSpec) -> dict[str, str]:
        """Return the commands that can differ between the jobs of a cluster."""
        if spec.submit_commands:
            return verbatim_commands(spec)
        commands = {"initialdir": quote_path(spec.cwd or "")}
        spooled, may_transfer = self.destination["spool"], self._layouts.may_transfer
        if spec.stdout:
            commands["output"] = quote_stream(spec.stdout, may_transfer, spooled)
        if spec.stderr:
            commands["error"] = quote_stream(spec.stderr, may_transfer, spooled)
        if spec.env:
            commands["environment"] = quote_environment(spec.env, self.destination["environment"] or "")
        layout, arguments = self._layouts.of(spec), spec.command[1:]
        if self._has_launcher(spec):
            own_inputs = self._layouts.own_inputs(spec.cwd or "")
            launch = launcher.plan(spec, layout, own_inputs, self.destination, self._installed_launcher())
            arguments = launch.arguments
            commands.update(self._transfers.commands(spec, launch.layout), transfer_output_remaps=launch.remaps)
        elif may_transfer and (spec.inputs or spec.outputs or spooled):
            commands.update(self._transfers.commands(spec, layout))
            if spooled:
                check_fetch(layout)
        if not self._has_launcher(spec) and needs_path_search(layout.program, self.destination):
            arguments = spec.command
        commands["My.Arguments"] = quote_arguments(arguments)
        self._layouts.check(spec, layout)
        if commands.get("should_transfer_files") == "YES" and layout.program not in self._reviewed:
            self._reviewed.add(layout.program)
            self._warn_of_separation(spec.command[0], layout.program)
        return commands

    def terms(self, own_commands: Mapping[str, str]) -> str:
        """Return the destination's terms, which also say if the job counts on running in its own directory."""
        runs_in_place = "My.Arguments" in own_commands and "should_transfer_files" not in own_commands
        return self._terms_in_place if runs_in_place else self._terms

    def _warn_of_separation(self, given: str, program: Program) -> None:
        """Tell the user of a program in a subdirectory that will be without the files around it."""
        if given[0] == "/" or "/" not in tidy(given):
            return
        directory = os.path.dirname(program.path)
        if program.way == IN_PLACE and self.destination["spool"] and in_environment(program.path):
            _notices.warning(
                f"The program {given!r} is part of an environment, which cannot be sent with the job. It starts only"
                f" on a machine that has {program.path!r}."
            )
        elif program.way == COPIED and os.access(directory, os.R_OK) and len(os.listdir(directory)) > 1:
            _notices.warning(
                f"The program {given!r} is copied to the job's scratch directory without the files beside it. If it"
                " needs them, name its directory as an input, or give its full path to run it where it is."
            )


def _base_commands(destination: Destination, launched: bool) -> dict[str, str]:
    commands = {"notification": "Never", **destination.submit_commands, **policy_commands(destination, launched)}
    return {("My." + key[1:] if key[0] == "+" else key): protect_end(text) for key, text in commands.items()}


def render(shared: Mapping[str, str], jobs: Sequence[Mapping[str, str]]) -> str:
    """Describe one cluster with a proc for each of `jobs`, which have the same keys and no empty value."""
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
    """Rewrite what `render` gave with a macro for each item, which HTCondor takes three times as long to read.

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
