"""The run and submit commands, which make a job."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import click

from ..htcondor import ConfigurationError, JobSpec
from ..htcondor.core.settings import canonical_key
from ..jobs import Client, Job, Report
from ..jobs.output import file_pieces
from ..managers import Config, ManagerConfig, load_config
from ..managers.sandboxed import SANDBOXED
from .options import Command, Common, common_options, pairs, request_options, requested_settings
from .output import JobText, notice, show
from .reports import output_line
from .submit_files import is_submit_file, specs_of
from .updating import print_dry_run, print_update
from .waiting import finish_dependents, print_and_exit, wait_with_progress

_OPTIONS = (
    click.argument("command", nargs=-1, required=True, metavar="-- COMMAND [ARG...] | FILE.sub [NAME=VALUE...]"),
    click.option("-m", "--manager", help="A manager of the configuration."),
    click.option("--name", help="The same command under the same name is the same job, and never runs twice."),
    click.option("--update", is_flag=True, help="Give the named job this work: what is new, changed or failed runs."),
    click.option("--dry-run", is_flag=True, help="Change nothing, and say which rows --update would run, and why."),
    click.option("--after", multiple=True, metavar="NAME...", help="Start only once these jobs are complete."),
    click.option("--each", metavar="FILE", help="A subjob for each line (- for stdin), which replaces {}."),
    click.option("--table", metavar="FILE", help="A subjob for each row of a CSV or TSV. Its cells replace {column}."),
    click.option("--key", metavar="COLUMN", help="The column of --table that labels a row."),
    click.option("--section", metavar="NAME", help="The [section] of --table to read, if several have your columns."),
    click.option("--encoding", metavar="NAME", help="The encoding of --table or --each, if it is not Unicode."),
    request_options,
    click.option("--env", multiple=True, metavar="K=V", help="An environment variable. K alone passes on its value."),
    click.option("--input", "inputs", multiple=True, metavar="FILE", help="A file to send with the job."),
    click.option("--output", "outputs", multiple=True, metavar="FILE", help="A file to bring back."),
    click.option("--stdout", metavar="PATH", help="Where stdout goes, instead of the job's own directory."),
    click.option("--stderr", metavar="PATH", help="Where stderr goes."),
    click.option("--max-in-flight", type=click.IntRange(1), metavar="N", help="At most N subjobs in the queue."),
    click.option("--keep-going/--no-keep-going", default=True, help="Whether to go on after a subjob is refused."),
    common_options,
)


class _JobCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Read `--after a b -- COMMAND` as `--after a --after b -- COMMAND`, since click has no such options."""
        options = [option for option in self.params if isinstance(option, click.Option) and not option.is_flag]
        with_value = {name for option in options for name in option.opts}
        words, position, previous = list(args), 0, ""
        while "--" in words[position + 1 :] and words[position] != "--":
            if not words[position].startswith("-"):
                if previous != "--after":
                    break
                words.insert(position, previous)
            previous = words[position].partition("=")[0]
            position += 1 + (words[position] in with_value)
        return super().parse_args(ctx, words)


def _job_command(function: Command) -> click.Command:
    for option in reversed(_OPTIONS):
        function = option(function)
    return click.command(cls=_JobCommand, context_settings={"allow_interspersed_args": False})(function)


def _specs(options: dict[str, Any]) -> Sequence[JobSpec]:
    each, table, encoding = options["each"], options["table"], options["encoding"]
    if each is not None and table is not None:
        raise ConfigurationError("Give --each or --table, not both")
    if options["key"] is not None and table is None:
        raise ConfigurationError("--key names a column of --table, which was not given")
    if options["section"] is not None and table is None:
        raise ConfigurationError("--section names a section of --table, which was not given")
    if encoding is not None and table is None and each is None:
        raise ConfigurationError("--encoding is that of --table or --each, and neither was given")
    if options["update"] and options["name"] is None:
        raise ConfigurationError("--update needs the --name of the job")
    if options["dry_run"] and not options["update"]:
        raise ConfigurationError("--dry-run shows what an update would do, so give it with --update")
    settings = requested_settings(options)
    if is_submit_file(options["command"][0]):
        return specs_of(options, settings)
    template = JobSpec(
        options["command"],
        env=pairs("--env", options["env"], os.environ),
        settings=settings,
        **{key: options[key] for key in ("inputs", "outputs", "stdout", "stderr")},
    )
    if table is None and each is None:
        return [template]
    from ..inputs import from_lines, from_table

    if each is not None:
        return from_lines(each, template, source=f"--each {each}", encoding=encoding)
    chosen = {name: options[name] for name in ("key", "section", "encoding")}
    return from_table(table, template, source=f"--table {table}", **chosen)


def _what_became_of_the_name(job: Job, common: Common) -> str:
    """Say what submitting did to a job that had the name already, and was not updated."""
    since = f"{job.name} was submitted on {time.strftime('%Y-%m-%d at %H:%M', time.localtime(job.created))}"
    if not job.ran_nothing:
        return f"{since}. This command carries on with it, and starts no subjob twice."
    return (
        f"{since} and has already finished, so nothing ran now: the result is the earlier one.\n"
        f"  To run it again, choose another --name, or first: {common.line('forget', job.name)}"
    )


def _submit(client: Client, specs: Sequence[JobSpec], options: dict[str, Any], common: Common, detach: bool) -> Job:
    began = time.time()
    passed_on = {key: options[key] for key in ("name", "manager", "keep_going", "max_in_flight", "update")}
    job = client.submit(specs, after=options["after"] or None, detach=detach, **passed_on)
    if job.changes:
        print_update(job)
    elif job.ran_nothing or job.created < began:
        notice(_what_became_of_the_name(job, common))
    client.recover()  # Only now, so that this job's unsent subjobs are sent without first being failed.
    return job


def _dry_run(specs: Sequence[JobSpec], options: dict[str, Any], common: Common) -> None:
    with common.client(recover=False) as client:
        rows = client.dry_run(specs, name=options["name"], manager=options["manager"], after=options["after"] or None)
    print_dry_run(options["name"], rows, common)


@contextlib.contextmanager
def _in_sandbox(config: Config, name: str | None) -> Iterator[Config]:
    """Start a fresh pool, and yield the configuration with its chosen manager pointed at that pool."""
    from ..sandbox import Sandbox

    chosen = config.manager(name)
    settings = {key: value for key, value in chosen.settings.items() if not canonical_key(key).startswith("htcondor_")}
    settings.pop("num_concurrent_jobs", None)
    settings["htcondor_client"] = "helper" if find_spec("htcondor2") and chosen.type != "queued_condor" else "tools"
    with Sandbox() as pool:
        for variable in [variable for variable in os.environ if variable.upper().startswith("_CONDOR_")]:
            del os.environ[variable]
        os.environ.update(pool.environ)
        yield config._replace(managers={SANDBOXED: ManagerConfig(SANDBOXED, SANDBOXED, settings, chosen.source)})


@_job_command
@click.option("--sandbox", is_flag=True, help="Run on a real, private pool that lasts as long as this command.")
def run(common: Common, sandbox: bool, **options: Any) -> None:
    """Submit a job and wait for it. A single job's output is printed."""
    specs, config = _specs(options), load_config(common.config)
    if options["dry_run"]:
        return _dry_run(specs, options, common)
    with contextlib.ExitStack() as stack:
        if sandbox:
            config = stack.enter_context(_in_sandbox(config, options["manager"]))
            options["manager"], common = SANDBOXED, common._replace(can_retry=False)
        client = stack.enter_context(Client(config, store=common.store, recover=False))
        job = _submit(client, specs, options, common, detach=False)
        report = wait_with_progress(job, common, lambda: job.wait(brief=common.brief))
        later = finish_dependents(job, common) if job.changes and report.state == "complete" else []
    if len(report.subjobs) == 1 and not common.as_json:
        _print_output(report, options)
    more = [output_line(report)] if len(report.subjobs) > 1 and report.state != "waiting" else []
    print_and_exit(report, common, *more, later=later)


def _print_output(report: Report, options: dict[str, Any]) -> None:
    """Print those of a single subjob's streams that the user has not sent to a file."""
    for name in ("stdout", "stderr"):
        with JobText(getattr(sys, name)) as out:
            for piece in () if options[name] else file_pieces(getattr(report.subjobs[0], name)):
                out.write(piece)


@_job_command
@click.option("--detach", is_flag=True, help="Return at once, and leave the sending to a driver on the access point.")
def submit(common: Common, detach: bool, **options: Any) -> None:
    """Submit a job and print its name. Returns once all of it is in the queue, or at once with --detach or --after."""
    specs, detach = _specs(options), detach or bool(options["after"])
    if options["dry_run"]:
        return _dry_run(specs, options, common)
    with common.client(recover=False) as client:
        if not client.manager(options["manager"]).durable:
            raise ConfigurationError("A local job ends with the command that starts it: use `run`, or configure a pool")
        job = _submit(client, specs, options, common, detach)
        if detach:
            report = job.status(brief=common.brief)
        else:
            report = wait_with_progress(job, common, lambda: job.wait_submitted(brief=common.brief))
        if later := finish_dependents(job, common) if job.changes and not job.ran_nothing else []:
            report = job.status(brief=common.brief)
    if not common.as_json:
        show(job.name)
    print_and_exit(report, common, may_wait=True, later=later)
