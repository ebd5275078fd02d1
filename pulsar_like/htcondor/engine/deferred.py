"""Sends jobs in the background for as long as it takes, for `outage_grace: never`."""

from __future__ import annotations

import threading
from typing import Callable, Container, Iterable, Mapping, NamedTuple, Tuple

from ..core.destination import ScheddRoute
from ..core.spec import JobSpec
from .schedds import Schedds

#: How long a caller waits for its job to be sent, unless the schedd is known to be failing or slow.
WAIT_SECONDS = 1.0
_Routes = Tuple[ScheddRoute, ...]


class _Unsent(NamedTuple):
    spec: JobSpec
    routes: _Routes
    #: The jobs of one `add` have the same object here, and are sent apart from the others.
    call: object


class DeferredLaunches:
    """Keeps the specs of recorded jobs that are not in the queue yet, and tries again and again to `send` them.

    `send` makes one try, and raises if a schedd was needed and gave no answer. It returns the jobs that it has left for
    another try. The specs are kept in memory only, so after a restart the host has to hand them over again.
    """

    def __init__(self, send: Callable[[Mapping[str, JobSpec]], Container[str]], schedds: Schedds) -> None:
        self._send, self._schedds = send, schedds
        self._lock = threading.Lock()
        self._unsent: dict[str, _Unsent] = {}

    def __len__(self) -> int:
        return len(self._unsent)

    def add(self, routes: _Routes, jobs: Mapping[str, JobSpec]) -> None:
        call, workers = object(), self._schedds.workers
        with self._lock:
            self._unsent.update((job_id, _Unsent(spec, routes, call)) for job_id, spec in jobs.items())
        # A launch can send files for an hour, and can go to any of the schedds, so it is not the work of one of them.
        task = workers.task(routes, self._round, routes, self._about, lambda routes: bool(self._waiting_for(routes)))
        if task.error or task.is_busy:
            task.request(urgent=not task.error)
        else:
            workers.wait([task.request()], WAIT_SECONDS)

    def discard(self, job_ids: Iterable[str]) -> None:
        with self._lock:
            for job_id in job_ids:
                self._unsent.pop(job_id, None)

    def _waiting_for(self, routes: _Routes) -> dict[str, _Unsent]:
        with self._lock:
            return {job_id: unsent for job_id, unsent in self._unsent.items() if unsent.routes == routes}

    def _about(self, routes: _Routes) -> str:
        return f"{self._schedds.about(routes[0], list(self._waiting_for(routes)))} cannot be submitted yet"

    def _round(self, routes: _Routes) -> None:
        calls: dict[object, dict[str, _Unsent]] = {}
        for job_id, unsent in self._waiting_for(routes).items():
            calls.setdefault(unsent.call, {})[job_id] = unsent
        for call in calls.values():
            with self._lock:
                jobs = {job_id: unsent.spec for job_id, unsent in call.items() if self._unsent.get(job_id) is unsent}
                for job_id in jobs:  # They go last next time, so that trouble of their own holds up no others.
                    self._unsent[job_id] = self._unsent.pop(job_id)
            left = self._send(jobs) if jobs else ()
            with self._lock:
                for job_id in jobs:
                    if job_id not in left and self._unsent.get(job_id) is call[job_id]:
                        del self._unsent[job_id]
