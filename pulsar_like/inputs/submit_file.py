"""Makes a subjob of each proc of an HTCondor submit file, which keeps the meaning that it has to condor_submit."""

import contextlib
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from ..htcondor import ConfigurationError, JobSpec
from ..htcondor.core.commands import EXPRESSION_COMMANDS, RESERVED
from ..htcondor.core.settings import canonical_key, prefixed
from ..htcondor.core.spec import current_directory
from ..htcondor.submitfile.layout import listed
from ..htcondor.submitfile.verbatim import check_name
from ..jobs.specs import MAX_SUBJOBS, check_size

#: The library adds to these commands or judges an outcome by them, so they become the subjob's settings.
_SETTINGS = EXPRESSION_COMMANDS | set(
    """request_cpus request_memory request_disk request_gpus allowed_job_duration allowed_execute_duration universe
    success_exit_code max_retries batch_name container_image docker_image getenv machine_count
    should_transfer_files stream_output stream_error""".split()
)
_OTHER_NAMES = {"initial_dir": "initialdir", "iwd": "initialdir", "stdout": "output", "stderr": "error"}
_OTHER_NAMES |= {"args": "arguments", "stdin": "input", "user_log": "log", "userlog": "log"}


def from_submit_file(path: str | os.PathLike[str], variables: Mapping[str, str] | None = None) -> list[JobSpec]:
    """Return a spec for each proc. `variables` are condor_submit's NAME=VALUE. Raises ConfigurationError."""
    path, cwd = os.fspath(path), current_directory()
    assignments = [f"{name}={value}" for name, value in (variables or {}).items()]
    if any("\n" in line or not re.match(r"\+?[\w.]+=", line) for line in assignments):
        raise ConfigurationError(f"{path}: a variable needs a plain name, and a value of one line")
    names: dict[str, str] = {}
    specs = []
    for proc in _procs(path, assignments):
        try:
            names.update((key, _checked_name(key)) for key in proc.keys() - names.keys())
            specs.append(_spec({names[key]: value for key, value in proc.items() if value}, cwd))
        except ValueError as error:
            raise ConfigurationError(f"{path}: {error}") from None
    if not specs:
        raise ConfigurationError(f"{path}: its queue statement gives no job")
    if len(specs) > 1 and str(specs[0].settings.get("universe")).lower() == "parallel":
        raise ConfigurationError(f"{path}: universe = parallel cannot be honoured for several procs of one job")
    return specs


def _procs(path: str, assignments: list[str]) -> list[dict[str, str]]:
    if not find_spec("htcondor2"):
        raise ConfigurationError(f"{path} is read by HTCondor's bindings: install the `htcondor` extra")
    reader = Path(__file__).with_name("submit_file_procs.py").read_text()
    command = [sys.executable, "-c", f"import sys; del sys.path[0]\n{reader}", path, *assignments]
    with tempfile.TemporaryFile() as errors, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) as child:
        lines = list(itertools.islice(child.stdout or (), MAX_SUBJOBS + 1))
        check_size(len(lines))
        if child.wait():
            errors.seek(0)
            words = _words_of_condor_submit(path, assignments) or errors.read().decode(errors="replace").strip()
            raise ConfigurationError(f"{path} cannot be read: {words}")
    return list(map(json.loads, lines))


def _words_of_condor_submit(path: str, assignments: list[str]) -> str:
    """The bindings say only that parsing has failed. The tool gives the cause and the line."""
    if not shutil.which("condor_submit"):
        return ""
    command = ["condor_submit", "-dry-run", os.devnull, "-file", path, *assignments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    return " ".join(done.stderr.split()) if done.returncode else ""


def _checked_name(key: str) -> str:
    """Return the one name by which we know a command. Raises ValueError if the command cannot be honoured."""
    name = key.lower() if prefixed(key) else _OTHER_NAMES.get(key.lower(), canonical_key(key))
    try:
        if name != "hold":
            check_name(name)
    except ValueError as error:
        raise ValueError(f"{key} {error}") from None
    return name


def _spec(commands: dict[str, str], cwd: str) -> JobSpec:
    if commands.pop("hold", "false").lower() not in ("false", "0", "no"):
        raise ValueError(f"hold cannot be set here: {RESERVED['hold']}")
    for name, value in commands.items():
        if "$$(" in value and re.search(r"(?i)\bProcId\b", value):
            raise ValueError(f"{name} uses the attribute ProcId, which changes with each attempt: use $(Process)")
    commands = {name: value.replace("\n", " ") for name, value in commands.items()}
    directory = commands["initialdir"] = os.path.join(cwd, commands.get("initialdir", "")).rstrip("/") or "/"
    program = commands.get("executable", "")
    is_sent = commands.get("transfer_executable", "true").lower() not in ("false", "0", "no")
    if program and not os.path.isabs(program) and is_sent and commands.get("universe", "").lower() != "vm":
        # HTCondor looks for it from the directory of the submit, and in a container sends only a relative one.
        program = commands["executable"] = os.path.join(cwd, program)
        if commands.keys() & {"docker_image", "container_image"}:
            commands["transfer_executable"] = "true"
    if not (program or commands.keys() & {"shell", "docker_image", "container_image"}):
        raise ValueError("it has no executable")
    command = [program, *_words(commands.get("arguments", ""))] if program else ["sh", "-c", commands.get("shell", "")]
    inputs = [*listed(commands.get("transfer_input_files")), *listed(commands.get("input"))]
    lands_here = not commands.keys() & {"output_destination", "output_directory"}
    stdout, stderr = (commands.get(name, os.devnull) if lands_here else os.devnull for name in ("output", "error"))
    return JobSpec(
        command,
        cwd=directory,
        inputs=inputs,
        outputs=_landings(commands) if lands_here else (),
        settings={name: commands.pop(name) for name in sorted(_SETTINGS & commands.keys())},
        stdout=stdout,
        stderr=stderr,
        submit_commands=commands,
    )


def _words(arguments: str) -> list[str]:
    """Split arguments for reports and for fingerprints. The job itself gets them from HTCondor."""
    if arguments.startswith('"'):
        with contextlib.suppress(ValueError):
            return shlex.split(arguments[1:-1].replace('""', '\\"'))
    return arguments.split()


def _landings(commands: Mapping[str, str]) -> list[str]:
    """Return where the declared outputs land, as far as that is known before the job is submitted."""
    pairs = (remap.partition("=") for remap in commands.get("transfer_output_remaps", "").strip('"').split(";"))
    remaps = {name.strip(): target.strip() for name, _, target in pairs}
    keeps_paths = commands.get("preserve_relative_paths", "").lower() == "true"
    names = (path if keeps_paths else os.path.basename(path) for path in listed(commands.get("transfer_output_files")))
    return [path for name in names if (path := remaps.get(name, name)) and "$" not in path and "://" not in path]
