"""Reads a configuration, which names managers and their settings, and builds those managers."""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple

from ..htcondor import ConfigurationError, Ledger
from ..htcondor.core.commands import KNOWN_COMMANDS, RESERVED
from ..htcondor.core.errors import redact
from ..htcondor.core.mistakes import already_accepted
from ..htcondor.core.settings import SETTINGS, SYSTEM_CONFIG, canonical_key, precedence
from ..htcondor.core.values import excerpt
from .base import DEFAULT_MANAGER, ManagerInterface
from .local import LocalManager
from .queued import QueuedCondorManager, QueuedHTCondorManager
from .sandboxed import SANDBOXED, SandboxedManager
from .scripted import ScriptedManager

log = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "pulsar_like.managers"
# These are entry points too, but looking through every installed package takes longer than submitting a job.
_BUILT_IN: dict[str, type[ManagerInterface]] = {
    "queued_htcondor": QueuedHTCondorManager,
    "queued_condor": QueuedCondorManager,
    "local": LocalManager,
    "scripted": ScriptedManager,
    SANDBOXED: SandboxedManager,
}
_NOT_PATHS = ("", SYSTEM_CONFIG, "ONLY_ENV")
_SYSTEM_FILES = ("/etc/condor/condor_config", "/usr/local/etc/condor_config", "~condor/condor_config")
#: Every key that means something to us or is known to mean something to HTCondor.
KNOWN_KEYS = frozenset((*SETTINGS, *KNOWN_COMMANDS, *RESERVED, *LocalManager.own_keys, "type"))

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None


def nearest(word: str, known: Iterable[str], cutoff: float = 0.75) -> str:
    """Return a sentence that suggests the closest known word, or an empty string."""
    from difflib import get_close_matches

    return "".join(f" Did you mean {match}?" for match in get_close_matches(word, list(known), 1, cutoff))


def manager_class(kind: str) -> type[ManagerInterface]:
    if kind in _BUILT_IN:
        return _BUILT_IN[kind]
    from importlib.metadata import entry_points

    found = {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
    if kind not in found:
        known = sorted({*_BUILT_IN, *found} - {SANDBOXED})
        raise ConfigurationError(f"type = {kind!r}: expected one of {', '.join(known)}.{nearest(kind, known)}")
    try:
        loaded: type[ManagerInterface] = found[kind].load()
    except Exception as error:
        raise ConfigurationError(f"type = {kind!r}: {found[kind].value} cannot be loaded: {error!r}") from error
    return loaded


def default_type() -> str:
    """Return the best type of manager that this machine offers. Whether a configured pool answers plays no part."""
    named = os.environ.get("CONDOR_CONFIG", os.devnull) not in ("", os.devnull)
    if named or any(os.path.exists(os.path.expanduser(path)) for path in _SYSTEM_FILES):
        if find_spec("htcondor2"):
            return "queued_htcondor"
        if shutil.which("condor_submit"):
            return "queued_condor"
        raise ConfigurationError(
            "HTCondor is configured here, but neither its bindings nor its tools are installed. Run `pip install"
            " htcondor`, or put condor_submit on PATH. To run jobs on this machine, configure `manager: {type: local}`"
        )
    log.warning("No HTCondor is configured here, so jobs run locally.")
    return "local"


class ManagerConfig(NamedTuple):
    name: str
    #: None stands for the default type of this machine.
    type: str | None
    settings: Mapping[str, Any]
    #: Error messages use this to say where the manager was configured.
    source: str = ""

    def resolved(self) -> "ManagerConfig":
        if self.type:
            return self
        names_pool = any(canonical_key(key).startswith("htcondor_") for key in self.settings)
        if names_pool:
            return self._replace(type="queued_htcondor" if find_spec("htcondor2") else "queued_condor")
        return self._replace(type=default_type())

    def already_accepted(self) -> "ManagerConfig":
        """Return a stored configuration in a form that is not refused. Another package's type is left as it is."""
        if self.type not in _BUILT_IN:
            return self
        own_keys = getattr(_BUILT_IN[self.type], "own_keys", ())
        own = {key: value for key, value in self.settings.items() if key.lower() in own_keys}
        others = {key: value for key, value in self.settings.items() if key not in own}
        return self._replace(settings={**own, **already_accepted(others)})

    def build(self, ledger: Ledger | None = None, directory: str | os.PathLike[str] | None = None) -> ManagerInterface:
        try:
            kind = manager_class(self.resolved().type or "")
        except ConfigurationError as error:
            raise ConfigurationError(f"{self.source or self.name}: {error}") from error.__cause__
        return kind(self.name, self.settings, ledger=ledger, directory=directory, source=self.source)


class Config(NamedTuple):
    managers: Mapping[str, ManagerConfig]
    #: A MongoDB URL or the path of a SQLite file. None stands for the default store.
    store: str | None = None

    def __repr__(self) -> str:
        return f"Config(managers={list(self.managers)}, store={self.store and redact(self.store)!r})"

    def manager(self, name: str | None = None) -> ManagerConfig:
        """Return the manager of this name. Without a name, return `_default_` or the only manager."""
        if name is None and len(self.managers) == 1:
            return next(iter(self.managers.values()))
        wanted = name or DEFAULT_MANAGER
        if wanted not in self.managers:
            raise ConfigurationError(f"There is no manager {wanted!r}. Choose one of: {', '.join(self.managers)}")
        return self.managers[wanted]


def mapping(value: object, where: str) -> dict[str, Any]:
    """Return a section as a dict, and refuse one that is neither empty nor a mapping."""
    if not isinstance(value, Mapping | None):
        raise ConfigurationError(f"{where} = {excerpt(repr(value))}: expected keys and values")
    return {str(key): item for key, item in (value or {}).items()}


def manager_config(name: str, given: object, where: str, directory: str) -> ManagerConfig:
    """Parse one manager's section. Paths in it start at `directory`."""
    if name in ("", ".", "..") or "/" in name or not name.isprintable():
        raise ConfigurationError(f"{where}: a manager's name is also a directory's, so it cannot be {name!r}")
    kind, settings, seen = None, dict[str, Any](), dict[tuple[str, bool, bool], str]()
    for key, value in mapping(given, where).items():
        canonical = canonical_key(key).lower()
        twin = seen.setdefault((canonical, *precedence(key)), key)
        if twin != key:
            raise ConfigurationError(f"{where}: {twin} and {key} are the same setting")
        if key.lower() == "type":
            kind = str(value).strip().lower() if value else None
        elif canonical == "htcondor_config" and isinstance(value, str) and value.strip() not in _NOT_PATHS:
            settings[key] = os.path.join(directory, os.path.expanduser(value))
        elif canonical == "htcondor_pools" and isinstance(value, list):
            entries = (manager_config(name, entry, f"{where}: {key}", directory) for entry in value)
            settings[key] = [entry.settings for entry in entries]
        else:
            settings[key] = value
    return ManagerConfig(name, kind, settings, where)


def read_source(source: ConfigSource) -> tuple[dict[str, Any], str, str]:
    """Return the data of a configuration, its name for errors, and the directory at which its paths start."""
    if isinstance(source, Mapping | None):
        return dict(source or {}), "configuration", os.getcwd() if source else "/"
    from .yaml_file import read_yaml

    return read_yaml(source), os.fspath(source), os.path.dirname(os.path.abspath(source))


def load_config(source: ConfigSource = None) -> Config:
    """Load a configuration from a YAML file or from the same data as a mapping. None gives the default one."""
    return parse_config(*read_source(source))


def parse_config(document: Mapping[str, Any], where: str, directory: str) -> Config:
    top = {str(key).lower(): value for key, value in document.items()}
    if len(top) < len(document):
        raise ConfigurationError(f"{where}: a key at the top is given twice, in different case")
    sections = mapping(top.get("managers"), f"{where}: managers")
    if "manager" in top:  # This is Pulsar's short form for a single manager.
        if DEFAULT_MANAGER in sections:
            raise ConfigurationError(f"{where}: manager and managers: {DEFAULT_MANAGER} are the same manager")
        sections[DEFAULT_MANAGER] = top["manager"]
    # Other keys may be a host's own. We refuse those that, if ignored, would run jobs in a way that nobody chose.
    for key in (key for key in top if key not in ("managers", "manager", "store")):
        hint = nearest(key, ("managers", "store"), 0.8)
        if hint or not sections or canonical_key(key) in KNOWN_KEYS:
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
    """Build every manager of a configuration, by name. Each keeps its files in `directory`/<name>."""
    managers = {}
    with contextlib.ExitStack() as built:
        for name, config in load_config(source).managers.items():
            managers[name] = built.enter_context(config.build(directory=directory and os.path.join(directory, name)))
        built.pop_all()
    return managers
