"""Implements the two HTCondor managers, which differ only in how they reach the schedd."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from .. import metrics
from ..htcondor import ConfigurationError, Destination, Engine, JobSpec, JobStatus
from ..htcondor.ledger.base import Notes
from ..htcondor.schedd.base import check_config
from ..htcondor.schedd.clients import Clients
from ..htcondor.submitfile.checks import ProgramNotFound
from ..htcondor.submitfile.layout import find_program
from .base import ManagerInterface
from .shared_directory import TransferChoice


class _QueuedManager(ManagerInterface):
    #: The values of htcondor_client that this type allows, its default first.
    clients: ClassVar[tuple[str, ...]]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.destination = Destination({"htcondor_client": self.clients[0]}, self._settings, source=self.source)
        if self.destination.route.client not in self.clients:
            client, allowed = self.destination.route.client, " or ".join(self.clients)
            raise ConfigurationError(f"{self.source}: htcondor_client = {client!r}: this type takes {allowed}")
        self._settings = dict(self.destination.as_dict(), htcondor_config=self.destination.route.config)
        self._clients, logs = Clients(), os.path.join(self.directory, ".logs")
        self.engine = Engine(self.ledger, self.destination, log_directory=logs, clients=self._clients)
        metrics.observe(self.engine, self.name, at_once=False)
        self._transfer_choice = TransferChoice(self._clients)

    def prepare(self, specs: Sequence[JobSpec]) -> list[JobSpec]:
        programs: dict[tuple[str, str], str] = {}
        prepared = []
        for spec in specs:
            name, *arguments = spec.command
            key = (name, repr(spec.settings))
            if key not in programs:
                programs[key] = self._program(name, self.engine.destination_for(spec.settings))
            is_found = spec.submit_commands or programs[key] == name
            prepared.append(spec if is_found else spec._replace(command=[programs[key], *arguments]))
        return prepared

    def _program(self, name: str, destination: Destination) -> str:
        check_config(destination.route.config)
        self._clients[destination.route].warm_up()
        try:
            return find_program(name, destination)
        except ProgramNotFound:  # `launch` records the missing program as the job's outcome.
            return name

    def launch(self, jobs: Mapping[str, JobSpec], keep_going: bool = True) -> dict[str, JobStatus]:
        choices: dict[str, str | None] = {}

        def with_choice(spec: JobSpec) -> JobSpec:
            if spec.inputs or spec.outputs or (spec.settings and not hasattr(spec.settings, "items")):
                return spec
            key, settings = repr(spec.settings), spec.settings or {}
            if key not in choices:
                choices[key] = self._transfer_for(settings)
            return spec._replace(settings={**settings, "should_transfer_files": choices[key]}) if choices[key] else spec

        return self.engine.launch({job_id: with_choice(spec) for job_id, spec in jobs.items()}, keep_going)

    def _transfer_for(self, settings: Mapping[str, Any]) -> str | None:
        # Every job of a client has a batch name, which is not worth parsing twice.
        relevant = {key: value for key, value in settings.items() if key != "batch_name"}
        try:
            return self._transfer_choice.of(self.engine.destination_for(relevant))
        except ConfigurationError:  # The engine makes it the job's outcome.
            return None

    def spools_to_another_machine(self) -> bool:
        """Ask whether the schedd lacks this machine's files, if the settings suggest so. Raises ScheddError."""
        return bool(self.destination["spool"]) and self._clients[self.destination.route].is_remote()

    def status(self, job_ids: Iterable[str]) -> dict[str, JobStatus]:
        return self.engine.status(job_ids)

    def kill(self, job_ids: Iterable[str]) -> dict[str, JobStatus]:
        return self.engine.kill(job_ids)

    def recover(self, job_ids: Iterable[str] | None = None) -> dict[str, JobStatus]:
        return self.engine.recover(job_ids)

    def open_barriers(self, job_ids: Iterable[str]) -> None:
        self.engine.open_barriers(job_ids)

    def reopen(self, outcomes: Mapping[str, JobStatus], notes: Notes | None = None) -> list[str]:
        return self.engine.reopen(outcomes, notes)

    def as_of(self, job_ids: Iterable[str]) -> float | None:
        return self.engine.as_of(job_ids)

    def why_idle(self, job_ids: Iterable[str]) -> dict[str, str]:
        return self.engine.why_idle(job_ids)

    def drain(self, timeout: float = 30.0, job_ids: Iterable[str] | None = None) -> None:
        self.engine.drain(timeout, job_ids)

    def sweep(self, settings: Mapping[str, Any] | None = None) -> list[str]:
        return self.engine.sweep(settings)

    def shutdown(self) -> None:
        self.engine.shutdown()


class QueuedHTCondorManager(_QueuedManager):
    """The type `queued_htcondor` reaches HTCondor through its Python bindings. It never runs a command-line tool."""

    clients = ("helper", "in_process")


class QueuedCondorManager(_QueuedManager):
    """The type `queued_condor` runs HTCondor's command-line tools, for where the bindings cannot be installed."""

    clients = ("tools",)
