"""Lists what this library has in the schedds of a configuration, whichever host sent it. It changes nothing."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

from ..htcondor import HELD, QUEUED, RUNNING, SUBMITTING, Attempt, ConfigurationError, PulsarLikeError, ScheddError
from ..htcondor.core.destination import ScheddRoute
from ..htcondor.core.holds import BARRIER_ATTRIBUTE
from ..htcondor.core.values import conceal
from ..htcondor.schedd.base import Ad, ScheddClient
from ..htcondor.schedd.clients import Clients
from ..htcondor.schedd.idle import why_idle
from ..htcondor.schedd.lookup import Lookup
from ..htcondor.submitfile import barrier
from ..managers.config import ConfigSource
from ..stores.peek import peek
from . import files
from .findings import ERROR, NOTE, UNREACHABLE, Finding

# A job that is a whole cluster has a barrier, and carries its id in an attribute of its application's choice.
_OURS = f"isString({barrier.TAG_ATTRIBUTE}) || {BARRIER_ATTRIBUTE} =!= undefined"
_ATTRIBUTES = (
    *("ClusterId", "ProcId", "Owner", "QDate", "Iwd", "UserLog", barrier.TAG_ATTRIBUTE, barrier.JOB_ATTRIBUTE),
    *barrier.ATTRIBUTES,
)
#: This maps JobStatus to a state. With any other JobStatus, a job runs, is suspended or sends its output.
_STATES = {1: QUEUED, 3: "removed", 4: "ended", 5: HELD}
_REASONS = {
    SUBMITTING: "Its submitter has not let it start yet.",
    "removed": "It is leaving the queue.",
    "ended": "It stays in the queue until its host has fetched its output.",
}


class QueuedJob(NamedTuple):
    #: The host's id of the job. It is None for a job that is a whole cluster.
    job_id: str | None
    external_id: str
    state: str
    age_seconds: int
    #: The reason for a hold or a wait.
    reason: str
    owner: str | None
    directory: str | None
    #: For a subjob of the configuration's own store: its job's name, and the index that it first had.
    name: str | None = None
    subjob: int | None = None


class ScheddQueue(NamedTuple):
    #: The schedd's own name or, if it did not answer, the way to it. It is None for a section that is unusable.
    schedd: str | None
    #: The managers or Galaxy destinations that lead to it.
    sections: list[str]
    jobs: list[QueuedJob]
    findings: list[Finding]

    def as_dict(self) -> dict[str, Any]:
        """Return this as JSON data."""
        findings = [finding._asdict() for finding in self.findings]
        return dict(self._asdict(), jobs=[job._asdict() for job in self.jobs], findings=findings)


def queues(source: ConfigSource = None) -> Iterator[ScheddQueue]:
    """Ask all the schedds of our own, a Pulsar or a Galaxy configuration at once, and yield each as it answers.

    Raises ConfigurationError if the configuration cannot even be divided into sections.
    """
    file = files.read(source)
    routes: dict[tuple[str, str | None, str | None], tuple[ScheddRoute, list[str]]] = {}
    for written in file.sections:
        try:
            destination = written.destination()
        except ConfigurationError as error:
            yield ScheddQueue(None, [written.name], [], [Finding(ERROR, str(error))])
            continue
        for pool in destination.routes if destination else ():
            routes.setdefault((pool.config, pool.collector, pool.schedd), (pool, []))[1].append(written.name)
    # The clients close first, so that an interruption need not wait for a schedd that is stalled.
    with ThreadPoolExecutor(len(routes) + 1) as threads, contextlib.closing(Clients()) as clients:
        names = threads.submit(_job_names, file.store if routes else None)
        listed = set()
        for future in as_completed([threads.submit(_ask, clients, *route) for route in routes.values()]):
            found = future.result()
            # Two sections can reach one schedd by different routes.
            identity = (found.schedd, *((job.external_id, job.job_id, job.directory) for job in found.jobs))
            if identity not in listed or not found.jobs:
                listed.add(identity)
                yield found._replace(jobs=[_named(job, names.result()) for job in found.jobs])


def _job_names(store: str | None) -> dict[str, str]:
    with contextlib.suppress(PulsarLikeError):  # The jobs are then listed by id.
        return peek(store).names if store else {}
    return {}


def _named(job: QueuedJob, names: Mapping[str, str]) -> QueuedJob:
    uid, _, key = (job.job_id or "").rpartition(".")
    with contextlib.suppress(KeyError, ValueError):
        return job._replace(name=names[uid], subjob=int(key.partition("-")[0]))
    return job


def _ask(clients: Clients, pool: ScheddRoute, sections: list[str]) -> ScheddQueue:
    try:
        client = clients[pool]
        ads = sorted(client.query(_OURS, _ATTRIBUTES), key=lambda ad: (ad["ClusterId"], ad["ProcId"]))
    except (ScheddError, ConfigurationError) as error:
        level = UNREACHABLE if isinstance(error, ScheddError) else ERROR
        return ScheddQueue(pool.label, sections, [], [Finding(level, str(error))])
    name, waits, findings, now = pool.label, {}, [], time.time()
    try:
        name = client.name()
        waits = _waits(client, [ad for ad in ads if _state(ad) == QUEUED])
    except (ScheddError, ConfigurationError) as error:
        findings.append(Finding(NOTE, f"The pool could not be asked why jobs wait: {error}"))
    return ScheddQueue(name, sections, [_job(ad, waits, now) for ad in ads], findings)


def _external_id(ad: Ad) -> str:
    return f"{ad['ClusterId']}.{ad['ProcId']}"


def _state(ad: Ad) -> str:
    return SUBMITTING if barrier.is_behind_barrier(ad) else _STATES.get(ad["JobStatus"], RUNNING)


def _waits(client: ScheddClient, ads: list[Ad]) -> dict[str, str]:
    """Return the reason why each of these idle jobs waits, by its HTCondor id."""
    attempts = [
        Attempt(
            _external_id(ad),
            tag=str(ad.get(barrier.TAG_ATTRIBUTE) or ""),
            log=str(ad.get("UserLog") or ""),
            cluster=ad["ClusterId"],
            proc=ad["ProcId"],
        )
        for ad in ads
    ]
    return why_idle(Lookup(client), attempts) if attempts else {}


def _job(ad: Ad, waits: Mapping[str, str], now: float) -> QueuedJob:
    state, external_id = _state(ad), _external_id(ad)
    reason = str(ad.get("HoldReason", "")) if state == HELD else waits.get(external_id) or _REASONS.get(state, "")
    job_id, age = ad.get(barrier.JOB_ATTRIBUTE), max(0, int(now - ad.get("QDate", now)))
    return QueuedJob(job_id and str(job_id), external_id, state, age, conceal(reason), ad.get("Owner"), ad.get("Iwd"))
