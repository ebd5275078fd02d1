"""Running one job as a child process."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable

from ..htcondor import FAILED, FAILURE_EXECUTABLE, FAILURE_FILES, FAILURE_WALLTIME, JobSpec, JobStatus, Usage
from ..htcondor.core.values import format_duration
from ..htcondor.policy.outcomes import exit_status
from ..htcondor.schedd.child_process import ChildProcess

#: Between SIGTERM and SIGKILL.
GRACE_SECONDS = 2.0


def run(spec: JobSpec, walltime: float, unwanted: Callable[[], bool]) -> JobStatus:
    """Run a normalized job to its end. It is stopped after `walltime` seconds (0: never), or once it is `unwanted`."""
    missing = _missing(spec, [".", *spec.inputs])
    if missing:
        return missing
    with contextlib.ExitStack() as files:
        try:
            streams = {path: files.enter_context(open(path, "wb")) for path in {spec.stdout, spec.stderr} if path}
        except (OSError, ValueError) as error:
            return JobStatus(FAILED, FAILURE_FILES, message=f"The job's output cannot be written: {error}")
        try:
            child = ChildProcess(
                # UTF-8 as on a pool, whatever the locale.
                [os.fsdecode(word.encode(errors="surrogateescape")) for word in spec.command],
                cwd=spec.cwd,
                env={**os.environ, **spec.env},
                stdin=subprocess.DEVNULL,
                stdout=streams.get(spec.stdout or "", subprocess.DEVNULL),
                stderr=streams.get(spec.stderr or "", subprocess.DEVNULL),
            )
        except (OSError, ValueError) as error:
            return JobStatus(FAILED, FAILURE_EXECUTABLE, message=f"The job's program could not be started: {error}")
    with contextlib.closing(child):
        status = _supervise(child, walltime, unwanted)
    missing = _missing(spec, list(spec.outputs)) if status.exit_code == 0 else None
    return missing._replace(usage=status.usage) if missing else status


def _missing(spec: JobSpec, paths: list[str]) -> JobStatus | None:
    for path in (os.path.normpath(os.path.join(spec.cwd or "", path)) for path in paths):
        if not os.path.exists(path):
            return JobStatus(FAILED, FAILURE_FILES, message=f"A file or directory of the job is missing: {path}")
    return None


def _supervise(child: ChildProcess, walltime: float, unwanted: Callable[[], bool]) -> JobStatus:
    began = checked = time.monotonic()
    stopped_at, overran, pause = None, False, 0.001
    while True:
        pid, code, used = os.wait4(child.process.pid, os.WNOHANG)
        now = time.monotonic()
        if pid:
            break
        if stopped_at is None:
            overran = bool(walltime) and now - began > walltime
            if overran or now - checked > 0.25:
                checked = now
                if overran or unwanted():
                    stopped_at = now
                    child.signal(signal.SIGTERM)
        elif now - stopped_at > GRACE_SECONDS:
            child.signal(signal.SIGKILL)
        time.sleep(pause)
        pause = min(pause * 2, 0.05)
    child.signal(signal.SIGKILL)  # Whatever the job left running in the background.
    child.process.returncode = code = os.waitstatus_to_exitcode(code)
    status = exit_status(code, None) if code >= 0 else exit_status(None, -code)
    if overran:
        message = f"The job ran longer than its time limit of {format_duration(walltime)}. Raise request_walltime."
        status = JobStatus(FAILED, FAILURE_WALLTIME, message=message)
    memory = -(-used.ru_maxrss // (1024**2 if sys.platform == "darwin" else 1024))
    return status._replace(usage=Usage(used.ru_utime + used.ru_stime, now - began, memory, os.uname().nodename))
