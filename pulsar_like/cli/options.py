"""Options that several commands take."""

import functools
import os
import shlex
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import click

from ..htcondor import ConfigurationError, overlaid
from ..htcondor.core.errors import redact
from ..jobs import Client
from .output import json_option

Command = Callable[..., None]


class Common(NamedTuple):
    config: str | None
    store: str | None
    as_json: bool
    can_retry: bool = True
    #: Whether --index has left some subjobs out, so that a remedy has to name the ones that it is for.
    picked: bool = False
    #: Whether the report of a large job lists only some of its subjobs, because no output needs them all.
    brief: bool = False

    def client(self, recover: bool = True) -> Client:
        return Client(self.config, store=self.store, recover=recover)

    def line(self, command: str, name: str, *options: str) -> str:
        """Return a command line that the user can copy, and that finds the same store."""
        where = ["--store", redact(self.store)] if self.store else ["-c", self.config] if self.config else []
        last = ["--", name] if name.startswith("-") else [name]
        return shlex.join(["pulsar-like", command, *where, *options, *last])


def store_options(command: Command) -> Command:
    """Add --config and --store to a command, which gets them as its `common` argument."""

    @click.option("-c", "--config", metavar="FILE", help="The YAML configuration.")
    @click.option("--store", metavar="URL", help="mongodb://... or a SQLite file, instead of the default store.")
    @functools.wraps(command)
    def with_common(config: str | None, store: str | None, as_json: bool = False, **arguments: Any) -> None:
        command(common=Common(config, store, as_json, brief=not as_json), **arguments)

    return with_common


def common_options(command: Command) -> Command:
    """Add --json as well as the store's options."""
    return store_options(json_option(command))


def _image(context: click.Context, option: click.Parameter, image: str | None) -> str | None:
    """A full path may be in a place like /cvmfs that this machine lacks, and a placeholder is filled in later."""
    if image is None or "://" in image or "{" in image or os.path.isabs(image):
        return image
    if not os.path.exists(image):
        raise click.BadParameter(f"{image!r} does not exist. For an image in a registry, write docker://{image}")
    return os.path.abspath(image)


def _disk(context: click.Context, option: click.Parameter, size: str | None) -> str | None:
    """HTCondor would take a bare number as KiB, though it takes that of --memory as MiB."""
    if size and size.strip().replace(".", "").isdecimal():
        raise click.BadParameter(f"give it a unit, as in {size}M or {size}G")
    return size


def requested_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that the options of `request_options` stand for."""
    named = {f"request_{name}": options[name] for name in ("cpus", "memory", "walltime", "disk", "gpus")}
    named["container_image"] = options["container"]
    given = {key: value for key, value in named.items() if value is not None}
    return overlaid(pairs("--set", options["settings"]), given)


def request_options(command: Command) -> Command:
    """Add the options that say what each subjob asks of the pool."""
    for option in (
        click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Any setting or submit command."),
        click.option(
            "--container", metavar="IMAGE", callback=_image, help="A .sif file, a directory or docker://NAME."
        ),
        click.option("--gpus", metavar="N", help="GPUs for each subjob."),
        click.option("--disk", metavar="SIZE", callback=_disk, help="Scratch space for each subjob, such as 20G."),
        click.option("--walltime", metavar="TIME", help="The time limit for each subjob, such as 2h."),
        click.option("--memory", metavar="SIZE", help="Memory for each subjob, such as 4G."),
        click.option("--cpus", metavar="N", help="CPUs for each subjob."),
    ):
        command = option(command)
    return command


def pairs(option: str, given: tuple[str, ...], bare: Mapping[str, str] | None = None) -> dict[str, str]:
    """Parse the KEY=VALUE values of an option. A key that stands alone takes its value from `bare`."""
    found, bare = {}, bare or {}
    for key, equals, value in (text.partition("=") for text in given):
        if not key.strip() or not (equals or key in bare):
            raise ConfigurationError(f"{option} {key}{equals}: expected KEY=VALUE")
        found[key.strip()] = value if equals else bare[key]
    return found
