"""Runs one job as a child process."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from ..htcondor import COMPLETE, FAILED, FAILURE_EXECUTABLE, FAILURE_FILES, FAILURE_WALLTIME, JobSpec, JobStatus, Usage
from ..htcondor.core.values import format_duration
from ..htcondor.policy.outcomes import exit_status
from ..htcondor.schedd.child_process import ChildProcess
from ..htcondor.submitfile.layout import Layout
from ..htcondor.submitfile.paths import is_url, tidy
from .local_files import working_directory
from .local_outputs import OutputWatch

#: A job that is being stopped has this long between SIGTERM and SIGKILL.
GRACE_SECONDS = 2.0
_REAPED = exit_status(None, None)._replace(
    message="The job ended, but other code in the process that ran it took its exit status. That process has to wait"
    " for its own children by their ids, not with os.wait(), and must not ignore SIGCHLD."
)


class LocalJob(NamedTuple):
    #: The normalized spec.
    spec: JobSpec
    layout: Layout
    #: The job is stopped after this many seconds, unless it is 0.
    walltime: float
    #: The exit code that means success.
    success_code: int


def run(job: LocalJob, unwanted: Callable[[], bool]) -> JobStatus:
    """Run a job to its end. It is stopped at its time limit, or once `unwanted` returns true."""
    spec, status = job.spec, JobStatus(FAILED)
    missing = _missing(spec, [".", *(path for path in spec.inputs if not is_url(path))])
    if missing:
        return missing
    try:
        with OutputWatch(spec, job.layout) as outputs, working_directory(spec, job.layout) as (directory, program):
            status = _run_in(directory, program, job, outputs, unwanted)
    except (OSError, ValueError) as error:
        if status.failure:
            return status._replace(message=f"{status.message} Its files could not be copied back either: {error}")
        return status._replace(state=FAILED, failure=FAILURE_FILES, message=f"A file could not be copied: {error}")
    problem = outputs.problem()
    if problem and status.state == COMPLETE:
        return JobStatus(FAILED, FAILURE_FILES, message=problem, usage=status.usage)
    if problem and (status.exit_code is not None or status.signal is not None):
        return status._replace(message=f"{status.message} {problem}")
    return status


def _run_in(
    directory: str, program: str, job: LocalJob, outputs: OutputWatch, unwanted: Callable[[], bool]
) -> JobStatus:
    spec, started_at = job.spec, time.time()
    with contextlib.ExitStack() as files:
        try:
            paths = {path: os.path.realpath(path) for path in (spec.stdout, spec.stderr) if path}
            opened = {
                real: files.enter_context(open(path, "wb")) for real, path in zip(paths.values(), paths, strict=True)
            }
        except (OSError, ValueError) as error:
            return JobStatus(FAILED, FAILURE_FILES, message=f"The job's output cannot be written: {error}")
        try:
            child = ChildProcess(
                # The words are passed as UTF-8, as on a pool, whatever the locale.
                [os.fsdecode(word.encode(errors="surrogateescape")) for word in (program, *spec.command[1:])],
                cwd=directory,
                env={**os.environ, **spec.env},
                stdin=subprocess.DEVNULL,
                stdout=opened[paths[spec.stdout]] if spec.stdout else subprocess.DEVNULL,
                stderr=opened[paths[spec.stderr]] if spec.stderr else subprocess.DEVNULL,
            )
        except (OSError, ValueError) as error:
            exists = isinstance(error, FileNotFoundError) and os.path.isfile(job.layout.program.path)
            why = f"the interpreter that {program!r} names is missing. Check its #! line." if exists else error
            return JobStatus(FAILED, FAILURE_EXECUTABLE, message=f"The job's program could not be started: {why}")
    with contextlib.closing(child):
        return _supervise(child, job, outputs, unwanted, started_at)


def _missing(spec: JobSpec, paths: list[str]) -> JobStatus | None:
    for path in (tidy(os.path.join(spec.cwd or "", path)) for path in paths):
        if not os.path.exists(path):
            return JobStatus(FAILED, FAILURE_FILES, message=f"A file or directory of the job is missing: {path}")
    return None


def _supervise(
    child: ChildProcess, job: LocalJob, outputs: OutputWatch, unwanted: Callable[[], bool], started_at: float
) -> JobStatus:
    walltime = job.walltime
    began = checked = time.monotonic()
    stopped_at, overran, pause = None, False, 0.001
    while True:
        try:
            pid, code, used = os.wait4(child.process.pid, os.WNOHANG)
        except ChildProcessError:
            return _REAPED._replace(usage=Usage(started_at=started_at, ended_at=time.time()))
        now = time.monotonic()
        if pid:
            break
        if stopped_at is None:
            overran = bool(walltime) and now - began > walltime
            if overran or now - checked > 0.25:
                checked = now
                outputs.note_progress()
                if overran or unwanted():
                    stopped_at = now
                    child.signal(signal.SIGTERM)
        elif now - stopped_at > GRACE_SECONDS:
            child.signal(signal.SIGKILL)
        time.sleep(pause)
        pause = min(pause * 2, 0.05)
    child.signal(signal.SIGKILL)  # This ends whatever the job left running in the background.
    child.process.returncode = code = os.waitstatus_to_exitcode(code)
    status = exit_status(code, None, job.success_code) if code >= 0 else exit_status(None, -code)
    if overran:
        message = f"The job ran longer than its time limit of {format_duration(walltime)}. Raise request_walltime."
        status = JobStatus(FAILED, FAILURE_WALLTIME, message=message)
    memory = -(-used.ru_maxrss // (1024**2 if sys.platform == "darwin" else 1024))
    usage, ended_at = Usage(used.ru_utime + used.ru_stime, now - began, memory, os.uname().nodename), time.time()
    return status._replace(usage=usage._replace(started_at=started_at, ended_at=ended_at))
