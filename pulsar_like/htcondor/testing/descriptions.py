"""Reads a submit description, in the forms that this library writes, into the commands and the ad of each proc."""

from __future__ import annotations

import math
import os
import re
from typing import Any, Mapping

from ..submitfile.description import SEPARATOR
from .classads import parse_value

_QUEUE = re.compile(r"(?ms)^queue(?: +(\d+)| +([\w,]+) from \(\n(.*)\n\))?\s*\Z")
_MACRO = re.compile(r"(?<!\$)\$\((\w+)\)")
_SIZE = re.compile(r"(?i)(\d+(?:\.\d+)?) *([KMGT])B?")
_PATHS = {"executable": "cmd", "initialdir": "iwd", "output": "out", "error": "err", "log": "userlog"}
#: Each of these commands becomes the attribute that has its name without the underscores.
_EXPRESSIONS = re.compile(r"requirements|request_\w+|periodic_\w+|on_exit_\w+|allowed_\w+_duration")
_DEFAULTS = {"requirements": "true", "request_cpus": "1", "request_memory": "128", "request_disk": "1024"}


def read_commands(description: str, cluster: int) -> list[dict[str, str]]:
    """Return each proc's commands, with keys in lower case and macros expanded. Raises ValueError."""
    queue = _QUEUE.search(description)
    if not queue:
        raise ValueError("FakeSchedd found no queue statement that it can read at the end of the description")
    shared = {}
    for line in description[: queue.start()].split("\n"):
        key, equals, value = line.partition("=")
        if equals:
            shared[key.strip().lower().replace("+", "my.")] = value.strip()
        elif line.strip():
            raise ValueError(f"Parse error in the line {line!r}")
    count, columns, table = queue.groups()
    rows: list[dict[str, str]] = [{}] * int(count or 1)
    if table:
        rows = [dict(zip(columns.split(","), row.split(SEPARATOR))) for row in table.split("\n")]
    procs = []
    for proc, row in enumerate(rows):
        ids = {"cluster": str(cluster), "clusterid": str(cluster), "process": str(proc), "procid": str(proc)}
        macros = {**shared, **row, **ids, "dollar": "$"}
        procs.append({key: _expand(value, macros) if "$" in value else value for key, value in shared.items()})
    return procs


def _expand(text: str, macros: Mapping[str, str]) -> str:
    def replace(macro: re.Match[str]) -> str:
        name = macro[1].lower()
        value = macros.get(name, "")
        return _expand(value, {**macros, name: ""}) if "$(" in value else value

    return _MACRO.sub(replace, text)


def make_ad(commands: Mapping[str, str]) -> dict[str, Any]:
    """Return the attributes that one proc's commands set, with keys in lower case. Raises ValueError."""
    if not commands.get("executable"):
        raise ValueError("No 'executable' parameter was provided")
    if not os.path.isdir(commands.get("initialdir", "/")):
        raise ValueError(f"No such directory: {commands['initialdir']}")
    ad = {}
    for key, value in {**_DEFAULTS, **commands}.items():
        if key.startswith("my."):
            ad[key[3:]] = parse_value(value)
        elif key in _PATHS:
            ad[_PATHS[key]] = os.path.join(commands.get("initialdir", ""), value) if key == "log" else value
        elif key == "leave_in_queue":
            ad["leavejobinqueue"] = parse_value(value)
        elif _EXPRESSIONS.fullmatch(key):
            ad[key.replace("_", "")] = parse_value(_without_unit(key, value))
    return ad


def _without_unit(key: str, value: str) -> str:
    """An ad has memory in MiB and disk in KiB."""
    size = _SIZE.fullmatch(value)
    if not size:
        return value
    kib = float(size[1]) * 1024 ** "KMGT".index(size[2].upper())
    return str(math.ceil(kib / 1024 if key == "request_memory" else kib))


def split_arguments(text: str) -> list[str]:
    """Return the words of an ad's Arguments. Single quotes protect spaces, and within them two stand for one."""
    quoted = r"'((?:''|[^'])*)'"
    words = (word[0] for word in re.finditer(rf"(?:{quoted}|[^\s'])+", text))
    return [re.sub(quoted, lambda part: part[1].replace("''", "'"), word) for word in words]
