"""Says where each of a job's inputs appears in its scratch directory, and finds the inputs that would collide there."""

from __future__ import annotations

import os
import re
from typing import NamedTuple, Sequence

from ..core.errors import ConfigurationError

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_WILDCARD = re.compile(r"[*?]|\[.+\]")


class Input(NamedTuple):
    #: The path or URL as the user wrote it.
    given: str
    #: The absolute path of the file or directory, or its URL.
    source: str
    #: Its path in the scratch directory. A directory whose contents go to the top has the name "".
    name: str


def is_url(path: str) -> bool:
    return "://" in path and bool(_URL.match(path))


def tidy(path: str) -> str:
    """Drop `./` and doubled or trailing slashes. `..` stays, because after a link it does not undo the last step."""
    root = "/" if path.startswith("/") else ""
    return root + "/".join(part for part in path.split("/") if part not in ("", "."))


def leaves_directory(path: str) -> bool:
    return path.startswith("/") or ".." in path.split("/")


def check_inside(output: str) -> None:
    if leaves_directory(output):
        raise ConfigurationError(f"The output file {output!r} must be named from the job's directory, inside it")


def check_output_name(path: str) -> None:
    if _WILDCARD.search(path):
        raise ConfigurationError(
            f"The output {path!r} has a wildcard, which HTCondor does not expand. Name each file, or a directory that"
            " holds them, or no outputs at all: everything that the job writes then comes back."
        )


def locate(given: str, cwd: str, keep_relative_path: bool) -> Input:
    """Work out where an input comes from, and where it appears."""
    if is_url(given):
        return Input(given, given, given.rpartition("/")[2])
    path = tidy(given)
    source = tidy(os.path.join(cwd, path))
    if path.rpartition("/")[2] == "..":
        path = source = os.path.realpath(source)
    return Input(given, source, path if keep_relative_path and not leaves_directory(path) else os.path.basename(path))


def is_in_place(item: Input, cwd: str) -> bool:
    """Say whether an input has the same path in the job's own directory as in its scratch directory."""
    return item.source == tidy(os.path.join(cwd, item.name))


def contains(directory: str, name: str) -> bool:
    """Say whether a name in the scratch directory is `directory` or lies in it."""
    return not directory or name == directory or name.startswith(directory + "/")


def check_collisions(inputs: Sequence[Input]) -> None:
    """Refuse two files that would have one name. Two directories of one name are merged, if their files allow it."""
    by_name: dict[str, list[Input]] = {}
    for item in sorted(inputs, key=lambda item: len(item.name)):
        parts = item.name.split("/") if item.name else []
        for depth in range(len(parts) + 1):
            for other in by_name.get("/".join(parts[:depth]), ()):
                shared = _collision(other.source, parts[depth:], item.source, other.name)
                if shared is not None:
                    raise ConfigurationError(
                        f"{other.given!r} and {item.given!r} would both be {shared!r} in the job's scratch directory."
                        " Rename one, or name both by relative paths, which keep their directories."
                    )
        by_name.setdefault(item.name, []).append(item)


def _collision(first: str, below: Sequence[str], second: str, name: str) -> str | None:
    """Return the first name that both would take, if `first` is placed at `name` and `second` at `below` under it."""
    for part in below:
        if not os.path.isdir(first):
            return name
        first, name = os.path.join(first, part), os.path.join(name, part)
        if not os.path.exists(first):
            return None
    if first == second or (os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)):
        return None
    try:
        common = sorted(set(os.listdir(first)) & set(os.listdir(second)))
    except (OSError, ValueError):
        return name
    found = (_collision(first, [entry], os.path.join(second, entry), name) for entry in common)
    return next(filter(None, found), None)
