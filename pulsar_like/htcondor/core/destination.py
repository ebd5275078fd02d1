"""Parses our settings and HTCondor's submit commands, which come in one mapping, into a Destination."""

from __future__ import annotations

import copy
import functools
import json
import logging
import math
from typing import Any, Mapping, NamedTuple, Sequence

from .commands import (
    EXPRESSION_COMMANDS,
    KNOWN_COMMANDS,
    RESERVED,
    check_command,
    check_enclosable,
    command_value,
    why_unsafe,
    with_units,
)
from .errors import ConfigurationError
from .holds import HoldRule
from .log_once import LogOnce
from .mistakes import MACRO, already_accepted, is_deliberate, is_useless, key_mistakes
from .settings import (
    NEVER,
    POOL_KEYS,
    SETTINGS,
    SYSTEM_CONFIG,
    ambient_config,
    canonical_key,
    is_empty,
    precedence,
    prefixed,
)
from .values import excerpt, parse_boolean, storable

log = logging.getLogger(__name__)

#: A ledger keeps the values of these commands with a job, and of the next ones only whether they are on.
_COMMANDS_IN_TERMS = (
    "request_memory",
    "request_disk",
    "allowed_job_duration",
    "allowed_execute_duration",
    "success_exit_code",
)
_SWITCHES_IN_TERMS = ("periodic_release", "leave_in_queue", "stream_output", "stream_error")


class ScheddRoute(NamedTuple):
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

    @property
    def identity(self) -> tuple[str, str | None, str | None]:
        """What the routes to one schedd have in common, whatever their clients and timeouts."""
        return self.config, self.collector, self.name or self.schedd

    def is_reached_like(self, other: ScheddRoute) -> bool:
        return (self.config, self.collector, self.schedd) == (other.config, other.collector, other.schedd)


class Destination:
    """Says where and how jobs run. It is immutable.

    Keys are taken in any case, bare or with `submit_` before them; within a layer the prefixed one wins, and a later
    layer beats an earlier one. An empty value is no value. `source` names the layers in errors. `lenient` is for a host
    that mixes its own keys in: those that cannot be submit commands are skipped, and listed in `skipped`.

    Every setting comes in through this class, so it is also what refuses a key that is unknown or misspelt. One that
    has `submit_` before it gets at most a warning, which is listed in `warnings` and logged once through `warned`.
    """

    def __init__(
        self, *layers: Mapping[str, Any], source: str = "", lenient: bool = False, warned: LogOnce | None = None
    ) -> None:
        self._values: dict[str, Any] = {}
        self.warnings: tuple[str, ...] = ()
        self.source = source
        self._warned = warned or LogOnce(log)
        self._add(layers, source and f"{source}: ", lenient)

    def for_job(self, settings: Mapping[str, Any], lenient: bool = False) -> Destination:
        """Return this destination with a job's own settings laid over it. No warning is logged a second time."""
        if not settings:
            return self
        job = copy.copy(self)
        job._values = dict(self._values, htcondor_config=self.config)
        if any(canonical_key(key) in POOL_KEYS and not is_empty(value) for key, value in settings.items()):
            job._values.pop("htcondor_pools", None)  # The job has chosen its own pool.
        job._add([settings], "", lenient)
        return job

    def _warn(self, source: str, message: str) -> None:
        if message not in self.warnings:
            self.warnings += (message,)
            self._warned.warning(source + message)

    def _add(self, layers: Sequence[Mapping[str, Any]], source: str, lenient: bool) -> None:
        skipped = []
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
                    if name in RESERVED or why_unsafe(name) or prefixed(key):
                        self._warn(source, f"{excerpt(str(key))} is ignored: {error}")
        given = {key: value for layer in layers for key, value in layer.items()}
        for key, message in key_mistakes(given, self._values.values(), strict=not lenient).items():
            if not is_deliberate(key) and not (lenient and is_useless(key)):
                raise ConfigurationError(source + message)
            self._warn(source, message)
        self.skipped = tuple(skipped)
        self.hold_rules = tuple(HoldRule(**rule) for rule in self["hold_rules"])
        try:
            self._check()
        except ValueError as error:
            raise ConfigurationError(f"{source}{error}") from None
        #: The HTCondor configuration of every pool that does not name its own.
        self.config: str = self["htcondor_config"] or ambient_config()
        #: The schedds that jobs can go to, and the first of them.
        self.routes = tuple(
            dict.fromkeys(route for one in self["htcondor_pools"] or [{}] for route in self._routes(one))
        )
        self.route = self.routes[0]

    def _routes(self, entry: Mapping[str, str]) -> list[ScheddRoute]:
        route = ScheddRoute(
            client=self["htcondor_client"],
            config=entry.get("htcondor_config", self.config),
            collector=entry.get("htcondor_collector", self["htcondor_collector"]),
            timeout=self["htcondor_timeout"],
            transfer_timeout=self["transfer_timeout"],
        )
        schedds = entry.get("htcondor_schedd", self["htcondor_schedd"])
        return [route._replace(schedd=name) for name in schedds.split(",")] if schedds else [route]

    def _set(self, name: str, value: object, spellings: dict[str, str]) -> None:
        """Store one value. `spellings` has the case in which each name is stored, since HTCondor ignores case."""
        if is_empty(value):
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
        return already_accepted(json.loads(json.dumps(self._values)))

    @property
    def commands(self) -> dict[str, str]:
        """The submit commands, with sizes as bare numbers."""
        return {key: value for key, value in self._values.items() if key not in SETTINGS}

    @property
    def submit_commands(self) -> dict[str, str]:
        """The submit commands as they are sent to HTCondor, with a unit on each size."""
        return {key: with_units(key, value) for key, value in self.commands.items()}

    @property
    def patience(self) -> float:
        """For how many seconds a submit is tried again while its schedd gives no answer."""
        return math.inf if self["outage_grace"] == NEVER else float(self["outage_grace"])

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
        return terms_on(json.dumps(terms), self.route)

    def _is_on(self, command: str) -> bool:
        return str(self[command] or "false").lower() != "false"


@functools.lru_cache(maxsize=1024)
def terms_on(terms: str, route: ScheddRoute) -> str:
    """Return a job's terms with this one schedd in place of those that they name."""
    values = {**json.loads(terms), "htcondor_pools": None}
    values.update(htcondor_config=route.config, htcondor_collector=route.collector, htcondor_schedd=route.schedd)
    kept = {key: value for key, value in values.items() if value is not None}
    return json.dumps(kept, sort_keys=True, separators=(",", ":"))
