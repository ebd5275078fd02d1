"""The commands that show a job and start nothing: status, logs and usage."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator

import click

from ..htcondor import ConfigurationError, PulsarLikeError, ScheddError, StoreError
from ..htcondor.core.values import format_duration, format_size
from ..jobs import Client, Job, JobListing, NoSuchJob, Report, ResourceUsage, Result, UsageReport
from ..jobs.results import job_state
from ..jobs.usage import cpus_used
from .options import Common, common_options, store_options
from .output import JobText, notice, show, show_json
from .reports import counts_text, headline, is_abridged, status_lines, subjob_lines, waiting_lines
from .spreadsheet import show_csv
from .subjob_selection import index_option, name_of, picked


def _explained(job: Job, indices: list[int] | None, brief: bool) -> Report:
    """Return a job's status, in which each queued subjob's message says why it waits."""
    report = job.status(indices, brief=brief)
    try:
        reasons = job.why_idle(indices) if "queued" in report.counts else {}
    except PulsarLikeError as error:
        notice(f"The pool could not be asked why subjobs are queued: {error}")
        return report
    for position, subjob in enumerate(report.subjobs):  # A second list would double the memory of a large job.
        reason = reasons.pop(subjob.index, "")
        if subjob.state == "queued":
            report.subjobs[position] = subjob._replace(message=reason)
    if is_abridged(report):  # The lines about these use no command and no path, which take most of a result's memory.
        unlisted = (subjob for subjob in map(job.__getitem__, sorted(reasons)) if subjob.state == "queued")
        report.subjobs.extend(
            s._replace(message=reasons[s.index], command=None, stdout="", stderr="") for s in unlisted
        )
        report.subjobs.sort(key=lambda subjob: subjob.index)
    return report


def _document(report: Report, as_of: float | None) -> dict[str, object]:
    return report.as_dict() if as_of is None else dict(report.as_dict(), as_of=as_of)


def _require_current(times: Iterable[float | None]) -> None:
    """Raise ScheddError if any of these results of `Job.as_of` says that what was printed may be out of date."""
    oldest = min((as_of for as_of in times if as_of is not None), default=None)
    if oldest is not None:
        when = time.strftime("%Y-%m-%d at %H:%M:%S", time.localtime(oldest))
        age = format_duration(max(1, round(time.time() - oldest)))
        raise ScheddError(f"The schedd did not answer, so this is up to {age} old. It was recorded on {when} or later.")


def _only_failed(job: Job, indices: list[int] | None = None) -> Report:
    report = job.status(indices, brief=True)
    if is_abridged(report) and (failed := job.indices("failed")):
        report = report._replace(subjobs=job.status(failed).subjobs)
    return report._replace(subjobs=[result for result in report.subjobs if result.state == "failed"])


@click.command()
@click.argument("name", required=False)
@index_option
@click.option("--failed", is_flag=True, help="Only the subjobs that have failed, or the jobs that have such.")
@click.option("--csv", "as_csv", is_flag=True, help="Print a row for each subjob, for a spreadsheet.")
@common_options
def status(name: str | None, picks: tuple[str, ...], failed: bool, as_csv: bool, common: Common) -> None:
    """Show where a job stands and why it waits, or list all jobs."""
    if name is None and picks:
        raise ConfigurationError("--index needs the NAME of a job")
    if as_csv and common.as_json:
        raise ConfigurationError("Give --csv or --json, not both")
    common = common._replace(brief=common.brief and not as_csv)
    with common.client() as client:
        if name is None:
            _list_jobs(client, failed, as_csv, common)
            return
        job = client.job(name)
        indices = picked(job, picks)
        as_of = job.as_of(indices)
        if failed:
            report = _only_failed(job, indices)
        elif as_of is None:
            report = _explained(job, indices, common.brief)
        else:
            report = job.status(indices, brief=common.brief)
    if common.as_json:
        show_json(_document(report, as_of))
    elif as_csv:
        show_csv(report.subjobs)
    else:
        show("\n".join(status_lines(report, common._replace(picked=bool(picks)), every_subjob=failed or bool(picks))))
        if not report.subjobs:
            notice("No subjob has failed.")
    _require_current([as_of])


def _list_jobs(client: Client, failed: bool, as_csv: bool, common: Common) -> None:
    """List every job that can be read, and then raise StoreError if some cannot."""
    jobs = list(client.listing())
    errors = {job.name: job.error for job in jobs if job.error}
    wanted = {job.name: job for job in jobs if job.counts and (not failed or "failed" in job.counts)}

    def reports() -> Iterator[Report]:
        for name in wanted:
            try:
                yield _only_failed(client.job(name)) if failed else client.job(name).status()
            except NoSuchJob:  # Another process has just forgotten it.
                continue
            except PulsarLikeError as error:
                errors[name] = error

    if common.as_json:
        show_json([_document(report, wanted[report.name].as_of) for report in reports() if report.subjobs])
    elif as_csv:
        show_csv(result for report in reports() for result in report.subjobs)
    elif wanted:
        width = min(max(map(len, wanted)), 40)
        show("\n".join(_listing_line(job, width) for job in wanted.values()))
    elif not errors:
        elsewhere = "For those that Pulsar, Galaxy or another host has sent, try: pulsar-like queue"
        notice("No job has failed." if jobs else f"There are no jobs. {elsewhere}")
    if errors:
        raise StoreError("\n".join(f"The job {name!r} is not listed: {error}" for name, error in errors.items()))
    _require_current(job.as_of for job in jobs)


def _listing_line(job: JobListing, width: int) -> str:
    created, counts = time.strftime("%Y-%m-%d %H:%M", time.localtime(job.created)), job.counts or {}
    after = f", after {', '.join(job.after)}" if job_state(counts) == "waiting" else ""
    return f"{job.name:<{width}}  {created}  {job_state(counts):<10}  {counts_text(counts)}{after}"


@click.command()
@click.argument("name")
@index_option
@click.option("--stderr", is_flag=True, help="Print stderr instead of stdout.")
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the subjobs have ended.")
@store_options
def logs(name: str, picks: tuple[str, ...], stderr: bool, follow: bool, common: Common) -> None:
    """Print what a job's subjobs have printed, also while they run."""
    with common.client() as client:
        job = client.job(name)
        indices = picked(job, picks)
        as_of = None if follow else job.as_of(indices)
        if follow:
            for line in waiting_lines(job.status(indices, brief=True), common):
                notice(line)
        several, shown = len(indices or job) > 1, None
        with JobText(sys.stdout) as out:
            for subjob, data in job.logs(indices, stderr=stderr, follow=follow):
                if several and shown != subjob.index:
                    out.heading(f"==> {name_of(subjob)} <==")
                out.write(data)
                shown = subjob.index
        if shown is None:
            report, stream = job.status(indices, brief=True), "stderr" if stderr else "stdout"
            notice(f"{headline(name, report.state, report.counts)}. There is nothing on {stream}.")
    _require_current([as_of])


@click.command()
@click.argument("name")
@index_option
@common_options
def usage(name: str, picks: tuple[str, ...], common: Common) -> None:
    """Compare a job's requests with its use, and suggest better ones."""
    with common.client() as client:
        job = client.job(name)
        report = job.usage(picked(job, picks))
    if common.as_json:
        show_json(report.as_dict())
    else:
        show("\n".join(_usage_lines(report, every_subjob=bool(picks))))


def _cpus(amount: float) -> str:
    return f"{amount:.3g}"


def _usage_lines(report: UsageReport, every_subjob: bool) -> Iterator[str]:
    resources: dict[str, tuple[ResourceUsage, Callable[[float], str]]] = {
        "cpus": (report.cpus, _cpus),
        "memory": (report.memory_mib, format_size),
        "disk": (report.disk_mib, format_size),
        "walltime": (report.walltime_seconds, format_duration),
    }
    measured = max(resource.measured for resource, _ in resources.values())
    yield f"{report.name}: {measured:,} of {len(report.subjobs):,} subjobs measured"
    yield f"{'':<10}{'requested':<12}{'median':<12}{'peak':<12}{'suggested':<12}peak in subjob"
    by_index = {subjob.index: subjob for subjob in report.subjobs}
    for word, (resource, text) in resources.items():
        amounts = (resource.requested, resource.median, resource.peak, resource.suggested)
        where = "" if resource.peak_index is None else name_of(by_index[resource.peak_index])
        yield f"{word:<10}{''.join(f'{_amount(amount, text):<11} ' for amount in amounts)}{where}".rstrip()
    if every_subjob:
        yield ""
        yield from subjob_lines(report.subjobs, _used_of_requested)
    yield ""
    for word, (resource, _) in resources.items():
        if resource.at_limit:
            yield f"{resource.at_limit:,} hit the {word} limit, so the suggestion is a guess: over twice that."
    options = [f"--{word} {_option(word, r.suggested)}" for word, (r, _) in resources.items() if r.suggested]
    yield f"Suggested: {' '.join(options)}" if options else "There is no suggestion until a subjob is complete."
    if report.memory_mib.suggested and (report.walltime_seconds.peak or 0) < 300:
        yield "A pool measures memory only every few minutes, so the peak of a short run can be higher than this."


def _amount(amount: float | None, text: Callable[[float], str]) -> str:
    return "-" if amount is None else text(amount)


def _option(word: str, amount: int) -> str:
    """Write a request as the value of its option."""
    if word in ("memory", "disk"):
        return f"{amount}M" if amount % 1024 else f"{amount // 1024}G"
    return format_duration(amount).replace(" ", "") if word == "walltime" else str(amount)


def _used_of_requested(subjob: Result) -> str:
    used, requested = subjob.usage, subjob.requested
    figures = (
        ("cpus", cpus_used(subjob), requested.cpus, _cpus),
        ("memory", used.peak_memory_mib or None, requested.memory_mib, format_size),
        ("disk", used.peak_disk_mib, requested.disk_mib, format_size),
        ("walltime", used.wall_seconds, requested.walltime_seconds, format_duration),
    )
    return ", ".join(
        f"{word} {_amount(amount, text)}" + (f" of {text(limit)}" if limit else "")
        for word, amount, limit, text in figures
    )
