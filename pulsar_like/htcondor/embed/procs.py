"""The numbered procs of a job that is a whole cluster: describing them, and judging them by their ads alone."""

from __future__ import annotations

import json
from typing import Collection, Mapping, NamedTuple, Sequence

from ..core.attempt import Attempt
from ..core.destination import Destination
from ..core.status import FAILED, FAILURE_HOLD, FAILURE_UNKNOWN, QUEUED, JobStatus, Usage
from ..eventlog.events import whole
from ..eventlog.summary import AD_ATTRIBUTES, EventLogSummary
from ..policy.decisions import Evidence, decide
from ..schedd.base import Ad
from ..schedd.lookup import Lookup, relevant
from ..submitfile.barrier import is_behind_barrier

# Memory retries make expressions of RequestMemory and PeriodicRelease, so such a job also carries what it was given:
# the sizes, and whether it has a periodic_release of its own.
STEPS_ATTRIBUTE, OWN_RELEASE_ATTRIBUTE = "PulsarLikeMemorySteps", "PulsarLikeOwnRelease"
_ATTRIBUTES = (*AD_ATTRIBUTES, "RequestMemory", "PeriodicRelease", STEPS_ATTRIBUTE, OWN_RELEASE_ATTRIBUTE)
NO_RECORD = JobStatus(FAILED, FAILURE_UNKNOWN, message="HTCondor has no record of it in its queue or its history.")


class Proc(NamedTuple):
    ad: Ad
    in_queue: bool

    @property
    def gated(self) -> bool:
        return is_behind_barrier(self.ad)

    def outcome(self, destination: Destination, now: float) -> JobStatus | None:
        """How it ended, or the hold for which it is to be failed. None while it may yet run to its end."""
        ad = self.ad
        terms = {key: destination[key] for key in ("hold_rules", "hold_grace")}
        steps = [int(size) for size in str(ad.get(STEPS_ATTRIBUTE)).split(",") if size.isdecimal()]
        terms["request_memory"] = steps[0] if steps else whole(ad.get("RequestMemory")) or None
        terms["retry_request_memory"] = steps[1:] or None
        if ad.get(OWN_RELEASE_ATTRIBUTE if steps else "PeriodicRelease"):
            terms["periodic_release"] = "true"
        elif terms["hold_grace"] is None:
            terms["hold_grace"] = 0  # These applications hold a proc as their way of ending it.
        since = min(now, ad.get("EnteredCurrentStatus") or now)
        attempt = Attempt("", 0, JobStatus(QUEUED), terms=json.dumps(terms), holds=1, held_since=since)
        status = decide(attempt, Evidence(EventLogSummary.from_ad(ad), True, idle_reason=""), now).attempt.status
        # on_exit_hold leaves the exit code nowhere but in the ad.
        code = None if ad.get("ExitBySignal") else whole(ad.get("ExitCode"))
        if status.failure == FAILURE_HOLD and code:
            status = status._replace(exit_code=code, message=f"{status.message} It had exited with code {code}.")
        return status if status.final else None

    def usage(self) -> Usage | None:
        """What its latest run used. None while that can still change."""
        ad = self.ad
        # A proc that is held or removed keeps its host until the shadow has written the last figures.
        stopped = ad.get("JobStatus") == 4 or (ad.get("JobStatus") in (3, 5) and not ad.get("RemoteHost"))
        if self.in_queue and (self.gated or not stopped):
            return None
        return EventLogSummary.from_ad(ad).usage


def find_procs(
    lookup: Lookup, attempts: Sequence[Attempt], wanted: Mapping[str, Collection[int]], number: str
) -> dict[tuple[str, int], Proc]:
    """The procs of recorded clusters by job id and number: the attribute `number`, or else ProcId.

    One query, and one scan of history if a wanted proc has left the queue.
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
