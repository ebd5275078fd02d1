"""Writes a job's layout as HTCondor's file transfer commands, and refuses what those cannot express."""

from __future__ import annotations

import os
from typing import Iterable, Iterator

from ..core.destination import Destination
from ..core.errors import ConfigurationError
from ..core.quoting import protect_end, quote_path, refusal_of
from ..core.spec import JobSpec
from .layout import Layout, listed
from .paths import Input, check_inside, is_url, leaves_directory, tidy

_STREAM_NAMES = ("_condor_stdout", "_condor_stderr")


class Transfers:
    """Serves one launch to one destination, and looks through each input directory once."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._without_links: set[str] = set()

    def commands(self, spec: JobSpec, layout: Layout) -> dict[str, str]:
        destination = self._destination
        default = "YES" if spec.inputs or spec.outputs or destination["spool"] else "IF_NEEDED"
        commands = {"should_transfer_files": destination["should_transfer_files"] or default}
        inputs, outputs = [self._input(item) for item in layout.inputs], [_output(path) for path in layout.outputs]
        for name in (*(item.name for item in layout.inputs), *layout.outputs):
            if name in _STREAM_NAMES:
                raise ConfigurationError(f"The file {name!r} has the name that HTCondor gives to a stream. Rename it.")
        for key, paths, what in (
            ("transfer_input_files", inputs, "The input file"),
            ("transfer_output_files", outputs, "The output file"),
        ):
            if paths:
                own = [protect_end(destination[key])] if listed(destination[key]) else []
                commands[key] = ", ".join((*own, *_quote_paths(paths, what)))
        if spec.outputs and not outputs and not destination["transfer_output_files"]:
            commands["transfer_output_files"] = '""'  # Without a list, every new file would come back.
        nested = next(filter(_is_nested, (*inputs, *outputs)), None)
        if nested and not destination["preserve_relative_paths"]:
            self._check_own_paths(nested)
            commands["preserve_relative_paths"] = "true"
        return commands

    def _check_own_paths(self, nested: str) -> None:
        """Refuse a job whose nested path would change the meaning of a path in the destination's own lists."""
        for key in ("transfer_input_files", "transfer_output_files"):
            for path in filter(_is_nested, listed(self._destination[key])):
                raise ConfigurationError(
                    f"The job's file {nested!r} keeps its directory, and HTCondor would then treat {path!r} in {key}"
                    " the same way. Set preserve_relative_paths to true for both to keep theirs, or false for neither."
                )

    def _input(self, item: Input) -> str:
        """Return an input as it is listed for HTCondor."""
        if is_url(item.source):
            return item.source
        path = item.source if item.given[0] == "/" else tidy(item.given) or "./"
        if path[0] != "/" and leaves_directory(path) and not self._destination["preserve_relative_paths"]:
            raise ConfigurationError(f"The input file {item.given!r} leaves the job's directory: give its full path")
        # A link to a directory of the same name can be replaced by that directory.
        if "/" not in item.name and _is_directory_link(item.source):
            real = os.path.realpath(item.source)
            if os.path.basename(real) == item.name:
                path, item = real, item._replace(source=real)
        if self._destination["spool"] and (" " in path or "\t" in path):
            raise ConfigurationError(f"The input file {path!r} cannot be spooled: HTCondor splits it at whitespace")
        if item.source not in self._without_links or "/" in item.name:
            for link in filter(_is_directory_link, self._directories_of(item)):
                raise ConfigurationError(
                    f"The input {item.given!r} cannot be transferred, because HTCondor does not follow {link!r}, a link"
                    f" to a directory. Name what the job needs from {os.path.realpath(link)!r} by its full path."
                )
            self._without_links.add(item.source)
        return path

    def _directories_of(self, item: Input) -> Iterator[str]:
        """Yield the input, the parents that travel with it, and the directories in it."""
        for depth in range(item.name.count("/") + 1 if item.name else 0):
            yield item.source.rsplit("/", depth)[0]
        if item.source not in self._without_links:
            for directory, names, _ in os.walk(item.source):
                yield from (os.path.join(directory, name) for name in names)


def _quote_paths(paths: Iterable[str], what: str) -> list[str]:
    """Return the items of a list of files to transfer."""
    items = []
    for path in paths:
        if "," in path or path != path.strip() or path.strip('"') != path or not path:
            raise refusal_of(what, path, "cannot be transferred: it holds a comma, or has a space or quote at one end")
        items.append(quote_path(path, what))
    return items


def _output(path: str) -> str:
    check_inside(path)
    return path or "./"


def _is_nested(path: str) -> bool:
    return "/" in path and path[0] not in "/$" and path != "./" and not is_url(path)


def _is_directory_link(path: str) -> bool:
    return os.path.islink(path) and os.path.isdir(path)
