"""The run and submit commands, which make a job."""

import contextlib
import os
import time
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import click

from ..htcondor import ConfigurationError, JobSpec
from ..htcondor.core.destination import canonical_key, overlaid
from ..jobs import Client, Job, NoSuchJob
from ..managers import Config, ManagerConfig, load_config
from ..managers.base import ReviewedSettings
from ..managers.sandboxed import SANDBOXED
from .each import read_lines
from .options import Command, Common, common_options, memory_option, walltime_option
from .output import notice, show
from .waiting import print_and_exit, wait_with_progress

_OPTIONS = (
    click.argument("command", nargs=-1, required=True, metavar="-- COMMAND [ARG...]"),
    click.option("-m", "--manager", help="A manager of the configuration."),
    click.option("--name", help="The same command under the same name is the same job, and never runs twice."),
    click.option("--each", metavar="FILE", help="A subjob for each line (- for stdin), which replaces {}."),
    click.option("--cpus", metavar="N", help="CPUs for each subjob."),
    memory_option,
    walltime_option,
    click.option("--env", multiple=True, metavar="K=V", help="An environment variable. K alone passes on its value."),
    click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Any setting or submit command."),
    click.option("--input", "inputs", multiple=True, metavar="FILE", help="A file to send with the job."),
    click.option("--output", "outputs", multiple=True, metavar="FILE", help="A file to bring back."),
    click.option("--max-in-flight", type=click.IntRange(1), metavar="N", help="At most N subjobs in the queue."),
    click.option("--keep-going/--no-keep-going", default=True, help="Whether to go on after a subjob is refused."),
    common_options,
)


def _job_command(function: Command) -> click.Command:
    for option in reversed(_OPTIONS):
        function = option(function)
    return click.command(context_settings={"allow_interspersed_args": False})(function)


def _pairs(option: str, given: tuple[str, ...], bare: dict[str, str]) -> dict[str, str]:
    pairs = {}
    for key, equals, value in (text.partition("=") for text in given):
        if not key.strip() or not (equals or key in bare):
            raise ConfigurationError(f"{option} {key}{equals}: expected KEY=VALUE")
        pairs[key.strip()] = value if equals else bare[key]
    return pairs


def _specs(options: dict[str, Any]) -> Iterator[JobSpec]:
    requests = {f"request_{key}": options[key] for key in ("cpus", "memory", "walltime") if options[key] is not None}
    settings = overlaid(_pairs("--set", options["settings"], {}), requests)
    env = _pairs("--env", options["env"], dict(os.environ))
    command, inputs, outputs = options["command"], options["inputs"], options["outputs"]
    lines = ["{}"] if options["each"] is None else read_lines(options["each"])
    if options["each"] and not any("{}" in word for word in (*command, *inputs, *outputs, *env.values())):
        notice("The command has no {}, so all its subjobs do the same.")
    return (
        JobSpec(
            [word.replace("{}", line) for word in command],
            env={name: value.replace("{}", line) for name, value in env.items()},
            inputs=[path.replace("{}", line) for path in inputs],
            outputs=[path.replace("{}", line) for path in outputs],
            settings=settings,
        )
        for line in lines
    )


def _earlier_run(client: Client, name: str | None, common: Common) -> str:
    """If a job has this name already, say what submitting it again does. Otherwise return an empty string."""
    if name is None:
        return ""
    try:
        job = client.job(name)
        ended = all(result.final and not result.interrupted for result in job.status().subjobs)
    except NoSuchJob:
        return ""
    since = f"{name} was submitted on {time.strftime('%Y-%m-%d at %H:%M', time.localtime(job.created))}"
    if not ended:
        return f"{since}. This command carries on with it, and starts no subjob twice."
    return (
        f"{since} and has already finished, so nothing ran now: the result is the earlier one.\n"
        f"  To run it again, choose another --name, or first: {common.line('forget', name)}"
    )


def _submit(client: Client, specs: Iterator[JobSpec], options: dict[str, Any], common: Common) -> Job:
    earlier = _earlier_run(client, options["name"], common)
    job = client.submit(specs, **{key: options[key] for key in ("name", "manager", "keep_going", "max_in_flight")})
    if earlier:
        notice(earlier)
    client.recover()  # Only now, so that this job's unsent subjobs are sent without first being failed.
    return job


@contextlib.contextmanager
def _in_sandbox(config: Config, name: str | None) -> Iterator[Config]:
    """Start a fresh pool, and yield the configuration with its chosen manager pointed at that pool."""
    from ..sandbox import Sandbox

    chosen = config.manager(name)
    settings = {key: value for key, value in chosen.settings.items() if not canonical_key(key).startswith("htcondor_")}
    settings.pop("num_concurrent_jobs", None)
    settings["htcondor_client"] = "helper" if find_spec("htcondor2") and chosen.type != "queued_condor" else "tools"
    if isinstance(chosen.settings, ReviewedSettings):
        settings = chosen.settings.replaced(settings)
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
    with contextlib.ExitStack() as stack:
        if sandbox:
            config = stack.enter_context(_in_sandbox(config, options["manager"]))
            options["manager"], common = SANDBOXED, common._replace(can_retry=False)
        client = stack.enter_context(Client(config, store=common.store, recover=False))
        job = _submit(client, specs, options, common)
        report = wait_with_progress(job, common, job.wait)
    print_and_exit(report, common, with_output=True)


@_job_command
def submit(common: Common, **options: Any) -> None:
    """Submit a job and print its name. Returns once all of it is in the queue."""
    specs = _specs(options)
    with common.client(recover=False) as client:
        if not client.manager(options["manager"]).durable:
            raise ConfigurationError("A local job ends with the command that starts it: use `run`, or configure a pool")
        job = _submit(client, specs, options, common)
        report = wait_with_progress(job, common, job.wait_submitted)
    if not common.as_json:
        show(job.name)
    print_and_exit(report, common)
