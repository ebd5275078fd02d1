"""Runs some of a job's subjobs again, as new attempts."""

from collections.abc import Mapping
from typing import Any

from ..htcondor import CANCELLED, FAILED, HELD, QUEUED, SUBMITTING, Attempt, JobSpec
from ..htcondor.core.settings import overlaid
from . import updates
from .coordinator import Coordinator
from .leases import expecting_outcomes
from .open_job import Interest, OpenJob
from .recovery import write_interruptions


def retry_subjobs(
    coordinator: Coordinator, job: OpenJob, picked: list[int] | None, changed: Mapping[str, Any], force: bool
) -> list[int]:
    """Do what `Job.retry` describes, with the `changed` settings, to a job that has just been brought up to date."""
    context = job.context
    states = {FAILED, *[CANCELLED] * (picked is not None), *[SUBMITTING, QUEUED, HELD] * bool(force)}

    def notes(attempt: Attempt) -> Mapping[str, Any]:
        old = attempt.notes or {}
        return {**old, "settings": overlaid(old.get("settings", {}), changed)} if changed else old

    def choose() -> tuple[dict[int, Attempt], list[JobSpec]]:
        attempts = job.attempts(job.table.in_state(*states) if picked is None else picked)
        chosen = {index: attempt for index, attempt in attempts.items() if attempt.status.state in states}
        return chosen, [job.spec(index, attempt._replace(notes=notes(attempt))) for index, attempt in chosen.items()]

    write_interruptions(job, picked)
    chosen, specs = job.read(choose)
    again: list[int] = []
    if chosen:
        # Unusable settings are refused while the old outcomes still stand. `spec` has let the new keys pass as stored.
        job.manager.prepare([specs[0]._replace(settings=overlaid(specs[0].settings, changed)), *specs])
        coordinator.note_pool(job, changed)
    if any(not attempt.status.final for attempt in chosen.values()):
        again = updates.replace_subjobs(job, [attempt.job_id for attempt in chosen.values()], states, changed)
    elif chosen:
        leases, reopened = context.leases, []
        leases.take(job.record, "submitter")
        try:
            reopened = job.manager.reopen({a.job_id: a.status for a in chosen.values()}, notes)
        finally:
            # This write keeps a submitter or listener elsewhere from finishing without another look.
            leases.update(job.record, expecting_outcomes)
            context.cache.sync(reopened)
            job.raise_interest(Interest.RUN)
            job.sender.take_over()
        index_of = {attempt.job_id: index for index, attempt in chosen.items()}
        again = [index_of[job_id] for job_id in reopened]
    coordinator.carry_on(job, has_new_work=bool(again))
    return again
