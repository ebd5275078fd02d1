"""The plug command."""

import click

from ..hosts import pulsar_plug
from .output import notice


@click.command()
@click.argument("host", metavar="pulsar", type=click.Choice(["pulsar"]))
@click.option("--undo", is_flag=True, help="Remove what this command wrote.")
def plug(host: str, undo: bool) -> None:
    """Make `type: queued_htcondor` known to the Pulsar that is installed for this Python."""
    if undo:
        path, changed = pulsar_plug.unplug()
        notice(f"Removed {path}." if changed else f"Nothing to undo: there is no {path}.")
    else:
        path, changed = pulsar_plug.plug()
        done = f"Wrote {path}" if changed else f"{path} is there already"
        notice(f"{done}. Set `type: queued_htcondor` in app.yml, and restart Pulsar.")
