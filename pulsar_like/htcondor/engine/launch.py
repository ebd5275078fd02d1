"""Launching many jobs: recording the intent for each batch, sending it, and isolating the jobs that are refused."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Callable, Hashable, Mapping, Sequence

from ..core.attempt import INTENDED, NOT_SUBMITTED, Attempt
from ..core.destination import Destination, Pool, from_terms
from ..core.errors import ConfigurationError, DescriptionRejected, ScheddError, SubmitRejected
from ..core.spec import JobSpec, current_directory, normalized
from ..core.status import FAILED, FAILURE_SUBMIT, JobStatus
from ..ledger.base import Ledger, give_up, update
from ..submitfile.barrier import needs_hold
from ..submitfile.checks import refusal
from .batching import Batcher, Member, describe_batch
from .submit_once import Submission, SubmitOnce, by_pool, new_tag

#: Larger clusters save nothing more, and hold the schedd up for longer.
BATCH_SIZE = 1000


class Launch:
    """Takes the jobs of one call from their specs to recorded clusters. `attempts` always has their latest state.

    Without `keep_going`, the jobs after the first one that is refused fail as not submitted.
    """

    def __init__(
        self,
        ledger: Ledger,
        steps: Callable[[Pool, float], SubmitOnce],
        destination_for: Callable[[Mapping[str, object]], Destination],
        log_directory: str | None,
        now: float,
        keep_going: bool,
    ) -> None:
        self.attempts: dict[str, Attempt] = {}
        #: The tags of the clusters that this launch has taken through all four steps.
        self.opened: list[str] = []
        self._ledger, self._steps, self._log_directory, self._now = ledger, steps, log_directory, now
        self._batcher = Batcher(destination_for, log_directory)
        self._members: dict[str, Member] = {}
        self._keep_going = keep_going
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
                self._send(batch[start : start + BATCH_SIZE], new=not batch[0].tag)
        for outcome, group in refused.items():
            self._fail(group, outcome)
        if self._stopped:
            self._fail([self.attempts[attempt.job_id] for attempt in unsent], NOT_SUBMITTED)

    def _fail(self, attempts: Sequence[Attempt], outcome: JobStatus) -> None:
        """Fail the jobs that are not in the queue. An earlier submitter may have sent some, and those are adopted."""
        for pool, group in by_pool(attempt for attempt in attempts if attempt.phase == INTENDED).items():
            steps = self._steps(pool, from_terms(group[0].terms)["outage_grace"])
            self._keep(steps.retry_schedd(functools.partial(steps.resolve, group)))
        self._give_up([self.attempts[attempt.job_id] for attempt in attempts], outcome)

    def _give_up(self, attempts: Sequence[Attempt], outcome: JobStatus) -> None:
        self._keep(give_up(self._ledger, [attempt for attempt in attempts if attempt.unrecorded], outcome))
        self._stopped = not self._keep_going

    def _intend(self, attempts: Sequence[Attempt], tag: str) -> Sequence[Attempt]:
        """Step 1. Replacing the tag of a batch gives up whatever was sent under the old one, in the same write."""
        old_tag, members = attempts[0].tag, self._members
        schedd = ""
        # The jobs are put on record even if no schedd answers. `_name_schedd` then waits for one.
        with contextlib.suppress(ScheddError, ConfigurationError):
            schedd = self._steps(members[attempts[0].job_id].destination.pool, 0).lookup.client.name()
        log_of = functools.lru_cache(maxsize=None)(lambda log: self._log_path(log, tag))

        def change(attempt: Attempt) -> Attempt:
            if attempt.tag != old_tag:
                return attempt
            member = members[attempt.job_id]
            return attempt.intended(tag, schedd, member.terms, log_of(member.log), self._now)

        return self._keep(update(self._ledger, attempts, change))

    def _log_path(self, log: str, tag: str) -> str:
        if log == self._log_directory:
            with contextlib.suppress(OSError):  # HTCondor then says why. Schedds before 25 do not make the directory.
                os.makedirs(log, exist_ok=True)
        return os.path.join(log, f"{tag}.log") if log == self._log_directory or os.path.isdir(log) else log

    def _name_schedd(self, attempts: Sequence[Attempt]) -> Sequence[Attempt]:
        """Complete the intents that name no schedd, because none answered then or because format 1 stored them."""
        unnamed = (attempt for attempt in attempts if attempt.phase == INTENDED and not attempt.schedd)
        for pool, group in by_pool(unnamed).items():
            steps = self._steps(pool, from_terms(group[0].terms)["outage_grace"])
            name, tags = steps.retry_schedd(steps.lookup.client.name), {attempt.tag for attempt in group}

            def change(attempt: Attempt, name: str = name, tags: set[str] = tags) -> Attempt:
                if attempt.schedd or attempt.tag not in tags:
                    return attempt
                return attempt.intended(attempt.tag, name, attempt.terms, attempt.log, attempt.began)

            self._keep(update(self._ledger, group, change))
        return [self.attempts[attempt.job_id] for attempt in attempts]

    def _send(self, attempts: Sequence[Attempt], new: bool) -> None:
        """Send a batch: under a `new` tag, or else under the one that it has."""
        if self._stopped:
            return
        tag = new_tag()
        attempts = self._name_schedd(self._intend(attempts, tag) if new else attempts)
        # Where another submitter came first, the jobs have its tags.
        for pool, group in by_pool(attempt for attempt in attempts if attempt.phase == INTENDED).items():
            by_tag: dict[str, list[Attempt]] = {}
            for attempt in group:
                by_tag.setdefault(attempt.tag, []).append(attempt)
            for stored_tag, batch in by_tag.items():
                self._send_intended(pool, batch, fresh=stored_tag == tag)

    def _send_intended(self, pool: Pool, batch: Sequence[Attempt], fresh: bool) -> None:
        terms = from_terms(batch[0].terms)
        describe = functools.partial(describe_batch, members=self._members, owner=self._ledger.owner)
        submission = Submission(describe, terms["spool"], needs_hold(self._members[batch[0].job_id].shared))
        try:
            self._keep(self._steps(pool, terms["outage_grace"]).send(batch, submission, fresh))
            self.opened += [batch[0].tag] * fresh
        except SubmitRejected as error:
            if len(batch) == 1 or isinstance(error, DescriptionRejected):
                outcome = JobStatus(FAILED, FAILURE_SUBMIT, message=f"HTCondor refused the job: {error}")
                self._give_up(batch, outcome)
            else:  # HTCondor does not say which job it was.
                self._send(batch[: len(batch) // 2], new=True)
                self._send(batch[len(batch) // 2 :], new=True)
