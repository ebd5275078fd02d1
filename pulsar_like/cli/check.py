"""The check command."""

import logging
import textwrap

import click

from .. import checking
from ..htcondor import ConfigurationError
from ..htcondor.core.destination import log as settings_log
from .output import json_option, show, show_json

#: The exit status and the closing sentence for each level. The first level that was found gives the status.
_VERDICTS = {
    checking.ERROR: (2, "The configuration cannot be used."),
    checking.UNREACHABLE: (3, "A pool or the store cannot be reached."),
    checking.FAULT: (1, "The configuration has faults."),
}


@click.command()
@click.option("-c", "--config", metavar="FILE", help="Our configuration, a Pulsar app.yml or a Galaxy job_conf.yml.")
@json_option
@click.pass_context
def check(context: click.Context, config: str | None, as_json: bool) -> None:
    """Check a configuration. Shows what it would submit, and asks its pools."""
    for handler in logging.getLogger("pulsar_like").handlers:  # The report has these warnings as findings.
        handler.addFilter(lambda record: record.name != settings_log.name)
    try:
        report = checking.check(config)
    except ConfigurationError as error:
        if as_json:
            show_json(checking.CheckReport(None, [], [checking.Finding(checking.ERROR, str(error))]).as_dict())
        raise
    status = next((status for level, (status, _) in _VERDICTS.items() if level in report.levels), 0)
    if as_json:
        show_json(report.as_dict())
        context.exit(status)
    for section in report.sections:
        title = f"{section.name} ({section.type})"
        show(f"{title}: its pool answers" if section.pool_answers else title)
        if section.description:
            show(textwrap.indent(section.description.rstrip(), "    "))
        for finding in section.findings:
            show(f"  {finding.level}: {finding.message}")
        show()
    for finding in report.findings:
        show(f"{finding.level}: {finding.message}")
    show(" ".join(words for level, (_, words) in _VERDICTS.items() if level in report.levels) or "No fault found.")
    context.exit(status)
