"""A destination: our settings and HTCondor's submit commands, parsed from one mapping."""

from __future__ import annotations

import functools
import json
import math
import os
import re
from typing import Any, Callable, Dict, Mapping, NamedTuple, Tuple

from .commands import KNOWN_COMMANDS, RESERVED, check_command, command_value
from .errors import ConfigurationError
from .holds import HoldRule, parse_rules
from .values import excerpt, parse_boolean, parse_count, parse_duration, parse_list, parse_size

#: As `htcondor_config`: the files that HTCondor finds by itself, whatever CONDOR_CONFIG says.
SYSTEM_CONFIG = "system"
NEVER = "never"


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
    if not isinstance(value, (str, os.PathLike)) or re.search("[\n\0]", str(value)):
        raise ValueError("expected the path of a file")
    return str(value) if value in (SYSTEM_CONFIG, "ONLY_ENV") else os.path.abspath(os.path.expanduser(value))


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
    "outage_grace": (parse_duration, 60.0),
    "htcondor_collector": (_daemon, None),
    "htcondor_schedd": (_daemon, None),
    "htcondor_config": (_config, None),
    "htcondor_client": (_one_of("helper", "in_process", "tools"), "helper"),
    "htcondor_timeout": (_positive, 60.0),
    "transfer_timeout": (_positive, 3600.0),
    "event_log_reader": (_one_of("bindings", "text"), None),
}
# HTCondor also takes RequestMemory for request_memory, and so on.
_SPELLINGS = {key.replace("_", ""): key for key in (*SETTINGS, *KNOWN_COMMANDS, *RESERVED)}
_PREFIX = re.compile(r"(?i)^(?:submit_)*")


class Pool(NamedTuple):
    """One schedd, and the way to it."""

    client: str = "helper"
    config: str = SYSTEM_CONFIG
    collector: str | None = None
    schedd: str | None = None
    timeout: float = 60.0
    transfer_timeout: float = 3600.0
    #: The name that the schedd must have. None is whichever schedd the other fields lead to.
    name: str | None = None


def ambient_config() -> str:
    """The configuration that HTCondor's tools would read if they were started from this process."""
    return _config(os.environ.get("CONDOR_CONFIG") or SYSTEM_CONFIG)


def canonical_key(key: object) -> str:
    """A key without its `submit_` prefix, in lower case; an attribute as `+Name`."""
    name = _PREFIX.sub("", str(key).strip())
    if name.lower().startswith(("+", "my.")):
        return "+" + name[1 if name[0] == "+" else 3 :]
    return _SPELLINGS.get(name.lower().replace("_", "").replace("-", ""), name.lower())


def overlaid(weak: Mapping[str, Any], strong: Mapping[str, Any]) -> dict[str, Any]:
    """One mapping in which `strong` wins, however either spells a key. An empty value is no value."""
    taken = {canonical_key(key).lower() for key, value in strong.items() if value not in (None, "")}
    kept = {key: value for key, value in weak.items() if canonical_key(key).lower() not in taken}
    return {**kept, **{key: value for key, value in strong.items() if key not in kept}}


def prefixed(key: object) -> bool:
    return str(key).strip().lower().startswith("submit_")


class Destination:
    """Where and how jobs run. Immutable.

    Keys are taken in any case, bare or with `submit_` before them; within a layer the prefixed one wins, and a later
    layer beats an earlier one. An empty value is no value. `source` names the layers in errors. `lenient` is for a host
    that mixes its own keys in: those that cannot be submit commands are skipped, and listed in `skipped`.
    `warnings` tells of those among them that were plainly meant for HTCondor.
    """

    def __init__(self, *layers: Mapping[str, Any], source: str = "", lenient: bool = False) -> None:
        self._values: dict[str, Any] = {}
        skipped, warnings = [], []
        for layer in layers:
            for key, value in sorted(layer.items(), key=lambda item: prefixed(item[0])):
                name = canonical_key(key)
                try:
                    self._set(name, value)
                except ValueError as error:
                    if lenient and name not in (*SETTINGS, *KNOWN_COMMANDS, "hold") and name[:1] != "+":
                        skipped.append(str(key))
                        if name in RESERVED or prefixed(key):
                            warnings.append(f"{excerpt(str(key))} is ignored: {error}")
                        continue
                    given = excerpt(f"{key} = {value!r}")
                    raise ConfigurationError(f"{source}{source and ': '}{given}: {error}") from None
        self.skipped, self.warnings = tuple(skipped), tuple(warnings)
        self.hold_rules = tuple(HoldRule(**rule) for rule in self["hold_rules"])
        try:
            self._check()
        except ValueError as error:
            raise ConfigurationError(f"{source}{source and ': '}{error}") from None
        self.pool = Pool(
            self["htcondor_client"],
            self["htcondor_config"] or ambient_config(),
            *(self[key] for key in ("htcondor_collector", "htcondor_schedd", "htcondor_timeout", "transfer_timeout")),
        )

    def _set(self, name: str, value: object) -> None:
        if value is None or (isinstance(value, str) and not value.strip()):
            return
        if name in SETTINGS:
            self._values[name] = SETTINGS[name][0](value)
        elif name != "hold" or parse_boolean(value):
            check_command(name)
            text = command_value(name, value)
            self._values = {key: item for key, item in self._values.items() if key.lower() != name.lower()}
            if text:
                self._values[name] = text

    def _check(self) -> None:
        if self["spool"] and self["htcondor_client"] == "tools":
            raise ValueError(
                "spool = true needs the bindings (queued_htcondor): condor_submit would let a spooled job start"
                " before its id is recorded"
            )
        if self["retry_request_memory"] and not str(self["request_memory"]).isdigit():
            raise ValueError("retry_request_memory needs request_memory to be a size, for the first run")

    def __getitem__(self, name: str) -> Any:
        """The parsed value of a setting (or its default), or the text of a submit command (or None)."""
        return self._values.get(name, SETTINGS[name][1] if name in SETTINGS else None)

    def as_dict(self) -> dict[str, Any]:
        """All that was given, as JSON data that parses to the same destination."""
        return dict(json.loads(json.dumps(self._values)))

    @property
    def commands(self) -> dict[str, str]:
        """The submit commands."""
        return {key: value for key, value in self._values.items() if key not in SETTINGS}

    @property
    def memory_steps(self) -> list[int]:
        """The sizes in MiB that a job gets in turn; empty without memory retries."""
        first = int(self["request_memory"]) if self["retry_request_memory"] else 0
        later = [size for size in self["retry_request_memory"] if size > first]
        return [first, *later] if later else []

    @property
    def terms(self) -> str:
        """What a ledger keeps with a job, so that any process can follow it: its pool, its limits and the policy."""
        kept = (*SETTINGS, "request_memory", "request_disk", "allowed_job_duration", "allowed_execute_duration")
        terms = {key: value for key, value in self._values.items() if key in kept}
        terms.update({key: "true" for key in ("periodic_release", "leave_in_queue") if self._is_on(key)})
        return json.dumps(dict(terms, htcondor_config=self.pool.config), sort_keys=True, separators=(",", ":"))

    def _is_on(self, command: str) -> bool:
        return str(self[command] or "false").lower() != "false"


@functools.lru_cache(maxsize=1024)
def from_terms(terms: str) -> Destination:
    return Destination(json.loads(terms or "{}"))
