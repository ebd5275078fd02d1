"""Implements `scripted`, a manager for tests, whose submissions are slow or fail on command."""

import threading
from collections.abc import Callable
from typing import Any

from ..htcondor import ConfigurationError, JobSpec, ScheddUnreachable, parse_duration
from .local import LocalManager
from .local_files import LocalLayouts
from .local_run import LocalJob


class ScriptedManager(LocalManager):
    """Runs jobs as `local` does, once the test has allowed each submission.

    In YAML, `delay` is how long each submission takes, and `reject` refuses the jobs with that word in their command.
    """

    own_keys = (*LocalManager.own_keys, "delay", "reject")

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        #: The ids of the jobs that have been submitted, in order.
        self.submitted: list[str] = []
        self._script = threading.Condition()
        self._allowed: int | None = None
        self._outage: str | None = None
        delay, word = self._own.get("delay") or 0, self._own.get("reject")
        try:
            self._delay = parse_duration(delay)
        except ValueError as error:
            raise ConfigurationError(f"{self.source}: delay = {delay!r}: {error}") from None
        self.reject(lambda spec: word is not None and str(word) in spec.command)

    def allow(self, count: int | None) -> None:
        """Let `count` more submissions through and keep the next one waiting. None lets all through."""
        with self._script:
            self._allowed = count
            self._script.notify_all()

    def reject(self, which: Callable[[JobSpec], bool], reason: str = "Rejected by the script.") -> None:
        """From now on, refuse the jobs for which `which` is true, as HTCondor refuses a bad description."""
        self._rejection = which, reason

    def outage(self, reason: str | None = "The scripted pool is down.") -> None:
        """From now on, `launch` raises ScheddError as it does after a long outage. None ends the outage."""
        self._outage = reason

    def _admit(self, job_id: str, spec: JobSpec, layouts: LocalLayouts) -> LocalJob:
        with self._script:
            self._script.wait_for(lambda: self._stopping, self._delay)
            self._script.wait_for(lambda: self._allowed != 0 or self._stopping)
            if self._outage or self._stopping:
                raise ScheddUnreachable(self._outage or "The manager has been shut down")
            self._allowed = self._allowed and self._allowed - 1
            which, reason = self._rejection
            if which(spec):
                raise ConfigurationError(reason)
            self.submitted.append(job_id)
        return super()._admit(job_id, spec, layouts)

    def shutdown(self) -> None:
        with self._script:
            self._stopping = True
            self._script.notify_all()
        super().shutdown()
