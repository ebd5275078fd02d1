"""Starts a job's program through the launcher, which does on the execute machine what HTCondor's commands cannot.

HTCondor either brings back the new files at the top of a scratch directory, or whole directories with the inputs in
them. The launcher gathers just what the job wrote in one directory, whose contents are then renamed into the job's own.
It also stops a job at its time limit, because HTCondor brings nothing back from a job that it stops itself.
"""

from __future__ import annotations

import hashlib
import os
import re
from typing import NamedTuple, Sequence

from ..core import markers
from ..core.atomic_file import write_atomically
from ..core.destination import Destination
from ..core.quoting import check_text, quote_stream
from ..core.spec import JobSpec
from .checks import UnusableFile
from .containers import sent_image
from .launcher_script import SCRIPT
from .layout import AS_INPUT, COPIED, Layout, in_container
from .paths import Input, check_inside, contains, is_in_place

#: A job that is in the queue keeps the text that it was submitted with.
_NAME = f"{markers.LAUNCHER_PREFIX}{hashlib.sha256(SCRIPT.encode()).hexdigest()[:12]}"
_FILES, _MANIFEST = ".pulsar-like-files", ".pulsar-like-manifest"
#: With any of these, a destination has told HTCondor itself what to bring back, when, or to where.
_OWN_COMMANDS = (
    *("transfer_output_files", "transfer_output_remaps", "output_destination", "output_directory"),
    *("remote_initialdir", "checkpoint_exit_code", "transfer_checkpoint_files"),
)
#: With any of these, HTCondor has to see for itself how a job ended, so a missing marker must not hold it.
_RERUN_COMMANDS = ("max_retries", "retry_until", "on_exit_remove", "periodic_release")
_UNIVERSES = ("vanilla", "5", "container", "docker")
_KEPT_BY_SHELLS = re.compile(r"(?!(IFS|PWD|OLDPWD|OPTIND|PPID|SHLVL|LINENO|RANDOM|PS\d|_|pl_\w*)$)[A-Za-z_]\w*", re.A)


class Launch(NamedTuple):
    #: The launcher's arguments, which end in the job's program. The program's own arguments follow them.
    arguments: Sequence[str]
    #: The job's layout, with the program among the inputs, and with the outputs that HTCondor is to bring back.
    layout: Layout
    #: The value of transfer_output_remaps.
    remaps: str


def allows_launcher(destination: Destination) -> bool:
    transfer = str(destination["should_transfer_files"]).upper()
    return (
        not any(destination[key] for key in _OWN_COMMANDS)
        and str(destination["universe"] or "vanilla").lower() in _UNIVERSES
        and str(destination["when_to_transfer_output"] or "ON_EXIT").upper() == "ON_EXIT"
        and destination["preserve_relative_paths"] != "false"
        # A container that runs in the job's own directory would not see the launcher.
        and not (transfer == "IF_NEEDED" and in_container(destination))
    )


def install(directory: str) -> str:
    """Put the launcher into a directory that the schedd can read, unless it is there, and return its path."""
    path = os.path.join(directory, "launchers", _NAME)
    if not os.path.exists(path):
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            write_atomically(path, SCRIPT.encode(), 0o755, sync=True)
        except OSError as error:
            raise UnusableFile(f"The job's launcher {path!r} cannot be written: {error.strerror}.") from None
    return path


def plan(spec: JobSpec, layout: Layout, own_inputs: Sequence[Input], destination: Destination, launcher: str) -> Launch:
    """Work out how a job runs through the launcher at this path. `own_inputs` are its destination's."""
    program, inputs = layout.program, list(layout.inputs)
    options = [("--env", f"{name}={value}") for name, value in spec.env.items() if not _KEPT_BY_SHELLS.fullmatch(name)]
    expected = [markers.ENDED, markers.STARTED]
    if destination["request_walltime"]:
        options.append(("--walltime", str(destination["request_walltime"])))
        expected.append(markers.IN_TIME)
    if _hides_signals(destination):
        expected.append(markers.EXITED)
    image = sent_image(destination, spec.cwd or "")
    if image:
        options.append(("--image", os.path.basename(image)))
    if program.way == COPIED:
        options.append(("--copy", program.name))
        at_top = os.path.dirname(program.path) == os.path.normpath(spec.cwd or "")
        if not any(item.name == program.name or (at_top and not item.name) for item in (*inputs, *own_inputs)):
            inputs.append(Input(program.name if at_top else program.path, program.path, program.name))

    sent = [*inputs, *own_inputs]
    tops = dict.fromkeys(item.name.partition("/")[0] for item in sent)
    # The schedd's spool holds a job's inputs too, and gives back whole directories from its top.
    everything = "" in tops or "" in layout.outputs
    gathered = [path for path in layout.outputs if everything or path.partition("/")[0] in tops]
    if gathered or not spec.outputs:
        expected.append(markers.GATHERED)
        roots = _outermost(gathered or [""])
        mixed = {path.partition("/")[0] for path in roots}
        options += [("--input", top or ".") for top in tops if not top or top in mixed or "" in mixed]
        options += [("--gather", path or ".") for path in roots]
    if not spec.outputs:
        options.append(("--limit", f"{markers.MOST_FILES}/{markers.MOST_BYTES}"))
        expected.append(markers.WITHIN_LIMIT)
    for path in filter(None, gathered):
        is_input = any(contains(path, item.name) and is_in_place(item, spec.cwd or "") for item in sent)
        options.append(("--exists" if is_input else "--written", f"{markers.made(path)}/{path}"))
        expected.append(markers.made(path))
    if spec.manifest or gathered:  # An output that is a link is resolved before its target is gathered.
        options += [("--output", path) for path in layout.outputs if path]

    for path in gathered:
        check_inside(path)
        check_text("The output file", path)
    # HTCondor names the first output that is missing. The manifest comes last, and replaces the markers that land on
    # it, so it is also later than every file that it lists.
    outputs = [*expected, *(path for path in layout.outputs if path not in gathered)]
    remaps = [f"{marker}={_MANIFEST}" for marker in expected]
    if markers.GATHERED in expected:
        outputs.append(_FILES)
        remaps.append(f"{_FILES}=.")
    manifest = spec.manifest or f"{launcher}.markers"
    remaps.append(f"{_MANIFEST}={quote_stream(manifest, transferred=True, spooled=False)}")
    start = f"./{program.name}" if program.way == AS_INPUT else program.path
    arguments = [*(word for option in options for word in option), "--", start]
    return Launch(arguments, Layout(program, inputs, [*outputs, _MANIFEST]), f'"{";".join(remaps)}"')


def _outermost(paths: Sequence[str]) -> list[str]:
    return [path for path in paths if not any(other != path and contains(other, path) for other in paths)]


def _hides_signals(destination: Destination) -> bool:
    """Say whether the launcher has to report a signal. A container's first process makes an exit code of it."""
    return in_container(destination) and not any(destination[key] for key in _RERUN_COMMANDS)
