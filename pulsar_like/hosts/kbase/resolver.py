"""Implements the resolver, whose calls block."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from typing_extensions import Self

from ... import metrics
from ...htcondor import (
    FAILED,
    FAILURE_SUBMIT,
    FAILURE_UNKNOWN,
    Attempt,
    Clusters,
    ConfigurationError,
    Destination,
    JobSpec,
    JobStatus,
    Observer,
    StoreError,
    SubmitRejected,
    parse_duration,
)
from .database import Collection, connect, report
from .documents import CREATED, ENDED, ERROR, SUBMITTED, UNDER_WAY, field
from .errors import JobNotInDatabase, MayStillBeSubmitting, WillNeverHaveId
from .ledger import JobLedger, check_cluster_id, cluster_id_of, read_at
from .pollers import Pollers
from .schema import Schema

log = logging.getLogger(__name__)

_NOT_FOUND = JobStatus(
    FAILED,
    FAILURE_SUBMIT,
    message="The job was not found in HTCondor, so its submission most likely failed. Please submit it again.",
)
_FORGOTTEN = JobStatus(
    FAILED,
    FAILURE_UNKNOWN,
    message="The job did start, but HTCondor no longer has a record of it. Check its outputs before you resubmit it.",
)


class Resolver:
    """Settles one service's jobs on its schedds. Any thread may call it, and any number of processes may have one.

    `database` is a URL or a database of pymongo or motor; `settings` is as for a manager. A `job` is a document, a
    model object with the same fields, or an id. See docs/kbase.md for the rest.
    """

    def __init__(
        self,
        database: Any,
        settings: Mapping[str, Any] | None = None,
        *,
        give_up_after: float | str = "3m",
        roll_up: Callable[[str], object] | None = None,
        site: str | None = None,
        owner: str | None = None,
        tag_attribute: str = "CTSJobID",
        container_attribute: str = "CTSContainerNumber",
        schema: Schema | None = None,
        dry_run: bool = False,
    ) -> None:
        try:
            self._give_up_after = parse_duration(give_up_after)
        except ValueError as error:
            raise ConfigurationError(f"give_up_after = {give_up_after!r}: {error}") from None
        destination = Destination(settings or {})
        self.schema = schema = schema or Schema()
        self._warn = functools.lru_cache(1000)(lambda message: log.warning("%s", message))
        self._observer = (None if dry_run else metrics.observer_for(destination, "resolver")) or Observer()
        with contextlib.ExitStack() as closing:
            if isinstance(database, str):
                database = connect(database)
                closing.callback(database.client.close)
            self._jobs = JobLedger(database, site, schema, dry_run)
            self._subjobs = Collection(database, schema.subjobs, schema, dry_run)
            self._clusters = Clusters(
                self._jobs,
                destination,
                tag=tag_attribute,
                number=container_attribute,
                owner=owner,
                report=functools.partial(report, dry_run=dry_run),
                dry_run=dry_run,
                observer=self._observer,
            )
            closing.callback(self._clusters.close)
            self._check_at_start()
            self._closing = closing.pop_all()
        self._pollers = Pollers(
            self._jobs,
            self._subjobs,
            self._clusters,
            lambda jobs: self._resolve(jobs, self._give_up_after, self._warn),
            roll_up,
            destination,
            container_attribute,
            self._give_up_after,
            self._warn,
            self._observer,
        )

    def _check_at_start(self) -> None:
        self._jobs.check_site()

    def get_cluster_id(self, job: object) -> int:
        """Return the job's cluster id. If the job has none, look it up in HTCondor and record it.

        Raises WillNeverHaveId or MayStillBeSubmitting if HTCondor does not have the job, ScheddError (having written
        nothing) if it did not answer, ConfigurationError if `tag_attribute` or `owner` looks wrong, and ValueError if
        the id list of a live job changed and yet has no id.
        """
        known = cluster_id_of(job, self.schema)
        if known is not None:
            return known
        return _answer(*self._resolve([self._jobs.require(job)], self._give_up_after, _refuse))

    def record_cluster_id(self, job: object, cluster_id: int, schedd: str | None = None) -> int:
        """Store the id of a cluster that the service has submitted, and return the job's id.

        Finding the same id there is success. The cluster is removed if the job was canceled, has another id or has been
        given up; the last raises WillNeverHaveId. After any other error leave the cluster alone: it will be found.
        """
        return _answer(self._clusters.claim(self._jobs.require(job), check_cluster_id(cluster_id), schedd))

    def submit(self, job: object, containers: Sequence[JobSpec]) -> int:
        """Submit a saved job as one cluster that cannot run before its id is recorded, and return that id.

        It can be repeated, and never starts a job twice. SubmitRejected means that the job is now in `error`.
        """
        attempt = self._jobs.require(job)
        expected = field(attempt.notes, "job_input", "num_containers")
        is_list = isinstance(containers, Sequence) and not isinstance(containers, JobSpec | str)
        if is_list and containers and expected not in (None, len(containers)):
            raise ConfigurationError(f"The job {attempt.job_id!r} has {expected} containers, not {len(containers)}")
        try:
            sent = [self._clusters.submit(attempt, containers)]
        except SubmitRejected as error:
            refusal = JobStatus(FAILED, FAILURE_SUBMIT, message=f"HTCondor refused the job: {error}")
            sent = self._clusters.abandon([attempt], refusal)
            if sent[0].cluster is None:
                raise
        # A job that still has no id had ended before it was sent, so there is nothing to wait for.
        return _answer(*self._resolve(sent, float("-inf"), _refuse))

    def detect_dead_subjobs(self) -> int:
        """Set to `error` the subjobs that can no longer finish, and return how many there were."""
        return self._observed(self._pollers.detect_dead_subjobs)

    def backfill_stats(self) -> int:
        """Give finished subjobs their `stats`, or mark those as missing. Return how many were written."""
        return self._observed(self._pollers.backfill_stats)

    def _observed(self, one_pass: Callable[[], int]) -> int:
        began = time.monotonic()
        try:
            return one_pass()
        except StoreError as error:
            self._observer.store_error(error)
            raise
        finally:
            self._observer.polled(time.monotonic() - began)

    def sweep(self) -> list[str]:
        """Remove duplicate clusters and those of jobs that were given up or canceled. Return the procs' ids."""
        return self._clusters.sweep()

    def close(self) -> None:
        """Release the connections that this made. A database object that it was given stays open."""
        self._closing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _resolve(self, jobs: Sequence[Attempt], give_up_after: float, on_doubt: Callable[[str], None]) -> list[Attempt]:
        """Look up the jobs that have no id, and give up any that is not found and was already old at the lookup."""
        old = {
            job.job_id
            for job in jobs
            if read_at(job) - job.began > give_up_after and field(job.notes, "state") in (*UNDER_WAY, *ENDED)
        }
        current = {job.job_id: job for job in self._clusters.resolve(jobs)}
        lost = [job for job in current.values() if job.job_id in old and self._clusters.wants_id(job)]
        if lost:
            doubts = self._clusters.doubts(lost, self._jobs.latest_recorded())
            # History is short, so a miss there is no proof that nothing ran.
            progress = {"transition_times": {"$elemMatch": {"state": {"$nin": [CREATED, SUBMITTED, ERROR]}}}}
            ran = self._subjobs.ids({"id": {"$in": [job.job_id for job in lost]}, **progress})
            for job in lost:
                if job.job_id in doubts:
                    on_doubt(f"The job {job.job_id!r} was not found, and is left alone. {doubts[job.job_id]}")
                else:
                    outcome = _FORGOTTEN if job.job_id in ran else _NOT_FOUND
                    (current[job.job_id],) = self._clusters.abandon([job], outcome)
        return list(current.values())


def _refuse(doubt: str) -> None:
    raise ConfigurationError(doubt)


def _answer(job: Attempt) -> int:
    if job.cluster is not None:
        return job.cluster
    if not job.tag:
        raise JobNotInDatabase(f"The job {job.job_id!r} has been deleted")
    if job.settled:
        raise WillNeverHaveId(f"The job {job.job_id!r} will never have an id. {job.status.message}")
    raise MayStillBeSubmitting(f"The job {job.job_id!r} may still be submitting: HTCondor does not have it yet")
