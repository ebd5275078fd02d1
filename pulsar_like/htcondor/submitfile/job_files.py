"""Gives the submit commands for a job's own inputs and outputs, with the launcher or without it."""

from __future__ import annotations

import os
from typing import Sequence

from ..core.destination import Destination
from ..core.errors import ConfigurationError
from ..core.spec import JobSpec
from . import launcher
from .layout import Layout, Layouts, in_container
from .transfers import Transfers


class JobFiles:
    """Serves one launch to a destination that allows file transfer. The launcher is kept in `launcher_directory`."""

    def __init__(self, destination: Destination, layouts: Layouts, launcher_directory: str | None) -> None:
        self._destination, self._layouts = destination, layouts
        self._transfers = Transfers(destination)
        self._directory = launcher_directory if launcher.allows_launcher(destination) else None
        self._has_to_report = bool(destination["request_walltime"]) or in_container(destination)
        self._launcher = ""
        self._latest: tuple[object, dict[str, str], Sequence[str]] = (None, {}, ())

    def launcher_of(self, spec: JobSpec) -> str | None:
        """Return the path of the launcher if the job has it, which is then installed."""
        if not self._directory or (list(spec.outputs) == [os.devnull] and not self._has_to_report):
            return None
        self._launcher = self._launcher or launcher.install(self._directory)
        return self._launcher

    def plain(self, spec: JobSpec, layout: Layout) -> dict[str, str]:
        """Return the commands of a job without the launcher."""
        commands = self._transfers.commands(spec, layout)
        if self._destination["spool"]:
            _check_fetch(layout)
        return commands

    def launched(self, spec: JobSpec, layout: Layout) -> tuple[dict[str, str], Sequence[str]]:
        """Return the commands of a job with the launcher, and the launcher's arguments.

        They do not depend on the job's own arguments or streams, so the jobs of a sweep often have the same.
        """
        files = (layout, spec.cwd, spec.env, spec.inputs, spec.outputs, spec.manifest)
        if files != self._latest[0]:
            own_inputs = self._layouts.own_inputs(spec.cwd or "")
            launch = launcher.plan(spec, layout, own_inputs, self._destination, self._launcher)
            commands = dict(self._transfers.commands(spec, launch.layout), transfer_output_remaps=launch.remaps)
            # For the command, HTCondor follows each output through the remaps in every proc, only to check a file that
            # we have it leave alone. That is a third of a submit's time. The attribute gives the same ad.
            outputs = commands.pop("transfer_output_files").replace(", ", ",").replace('"', '\\"')
            commands["My.TransferOutput"] = f'"{outputs}"'
            self._latest = (files, commands, launch.arguments)
        return self._latest[1:]


def _check_fetch(layout: Layout) -> None:
    """Refuse a spooled job whose inputs would come back with its outputs. The launcher keeps the two apart."""
    tops = {path.partition("/")[0] for path in layout.outputs}
    for item in layout.inputs:
        if item.name.partition("/")[0] in tops or "" in tops or (tops and not item.name):
            raise ConfigurationError(
                f"The input {item.given!r} cannot be spooled with an output in the same directory, because HTCondor"
                " would put the input back as it was sent. Write the output elsewhere, or leave out the destination's"
                " own commands for output files."
            )
