"""Options that several commands take."""

import functools
import re
import shlex
from collections.abc import Callable
from typing import Any, NamedTuple

import click

from ..htcondor.core.errors import redact
from ..jobs import Client
from ..jobs.specs import MAX_SUBJOBS
from .output import json_option

Command = Callable[..., None]


class Common(NamedTuple):
    config: str | None
    store: str | None
    as_json: bool
    can_retry: bool = True

    def client(self, recover: bool = True) -> Client:
        return Client(self.config, store=self.store, recover=recover)

    def line(self, command: str, name: str, *options: str) -> str:
        """Return a command line that the user can copy, and that finds the same store."""
        where = ["--store", redact(self.store)] if self.store else ["-c", self.config] if self.config else []
        return shlex.join(["pulsar-like", command, *where, *options, *["--"] * name.startswith("-"), name])


def common_options(command: Command) -> Command:
    """Add --config, --store and --json to a command, which gets them as its `common` argument."""

    @click.option("-c", "--config", metavar="FILE", help="The YAML configuration.")
    @click.option("--store", metavar="URL", help="mongodb://... or a SQLite file, instead of the default store.")
    @json_option
    @functools.wraps(command)
    def with_common(config: str | None, store: str | None, as_json: bool, **arguments: Any) -> None:
        command(common=Common(config, store, as_json), **arguments)

    return with_common


def _indices(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[int] | None:
    indices: set[int] = set()
    for part in ",".join(values).split(",") if values else ():
        found = re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", part)
        if not found or not int(found[1]) <= int(found[2] or found[1]) < MAX_SUBJOBS:
            raise click.BadParameter(f"{part!r} is not an index such as 3, or a range such as 5-9")
        indices.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return sorted(indices) or None


index_option = click.option(
    "--index", "indices", multiple=True, metavar="N", callback=_indices, help="Only these subjobs, such as 0,5-9."
)
memory_option = click.option("--memory", metavar="SIZE", help="Memory for each subjob, such as 4G.")
walltime_option = click.option("--walltime", metavar="TIME", help="The time limit for each subjob, such as 2h.")
