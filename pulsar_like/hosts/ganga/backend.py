"""Implements the backend, which Ganga calls to submit, resubmit and kill jobs."""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

from GangaCore.Core.exceptions import BackendError, IncompleteJobSubmissionError
from GangaCore.Core.GangaRepository import getRegistry
from GangaCore.GPIDev.Adapters.ApplicationRuntimeHandlers import allHandlers
from GangaCore.GPIDev.Adapters.IBackend import IBackend
from GangaCore.GPIDev.Schema import Schema, SimpleItem, Version
from GangaCore.Utility.Config import getConfig, makeConfig

from ...htcondor import (
    CANCELLED,
    LOST,
    ConfigurationError,
    PulsarLikeError,
    ScheddError,
    StoreError,
    with_absolute_paths,
)
from . import NAME
from .jobs import (
    LIVE,
    apply_status,
    fill_backend,
    flush,
    ledger_directory,
    log,
    roll_up,
    set_status,
    statuses_of,
    subjobs_in,
)
from .specs import SpecBuilder
from .tracker import tracker


def _reported(doc: str, default: object = "") -> Any:
    return SimpleItem(defvalue=default, typelist=[str, int, None], protected=1, copyable=0, doc=doc)


class HTCondor(IBackend):  # type: ignore[misc]
    """Runs jobs on HTCondor through pulsar_like, and reports what really happened to each.

    j = Job(backend=HTCondor(settings={"request_memory": "2G", "request_walltime": "4h"}))
    """

    _category = "backends"
    _name = NAME
    _schema = Schema(
        Version(1, 0),
        {
            "settings": SimpleItem(
                defvalue={}, changable_at_resubmit=1, doc="pulsar_like's settings and HTCondor's submit commands"
            ),
            "id": _reported("HTCondor's job id"),
            "status": _reported("queued, running, held, complete, failed or cancelled"),
            "failure": _reported("The kind of failure or hold, such as exit_code, memory or walltime"),
            "exitcode": _reported("The exit code, if the program exited", None),
            "reason": _reported("Why the job failed or is held"),
            "actualCE": _reported("The machine that ran the job"),
        },
    )

    def _attribute_filter__set__(self, name: str, value: Any) -> Any:
        """Store the settings as plain data. Ganga saves them with `repr`, and could not load a Path, for example."""
        return with_absolute_paths(value) if name == "settings" and isinstance(value, dict) else value

    def __deepcopy__(self, memo: object = None) -> Any:
        """Copy the backend quickly. Splitting makes two copies for each subjob, and Ganga's own way is slow."""
        twin = self.getNew()
        twin._data = {name: item["defvalue"] for name, item in self._schema.allItems()}
        twin._data["settings"] = copy.deepcopy(self.settings)
        return twin

    # Ganga's default for keep_going is False, which looks the same as a user's choice. This backend always goes on.
    def master_submit(self, rjobs: Any, configs: Any, masterjobconfig: Any, keep_going: bool = True) -> bool:
        owner, jobs = self.getJobObject(), list(rjobs)
        try:
            tracker().engine.destination_for(self.settings)
        except PulsarLikeError as error:  # Ganga makes the job `new` again.
            raise BackendError(NAME, str(error)) from None
        _make_storable(owner, *jobs)
        with tracker().submitting(owner):
            for job in jobs:
                set_status(job, "submitting")
                job.info.increment()
            flush(owner)  # Recovery can only adopt subjobs that Ganga has saved.
            tracker().mark_for_recovery(owner)
            _send(owner, jobs, configs, masterjobconfig)
        if all(job.status == "failed" and (job is owner or not job.backend.id) for job in jobs):
            # Only this error leaves the job `failed`. A return makes it `submitted`, and any other error `new`.
            raise IncompleteJobSubmissionError(f"Job {jobs[0].fqid}: {jobs[0].backend.reason}")
        return True

    def master_resubmit(self, rjobs: Any, backend: Any = None) -> bool:
        owner, jobs = self.getJobObject(), list(rjobs)
        with tracker().submitting(owner):
            try:
                engine = tracker().engine
                engine.destination_for((backend or self).settings)
                configs = [job._getJobSubConfig([job])[0] for job in jobs]
                shared = owner._getJobMasterConfig()
                tracker().mark_for_recovery(owner)
                # A job that the user has forced to `failed` may still be running, so it is killed first.
                engine.reopen(engine.kill([job.fqid for job in jobs]))
            except Exception as error:
                # Ganga restores the status of the job that was resubmitted, but not of its master.
                if owner.master:
                    set_status(owner, "failed")
                    roll_up(owner.master)
                raise BackendError(NAME, str(error)) from error
            if backend:
                for job in (owner, *jobs):
                    job.backend.settings = dict(backend.settings)
            _make_storable(owner, *jobs)
            for job in jobs:
                set_status(job, "submitting")
            flush(owner)
            _send(owner, jobs, configs, shared)
        return True

    def master_kill(self) -> bool:
        owner = self.getJobObject()
        with tracker().lock:
            jobs = subjobs_in(owner, LIVE)
            try:
                if any(status.state == LOST for status in tracker().engine.status(jobs).values()):
                    cure = "condor_rm each backend.id, and then call force_status('failed', force=True)"
                    raise BackendError(NAME, f"The ledger of job {owner.fqid} is missing or damaged: {cure}")
                statuses = tracker().engine.kill(jobs)
            except PulsarLikeError as error:
                raise BackendError(NAME, str(error)) from error
            for key, status in statuses.items():
                # Ganga itself sets the status of the job on which `kill` was called.
                (fill_backend if jobs[key] is owner and status.state == CANCELLED else apply_status)(jobs[key], status)
            if not any(status.state == CANCELLED for status in statuses.values()):
                roll_up(owner.master or owner)
                raise BackendError(NAME, f"Job {owner.fqid} had already ended, and is {owner.status}")
        return True

    def remove(self) -> None:
        """Cancel what is left of the job, and keep its removals on record. Ganga is about to delete its ledger."""
        owner = self.getJobObject()
        # Templates and the jobs in the box have ids of their own, which can be the same as a job's.
        if owner._getRegistry() is not getRegistry("jobs") or not ledger_directory(owner.id).exists():
            return
        engine, job_ids = tracker().engine, list(statuses_of(owner))
        try:
            engine.kill(job_ids)
            engine.detach_removals(job_ids)
            engine.drain(job_ids=job_ids)
        except ScheddError as error:
            log.warning("Job %s leaves HTCondor's queue when the schedd is back and Ganga runs. %s", owner.fqid, error)
        except StoreError as error:  # This keeps Ganga from deleting the job.
            raise BackendError(NAME, f"{error}. Use condor_rm, then delete {ledger_directory(owner.id)}.") from error

    @staticmethod
    def master_updateMonitoringInformation(jobs: Any) -> None:
        tracker().wake()


def _make_storable(*jobs: Any) -> None:
    """Convert the values that were put into the settings in place, and pin the pool for a later resubmit."""
    for job in jobs:
        settings = with_absolute_paths(job.backend.settings)
        if repr(settings) != repr(job.backend.settings):
            job.backend.settings = settings


def _send(owner: Any, jobs: Sequence[Any], configs: Sequence[Any], shared_config: Any) -> None:
    """Take each job from `submitting` to `submitted` or `failed`.

    No ordinary error may get out: Ganga would delete the subjobs, whatever HTCondor has of them.
    """
    engine, size = tracker().engine, max(1, getConfig(NAME)["batch_size"])
    try:
        specs = SpecBuilder(owner.master or owner, shared_config)
        for start in range(0, len(jobs), size):
            batch = {job.fqid: job for job in jobs[start : start + size]}
            ready, statuses = {}, {}
            for (key, job), config in zip(batch.items(), configs[start : start + size], strict=True):
                try:
                    ready[key] = specs.build(job, config)
                except Exception as error:  # Each of Ganga's file types has errors of its own.
                    statuses.update(engine.abandon([key], f"The job could not be prepared: {error}"))
            statuses.update(engine.launch(ready))
            tracker().apply_statuses(batch, statuses)
            tracker().save_later(job for job in batch.values() if job.master and job.status == "submitted")
    except BaseException as error:
        rest = {job.fqid: job for job in jobs if job.status == "submitting"}
        with contextlib.suppress(StoreError):
            tracker().apply_statuses(rest, engine.abandon(rest, f"Not submitted: {str(error) or 'interrupted'}"))
            try:
                engine.open_barriers(rest)
            except (ScheddError, ConfigurationError) as cause:
                log.warning("Some of job %s can start only once Ganga monitors it. %s", owner.fqid, cause)
        if not isinstance(error, Exception):  # Ganga does not update the master after Ctrl-C.
            roll_up(owner.master or owner)
            raise
        if any(job.status == "submitting" for job in rest.values()):
            raise IncompleteJobSubmissionError(f"{error}. The next start of Ganga settles this job.") from error


def register() -> None:
    config = makeConfig(NAME, "The HTCondor backend of pulsar_like")
    config.addOption("settings", {}, "Settings and submit commands for every job. A job's own beat them.")
    config.addOption("batch_size", 500, "How many subjobs go to HTCondor at a time")
    config.addOption("poll_rate", 5.0, "Seconds between two looks at the live jobs")
    for application in allHandlers.getAllApplications("Condor"):
        allHandlers.add(application, NAME, allHandlers.get(application, "Condor"))
    output = getConfig("Output")
    for kind in output:
        if isinstance(output[kind], dict) and "backendPostprocess" in output[kind]:
            output[kind]["backendPostprocess"].setdefault(NAME, "client")
