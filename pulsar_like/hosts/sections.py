"""Which keys of a host's configuration are ours, and which wins. Imports no host, so that `check` can use it."""

from collections.abc import Mapping
from typing import Any

from ..htcondor import ConfigurationError
from ..htcondor.commands import KNOWN_COMMANDS
from ..htcondor.destination import SETTINGS, canonical_key

__all__: list[str] = []

#: What `load:` starts with in job_conf.yml, where a runner is ours.
GALAXY_MODULE = "pulsar_like.hosts.galaxy"


def _prefixed(key: object) -> bool:
    return str(key).lower().startswith("submit_")


def own_settings(section: Mapping[str, Any]) -> dict[str, Any]:
    """Of a Pulsar manager's or a Galaxy runner's keys, those with `submit_` and those that we know bare."""

    def ours(key: str) -> bool:
        name = canonical_key(key)
        return _prefixed(key) or name in SETTINGS or name in KNOWN_COMMANDS or name.startswith("+")

    return {key: value for key, value in section.items() if ours(key)}


def layered(weak: Mapping[str, Any], strong: Mapping[str, Any]) -> dict[str, Any]:
    """One mapping in which `strong` wins, however either spells a key."""
    taken = {canonical_key(key).lower() for key, value in strong.items() if value not in (None, "")}
    kept = {key: value for key, value in weak.items() if canonical_key(key).lower() not in taken}
    return {**{key: value for key, value in strong.items() if key not in kept}, **kept}


def galaxy_settings(params: Mapping[str, Any]) -> dict[str, Any]:
    """A Galaxy destination's keys, for a lenient Destination. Its `submit_` keys are meant for Pulsar, so bare wins."""
    return layered(params, {key: value for key, value in params.items() if not _prefixed(key)})


def failure_exit_code(options: Mapping[str, Any]) -> int | None:
    """The one option of a Pulsar manager that is the adapter's own."""
    value = options.get("failure_exit_code")
    if value in (None, ""):
        return None
    if not str(value).isdecimal() or not 1 <= int(str(value)) <= 255:
        raise ConfigurationError(f"failure_exit_code = {value!r}: expected an exit code from 1 to 255")
    return int(str(value))
