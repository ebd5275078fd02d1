"""Translates between the names that the resolver is written in, which are KBase's, and a service's own."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...htcondor import ConfigurationError
from .documents import STATES

#: The fields that can have another name, wherever in a document they stand.
FIELDS = (
    *("id", "sub_id", "state", "transition_times", "time", "_update_time", "_retry", "trans_id", "notif_sent"),
    *("htcondor_details", "cluster_id", "job_input", "cluster", "num_containers"),
    *("error", "admin_error", "exit_code", "stats"),
)
# A state of the service's that is spelt like one of ours, but was not given as its name, gets this before it.
_FOREIGN = "the service's own "


@dataclass(frozen=True)
class Schema:
    """Describes a service's database. `fields` and `states` map KBase's names to the service's, where they differ.

    A state can have a list of names. All are recognized, and the first is the one that is written.
    """

    jobs: str = "jobs"
    subjobs: str = "subjobs"
    fields: Mapping[str, str] = field(default_factory=dict)
    states: Mapping[str, str | Sequence[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for what, given, known in (("field", self.fields, FIELDS), ("state", self.states, STATES)):
            if unknown := sorted(set(given) - set(known)):
                raise ConfigurationError(f"Schema: there is no {what} {unknown[0]!r}. They are: {', '.join(known)}")
            names = [name for ours in known for name in _names(given.get(ours, ours))]
            if not all(map(_names, given.values())) or not all(isinstance(name, str) and name for name in names):
                raise ConfigurationError(f"Schema: the name of a {what} must be a text that is not empty")
            if doubled := [name for name in names if names.count(name) > 1]:
                raise ConfigurationError(f"Schema: {doubled[0]!r} would be the name of two {what}s")
        for name in self.fields.values():
            if not re.fullmatch(r"[^.$\0]+", name) or name in ("_id", "pulsar_like"):
                raise ConfigurationError(f"Schema: {name!r} cannot be a field's name. It has . or $, or is reserved.")

    def path(self, ours: str) -> str:
        return ".".join(self.fields.get(part, part) for part in ours.split("."))

    def _states(self, ours: object) -> list[object]:
        if not isinstance(ours, str):
            return [ours]
        return list(_names(self.states.get(ours, ours.removeprefix(_FOREIGN))))

    def filter(self, ours: Mapping[str, Any]) -> dict[str, Any]:
        """Translate a query filter. Its values are data, and stay as they are unless they are states."""
        theirs = {}
        for key, value in ours.items():
            if key == "$expr":
                value = self.expression(value)
            elif key == "$or":
                value = [self.filter(one) for one in value]
            elif key == "state":
                [(operator, states)] = value.items()
                listed = [name for state in ([states] if operator == "$eq" else states) for name in self._states(state)]
                value = {"$nin" if operator == "$nin" else "$in": listed}
            elif isinstance(value, Mapping):
                value = self.filter(value)
            theirs[self.path(key)] = value
        return theirs

    def expression(self, ours: Any, literal: bool = False) -> Any:
        """Translate an update, or a stage of a pipeline."""
        if isinstance(ours, Mapping):
            return {
                self.path(key): {"$literal": self._states(value)[0]}
                if key == "state" and isinstance(value, str)
                else self.expression(value, literal or key == "$literal")
                for key, value in ours.items()
            }
        if isinstance(ours, list):
            return [self.expression(item, literal) for item in ours]
        return f"${self.path(ours[1:])}" if isinstance(ours, str) and ours[:1] == "$" and not literal else ours

    def document(self, theirs: Any) -> Any:
        """Translate what was read into our names."""
        if not isinstance(theirs, Mapping) or not (self.fields or self.states):
            return theirs
        names = {name: ours for ours, name in self.fields.items()}
        kept = {key: value for key, value in theirs.items() if key in names or key not in self.fields}
        ours = {names.get(key, key): self.document(value) for key, value in kept.items()}
        if isinstance(state := ours.get("state"), str):
            meant = (one for one, given in self.states.items() if state in _names(given))
            ours["state"] = next(meant, _FOREIGN + state if state in self.states else state)
        return ours


def _names(given: str | Sequence[str]) -> Sequence[str]:
    return given if isinstance(given, list | tuple) else [given]  # type: ignore[list-item]
