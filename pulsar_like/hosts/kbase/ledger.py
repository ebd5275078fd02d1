"""Presents the service's `jobs` collection as a ledger. This is the data layer."""

import logging
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from ...htcondor import (
    FAILED,
    QUEUED,
    SUBMITTING,
    Attempt,
    Change,
    Clusters,
    ConfigurationError,
    JobStatus,
    Ledger,
    StoreError,
)
from ...stores.mongo_calls import Document
from .database import Collection
from .documents import (
    CREATED,
    ENDED,
    ERROR,
    MARKS,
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
from .errors import ClusterIdConflict, JobNotInDatabase
from .schema import Schema

log = logging.getLogger(__name__)
_KBASE = Schema()
_IDS = "htcondor_details.cluster_id"
_FIELDS = ("id", "state", _IDS, MARKS, "job_input.cluster", "job_input.num_containers")
_PROJECTION = {"$project": {**dict.fromkeys(_FIELDS, 1), **TIMES, **TYPES}}


def cluster_id_of(job: object, schema: Schema = _KBASE) -> int | None:
    """Return the current id of a document or a model object, which is the last in its list."""
    ids = field(job, *schema.path(_IDS).split("."))
    if ids is not None and not (isinstance(ids, list | tuple) and all(isinstance(one, int) for one in ids)):
        raise StoreError(
            f"The job {field(job, schema.path('id'))!r} has {ids!r} as {schema.path(_IDS)}, not a list of whole numbers"
        )
    return int(ids[-1]) if ids else None


def check_cluster_id(cluster_id: int) -> int:
    if isinstance(cluster_id, bool) or not isinstance(cluster_id, int) or not 0 < cluster_id < 2**31:
        raise ConfigurationError(f"{cluster_id!r} is not a cluster id")
    return cluster_id


def _job_id(job: object, schema: Schema = _KBASE) -> str:
    job_id = job if isinstance(job, str) else field(job, schema.path("id"))
    if not isinstance(job_id, str) or not job_id:
        raise ConfigurationError(f"Expected a job's id, or a job that has a text as its `id`, not {job!r:.200}")
    return job_id


def _attempt(job: Document) -> Attempt:
    """Turn a job's document into an attempt, whose tag is the job's id and whose notes are the document."""
    try:
        Clusters.check_tag(job["id"])
        began, ended = job["_began"].timestamp(), ENDED.get(job["state"])
    except (ConfigurationError, KeyError, AttributeError, TypeError):
        raise StoreError(f"The job {job['id']!r} lacks a state or a time, or has an id that cannot be a tag") from None
    if odd := odd_fields(job):
        raise StoreError(f"The job {job['id']!r} has a value of an unexpected type in {', '.join(odd)}")
    cluster, gave_up = cluster_id_of(job), field(job, MARKS, "gave_up")
    status = JobStatus(ended or (SUBMITTING if cluster is None else QUEUED))
    if gave_up:
        status = JobStatus(ended or FAILED, gave_up["failure"], message=gave_up["message"])
    remove = status.final and not gave_up
    # The schedd is that of the id that we recorded. The service may have appended another since.
    schedd = field(job, MARKS, "schedd") if field(job, MARKS, "schedd_of") == cluster else None
    attempt = Attempt(job["id"], 1, status, job["id"], began, cluster=cluster, removal_owed=remove, notes=job)
    return attempt._replace(schedd=schedd or "")


def _attempts(jobs: Sequence[Document]) -> dict[str, Attempt]:
    """A damaged document is logged and left out, so that it holds up no other job."""
    attempts = {}
    for job in jobs:
        try:
            attempts[job["id"]] = _attempt(job)
        except StoreError as error:
            log.warning("%s. It is skipped.", error)
    return attempts


def read_at(attempt: Attempt) -> float:
    return now(attempt.notes or {})


def _transition(state: str) -> Document:
    """Return a job's transition, with the fields by which the service sends a notification of it."""
    return transition(state, trans_id=str(uuid.uuid4()), notif_sent=False)


class JobLedger(Ledger):
    """Holds the jobs whose `job_input.cluster` is `site`. Without one, all must have the same. Its calls block."""

    owner = "kbase"
    patience = 0.0  # The collection repeats its calls itself.

    def __init__(self, database: Any, site: str | None = None, schema: Schema = _KBASE, dry_run: bool = False) -> None:
        self.collection = Collection(database, schema.jobs, schema, dry_run)
        self._site = site
        self._sites_seen: set[str] = set()
        self._has_surveyed_sites = False

    def check_site(self) -> None:
        """Raise ConfigurationError if no site is named and the database has several. This reads all jobs once."""
        if self._site is None and not self._has_surveyed_sites:
            groups = self.collection.read({}, {"$group": {"_id": "$job_input.cluster"}})
            self._note_sites([group["_id"] for group in groups])
            self._has_surveyed_sites = bool(groups)

    def _note_sites(self, sites: Sequence[object]) -> None:
        self._sites_seen.update(repr(site) for site in sites if site is not None)
        if len(self._sites_seen) > 1:
            raise ConfigurationError(
                f"The database has jobs of the sites {', '.join(sorted(self._sites_seen))}, and those that run"
                " elsewhere would be given up. Name the one that runs on this pool in `site`."
            )

    def add_cluster_id(self, job: Mapping[str, Any], cluster_id: int) -> None:
        """Append an id to a job as it was read, and move it on from `created` in the same update.

        Raises ClusterIdConflict if the list or the state has changed since, or the job has been given up.
        """
        self._add_cluster_id(self.collection.schema.document(job), cluster_id, "")

    def _add_cluster_id(self, job: Mapping[str, Any], cluster_id: int, schedd: str) -> None:
        ids = [*(field(job, "htcondor_details", "cluster_id") or ()), check_cluster_id(cluster_id)]
        update = merged("htcondor_details", {"cluster_id": ids})
        marks: Document = {"schedd": schedd, "schedd_of": cluster_id} if schedd else {}
        if job["state"] == CREATED:
            update, marks = {**update, **_transition(SUBMITTED)}, {**marks, "owed": True}
        sentence = f"record the cluster id {cluster_id}" + (f" on {schedd}" if schedd else "")
        self._update(job, {**update, **(marked(**marks) if marks else {})}, sentence)

    def _give_up(self, job: Mapping[str, Any], outcome: JobStatus) -> None:
        update = marked(gave_up={"failure": outcome.failure, "message": outcome.message})
        if job["state"] in UNDER_WAY:
            details = f"No cluster id was recorded ({outcome.failure}). {outcome.message}"
            update.update(_transition(ERROR), **unless_set(error=outcome.message, admin_error=details))
        self._update(job, update, f"give it up ({outcome.failure}). {outcome.message}")

    def _update(self, job: Mapping[str, Any], update: Document, sentence: str) -> None:
        ids = field(job, "htcondor_details", "cluster_id")
        # Only this test takes an absent, a null and an empty list alike.
        same_list = {_IDS: {"$eq": ids}} if ids else {f"{_IDS}.0": {"$exists": False}}
        unchanged = {"id": _job_id(job), "state": {"$eq": job["state"]}, f"{MARKS}.gave_up": None, **same_list}
        if not self.collection.write([((unchanged, [{"$set": update}]), f"Job {job['id']!r}: {sentence}")]):
            raise ClusterIdConflict(f"The job {job['id']!r} has changed since it was read")

    def write(self, changes: Sequence[Change]) -> bool:
        return all([self._write(old, new) for old, new in changes])  # noqa: C419

    def _write(self, old: Attempt, new: Attempt) -> bool:
        job = old.notes or {}
        try:
            if new.cluster is None:
                self._give_up(job, new.status)
            else:
                self._add_cluster_id(job, new.cluster, new.schedd)
        except ClusterIdConflict as conflict:
            again = self.read([old.job_id]).get(old.job_id)
            if again and again.unrecorded and field(again.notes, "state") == job["state"]:
                message = f"The cluster-id list of the live job {old.job_id!r} has changed, but it still has no id"
                raise ValueError(message) from conflict
            return False
        return True

    def _documents(self, match: Document, *stages: Document) -> list[Document]:
        if self._site is not None:
            return self.collection.read({**match, "job_input.cluster": {"$eq": self._site}}, *stages, _PROJECTION)
        self.check_site()
        jobs = self.collection.read(match, *stages, _PROJECTION)
        self._note_sites([field(job, "job_input", "cluster") for job in jobs])  # A second site can come at any time.
        return jobs

    def read(self, job_ids: Sequence[str]) -> dict[str, Attempt]:
        return _attempts(self._documents({"id": {"$in": list(job_ids)}}))

    def latest_recorded(self) -> list[Attempt]:
        """Return some of the newest jobs that have a cluster id."""
        recorded = {"id": {"$type": "string"}, f"{_IDS}.0": {"$exists": True}}
        return list(_attempts(self._documents(recorded, {"$sort": {"_id": -1}}, {"$limit": 20})).values())

    def require(self, job: object) -> Attempt:
        """Read a job as it is now. Raises JobNotInDatabase."""
        job_id = _job_id(job, self.collection.schema)
        found = self._documents({"id": job_id})
        if not found:
            self.collection.await_majority(job_id)
            found = self._documents({"id": job_id})
        if not found:
            raise JobNotInDatabase(
                f"There is no job {job_id!r}" + (f" for the site {self._site!r}" if self._site else "")
            )
        return _attempt(found[0])
