"""Launching many jobs: recording the intent for each batch, sending it, and isolating the jobs that are refused."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from typing import Hashable, Mapping, NamedTuple, Sequence

from ..core.attempt import INTENDED, INTERRUPTION, LIVE, NOT_SUBMITTED, Attempt, by_route, grouped
from ..core.destination import Destination, ScheddRoute, terms_on
from ..core.errors import (
    ConfigurationError,
    DescriptionRejected,
    ScheddError,
    SubmitRejected,
)
from ..core.spec import JobSpec, current_directory, normalized
from ..core.status import FAILED, FAILURE_SUBMIT, JobStatus
from ..ledger.base import MemoryLedger, give_up, load, update
from ..submitfile.barrier import needs_hold
from ..submitfile.checks import refusal
from .batching import Batcher, Member, describe_batch
from .failover import Failover
from .removals import RemovalQueue
from .schedds import Schedds
from .submit_once import Submission, new_tag

#: Larger clusters save nothing more, and hold the schedd up for longer.
BATCH_SIZE = 1000
# Where other schedds wait for their batches, a recorded cluster's schedd gets only this many seconds to come back.
_OPENING_PATIENCE = 5.0


class _Part(NamedTuple):
    """Jobs that are to go into one cluster."""

    attempts: Sequence[Attempt]
    #: They have no intent yet, or the one that they have is to be given up.
    needs_tag: bool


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
        described, refused = self._describe(specs, unsent)
        for batch in self._batches(described):
            for start in range(0, len(batch), BATCH_SIZE):
                self._send(batch[start : start + BATCH_SIZE])
        for outcome, group in refused.items():
            self._fail(group, outcome)
        if self._stopped:
            self._fail(self._latest(unsent), NOT_SUBMITTED)

    def _describe(
        self, specs: Mapping[str, JobSpec], unsent: Sequence[Attempt]
    ) -> tuple[list[Attempt], dict[JobStatus, list[Attempt]]]:
        """Work out each job's submit commands. Return the jobs that have them, and the refused ones by outcome."""
        cwd = current_directory() if any(not os.path.isabs(spec.cwd or "") for spec in specs.values()) else "/"
        refused: dict[JobStatus, list[Attempt]] = {}
        for attempt in unsent:
            job_id = attempt.job_id
            try:
                self._members[job_id] = self._batcher.describe(job_id, normalized(specs[job_id], cwd))
            except ConfigurationError as error:
                refused.setdefault(refusal(error), []).append(attempt)
                if not self._keep_going:
                    break
        return [attempt for attempt in unsent if attempt.job_id in self._members], refused

    def _batches(self, attempts: Sequence[Attempt]) -> list[list[Attempt]]:
        """Group the jobs that can share a cluster."""

        def key(attempt: Attempt) -> Hashable:
            return self._members[attempt.job_id].key, attempt.tag

        if not self._keep_going:  # Stopping at the first failure means that no job may overtake another.
            return [list(run) for _, run in itertools.groupby(attempts, key)]
        return list(grouped(attempts, key).values())

    def _fail(self, attempts: Sequence[Attempt], outcome: JobStatus) -> None:
        """Fail the jobs that are not in the queue. An earlier submitter may have sent some, and those are adopted."""
        for route, group in by_route(attempt for attempt in attempts if attempt.phase == INTENDED).items():
            steps = self._schedds.submit_once(route, min(group[0].policy.patience, self._most_patience))
            self._keep(steps.retry_schedd(functools.partial(steps.resolve, group), group))
        self._give_up(self._latest(attempts), outcome)

    def _give_up(self, attempts: Sequence[Attempt], outcome: JobStatus) -> None:
        self._keep(give_up(self._ledger, [attempt for attempt in attempts if attempt.unrecorded], outcome))
        self._stopped = not self._keep_going

    def _send(self, batch: Sequence[Attempt]) -> None:
        """Send a batch, in halves if it is refused, and to another schedd if its own fails to take it."""
        destination = self._members[batch[0].job_id].destination
        patience = min(destination.patience, self._most_patience)
        failover = Failover(self._schedds, destination.routes, patience)
        pending = [_Part(batch, needs_tag=not batch[0].tag)]
        if batch[0].schedd and not any(map(batch[0].route.is_reached_like, destination.routes)):
            # The batch is intended for a schedd that has since been taken off the list.
            with contextlib.suppress(ScheddError, ConfigurationError):
                self._keep(self._schedds.submit_once(batch[0].route).resolve(batch))
            pending = [_Part([attempt for attempt in self._latest(batch) if attempt.unrecorded], needs_tag=True)]
        while pending and not self._stopped:
            part = pending.pop()
            if not part.attempts:
                continue
            if len(destination.routes) > 1:
                pending += self._send_to_any(part, destination, failover)
            else:
                pending += self._send_part(part, destination.route, patience)

    def _send_to_any(self, part: _Part, destination: Destination, failover: Failover) -> list[_Part]:
        """Make one try at the best of several schedds, and return what is still to send."""
        route = part.attempts[0].route._replace(name=None)
        if part.needs_tag:
            try:
                route = self._schedds.placement.choose(destination.routes, len(part.attempts))
            except ScheddError as error:
                # The jobs are put on record, with no schedd named, so that they are `submitting` and not unknown.
                self._intend([one for one in part.attempts if not one.tag], new_tag(), destination.route, "")
                unsent = self._left_unsent(part.attempts, destination)
                if unsent:
                    failover.pause(error)
                return [_Part(unsent, needs_tag=True)]
        try:
            pending = self._send_part(part, route, patience=0)
        except (ScheddError, ConfigurationError) as error:
            unsent = self._left_unsent(part.attempts, destination)
            failover.move_on(route, error, [attempt.job_id for attempt in unsent])
            return [_Part(unsent, needs_tag=True)]
        failover.note_success()
        return pending

    def _left_unsent(self, attempts: Sequence[Attempt], destination: Destination) -> list[Attempt]:
        """Return the jobs that a failed try has left unrecorded, and try to let the others start."""
        stored = self._keep(load(self._ledger, [attempt.job_id for attempt in attempts]))
        # A recorded job belongs to its schedd for good. If its barrier stays closed here, the caller is told so.
        recorded = [attempt for attempt in stored if attempt.phase == LIVE]
        patience = min(destination.patience, self._most_patience, _OPENING_PATIENCE)
        self._keep(self._schedds.try_to_open_barriers(recorded, patience))
        return [attempt for attempt in stored if attempt.unrecorded]

    def _latest(self, attempts: Sequence[Attempt]) -> list[Attempt]:
        return [self.attempts[attempt.job_id] for attempt in attempts]

    def _send_part(self, part: _Part, route: ScheddRoute, patience: float) -> list[_Part]:
        """Take jobs through all four steps, and return what is still to send, the last first.

        Jobs that need a tag go to `route`. The others go where they are intended.
        """
        tag, schedd = new_tag(), ""
        if part.needs_tag:
            # The jobs are put on record even if no schedd answers. `_name_schedd` then waits for one.
            with contextlib.suppress(ScheddError, ConfigurationError):
                schedd = self._schedds.client(route).name()
            self._intend(part.attempts, tag, route, schedd)
        # Another submitter may replace an intent meanwhile with one that names no schedd either.
        while any(map(_names_no_schedd, self._latest(part.attempts))):
            self._name_schedd(self._latest(part.attempts), patience)
        # Where another submitter came first, the jobs have its tags.
        intended = [attempt for attempt in self._latest(part.attempts) if attempt.phase == INTENDED]
        halves = []
        for batch in grouped(intended, lambda attempt: (attempt.tag, attempt.schedd)).values():
            halves += self._send_intended(batch, batch[0].tag == tag, patience)
        taken_over = _Part(self._taken_over(part.attempts, halves), needs_tag=False)
        return [*(_Part(half, needs_tag=True) for half in reversed(halves)), taken_over]

    def _taken_over(self, part: Sequence[Attempt], halves: Sequence[Sequence[Attempt]]) -> list[Attempt]:
        """Return the jobs that another submitter has given a new tag and not yet sent. It may have died since."""
        halved = {attempt.job_id for half in halves for attempt in half}
        return [
            now
            for before, now in zip(part, self._latest(part))
            if now.phase == INTENDED and now.job_id not in halved and now.status.attempt == before.status.attempt
        ]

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
        strays = [old.closed(INTERRUPTION) for old in moved if old.schedd and old.tag not in self._refused_tags]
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
            steps = self._schedds.submit_once(route, patience)
            name, tags = steps.retry_schedd(steps.lookup.client.name, group), {attempt.tag for attempt in group}
            self._keep(update(self._ledger, group, functools.partial(_named, name, tags)))

    def _send_intended(self, batch: Sequence[Attempt], fresh: bool, patience: float) -> list[Sequence[Attempt]]:
        """Do steps 2 to 4. Return the halves of a batch that is refused."""
        describe = functools.partial(describe_batch, members=self._members, owner=self._ledger.owner)
        member = self._members[batch[0].job_id]
        keeps_paths = "preserve_relative_paths" in {**member.shared, **member.own}
        submission = Submission(describe, bool(batch[0].policy.spool), needs_hold(member.shared), keeps_paths)
        try:
            steps = self._schedds.submit_once(batch[0].route, patience)
            self._keep(steps.send(batch, submission, fresh))
            if fresh:
                self.opened.append(batch[0].tag)
        except SubmitRejected as error:
            if len(batch) > 1 and not isinstance(error, DescriptionRejected):  # HTCondor does not say which job it was.
                self._refused_tags.add(batch[0].tag)
                return [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
            self._give_up(batch, JobStatus(FAILED, FAILURE_SUBMIT, message=f"HTCondor refused the job: {error}"))
        return []


def _names_no_schedd(attempt: Attempt) -> bool:
    return attempt.phase == INTENDED and not attempt.schedd


def _named(schedd: str, tags: set[str], attempt: Attempt) -> Attempt:
    if attempt.schedd or attempt.tag not in tags:
        return attempt
    return attempt.intended(attempt.tag, schedd, attempt.terms, attempt.log, attempt.began)
