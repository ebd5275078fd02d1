"""Implements a job runner for Galaxy. In job_conf.yml: `load: pulsar_like.hosts.galaxy:HTCondorJobRunner`."""

import logging
import os
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from galaxy.job_execution.output_collect import default_exit_code_file
from galaxy.jobs.runners import AsynchronousJobRunner, AsynchronousJobState
from galaxy.jobs.runners.util import runner_states
from galaxy.model import Job
from galaxy.util import asbool
from sqlalchemy import select

from .. import metrics
from ..htcondor import (
    CANCELLED,
    COMPLETE,
    FAILED,
    FAILURE_MEMORY,
    FAILURE_SUBMIT,
    FAILURE_WALLTIME,
    RUNNING,
    SUBMITTING,
    ConfigurationError,
    Destination,
    JobStatus,
    PulsarLikeError,
    Script,
    ScriptEngine,
    cluster_id,
    overlaid,
)
from .sections import galaxy_settings, own_settings, refuse_misspelt_keys

__all__ = ["HTCondorJobRunner"]

log = logging.getLogger(__name__)

#: Galaxy's resubmit rules see these states. Any other failure is their `unknown_error`.
_RUNNER_STATES = {
    FAILURE_MEMORY: runner_states.MEMORY_LIMIT_REACHED,
    FAILURE_WALLTIME: runner_states.WALLTIME_REACHED,
}
#: A job in one of these Galaxy states must not be sent or left running.
_OVER = (Job.states.DELETING, Job.states.DELETED, Job.states.ERROR)


class _State(AsynchronousJobState):  # type: ignore[misc]
    def __init__(self, wrapper: Any) -> None:
        directory = os.path.abspath(wrapper.working_directory)
        # Galaxy names the exit code's file after the job's id even for a task, whose tag differs.
        exit_code_file = default_exit_code_file(directory, wrapper.job_id)
        super().__init__(wrapper, wrapper.job_destination, files_dir=directory, exit_code_file=exit_code_file)
        tag = wrapper.get_id_tag()
        self.user_log = os.path.join(directory, f"galaxy_{tag}.condor.log")
        self.register_cleanup_file_attribute("user_log")
        files = (self.job_file, self.output_file, self.error_file, self.user_log, self.exit_code_file)
        self.script = Script(tag, directory, *files)
        self.settings = galaxy_settings(wrapper.job_destination.params)
        self.embeds_metadata = asbool(self.settings.get("embed_metadata_in_job", True))
        self.has_entry_points = False


class HTCondorJobRunner(AsynchronousJobRunner):  # type: ignore[misc]
    runner_name = "HTCondorRunner"
    watched: list[_State]

    def __init__(self, app: Any, nworkers: int, **params: Any) -> None:
        settings = own_settings(params)
        refuse_misspelt_keys(params, "The HTCondor runner")
        super().__init__(app, nworkers, **{key: value for key, value in params.items() if key not in settings})
        root = os.path.join(app.config.jobs_directory, "_pulsar_like_removals", app.config.server_name)
        self._engine = ScriptEngine(root, settings, "The HTCondor runner")
        metrics.observe(self._engine, "galaxy")
        #: This has a link to the directory of each job that may be in the pool, and whose id Galaxy has not saved.
        self._unsaved = Path(app.config.jobs_directory, "_pulsar_like_unsaved", app.config.server_name)
        self._unsaved.mkdir(parents=True, exist_ok=True)
        self._left_by_crash = set(self._unsaved.iterdir())
        #: The one state that may speak for each job. A job that is deleted and run again has an earlier one.
        self._current: WeakValueDictionary[str, _State] = WeakValueDictionary()

    def queue_job(self, wrapper: Any) -> None:
        state = _State(wrapper)
        try:
            # After a crash Galaxy queues a job again whose id it had not saved, and whose script may be running.
            fresh = self._renew_if_rerun(state) or not self._engine.knows(state.script)
            if fresh and not self._write_script(state):
                return
            if wrapper.get_state() in (*_OVER, Job.states.STOPPED):
                log.info("(%s) was cancelled before it was submitted", state.script.job_id)
                self._engine.cancel(state.script)
                self._unlink(state)
                if wrapper.cleanup_job in ("always", "onsuccess"):
                    wrapper.cleanup()
                return
            if str(self._engine.destination_for(state.settings)["universe"]).lower() == "docker":
                if container := self._find_container(wrapper):
                    state.settings = overlaid(state.settings, {"docker_image": container.container_id})
            link = self._unsaved / state.script.job_id
            if not link.is_symlink():
                link.symlink_to(state.script.directory)
            self._left_by_crash.discard(link)
            status = self._engine.start(state.script, state.settings)
        except PulsarLikeError as error:
            status = JobStatus(FAILED, message=f"The job could not be submitted. {error}")
        if status.external_id or status.state == SUBMITTING:
            self._save_external_id(state, status)
            self.monitor_job(state)
        elif status.final and wrapper.get_state() not in _OVER:
            self._fail_unsent(state, status)

    def monitor_job(self, state: _State) -> None:
        self._current[state.script.job_id] = state
        super().monitor_job(state)

    def _fail_unsent(self, state: _State, status: JobStatus) -> None:
        """Fail a job that never reached the pool. No resubmit rule is tried."""
        log.error("%s failed (%s): %s", self._about(state), status.failure or FAILURE_SUBMIT, status.message)
        state.job_wrapper.fail(_as_info(status.message), tool_stderr=status.message)
        self._unlink(state)

    def _unlink(self, state: _State) -> None:
        (self._unsaved / state.script.job_id).unlink(missing_ok=True)

    def _save_external_id(self, state: _State, status: JobStatus) -> None:
        """Save the id, or None while the job waits for a schedd. Galaxy queues such a job again after a restart."""
        external_id = cluster_id(status) or None
        state.job_wrapper.set_external_id(external_id)
        state.job_id = external_id
        if external_id:
            self._unlink(state)
        log.info("%s %s", self._about(state), f"queued as {status.external_id}" if external_id else "waits to be sent")

    def _about(self, state: _State) -> str:
        return f"{self._engine.about(state.script)} (environment {state.job_destination.id})"

    def _renew_if_rerun(self, state: _State) -> bool:
        """Begin a new attempt, and return True, if an administrator has set an ended job back to `new`."""
        wrapper, outcome = state.job_wrapper, self._engine.outcome(state.script)
        if not outcome:
            return False
        # A job that ran and has no id in Galaxy is queued again because of a crash, and keeps its outcome.
        never_ran = outcome.failure == FAILURE_SUBMIT
        if not (never_ran or outcome.state == CANCELLED or wrapper.get_job().job_runner_external_id):
            return False
        wrapper.set_external_id(None)
        return self._engine.renew(state.script, outcome)

    def _write_script(self, state: _State) -> bool:
        """Write the job script. Return False if Galaxy has dealt with the job in another way."""
        wrapper, statements = state.job_wrapper, _resource_statements(self._engine.destination_for(state.settings))
        if not self.prepare_job(wrapper, include_metadata=state.embeds_metadata):
            return False
        text = self.get_job_file(wrapper, exit_code_path=state.exit_code_file, shell=wrapper.shell, **statements)
        try:
            self.write_executable_script(state.job_file, text, job_io=wrapper.job_io)
        except Exception as error:  # Galaxy's integrity check raises a plain Exception.
            raise ConfigurationError(f"Its script could not be written: {error}") from error
        return True

    def recover(self, job: Any, wrapper: Any) -> None:
        state = _State(wrapper)
        state.job_id = job.get_job_runner_external_id()
        if state.job_id is not None:
            self._take_over(state)
        # An id can be left from an earlier run, so the ledger has to say whether this one has been sent.
        if state.job_id is None or self._is_unsent(state):
            self.put(wrapper)
            return
        if job.state == Job.states.STOPPED:
            self.stop_job(wrapper)
        state.running = job.state == Job.states.RUNNING
        self.monitor_job(state)

    def _is_unsent(self, state: _State) -> bool:
        try:
            return self._engine.unsent(state.script)
        except PulsarLikeError:  # If the record cannot be read, the next poll reports that.
            return False

    def _take_over(self, state: _State) -> None:
        """Follow the job even if Galaxy's own HTCondor runner submitted it."""
        try:
            self._engine.take_over(state.script, str(state.job_id), state.settings)
        except PulsarLikeError as error:
            log.error("%s cannot be taken over: %s", self._about(state), error)

    def stop_job(self, wrapper: Any) -> None:
        state = None
        try:
            state = _State(wrapper)
            state.job_id = wrapper.get_job().job_runner_external_id
            if state.job_id and os.path.isdir(state.script.directory):
                self._take_over(state)
            self._engine.cancel(state.script)
            self._unlink(state)
            if wrapper.get_job().state in _OVER:
                self._current.pop(state.script.job_id, None)
        except Exception:  # An error that got out would stop the handler from cancelling the other deleted jobs.
            log.exception("%s could not be cancelled", self._about(state) if state else f"Job {wrapper.job_id}")

    def check_watched_items(self) -> None:
        statuses = self._engine.poll([state.script for state in self.watched])
        self.watched = [state for state in self.watched if self._follow(state, statuses.get(state.script.job_id))]
        if self._left_by_crash:
            self._cancel_abandoned()

    def _cancel_abandoned(self) -> None:
        """Cancel the jobs that ended in Galaxy after a crash and before it queued them again. It tells no runner."""
        # A task's tag is its job's id, an underscore and its own id.
        links = {link: int(link.name.partition("_")[0]) for link in list(self._left_by_crash)}
        is_over = Job.id.in_(set(links.values())) & Job.state.in_((*_OVER, Job.states.OK))
        over = set(self.sa_session.scalars(select(Job.id).where(is_over)))
        for link, job_id in links.items():
            if job_id in over and link.is_symlink():
                log.info("(%s) has ended in Galaxy before it was queued again, and is cancelled", link.name)
                self._engine.cancel(Script(link.name, os.readlink(link), "", "", "", "", ""))
                link.unlink(missing_ok=True)
            if not link.is_symlink():
                self._left_by_crash.discard(link)

    def _follow(self, state: _State, status: JobStatus | None) -> bool:
        """Pass any change of status on to Galaxy. Return False when the job needs no more watching."""
        if self._current.get(state.script.job_id) is not state:
            return False
        try:
            if status is None:
                return True
            if status.external_id and state.job_id is None:
                self._save_external_id(state, status)
            if status.final:
                return not self._report_outcome(state, status)
            if (running := status.state == RUNNING) != state.running:
                if state.job_wrapper.get_state() in (Job.states.QUEUED, Job.states.RUNNING):
                    state.job_wrapper.change_state(Job.states.RUNNING if running else Job.states.QUEUED)
                state.start_time = None  # Galaxy's own time limits count from here.
                state.running = running
            if state.running and not state.has_entry_points:
                state.has_entry_points = state.job_wrapper.check_for_entry_points()
            if state.check_limits():
                self.mark_as_failed(state)
                return False
        except Exception:
            log.exception("%s: Galaxy could not be told of its state; trying again", self._about(state))
            self.sa_session.rollback()
        return True

    def _report_outcome(self, state: _State, status: JobStatus) -> bool:
        """Hand an ended job back to Galaxy. Return False if Galaxy is still stopping it."""
        wanted = state.job_wrapper.get_state()
        if wanted == Job.states.STOPPING:
            return False
        if wanted in _OVER:
            return True
        if status.state == COMPLETE or wanted == Job.states.STOPPED:
            self.mark_as_finished(state)
        elif state.job_id is None:
            self._fail_unsent(state, status)
        else:
            log.warning("%s failed (%s): %s", self._about(state), status.failure, status.message)
            state.fail_message = status.message
            state.runner_state = _RUNNER_STATES.get(status.failure or "", runner_states.UNKNOWN_ERROR)
            state.stop_job = False
            self.mark_as_failed(state)
        return True

    def fail_job(self, state: Any, *arguments: Any, **options: Any) -> None:
        if reason := getattr(state, "fail_message", None):
            state.fail_message = _as_info(reason)
            options["full_status"] = {"stderr": reason}
        super().fail_job(state, *arguments, **options)

    def finish_job(self, state: _State) -> None:
        if not state.embeds_metadata:
            self._handle_metadata_externally(state.job_wrapper, resolve_requirements=True)
        super().finish_job(state)

    def shutdown(self) -> None:
        try:
            super().shutdown()
        finally:
            self._engine.shutdown()


def _as_info(reason: str) -> str:
    """Galaxy keeps 255 characters of a dataset's info. A reason opens with the cause and closes with the detail."""
    return reason if len(reason) <= 255 else f"{reason[:125]} ... {reason[-125:]}"


def _resource_statements(destination: Destination) -> dict[str, str]:
    """Return the script lines that tell the tool its CPUs and memory. A request that is an expression gives none."""
    cpus, memory = destination["request_cpus"] or "1", destination["request_memory"] or ""
    statements = {"memory_statement": ""}
    if cpus.isdigit():
        configured = " GALAXY_SLOTS_CONFIGURED=1" if destination["request_cpus"] else ""
        statements["slots_statement"] = f"export GALAXY_SLOTS={cpus}{configured}"
    if memory.isdigit():
        per_slot = f"$(({memory} / GALAXY_SLOTS))"
        statements["memory_statement"] = f"export GALAXY_MEMORY_MB={memory} GALAXY_MEMORY_MB_PER_SLOT={per_slot}"
    return statements
