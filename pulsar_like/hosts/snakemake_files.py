"""Says which files travel with a Snakemake job when the execute machines share no disk with the workflow."""

import os
import shlex
from collections.abc import Iterable
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError


def _members(job: Any) -> list[Any]:
    return list(job.jobs) if job.is_group() else [job]


def _carried(files: Iterable[Any]) -> list[str]:
    """A storage plug-in moves its own files, a pipe exists only on the machine, and a full path is the machine's."""
    local = (file for file in files if not file.is_storage and not _is_flagged(file, "pipe", "service"))
    return [str(file) for file in local if not os.path.isabs(file)]


def _is_flagged(file: Any, *flags: str) -> bool:
    return any(getattr(file, "flags", {}).get(flag) for flag in flags)


def sources(dag: Any, extra: Iterable[str]) -> list[str]:
    """Return the workflow's own files: what it includes, its scripts and configuration, and what git tracks."""
    made = {os.path.normpath(file) for job in dag.jobs for file in (*job.output, *job.log)}
    found = {path for path in map(os.path.relpath, dag.get_sources()) if os.path.isfile(path)} - made
    found.update(map(os.path.relpath, extra))
    for path in found:
        if path.startswith(".."):
            raise WorkflowError(f"{path} cannot be sent with the jobs, because it is outside the working directory.")
    return sorted(found)


def inputs(job: Any) -> list[str]:
    members = _members(job)
    made = {file for member in members for file in member.output}
    updated = (f for f in made if _is_flagged(f, "update") and os.path.exists(f))
    return _carried({*(file for member in members for file in member.input if file not in made), *updated})


def logs(job: Any) -> list[str]:
    return _carried(file for member in _members(job) for file in member.log)


def outputs(job: Any, dag: Any) -> list[str]:
    """Return what has to come back, besides the logs. The job deletes the temporary files that nothing else needs."""
    members, unneeded = _members(job), set(dag.get_unneeded_temp_files(job))
    made = [file for member in members for file in (*member.output, member.benchmark) if file and file not in unneeded]
    for file in made:
        if os.path.isabs(file) and not file.is_storage:
            raise WorkflowError(f"The output {file} cannot be brought back, because it has a full path.")
    return _carried(made)


def script(job_script: str, variables: str, log_files: Iterable[str]) -> str:
    """Return a shell line that runs a job in its scratch directory, and leaves each of its logs there."""
    lines = ['export XDG_CACHE_HOME="$PWD/.snakemake/cache"', f". ./{shlex.quote(os.path.basename(variables))}"]
    lines += [f"/bin/sh {shlex.quote(os.path.basename(job_script))}", "code=$?"]
    for path in log_files:
        lines.append(f"mkdir -p -- {shlex.quote(os.path.dirname(path) or '.')}; touch -- {shlex.quote(path)}")
    return "; ".join([*lines, "exit $code"])
