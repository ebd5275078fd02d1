"""Works out where a job's program, inputs and outputs go, and checks them. Every manager follows this one model."""

from __future__ import annotations

import os
import shutil
from typing import NamedTuple, Sequence

from ..core.destination import Destination
from ..core.errors import ConfigurationError
from ..core.spec import JobSpec
from . import checks
from .paths import Input, check_collisions, check_output_name, contains, is_url, leaves_directory, locate, tidy

#: The program is started by its path, which the execute machine must have.
IN_PLACE = "in place"
#: The program is copied to the top of the scratch directory, if the job has one.
COPIED = "copied"
#: The program travels as an input, and keeps its relative path like the inputs beside it.
AS_INPUT = "as input"


class Program(NamedTuple):
    #: An absolute path, or a bare name that a container's image has to find.
    path: str
    way: str
    #: Its path in the scratch directory, unless it is started in place.
    name: str = ""


class Layout(NamedTuple):
    program: Program
    #: What a pool sends with the job. It leaves out the destination's own inputs, and those under `shared_paths`.
    inputs: Sequence[Input] = ()
    #: The tidied paths of what is brought back. They leave out stdout and stderr, which come back in any case.
    outputs: Sequence[str] = ()


def in_container(destination: Destination) -> bool:
    return bool(destination["docker_image"] or destination["container_image"])


def find_program(name: str, destination: Destination) -> str:
    """Look a bare name up on this process's PATH. In a container, the name is left for the image to find."""
    if "/" in name or in_container(destination):
        return name
    found = shutil.which(name) if "\0" not in name else None
    if not found:
        hint = f" To run the file in this directory, write ./{name}" if os.path.isfile(name) else ""
        raise checks.ProgramNotFound(f"The program {name!r} was not found on PATH.{hint}")
    return os.path.abspath(found)


def in_environment(path: str) -> bool:
    """Say whether a program belongs to a virtual or conda environment, outside of which it would not work."""
    roots = {os.path.dirname(os.path.dirname(each)) for each in (path, os.path.realpath(path))}
    return any(os.path.exists(os.path.join(root, mark)) for root in roots for mark in ("pyvenv.cfg", "conda-meta"))


def expects_shared_directory(destination: Destination) -> bool:
    """Say whether a job that names no files would be run in its own directory where a machine has that."""
    names_files = destination["transfer_input_files"] or destination["transfer_output_files"] or destination["spool"]
    on_machines = str(destination["universe"]).lower() not in ("local", "scheduler", "grid")
    transfer = str(destination["should_transfer_files"] or "IF_NEEDED").upper()
    return transfer == "IF_NEEDED" and on_machines and not names_files


def listed(text: str | None) -> list[str]:
    """Split a destination's own list of files."""
    return [item.strip() for item in (text or "").split(",") if item.strip(' \t"')]


class Layouts:
    """Lays out the normalized specs of one destination. It remembers what it has checked, so it serves one launch."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._transfer = str(destination["should_transfer_files"] or "").upper()
        self.may_transfer = self._transfer != "NO"
        self.keeps_paths = destination["preserve_relative_paths"] != "false"
        self.checked = destination["skip_filechecks"] != "true"
        elsewhere = ("remote_initialdir", "output_destination", "output_directory", "transfer_output_remaps")
        self._outputs_land_here = not any(destination[key] for key in elsewhere)
        self._streams = [name for name in ("output", "error") if destination[f"transfer_{name}"] != "false"]
        self._shared_paths = tuple(destination["shared_paths"])
        # A path with a macro or a wildcard is for HTCondor to work out.
        own = listed(destination["transfer_input_files"]) if self.may_transfer else []
        self._own_inputs = [path for path in own if not set("$*") & set(path)]
        stdin = destination["input"] if destination["transfer_input"] != "false" else None
        self._stdin = [stdin] if stdin and "$" not in stdin and not is_url(stdin) else []
        self._programs: dict[tuple[str, str, bool, bool], Program] = {}
        self._directories: set[str] = set()
        self._readable: set[str] = set()
        self._writable: set[str] = set()

    def uses_scratch(self, spec: JobSpec) -> bool:
        """Say whether a pool runs the job in a scratch directory, whichever machine it goes to."""
        if self._transfer:
            return self._transfer == "YES" or (self.may_transfer and self._destination["spool"])
        return bool(spec.inputs or spec.outputs or self._destination["spool"])

    def program(self, spec: JobSpec) -> Program:
        name, cwd = spec.command[0], spec.cwd or ""
        if self.checked and cwd not in self._directories:
            checks.check_directory(cwd)
            self._directories.add(cwd)
        relative = "/" in name and name[0] != "/"
        key = (name, cwd if relative else "", self.uses_scratch(spec), relative and self._has_neighbours(spec))
        if key not in self._programs:
            self._programs[key] = self._find(*key)
        return self._programs[key]

    def _has_neighbours(self, spec: JobSpec) -> bool:
        """Say whether a program in a subdirectory shares that directory's tree with an input."""
        name = tidy(spec.command[0])
        if "/" not in name or leaves_directory(name) or not self.keeps_paths or not self.may_transfer:
            return False
        tops = {tidy(path).partition("/")[0] for path in spec.inputs if path[:1] != "/"}
        return "" in tops or name.partition("/")[0] in tops

    def _find(self, name: str, cwd: str, scratch: bool, has_neighbours: bool) -> Program:
        path, asked = find_program(name, self._destination), self._destination["transfer_executable"]
        if "\0" in path:
            raise ConfigurationError(f"The program {path!r} has a NUL in its name")
        if cwd:
            directory, last = os.path.split(tidy(os.path.join(cwd, path)))
            path = os.path.join(os.path.realpath(directory) if ".." in directory.split("/") else directory, last)
        contained = in_container(self._destination)
        if not self.may_transfer or asked == "false" or (not asked and (not cwd or in_environment(path))):
            program = Program(path, IN_PLACE)
        elif has_neighbours and not asked and not contained and checks.is_executable(path):
            program = Program(path, AS_INPUT, tidy(name))
        else:
            program = Program(path, COPIED, os.path.basename(path))
        if self.checked and "/" in path and not (contained and program.way == IN_PLACE):
            must_exist = program.way != IN_PLACE or bool(cwd and not asked)
            # HTCondor makes the copy that it transfers executable.
            checks.check_program(path, must_exist, needs_exec_bit=not (scratch and program.way == COPIED))
        return program

    def of(self, spec: JobSpec) -> Layout:
        """Return a job's layout, for `check` to look at. Raises ConfigurationError."""
        program, cwd = self.program(spec), spec.cwd or ""
        if not spec.inputs and not spec.outputs:
            return Layout(program)
        if any(not path or "\0" in path for path in (*spec.inputs, *spec.outputs)):
            raise ConfigurationError("The path of an input or output file is empty, or holds a NUL")
        sent = [locate(path, cwd, self.keeps_paths) for path in spec.inputs if not self._is_shared(path)]
        inputs = list({(item.source, item.name): item for item in sent}.values())
        relative = (item for item in inputs if item.given[0] != "/")
        if program.way == AS_INPUT and not any(contains(item.name, program.name) for item in relative):
            inputs.append(Input(spec.command[0], program.path, program.name))
        return Layout(program, inputs, self._outputs(spec))

    def check(self, spec: JobSpec, layout: Layout) -> None:
        """Refuse a job whose files are missing, unwritable or in collision. Make the directories of its streams."""
        if layout.inputs or self._own_inputs or self._stdin:
            self._check_inputs(spec, layout)
        if not self.checked or not self._outputs_land_here:
            return
        for path in layout.outputs:
            landing = self._landing(spec, path)
            if not os.path.exists(landing):
                checks.check_writable_directory(os.path.dirname(landing), f"The output file {path!r}")
        for command, what, stream in (("output", "stdout", spec.stdout), ("error", "stderr", spec.stderr)):
            if stream and command in self._streams and "\0" not in stream:
                if stream.endswith(layout.program.path.rpartition("/")[2]):
                    _check_not_overwritten(layout.program.path, spec)
                checks.prepare_stream(stream, what, self._writable)

    def _check_inputs(self, spec: JobSpec, layout: Layout) -> None:
        cwd, program = spec.cwd or "", layout.program
        inputs = [*self.own_inputs(cwd), *layout.inputs]
        for item in (*inputs, *(locate(path, cwd, False) for path in self._stdin)):
            if self.checked and not is_url(item.source):
                if item.source not in self._readable:
                    checks.check_input(item.source)
                    self._readable.add(item.source)
                _check_not_overwritten(item.source, spec)
        if self.may_transfer:
            copy = [Input(spec.command[0], program.path, program.name)] if program.way == COPIED else []
            if not self._destination["preserve_relative_paths"]:
                # Only a local job runs with a ../ among its inputs, and it reads that file in place.
                inputs = [item for item in inputs if not _is_above(item) or item not in layout.inputs]
            check_collisions([*copy, *inputs])

    def _is_shared(self, path: str) -> bool:
        return path[0] == "/" and os.path.join(os.path.normpath(path), "").startswith(self._shared_paths)

    def own_inputs(self, cwd: str) -> list[Input]:
        """Return the inputs that the destination sends with every job."""
        return [self._own_input(path, cwd) for path in self._own_inputs]

    def _own_input(self, path: str, cwd: str) -> Input:
        """A destination's list is in HTCondor's language, in which a trailing slash stands for the contents."""
        item = locate(path, cwd, self._destination["preserve_relative_paths"] == "true")
        flattened = self._destination["preserve_relative_paths"] != "true" or path[0] == "/"
        return item._replace(name="") if path.endswith("/") and flattened else item

    def _landing(self, spec: JobSpec, output: str) -> str:
        return tidy(os.path.join(spec.cwd or "", output if self.keeps_paths else os.path.basename(output)))

    def _outputs(self, spec: JobSpec) -> list[str]:
        streams = {tidy(path) for path in (spec.stdout, spec.stderr, os.devnull) if path}
        by_landing: dict[str, str] = {}
        for path in map(tidy, spec.outputs):
            check_output_name(path)
            landing = path if path == os.devnull else self._landing(spec, path)
            if landing not in streams and by_landing.setdefault(landing, path) != path and not self.keeps_paths:
                raise ConfigurationError(
                    f"The output files {by_landing[landing]!r} and {path!r} would both land at {landing!r}, because"
                    " preserve_relative_paths is false."
                )
        return list(by_landing.values())


def _is_above(item: Input) -> bool:
    return item.given[0] != "/" and not is_url(item.given) and leaves_directory(item.given)


def _check_not_overwritten(source: str, spec: JobSpec) -> None:
    for what, path in (("stdout", spec.stdout), ("stderr", spec.stderr)):
        if path and os.path.isfile(path) and os.path.isfile(source) and os.path.samefile(path, source):
            raise ConfigurationError(f"The job's {what} {path!r} would overwrite {source!r}, which the job needs.")
