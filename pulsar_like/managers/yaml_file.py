"""Reads a YAML file however an editor saved it, and refuses one that is too large or too deep."""

import os
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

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


def _as_written(loader: yaml.SafeLoader, node: Any) -> object:
    return int(node.value) if re.fullmatch(r"0|-?[1-9]\d{0,17}", node.value) else str(node.value)


for _kind in ("int", "float", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _as_written)


def _nodes(node: yaml.Node, depth: int = 0) -> Iterator[yaml.Node]:
    """Yield a node and all that is in it, with every alias written out."""
    if depth > MAX_DEPTH:
        raise RecursionError
    yield node
    if not isinstance(node, yaml.ScalarNode):
        for child in chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value:
            yield from _nodes(child, depth + 1)


def _check(root: yaml.Node) -> None:
    """Refuse a document that exceeds the limits, or has a key that is given twice, of which YAML would drop one."""
    characters = 0
    for count, node in enumerate(_nodes(root), 1):
        if isinstance(node, yaml.ScalarNode):
            characters += len(node.value)
            if "\ufffd" in node.value:
                raise ValueError(f"line {node.start_mark.line + 1} does not decode. Save the file as UTF-8")
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
                if key.value in seen:
                    raise ValueError(f"line {key.start_mark.line + 1}: the key {key.value!r} is given twice")
                seen.add(key.value)
        if count > MAX_VALUES or characters > MAX_CHARACTERS:
            raise ValueError(f"it holds more than the limit of {MAX_VALUES} values or 16 MiB, counting its aliases")


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the mapping in a file. A ConfigurationError names the file."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError("it is larger than the limit of 1 MiB")
        text = _LAYOUT.sub(lambda layout: layout.group().replace("\xa0", " "), decode_text(data))
        loader, document = _Loader(text), None
        if node := loader.get_single_node():
            _check(node)
            document = loader.construct_document(node)
    except OSError as error:
        raise ConfigurationError(f"{path} cannot be read: {error.strerror}") from None
    except RecursionError:
        raise ConfigurationError(f"{path}: it is nested deeper than the limit of {MAX_DEPTH} levels") from None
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
