"""Implements Pulsar's manager `queued_htcondor`. `pulsar-like plug pulsar` makes it known to Pulsar."""

import contextlib
import logging
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

from pulsar.managers import status as pulsar_status
from pulsar.managers.base.external import JOB_FILE_EXTERNAL_ID, ExternalBaseManager
from pulsar.managers.stateful import JOB_FILE_PREPROCESSED, JOB_FILE_PREPROCESSING_FAILED, ActiveJobs

from .. import metrics
from ..htcondor import (
    CANCELLED,
    COMPLETE,
    FAILED,
    QUEUED,
    RUNNING,
    SUBMITTING,
    JobStatus,
    PulsarLikeError,
    Script,
    ScriptEngine,
    cluster_id,
    overlaid,
)
from .pulsar_kills import EarlyKills
from .sections import failure_exit_code, own_settings, refuse_misspelt_keys, without_pulsars_own

__all__ = ["HTCondorQueueManager"]

log = logging.getLogger(__name__)

#: Any other state is reported as `queued`. Pulsar has no held state, and Galaxy fails a job that is `lost`.
_STATUSES: dict[str, str] = {
    QUEUED: pulsar_status.QUEUED,
    RUNNING: pulsar_status.RUNNING,
    COMPLETE: pulsar_status.COMPLETE,
    FAILED: pulsar_status.FAILED,
    CANCELLED: pulsar_status.CANCELLED,
}
#: This file is kept apart from the tool's own exit code, which a job that is being stopped may still write.
_FAILURE_CODE = "failure_exit_code"


class HTCondorQueueManager(ExternalBaseManager):  # type: ignore[misc]
    manager_type = "queued_htcondor"

    def __init__(self, name: str, app: Any, **options: Any) -> None:
        super().__init__(name, app, **options)
        self._settings = own_settings(options)
        refuse_misspelt_keys(without_pulsars_own(options), f"Manager {name}")
        self._failure_exit_code = failure_exit_code(options)
        #: The live jobs that this process has given to the engine to send.
        self._started: set[str] = set()
        # Managers share the staging directory, and each has to tell its own jobs there.
        self._ledger_name = f".pulsar_like-{quote(name, safe='')}"
        stem = os.path.join(self.persistence_directory or self.staging_directory, self._ledger_name)
        self._early_kills = EarlyKills(f"{stem}-kills", f"Manager {name}")
        self._engine = ScriptEngine(f"{stem}-removals", self._settings, f"Manager {name}", self._ledger_name)
        metrics.observe(self._engine, name)
        self._index = ActiveJobs.from_manager(self)
        self._index_interrupted_launches()

    def _script(self, job_id: str) -> Script:
        paths = (
            self._job_directory(job_id).job_directory,
            self._job_file(job_id, "command.sh"),
            self._job_stdout_path(job_id),
            self._job_stderr_path(job_id),
            self._job_file(job_id, "job_condor.log"),
            self._return_code_path(job_id),
        )
        return Script(job_id, *map(os.path.abspath, paths))

    def _job_settings(self, job_id: str, submit_params: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return a job's settings. The manager's values beat the job's, as in `queued_condor`."""
        if submit_params is None:
            submit_params = self._job_directory(job_id).load_metadata("launch_config", {}).get("submit_params")
        return overlaid(submit_params or {}, self._settings)

    def launch(
        self,
        job_id: str,
        command_line: str,
        submit_params: Mapping[str, Any] | None = None,
        dependencies_description: Any = None,
        env: Sequence[Any] | None = None,
        setup_params: Mapping[str, Any] | None = None,
    ) -> None:
        """Submit a job. A refusal is reported by `get_status`, since Pulsar tells nobody what this method raises."""
        self._check_execution_with_tool_file(job_id, command_line)
        if not self._engine.knows(self._script_after_takeover(job_id)):
            # In a subshell, a command that calls `exit` still has its code written down.
            self._setup_job_file(
                job_id, f"( {command_line}\n)", dependencies_description, list(env or ()), setup_params
            )
        self._start(job_id, submit_params or {})

    def _start(self, job_id: str, submit_params: Mapping[str, Any] | None = None) -> None:
        self._started.add(job_id)
        status = self._engine.start(self._script(job_id), self._job_settings(job_id, submit_params))
        self._save_external_id(job_id, status)

    def _save_external_id(self, job_id: str, status: JobStatus) -> None:
        """Save HTCondor's id, which comes long after the launch if the job has to wait for a schedd."""
        if status.external_id and self._external_ids.get(job_id) != cluster_id(status):
            log.info("%s is HTCondor job %s", self._about(job_id), status.external_id)
            self._job_directory(job_id).store_metadata(JOB_FILE_EXTERNAL_ID, cluster_id(status), atomic=True)
            self._external_ids[job_id] = cluster_id(status)

    def _about(self, job_id: str) -> str:
        return self._engine.about(self._script(job_id))

    def _script_after_takeover(self, job_id: str) -> Script:
        """Return the job's script, after taking the job over if `queued_condor` submitted it."""
        script = self._script(job_id)
        if job_id not in self._external_ids:
            with contextlib.suppress(ValueError):  # If Pulsar's files are damaged, the ledger alone decides.
                if external_id := self._job_directory(job_id).load_metadata(JOB_FILE_EXTERNAL_ID):
                    self._engine.take_over(script, external_id, self._job_settings(job_id))
                    self._external_ids[job_id] = external_id
        return script

    def get_status(self, job_id: str) -> str:
        if self._was_cancelled(job_id):
            self._cancel(job_id)  # Pulsar may have died between recording the cancel and acting on it.
            return _STATUSES[CANCELLED]
        try:
            status = self._engine.poll([self._script_after_takeover(job_id)]).get(job_id, JobStatus(QUEUED))
            self._save_external_id(job_id, status)
            if status.state == SUBMITTING and job_id not in self._started:
                self._recover_active_job(job_id)  # Without a persistence_directory, Pulsar recovers no job itself.
            if status.state == FAILED:
                status = self._report(job_id, status)
        except (OSError, ValueError, PulsarLikeError):  # Galaxy would take an error for the end of the job.
            log.exception("%s: its status cannot be learned just now", self._about(job_id))
            status = JobStatus(QUEUED)
        return _STATUSES.get(status.state, _STATUSES[QUEUED])

    def _report(self, job_id: str, status: JobStatus) -> JobStatus:
        """Put a failure's reason where Pulsar's clients look, and return the status to tell them."""
        log.warning("%s failed (%s): %s", self._about(job_id), status.failure, status.message)
        reason = f"{status.message}\n".encode(errors="replace")
        try:
            with open(self._tool_stderr_path(job_id), "ab+") as stderr:
                stderr.seek(max(0, stderr.tell() - len(reason)))
                tail = stderr.read()
                if tail != reason:
                    stderr.write(reason if tail[-1:] in (b"", b"\n") else b"\n" + reason)
            if self._failure_exit_code:
                self._job_directory(job_id).store_metadata(_FAILURE_CODE, self._failure_exit_code)
                return status._replace(state=COMPLETE)
        except OSError as error:
            log.warning("%s: the reason for its failure cannot be written down: %s", self._about(job_id), error)
        return status

    def return_code(self, job_id: str) -> Any:
        return self._job_directory(job_id).load_metadata(_FAILURE_CODE) or super().return_code(job_id)

    def kill(self, job_id: str) -> None:
        directory = self._job_directory(job_id)
        if not directory.exists():
            self._early_kills.add(job_id)
        if directory.exists():  # The setup, which runs in another thread, may have made it just now.
            self._record_cancel(job_id)
        self._cancel(job_id)

    def _record_cancel(self, job_id: str) -> None:
        super()._record_cancel(job_id)
        if super()._was_cancelled(job_id):
            # Pulsar does not launch a cancelled job, and would report it as `preprocessing` for ever.
            self._job_directory(job_id).store_metadata(JOB_FILE_PREPROCESSED, True)
            self._early_kills.discard(job_id)

    def _was_cancelled(self, job_id: str) -> bool:
        """Say whether a job was cancelled. Pulsar asks before it stages a job's files and before it launches it."""
        if job_id in self._early_kills and self._job_directory(job_id).exists():
            log.info("Manager %s: job %s was killed before it was set up, and is not launched", self.name, job_id)
            self._record_cancel(job_id)
            return True
        return bool(super()._was_cancelled(job_id))

    def _cancel(self, job_id: str) -> None:
        try:
            self._engine.cancel(self._script_after_takeover(job_id))
        except (OSError, ValueError, PulsarLikeError):
            log.exception("%s could not be cancelled", self._about(job_id))

    def _kill_external(self, external_id: str) -> None:
        """Do nothing. Pulsar requires this method, but calls it only from the `kill` that ours replaces."""

    def clean(self, job_id: str) -> None:
        # Without its directory, nobody would own a job that still runs. So an error here keeps the directory.
        self._engine.cancel(self._script_after_takeover(job_id))
        self._index.deactivate_job(job_id)  # Otherwise Pulsar would ignore the next job with this id.
        self._deactivate_job(job_id)
        if self._job_directory(job_id).exists():
            self._early_kills.note_cleaned(job_id)
        self._early_kills.discard(job_id)
        super().clean(job_id)

    def _index_interrupted_launches(self) -> None:
        """Have Pulsar recover the jobs whose `launch` never returned, or they would be `preprocessing` for ever."""
        for job_id in os.listdir(self.staging_directory):
            directory = self._job_directory(job_id)
            ended = map(directory.has_metadata, (JOB_FILE_PREPROCESSED, JOB_FILE_PREPROCESSING_FAILED))
            if directory.contains_file(self._ledger_name) and not any(ended):
                log.warning("%s: its launch was interrupted, and is resumed", self._about(job_id))
                self._index.activate_job(job_id)
                directory.store_metadata(JOB_FILE_PREPROCESSED, True)

    def _recover_active_job(self, job_id: str) -> None:
        script = self._script_after_takeover(job_id)
        if self._was_cancelled(job_id):
            return  # The job must not be sent, and `get_status` finishes the cancellation.
        if self._engine.knows(script) and (job_id not in self._external_ids or self._engine.unsent(script)):
            # A schedd that is down is not to hold up Pulsar's start.
            threading.Thread(target=self._start, args=(job_id,), name=f"resume-{job_id}", daemon=True).start()

    def _deactivate_job(self, job_id: str) -> None:
        self._external_ids.pop(job_id, None)
        self._started.discard(job_id)

    def shutdown(self, timeout: float | None = None) -> None:
        self._engine.shutdown(10.0 if timeout is None else timeout)
        super().shutdown(timeout)
