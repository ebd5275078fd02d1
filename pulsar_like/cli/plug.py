"""The plug command."""

import click

from ..hosts import pulsar_plug
from .output import notice


@click.command()
@click.argument("host", metavar="pulsar", type=click.Choice(["pulsar"]))
@click.option("--type", "name", metavar="NAME", help="The type's name in app.yml, instead of queued_htcondor.")
@click.option("--undo", is_flag=True, help="Remove what this command wrote: for that type, or else for all.")
def plug(host: str, name: str | None, undo: bool) -> None:
    """Make `type: queued_htcondor` known to the Pulsar that is installed for this Python."""
    names = [pulsar_plug.DEFAULT_TYPE if name is None else name]
    if undo:
        for one in (name is None and list(pulsar_plug.installed_types().ours)) or names:
            path, changed = pulsar_plug.unplug(one)
            notice(f"Removed {path}." if changed else f"Nothing to undo: there is no {path}.")
    else:
        path, changed = pulsar_plug.plug(names[0])
        done = f"Wrote {path}" if changed else f"{path} is there already"
        notice(f"{done}. Set `type: {names[0]}` in app.yml, and restart Pulsar.")
    if clash := pulsar_plug.installed_types().clash():
        notice(clash)
