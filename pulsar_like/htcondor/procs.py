"""The numbered procs of a job that is a whole cluster: describing them, and judging them by their ads alone."""

from __future__ import annotations

import json
import os
from typing import Collection, Mapping, NamedTuple, Sequence

from .description import SEPARATOR, Describer, render
from .destination import Destination
from .errors import ConfigurationError
from .events import whole
from .ledger import Attempt
from .lookup import Lookup, gate, relevant
from .policy import Evidence, decide
from .quoting import quote_path
from .schedd import Ad
from .spec import JobSpec, check_job_id, normalized
from .status import FAILED, FAILURE_HOLD, FAILURE_UNKNOWN, QUEUED, JobStatus, Usage
from .summary import AD_ATTRIBUTES, EventLogSummary

# Memory retries make expressions of RequestMemory and PeriodicRelease, so such a job also carries what it was given:
# the sizes, and whether it has a periodic_release of its own.
_STEPS, _OWN_RELEASE = "PulsarLikeMemorySteps", "PulsarLikeOwnRelease"
_ATTRIBUTES = (*AD_ATTRIBUTES, "RequestMemory", "PeriodicRelease", _STEPS, _OWN_RELEASE)
NO_RECORD = JobStatus(FAILED, FAILURE_UNKNOWN, message="HTCondor has no record of it in its queue or its history.")


class Proc(NamedTuple):
    ad: Ad
    in_queue: bool

    @property
    def gated(self) -> bool:
        return gate(self.ad) is not None

    def outcome(self, destination: Destination, now: float) -> JobStatus | None:
        """How it ended, or the hold for which it is to be failed. None while it may yet run to its end."""
        ad = self.ad
        terms = {key: destination[key] for key in ("hold_rules", "hold_grace")}
        steps = [int(size) for size in str(ad.get(_STEPS)).split(",") if size.isdecimal()]
        terms["request_memory"] = steps[0] if steps else whole(ad.get("RequestMemory")) or None
        terms["retry_request_memory"] = steps[1:] or None
        if ad.get(_OWN_RELEASE if steps else "PeriodicRelease"):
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


def describe_cluster(specs: Sequence[JobSpec], base: Destination, job_id: str, tag: str, number: str) -> str:
    """The description of one cluster on hold, with a proc for each spec. Raises ConfigurationError."""
    if not isinstance(specs, Sequence) or not specs or not all(isinstance(spec, JobSpec) for spec in specs):
        raise ConfigurationError("Expected a list of JobSpec, one for each proc")
    specs = [normalized(spec, os.getcwd()) for spec in specs]
    destination = Destination(dict(base.as_dict(), htcondor_config=base.pool.config), specs[0].settings)
    if destination.pool != base.pool or destination["spool"]:
        raise ConfigurationError("A job that is a whole cluster can neither choose its own pool nor be spooled")
    describer = Describer(destination)
    shared, procs = describer.shared_commands(specs[0]), [describer.own_commands(spec) for spec in specs]
    for index, (spec, own) in enumerate(zip(specs, procs)):
        if spec.log:
            log = os.path.join(spec.log, f"{job_id}.log") if os.path.isdir(spec.log) else spec.log
            own["log"] = quote_path(log, "The event log")
        if spec.settings != specs[0].settings or describer.shared_commands(spec) != shared:
            raise ConfigurationError(f"Spec {index} differs from spec 0 in program or settings, which a cluster shares")
        if own.keys() != procs[0].keys():
            differing = ", ".join(sorted(own.keys() ^ procs[0].keys()))
            raise ConfigurationError(f"Of specs 0 and {index} only one has {differing}: give it to all or to none")
        if any(SEPARATOR in value + procs[0][key] and value != procs[0][key] for key, value in own.items()):
            raise ConfigurationError(f"Specs 0 and {index} differ in a text that holds {SEPARATOR!r}")
    ours = {f"My.{tag}": f'"{check_job_id(job_id)}"', f"My.{number}": "$(ProcId)", "hold": "true"}
    if destination.memory_steps:
        ours[f"My.{_STEPS}"] = f'"{",".join(map(str, destination.memory_steps))}"'
        ours[f"My.{_OWN_RELEASE}"] = str("periodic_release" in json.loads(destination.terms)).lower()
    return render({**shared, **ours}, procs)
