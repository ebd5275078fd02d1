"""The check command."""

import textwrap

import click

from .. import checking
from .output import json_option, show, show_json

_VERDICTS = {
    checking.ERROR: (2, "The configuration cannot be used."),
    checking.UNREACHABLE: (3, "A pool cannot be reached."),
    checking.FAULT: (1, "The configuration has faults."),
}


@click.command()
@click.option("-c", "--config", metavar="FILE", help="Our configuration, a Pulsar app.yml or a Galaxy job_conf.yml.")
@json_option
@click.pass_context
def check(context: click.Context, config: str | None, as_json: bool) -> None:
    """Check a configuration. Shows what it would submit, and asks its pools."""
    report = checking.check(config)
    status, verdict = _VERDICTS.get(report.worst or "", (0, "No fault found."))
    if as_json:
        show_json(report.as_dict())
        context.exit(status)
    for section in report.sections:
        show(f"{section.name} ({section.type})" + ": its pool answers" * bool(section.pool_answers))
        if section.description:
            show(textwrap.indent(section.description.rstrip(), "    "))
        for finding in section.findings:
            show(f"  {finding.level}: {finding.message}")
        show()
    for finding in report.findings:
        show(f"{finding.level}: {finding.message}")
    show(verdict)
    context.exit(status)
