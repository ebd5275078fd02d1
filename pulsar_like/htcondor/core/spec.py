"""Defines JobSpec, which says what a job runs, and checks its fields."""

from __future__ import annotations

import os
import re
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence

from .errors import ConfigurationError


class _NoItems(Mapping[str, Any]):
    """An empty mapping that cannot be changed and, unlike MappingProxyType, can be pickled."""

    def __getitem__(self, key: str) -> Any:
        raise KeyError(key)

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def __len__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "{}"


_NONE = _NoItems()
_JOB_ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}")


class JobSpec(NamedTuple):
    """Describes one job. Give all but `command` by keyword. Relative paths start at `cwd`."""

    #: The program and its arguments. No shell sees them.
    command: Sequence[str]
    #: Default: the current directory.
    cwd: str | None = None
    env: Mapping[str, str] = _NONE
    #: Files to send with the job and to bring back. With either, a pool runs it in a scratch directory. With no
    #: outputs, all that the job wrote comes back, and with the output /dev/null nothing does.
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    #: Settings and submit commands for this job, which beat the destination's.
    settings: Mapping[str, Any] = _NONE
    #: Default: discarded.
    stdout: str | None = None
    stderr: str | None = None
    #: The event log: a file, or an existing directory for one log per cluster.
    log: str | None = None
    #: Names the subjob in reports, and matches it in an update.
    label: str | None = None
    #: A file in which the manager lists the files that the job has left at its named outputs, each ended by a NUL.
    manifest: str | None = None
    #: The commands of a submit file. HTCondor then gets these and `settings`, and the other fields only describe them.
    submit_commands: Mapping[str, str] = _NONE


def current_directory() -> str:
    try:
        return os.getcwd()
    except OSError as error:
        raise ConfigurationError(f"The current directory cannot be used: {error.strerror}") from None


def normalized(spec: JobSpec, cwd: str) -> JobSpec:
    """Return a copy that shares nothing with the caller's, with text for each path and number and an absolute `cwd`."""
    for name in ("command", "inputs", "outputs"):
        value = getattr(spec, name)
        if type(value) not in (list, tuple) and (isinstance(value, (str, bytes)) or not hasattr(value, "__iter__")):
            if value is not None or name == "command":
                raise ConfigurationError(f"{name} must be a list, not {value!r}")
    for name, value in (("env", spec.env), ("settings", spec.settings)):
        if value and not hasattr(value, "items"):
            raise ConfigurationError(f"{name} must be a mapping, not a {type(value).__name__}")
    command = [_text(word) for word in spec.command]
    if not command or not command[0]:
        raise ConfigurationError("The job has no command")
    cwd = cwd if spec.cwd is None else os.path.join(cwd, _text(spec.cwd))
    return JobSpec(
        command,
        cwd,
        {_text(name): _text(value) for name, value in spec.env.items()} if spec.env else _NONE,
        [_text(path) for path in spec.inputs] if spec.inputs else (),
        [_text(path) for path in spec.outputs] if spec.outputs else (),
        dict(spec.settings) if spec.settings else _NONE,
        spec.stdout and _absolute(cwd, spec.stdout),
        spec.stderr and _absolute(cwd, spec.stderr),
        spec.log and _absolute(cwd, spec.log),
        None if spec.label is None else _text(spec.label),
        spec.manifest and _absolute(cwd, spec.manifest),
        dict(spec.submit_commands) if spec.submit_commands else _NONE,
    )


def _absolute(cwd: str, path: str) -> str:
    return path if type(path) is str and path[0] == "/" else os.path.join(cwd, _text(path))


def _text(value: object) -> str:
    if type(value) is str:
        return value
    if isinstance(value, (bytes, os.PathLike)):
        return os.fsdecode(value)
    if isinstance(value, (str, int, float)):
        return str(value)
    raise ConfigurationError(f"Expected text, a number or a path, not {value!r}")


def check_job_id(job_id: str) -> str:
    """Refuse an id that could not go into job ads, constraints and file names as it is."""
    if not isinstance(job_id, str) or not _JOB_ID.fullmatch(job_id):
        raise ConfigurationError(f"The job id {job_id!r} is not 1 to 200 letters, digits and _.- (not starting in .-)")
    return job_id


def id_list(job_ids: Iterable[str]) -> list[str]:
    if isinstance(job_ids, str):
        raise ConfigurationError(f"Expected a list of job ids, not the text {job_ids!r}")
    return list(job_ids)
