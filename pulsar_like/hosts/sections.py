"""Which keys of a host's configuration are ours, and which wins. Imports no host, so that `check` can use it."""

from collections.abc import Mapping
from typing import Any

from ..htcondor import ConfigurationError
from ..htcondor.core.commands import KNOWN_COMMANDS, RESERVED
from ..htcondor.core.destination import SETTINGS, canonical_key, overlaid, prefixed

__all__: list[str] = []

#: What `load:` starts with in job_conf.yml, where a runner is ours.
GALAXY_MODULE = "pulsar_like.hosts.galaxy"


def own_settings(section: Mapping[str, Any]) -> dict[str, Any]:
    """Of a Pulsar manager's or a Galaxy runner's keys, those with `submit_` and those that we know bare."""

    def ours(key: str) -> bool:
        name = canonical_key(key)
        return prefixed(key) or name in (*SETTINGS, *KNOWN_COMMANDS, *RESERVED) or name.startswith("+")

    return {key: value for key, value in section.items() if ours(key)}


def galaxy_settings(params: Mapping[str, Any]) -> dict[str, Any]:
    """A Galaxy destination's keys, for a lenient Destination. Its `submit_` keys are meant for Pulsar, so bare wins."""
    return overlaid(params, {key: value for key, value in params.items() if not prefixed(key)})


def failure_exit_code(options: Mapping[str, Any]) -> int | None:
    """The one option of a Pulsar manager that is the adapter's own."""
    value = options.get("failure_exit_code")
    if value in (None, ""):
        return None
    if not str(value).isdecimal() or not 1 <= int(str(value)) <= 255:
        raise ConfigurationError(f"failure_exit_code = {value!r}: expected an exit code from 1 to 255")
    return int(str(value))
