"""The commands that act on jobs that exist: wait, cancel, retry, reconcile and forget."""

import logging
import re
import sys
import time
from typing import Any

import click

from ..htcondor import ConfigurationError, PulsarLikeError, ScheddError, parse_duration
from ..jobs import JobNotFinished, NoSuchJob
from .options import Common, common_options, request_options, requested_settings
from .output import exit_status, notice, show, show_json
from .reports import headline, is_abridged
from .subjob_selection import index_option, picked
from .waiting import are_complete, finish_dependents, print_and_exit, print_outcome, wait_with_progress

TIMED_OUT = 124


def _duration(context: click.Context, option: click.Parameter, value: str | None) -> float | None:
    try:
        return None if value is None else parse_duration(value)
    except ValueError as error:
        raise click.BadParameter(f"{value!r}: {error}") from None


def _age(context: click.Context, option: click.Parameter, value: str | None) -> float | None:
    if value is not None and re.fullmatch(r"[\d.\s]*[1-9][\d.\s]*", value):  # Somebody who writes 30 means days.
        raise click.BadParameter(f"{value!r} needs a unit, such as {value.strip()}d for days")
    return _duration(context, option, value)


@click.command()
@click.argument("name")
@index_option
@click.option("--timeout", metavar="TIME", callback=_duration, help="Give up after this long, and exit with 124.")
@common_options
def wait(name: str, picks: tuple[str, ...], timeout: float | None, common: Common) -> None:
    """Wait for a job to end. An interrupted submission is finished first."""
    common = common._replace(picked=bool(picks))
    with common.client(recover=False) as client:
        job = client.job(name)
        indices = picked(job, picks)
        try:
            report = wait_with_progress(job, common, lambda: job.wait(indices, timeout, brief=common.brief), timeout)
        except TimeoutError:
            print_outcome(job.status(indices, brief=common.brief), common)
            then = "What this command had started locally is cancelled" if job.runs_here else "The job goes on"
            notice(f"The time is up. {then}.")
            sys.exit(TIMED_OUT)
    print_and_exit(report, common)


@click.command()
@click.argument("name")
@index_option
@common_options
def cancel(name: str, picks: tuple[str, ...], common: Common) -> None:
    """Cancel the subjobs that have not ended. Returns once they have left the queue."""
    with common.client(recover=False) as client:
        job = client.job(name)
        report = job.cancel(picked(job, picks), brief=common.brief)
    if common.as_json:
        show_json(report.as_dict())
    notice(headline(name, report.state, report.counts))


@click.command()
@click.argument("name")
@index_option
@request_options
@click.option("--force", is_flag=True, help="Also replace subjobs that have not started, and complete ones in --index.")
@common_options
def retry(name: str, picks: tuple[str, ...], force: bool, common: Common, **options: Any) -> None:
    """Send a job's failed subjobs again, as new attempts. --index can pick cancelled ones too."""
    with common.client() as client:
        if common.config and not client.reconfigure(name):
            notice(f"{common.config} does not have the manager of {name}, so the job keeps its settings.")
        job = client.job(name)
        again = job.retry(picked(job, picks), settings=requested_settings(options), force=force)
        if again:
            notice(f"Running {len(again):,} {'subjobs' if len(again) > 1 else 'subjob'} of {name} again.")
        else:
            sentences = ["No subjob that was picked has failed." if picks else "No subjob has failed."]
            counts = job.counts
            if "cancelled" in counts:
                sentences.append("Pick cancelled ones with --index.")
            if "queued" in counts or "held" in counts:
                sentences.append("Replace queued ones with --force.")
            notice(" ".join(sentences))
        finish = job.status if job.detached else job.wait_submitted
        report = wait_with_progress(job, common, lambda: finish(brief=common.brief))
        if later := finish_dependents(job, common) if again else []:
            report = job.status(brief=common.brief)
        if is_abridged(report):
            failed = [job[index] for index in sorted(set(again).intersection(job.indices("failed")))]
        else:
            retried = set(again)
            failed = [result for result in report.subjobs if result.index in retried and result.state == "failed"]
    if common.as_json:
        show_json(report.as_dict())
    if failed:
        common = common._replace(as_json=False, picked=bool(picks), brief=False)
        print_and_exit(report._replace(subjobs=failed), common)
    notice(headline(name, report.state, report.counts))
    sys.exit(0 if are_complete(later) else 1)


@click.command()
@common_options
def reconcile(common: Common) -> None:
    """Settle what crashes left. Also removes this store's clusters that no live job owns."""
    logging.getLogger("pulsar_like.managers.config").disabled = True  # Nothing is about to run, locally or not.
    with common.client(recover=False) as client:
        done = client.reconcile()
    if common.as_json:
        show_json(done._asdict())
    else:
        show(f"Subjobs of dead submitters: {done.adopted} adopted, {done.not_submitted} failed as not submitted.")
        show(f"Stray procs removed: {len(done.removed)}.")
    if done.problems:
        raise ScheddError("\n".join(done.problems))


@click.command()
@click.argument("names", nargs=-1, metavar="[NAME...]")
@click.option(
    "--older-than", metavar="AGE", callback=_age, help="Every finished job submitted longer ago, such as 30d."
)
@click.option("--force", is_flag=True, help="Even if it is damaged or waited for, or its pool cannot be asked.")
@common_options
def forget(names: tuple[str, ...], older_than: float | None, force: bool, common: Common) -> None:
    """Drop finished jobs and their directories of output and logs."""
    if bool(names) == (older_than is not None):
        raise ConfigurationError("Give either the names of jobs or --older-than")
    forgotten: dict[str, bool] = {}
    status = 0
    with common.client() as client:
        # Later jobs go first, because they may be waiting for earlier ones.
        for name in dict.fromkeys(names or reversed(client.names())):
            try:
                if older_than is None or client.job(name).created < time.time() - older_than:
                    forgotten[name] = False
                    client.forget(name, force)
                    forgotten[name] = True
                    notice(f"Forgot {name}.")
            except PulsarLikeError as error:
                if not names and isinstance(error, JobNotFinished | NoSuchJob):
                    notice(f"Kept {name}. {error}")
                elif len(names) == 1:
                    raise
                else:
                    notice(f"Error: {error}")
                    status = max(status, exit_status(error))
    if common.as_json:
        documents = [{"name": name, "forgotten": done} for name, done in forgotten.items()]
        show_json(documents[0] if len(names) == 1 else documents)
    if not forgotten and not status:
        notice("No job is that old.")
    sys.exit(status)
