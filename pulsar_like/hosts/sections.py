"""Tells our keys from a host's own in its configuration. It imports no host, so that `check` can use it."""

from collections.abc import Mapping
from typing import Any

from ..htcondor import ConfigurationError, overlaid, stray_settings
from ..htcondor import own_settings as own_settings

__all__: list[str] = []

#: In job_conf.yml, the `load:` of our runner starts with this.
GALAXY_MODULE = "pulsar_like.hosts.galaxy"
GALAXY_RUNNER = f"{GALAXY_MODULE}:HTCondorJobRunner"


def without_pulsars_own(section: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the one key of Pulsar's managers that would look like a mistake in our own settings."""
    return {key: value for key, value in section.items() if key != "num_concurrent_jobs"}


def refuse_misspelt_keys(section: Mapping[str, Any], source: str) -> None:
    """Refuse the keys that `own_settings` leaves to the host, although they look meant for us."""
    if mistakes := stray_settings(section):
        raise ConfigurationError(f"{source}: {' '.join(mistakes)}")


def galaxy_settings(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return a Galaxy destination's keys. Its `submit_` keys are meant for Pulsar, so a bare key beats them."""
    bare = {key: value for key, value in params.items() if not str(key).strip().lower().startswith("submit_")}
    return overlaid(params, bare)


def failure_exit_code(options: Mapping[str, Any]) -> int | None:
    """Parse the one option of a Pulsar manager that is the adapter's own."""
    value = options.get("failure_exit_code")
    if value in (None, ""):
        return None
    if not str(value).isdecimal() or not 1 <= int(str(value)) <= 255:
        raise ConfigurationError(f"failure_exit_code = {value!r}: expected an exit code from 1 to 255")
    return int(str(value))
