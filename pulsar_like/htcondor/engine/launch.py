"""Launching many jobs: batching them into clusters, and isolating the ones that HTCondor rejects."""

from __future__ import annotations

import contextlib
import os
from typing import Callable, Mapping, NamedTuple, Sequence

from ..core.attempt import NOT_SUBMITTED, Attempt
from ..core.destination import Destination, from_terms
from ..core.errors import ConfigurationError, SubmitRejected
from ..core.quoting import quote_path
from ..core.spec import JobSpec, current_directory, normalized
from ..core.status import FAILED, FAILURE_EXECUTABLE, FAILURE_SUBMIT, JobStatus
from ..ledger.base import Ledger, give_up, update
from ..submitfile.barrier import JOB_ATTRIBUTE, tag_commands
from ..submitfile.description import SEPARATOR, Describer, ProgramNotFound, render
from .submit_once import SubmitOnce, new_tag

#: Larger clusters save nothing more, and hold the schedd up for longer.
BATCH_SIZE = 1000


class _Member(NamedTuple):
    describer: Describer
    shared: Mapping[str, str]
    own: Mapping[str, str]
    log: str


class Launch:
    """One call's jobs, on their way from specs to recorded clusters. `attempts` always has their latest state."""

    def __init__(
        self,
        ledger: Ledger,
        protocol: Callable[[Destination], SubmitOnce],
        destination: Callable[[JobSpec], Destination],
        log_directory: str | None,
        now: float,
    ) -> None:
        self.attempts: dict[str, Attempt] = {}
        self._ledger = ledger
        self._protocol = protocol
        self._destination = destination
        self._log_directory = log_directory
        self._now = now
        self._members: dict[str, _Member] = {}
        self._describers: dict[str, Describer] = {}
        self._keep_going = True
        self._stopped = False

    def _keep(self, attempts: Sequence[Attempt]) -> Sequence[Attempt]:
        self.attempts.update((attempt.job_id, attempt) for attempt in attempts)
        return attempts

    def run(self, specs: Mapping[str, JobSpec], attempts: Sequence[Attempt], keep_going: bool) -> None:
        self._keep_going = keep_going
        unsent = [attempt for attempt in self._keep(attempts) if attempt.unrecorded]
        cwd = current_directory() if any(not os.path.isabs(spec.cwd or "") for spec in specs.values()) else "/"
        batches: dict[object, list[Attempt]] = {}
        refused: dict[JobStatus, list[Attempt]] = {}
        previous, run = None, 0
        for attempt in unsent:
            try:
                key = self._describe(attempt, normalized(specs[attempt.job_id], cwd))
            except ConfigurationError as error:
                failure = FAILURE_EXECUTABLE if isinstance(error, ProgramNotFound) else FAILURE_SUBMIT
                refused.setdefault(JobStatus(FAILED, failure, message=str(error)), []).append(attempt)
                if keep_going:
                    continue
                break
            # Stopping at the first failure means that no job may overtake another.
            previous, run = key, run + (not keep_going and key != previous)
            batches.setdefault((key, run), []).append(attempt)
        for batch in batches.values():
            for start in range(0, len(batch), BATCH_SIZE):
                self._send(batch[start : start + BATCH_SIZE], batch[0].tag, retag=False)
        for outcome, group in refused.items():
            self._fail(group, outcome)
        if self._stopped:
            rest = (self.attempts[attempt.job_id] for attempt in unsent)
            self._fail([attempt for attempt in rest if attempt.unrecorded], NOT_SUBMITTED)

    def _describe(self, attempt: Attempt, spec: JobSpec) -> object:
        """Work out a job's commands, and return what the jobs of a cluster must have in common."""
        settings = repr(spec.settings) if spec.settings else ""
        describer = self._describers.get(settings)
        if describer is None:
            describer = self._describers[settings] = Describer(self._destination(spec))
        shared, own = describer.shared_commands(spec), describer.own_commands(spec)
        own[f"My.{JOB_ATTRIBUTE}"] = f'"{attempt.job_id}"'
        log = "" if describer.destination["spool"] else spec.log or self._log_directory
        if log is None:
            raise ConfigurationError("The job has no event log: give its spec a `log`")
        quote_path(log, "The event log")
        self._members[attempt.job_id] = _Member(describer, shared, own, log)
        # One unreadable file fails the spooling of its whole cluster.
        unsendable = not log and not all(os.access(os.path.join(spec.cwd or "", path), os.R_OK) for path in spec.inputs)
        alone = attempt.job_id if unsendable or SEPARATOR in "".join(own.values()) else None
        return id(shared), tuple(own), log, attempt.tag, alone

    def _fail(self, attempts: Sequence[Attempt], outcome: JobStatus) -> None:
        # An earlier submitter may have got this far, and what it sent may even run.
        for terms in {attempt.terms for attempt in attempts if attempt.tag}:
            protocol = self._protocol(from_terms(terms))
            self._keep(protocol.retry_schedd(lambda: protocol.resolve([a for a in attempts if a.terms == terms])))  # noqa: B023
        current = (self.attempts[attempt.job_id] for attempt in attempts)
        self._keep(give_up(self._ledger, [attempt for attempt in current if attempt.unrecorded], outcome))
        self._stopped = not self._keep_going

    def _intend(self, attempts: Sequence[Attempt], tag: str, old_tag: str) -> Sequence[Attempt]:
        """Step 1. Replacing the tag of a rejected batch gives that batch up in the same write."""
        member = self._members[attempts[0].job_id]
        in_directory = member.log == self._log_directory or os.path.isdir(member.log)
        log = os.path.join(member.log, f"{tag}.log") if in_directory else member.log
        if member.log == self._log_directory:
            with contextlib.suppress(OSError):  # HTCondor then says why. Schedds before 25 do not make the directory.
                os.makedirs(member.log, exist_ok=True)
        terms = member.describer.destination.terms

        def change(attempt: Attempt) -> Attempt:
            if attempt.tag != old_tag or not attempt.unrecorded:
                return attempt
            return attempt._replace(tag=tag, began=self._now, terms=terms, log=log)

        return self._keep(update(self._ledger, attempts, change))

    def _send(self, attempts: Sequence[Attempt], old_tag: str, retag: bool) -> None:
        if self._stopped:
            return
        tag = new_tag()
        by_tag: dict[str, list[Attempt]] = {}
        for attempt in self._intend(attempts, tag, old_tag) if retag or not old_tag else attempts:
            if attempt.unrecorded and attempt.tag:
                by_tag.setdefault(attempt.tag, []).append(attempt)
        for stored_tag, batch in by_tag.items():
            terms = from_terms(batch[0].terms)
            try:
                self._keep(self._protocol(terms).send(batch, self._render, stored_tag == tag, terms["spool"]))
            except SubmitRejected as error:
                if len(batch) == 1:
                    outcome = JobStatus(FAILED, FAILURE_SUBMIT, message=f"HTCondor refused the job: {error}")
                    self._keep(give_up(self._ledger, batch, outcome))
                    self._stopped = not self._keep_going
                else:
                    # HTCondor does not say which item it was.
                    self._send(batch[: len(batch) // 2], stored_tag, retag=True)
                    self._send(batch[len(batch) // 2 :], stored_tag, retag=True)

    def _render(self, attempts: Sequence[Attempt]) -> str:
        first = attempts[0]
        shared = {**self._members[first.job_id].shared, **tag_commands(first.tag, self._ledger.owner, first.log)}
        return render(shared, [self._members[attempt.job_id].own for attempt in attempts])
