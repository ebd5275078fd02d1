"""Gives a detached job the variables that `getenv` asks for from the process that detached it, not the driver's."""

import fnmatch
import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..htcondor import ConfigurationError, overlaid
from ..htcondor.core.quoting import quote_environment
from .specs import setting_text


def _patterns(settings: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Return the patterns for the names that `getenv` asks for, and for those that it leaves out."""
    text = setting_text(settings, "getenv")
    patterns = re.findall(r"[^\s,;]+", {"true": "*", "false": ""}.get(text, text).lower())
    wanted = [pattern for pattern in patterns if pattern[0] != "!"]
    if patterns and not wanted:
        wanted = ["*"]
    return wanted, [pattern[1:] for pattern in patterns if pattern[0] == "!"]


def picked_variables(
    manager: Mapping[str, Any], own: Mapping[str, Any], variables: Mapping[str, str]
) -> dict[str, str]:
    """Return the variables that `getenv` picks in these settings, less those that their `environment` sets."""
    settings = overlaid(manager, own)
    wanted, unwanted = _patterns(settings)
    given = re.findall(r"""(?:^|[\s;"'])(\w+)=""", setting_text(settings, "environment"))

    def matches(name: str, among: list[str]) -> bool:
        return any(fnmatch.fnmatchcase(name.lower(), pattern) for pattern in among)

    picked = (name for name in variables if matches(name, wanted) and not matches(name, unwanted))
    return {name: variables[name] for name in picked if name not in given}


def environment_to_keep(manager: Mapping[str, Any], rows: Iterable[str]) -> dict[str, str]:
    """Return the variables of this process that any of a job's rows is to get, and that HTCondor can carry."""
    own: Iterable[Mapping[str, Any]] = (
        json.loads(row).get("settings", {}) if "getenv" in row.lower() else {} for row in rows
    )
    kept: dict[str, str] = {}
    for settings in {repr(settings): settings for settings in own}.values():
        wanted, _ = _patterns(overlaid(manager, settings))
        if "*" in wanted:
            raise ConfigurationError(
                "A detached job's variables are kept in the store, and this getenv would put all of yours there, with"
                " any passwords and tokens. Name those that the job needs, as in getenv = PATH, CONDA_*"
            )
        kept.update(picked_variables(manager, settings, os.environ))
    return {name: value for name, value in kept.items() if _can_be_carried(name, value)}


def _can_be_carried(name: str, value: str) -> bool:
    try:
        return bool(quote_environment({name: value}))
    except ConfigurationError:
        return False
