"""The explain command."""

import click

from .. import htcondor
from .output import json_option, show, show_json, state_of


@click.command()
@click.argument("logs", nargs=-1, required=True, metavar="LOG...")
@json_option
def explain(logs: tuple[str, ...], as_json: bool) -> None:
    """Say what happened to each job in any event log."""
    found = [(log, status) for log in logs for status in htcondor.explain(log)]
    if as_json:
        show_json([dict(status.as_dict(), log=log) for log, status in found])
        return
    for log, status in found:
        line = f"{status.external_id}  {state_of(status.state, status.failure)}  {status.message}".rstrip()
        show(f"{log}: {line}" if len(logs) > 1 else line)
    if not found:
        show("No job has written to it yet.")
