"""Finds our jobs on one schedd, and acts on them. Job ids can repeat, so every constraint names the tag too."""

from __future__ import annotations

from typing import Container, Iterable, NamedTuple, Sequence

from ..core.attempt import Attempt
from ..core.errors import HistoryIncomplete, ScheddError
from ..core.holds import BARRIER_ATTRIBUTE, NEW_JOB_HOLDS, is_closed
from ..eventlog.summary import AD_ATTRIBUTES, hold_at_removal
from ..submitfile import barrier
from ..submitfile.barrier import JOB_ATTRIBUTE, TAG_ATTRIBUTE
from .base import Ad, ScheddClient
from .constraints import MOST_CHARACTERS, exactly, having_any

#: What it takes to tell whether a job is, or was until its removal, behind its start barrier.
BARRIER_ATTRIBUTES = (*barrier.ATTRIBUTES, "LastJobStatus", "LastHoldReasonCode", "NumJobStarts", "StageInFinish")
_MOST_TAGS = 2000
_MOST_UNTAGGED = 200
_ADS_PER_PART = 10_000
# History is in the order of leaving the queue, by the schedd's clock.
_HISTORY_SLACK = 3600
# HTCondor refuses a plain "false" as the end of a scan.
_NEVER = "ClusterId < 0"


class Tagging(NamedTuple):
    """The attributes that say whose a job ad is."""

    tag: str = TAG_ATTRIBUTE
    #: Holds the job id. None where a job is a whole cluster.
    job: str | None = JOB_ATTRIBUTE
    #: A constraint that all our jobs meet.
    scope: str = "true"


def never_released(ad: Ad) -> bool:
    """Whether a job was removed while it was behind its start barrier, so that it cannot have run."""
    if BARRIER_ATTRIBUTE in ad:
        return ad.get("JobStatus") == 3 and is_closed(ad) and not ad.get("NumJobStarts")
    hold = hold_at_removal(ad)
    return hold is not None and hold.code in NEW_JOB_HOLDS


class Lookup:
    """Asks one schedd about attempts and acts on them, in as few calls as it can."""

    def __init__(self, client: ScheddClient, tagging: Tagging = Tagging()) -> None:  # noqa: B008
        self.client = client
        self.tagging = tagging

    def queued(
        self, attempts: Sequence[Attempt], attributes: Sequence[str] = BARRIER_ATTRIBUTES
    ) -> dict[str, list[Ad]]:
        """Return, by job id, the ads in the queue that carry each attempt's tag, in whichever cluster."""
        found: dict[str, list[Ad]] = {}
        for part in parts(attempts):
            ads = self.client.query(self._constraint(part), self._projection(part, attributes))
            found.update(self.by_job(part, ads))
        return found

    def behind_barrier(self, attempts: Sequence[Attempt]) -> dict[str, list[Ad]]:
        """Return the same for only those jobs that cannot start until step 4 is done. They are few, as a rule."""
        if not attempts:
            return {}
        closed = f"isString({BARRIER_ATTRIBUTE}) && {BARRIER_ATTRIBUTE} =!= {barrier.OPEN} || {barrier.ON_BARRIER_HOLD}"
        ads = self.client.query(f"({closed}) && {self._constraint(attempts)}", self._projection(attempts, ()))
        return self.by_job(attempts, ads)

    def departed(
        self, attempts: Sequence[Attempt], attributes: Sequence[str], known_absent: Container[str] = ()
    ) -> dict[str, list[Ad]]:
        """Return the same from history. `known_absent` names the jobs that an earlier call did not find.

        A quick scan stops at the first job that ended before the oldest attempt began. That job may have stayed in the
        queue for long after its end, and no record says when it left. So all of history is searched for the rest.
        """
        if not attempts:
            return {}
        oldest = int(min(attempt.began for attempt in attempts)) - _HISTORY_SLACK
        # A spooled job leaves the queue when its output is fetched, which can be long after it ended.
        until = f"EnteredCurrentStatus < {oldest} && isUndefined(StageInFinish)"
        ads = self.client.history(self._constraint(attempts), self._projection(attempts, attributes), until)
        found = relevant(attempts, self.by_job(attempts, ads))
        rest = [a for a in attempts if a.job_id not in found and a.job_id not in known_absent and self._may_have_run(a)]
        if rest:
            try:
                older = self.client.history(self._constraint(rest), self._projection(rest, attributes), _NEVER)
            except HistoryIncomplete as error:
                raise HistoryIncomplete(str(error), ads + error.ads) from None
            except ScheddError as error:  # A long history can take more time than one call may.
                raise HistoryIncomplete(f"Not all of the schedd's history could be searched. {error}", ads) from None
            found.update(self.by_job(rest, older))
        return found

    def _may_have_run(self, attempt: Attempt) -> bool:
        """Only a cluster that its application has submitted by itself can run before its id is recorded."""
        return attempt.cluster is not None or self.tagging.job is None

    def find(
        self, attempts: Sequence[Attempt], attributes: Sequence[str] = AD_ATTRIBUTES, whole_history: bool = True
    ) -> dict[str, list[Ad]]:
        """Return the ads of each attempt's recorded cluster or, if it has none, of all clusters that ran or still can.

        A job is written to history before it leaves the queue, so asking the queue first leaves no gap. If the schedd
        gives only a part of its history, `whole_history` decides between HistoryIncomplete and making do with that.
        """
        found = relevant(attempts, self.queued(attempts, attributes))
        missing = [attempt for attempt in attempts if attempt.job_id not in found]
        try:
            departed = self.departed(missing, attributes)
        except HistoryIncomplete as error:
            departed = self.by_job(missing, error.ads)
            if whole_history and len(relevant(missing, departed)) < len(missing):
                raise
        return {**found, **relevant(missing, departed)}

    def act(self, action: str, attempts: Iterable[Attempt], only_if: str = "true") -> None:
        """Release or remove the recorded procs of these attempts."""
        for constraint in self.constraints(attempts):
            self.client.act(action, _both(constraint, only_if))

    def open(self, attempts: Iterable[Attempt]) -> None:
        """Open the start barrier of the recorded procs of these attempts."""
        for constraint in self.constraints(attempts):
            self.client.edit(constraint, BARRIER_ATTRIBUTE, barrier.OPEN)

    def constraints(self, attempts: Iterable[Attempt]) -> list[str]:
        """Return constraints that together match exactly these procs. One is enough for thousands of clusters."""
        return [_both(f"({text})", self.tagging.scope) for text in exactly(attempts, self.tagging.tag)]

    def _projection(self, attempts: Sequence[Attempt], attributes: Sequence[str]) -> list[str]:
        log = None if all(attempt.tag for attempt in attempts) else "UserLog"
        names = ("ClusterId", "ProcId", log, self.tagging.tag, self.tagging.job, *attributes)
        return list(dict.fromkeys(filter(None, names)))

    def _constraint(self, attempts: Sequence[Attempt]) -> str:
        """Return a constraint for all jobs with these tags. It may match others, which `by_job` drops."""
        tags = {attempt.tag for attempt in attempts if attempt.tag}
        terms = [having_any(self.tagging.tag, tags)] if tags else []
        if terms and len(terms[0]) > MOST_CHARACTERS:
            terms = [f"isString({self.tagging.tag})"]
        untagged = sorted({attempt.cluster or 0 for attempt in attempts if not attempt.tag})
        if len(untagged) > _MOST_UNTAGGED:
            terms.append(f"ClusterId >= {untagged[0]} && ClusterId <= {untagged[-1]}")
        elif untagged:
            terms.append(f"member(ClusterId, {{{','.join(map(str, untagged))}}})")
        return _both(f"({' || '.join(terms)})", self.tagging.scope)

    def by_job(self, attempts: Sequence[Attempt], ads: list[Ad]) -> dict[str, list[Ad]]:
        """Sort ads by the job that each belongs to, and drop those that belong to none of these."""
        tag, job = self.tagging.tag, self.tagging.job
        owners = {
            (a.tag, a.job_id if job else None) if a.tag else (a.log, f"{a.cluster}.{a.proc}"): a.job_id
            for a in attempts
        }
        found: dict[str, list[Ad]] = {}
        for ad in ads:
            job_id = owners.get((str(ad.get(tag)), ad.get(job) if job else None))
            job_id = job_id or owners.get((str(ad.get("UserLog")), f"{ad['ClusterId']}.{ad['ProcId']}"))
            if job_id:
                found.setdefault(job_id, []).append(ad)
        return found


def relevant(attempts: Sequence[Attempt], found: dict[str, list[Ad]]) -> dict[str, list[Ad]]:
    """Keep the ads of each attempt's recorded cluster or, if it has none, of the clusters that ran or still can."""
    kept = {}
    for attempt in attempts:
        ads = [
            ad
            for ad in found.get(attempt.job_id, ())
            if (not never_released(ad) if attempt.cluster is None else ad["ClusterId"] == attempt.cluster)
        ]
        if ads:
            kept[attempt.job_id] = ads
    return kept


def parts(attempts: Sequence[Attempt]) -> list[list[Attempt]]:
    """Divide very many attempts into parts to ask about separately, since the bindings take 2 KB for each ad.

    The attempts that share a tag stay together, because a question about one of them returns the ads of all.
    """
    by_tag: dict[str, list[Attempt]] = {}
    for attempt in attempts:
        by_tag.setdefault(attempt.tag, []).append(attempt)
    found: list[list[Attempt]] = []
    tags = 0
    for batch in by_tag.values():
        if not found or len(found[-1]) >= _ADS_PER_PART or tags >= _MOST_TAGS:
            found.append([])
            tags = 0
        found[-1] += batch
        tags += 1
    return found


def at(attempt: Attempt, ad: Ad) -> Attempt:
    """Return the attempt as if this ad's proc were its own, in order to act on that proc."""
    return attempt._replace(cluster=ad["ClusterId"], proc=ad["ProcId"])


def _both(constraint: str, condition: str) -> str:
    return constraint if condition == "true" else f"{constraint} && ({condition})"
