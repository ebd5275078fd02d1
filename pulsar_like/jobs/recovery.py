"""Recovers what dead submitters have left, in the store and in the queue."""

import contextlib
import functools
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..htcondor import SUBMITTING, ConfigurationError, PulsarLikeError, StoreError
from ..stores import NOBODY, Damaged, DamagedRecord, JobRecord, pages, stages
from . import changes, reports, sending
from .errors import NoSuchJob
from .leases import Lease, change_record
from .overview import count_stages
from .session import Session
from .specs import pool_settings

log = logging.getLogger(__name__)

#: One mark in a job's record stands for its untouched subjobs, if there are more of them than this.
_MOST_MARKED_SINGLY = 1000


class Reconciliation(NamedTuple):
    """What `reconcile` did."""

    #: Of the subjobs that dead submitters left, how many the schedd had, and how many it did not.
    adopted: int
    not_submitted: int
    #: The ids of our procs that no live job owned.
    removed: list[str]
    #: What could not be settled, and why.
    problems: list[str]


def recover_job(session: Session, record: JobRecord) -> tuple[int, int]:
    """Recover a job's subjobs if its submitter is dead. Return how many of them were adopted, and how many failed."""
    store = session.store
    if session.leases.held_by(record.submitter) is not Lease.FREE:
        return 0, 0
    record = changes.finish_change(store, record)
    changes.retire(session, record)
    if record.waiting_for:
        return _recover_waiting_job(session, record)
    if record.detached:  # Its unsent subjobs are the driver's.
        return 0, 0
    with session.leases.as_submitter(record) as ours:
        if not ours:
            return 0, 0
        untouched = count_stages(store, [record])[record.uid].get(stages.UNTOUCHED, 0)
        # A callback needs each subjob's own outcome.
        marks_whole_job = record.interrupted or (untouched > _MOST_MARKED_SINGLY and not record.notify)
        unsent = (SUBMITTING,) if marks_whole_job else stages.UNSENT
        adopted = failed = 0
        for page in pages(store.each(record.uid, (*unsent, *stages.IN_FLIGHT))):
            statuses = session.manager(record.manager).recover([entry.id for entry in page])
            interrupted = [statuses[entry.id].interrupted for entry in page if entry.stage in unsent]
            adopted, failed = adopted + interrupted.count(False), failed + interrupted.count(True)
        if marks_whole_job and not record.interrupted:
            failed += untouched
            change_record(store, record, lambda r: r._replace(interrupted=True) if r.version == record.version else r)
        sending.open_barriers(session, record)
    if adopted or failed:
        log.info("Recovered %s: %d adopted, %d not submitted", record.name, adopted, failed)
    return adopted, failed


def _recover_waiting_job(session: Session, record: JobRecord) -> tuple[int, int]:
    """Recover only the submits that were under way when the job went back to waiting. The wait may never end."""
    half_sent = [subjob.id for subjob in session.store.subjobs_in(record.uid, [SUBMITTING]) if subjob.tag]
    if not half_sent:
        return 0, 0
    with session.leases.as_submitter(record, then=NOBODY) as ours:
        statuses = session.manager(record.manager).recover(half_sent) if ours else {}
    interrupted = [status.interrupted for status in statuses.values()]
    return interrupted.count(False), interrupted.count(True)


def recover(session: Session) -> None:
    """Recover the jobs whose submitter has died, and log what cannot be settled yet."""
    problems: list[str] = []
    damaged = Damaged()
    for record in session.store.jobs(only="claimed", damaged=damaged):
        with _noting(problems, record):
            recover_job(session, record)
    for problem in (*map(str, damaged.values()), *problems):
        log.warning("An interrupted submission could not be settled yet. %s", problem)


def reconcile(session: Session, managers: Iterable[Mapping[str, Any]]) -> Reconciliation:
    """Recover and look at every job, and remove stray clusters from the pools of the jobs and of `managers`."""
    adopted = failed = 0
    damaged = Damaged()
    records = session.store.jobs(damaged=damaged)
    problems = list(map(str, damaged.values()))
    places: list[tuple[Mapping[str, Any], Any]] = [(described, {}) for described in managers]
    for record in records:
        with _noting(problems, record):
            newly_adopted, newly_failed = recover_job(session, record)
            adopted, failed = adopted + newly_adopted, failed + newly_failed
            check = functools.partial(reports.report, session.store, picked=None, brief=True)
            changes.at_one_version(session.store, reports.refresh(session, record), check)
            reports.drain(session, record)
        places += [(record.manager, dict(pool)) for pool in ({}, *record.pools)]
    removed = _sweep(session, places, problems)
    session.store.prune()
    return Reconciliation(adopted, failed, removed, problems)


def _sweep(session: Session, places: list[tuple[Mapping[str, Any], Any]], problems: list[str]) -> list[str]:
    """Sweep each pool once, however many managers with other settings lead to it."""
    distinct: dict[str, tuple[Mapping[str, Any], Any]] = {}
    for described, pool in places:
        key = (described["type"], sorted(pool_settings(described["settings"]).items()), sorted(pool.items()))
        distinct.setdefault(repr(key), (described, pool))
    removed: list[str] = []
    for described, pool in distinct.values():
        try:
            removed += session.manager(described).sweep(pool)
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
