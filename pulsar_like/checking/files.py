"""Divides a configuration into sections. It can be our own, Pulsar's app.yml or Galaxy's job_conf.yml."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..home import default_home
from ..hosts import pulsar_plug
from ..hosts.sections import (
    GALAXY_MODULE,
    GALAXY_RUNNER,
    failure_exit_code,
    galaxy_settings,
    own_settings,
    without_pulsars_own,
)
from ..htcondor import ConfigurationError, Destination, MemoryLedger, stray_settings
from ..htcondor.embed.scripts import host_destination
from ..managers.config import ConfigSource, ManagerConfig, mapping, nearest, parse_config, read_source
from .findings import ERROR, FAULT, NOTE, Finding

OURS = "pulsar_like"
_HTCONDOR_TYPES = ("queued_htcondor", "queued_condor")
_PULSAR_TYPES = ("queued_python", "queued_cli", "queued_drmaa", "queued_external_drmaa", "unqueued", "coexecution")
_PULSAR_KEYS = re.compile(
    r"(staging|persistence)_directory|private_token|job_directory_mode|job_managers_config|file_cache_dir|assign_ids"
    r"|ensure_cleanup|maximum_stream_size|user_auth|galaxy_home|tool_dependency_dir"
    r"|(job_metrics|tool_config|dependency_resol|message_queue_|amqp_|relay_|object_store_|sentry_|conda_).*"
)
_GALAXYS_OWN_RUNNERS = ("galaxy.jobs.runners.htcondor", "galaxy.jobs.runners.condor")
_NOT_PARAMS = ("id", "tags", "runner", "shell", "env", "resubmit")
_AS_IF_OURS = "This runs on {}'s own HTCondor code. It is checked as pulsar_like would run it."


class Written(NamedTuple):
    """Holds a section as it stands in the file."""

    name: str
    type: str
    #: This builds the destination, or returns None if the section is not for HTCondor. Raises ConfigurationError.
    destination: Callable[[], Destination | None] = lambda: None
    findings: Sequence[Finding] = ()


class File(NamedTuple):
    kind: str
    sections: list[Written]
    #: The path or URL of the store, if jobs would be kept in one.
    store: str | None = None
    #: The findings that belong to no section.
    findings: Sequence[Finding] = ()


def read(source: ConfigSource) -> File:
    document, where, directory = read_source(source)
    if "runners" in document:
        return File("galaxy", list(_galaxy(document, where)))
    # Pulsar's file has the shape of ours, so we recognize it by its name, its own keys or its manager types.
    host_keys = set(filter(_PULSAR_KEYS.fullmatch, map(str, document)))
    if "staging_directory" in host_keys and not {"managers", "manager"} & document.keys():
        return File("pulsar", [])
    config = parse_config(document, where, directory)
    managers = config.managers.values()
    named = os.path.basename(where) in ("app.yml", "app.yaml")
    if not config.store and (named or host_keys or any(manager.type in _PULSAR_TYPES for manager in managers)):
        types = None
        with contextlib.suppress(ConfigurationError):
            types = pulsar_plug.installed_types()
        sections = [_pulsar(manager, document, types) for manager in managers]
        plugged = {section.type for section in sections if _needs_plug(section.type, types)}
        return File("pulsar", sections, findings=list(_plug_findings(plugged, types)))
    store = config.store or os.path.join(default_home(), "store.sqlite")
    return File(OURS, [_ours(manager.resolved()) for manager in managers], store)


def _ours(config: ManagerConfig) -> Written:
    def destination() -> Destination | None:
        # Nothing is launched, so the manager needs no directory, and must not make the home.
        with config.build(MemoryLedger(), os.devnull) as manager:
            return getattr(manager, "destination", None)

    return Written(config.name, config.type or "", destination)


def _strays(section: Mapping[str, Any]) -> list[Finding]:
    return [Finding(ERROR, message) for message in stray_settings(section)]


def _needs_plug(kind: str, types: pulsar_plug.Types | None) -> bool:
    """Say whether a Pulsar manager's type is ours. Until it has been plugged, only its name can tell."""
    if types and (kind in types.ours or kind in types.theirs):
        return kind in types.ours
    misspelt = kind not in _HTCONDOR_TYPES and nearest(kind, _HTCONDOR_TYPES, 0.85)
    return not misspelt and ("htcondor" in kind or "pulsar_like" in kind)


def _pulsar(config: ManagerConfig, document: Mapping[str, Any], types: pulsar_plug.Types | None) -> Written:
    kind = config.type or "queued_python"
    ours = _needs_plug(kind, types)
    if not ours and kind not in _HTCONDOR_TYPES:
        known = kind in _PULSAR_TYPES or bool(types and kind in types.theirs)
        hint = "" if known else nearest(kind, (*_HTCONDOR_TYPES, *(types.ours if types else ())), 0.85)
        unknown = [Finding(FAULT, f"Pulsar has no type {kind!r}.{hint}")] if hint or (types and not known) else []
        return Written(config.name, kind, findings=unknown)
    # Pulsar knows nothing of the file's directory, so paths are taken as they were written.
    written = (document.get("managers") or {}).get(config.name) or document.get("manager") or config.settings

    def destination() -> Destination:
        try:
            failure_exit_code(written)
        except ConfigurationError as error:
            raise ConfigurationError(f"{config.source}: {error}") from None
        return host_destination(own_settings(written), source=config.source)

    findings = [] if ours else [Finding(NOTE, _AS_IF_OURS.format("Pulsar"))]
    return Written(config.name, kind, destination, findings + _strays(without_pulsars_own(config.settings)))


def _plug_findings(kinds: set[str], types: pulsar_plug.Types | None) -> Iterator[Finding]:
    """Check that Pulsar knows these types of ours, which it does only after `pulsar-like plug pulsar`."""
    for kind in sorted(kinds):
        command = "`pulsar-like plug pulsar" + ("`" if kind == pulsar_plug.DEFAULT_TYPE else f" --type {kind}`")
        if types is None:
            yield Finding(NOTE, f"This Python has no Pulsar, so it cannot tell whether {command} has been run.")
        elif kind not in types.ours:
            yield Finding(FAULT, f"Pulsar would not start: it lacks {kind}. Run {command}.")
    if types and (clash := types.clash()):
        yield Finding(FAULT, clash)


def _refuse(reason: str) -> None:
    raise ConfigurationError(reason)


def _galaxy(document: Mapping[str, Any], where: str) -> Iterator[Written]:
    runners = mapping(document["runners"], f"{where}: runners")
    environments = mapping(document.get("execution"), f"{where}: execution").get("environments")
    if isinstance(environments, list):
        environments = {mapping(item, f"{where}: environment").get("id"): item for item in environments}
    for name, section in mapping(environments, f"{where}: environments").items():
        source = f"{where}: environment {name}"
        environment = mapping(section, source)
        kind = str(environment.get("runner"))
        runner = mapping(runners.get(kind), f"{where}: runner {kind}")
        load = str(runner.get("load"))
        if kind not in runners and not kind.startswith("dynamic") and kind != "tasks":  # These are built in.
            yield Written(name, kind, partial(_refuse, f"{source}: there is no runner {kind!r}"))
        elif load not in (GALAXY_MODULE, GALAXY_RUNNER) and (hint := nearest(load, [GALAXY_RUNNER], 0.85)):
            yield Written(name, kind, partial(_refuse, f"{where}: runner {kind}: {load} does not exist.{hint}"))
        elif load.startswith((GALAXY_MODULE, *_GALAXYS_OWN_RUNNERS)):
            flat = {key: value for key, value in environment.items() if key not in _NOT_PARAMS}
            params = mapping(environment.get("params"), f"{source}: params") or flat
            params.pop("metrics", None)  # In an environment, that key is Galaxy's own.
            build = partial(host_destination, own_settings(runner), galaxy_settings(params), source=source)
            notes = [] if load.startswith(GALAXY_MODULE) else [Finding(NOTE, _AS_IF_OURS.format("Galaxy"))]
            yield Written(name, kind, build, notes + _strays(runner))
        else:
            yield Written(name, kind)
