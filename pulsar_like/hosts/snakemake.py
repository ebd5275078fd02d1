"""Runs Snakemake's jobs through a manager: `snakemake --executor pulsar-like`.

Each run keeps its ledgers in a directory of its own, and holds a lock there. A directory whose lock is free belongs to
a run that was killed, and the next run removes its jobs before it starts any.
"""

import contextlib
import fcntl
import itertools
import json
import os
import re
import shlex
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Optional

from packaging.version import Version
from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.settings import (
    CommonSettings,
    DeploymentMethod,
    ExecutorSettingsBase,
    SharedFSUsage,
)

from ..htcondor import (
    COMPLETE,
    FAILURE_EXIT_CODE,
    LOST,
    QUEUED,
    RUNNING,
    SUBMITTING,
    FileLedger,
    JobSpec,
    JobStatus,
    PulsarLikeError,
    ScheddFull,
    overlaid,
)
from ..managers import ManagerConfig, ManagerInterface, load_config
from . import snakemake_files

__all__ = ["Executor", "ExecutorSettings", "common_settings"]

#: This maps each of Snakemake's resources to the setting that it becomes, and to its unit.
_RESOURCES = {
    "mem_mib": ("request_memory", "M"),
    "disk_mib": ("request_disk", "M"),
    "runtime": ("request_walltime", "m"),
    "gpu": ("request_gpus", ""),
    "gpus": ("request_gpus", ""),
}
_POLL_SECONDS, _IDLE_SECONDS, _REMOVAL_SECONDS, _LOG_TAIL_BYTES = 0.25, 30.0, 120.0, 20_000
_NEEDS_SHARING = "If the execute machines share no filesystem with this one, give --shared-fs-usage none"
# The arguments are the job script, the file of variables, and the seconds for which a new file may be out of sight.
_START = """waited=0; until [ -e "$0" ]; do [ $waited -lt "$2" ] || { echo "$0 is not on $(uname -n)"; exit 78; }; \
waited=$((waited + 1)); sleep 1; done; . "$1"; exec "$0" """
_NOT_SHARED_EXIT_CODE = 78
#: Earlier versions give an executor the default memory in place of a rule's `mem="3GB"`.
_OLDEST_SNAKEMAKE = "9.16.3"
# Snakemake goes on to a rule's command even if `module` was not found.
_REQUIRE_MODULE = """command -v module >/dev/null || module() { echo "No module command on $(uname -n)" >&2; exit 127; }
"""


@dataclass
class ExecutorSettings(ExecutorSettingsBase):  # type: ignore[misc]
    # Snakemake makes its options from the annotations, in which it does not understand `str | None`.
    config: Optional[str] = field(default=None, metadata={"help": "A YAML file of managers."})  # noqa: UP045
    manager: Optional[str] = field(default=None, metadata={"help": "Which of its managers to use."})  # noqa: UP045
    set: list[str] | None = field(
        default=None,
        metadata={"help": "Settings and submit commands that beat the manager's.", "nargs": "+", "metavar": "KEY=VALUE"}
        | {"parse_func": list, "unparse_func": list},
    )
    sources: list[str] | None = field(
        default=None,
        metadata={"help": "More files to send with every job if no disk is shared.", "nargs": "+", "metavar": "PATH"}
        | {"parse_func": list, "unparse_func": list},
    )


common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    can_transfer_local_files=True,
    pass_envvar_declarations_to_cmd=False,
    auto_deploy_default_storage_provider=False,
)


@contextlib.contextmanager
def _as_workflow_error(context: str = "") -> Iterator[None]:
    try:
        yield
    except (PulsarLikeError, OSError) as error:
        raise WorkflowError(f"{context}{error}") from None


def _build(config: ManagerConfig, directory: Path) -> ManagerInterface:
    """Build a manager whose ledger keeps all jobs in one directory, so that a batch is one write."""
    return config.build(FileLedger(directory, lambda _: str(directory / "ledger")), directory)


def _remove_jobs(manager: ManagerInterface) -> int:
    """Cancel the jobs that have not ended, wait until they have left the queue, and return their number."""
    job_ids = manager.ledger.unsettled()
    manager.kill(job_ids)
    manager.drain(_REMOVAL_SECONDS)
    return len(job_ids)


def _exports(variables: dict[str, str]) -> str:
    """Return a script that sets the variables which the job has not been given by the pool or the destination."""
    names = filter(re.compile(r"(?!PATH$)[A-Za-z_][A-Za-z0-9_]*").fullmatch, variables)
    lines = [f'[ "${{{name}+set}}" ] || export {name}={shlex.quote(variables[name])}\n' for name in names]
    if "PATH" in variables:
        lines.append(f'export PATH={shlex.quote(variables["PATH"])}:"$PATH"\n')
    return "".join(lines)


def _shell_functions(variables: dict[str, str]) -> str:
    """Return a BASH_ENV that defines the exported shell functions. The /bin/sh of a job script may drop them."""
    lines = []
    for variable, body in variables.items():
        if found := re.fullmatch(r"BASH_FUNC_([\w:.-]+)(?:%%|\(\))", variable):
            definition = shlex.quote(f"{found[1]} {body}")
            lines.append(f"declare -F {found[1]} >/dev/null || {{ eval {definition}; export -f {found[1]}; }}\n")
    if earlier := variables.get("BASH_ENV"):
        lines.append(f"if [ -r {shlex.quote(earlier)} ]; then . {shlex.quote(earlier)}; fi\n")
    return "".join(lines)


def _title(job: Any) -> str:
    """Name a job by its rule and its wildcards."""
    wildcards = {} if job.is_group() else job.wildcards_dict or {}
    return " ".join([job.name, *(f"{name}={value}" for name, value in wildcards.items())])


def _cause(status: JobStatus, log: str) -> str:
    """Say why a job failed. A job is a second Snakemake, which exits with 1 and logs what its rule did."""
    if status.failure != FAILURE_EXIT_CODE:
        return status.message
    try:
        with open(log, "rb") as file:
            file.seek(max(0, os.path.getsize(log) - _LOG_TAIL_BYTES))
            text = re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", file.read().decode(errors="replace"))
    except OSError:
        text = ""
    if status.exit_code == _NOT_SHARED_EXIT_CODE:
        return f"{text.strip()}. {_NEEDS_SHARING}."
    if codes := re.findall(r"returned non-zero exit status (\d+)", text):
        return f"The rule's command exited with code {codes[0]}."
    raised = re.findall(r"(?m)^(?!RuleException:)\w+(?:Error|Exception)\b.*\n.*", text)
    return " ".join([status.message, *raised[0].split()]) if raised else status.message


class Executor(RemoteExecutor):  # type: ignore[misc]
    """Runs Snakemake's jobs. Snakemake submits them on its main thread, and checks them on another."""

    def __post_init__(self) -> None:
        if Version(installed := version("snakemake")) < Version(_OLDEST_SNAKEMAKE):
            raise WorkflowError(
                f"Snakemake {installed} would ask for the wrong memory. The executor pulsar-like needs"
                f" {_OLDEST_SNAKEMAKE} or later: pip install --upgrade snakemake"
            )
        if self.workflow.remote_execution_settings.immediate_submit:
            raise WorkflowError("The executor pulsar-like cannot honour --immediate-submit: it has to watch its jobs.")
        needed = {SharedFSUsage.INPUT_OUTPUT, SharedFSUsage.PERSISTENCE, SharedFSUsage.SOURCES}
        shared = needed & set(self.workflow.storage_settings.shared_fs_usage)
        if shared and shared != needed:
            raise WorkflowError("--shared-fs-usage must have all or none of input-output, persistence and sources.")
        self._carries_files = not shared
        self._sources: list[str] | None = None
        options = self.executor_settings
        for item in options.set or ():
            if "=" not in item:
                raise WorkflowError(f"--pulsar-like-set {item!r}: expected KEY=VALUE")
        self._settings = dict(item.split("=", 1) for item in options.set or ())
        self._managers: dict[str, ManagerInterface] = {}
        self._numbers = itertools.count(1)
        self._idle_since, self._patience = time.monotonic(), _IDLE_SECONDS
        self.next_seconds_between_status_checks = _POLL_SECONDS
        root = Path(".snakemake/pulsar-like").absolute()
        with _as_workflow_error(), contextlib.ExitStack() as undo:
            self._config = load_config(options.config and os.path.join(self.workflow.workdir_init, options.config))
            (root / "runs").mkdir(parents=True, exist_ok=True)
            for run in list(root.glob("runs/*")):
                self._clear_if_killed(run)
            self._run = Path(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%dT%H%M%S."), dir=root / "runs"))
            undo.callback(shutil.rmtree, self._run, ignore_errors=True)
            self._lock_file = undo.enter_context(open(self._run / "lock", "wb"))
            with contextlib.suppress(OSError):  # The filesystem may have no locks.
                fcntl.flock(self._lock_file, fcntl.LOCK_EX)
            self._logs = root / "logs" / self._run.name
            self._logs.mkdir(parents=True)
            self._write_environment()
            self._manager(options.manager)
            undo.pop_all()

    def _write_environment(self) -> None:
        # This machine's variables mean nothing on one that has none of its files.
        variables = dict(self.envvars()) if self._carries_files else {**os.environ, **self.envvars()}
        functions = _shell_functions(variables)
        if DeploymentMethod.ENV_MODULES in self.workflow.deployment_settings.deployment_method:
            functions += _REQUIRE_MODULE
        if functions and not self._carries_files:
            (self._run / "functions").write_bytes(os.fsencode(functions))
            variables["BASH_ENV"] = re.sub(r"([$`\\])", r"\\\1", str(self._run / "functions"))  # Bash expands it.
        (self._run / "variables").write_bytes(os.fsencode(_exports(variables)))

    def _clear_if_killed(self, run: Path) -> None:
        trouble = f"The jobs of an earlier run may still be running. If you know that they are not, delete {run}. "
        with _as_workflow_error(trouble), contextlib.ExitStack() as files:
            try:
                (run / "variables").stat()  # A run that has not written this file may not have its lock yet.
                fcntl.flock(files.enter_context(open(run / "lock", "r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (FileNotFoundError, BlockingIOError, PermissionError):
                return
            for path in run.glob("managers/*.json"):
                config = ManagerConfig(*json.loads(path.read_text())).already_accepted()
                with _build(config, path.with_suffix("")) as manager:
                    if count := _remove_jobs(manager):
                        self.logger.warning(f"Cancelled {count} job(s) that a killed run of Snakemake had left.")
        shutil.rmtree(run, ignore_errors=True)

    def _manager(self, name: str | None) -> ManagerInterface:
        config = self._config.manager(name)
        if config.name not in self._managers:
            config = config._replace(settings=overlaid(config.settings, self._settings)).resolved()
            directory = self._run / "managers" / str(len(self._managers))
            manager = self._managers[config.name] = _build(config, directory)
            directory.mkdir(parents=True, exist_ok=True)
            (directory / "draft").write_text(json.dumps([config.name, config.type, manager.settings], default=str))
            (directory / "draft").rename(directory.with_suffix(".json"))
        return self._managers[config.name]

    def get_job_exec_prefix(self, job: Any) -> str:
        return "" if self._carries_files else f"cd {shlex.quote(self.workflow.workdir_init)}"

    def get_python_executable(self) -> str:
        program: str = super().get_python_executable()
        return "python3" if program == "python" else program  # Many systems have no `python`.

    def _spec(self, job: Any, job_id: str, manager: ManagerInterface) -> JobSpec:
        resources = dict(job.resources.items())
        settings = {"request_cpus": max(1, job.threads)}
        settings |= {key: f"{resources[name]}{unit}" for name, (key, unit) in _RESOURCES.items() if resources.get(name)}
        settings |= {name: value for name, value in resources.items() if name.startswith("submit_")}
        # HTCondor would read some characters as a macro or an escape.
        name = manager.settings.get("batch_name") or re.sub(r"[^\w.,= /-]", "_", _title(job))
        settings = overlaid({"batch_name": name}, settings)
        script, log = self.get_jobscript(job), str(self._logs / f"{job_id}.log")
        self.write_jobscript(job, script)
        if self._carries_files:
            return self._with_files(job, script, JobSpec([], settings=settings, stdout=log, stderr=log))
        patience = str(int(self.workflow.execution_settings.latency_wait))
        command = ["/bin/sh", "-c", _START, script, str(self._run / "variables"), patience]
        return JobSpec(command, settings=settings, stdout=log, stderr=log)

    def _with_files(self, job: Any, script: str, spec: JobSpec) -> JobSpec:
        dag, variables, logs = self.workflow.dag, str(self._run / "variables"), snakemake_files.logs(job)
        if self._sources is None:
            self._sources = snakemake_files.sources(dag, self.executor_settings.sources or ())
        inputs = [script, variables, *self._sources, *snakemake_files.inputs(job)]
        outputs = [*logs, *snakemake_files.outputs(job, dag)] or [os.devnull]
        # A job does this where it runs. Here it keeps what comes back from being mixed with an old directory's files.
        self.workflow.async_run(job.remove_existing_output())
        command = ["/bin/sh", "-c", snakemake_files.script(script, variables, logs)]
        return spec._replace(command=command, inputs=inputs, outputs=outputs)

    def run_job(self, job: Any) -> None:
        self.run_jobs([job])

    def run_jobs(self, jobs: list[Any]) -> None:
        batches: dict[ManagerInterface, dict[str, SubmittedJobInfo]] = {}
        for job in jobs:
            self.run_job_pre(job)
            job_id = f"{re.sub(r'[^A-Za-z0-9_]+', '_', _title(job))[:150]}-{next(self._numbers)}"
            with _as_workflow_error(f"{job.name}: "):
                manager = self._manager(job.resources.get("pulsar_like_manager") or self.executor_settings.manager)
            info = SubmittedJobInfo(
                job, aux={"manager": manager, "id": job_id, "spec": self._spec(job, job_id, manager)}
            )
            batches.setdefault(manager, {})[job_id] = info
            # This marks the outputs as incomplete, which has to come before a job can write to them.
            self.report_job_submission(info)
        for manager, batch in batches.items():
            self._launch(manager, batch)

    def _launch(self, manager: ManagerInterface, batch: dict[str, SubmittedJobInfo]) -> None:
        while True:
            try:
                statuses = manager.launch({job_id: info.aux["spec"] for job_id, info in batch.items()})
                break
            except ScheddFull as error:
                self.logger.warning(f"Jobs are waiting. {error}")
            except PulsarLikeError as error:
                with _as_workflow_error():
                    statuses = manager.status(batch)
                    unsent = [job_id for job_id, status in statuses.items() if status.state in (SUBMITTING, LOST)]
                    for job_id in unsent:
                        batch[job_id].aux["cause"] = f"The job could not be submitted: {error}."
                    manager.kill(unsent)
                break
        for job_id, status in statuses.items():
            if status.external_id:
                self.logger.info(f"Job {batch[job_id].job.jobid} is HTCondor's job {status.external_id}.")

    async def check_active_jobs(self, active_jobs: list[SubmittedJobInfo]) -> AsyncIterator[SubmittedJobInfo]:
        if not active_jobs:
            self._idle_since = time.monotonic()
        for manager in {info.aux["manager"] for info in active_jobs}:
            batch = {info.aux["id"]: info for info in active_jobs if info.aux["manager"] is manager}
            statuses = manager.status(batch)
            self._explain_waiting(manager, statuses)
            for job_id, status in statuses.items():
                info = batch[job_id]
                info.external_jobid = status.external_id
                if not status.final:
                    yield info
                elif status.state == COMPLETE:
                    self.report_job_success(info)
                else:
                    log = info.aux["spec"].stdout
                    cause = info.aux.get("cause") or _cause(status, log)
                    if info.job.is_group():  # Snakemake drops the message of a group's error.
                        self.logger.error(f"The group job {info.job.name} failed. {cause}")
                    self.report_job_error(info, msg=f"{cause} ", aux_logs=[log] if os.path.exists(log) else [])

    def _explain_waiting(self, manager: ManagerInterface, statuses: dict[str, JobStatus]) -> None:
        if any(status.final or status.state == RUNNING for status in statuses.values()):
            self._idle_since, self._patience = time.monotonic(), _IDLE_SECONDS
        elif time.monotonic() - self._idle_since > self._patience:
            self._patience *= 2
            held = [status.message for status in statuses.values() if status.state != QUEUED and status.message]
            with contextlib.suppress(PulsarLikeError):
                for reason in list(dict.fromkeys([*held, *manager.why_idle(statuses).values()]))[:3]:
                    self.logger.warning(f"Jobs are waiting. {reason}")

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        """Leave the work to `shutdown`, which comes next. Snakemake's list lacks the jobs that are being checked."""

    def shutdown(self) -> None:
        super().shutdown()
        with _as_workflow_error("The next run removes the jobs that are left. "), contextlib.ExitStack() as closing:
            for manager in self._managers.values():
                closing.enter_context(manager)
                closing.callback(_remove_jobs, manager)
            self._managers = {}
        self._lock_file.close()
        shutil.rmtree(self._run, ignore_errors=True)
