"""A configuration: which managers there are, and building them."""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple

from ..htcondor import ConfigurationError, Ledger
from ..htcondor.destination import SYSTEM_CONFIG, canonical_key
from .base import DEFAULT_MANAGER, ManagerInterface
from .local import LocalManager
from .queued import QueuedCondorManager, QueuedHTCondorManager
from .scripted import ScriptedManager

log = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "pulsar_like.managers"
# These are entry points too, but looking through every installed package takes longer than submitting a job.
_BUILT_IN: dict[str, type[ManagerInterface]] = {
    "queued_htcondor": QueuedHTCondorManager,
    "queued_condor": QueuedCondorManager,
    "local": LocalManager,
    "scripted": ScriptedManager,
}
_SYSTEM_FILES = ("/etc/condor/condor_config", "/usr/local/etc/condor_config", "~condor/condor_config")

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None


def nearest(word: str, known: Iterable[str], cutoff: float = 0.75) -> str:
    """A sentence that suggests the closest known word, or nothing."""
    from difflib import get_close_matches

    return "".join(f" Did you mean {match}?" for match in get_close_matches(word, list(known), 1, cutoff))


def manager_class(kind: str) -> type[ManagerInterface]:
    if kind in _BUILT_IN:
        return _BUILT_IN[kind]
    from importlib.metadata import entry_points

    found = {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
    if kind not in found:
        known = sorted({*_BUILT_IN, *found})
        raise ConfigurationError(f"type = {kind!r}: expected one of {', '.join(known)}.{nearest(kind, known)}")
    try:
        loaded: type[ManagerInterface] = found[kind].load()
    except Exception as error:
        raise ConfigurationError(f"type = {kind!r}: {found[kind].value} cannot be loaded: {error!r}") from error
    return loaded


def default_type() -> str:
    """The best that this machine offers. Whether a configured pool answers plays no part."""
    named = os.environ.get("CONDOR_CONFIG", os.devnull) not in ("", os.devnull)
    if named or any(os.path.exists(os.path.expanduser(path)) for path in _SYSTEM_FILES):
        if find_spec("htcondor2"):
            return "queued_htcondor"
        if shutil.which("condor_submit"):
            return "queued_condor"
        log.warning("HTCondor is configured, but neither its bindings nor its tools are installed: running locally.")
    else:
        log.warning("No HTCondor is configured here, so jobs run locally.")
    return "local"


class ManagerConfig(NamedTuple):
    name: str
    #: None: the default type of this machine.
    type: str | None
    settings: Mapping[str, Any]
    #: Where it was written, for errors.
    source: str = ""

    def resolved(self) -> "ManagerConfig":
        if self.type:
            return self
        names_pool = any(canonical_key(key).startswith("htcondor_") for key in self.settings)
        if names_pool:
            return self._replace(type="queued_htcondor" if find_spec("htcondor2") else "queued_condor")
        return self._replace(type=default_type())

    def build(self, ledger: Ledger | None = None, directory: str | os.PathLike[str] | None = None) -> ManagerInterface:
        try:
            kind = manager_class(self.resolved().type or "")
        except ConfigurationError as error:
            raise ConfigurationError(f"{self.source or self.name}: {error}") from error.__cause__
        return kind(self.name, self.settings, ledger=ledger, directory=directory, source=self.source)


class Config(NamedTuple):
    managers: Mapping[str, ManagerConfig]
    #: A MongoDB URL or the path of a SQLite file. None: the default.
    store: str | None = None

    def manager(self, name: str | None = None) -> ManagerConfig:
        """By name. Without one: `_default_`, or the only one."""
        if name is None and len(self.managers) == 1:
            return next(iter(self.managers.values()))
        wanted = name or DEFAULT_MANAGER
        if wanted not in self.managers:
            raise ConfigurationError(f"There is no manager {wanted!r}. Choose one of: {', '.join(self.managers)}")
        return self.managers[wanted]


def _mapping(value: object, where: str) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise ConfigurationError(f"{where} = {value!r}: expected keys and values")
    return {str(key): item for key, item in (value or {}).items()}


def manager_config(name: str, given: object, where: str, directory: str) -> ManagerConfig:
    """One manager's section. Paths in it start at `directory`."""
    kind, settings, seen = None, {}, dict[tuple[str, bool], str]()
    for key, value in _mapping(given, where).items():
        canonical = canonical_key(key).lower()
        twin = seen.setdefault((canonical, key.lower().startswith("submit_")), key)
        if twin != key:
            raise ConfigurationError(f"{where}: {twin} and {key} are the same setting")
        if key.lower() == "type":
            kind = str(value).strip().lower() if value else None
        elif canonical == "htcondor_config" and isinstance(value, str) and value not in ("", SYSTEM_CONFIG, "ONLY_ENV"):
            settings[key] = os.path.join(directory, os.path.expanduser(value))
        else:
            settings[key] = value
    return ManagerConfig(name, kind, settings, where)


def load_config(source: ConfigSource = None) -> Config:
    """A configuration from a YAML file, from the same data as a mapping, or the default one."""
    if isinstance(source, Mapping | None):
        document, where, directory = dict(source or {}), "configuration", os.getcwd()
    else:
        from .yaml_file import read_yaml

        document, where, directory = read_yaml(source), os.fspath(source), os.path.dirname(os.path.abspath(source))
    top = {str(key).lower(): value for key, value in document.items()}
    sections = _mapping(top.get("managers"), f"{where}: managers")
    if "manager" in top:  # Pulsar's short form.
        sections.setdefault(DEFAULT_MANAGER, top["manager"])
    # Other keys may be a host's own, but not if they leave us running jobs somewhere that nobody chose.
    for key in top.keys() - {"managers", "manager", "store"}:
        hint = nearest(key, ("managers", "store"), 0.8)
        if hint or not sections:
            raise ConfigurationError(f"{where}: unknown key {key!r}.{hint or ' Settings go under managers: NAME:'}")
    store = top.get("store") or None
    if not isinstance(store, str | None):
        raise ConfigurationError(f"{where}: store: expected a MongoDB URL or the path of a SQLite file")
    if store and "://" not in store:
        store = os.path.join(directory, os.path.expanduser(store))
    managers = {
        name: manager_config(name, section, f"{where}: manager {name}", directory)
        for name, section in (sections or {DEFAULT_MANAGER: None}).items()
    }
    return Config(managers, store)


def build_managers(
    source: ConfigSource = None, directory: str | os.PathLike[str] | None = None
) -> dict[str, ManagerInterface]:
    """Every manager of a configuration, by name. Each keeps its files in `directory`/<name>."""
    managers = {}
    with contextlib.ExitStack() as built:
        for name, config in load_config(source).managers.items():
            managers[name] = built.enter_context(config.build(directory=directory and os.path.join(directory, name)))
        built.pop_all()
    return managers
