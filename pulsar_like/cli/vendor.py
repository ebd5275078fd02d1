"""The vendor command."""

import click

from ..htcondor import __version__
from ..vendoring import PARTS, compare, mirror
from .output import notice, show


@click.command()
@click.argument("directory", metavar="DIR")
@click.option("--with", "add", type=click.Choice(list(PARTS)), multiple=True, help="Add a part to the copy.")
@click.option("--without", "omit", type=click.Choice(list(PARTS)), multiple=True, help="Leave a part out of it.")
@click.option("--check", is_flag=True, help="Change nothing: list the files that differ, and exit with 1 if any do.")
@click.option("--force", is_flag=True, help="Overwrite local edits, a newer copy, and other files of the same names.")
def vendor(directory: str, add: tuple[str, ...], omit: tuple[str, ...], check: bool, force: bool) -> None:
    """Mirror the shared HTCondor module as the package DIR, or compare DIR with it.

    A new copy has the parts `bindings` and `scripts`. An existing one keeps the parts that it has.
    """
    if check and force:
        raise click.UsageError("--check changes nothing, so it takes no --force")
    if check:
        differences = compare(directory, add=add, omit=omit)
        for name, how in differences.items():
            show(f"{how:9}{name}")
        notice(f"{directory} {'differs from' if differences else 'matches'} pulsar_like {__version__}.")
        raise SystemExit(1 if differences else 0)
    extra = [name for name, how in mirror(directory, force, add=add, omit=omit).items() if how == "extra"]
    notice(f"{directory} holds the shared module of pulsar_like {__version__}.")
    if extra:
        notice(f"Left in place, and listed by --check until you move them: {', '.join(extra)}")
