"""Turns jobs and their destination into the text of a submit description."""

from __future__ import annotations

import json
import logging
import os
from typing import TYPE_CHECKING, Mapping, Sequence

from ..core.destination import Destination
from ..core.errors import needs_part
from ..core.log_once import LogOnce
from ..core.quoting import protect_end, quote_arguments, quote_environment, quote_path, quote_stream
from ..core.spec import JobSpec
from .containers import image_commands, needs_path_search, sent_image
from .expressions import policy_commands
from .layout import AS_INPUT, COPIED, IN_PLACE, Layouts, Program, expects_shared_directory, in_environment
from .paths import tidy

if TYPE_CHECKING:
    from .job_files import JobFiles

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
        self._shared: dict[tuple[str, bool, bool, str | None], dict[str, str]] = {}
        self._reviewed: set[Program] = set()
        self._launcher_directory = launcher_directory
        self._offers_launcher = bool(launcher_directory) and any(destination[key] for key in _TRANSFER_KEYS)
        self._job_files: JobFiles | None = None
        self._terms = self._terms_in_place = destination.terms
        if expects_shared_directory(destination):
            marked = dict(json.loads(self._terms), should_transfer_files="IF_NEEDED")
            self._terms_in_place = json.dumps(marked, sort_keys=True, separators=(",", ":"))

    def _files_of(self, spec: JobSpec) -> JobFiles | None:
        """Return what describes the job's files, or None if it names none and cannot have the launcher."""
        if not self._layouts.may_transfer or not (spec.inputs or spec.outputs or self._offers_launcher):
            return None
        if not self._job_files:
            with needs_part("files", "A job with inputs or outputs, or with file transfer and a log_directory,"):
                from .job_files import JobFiles
            self._job_files = JobFiles(self.destination, self._layouts, self._launcher_directory)
        return self._job_files

    def shared_commands(self, spec: JobSpec) -> dict[str, str]:
        """Return the commands that depend on the program alone. Jobs that get the same object can share a cluster."""
        if spec.submit_commands:
            return self.base
        program, files = self._layouts.program(spec), self._files_of(spec)
        launcher = files.launcher_of(spec) if files else None
        # Without the ./ HTCondor would take that input for the executable, and move it to the top after all.
        path, copied = f"./{program.name}" if program.way == AS_INPUT else program.path, program.way == COPIED
        if launcher:
            path, copied = launcher, True
        elif needs_path_search(program, self.destination):
            path = "/usr/bin/env"
        image = sent_image(self.destination, spec.cwd or "")
        key = (path, copied, bool(launcher), image)
        if key not in self._shared:
            base = _base_commands(self.destination, launched=True) if launcher else self.base
            self._shared[key] = dict(base, executable=quote_path(path), transfer_executable=str(copied).lower())
            self._shared[key].update(image_commands(image))
        return self._shared[key]

    def own_commands(self, spec: JobSpec) -> dict[str, str]:
        """Return the commands that can differ between the jobs of a cluster."""
        if spec.submit_commands:
            with needs_part("submit_files", "A job with submit_commands"):
                from .verbatim import verbatim_commands
            return verbatim_commands(spec)
        commands = {"initialdir": quote_path(spec.cwd or "")}
        spooled, may_transfer = self.destination["spool"], self._layouts.may_transfer
        if spec.stdout:
            commands["output"] = quote_stream(spec.stdout, may_transfer, spooled)
        if spec.stderr:
            commands["error"] = quote_stream(spec.stderr, may_transfer, spooled)
        if spec.env:
            commands["environment"] = quote_environment(spec.env, self.destination["environment"] or "")
        layout, files = self._layouts.of(spec), self._files_of(spec)
        # These words come before the program's own arguments.
        leading = spec.command[:1] if needs_path_search(layout.program, self.destination) else ()
        if may_transfer and spooled:
            commands["should_transfer_files"] = self.destination["should_transfer_files"] or "YES"
        if files and files.launcher_of(spec):
            transfers, leading = files.launched(spec, layout)
            commands.update(transfers)
        elif files and (spec.inputs or spec.outputs):
            commands.update(files.plain(spec, layout))
        commands["My.Arguments"] = quote_arguments([*leading, *spec.command[1:]])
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
