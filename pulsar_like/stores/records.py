"""What a store keeps about a job, beside the attempts of its subjobs."""

import json
from collections.abc import Mapping, Sequence
from numbers import Real
from types import MappingProxyType
from typing import Any, NamedTuple

#: The index of a first subjob, and a JSON list of the specs of that subjob and those that follow it.
Chunk = tuple[int, str]


class JobRecord(NamedTuple):
    """A job. Its subjobs are in the ledger as `<uid>.<key>`, and one that is absent there has yet to be sent."""

    name: str
    #: This tells the job from a forgotten one of the same name.
    uid: str
    size: int
    #: A hash of what was asked for, which tells a repeated request from another one.
    digest: str
    created: float
    #: The job's output and event logs go here.
    directory: str
    #: The name, type and settings of its manager.
    manager: Mapping[str, Any]
    #: The settings by which its subjobs choose pools other than the manager's.
    pools: Sequence[Mapping[str, Any]] = ()
    keep_going: bool = True
    max_in_flight: int | None = None
    batch_size: int = 1000
    #: Whether its outcomes go to a callback.
    notify: bool = False
    #: The clients that send its subjobs and deliver its outcomes. Each is empty once there is nothing left to do.
    submitter: str = ""
    listener: str = ""
    #: Every write adds one to this.
    revision: int = 1
    #: The names of the jobs that it runs after, and of those among them for which it still has to wait.
    after: Sequence[str] = ()
    waiting_for: Sequence[str] = ()
    #: Whether the store's driver is to send it.
    detached: bool = False
    #: The variables that `getenv` picked in the process that detached it, since the driver has others.
    environment: Mapping[str, str] | None = None
    #: Each update stores the specs anew, under a new generation. The first submission's is empty.
    generation: str = ""
    #: The earlier generations, oldest first, whose replaced subjobs may not have been cancelled yet.
    superseded: Sequence[str] = ()
    #: How many subjob numbers have been given out, if updates have made that differ from `size`.
    numbers_used: int = 0
    #: The subjobs whose number is below this have their files in `directory` itself. None stands for all of them.
    flat_outputs: int | None = None
    #: Whether the subjobs that the ledger does not have count as interrupted, because their submitter stopped.
    interrupted: bool = False
    #: The fields that another release wrote and this one does not know. They are written back as they are.
    unknown_fields: Mapping[str, Any] = MappingProxyType({})

    @property
    def claimed(self) -> bool:
        return bool(self.submitter or self.listener)

    def specs_key(self, generation: str | None = None) -> str:
        """Return the key under which the specs of a generation are stored, by default those of the present one."""
        generation = self.generation if generation is None else generation
        return f"{self.uid}.{generation}" if generation else self.uid

    def encode(self) -> str:
        fields = self._asdict()
        return json.dumps({**fields.pop("unknown_fields"), **fields}, separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> "JobRecord":
        """Raises ValueError, TypeError or KeyError if the text is damaged."""
        data = dict(json.loads(text))
        known = {name: data.pop(name) for name in cls._fields if name in data and name != "unknown_fields"}
        known.update({name: tuple(known[name]) for name in ("after", "waiting_for", "superseded") if name in known})
        record = cls(**known, unknown_fields=data)
        for name, kind in _TYPES.items():
            if not isinstance(getattr(record, name), kind):
                raise ValueError(f"its {name} is not a {kind.__name__}")
        if record.size < 1 or not {"name", "type", "settings"} <= record.manager.keys():
            raise ValueError("it has no subjobs or no manager")
        return record


_TYPES: dict[str, type] = {
    **dict.fromkeys(("name", "uid", "directory", "submitter", "listener", "generation"), str),
    **dict.fromkeys(("size", "batch_size", "revision"), int),
    "created": Real,
    "manager": dict,
}
