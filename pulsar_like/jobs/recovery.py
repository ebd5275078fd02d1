"""Settles what dead submitters have left, in the store and in the queue."""

import contextlib
import logging
from array import array
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ..htcondor import Attempt, ConfigurationError, PulsarLikeError, StoreError
from ..htcondor.core.attempt import INTERRUPTED
from ..htcondor.ledger.base import give_up
from ..stores.base import Damaged, DamagedRecord
from ..stores.records import JobRecord
from . import codes
from .errors import NoSuchJob
from .leases import NOBODY
from .specs import pool_settings
from .stored_specs import LARGE
from .subjob_table import BULK, pages
from .updates import finish_update

if TYPE_CHECKING:
    from .context import Context
    from .open_job import OpenJob
    from .watcher import Watcher

log = logging.getLogger(__name__)


class Reconciliation(NamedTuple):
    """What `reconcile` did."""

    #: Of the subjobs that dead submitters left, how many the schedd had, and how many it did not.
    adopted: int
    not_submitted: int
    #: The ids of our procs that no live job owned.
    removed: list[str]
    #: What could not be settled, and why.
    problems: list[str]


def recover_job(job: "OpenJob") -> tuple[int, int]:
    """Settle a job's subjobs if its submitter is dead. Return how many of them were adopted, and how many failed."""
    cache, sent_later = job.context.cache, _is_sent_later(job.record)
    with job.context.leases.as_submitter(job.record, then=NOBODY if sent_later else "") as ours:
        if not ours:
            return 0, 0
        finish_update(job)
        if sent_later:
            return 0, 0
        cache.sync()
        with cache.changed:
            record, table = job.record, job.table
            # The job's record can stand for many subjobs that were never touched, but a callback needs each one's own.
            in_record = table.unwritten if table.unwritten > LARGE and not record.notify else 0
            unsent = array("i", table.of_kind(codes.UNSENT) if in_record else table.unsent)
            in_flight, in_record = list(table.in_flight.values()), in_record - job.interrupted_unwritten
        for page in pages(unsent, BULK) if unsent else [[]]:
            job_ids = table.ids(page)
            if job_ids or in_flight:
                job.manager.recover([*job_ids, *in_flight])
                cache.sync(job_ids)
            in_flight = []

        def interrupted(stored: JobRecord) -> JobRecord:
            return stored._replace(interrupted=True) if stored.generation == record.generation else stored

        if in_record > 0:
            job.apply(job.context.leases.update(record, interrupted))
    failed = sum(index in table.interrupted for index in unsent)
    adopted, failed = len(unsent) - failed, failed + max(0, in_record)
    if adopted or failed:
        log.info("Recovered %s: %d adopted, %d not submitted", job.name, adopted, failed)
    return adopted, failed


def write_interruptions(job: "OpenJob", picked: list[int] | None) -> None:
    """Give records of their own to those of the picked subjobs that only the job's record calls interrupted."""
    with job.context.cache.changed:
        table = job.table
        if not job.interrupted_unwritten:
            return
        unwritten = array("i", (index for index in table.present(picked) if table.codes[index] == codes.UNWRITTEN))
    for page in pages(unwritten, BULK):
        give_up(job.context.cache, list(map(Attempt, table.ids(page))), INTERRUPTED)
        job.context.cache.sync()


def _is_sent_later(record: JobRecord) -> bool:
    """Say whether a job can have unsent subjobs and no submitter without anything having gone wrong."""
    return bool(record.waiting_for or record.detached)


def _recover(context: "Context", record: JobRecord) -> tuple[int, int]:
    leases = context.leases
    if _is_sent_later(record) and not record.superseded:
        return 0, 0
    if record.submitter == leases.me or not leases.is_open(record.submitter):
        return 0, 0
    job = context.open_job(record)
    return recover_job(job) if record.submitter or len(job.table.unsent) > job.interrupted_unwritten else (0, 0)


def recover(context: "Context") -> None:
    """Recover the jobs whose submitter has died, and log what cannot be settled yet."""
    problems: list[str] = []
    damaged = Damaged()
    for record in context.store.jobs(claimed_only=True, damaged=damaged):
        with _noting(problems, record):
            if record.submitter:
                _recover(context, record)
    for problem in (*map(str, damaged.values()), *problems):
        log.warning("An interrupted submission could not be settled yet. %s", problem)


def reconcile(context: "Context", watcher: "Watcher", managers: Iterable[Mapping[str, Any]]) -> Reconciliation:
    """Recover and look at every job, and remove stray clusters from the pools of the jobs and of `managers`."""
    adopted = failed = 0
    damaged = Damaged()
    records = context.store.jobs(damaged=damaged)
    problems = list(map(str, damaged.values()))
    places: list[tuple[Mapping[str, Any], Any]] = [(described, {}) for described in managers]
    for record in records:
        with _noting(problems, record):
            job = context.open_job(record)
            newly_adopted, newly_failed = _recover(context, record)
            adopted, failed = adopted + newly_adopted, failed + newly_failed
            if job.table.in_flight:
                watcher.look(job)
                with context.cache.changed:
                    job_ids = list(job.table.in_flight.values())
                job.drain(job_ids)
            if job.damage:
                raise job.damage
        places += [(record.manager, dict(pool)) for pool in ({}, *record.pools)]
    removed = _sweep(context, places, problems)
    context.store.prune()
    return Reconciliation(adopted, failed, removed, problems)


def _sweep(context: "Context", places: list[tuple[Mapping[str, Any], Any]], problems: list[str]) -> list[str]:
    """Sweep each pool once, however many managers with other settings lead to it."""
    distinct: dict[str, tuple[Mapping[str, Any], Any]] = {}
    for described, pool in places:
        key = (described["type"], sorted(pool_settings(described["settings"]).items()), sorted(pool.items()))
        distinct.setdefault(repr(key), (described, pool))
    removed: list[str] = []
    for described, pool in distinct.values():
        try:
            removed += context.manager(described).sweep(pool)
        except ConfigurationError as error:  # An old job's pool, such as a sandbox, no longer exists.
            log.info("Not looking for stray clusters of the manager %s: %s", described["name"], error)
        except PulsarLikeError as error:
            problems.append(f"Manager {described['name']}: {error}")
    return list(dict.fromkeys(removed))


@contextlib.contextmanager
def _noting(problems: list[str], record: JobRecord) -> Iterator[None]:
    """Note one job's error and go on to the next job, unless the whole store is out of order."""
    try:
        yield
    except NoSuchJob:
        pass
    except Exception as error:
        if isinstance(error, StoreError) and not isinstance(error, DamagedRecord):
            raise
        problems.append(f"Job {record.name}: {error if isinstance(error, PulsarLikeError) else repr(error)}")
