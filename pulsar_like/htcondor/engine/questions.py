"""Asks one schedd about many jobs at once. This takes attempts and returns ads, and changes no job's state."""

from __future__ import annotations

from typing import Container, NamedTuple, Sequence

from ..core.attempt import Attempt
from ..core.errors import HistoryIncomplete, ScheddError
from ..core.holds import BARRIER_ATTRIBUTE, is_closed
from ..core.status import QUEUED, JobStatus
from ..eventlog.summary import AD_ATTRIBUTES
from ..schedd.base import Ad
from ..schedd.idle import why_idle
from ..schedd.lookup import Lookup, relevant
from .fetching import DISCARDED, awaits_fetching, fetch, fetch_held, is_held_with_output


class Answers(NamedTuple):
    """What the schedd has said, by job id. A job that is in none of these is one that the schedd does not know."""

    ads: dict[str, list[Ad]]
    #: What keeps each spooled job from ending, where something does.
    obstacles: dict[str, JobStatus]
    idle_reasons: dict[str, str]
    #: For each job that has left the queue and may be in a part of history that the schedd did not give, the reason.
    unanswered: dict[str, str]


def ask(
    lookup: Lookup,
    attempts: Sequence[Attempt],
    unexplained: Sequence[Attempt],
    owner: str,
    in_full: Container[str] = (),
    known_absent: Container[str] = (),
) -> Answers:
    """Get the ads of `attempts`, fetch the output of the spooled ones, and find out why the `unexplained` wait.

    A job that is still idle gets a bare ad, unless its id is among `in_full`. `known_absent` is as for `departed`.
    """
    queued = _still_idle(lookup, [attempt for attempt in attempts if attempt.job_id not in in_full])
    others = [attempt for attempt in attempts if attempt.job_id not in queued]
    queued.update(relevant(others, lookup.queued(others, AD_ATTRIBUTES)))
    missing, cut = [attempt for attempt in attempts if attempt.job_id not in queued], ""
    try:
        departed = lookup.departed(missing, AD_ATTRIBUTES, known_absent)
    except HistoryIncomplete as error:
        departed, cut = lookup.by_job(missing, error.ads), str(error)
    ads = {**queued, **relevant(missing, departed)}
    unanswered = {attempt.job_id: cut for attempt in missing if cut and attempt.job_id not in ads}

    ended = [a for a in attempts if not a.log and any(map(awaits_fetching, ads.get(a.job_id, ())))]
    obstacles = fetch(lookup, [attempt for attempt in ended if attempt.job_id in queued], owner)
    obstacles.update({attempt.job_id: DISCARDED for attempt in ended if attempt.job_id not in queued})
    # A job whose hold is on record has had its output fetched.
    newly = [attempt for attempt in attempts if not attempt.log and attempt.held_since is None]
    held = [attempt for attempt in newly if any(map(is_held_with_output, queued.get(attempt.job_id, ())))]
    obstacles.update(fetch_held(lookup, held, owner))
    try:
        reasons = why_idle(lookup, unexplained, held=True)
    except ScheddError as error:
        reasons = {attempt.job_id: f"Why is not known. {error}" for attempt in unexplained}
    return Answers(ads, obstacles, reasons, unanswered)


def _still_idle(lookup: Lookup, attempts: Sequence[Attempt]) -> dict[str, list[Ad]]:
    """Get bare ads of the jobs that are idle, as their logs say. There can be 100,000, and a full ad takes 4 KB."""
    waiting = [a for a in attempts if a.log and a.status.state == QUEUED and a.doubted_since is None]
    found = relevant(waiting, lookup.queued(waiting, ["JobStatus", BARRIER_ATTRIBUTE]))
    return {job_id: ads for job_id, ads in found.items() if ads[0].get("JobStatus") == 1 and not is_closed(ads[0])}
