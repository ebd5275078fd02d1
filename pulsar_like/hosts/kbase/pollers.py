"""The dead-subjob detector and the stats backfiller."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from ...htcondor import (
    CANCELLED,
    COMPLETE,
    FAILED,
    FAILURE_REMOVED,
    FAILURE_SUBMIT,
    FAILURE_UNKNOWN,
    Attempt,
    Destination,
    JobStatus,
    Usage,
)
from ...htcondor.embed.clusters import Clusters
from ...htcondor.embed.procs import NO_RECORD, Proc, find_procs
from ...htcondor.schedd.base import REMOVE
from ...htcondor.schedd.lookup import at
from ...stores.mongo_calls import Conditional, Document
from .database import Collection
from .documents import ENDED, ERROR, OWED, SUBMITTED, TIMES, VERSION, marked, now, transition
from .ledger import JobLedger, read_at

log = logging.getLogger(__name__)
_JOBS_PER_BATCH = 200
_UNFINISHED = {"state": {"$nin": list(ENDED)}}
_NO_STATS = {"stats.missing": None}
_PROJECTION = {"$project": {"id": 1, "sub_id": 1, "state": 1, "_update_time": 1, **TIMES}}

_NO_JOB = JobStatus(FAILED, FAILURE_SUBMIT, message="Its job was never saved, or has been deleted.")
_UNREPORTED = JobStatus(FAILED, FAILURE_UNKNOWN, 0, message="It exited with code 0, but never reported its result.")
_STOPPED = {
    FAILED: JobStatus(FAILED, FAILURE_REMOVED, message="It was stopped, because its job is in error."),
    CANCELLED: JobStatus(CANCELLED, message="It was stopped, because its job was canceled."),
}


class _Subjob(NamedTuple):
    document: Document
    #: None if the job does not exist.
    job: Attempt | None
    proc: Proc | None


@dataclass
class Pollers:
    jobs: JobLedger
    subjobs: Collection
    clusters: Clusters
    #: Steps 2 to 4 for many jobs.
    resolve: Callable[[Sequence[Attempt]], list[Attempt]]
    roll_up: Callable[[str], None]
    destination: Destination
    container_attribute: str
    give_up_after: float

    def _batches(self, match: Document, asked: Callable[[Document], bool]) -> Iterator[list[_Subjob]]:
        """The matching subjobs with their jobs, resolved, and the procs of those that are to be `asked` about."""
        job_ids = sorted(self.subjobs.ids(match))
        for start in range(0, len(job_ids), _JOBS_PER_BATCH):
            batch = job_ids[start : start + _JOBS_PER_BATCH]
            subjobs = self.subjobs.read({"id": {"$in": batch}, "sub_id": {"$type": "number"}, **match}, _PROJECTION)
            jobs = {job.job_id: job for job in self.resolve(list(self.jobs.read(batch).values())) if job.tag}
            others = [job_id for job_id in batch if job_id not in jobs]
            absent = set(others) - self.jobs.collection.ids({"id": {"$in": others}}) if others else set()
            procs: dict[tuple[str, int], Proc] = {}
            for _ in range(2):  # One empty answer is no proof that a proc is gone.
                wanted: dict[str, list[int]] = {}
                for subjob in filter(asked, subjobs):
                    if (subjob["id"], subjob["sub_id"]) not in procs:
                        wanted.setdefault(subjob["id"], []).append(subjob["sub_id"])
                found = find_procs(self.clusters.recorded.lookup, list(jobs.values()), wanted, self.container_attribute)
                procs = {**found, **procs}
            yield [
                _Subjob(subjob, jobs.get(subjob["id"]), procs.get((subjob["id"], subjob["sub_id"])))
                for subjob in subjobs
                if subjob["id"] in jobs or (subjob["id"] in absent and self._expired(subjob))
            ]

    def _expired(self, subjob: Document) -> bool:
        """Subjobs are saved before their job, so only an old one is an orphan."""
        saved = subjob.get("_began")
        return isinstance(saved, datetime) and now(subjob) - saved.timestamp() > self.give_up_after

    def _heard_of_lately(self, subjob: Document) -> bool:
        """A container that has started can outlive the schedd's record of it, and still report."""
        grace = self.destination["missing_log_grace" if subjob.get("state") == SUBMITTED else "forgotten_job_grace"]
        heard = subjob.get("_update_time") or subjob.get("_began")
        return isinstance(heard, datetime) and now(subjob) - heard.timestamp() < grace

    def detect_dead_subjobs(self) -> int:
        failed = 0
        for batch in self._batches({"$or": [_UNFINISHED, {OWED: True}]}, lambda _: True):
            deaths = [(subjob, self._death(subjob)) for subjob in batch if subjob.document.get("state") not in ENDED]
            failed += self.subjobs.write([_failure(subjob, death) for subjob, death in deaths if death])
            self.clusters.release([job for _, job, proc in batch if job and proc and proc.gated])
            self._pay(batch)
        for job_id in self.jobs.read(sorted(self.jobs.collection.ids({OWED: True}))):
            if self._rolled_up(job_id):
                self.jobs.collection.write([({"id": job_id}, {"$unset": {OWED: ""}})])
        return failed

    def _death(self, subjob: _Subjob) -> JobStatus | None:
        document, job, proc = subjob
        if job is None:
            return _NO_JOB
        stopped = _STOPPED.get(job.status.state)
        if job.cluster is None:
            return job.status if job.settled and job.status.state != CANCELLED else stopped
        if proc is None and not job.status.final and self._heard_of_lately(document):
            return None
        outcome = proc.outcome(self.destination, read_at(job)) if proc else NO_RECORD
        if outcome is None or (stopped and outcome.failure in (FAILURE_REMOVED, FAILURE_UNKNOWN)):
            return stopped
        return _UNREPORTED if outcome.state == COMPLETE else outcome

    def _pay(self, batch: list[_Subjob]) -> None:
        """Do what is owed for failed subjobs. The database says which: a container's report can come first."""
        job_ids = list({subjob.document["id"] for subjob in batch})
        marks = {one["_id"] for one in self.subjobs.read({"id": {"$in": job_ids}, OWED: True}, _PROJECTION)}
        owed = [subjob for subjob in batch if subjob.document["_id"] in marks]
        queued = [at(job, proc.ad) for _, job, proc in owed if job and proc and proc.in_queue]
        self.clusters.recorded.lookup.act(REMOVE, queued)
        unpaid = {job_id for job_id in {job.job_id for _, job, _ in owed if job} if not self._rolled_up(job_id)}
        paid = [subjob["_id"] for subjob, _, _ in owed if subjob["id"] not in unpaid]
        self.subjobs.write([({"_id": key}, {"$unset": {OWED: ""}}) for key in paid])

    def _rolled_up(self, job_id: str) -> bool:
        try:
            self.roll_up(job_id)
        except Exception:
            log.exception("roll_up failed for the job %r. The next pass calls it again.", job_id)
            return False
        return True

    def backfill_stats(self) -> int:
        filled = 0
        for batch in self._batches(_NO_STATS, lambda subjob: subjob.get("state") in ENDED):
            filled += self.subjobs.write([write for write in map(_stats, batch) if write])
        return filled


def _failure(subjob: _Subjob, death: JobStatus) -> Conditional:
    update = {
        **transition(ERROR),
        **marked(failure=death.failure or death.state, owed=True),
        "admin_error": {"$literal": death.message},
        "exit_code": {"$ifNull": ["$exit_code", death.exit_code]},
    }
    return {"_id": subjob.document["_id"], **_UNFINISHED}, [{"$set": update}]


def _stats(subjob: _Subjob) -> Conditional | None:
    """The write that settles a subjob's stats, if they can be settled yet."""
    document, job, proc = subjob
    usage: Usage | None = Usage()
    if job is None:
        reason = _NO_JOB.message
    elif job.cluster is None and job.settled:
        reason = "Its job will never have a cluster id."
    elif job.cluster is None or document.get("state") not in ENDED:
        return None
    else:
        usage, reason = (proc.usage(), "It never started.") if proc else (usage, NO_RECORD.message)
    if usage is None:
        return None
    figures = {name: getattr(usage, name) for name in ("cpu_seconds", "wall_seconds", "peak_memory_mib")}
    missing = all(figure is None for figure in figures.values())
    stats = {"version": VERSION, **figures, "missing": missing, "reason": reason if missing else None}
    # Of two backfillers, the one that has figures wins.
    condition = _NO_STATS if missing else {"stats.missing": {"$ne": False}}
    return {"_id": document["_id"], **condition}, {"$set": {"stats": stats}}
