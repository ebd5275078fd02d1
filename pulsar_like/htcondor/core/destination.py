"""Parses our settings and HTCondor's submit commands, which come in one mapping, into a Destination."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import json
import logging
import math
import os
import re
from typing import Any, Callable, Dict, Iterable, Mapping, NamedTuple, Sequence, Tuple

from .commands import (
    COMMAND_OF_ATTRIBUTE,
    EXPRESSION_COMMANDS,
    KNOWN_COMMANDS,
    RESERVED,
    check_command,
    check_enclosable,
    command_value,
    with_units,
)
from .errors import ConfigurationError
from .holds import HoldRule, parse_rules
from .log_once import LogOnce
from .mistakes import MACRO, command_mistake, intended_key, key_mistake, macros_used, unused_key, why_dropped
from .values import excerpt, parse_boolean, parse_count, parse_duration, parse_list, parse_size, storable

log = logging.getLogger(__name__)

#: As `htcondor_config`: the files that HTCondor finds by itself, whatever CONDOR_CONFIG says.
SYSTEM_CONFIG = "system"
NEVER = "never"
_POOL_KEYS = ("htcondor_config", "htcondor_collector", "htcondor_schedd")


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
    expected = ValueError(f"expected a list of up to 100 pools, each with one or more of {', '.join(_POOL_KEYS)}")
    entries = [value] if isinstance(value, Mapping) else value
    if not isinstance(entries, list) or len(entries) > 100 or not all(isinstance(one, Mapping) for one in entries):
        raise expected
    pools = [{canonical_key(key): item for key, item in one.items() if not _is_empty(item)} for one in entries]
    if not all(pool and pool.keys() <= set(_POOL_KEYS) for pool in pools):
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
#: A ledger keeps the values of these commands with a job, and of the next ones only whether they are on.
_COMMANDS_IN_TERMS = (
    "request_memory",
    "request_disk",
    "allowed_job_duration",
    "allowed_execute_duration",
    "success_exit_code",
)
_SWITCHES_IN_TERMS = ("periodic_release", "leave_in_queue", "stream_output", "stream_error")
SETTING_NAMES = frozenset(SETTINGS)
# HTCondor also takes RequestMemory for request_memory, and so on.
_SPELLINGS = {key.replace("_", ""): key for key in (*SETTINGS, *KNOWN_COMMANDS, *RESERVED)}
# To HTCondor, `submit.x` is `x` too, and it beats the `x` that we write.
_PREFIX = re.compile(r"(?i)^(?:submit[_.])*")
# Each unknown key is compared with every known one, so a mapping of thousands has only its first ones looked at.
_MOST_REVIEWED = 500


class Pool(NamedTuple):
    """Names one schedd, and says how to reach it."""

    client: str = "helper"
    config: str = SYSTEM_CONFIG
    collector: str | None = None
    schedd: str | None = None
    timeout: float = 60.0
    transfer_timeout: float = 3600.0
    #: The name that the schedd must have. None is whichever schedd the other fields lead to.
    name: str | None = None

    @property
    def label(self) -> str:
        """How a message names the schedd."""
        name = self.name or self.schedd
        return f"schedd {name}" if name else f"schedd of {self.collector or self.config}"

    def is_reached_like(self, other: Pool) -> bool:
        return (self.config, self.collector, self.schedd) == (other.config, other.collector, other.schedd)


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


def key_mistakes(
    settings: Mapping[str, Any], other_values: Iterable[object] = (), unused: bool = False
) -> dict[str, str]:
    """Say, by canonical name, which keys are misspelt, useless or dropped. With `unused`, name unknown ones too.

    A key that these values or `other_values` use as a macro is the user's own, and may have any name.
    """
    macros, found = macros_used([*settings.values(), *other_values]), {}
    for key, value in itertools.islice(settings.items(), _MOST_REVIEWED):
        written, name = excerpt(str(key)), canonical_key(key)
        if not _is_empty(value) and (name not in macros or why_dropped(name)):
            found[name] = key_mistake(written, name, SETTING_NAMES) or unused * unused_key(written, name, SETTING_NAMES)
    return {name: message for name, message in found.items() if message}


def own_settings(section: Mapping[str, Any]) -> dict[str, Any]:
    """Pick our keys from a section of a host's configuration: those with `submit_`, and those that we know bare."""

    def is_ours(key: str) -> bool:
        name = canonical_key(key)
        return prefixed(key) or name in (*SETTINGS, *KNOWN_COMMANDS, *RESERVED) or name.startswith("+")

    return {key: value for key, value in section.items() if is_ours(key)}


def stray_settings(section: Mapping[str, Any]) -> list[str]:
    """Return a warning for each key that `own_settings` leaves to the host, although it looks meant for us."""
    ours = own_settings(section)
    return list(key_mistakes({key: value for key, value in section.items() if key not in ours}, ours.values()).values())


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


class Destination:
    """Says where and how jobs run. It is immutable.

    Keys are taken in any case, bare or with `submit_` before them; within a layer the prefixed one wins, and a later
    layer beats an earlier one. An empty value is no value. `source` names the layers in errors. `lenient` is for a host
    that mixes its own keys in: those that cannot be submit commands are skipped, and listed in `skipped`.

    Every setting comes in through this class, so it is also what warns of keys that are misspelt or would do nothing.
    It lists the messages in `warnings` and logs them through `warned`, which a caller passes to avoid repeats.
    """

    def __init__(
        self, *layers: Mapping[str, Any], source: str = "", lenient: bool = False, warned: LogOnce | None = None
    ) -> None:
        self._values: dict[str, Any] = {}
        #: The warnings, by the canonical name of the key that each is about.
        self.mistakes: dict[str, str] = {}
        self.source = source
        self._warned = warned or LogOnce(log)
        self._add(layers, source and f"{source}: ", lenient, unused=False)
        self._log(source and f"{source}: ", {})

    def for_job(self, settings: Mapping[str, Any], lenient: bool = False) -> Destination:
        """Return this destination with a job's own settings laid over it. No warning is logged a second time."""
        if not settings:
            return self
        job = copy.copy(self)
        job._values = dict(self._values, htcondor_config=self.config)
        if any(canonical_key(key) in _POOL_KEYS and not _is_empty(value) for key, value in settings.items()):
            job._values.pop("htcondor_pools", None)  # The job has chosen its own pool.
        # An unknown key of a destination may be a macro for its jobs, but nothing comes after a job's own settings.
        job._add([settings], "", lenient, unused=not lenient)
        job._log("", self.mistakes)
        return job

    def _log(self, source: str, inherited: Mapping[str, str]) -> None:
        for name, message in self.mistakes.items():
            if inherited.get(name) != message:
                self._warned.warning(source + message)

    def _add(self, layers: Sequence[Mapping[str, Any]], source: str, lenient: bool, unused: bool) -> None:
        skipped, mistakes = [], {}
        spellings = {name.lower(): name for name in self._values}
        for layer in layers:
            for key, value in sorted(layer.items(), key=lambda item: precedence(item[0])):
                name = canonical_key(key)
                try:
                    self._set(name, storable(value), spellings)
                except ValueError as error:
                    if not lenient or name in (*SETTINGS, *KNOWN_COMMANDS, "hold") or name[:1] == "+":
                        raise ConfigurationError(f"{source}{excerpt(f'{key} = {value!r}')}: {error}") from None
                    skipped.append(str(key))
                    if name in RESERVED or prefixed(key):
                        mistakes[name] = f"{excerpt(str(key))} is ignored: {error}"
        commands = {name.lower(): text for name, text in self.commands.items()}
        mistakes.update({name: command_mistake(name, commands) for name in commands if command_mistake(name, commands)})
        given = {key: value for layer in layers for key, value in layer.items()}
        self.mistakes = {**self.mistakes, **key_mistakes(given, commands.values(), unused), **mistakes}
        self.skipped = tuple(skipped)
        self.hold_rules = tuple(HoldRule(**rule) for rule in self["hold_rules"])
        try:
            self._check()
        except ValueError as error:
            raise ConfigurationError(f"{source}{error}") from None
        #: The HTCondor configuration of every pool that does not name its own.
        self.config: str = self["htcondor_config"] or ambient_config()
        #: The schedds that jobs can go to, and the first of them.
        self.pools = tuple(dict.fromkeys(pool for one in self["htcondor_pools"] or [{}] for pool in self._pools(one)))
        self.pool = self.pools[0]

    def _pools(self, entry: Mapping[str, str]) -> list[Pool]:
        pool = Pool(
            client=self["htcondor_client"],
            config=entry.get("htcondor_config", self.config),
            collector=entry.get("htcondor_collector", self["htcondor_collector"]),
            timeout=self["htcondor_timeout"],
            transfer_timeout=self["transfer_timeout"],
        )
        schedds = entry.get("htcondor_schedd", self["htcondor_schedd"])
        return [pool._replace(schedd=name) for name in schedds.split(",")] if schedds else [pool]

    def _set(self, name: str, value: object, spellings: dict[str, str]) -> None:
        """Store one value. `spellings` has the case in which each name is stored, since HTCondor ignores case."""
        if _is_empty(value) or why_dropped(name):
            return
        if name in SETTINGS:
            self._values[name] = SETTINGS[name][0](value)
        elif name != "hold" or parse_boolean(value):
            check_command(name)
            text = command_value(name, value)
            self._values.pop(spellings.get(name.lower(), name), None)
            spellings[name.lower()] = name
            if text:
                self._values[name] = text

    def _check(self) -> None:
        for name in EXPRESSION_COMMANDS & self._values.keys():
            try:
                check_enclosable(self._expanded(self._values[name]))
            except ValueError as error:
                raise ValueError(f"{excerpt(f'{name} = {self._values[name]!r}')}: {error}") from None
        if self["retry_request_memory"] and not str(self["request_memory"]).isdigit():
            raise ValueError("retry_request_memory needs request_memory to be a size, for the first run")

    def _expanded(self, text: str) -> str:
        """Replace the user's own macros in a text, to a depth and a length that a macro in itself cannot exceed."""
        for _ in range(8):
            if "$(" in text and len(text) < 10_000:
                text = MACRO.sub(lambda macro: str(self._values.get(macro.group(1).lower(), ""))[:1000], text)
        return text

    def __getitem__(self, name: str) -> Any:
        """Return the parsed value of a setting (or its default), or the text of a submit command (or None)."""
        return self._values.get(name, SETTINGS[name][1] if name in SETTINGS else None)

    def as_dict(self) -> dict[str, Any]:
        """Return all that was given, as JSON data that parses to the same destination."""
        return dict(json.loads(json.dumps(self._values)))

    @property
    def commands(self) -> dict[str, str]:
        """The submit commands, with sizes as bare numbers."""
        return {key: value for key, value in self._values.items() if key not in SETTINGS}

    @property
    def submit_commands(self) -> dict[str, str]:
        """The submit commands as they are sent to HTCondor, with a unit on each size."""
        return {key: with_units(key, value) for key, value in self.commands.items()}

    @property
    def pool_mistake(self) -> str:
        """The warnings about keys that look like misspelt names of the pool. "Not found" proves nothing then."""
        meant = {name: intended_key(name, SETTING_NAMES) for name in self.mistakes}
        return " ".join(text for name, text in self.mistakes.items() if meant[name] in (*_POOL_KEYS, "htcondor_pools"))

    @property
    def patience(self) -> float:
        """For how many seconds a submit is tried again while its schedd gives no answer."""
        return math.inf if self["outage_grace"] == NEVER else float(self["outage_grace"])

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(self.mistakes.values())

    @property
    def memory_steps(self) -> list[int]:
        """The sizes in MiB that a job gets in turn. The list is empty without memory retries."""
        first = int(self["request_memory"]) if self["retry_request_memory"] else 0
        later = [size for size in self["retry_request_memory"] if size > first]
        return [first, *later] if later else []

    @property
    def terms(self) -> str:
        """What a ledger keeps with a job, so that any process can follow it: its pool, its limits and the policy."""
        terms = {key: value for key, value in self._values.items() if key in SETTINGS or key in _COMMANDS_IN_TERMS}
        terms.update({key: "true" for key in _SWITCHES_IN_TERMS if self._is_on(key)})
        terms.pop("metrics", None)
        return terms_on(json.dumps(terms), self.pool)

    def _is_on(self, command: str) -> bool:
        return str(self[command] or "false").lower() != "false"


@functools.lru_cache(maxsize=1024)
def terms_on(terms: str, pool: Pool) -> str:
    """Return a job's terms with this one pool in place of those that they name."""
    values = {**json.loads(terms), "htcondor_pools": None}
    values.update(htcondor_config=pool.config, htcondor_collector=pool.collector, htcondor_schedd=pool.schedd)
    kept = {key: value for key, value in values.items() if value is not None}
    return json.dumps(kept, sort_keys=True, separators=(",", ":"))


@functools.lru_cache(maxsize=1024)
def from_terms(terms: str) -> Destination:
    return Destination(json.loads(terms or "{}"))
