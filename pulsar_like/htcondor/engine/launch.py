"""Launching many jobs: recording the intent for each batch, sending it, and isolating the jobs that are refused."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from typing import Hashable, Mapping, Sequence

from ..core.attempt import INTENDED, INTERRUPTED, LIVE, NOT_SUBMITTED, Attempt
from ..core.destination import Destination, ScheddRoute, terms_on
from ..core.errors import (
    ConfigurationError,
    DescriptionRejected,
    ScheddError,
    ScheddFull,
    ScheddUnreachable,
    SubmitRejected,
)
from ..core.retrying import Backoff
from ..core.spec import JobSpec, current_directory, normalized
from ..core.status import FAILED, FAILURE_SUBMIT, JobStatus
from ..ledger.base import MemoryLedger, give_up, load, update
from ..submitfile.barrier import needs_hold
from ..submitfile.checks import refusal
from .batching import Batcher, Member, describe_batch
from .removals import RemovalQueue
from .schedds import Schedds
from .submit_once import Submission, by_route, new_tag, route_of

log = logging.getLogger(__name__)

#: Larger clusters save nothing more, and hold the schedd up for longer.
BATCH_SIZE = 1000
# Where other schedds wait for their batches, a recorded cluster's schedd gets only this many seconds to come back.
_OPENING_PATIENCE = 5.0


class Launch:
    """Takes the jobs of one call from their specs to recorded clusters. `attempts` always has their latest state.

    Without `keep_going`, the jobs after the first one that is refused fail as not submitted. An outage is waited out
    for the destination's `outage_grace`, but no longer than `most_patience` seconds. What a job may have left behind
    when it moved to another schedd is removed through `strays`.
    """

    def __init__(
        self, schedds: Schedds, batcher: Batcher, strays: RemovalQueue, keep_going: bool, most_patience: float
    ) -> None:
        self.attempts: dict[str, Attempt] = {}
        #: The tags of the clusters that this launch has taken through all four steps.
        self.opened: list[str] = []
        self._schedds, self._batcher, self._strays = schedds, batcher, strays
        self._ledger, self._now = schedds.ledger, schedds.timer.now()
        self._members: dict[str, Member] = {}
        self._keep_going, self._most_patience = keep_going, most_patience
        self._refused_tags: set[str] = set()
        self._stopped = False

    def _keep(self, attempts: Sequence[Attempt]) -> Sequence[Attempt]:
        self.attempts.update((attempt.job_id, attempt) for attempt in attempts)
        return attempts

    def run(self, specs: Mapping[str, JobSpec], attempts: Sequence[Attempt]) -> None:
        unsent = [attempt for attempt in self._keep(attempts) if attempt.unrecorded]
        cwd = current_directory() if any(not os.path.isabs(spec.cwd or "") for spec in specs.values()) else "/"
        batches: dict[Hashable, list[Attempt]] = {}
        refused: dict[JobStatus, list[Attempt]] = {}
        previous, run = None, 0
        for attempt in unsent:
            try:
                member = self._batcher.describe(attempt.job_id, normalized(specs[attempt.job_id], cwd))
            except ConfigurationError as error:
                refused.setdefault(refusal(error), []).append(attempt)
                if self._keep_going:
                    continue
                break
            self._members[attempt.job_id], key = member, (member.key, attempt.tag)
            # Stopping at the first failure means that no job may overtake another.
            previous, run = key, run + (not self._keep_going and key != previous)
            batches.setdefault((key, run), []).append(attempt)
        for batch in batches.values():
            for start in range(0, len(batch), BATCH_SIZE):
                self._send(batch[start : start + BATCH_SIZE])
        for outcome, group in refused.items():
            self._fail(group, outcome)
        if self._stopped:
            self._fail([self.attempts[attempt.job_id] for attempt in unsent], NOT_SUBMITTED)

    def _fail(self, attempts: Sequence[Attempt], outcome: JobStatus) -> None:
        """Fail the jobs that are not in the queue. An earlier submitter may have sent some, and those are adopted."""
        for route, group in by_route(attempt for attempt in attempts if attempt.phase == INTENDED).items():
            steps = self._schedds.steps(route, min(group[0].policy.patience, self._most_patience))
            self._keep(steps.retry_schedd(functools.partial(steps.resolve, group), group))
        self._give_up([self.attempts[attempt.job_id] for attempt in attempts], outcome)

    def _give_up(self, attempts: Sequence[Attempt], outcome: JobStatus) -> None:
        self._keep(give_up(self._ledger, [attempt for attempt in attempts if attempt.unrecorded], outcome))
        self._stopped = not self._keep_going

    def _send(self, batch: Sequence[Attempt]) -> None:
        """Send a batch, in halves if it is refused, and to another schedd if its own fails to take it."""
        destination = self._members[batch[0].job_id].destination
        patience, several = min(destination.patience, self._most_patience), len(destination.routes) > 1
        backoff = Backoff(patience, self._schedds.stopping, self._schedds.timer)
        # A batch that is intended for a schedd which has since been taken off the list goes to one that is on it.
        drained = bool(batch[0].schedd) and not any(map(route_of(batch[0]).is_reached_like, destination.routes))
        if drained:
            batch = self._adopt_if_possible(batch)
        # Each entry is a part of the batch, and whether it needs a new tag.
        pending = [(batch, drained or not batch[0].tag)] if batch else []
        failures_in_a_row = 0
        while pending and not self._stopped:
            part, new = pending.pop()
            route = destination.route if new else route_of(part[0])._replace(name=None)
            try:
                if several and new:
                    route = self._choose(destination, part)
                halves = self._send_part(part, route if new else None, 0 if several else patience)
                pending += [(half, True) for half in reversed(halves)]
                taken_over = self._taken_over(part, halves)
                if taken_over:
                    pending.append((taken_over, False))
                backoff.renew()
                failures_in_a_row = 0
            except (ScheddError, ConfigurationError) as error:
                if not several:
                    raise
                failures_in_a_row += 1
                all_tried = failures_in_a_row >= len(destination.routes)
                left = self._after_failure(part, route, error, destination, backoff, all_tried)
                pending += [(left, True)] if left else []

    def _taken_over(self, part: Sequence[Attempt], halves: Sequence[Sequence[Attempt]]) -> list[Attempt]:
        """Return the jobs that another submitter has given a new tag and not yet sent. It may have died since."""
        halved = {attempt.job_id for half in halves for attempt in half}
        return [
            now
            for before, now in zip(part, self._latest(part))
            if now.phase == INTENDED and now.job_id not in halved and now.status.attempt == before.status.attempt
        ]

    def _adopt_if_possible(self, batch: Sequence[Attempt]) -> list[Attempt]:
        with contextlib.suppress(ScheddError, ConfigurationError):
            self._keep(self._schedds.steps(route_of(batch[0]), 0).resolve(batch))
        return [attempt for attempt in self._latest(batch) if attempt.unrecorded]

    def _latest(self, attempts: Sequence[Attempt]) -> list[Attempt]:
        return [self.attempts[attempt.job_id] for attempt in attempts]

    def _choose(self, destination: Destination, part: Sequence[Attempt]) -> ScheddRoute:
        try:
            return self._schedds.placement.choose(destination.routes, len(part))
        except ScheddError as error:
            # The jobs are put on record, with no schedd named, so that they are `submitting` and not unknown.
            self._intend([attempt for attempt in part if not attempt.tag], new_tag(), destination.route, "")
            raise _NoSchedd(str(error)) from None

    def _after_failure(
        self,
        part: Sequence[Attempt],
        route: ScheddRoute,
        error: Exception,
        destination: Destination,
        backoff: Backoff,
        all_tried: bool,
    ) -> list[Attempt]:
        """Return the jobs of a part that can go to another schedd, once one is worth trying, or raise `error`.

        After `all_tried`, every try costs patience. One schedd's rest can be over by the time the next has timed out.
        """
        schedds = self._schedds
        stored = self._keep(load(self._ledger, [attempt.job_id for attempt in part]))
        # A recorded job belongs to its schedd for good. If its barrier stays closed here, a monitor opens it later.
        for recorded_on, group in by_route(attempt for attempt in stored if attempt.phase == LIVE).items():
            steps = schedds.steps(recorded_on, min(destination.patience, self._most_patience, _OPENING_PATIENCE))
            with contextlib.suppress(ScheddError, ConfigurationError):
                steps.retry_schedd(functools.partial(steps.open_abandoned_barriers, group), group)
        left = [attempt for attempt in stored if attempt.unrecorded]
        if isinstance(error, _NoSchedd):
            another = False
        else:
            another = schedds.placement.pass_over(destination.routes, route) and not all_tried
            if another and left:
                about = schedds.about(route, [attempt.job_id for attempt in left])
                log.warning("%s will go to another schedd. %s", about, error)
        if left and not another:
            with contextlib.suppress(ScheddError):
                if isinstance(error, ScheddFull) and self._most_patience:
                    backoff.renew_while(schedds.steps(route, 0).is_draining())
            if not backoff.pause():
                raise ScheddUnreachable(str(error)) if isinstance(error, _NoSchedd) else error from None
        return left

    def _send_part(
        self, part: Sequence[Attempt], route: ScheddRoute | None, patience: float
    ) -> list[Sequence[Attempt]]:
        """Send jobs to `route` under a new tag, or else as they are intended. Return the halves of what is refused."""
        tag, halves = new_tag(), []
        if route is not None:
            schedd = ""
            # The jobs are put on record even if no schedd answers. `_name_schedd` then waits for one.
            with contextlib.suppress(ScheddError, ConfigurationError):
                schedd = self._schedds.client(route).name()
            self._intend(part, tag, route, schedd)
        # Another submitter may replace an intent meanwhile with one that names no schedd either.
        while any(map(_names_no_schedd, self._latest(part))):
            self._name_schedd(self._latest(part), patience)
        # Where another submitter came first, the jobs have its tags.
        by_tag: dict[tuple[str, str], list[Attempt]] = {}
        for attempt in (attempt for attempt in self._latest(part) if attempt.phase == INTENDED):
            by_tag.setdefault((attempt.tag, attempt.schedd), []).append(attempt)
        for batch in by_tag.values():
            halves += self._send_intended(batch, batch[0].tag == tag, patience)
        return halves

    def _intend(self, attempts: Sequence[Attempt], tag: str, route: ScheddRoute, schedd: str) -> None:
        """Step 1. Replacing an attempt's tag gives up whatever was sent under the old one, in the same write."""
        before = {attempt.job_id: attempt for attempt in attempts}
        log_of = functools.lru_cache(maxsize=None)(lambda log, index: self._log_path(log, tag, index))

        def change(attempt: Attempt) -> Attempt:
            if attempt.tag != before[attempt.job_id].tag:
                return attempt
            member = self._members[attempt.job_id]
            routes = member.destination.routes
            log = log_of(member.log, routes.index(route) if route in routes else 0)
            return attempt.intended(tag, schedd, terms_on(member.terms, route), log, self._now)

        moved = (before[new.job_id] for new in self._keep(update(self._ledger, attempts, change)) if new.tag == tag)
        strays = [old.closed(INTERRUPTED) for old in moved if old.schedd and old.tag not in self._refused_tags]
        if strays:  # A ledger that does not have them takes the confirmation of their removal, and stores nothing.
            self._strays.add(MemoryLedger(), strays)

    def _log_path(self, log: str, tag: str, route_index: int) -> str:
        """Two schedds never write to one file, because their ids can be the same and only submit events have a tag."""
        directory = self._batcher.log_directory
        if log == directory:
            with contextlib.suppress(OSError):  # HTCondor then says why. Schedds before 25 do not make the directory.
                os.makedirs(log, exist_ok=True)
        if log == directory or os.path.isdir(log):
            return os.path.join(log, f"{tag}.log")
        return f"{log}.{route_index + 1}" if log and route_index else log

    def _name_schedd(self, attempts: Sequence[Attempt], patience: float) -> None:
        """Complete the intents that name no schedd, because none answered then or because format 1 stored them."""
        for route, group in by_route(filter(_names_no_schedd, attempts)).items():
            steps = self._schedds.steps(route, patience)
            name, tags = steps.retry_schedd(steps.lookup.client.name, group), {attempt.tag for attempt in group}
            self._keep(update(self._ledger, group, functools.partial(_named, name, tags)))

    def _send_intended(self, batch: Sequence[Attempt], fresh: bool, patience: float) -> list[Sequence[Attempt]]:
        describe = functools.partial(describe_batch, members=self._members, owner=self._ledger.owner)
        spool, held = bool(batch[0].policy.spool), needs_hold(self._members[batch[0].job_id].shared)
        try:
            steps = self._schedds.steps(route_of(batch[0]), patience)
            self._keep(steps.send(batch, Submission(describe, spool, held), fresh))
            if fresh:
                self.opened.append(batch[0].tag)
        except SubmitRejected as error:
            if len(batch) > 1 and not isinstance(error, DescriptionRejected):  # HTCondor does not say which job it was.
                self._refused_tags.add(batch[0].tag)
                return [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
            self._give_up(batch, JobStatus(FAILED, FAILURE_SUBMIT, message=f"HTCondor refused the job: {error}"))
        return []


class _NoSchedd(ScheddError):
    """None of a destination's schedds has answered, so none has been tried."""


def _names_no_schedd(attempt: Attempt) -> bool:
    return attempt.phase == INTENDED and not attempt.schedd


def _named(schedd: str, tags: set[str], attempt: Attempt) -> Attempt:
    if attempt.schedd or attempt.tag not in tags:
        return attempt
    return attempt.intended(attempt.tag, schedd, attempt.terms, attempt.log, attempt.began)
