"""Finds the numbered procs of a job that is a whole cluster, and judges each by its ad alone."""

from __future__ import annotations

import json
from typing import Collection, Mapping, NamedTuple, Sequence

from ..core.attempt import Attempt
from ..core.destination import Destination
from ..core.errors import HistoryIncomplete
from ..core.policy import Policy, parse_terms
from ..core.status import FAILED, FAILURE_UNKNOWN, JobStatus, Usage
from ..eventlog.events import whole
from ..eventlog.summary import AD_ATTRIBUTES, EventLogSummary
from ..policy.decisions import is_counted_hold, judge_hold
from ..policy.outcomes import status_of
from ..schedd.base import Ad, ScheddClient
from ..schedd.lookup import Lookup, relevant
from ..submitfile.barrier import is_behind_barrier

# Memory retries make expressions of RequestMemory and PeriodicRelease, so such a job also carries what it was given:
# the sizes, and whether it has a periodic_release of its own.
STEPS_ATTRIBUTE, OWN_RELEASE_ATTRIBUTE = "PulsarLikeMemorySteps", "PulsarLikeOwnRelease"
# A proc's own settings are read back from these attributes of its ad.
_NUMBERS = {"request_memory": "RequestMemory", "request_disk": "RequestDisk", "success_exit_code": "JobSuccessExitCode"}
_SWITCHES = {"stream_output": "StreamOut", "stream_error": "StreamErr"}
# A cluster that has this attribute gets its procs one by one (late materialization).
_FACTORY = "JobMaterializeDigestFile"
# History is in the order of leaving the queue by the schedd's clock, which can differ from ours.
_CLOCK_SLACK = 3600
_ATTRIBUTES = (
    *(*AD_ATTRIBUTES, *_NUMBERS.values(), *_SWITCHES.values()),
    *("ShouldTransferFiles", "PeriodicRelease", _FACTORY, STEPS_ATTRIBUTE, OWN_RELEASE_ATTRIBUTE),
)
NO_RECORD = JobStatus(FAILED, FAILURE_UNKNOWN, message="HTCondor has no record of it in its queue or its history.")


class Proc(NamedTuple):
    ad: Ad
    in_queue: bool

    @property
    def behind_barrier(self) -> bool:
        return is_behind_barrier(self.ad)

    @property
    def more_may_follow(self) -> bool:
        return self.in_queue and _FACTORY in self.ad

    def outcome(self, destination: Destination, now: float) -> JobStatus | None:
        """Return how the proc ended, or the failure that its hold amounts to. Return None while it may still finish."""
        summary = EventLogSummary.from_ad(self.ad)
        if summary.ended:
            return status_of(summary, self._policy(destination))
        if not is_counted_hold(summary):
            return None
        since = min(now, self.ad.get("EnteredCurrentStatus") or now)
        status, _ = judge_hold(summary, self._policy(destination), 1, since, now, idle_reason="")
        return status if status.final else None

    def _policy(self, destination: Destination) -> Policy:
        """Combine the service's policy for holds with the settings that the proc was submitted with."""
        ad = self.ad
        terms = {key: destination[key] for key in ("hold_rules", "hold_grace")}
        terms.update({key: max(0, whole(ad.get(name)) or 0) or None for key, name in _NUMBERS.items()})
        # The code is text in the ad of a job with the launcher. Another program can submit one that no process has.
        code = str(ad.get(_NUMBERS["success_exit_code"]))
        terms["success_exit_code"] = code if code.isdecimal() and int(code) <= 255 else None
        terms.update({key: ad.get(name) is True for key, name in _SWITCHES.items()})
        terms["should_transfer_files"] = "IF_NEEDED" if ad.get("ShouldTransferFiles") == "IF_NEEDED" else None
        steps = [int(size) for size in str(ad.get(STEPS_ATTRIBUTE)).split(",") if size.isdecimal()]
        if steps:
            terms.update(request_memory=steps[0], retry_request_memory=steps[1:])
        if ad.get(OWN_RELEASE_ATTRIBUTE if steps else "PeriodicRelease"):
            terms["periodic_release"] = "true"
        elif terms["hold_grace"] is None:
            terms["hold_grace"] = 0  # These applications hold a proc as their way of ending it.
        return parse_terms(json.dumps(terms))

    def usage(self) -> Usage | None:
        """Return what the proc's latest run used, or None while that can still change."""
        ad = self.ad
        # A proc that is held or removed keeps its host until the shadow has written the last figures.
        stopped = ad.get("JobStatus") == 4 or (ad.get("JobStatus") in (3, 5) and not ad.get("RemoteHost"))
        if self.in_queue and (self.behind_barrier or not stopped):
            return None
        return EventLogSummary.from_ad(ad).usage


def find_procs(
    lookup: Lookup, attempts: Sequence[Attempt], wanted: Mapping[str, Collection[int]], number: str
) -> dict[tuple[str, int], Proc]:
    """Return the procs of recorded clusters by job id and number, which is the attribute `number` or else ProcId.

    This takes one query, and one scan of history if a wanted proc has left the queue.
    """
    procs: dict[tuple[str, int], Proc] = {}
    attempts = [attempt for attempt in attempts if attempt.cluster is not None]
    for in_queue, ask in ((True, lookup.queued), (False, lookup.departed)):
        attempts = [a for a in attempts if any((a.job_id, n) not in procs for n in wanted.get(a.job_id, ()))]
        for job_id, ads in relevant(attempts, ask(attempts, (*_ATTRIBUTES, number))).items():
            for ad in ads:
                given = str(ad.get(number))
                procs.setdefault((job_id, int(given) if given.isdecimal() else ad["ProcId"]), Proc(ad, in_queue))
    return procs


def tags_of(
    client: ScheddClient, attempts: Sequence[Attempt], tag: str, whole_history: bool = True
) -> list[tuple[Attempt, str | None]]:
    """Look up recorded clusters by their ids alone. Return those that HTCondor has, each with its attribute `tag`."""
    wanted = {attempt.cluster for attempt in attempts}

    def among(clusters: set[int | None]) -> str:
        return f"member(ClusterId, {{{','.join(map(str, clusters))}}})"

    ads = client.query(among(wanted), ["ClusterId", tag]) if wanted else []
    departed = wanted - {ad["ClusterId"] for ad in ads}
    if departed:
        until = f"EnteredCurrentStatus < {int(min(attempt.began for attempt in attempts)) - _CLOCK_SLACK}"
        try:
            ads += client.history(among(departed), ["ClusterId", tag], until)
        except HistoryIncomplete as error:
            if whole_history:
                raise
            ads += error.ads
    tags = {ad["ClusterId"]: ad[tag] if isinstance(ad.get(tag), str) else None for ad in ads}
    return [(attempt, tags[attempt.cluster]) for attempt in attempts if attempt.cluster in tags]
