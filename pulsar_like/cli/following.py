"""The commands for jobs that exist: status, wait, cancel, retry, reconcile and forget."""

import logging
import time

import click

from ..htcondor import ConfigurationError, PulsarLikeError, ScheddError
from ..jobs import Job, Report
from .options import Common, common_options, index_option, memory_option, walltime_option
from .output import notice, show, show_json
from .reports import counts_text, headline, status_lines
from .waiting import print_and_exit, wait_with_progress

Indices = list[int] | None


def _explained(job: Job, indices: Indices) -> Report:
    """Return a job's status, in which each queued subjob's message says why it waits."""
    report = job.status(indices)
    try:
        reasons = job.why_idle(indices) if "queued" in report.counts else {}
    except PulsarLikeError as error:
        notice(f"This is what the logs say. The pool could not be asked why subjobs are queued: {error}")
        return report
    subjobs = [s._replace(message=reasons.get(s.index, "")) if s.state == "queued" else s for s in report.subjobs]
    return report._replace(subjobs=subjobs)


@click.command()
@click.argument("name", required=False)
@index_option
@common_options
def status(name: str | None, indices: Indices, common: Common) -> None:
    """Show where a job stands and why it waits, or list all jobs."""
    if name is None and indices:
        raise ConfigurationError("--index needs the NAME of a job")
    with common.client() as client:
        if name is not None:
            report = _explained(client.job(name), indices)
            if common.as_json:
                show_json(report.as_dict())
            else:
                show("\n".join(status_lines(report, common, every_subjob=bool(indices))))
        elif common.as_json:
            show_json([client.job(name).status().as_dict() for name in client.names()])
        else:
            names = client.names()
            for job in map(client.job, names):
                report, width = job.status(), min(max(map(len, names)), 40)
                created = time.strftime("%Y-%m-%d %H:%M", time.localtime(job.created))
                show(f"{job.name:<{width}}  {created}  {report.state:<10}  {counts_text(report.counts)}")
            if not names:
                notice("There are no jobs.")


@click.command()
@click.argument("name")
@index_option
@common_options
def wait(name: str, indices: Indices, common: Common) -> None:
    """Wait for a job to end. An interrupted submission is finished first."""
    with common.client(recover=False) as client:
        job = client.job(name)
        report = wait_with_progress(job, common, lambda: job.wait(indices))
    print_and_exit(report, common)


@click.command()
@click.argument("name")
@index_option
@common_options
def cancel(name: str, indices: Indices, common: Common) -> None:
    """Cancel the subjobs that have not ended. Returns once they have left the queue."""
    with common.client(recover=False) as client:
        report = client.job(name).cancel(indices)
    if common.as_json:
        show_json(report.as_dict())
    notice(headline(name, report.state, report.counts))


@click.command()
@click.argument("name")
@index_option
@memory_option
@walltime_option
@common_options
def retry(name: str, indices: Indices, memory: str | None, walltime: str | None, common: Common) -> None:
    """Send a job's failed subjobs again, as new attempts. --index can pick cancelled ones too."""
    with common.client() as client:
        job = client.job(name)
        again = job.retry(indices, memory=memory, walltime=walltime)
        if again:
            notice(f"Running {len(again):,} subjob{'s' * (len(again) > 1)} of {name} again.")
        else:
            notice("No subjob has failed." + " Pick cancelled ones with --index." * ("cancelled" in job.counts))
        report = wait_with_progress(job, common, job.wait_submitted)
    if common.as_json:
        show_json(report.as_dict())
    failed = [report.subjobs[index] for index in again if report.subjobs[index].state == "failed"]
    if failed:
        print_and_exit(report._replace(subjobs=failed), common._replace(as_json=False))
    notice(headline(name, report.state, report.counts))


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
@click.argument("name")
@click.option("--force", is_flag=True, help="Even if its pool cannot confirm that nothing of it is left in the queue.")
@common_options
def forget(name: str, force: bool, common: Common) -> None:
    """Drop a finished job and its directory of output and logs."""
    with common.client() as client:
        client.job(name).forget(force)
    if common.as_json:
        show_json({"name": name, "forgotten": True})
    notice(f"Forgot {name}.")
