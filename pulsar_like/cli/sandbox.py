"""The sandbox commands."""

import shlex

import click

from ..sandbox import Sandbox
from .output import notice, show


@click.group()
def sandbox() -> None:
    """Start or stop a real, private HTCondor pool."""


@sandbox.command()
@click.argument("directory", metavar="DIR")
@click.option("--version", help="The version of the daemons, such as 25 or 23.9.")
def up(directory: str, version: str | None) -> None:
    """Start a pool in DIR, and print the shell lines that select it: eval "$(pulsar-like sandbox up DIR)"."""
    pool = Sandbox(directory, version=version).start(detach=True)
    show(f"export CONDOR_CONFIG={shlex.quote(str(pool.config_file))}")
    show(f'export PATH={shlex.quote(str(pool.directory / "bin"))}:"$PATH"')
    notice(f"The pool is up. Stop it with: pulsar-like sandbox down {shlex.quote(directory)}")


@sandbox.command()
@click.argument("directory", metavar="DIR", type=click.Path(exists=True, file_okay=False))
def down(directory: str) -> None:
    """Stop the pool in DIR, and its jobs."""
    Sandbox(directory).stop()
