"""Asks one schedd about many jobs at once. This takes attempts and returns answers, and changes no job's state."""

from __future__ import annotations

from typing import Container, NamedTuple, Sequence

from ..core.attempt import Attempt
from ..core.errors import ConfigurationError, HistoryIncomplete, ScheddError, needs_part
from ..core.holds import BARRIER_ATTRIBUTE, is_closed
from ..core.status import QUEUED, JobStatus
from ..eventlog.summary import AD_ATTRIBUTES, EventLogSummary
from ..schedd.base import Ad
from ..schedd.lookup import Lookup, relevant
from .fetching import DISCARDED, awaits_fetching, fetch, fetch_held, is_held_with_output


class Answer(NamedTuple):
    """What the schedd has said about one job."""

    asked_at: float
    #: The summary of the job's ad. It is None if the schedd does not know the job.
    summary: EventLogSummary | None
    #: What keeps a spooled job from ending, if something does.
    obstacle: JobStatus | None = None
    #: The output of the spooled job has been fetched in this round.
    fetched: bool = False
    idle_reason: str | None = None
    #: The job has left the queue, and may be in a part of history that the schedd did not give, for this reason.
    history_problem: str = ""


class Questions(NamedTuple):
    """The jobs to ask about, and the ids of those for which more or less than usual is wanted."""

    attempts: Sequence[Attempt]
    #: These need their full ad even if they are idle, and these need the reason for which they wait.
    in_full: Container[str]
    unexplained: Container[str]
    #: An earlier search of all history did not find these.
    known_absent: Container[str]


def ask(lookup: Lookup, questions: Questions, owner: str, now: float) -> tuple[dict[str, Answer], dict[str, list[Ad]]]:
    """Return an answer for each job, and the ads of those that are not simply idle. Spooled output is fetched."""
    idle = _still_idle(lookup, [attempt for attempt in questions.attempts if attempt.job_id not in questions.in_full])
    attempts = [attempt for attempt in questions.attempts if attempt.job_id not in idle]
    queued = relevant(attempts, lookup.queued(attempts, AD_ATTRIBUTES))
    missing, history_problem = [attempt for attempt in attempts if attempt.job_id not in queued], ""
    try:
        departed = lookup.departed(missing, AD_ATTRIBUTES, questions.known_absent)
    except HistoryIncomplete as error:
        departed, history_problem = lookup.by_job(missing, error.ads), str(error)
    ads = {**queued, **relevant(missing, departed)}

    ended = [a for a in attempts if not a.log and any(map(awaits_fetching, ads.get(a.job_id, ())))]
    obstacles = fetch(lookup, [attempt for attempt in ended if attempt.job_id in queued], owner)
    obstacles.update({attempt.job_id: DISCARDED for attempt in ended if attempt.job_id not in queued})
    fetched = {attempt.job_id for attempt in ended} - obstacles.keys()
    # A job whose hold is on record has had its output fetched.
    newly = [attempt for attempt in attempts if not attempt.log and attempt.held_since is None]
    held = [attempt for attempt in newly if any(map(is_held_with_output, queued.get(attempt.job_id, ())))]
    obstacles.update(fetch_held(lookup, held, owner))
    reasons = _idle_reasons(lookup, [attempt for attempt in attempts if attempt.job_id in questions.unexplained])

    def answer(job_id: str) -> Answer:
        if job_id not in ads:
            return Answer(now, None, history_problem=history_problem)
        ad = dict(ads[job_id][0], JobStatus=2) if job_id in obstacles else ads[job_id][0]
        return Answer(now, EventLogSummary.from_ad(ad), obstacles.get(job_id), job_id in fetched, reasons.get(job_id))

    answers = dict.fromkeys(idle, Answer(now, EventLogSummary(0, 0)))
    return {**answers, **{attempt.job_id: answer(attempt.job_id) for attempt in attempts}}, ads


def _idle_reasons(lookup: Lookup, attempts: Sequence[Attempt]) -> dict[str, str]:
    try:
        with needs_part("idle", "Finding that out"):
            from ..schedd.idle import why_idle
        return why_idle(lookup, attempts, held=True)
    except (ScheddError, ConfigurationError) as error:
        return {attempt.job_id: f"Why is not known. {error}" for attempt in attempts}


def _still_idle(lookup: Lookup, attempts: Sequence[Attempt]) -> set[str]:
    """Find by bare ads the jobs that are idle, as their logs say. There can be 100,000, and a full ad takes 4 KB."""
    waiting = [a for a in attempts if a.log and a.status.state == QUEUED and a.doubted_since is None]
    found = relevant(waiting, lookup.queued(waiting, ["JobStatus", BARRIER_ATTRIBUTE]))
    return {job_id for job_id, ads in found.items() if ads[0].get("JobStatus") == 1 and not is_closed(ads[0])}
