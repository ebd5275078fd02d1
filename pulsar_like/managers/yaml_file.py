"""Reads a YAML file however an editor saved it, and refuses one that is too large or too deep."""

import contextlib
import os
import re
from typing import Any, NamedTuple

import yaml

from ..htcondor import ConfigurationError
from ..htcondor.core.values import decode_text

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 32
#: The values are counted with every alias written out, because a few lines of anchors can stand for millions.
MAX_VALUES = 200_000
MAX_CHARACTERS = 16 * MAX_BYTES
# Text pasted from a web page has no-break spaces in its indents and after its keys.
_LAYOUT = re.compile(r"(?m)^[ \xa0-]*(?:[\w+<][\w+.<-]*:[ \xa0]+)?")


class _Loader(yaml.SafeLoader):
    """Keeps numbers and dates as they were written: YAML 1.1 would read the account 0123 as 83."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ValueError(f"it is nested deeper than the limit of {MAX_DEPTH} levels")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


def _as_written(loader: yaml.SafeLoader, node: Any) -> object:
    return int(node.value) if re.fullmatch(r"0|-?[1-9]\d{0,17}", node.value) else str(node.value)


for _kind in ("int", "float", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _as_written)


class _Extent(NamedTuple):
    values: int
    characters: int
    levels: int


def _measure(node: yaml.Node, known: dict[int, _Extent], depth: int = 0) -> _Extent:
    """Refuse a node that exceeds the limits, or has a key that is given twice, of which YAML would drop one."""
    if isinstance(node, yaml.ScalarNode):
        if "\ufffd" in node.value:
            raise ValueError(f"line {node.start_mark.line + 1} does not decode. Save the file as UTF-8")
        return _Extent(1, len(node.value), 0)
    if id(node) not in known and depth < MAX_DEPTH:
        children = node.value
        if isinstance(node, yaml.MappingNode):
            children, seen = [part for pair in node.value for part in pair], set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
                if key.value in seen:
                    raise ValueError(f"line {key.start_mark.line + 1}: the key {key.value!r} is given twice")
                seen.add(key.value)
        values, characters, levels = zip((1, 0, 0), *(_measure(c, known, depth + 1) for c in children), strict=True)
        known[id(node)] = _Extent(sum(values), sum(characters), max(levels) + 1)
    extent = known.get(id(node))
    if extent is None or extent.levels > MAX_DEPTH:
        raise ValueError(f"its aliases nest deeper than the limit of {MAX_DEPTH} levels")
    if extent.values > MAX_VALUES or extent.characters > MAX_CHARACTERS:
        raise ValueError(f"with its aliases written out it exceeds the limit of {MAX_VALUES} values or 16 MiB")
    return extent


def _count_values(text: str) -> None:
    """Refuse a text with too many values. libyaml counts them in a fraction of the time that loading them takes."""
    if len(text) <= MAX_VALUES:
        return
    values = depth = 0
    with contextlib.suppress(yaml.YAMLError):  # The loader reports such faults, and too deep a nesting.
        for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            values += isinstance(event, yaml.NodeEvent)
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if values > MAX_VALUES:
                raise ValueError(f"it holds more than the limit of {MAX_VALUES} values")
            if depth > MAX_DEPTH:
                return


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the mapping in a file. A ConfigurationError names the file."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError("it is larger than the limit of 1 MiB")
        text = _LAYOUT.sub(lambda layout: layout.group().replace("\xa0", " "), decode_text(data))
        _count_values(text)
        loader = _Loader(text)
        node = loader.get_single_node()
        document = loader.construct_document(node) if node and _measure(node, {}) else None
    except OSError as error:
        raise ConfigurationError(f"{path} cannot be read: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        # PyYAML's own text quotes the line, which may hold a password.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = re.sub(r"(alias|tag|handle) '.*", r"\1; quote a value that starts with * or !", str(error.problem))
        if "'\\t'" in problem:
            problem += "; indent with spaces, not tabs"
        raise ConfigurationError(f"{path}, line {line}: not valid YAML: {problem}") from None
    except (KeyError, TypeError):
        raise ConfigurationError(f"{path}: not valid YAML: a value does not fit its !!tag") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigurationError(f"{path}: {error}") from None
    if not document:
        raise ConfigurationError(f"{path} is empty")
    if not isinstance(document, dict):
        raise ConfigurationError(f"{path}: expected keys such as `managers:` at the top")
    return document
