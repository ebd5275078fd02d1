"""Implements the dead-subjob detector and the stats backfiller."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from ...htcondor import (
    CANCELLED,
    COMPLETE,
    FAILED,
    FAILURE_REMOVED,
    FAILURE_SUBMIT,
    FAILURE_UNKNOWN,
    NO_RECORD,
    Attempt,
    Clusters,
    Destination,
    JobStatus,
    Observer,
    Proc,
    Usage,
)
from ...stores.mongo_calls import Document
from .database import Collection, Write, on_loop, report
from .documents import (
    CREATED,
    ENDED,
    ERROR,
    MARKS,
    PENDING,
    RECOVERING,
    STATES,
    STATS_VERSION,
    SUBMITTED,
    TIMES,
    TYPES,
    UNDER_WAY,
    field,
    marked,
    merged,
    now,
    odd_fields,
    transition,
    unless_set,
)
from .ledger import JobLedger, cluster_id_of, read_at

log = logging.getLogger(__name__)
_JOBS_PER_BATCH = 200
_NOT_ENDED = {"state": {"$nin": list(ENDED)}}
#: Our figures go here if the service keeps something of its own in `stats`.
_SPARE_STATS = f"{MARKS}.stats"
_NO_STATS = {"stats.missing": {"$nin": [True, False]}, _SPARE_STATS: None}
# A plain test for null would also match a list that holds a null.
_STATS_UNUSED = {"$in": [{"$type": "$stats"}, ["missing", "null"]]}
_FIELDS = {"id": 1, "sub_id": 1, "state": 1, "_update_time": 1, "_stats_unused": _STATS_UNUSED}
_PROJECTION = {"$project": {**_FIELDS, **TIMES, **TYPES}}

#: On a subjob that failed, this mark has the time of its first transition. A recovery begins the transitions anew.
_RUN = f"{MARKS}.run"
_RECOVERED = {_RUN: {"$type": "date"}, "$expr": {"$lt": [f"${_RUN}", {"$min": "$transition_times.time"}]}}
_STATS_ARE_OURS = {
    "$and": [{"$eq": ["$stats.version", STATS_VERSION]}, {"$eq": [{"$type": "$stats.missing"}, "bool"]}],
}

_UNMARK = {"$unset": {PENDING: ""}}
_NO_JOB = JobStatus(FAILED, FAILURE_SUBMIT, message="Its job was never saved, or has been deleted.")
_UNREPORTED = JobStatus(FAILED, FAILURE_UNKNOWN, 0, message="It exited with code 0, but never reported its result.")
_CANCELED = JobStatus(CANCELLED, message="It was stopped, because its job was canceled.")

_Procs = dict[tuple[str, int], Proc]


class _Subjob(NamedTuple):
    document: Document
    #: This is None if the job does not exist.
    job: Attempt | None
    proc: Proc | None
    #: This is true if we cannot tell which proc is this subjob's, so that nothing may be concluded about it.
    in_doubt: bool


@dataclass
class Pollers:
    jobs: JobLedger
    subjobs: Collection
    clusters: Clusters
    #: This looks up the jobs that have no cluster id, and records an id or gives the job up.
    resolve: Callable[[Sequence[Attempt]], list[Attempt]]
    roll_up: Callable[[str], object] | None
    destination: Destination
    container_attribute: str
    give_up_after: float
    #: This logs a warning once.
    warn: Callable[[str], None]
    observer: Observer

    def _batches(self, match: Document, asked: Callable[[Document], bool]) -> Iterator[list[_Subjob]]:
        """Yield the matching subjobs with their resolved jobs. HTCondor is asked for the procs of the `asked` ones."""
        self._forget_earlier_runs()
        job_ids = sorted(self.subjobs.ids(match))
        for start in range(0, len(job_ids), _JOBS_PER_BATCH):
            batch = job_ids[start : start + _JOBS_PER_BATCH]
            subjobs = self.subjobs.read({"id": {"$in": batch}, "sub_id": {"$type": "number"}, **match}, _PROJECTION)
            subjobs = [subjob for subjob in subjobs if self._is_understood(subjob, "A subjob of the job")]
            known = [job for job in self.jobs.read(batch).values() if self._is_understood(job.notes or {}, "The job")]
            jobs = {job.job_id: job for job in self.resolve(known) if job.tag}
            others = [job_id for job_id in batch if job_id not in jobs]
            absent = set(others) - self.jobs.collection.ids({"id": {"$in": others}}) if others else set()
            procs, in_doubt = self._find_procs(jobs, [subjob for subjob in subjobs if asked(subjob)])
            growing = {job_id for (job_id, _), proc in procs.items() if proc.more_may_follow}
            found = []
            for one in subjobs:
                job_id, proc = one["id"], procs.get((one["id"], one["sub_id"]))
                if job_id in jobs or (job_id in absent and self._expired(one)):
                    unsure = job_id in in_doubt or (proc is None and job_id in growing)
                    found.append(_Subjob(one, jobs.get(job_id), proc, unsure))
            yield found

    def _forget_earlier_runs(self) -> None:
        """Take our verdict and our stats off the subjobs that the service has recovered since."""
        cleared = {"stats": {"$cond": [_STATS_ARE_OURS, "$$REMOVE", "$stats"]}, MARKS: "$$REMOVE"}
        self.subjobs.write(
            [
                (({"_id": one["_id"], **_RECOVERED}, [{"$set": cleared}]), f"{_name(one)}: forget its earlier run")
                for one in self.subjobs.read(_RECOVERED, _PROJECTION)
            ]
        )

    def _is_understood(self, document: Mapping[str, Any], what: str) -> bool:
        state, odd = document.get("state"), odd_fields(document)
        if odd:
            self.warn(f"{what} {document['id']!r} has an unexpected type in {odd[0]}. It is skipped.")
        elif state not in STATES:
            self.warn(f"{what} {document['id']!r} is in the unknown state {state!r:.80}. It is skipped.")
        return state in STATES and state != RECOVERING and not odd

    def _find_procs(self, jobs: Mapping[str, Attempt], subjobs: Sequence[Document]) -> tuple[_Procs, set[str]]:
        """Return the procs by job id and number, and the ids of the jobs whose procs cannot be identified."""
        wanted: dict[str, list[int]] = {}
        for subjob in subjobs:
            wanted.setdefault(subjob["id"], []).append(subjob["sub_id"])
        procs, doubts = self.clusters.procs(list(jobs.values()), wanted)
        # ProcId can stand in for the container's number only where the subjobs count from 0, as procs do.
        unnumbered = {job_id for (job_id, _), proc in procs.items() if proc.ad.get(self.container_attribute) is None}
        from_zero = self.subjobs.ids({"id": {"$in": list(unnumbered)}, "sub_id": 0}) if unnumbered else set()
        for job_id in unnumbered - from_zero:
            doubts[job_id] = f"Its procs have no {self.container_attribute}: check container_attribute."
        for job_id, reason in doubts.items():
            self.warn(f"The subjobs of the job {job_id!r} are left alone. {reason}")
        return {key: proc for key, proc in procs.items() if key[0] not in doubts}, set(doubts)

    def _expired(self, subjob: Document) -> bool:
        """Say whether a subjob is old enough to be an orphan. The service saves subjobs before their job."""
        saved = subjob.get("_began")
        return isinstance(saved, datetime) and now(subjob) - saved.timestamp() > self.give_up_after

    def _reported_lately(self, subjob: Document) -> bool:
        """Say whether a subjob has reported within its grace. A container can outlive the schedd's record of it."""
        grace = self.destination["missing_log_grace" if subjob.get("state") == SUBMITTED else "forgotten_job_grace"]
        reported = subjob.get("_update_time") or subjob.get("_began")
        return isinstance(reported, datetime) and now(subjob) - reported.timestamp() < grace

    def detect_dead_subjobs(self) -> int:
        failed, recorded = 0, set[str]()
        for batch in self._batches({"$or": [_NOT_ENDED, {PENDING: True}]}, lambda _: True):
            live = [subjob for subjob in batch if subjob.document["state"] in UNDER_WAY and not subjob.in_doubt]
            deaths = [(subjob, self._death(subjob)) for subjob in live]
            failed += self._fail([(subjob, death) for subjob, death in deaths if death])
            self.clusters.open([one.job for one in batch if one.job and one.proc and one.proc.behind_barrier])
            self._finish_failures(batch, [subjob for subjob, death in deaths if death])
            recorded.update(one.job.job_id for one in batch if one.job and _has_just_left_created(one.job))
        marked_jobs = self.jobs.collection.ids({PENDING: True}) | (recorded if self.subjobs.dry_run else set())
        for job_id, job in self.jobs.read(sorted(marked_jobs)).items():
            if field(job.notes, "state") != RECOVERING and self._rolled_up(job_id):
                self.jobs.collection.write([(({"id": job_id}, _UNMARK), f"Job {job_id!r}: clear our mark")])
        return failed

    def _fail(self, deaths: Sequence[tuple[_Subjob, JobStatus]]) -> int:
        """Write each kind of failure by itself, since a write tells only how many of its subjobs it has changed."""
        failed = 0
        for kind in dict.fromkeys(death.failure for _, death in deaths):
            alike = [(subjob, death) for subjob, death in deaths if death.failure == kind]
            written = self.subjobs.write([_failure(subjob, death) for subjob, death in alike])
            for subjob, death in alike[:written]:
                self.observer.outcome(subjob.document["id"], death)
            failed += written
        return failed

    def _death(self, subjob: _Subjob) -> JobStatus | None:
        document, job, proc = subjob.document, subjob.job, subjob.proc
        if job is None:
            return _NO_JOB
        stopped = _why_stopped(job)
        if job.cluster is None:
            return stopped
        if proc is None and not job.status.final and self._reported_lately(document):
            return None
        outcome = proc.outcome(self.destination, read_at(job)) if proc else NO_RECORD
        if outcome is None or (stopped and outcome.failure in (FAILURE_REMOVED, FAILURE_UNKNOWN)):
            return stopped
        return _UNREPORTED if outcome.state == COMPLETE else outcome

    def _finish_failures(self, batch: list[_Subjob], failed: list[_Subjob]) -> None:
        """Call `roll_up` for the subjobs that we have failed, remove their procs if nobody can want them, and unmark.

        The marks are read again, because a container's own report can have beaten our write.
        """
        job_ids = list({subjob.document["id"] for subjob in batch})
        marks = {one["_id"] for one in self.subjobs.read({"id": {"$in": job_ids}, PENDING: True}, _PROJECTION)}
        marks.update(subjob.document["_id"] for subjob in failed if self.subjobs.dry_run)
        pending = [subjob for subjob in batch if subjob.document["_id"] in marks]
        self.clusters.remove([(one.job, one.proc) for one in pending if one.job and one.proc and _why_stopped(one.job)])
        to_repeat = {job_id for job_id in {one.job.job_id for one in pending if one.job} if not self._rolled_up(job_id)}
        # A subjob in doubt may still have a proc on a schedd that did not answer.
        done = [one.document for one in pending if one.document["id"] not in to_repeat and not one.in_doubt]
        self.subjobs.write([(({"_id": one["_id"]}, _UNMARK), f"{_name(one)}: clear our mark") for one in done])

    def _rolled_up(self, job_id: str) -> bool:
        try:
            if self.roll_up and not self.subjobs.dry_run:
                result = self.roll_up(job_id)
                if inspect.isawaitable(result):
                    on_loop(result)
            report(f"Job {job_id!r}: call roll_up", self.subjobs.dry_run)
        except Exception:
            log.exception("roll_up failed for the job %r. The next pass calls it again.", job_id)
            return False
        return True

    def backfill_stats(self) -> int:
        filled = 0
        for batch in self._batches(_NO_STATS, lambda subjob: subjob.get("state") in ENDED):
            filled += self.subjobs.write([write for write in map(_stats, batch) if write])
        return filled


def _name(subjob: Document) -> str:
    return f"Job {subjob['id']!r}, subjob {subjob['sub_id']}"


def _why_stopped(job: Attempt) -> JobStatus | None:
    """Return the outcome of the subjobs of a job that was canceled or given up. Any other job may be recovered."""
    if job.status.state == CANCELLED:
        return _CANCELED
    return job.status if job.settled else None


def _as_read(subjob: Document) -> Document:
    """Return the condition of a write that loses against the container's own report, and against a recovery."""
    return {"_id": subjob["_id"], "state": {"$eq": subjob["state"]}, "_update_time": subjob.get("_update_time")}


def _has_just_left_created(job: Attempt) -> bool:
    return job.cluster is not None and field(job.notes, "state") == CREATED and cluster_id_of(job.notes) is None


def _failure(subjob: _Subjob, death: JobStatus) -> Write:
    began = subjob.document.get("_began")
    update = {
        **transition(ERROR),
        **marked(failure=death.failure or death.state, message=death.message, owed=True, run=began),
        **unless_set(admin_error=death.message, exit_code=death.exit_code),
    }
    sentence = f"{_name(subjob.document)}: fail it ({death.failure or death.state}). {death.message}"
    return (_as_read(subjob.document), [{"$set": update}]), sentence


def _stats(subjob: _Subjob) -> Write | None:
    """Return the write that settles a subjob's stats, or None if they cannot be settled yet."""
    document, job, proc = subjob.document, subjob.job, subjob.proc
    usage: Usage | None = Usage()
    if job is None:
        reason = _NO_JOB.message
    elif job.cluster is None and job.settled:
        reason = "Its job will never have a cluster id."
    elif job.cluster is None or document["state"] not in ENDED or subjob.in_doubt:
        return None
    else:
        usage, reason = (proc.usage(), "It never started.") if proc else (usage, NO_RECORD.message)
    if usage is None:
        return None
    figures = {name: getattr(usage, name) for name in ("cpu_seconds", "wall_seconds", "peak_memory_mib")}
    missing = all(figure is None for figure in figures.values())
    stats = {"version": STATS_VERSION, **figures, "missing": missing, "reason": reason if missing else None}
    sentence = f"{_name(document)}: " + (f"mark its stats as missing. {reason}" if missing else "write its stats")
    marks = {"run": document.get("_began")} if document["state"] == ERROR else {}
    # Of two backfillers, the one that has figures wins.
    if not document["_stats_unused"]:
        free = {_SPARE_STATS: None} if missing else {f"{_SPARE_STATS}.missing": {"$ne": False}}
        return ({**_as_read(document), **free}, [{"$set": marked(stats=stats, **marks)}]), sentence
    ours_without_figures = {
        "stats.version": STATS_VERSION,
        "stats.missing": True,
        **{f"stats.{name}": None for name in figures},
    }
    replaceable = [{"$expr": _STATS_UNUSED}] if missing else [{"$expr": _STATS_UNUSED}, ours_without_figures]
    update = {**merged("stats", stats), **(marked(**marks) if marks else {})}
    return ({**_as_read(document), "$or": replaceable}, [{"$set": update}]), sentence
