"""The protocol for an application whose job is a whole cluster, which is tagged with the job's id.

The application may submit such a cluster itself, with no start barrier, so it can run before it is recorded. Its id is
then worth having even after the job has ended, and an ended attempt takes one for as long as it owes a removal. An
attempt that is settled without an id has been given up, and never gets one. A job's schedd is recorded with its id.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import re
from concurrent.futures import Future
from typing import Callable, Collection, Mapping, NamedTuple, Sequence, cast

from ..core.attempt import Attempt
from ..core.destination import Destination, ScheddRoute
from ..core.errors import ConfigurationError, PulsarLikeError, ScheddError
from ..core.quoting import quote_string
from ..core.retrying import SYSTEM_TIMER
from ..core.spec import JobSpec
from ..core.status import CANCELLED, COMPLETE, JobStatus
from ..engine.observer import ObservedClient, Observer
from ..engine.placement import Placement
from ..engine.submit_once import SubmitOnce, wants_id
from ..engine.worker import ScheddWorkers
from ..ledger.base import Ledger, load, update
from ..schedd.base import REMOVE, Ad, ScheddClient
from ..schedd.clients import Clients
from ..schedd.lookup import BARRIER_ATTRIBUTES, Lookup, Tagging, at
from .cluster_description import describe_cluster
from .procs import Proc, find_procs, tags_of
from .reporting import ReportingLookup

log = logging.getLogger(__name__)
_KEYWORDS = ("true", "false", "undefined", "error", "is", "isnt", "my", "target", "parent")
#: How long the recording of an id waits to learn the name of the schedd.
NAME_PATIENCE_SECONDS = 2.0


class FoundProcs(NamedTuple):
    #: The procs, by job id and number. One that is neither here nor in doubt is one that HTCondor has no record of.
    procs: dict[tuple[str, int], Proc]
    #: For each job about whose procs nothing may be concluded, the reason.
    doubts: dict[str, str]


class Clusters:
    """Submits, finds and removes the clusters of one application, on the schedds of a destination.

    The attribute `tag` holds a job's id, and `number` a proc's number within the job. Only the clusters of `owner`
    are adopted or taken for strays; by default that is the account which the schedd takes us for. `report` is called
    with a sentence for each change to a queue, which with `dry_run` is not made. `observer` gets the schedds' calls.
    """

    def __init__(
        self,
        ledger: Ledger,
        destination: Destination,
        *,
        tag: str,
        number: str,
        owner: str | None = None,
        report: Callable[[str], None] = log.info,
        dry_run: bool = False,
        observer: Observer | None = None,
    ) -> None:
        self._ledger, self._destination, self._report, self._dry_run = ledger, destination, report, dry_run
        self._tag, self._number = _attribute(tag), _attribute(number)
        self._scope = functools.lru_cache(maxsize=None)(lambda route: _owned_by(owner or self._clients[route].owner()))
        self._clients, self._observer = Clients(), observer
        #: For each schedd's name that has been learned, the pool of the destination that leads to it.
        self._routes: dict[str, ScheddRoute] = {}
        self._workers = ScheddWorkers(SYSTEM_TIMER)
        self._placement = Placement(self._client, lambda route: f"The {route.label}", self._workers)
        #: The latest question for the schedd's name, and the time after which nobody waits for its answer.
        self._naming: tuple[Future[str | None], float] | None = None

    @staticmethod
    def check_tag(job_id: str) -> None:
        """Raise ConfigurationError if a job's id cannot be looked up as a tag."""
        quote_string(job_id)

    @staticmethod
    def wants_id(attempt: Attempt) -> bool:
        """Whether a cluster can still be recorded for this job."""
        return wants_id(attempt, whole_cluster=True)

    def _client(self, route: ScheddRoute) -> ScheddClient:
        client, schedd = self._clients[route], route.name or route.schedd or route.collector or route.config
        observed = self._observer and ObservedClient(client, schedd, self._observer, SYSTEM_TIMER)
        return cast(ScheddClient, observed or client)

    def _steps(self, route: ScheddRoute, by_tag_alone: bool = False, patience: float = 0) -> SubmitOnce:
        # Id and tag together identify a recorded cluster, so a mistaken `owner` cannot make it seem gone.
        tagging = Tagging(self._tag, None, self._scope(route._replace(name=None)) if by_tag_alone else "true")
        lookup = ReportingLookup(self._client(route), tagging, self._report, self._dry_run)
        return SubmitOnce(self._ledger, lookup, patience, schedd=route.name or "")

    def _named(self, route: ScheddRoute) -> ScheddRoute:
        name = self._client(route).name()
        self._routes[name] = route
        return route._replace(name=name)

    def _learn_routes(self, attempts: Sequence[Attempt]) -> None:
        routes, names = self._destination.routes, {attempt.schedd for attempt in attempts} - {""}
        for route in routes:
            if len(routes) > 1 and names - self._routes.keys():
                with contextlib.suppress(ScheddError):
                    self._named(route)

    def _by_schedd(self, attempts: Sequence[Attempt]) -> dict[ScheddRoute, list[Attempt]]:
        """Group jobs by the schedd to ask. A job that has none on record could be on any of ours."""
        self._learn_routes(attempts)
        routes = self._destination.routes
        groups: dict[ScheddRoute, list[Attempt]] = {}
        for attempt in attempts:
            name = attempt.schedd
            for route in [self._routes.get(name, routes[0])._replace(name=name)] if name else routes:
                groups.setdefault(route, []).append(attempt)
        return groups

    def submit(self, attempt: Attempt, specs: Sequence[JobSpec]) -> Attempt:
        """Submit a job as one cluster behind a start barrier, unless an earlier call has. Raises SubmitRejected."""
        submission = describe_cluster(specs, self._destination, attempt.job_id, self._tag, self._number)
        if self._dry_run:
            raise ConfigurationError("Nothing can be submitted in a dry run")
        routes, patience = list(self._destination.routes), self._destination.patience
        if len(routes) > 1 and attempt.unrecorded:
            with contextlib.suppress(ScheddError):
                best, answering = self._placement.choose(routes, len(specs)), self._placement.answering(routes)
                routes.sort(key=lambda route: (route != best, route not in answering))
                # What an earlier call may have left on a schedd that does not answer cannot start, and is swept later.
                [attempt] = self._resolve([attempt], answering)
        for route in routes:
            if not attempt.unrecorded:
                break
            waits = patience if route is routes[-1] else 0
            try:
                waiting = self._steps(route, patience=waits)
                named = waiting.retry_schedd(functools.partial(self._named, route), [attempt])
                waiting.retry_schedd(functools.partial(self._scope, route), [attempt])
                [attempt] = self._steps(named, True, waits).send([attempt], submission, fresh=False)
                break
            except ScheddError as error:
                if route is routes[-1]:
                    raise
                self._placement.pass_over(routes, route)
                log.warning("Job %s will go to another schedd than the %s. %s", attempt.job_id, route.label, error)
        # An earlier sender may have died between recording the cluster and opening it.
        self._steps(routes[0], patience=patience).retry_schedd(lambda: self.open([attempt]), [attempt])
        return attempt

    def open(self, attempts: Sequence[Attempt]) -> None:
        """Open the start barriers of these recorded clusters, where they are closed."""
        for route, group in self._by_schedd(attempts).items():
            self._steps(route).open_barriers(group)

    def resolve(self, attempts: Sequence[Attempt]) -> list[Attempt]:
        """Look up the jobs that have no id, record what the schedds have, and remove the clusters that lost.

        Raises ScheddError if a job was not found and some schedd gave no answer.
        """
        return self._resolve(attempts, self._destination.routes)

    def _resolve(self, attempts: Sequence[Attempt], routes: Sequence[ScheddRoute]) -> list[Attempt]:
        current, errors = {attempt.job_id: attempt for attempt in attempts}, []
        for route in routes:
            wanted = list(filter(self.wants_id, current.values()))
            try:
                steps = self._steps(self._named(route), by_tag_alone=True) if wanted else self._steps(route)
                wanted, seen = steps.find_and_record(wanted, whole_history=True)
            except ScheddError as error:
                errors.append(error)
                continue
            current.update((attempt.job_id, attempt) for attempt in wanted)
            try:
                steps.open_barriers(wanted, seen)
            except ScheddError as error:
                log.warning("A recorded cluster cannot start until the next look at its procs. %s", error)
            _discard(steps, self._strays([(a, ad) for a in wanted for ad in seen.get(a.job_id, ())], route))
        if errors and any(map(self.wants_id, current.values())):
            raise errors[0]
        return list(current.values())

    def claim(self, attempt: Attempt, cluster: int, schedd: str | None = None) -> Attempt:
        """Record a cluster that the application has submitted, and remove it if it loses. No outage prevents that."""
        routes = self._destination.routes
        if not schedd and len(routes) == 1 and self.wants_id(attempt):
            schedd = self._name_if_prompt(routes[0])
        steps = self._steps(routes[0]._replace(name=schedd or None))
        [stored] = steps.record([attempt], {attempt.job_id: (cluster, None)})
        is_elsewhere = len(routes) > 1 and bool(schedd) and stored.schedd not in ("", schedd)
        if stored.tag and _is_unwanted(stored, {"ClusterId": cluster}, is_elsewhere):
            for route, losers in self._by_schedd([stored._replace(cluster=cluster, schedd=schedd or "")]).items():
                _discard(self._steps(route), losers)
        return stored

    def _name_if_prompt(self, route: ScheddRoute) -> str | None:
        """Have the schedd's worker ask for its name, so that a stalled schedd delays nobody for long."""
        if not self._naming or self._naming[0].done():
            asked = self._workers.task(route.identity, self._name_of, route, str).request(urgent=True)
            self._naming = asked, SYSTEM_TIMER.monotonic() + NAME_PATIENCE_SECONDS
        asked, deadline = self._naming
        self._workers.wait([asked], deadline - SYSTEM_TIMER.monotonic())
        return asked.result() if asked.done() and not asked.exception() else None

    def _name_of(self, route: ScheddRoute) -> str | None:
        with contextlib.suppress(PulsarLikeError):
            return self._clients[route].name()
        return None

    def doubts(self, unfound: Sequence[Attempt], recorded: Sequence[Attempt]) -> dict[str, str]:
        """Say why "not found" proves nothing about these jobs, if so. `recorded` are recent jobs that have ids."""
        tags = [
            (attempt, tag)
            for route, group in self._by_schedd(recorded).items()
            if self._is_listed(route)
            for attempt, tag in tags_of(self._client(route), group, self._tag, whole_history=False)
        ]
        if tags and not any(tag == attempt.tag for attempt, tag in tags):
            reason = f"No cluster on record has its job's id in {self._tag}: check tag_attribute."
            return dict.fromkeys((attempt.job_id for attempt in unfound), reason)
        doubts = {}
        for route in self._destination.routes:
            of_others = Lookup(self._client(route), Tagging(self._tag, None, f"!({self._scope(route)})"))
            for job_id, (ad, *_) in of_others.find(unfound, (*BARRIER_ATTRIBUTES, "Owner")).items():
                doubts[job_id] = f"Its cluster {ad['ClusterId']} belongs to {ad.get('Owner')}: check owner."
        return doubts

    def abandon(self, attempts: Sequence[Attempt], outcome: JobStatus) -> list[Attempt]:
        """Give up those of the jobs that still have no id. One that has ended keeps its state."""

        def change(attempt: Attempt) -> Attempt:
            if not self.wants_id(attempt):
                return attempt
            status = outcome._replace(state=attempt.status.state) if attempt.status.final else outcome
            return attempt._replace(status=status, removal_owed=False)

        return update(self._ledger, attempts, change)

    def procs(self, attempts: Sequence[Attempt], wanted: Mapping[str, Collection[int]]) -> FoundProcs:
        """Find the procs of these recorded jobs that have the `wanted` numbers. Raises if no schedd answers at all."""
        found, errors = FoundProcs({}, {}), []
        groups = self._by_schedd([a for a in attempts if a.cluster is not None and wanted.get(a.job_id)])
        for route, group in groups.items():
            lookup = self._steps(route).lookup
            try:
                for _ in range(2):  # One empty answer is no proof that a proc is gone.
                    missing = {
                        a.job_id: [n for n in wanted[a.job_id] if (a.job_id, n) not in found.procs] for a in group
                    }
                    for key, proc in find_procs(lookup, group, missing, self._number).items():
                        found.procs.setdefault(key, proc)
                seen = {job_id for job_id, _ in found.procs}
                unseen = [attempt for attempt in group if attempt.job_id not in seen]
                for job, tag in tags_of(lookup.client, unseen, self._tag):
                    if tag is None:  # A cluster with another job's tag got the same id after a reset.
                        found.doubts[job.job_id] = f"Its cluster {job.cluster} has no {self._tag}: check tag_attribute."
            except ScheddError as error:
                errors.append(error)
                found.doubts.update(dict.fromkeys((attempt.job_id for attempt in group), str(error)))
        if errors and len(errors) == len(groups) and any(self._is_listed(route) for route in groups):
            raise errors[0]
        return found

    def _is_listed(self, route: ScheddRoute) -> bool:
        """Whether a schedd is one of the destination's, rather than one that only a job's record still names."""
        try:
            return route.name in (None, *(self._clients[ours].name() for ours in self._destination.routes))
        except ScheddError:
            return True

    def remove(self, procs: Sequence[tuple[Attempt, Proc]]) -> None:
        """Remove these procs of these jobs, if they are still in the queue."""
        for route, group in self._by_schedd([at(job, proc.ad) for job, proc in procs if proc.in_queue]).items():
            self._steps(route).lookup.act(REMOVE, group)

    def sweep(self) -> list[str]:
        """Remove duplicates and the clusters of jobs that were given up or cancelled, and return the procs' ids.

        A tag that the ledger does not know is left alone, because another installation may use the same attribute.
        """
        removed, errors = [], []
        for route in self._destination.routes:
            try:
                removed += self._sweep(route)
            except ScheddError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return removed

    def _strays(self, procs: Sequence[tuple[Attempt, Ad]], route: ScheddRoute) -> list[Attempt]:
        """Pick the unwanted among a pool's procs. A recorded name that leads to no pool may be this one's old name."""
        self._learn_routes([job for job, _ in procs])
        return [at(job, ad) for job, ad in procs if _is_unwanted(job, ad, self._routes.get(job.schedd, route) != route)]

    def _sweep(self, route: ScheddRoute) -> list[str]:
        tag, steps = self._tag, self._steps(route, by_tag_alone=True)
        live = f"isString({tag}) && ({steps.lookup.tagging.scope}) && JobStatus != 3 && JobStatus != 4"
        ads = steps.lookup.client.query(live, ["ClusterId", "ProcId", "JobStatus", tag])
        ads = [ad for ad in ads if isinstance(ad.get(tag), str)]
        jobs = {job.tag: job for job in load(self._ledger, sorted({ad[tag] for ad in ads})) if job.tag}
        strays = self._strays([(jobs[ad[tag]], ad) for ad in ads if ad[tag] in jobs], route)
        steps.lookup.act(REMOVE, strays)
        return [f"{stray.cluster}.{stray.proc}" for stray in strays]

    def close(self) -> None:
        self._workers.stop()
        self._clients.close()


def _attribute(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or name.lower() in _KEYWORDS:
        raise ConfigurationError(f"{name!r} is not the name of a job attribute")
    return name


def _owned_by(owner: str) -> str:
    return f"Owner =?= {quote_string(owner)}" if owner else "true"


def _discard(steps: SubmitOnce, losers: Sequence[Attempt]) -> None:
    """Remove clusters if the schedd answers. The ledger has its answer, which an outage must not hide."""
    try:
        steps.lookup.act(REMOVE, losers)
    except ScheddError as error:
        log.warning("An unwanted cluster is still in the queue, until the next sweep. %s", error)


def _is_unwanted(attempt: Attempt, ad: Ad, is_elsewhere: bool) -> bool:
    """Say whether nobody can want a proc. An application may rerun a failed job by releasing its held procs.

    `is_elsewhere` says that the proc is on another schedd than the recorded one, which can give out the same ids.
    """
    if ad.get("JobStatus") in (3, 4):
        return False
    given_up = attempt.settled and attempt.status.state != COMPLETE
    is_duplicate = attempt.cluster is not None and (is_elsewhere or attempt.cluster != ad["ClusterId"])
    return given_up or attempt.status.state == CANCELLED or is_duplicate
