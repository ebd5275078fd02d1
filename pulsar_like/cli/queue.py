"""The queue command."""

import collections
from collections.abc import Iterator

import click

from .. import checking
from ..htcondor.core.values import format_duration
from .output import json_option, notice, one_line, show, show_json


def _row(job: checking.QueuedJob) -> list[str]:
    label = f"{job.name}[{job.subjob}]" if job.name else job.job_id or "-"
    cells = (label, job.external_id, job.owner or "", job.state, format_duration(job.age_seconds), job.reason)
    return list(map(one_line, cells))


def _lines(found: checking.ScheddQueue) -> Iterator[str]:
    counts = ", ".join(f"{n:,} {state}" for state, n in collections.Counter(job.state for job in found.jobs).items())
    failed = any(finding.level != checking.NOTE for finding in found.findings)
    more = len(found.sections) - 3
    sections = ", ".join(found.sections[:3])
    if more > 0:
        sections += f" and {more} more"
    yield f"{found.schedd or 'No schedd'} ({sections}): {counts or ('not listed' if failed else 'no jobs')}"
    yield from (f"  {finding.level}: {finding.message}" for finding in found.findings)
    if found.jobs:
        rows = [["JOB", "HTCONDOR", "OWNER", "STATE", "AGE", "REASON"], *map(_row, found.jobs)]
        widths = [min(40, max(map(len, column))) for column in zip(*rows, strict=True)]
        yield from ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


@click.command()
@click.option("-c", "--config", metavar="FILE", help="Our configuration, a Pulsar app.yml or a Galaxy job_conf.yml.")
@json_option
@click.pass_context
def queue(context: click.Context, config: str | None, as_json: bool) -> None:
    """List this library's jobs in the schedds, whichever host sent them."""
    answers = []
    for found in checking.queues(config):
        answers.append(found)
        if not as_json:
            show("\n".join(_lines(found)))
    if as_json:
        show_json([found.as_dict() for found in sorted(answers, key=lambda one: (one.schedd or "", one.sections))])
    if not answers:
        notice("Nothing in this configuration leads to HTCondor.")
    levels = {finding.level for found in answers for finding in found.findings}
    context.exit(2 if checking.ERROR in levels else 3 if checking.UNREACHABLE in levels else 0)
