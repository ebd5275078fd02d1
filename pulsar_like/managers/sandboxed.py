"""Implements the manager of `run --sandbox`, whose pool ends with the command, however that ends."""

import os
from collections.abc import Iterable, Mapping, Sequence

from ..htcondor import FAILED, FAILURE_SUBMIT, FAILURE_UNKNOWN, Attempt, ConfigurationError, JobSpec, JobStatus
from ..htcondor.core.attempt import cancelled
from ..htcondor.ledger.base import load, update
from .queued import QueuedHTCondorManager

#: This is both the manager's type and its name. No configuration is meant to use it.
SANDBOXED = "(sandbox)"
_UNSENT = JobStatus(FAILED, FAILURE_SUBMIT, message="Not submitted: its sandbox had ended.")
_CUT_OFF = JobStatus(FAILED, FAILURE_UNKNOWN, message="Its sandbox ended before the job did.")


def _ended(attempt: Attempt) -> Attempt:
    return attempt.closed(_UNSENT if attempt.unrecorded else _CUT_OFF)._replace(removal_owed=False)


class SandboxedManager(QueuedHTCondorManager):
    """Fails the unfinished jobs once the pool is gone, since no schedd is left to ask or to remove them from."""

    durable = False
    clients = ("helper", "tools")

    @property
    def _gone(self) -> bool:
        return not os.path.exists(self.destination.route.config)

    def _close(self, job_ids: Iterable[str]) -> dict[str, JobStatus]:
        return {a.job_id: a.status for a in update(self.ledger, load(self.ledger, list(job_ids)), _ended)}

    def prepare(self, specs: Sequence[JobSpec]) -> list[JobSpec]:
        if self._gone:
            raise ConfigurationError("The job's sandbox has ended: run it under a new name, or forget it first")
        return super().prepare(specs)

    def launch(self, jobs: Mapping[str, JobSpec], keep_going: bool = True) -> dict[str, JobStatus]:
        return self._close(jobs) if self._gone else super().launch(jobs, keep_going)

    def status(self, job_ids: Iterable[str]) -> dict[str, JobStatus]:
        return self._close(job_ids) if self._gone else super().status(job_ids)

    def kill(self, job_ids: Iterable[str]) -> dict[str, JobStatus]:
        if self._gone:
            return self._close(a.job_id for a in update(self.ledger, load(self.ledger, list(job_ids)), cancelled))
        return super().kill(job_ids)

    def recover(self, job_ids: Iterable[str] | None = None) -> dict[str, JobStatus]:
        return self._close(job_ids or ()) if self._gone else super().recover(job_ids)
