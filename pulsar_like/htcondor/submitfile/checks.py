"""Checks a job's files before it is queued, and says what is wrong with one and how to mend it."""

from __future__ import annotations

import os
import stat

from ..core.destination import Destination
from ..core.errors import ConfigurationError
from ..core.status import FAILED, FAILURE_EXECUTABLE, FAILURE_FILES, FAILURE_SUBMIT, JobStatus

# Linux reads no more than this of a program to decide how to start it.
_HEADER_BYTES = 256


class UnusableFile(ConfigurationError):
    """A file or directory of the job is missing, or cannot be read or written."""


class UnusableProgram(ConfigurationError):
    """The job's program could not be started."""


class ProgramNotFound(UnusableProgram):
    """The job's program has to be on this machine, and is not."""


def refusal(error: ConfigurationError) -> JobStatus:
    """Return the outcome of a job that was refused with this error."""
    failure = FAILURE_FILES if isinstance(error, UnusableFile) else FAILURE_SUBMIT
    return JobStatus(FAILED, FAILURE_EXECUTABLE if isinstance(error, UnusableProgram) else failure, message=str(error))


def _reason(error: OSError | ValueError, path: str) -> str:
    if isinstance(error, FileNotFoundError):
        return f"is a link to {os.readlink(path)!r}, which does not exist" if os.path.islink(path) else "does not exist"
    return f"cannot be used: {getattr(error, 'strerror', None) or error}"


def check_directory(path: str) -> None:
    """A job without its directory fails as `submit`, which is how HTCondor itself refuses it."""
    try:
        os.stat(os.path.join(path, "."))
    except (OSError, ValueError) as error:
        raise ConfigurationError(f"The job's directory {path!r} {_reason(error, path)}.") from None


def check_input(path: str) -> None:
    try:
        os.stat(path)
    except (OSError, ValueError) as error:
        raise UnusableFile(
            f"The input file {path!r} {_reason(error, path)}. Correct the path, or set skip_filechecks if the file"
            " will be there by the time the job starts."
        ) from None
    if not os.access(path, os.R_OK):
        raise UnusableFile(f"The input file {path!r} cannot be read. Give yourself permission to, with chmod.")


def check_writable_directory(directory: str, what: str) -> None:
    """Check that `what` can be put into a directory, which need not exist yet."""
    while not os.path.lexists(directory) and directory != os.path.dirname(directory):
        directory = os.path.dirname(directory)
    if not os.path.isdir(directory):
        raise UnusableFile(f"{what} cannot be written, because {directory!r} is not a directory.")
    if not os.access(directory, os.W_OK | os.X_OK):
        raise UnusableFile(f"{what} cannot be written, because the directory {directory!r} is read-only for you.")


def prepare_stream(path: str, what: str, usable_directories: set[str]) -> None:
    """Check that stdout or stderr can be written, and make its directory, as only some versions of HTCondor do."""
    if os.access(path, os.F_OK):
        if os.path.isdir(path):
            raise UnusableFile(f"The job's {what} {path!r} is a directory. Name a file.")
        if not os.access(path, os.W_OK):
            raise UnusableFile(f"The job's {what} {path!r} is read-only for you. Remove it, or name another file.")
        return
    directory, _, name = path.rpartition("/")
    if not name:
        raise UnusableFile(f"The job's {what} {path!r} ends in a slash. Name a file.")
    if directory not in usable_directories:
        check_writable_directory(directory or "/", f"The job's {what} {path!r}")
        try:
            os.makedirs(directory or "/", exist_ok=True)
        except OSError as error:
            raise UnusableFile(f"The directory of the job's {what} {path!r} cannot be made: {error.strerror}") from None
        usable_directories.add(directory)


def is_executable(path: str) -> bool:
    """Say whether anybody may execute a file. The job may run under another account than ours."""
    try:
        return bool(os.stat(path).st_mode & 0o111)
    except (OSError, ValueError):
        return False


def check_program(path: str, must_exist: bool, needs_exec_bit: bool) -> None:
    """Check that Linux would start a program. One that is not here may still be on the execute machines."""
    try:
        mode = os.stat(path).st_mode
    except (OSError, ValueError) as error:
        if must_exist:
            raise ProgramNotFound(f"The program {path!r} {_reason(error, path)}.") from None
        return
    if not stat.S_ISREG(mode):
        raise UnusableProgram(f"The program {path!r} is {'a directory' if stat.S_ISDIR(mode) else 'not a file'}.")
    faults = [] if mode & 0o111 or not needs_exec_bit else ["is not executable: run chmod +x on it"]
    try:
        with open(path, "rb") as file:
            faults += filter(None, [_header_fault(file.read(_HEADER_BYTES))])
    except OSError:
        pass  # A binary can be started by someone who may not read it.
    if faults:
        raise UnusableProgram(f"The program {path!r} {'. It also '.join(faults)}.")


def _header_fault(header: bytes) -> str | None:
    if header.startswith(b"#!"):
        if b"\r" in header.partition(b"\n")[0]:
            return "has Windows line ends (CRLF), so its interpreter would not be found: convert it with dos2unix"
        return None
    if header.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
        return "starts with a byte order mark, which hides any #! line: save it as UTF-8 without one"
    if b"\0" not in header:
        return "has no #! line: make its first line #!/bin/sh or the like, or put its interpreter first in the command"
    return None


def check_streams(destination: Destination) -> None:
    """Refuse streaming together with spooling. A Destination allows it, since stored jobs may have both."""
    for command in ("stream_output", "stream_error"):
        if destination["spool"] and destination[command] == "true":
            raise ConfigurationError(
                f"{command} cannot be used with spool: HTCondor would write the stream on the schedd's machine, where"
                " its path does not exist. Leave it out: `logs` shows what a running job has printed."
            )
