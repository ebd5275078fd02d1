"""The table of our own settings, and the rules by which the keys of settings and submit commands are spelt."""

from __future__ import annotations

import contextlib
import math
import os
import re
from typing import Any, Callable, Dict, Mapping, Tuple

from .commands import COMMAND_OF_ATTRIBUTE, KNOWN_COMMANDS, RESERVED
from .holds import parse_rules
from .values import parse_boolean, parse_count, parse_duration, parse_list, parse_size, storable

#: As `htcondor_config`: the files that HTCondor finds by itself, whatever CONDOR_CONFIG says.
SYSTEM_CONFIG = "system"
NEVER = "never"
POOL_KEYS = ("htcondor_config", "htcondor_collector", "htcondor_schedd")


def _positive(value: object) -> float:
    seconds = parse_duration(value)
    if not seconds:
        raise ValueError("expected a duration above zero")
    return seconds


def _limit(value: object) -> int:
    return math.ceil(parse_duration(value))


def _grace(value: object) -> float | str:
    return NEVER if str(value).strip().lower() == NEVER else parse_duration(value)


def _one_of(*words: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        word = str(value).strip().lower().replace("-", "_")
        if word not in words:
            raise ValueError(f"expected one of {', '.join(words)}")
        return word

    return parse


def _daemon(value: object) -> str:
    name = ",".join(parse_list(value))
    if not re.fullmatch(r"[\w<\[][\w.@:,<>?&=+\[\]-]*", name):
        raise ValueError("expected a name such as submit.example.org or collector.example.org:9618")
    return name


def _config(value: object) -> str:
    if not isinstance(value, str) or re.search("[\n\0]", value):
        raise ValueError("expected the path of a file")
    return value if value in (SYSTEM_CONFIG, "ONLY_ENV") else os.path.abspath(os.path.expanduser(value))


def _pools(value: object) -> list[dict[str, str]]:
    expected = ValueError(f"expected a list of up to 100 pools, each with one or more of {', '.join(POOL_KEYS)}")
    entries = [value] if isinstance(value, Mapping) else value
    if not isinstance(entries, list) or len(entries) > 100 or not all(isinstance(one, Mapping) for one in entries):
        raise expected
    pools = [{canonical_key(key): item for key, item in one.items() if not is_empty(item)} for one in entries]
    if not all(pool and pool.keys() <= set(POOL_KEYS) for pool in pools):
        raise expected
    return [{key: SETTINGS[key][0](item) for key, item in pool.items()} for pool in pools]


def _sizes(value: object) -> list[int]:
    sizes = [parse_size(size) for size in parse_list(value)]
    if sizes != sorted(set(sizes)) or len(sizes) > 20:
        raise ValueError("expected up to 20 sizes that grow, such as 2G, 8G")
    return sizes


def _directories(value: object) -> list[str]:
    paths = [os.path.join(os.path.normpath(path), "") for path in parse_list(value)]
    if not all(map(os.path.isabs, paths)):
        raise ValueError("expected absolute paths")
    return paths


#: Our own settings: the parser and the default of each. They are never passed on as submit commands.
SETTINGS: Dict[str, Tuple[Callable[[Any], Any], Any]] = {
    "request_walltime": (_limit, 0),
    "max_idle_time": (_limit, 0),
    "retry_request_memory": (_sizes, ()),
    "max_held_count": (parse_count, 3),
    "hold_grace": (_grace, None),
    "hold_rules": (parse_rules, ()),
    "spool": (parse_boolean, False),
    "shared_paths": (_directories, ()),
    "missing_log_grace": (parse_duration, 60.0),
    "status_error_grace": (parse_duration, 30.0),
    # HTCondor's default job lease: for that long a job can run on without a schedd that knows it.
    "forgotten_job_grace": (parse_duration, 2400.0),
    "silence_interval": (_positive, 180.0),
    "query_interval": (_positive, 5.0),
    "outage_grace": (_grace, 60.0),
    "htcondor_pools": (_pools, ()),
    "htcondor_collector": (_daemon, None),
    "htcondor_schedd": (_daemon, None),
    "htcondor_config": (_config, None),
    "htcondor_client": (_one_of("helper", "in_process", "tools"), "helper"),
    "htcondor_timeout": (_positive, 60.0),
    "transfer_timeout": (_positive, 3600.0),
    "event_log_reader": (_one_of("bindings", "text"), None),
    # The shared module leaves this one to whoever observes its engine.
    "metrics": (str, None),
}
# HTCondor also takes RequestMemory for request_memory, and so on.
_SPELLINGS = {key.replace("_", ""): key for key in (*SETTINGS, *KNOWN_COMMANDS, *RESERVED)}
# This is what Pulsar's own queued_htcondor calls it.
_SPELLINGS["heldgraceseconds"] = "hold_grace"
# To HTCondor, `submit.x` is `x` too, and it beats the `x` that we write.
_PREFIX = re.compile(r"(?i)^(?:submit[_.])*")


def ambient_config() -> str:
    """Return the configuration that HTCondor's tools would read if they were started from this process."""
    return _config(os.environ.get("CONDOR_CONFIG") or SYSTEM_CONFIG)


def canonical_key(key: object) -> str:
    """Return a key in lower case and without its `submit_` prefix, or an attribute as `+Name`."""
    name = _PREFIX.sub("", str(key).strip())
    if name.lower().startswith(("+", "my.")):
        attribute = name[1 if name[0] == "+" else 3 :]
        return COMMAND_OF_ATTRIBUTE.get(attribute.lower(), "+" + attribute)
    return _SPELLINGS.get(name.lower().replace("_", "").replace("-", ""), name.lower())


def overlaid(weak: Mapping[str, Any], strong: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two mappings so that `strong` wins, however either spells a key. An empty value is no value."""
    taken = {canonical_key(key).lower() for key, value in strong.items() if value not in (None, "")}
    kept = {key: value for key, value in weak.items() if canonical_key(key).lower() not in taken}
    return {**kept, **{key: value for key, value in strong.items() if key not in kept}}


def prefixed(key: object) -> bool:
    return str(key).strip().lower().startswith("submit_")


def precedence(key: object) -> tuple[bool, bool]:
    """Within a layer, an attribute beats the command that it stands for, and a prefixed key beats a bare one."""
    return _PREFIX.sub("", str(key).strip()).lower().startswith(("+", "my.")), prefixed(key)


def with_absolute_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings as JSON data that names the same pool from any directory."""
    stored: dict[str, Any] = storable(settings)
    for key, value in stored.items():
        if canonical_key(key) == "htcondor_config" and isinstance(value, str) and value.strip():
            with contextlib.suppress(ValueError):  # Destination refuses it, with the key's name.
                stored[key] = _config(value)
        elif canonical_key(key) == "htcondor_pools" and isinstance(value, list):
            stored[key] = [with_absolute_paths(one) if isinstance(one, Mapping) else one for one in value]
    return stored


def own_settings(section: Mapping[str, Any]) -> dict[str, Any]:
    """Pick our keys from a section of a host's configuration: those with `submit_`, and those that we know bare."""

    def is_ours(key: str) -> bool:
        name = canonical_key(key)
        return prefixed(key) or name in (*SETTINGS, *KNOWN_COMMANDS, *RESERVED) or name.startswith("+")

    return {key: value for key, value in section.items() if is_ours(key)}


def is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
