"""Records what the files on which a subjob depends were like when it was sent."""

import hashlib
import json
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..htcondor import overlaid
from ..htcondor.submitfile.layout import listed
from .specs import Row, setting_text, settings_of

#: A file up to this size counts by its content, and a larger one by its size and its time of modification.
LARGEST_READ = 4 * 1024 * 1024
_NOT_INPUT = ("__pycache__", ".git", ".pulsar-like")
_SCRIPT = re.compile(r"(?i).*\.(py|sh|bash|r|pl|jl|rb|js|m|awk|lua|tcl|do|sas|sif)")


def declared_outputs(row: Row) -> list[str]:
    """Return the full paths of what a row says that it writes."""
    named = (*row.get("outputs", ()), row.get("stdout"), row.get("stderr"))
    return [full_path(row, path) for path in named if path]


def full_path(row: Row, path: str) -> str:
    return os.path.normpath(os.path.join(row["cwd"], path))


class Written:
    """The full paths that some rows write. A row that names only its streams may write any other file too."""

    def __init__(self, paths: Iterable[str], are_all_known: bool) -> None:
        self.are_all_known = are_all_known
        self._paths = set(paths)
        self._directories = {parent for path in self._paths for parent in _with_parents(path)}

    def __contains__(self, path: str) -> bool:
        """Say whether a path is one of them, holds one of them, or lies in one."""
        return path in self._directories or not self._paths.isdisjoint(_with_parents(path))


def _with_parents(path: str) -> Iterator[str]:
    while path != (parent := os.path.dirname(path)):
        yield path
        path = parent


def is_code(path: str) -> bool:
    """Say whether a file is a script, a program or an image, which no job is taken to write while it runs."""
    return bool(_SCRIPT.fullmatch(path)) or (os.path.isfile(path) and os.access(path, os.X_OK))


class Fingerprints:
    """It reads each file once, however many rows name it, so it is for one moment only."""

    def __init__(self, home: str) -> None:
        self._home = home
        #: The pickled calls of a map are here. A map keeps its own record of what they depend on.
        self._calls = os.path.join(home, "functions", "")
        self._known: dict[str, str | None] = {}
        self._programs: dict[str, str | None] = {}
        self._in_settings: dict[str, list[str]] = {}

    def of_row(self, row: Row, manager: Mapping[str, Any], searches_path: bool) -> str:
        """Return the JSON of the fingerprints of a row's program, inputs and file arguments, by their paths.

        `manager` has its manager's settings. Without `searches_path`, a bare program name is one in a container.
        """
        program, *arguments = row["command"]
        if "/" not in program:
            if program not in self._programs:
                self._programs[program] = shutil.which(program) if searches_path else None
            program = self._programs[program]
        words = (part for word in arguments for part in {word, word.partition("=")[2]} if part and "\0" not in part)
        named = [word for word in words if os.path.isfile(os.path.join(row["cwd"], word))]
        if (key := repr(settings := settings_of(row))) not in self._in_settings:
            self._in_settings[key] = _files_in(overlaid(manager, settings))
        outputs, found = declared_outputs(row), {}
        inputs = row.get("inputs", ())
        is_of_map = bool(inputs) and inputs[0].startswith(self._calls)
        own = () if is_of_map else (program, *inputs, *named)
        for path in filter(None, (*own, *self._in_settings[key])):
            full = full_path(row, str(path))
            if full not in outputs and (fingerprint := self.of(full)):
                found[path] = fingerprint
        return json.dumps(found, separators=(",", ":"), sort_keys=True)

    def of(self, path: str) -> str | None:
        """Return the fingerprint of a file or a directory, or None if it is neither or cannot be read."""
        if path not in self._known:
            self._known[path] = self._read(path)
        return self._known[path]

    def of_directory(self, path: str, entries: Iterable[str]) -> str:
        """Return the fingerprint that a directory has with just these of its entries."""
        files = sorted(entry for entry in entries if not os.path.isdir(entry))
        return _hash(ascii([(entry[len(path) :], self.of(entry)) for entry in files]).encode())

    def _read(self, path: str) -> str | None:
        try:
            found = os.stat(path)
            if stat.S_ISDIR(found.st_mode):
                return self.of_directory(path, self.entries(path))
            if not stat.S_ISREG(found.st_mode):
                return None
            if found.st_size > LARGEST_READ:
                return f"{found.st_size}@{found.st_mtime_ns}"
            with open(path, "rb", buffering=0) as file:
                return _hash(file.readall())
        except (OSError, ValueError):
            return None

    def entries(self, path: str) -> Iterator[str]:
        """Yield a path, and all that is under it but our own state and what tools keep for themselves."""
        if not os.path.isdir(path):
            yield path
        for directory, subdirectories, files in os.walk(path):
            subdirectories[:] = [
                name
                for name in subdirectories
                if name not in _NOT_INPUT and os.path.join(directory, name) != self._home
            ]
            yield directory
            yield from (os.path.join(directory, name) for name in files)


def _files_in(settings: Mapping[str, Any]) -> list[str]:
    """Return the image and the inputs that settings give a job."""
    image, sent = setting_text(settings, "container_image"), listed(setting_text(settings, "transfer_input_files"))
    stays = image.startswith("/cvmfs/") or setting_text(settings, "transfer_container") == "false"
    if stays and os.path.isdir(image):
        image = os.path.join(image, ".singularity.d/labels.json")  # The whole tree is too much to read for each batch.
    return [image, setting_text(settings, "input"), *sent]


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
