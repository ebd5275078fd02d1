"""Sending jobs in the background for as long as it takes, for `outage_grace: never`."""

from __future__ import annotations

import itertools
from typing import Callable, Container, Dict, Iterable, Mapping, Tuple

from ..core.destination import ScheddRoute
from ..core.retrying import Timer
from ..core.spec import JobSpec
from .poller import Backlog
from .submit_once import WarningSubject

#: How long a caller waits for its job to be sent, unless the schedd is known to be failing or slow.
WAIT_SECONDS = 1.0
_Routes = Tuple[ScheddRoute, ...]


class DeferredLaunches(Backlog[_Routes, int, Dict[str, JobSpec]]):
    """Keeps the specs of recorded jobs that are not in the queue yet, and tries again and again to `send` them.

    `send` makes one try, and raises if a schedd was needed and gave no answer. It returns the jobs that it has left for
    another try. The jobs of each `add` are one item, and are sent apart from the others. The specs are kept in memory
    only, so after a restart the host has to hand them over again.
    """

    def __init__(
        self,
        send: Callable[[Mapping[str, JobSpec]], Container[str]],
        about: WarningSubject,
        timer: Timer,
    ) -> None:
        super().__init__(timer)
        self._send, self._about = send, about
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return sum(len(self._job_ids(routes)) for routes in list(self._waiting))

    def _job_ids(self, routes: _Routes) -> list[str]:
        with self._lock:
            return [job_id for jobs in self._waiting[routes].values() for job_id in jobs]

    def add(self, routes: _Routes, jobs: Mapping[str, JobSpec]) -> None:
        self.discard(jobs)
        with self._lock:
            self._items_of(routes)[next(self._numbers)] = dict(jobs)
        poller = self._pollers[routes]
        poller.wait(poller.request(), WAIT_SECONDS)

    def discard(self, job_ids: Iterable[str]) -> None:
        unwanted = set(job_ids)
        with self._lock:
            for waiting in self._waiting.values():
                for number, jobs in list(waiting.items()):
                    for job_id in unwanted & jobs.keys():
                        del jobs[job_id]
                    if not jobs:
                        del waiting[number]

    def resume(self) -> None:
        """Have a round run wherever jobs wait and one is due. A poller that has a thread needs no such reminder."""
        for routes, poller in list(self._pollers.items()):
            if self._waiting[routes] and not self._timer.threads:
                poller.request()

    def _describe(self, place: _Routes) -> str:
        return f"{self._about(place[0], self._job_ids(place))} cannot be submitted yet"

    def _round(self, place: _Routes) -> None:
        waiting = self._waiting[place]
        with self._lock:
            numbers = list(waiting)
        for number in numbers:
            with self._lock:
                if number not in waiting:
                    continue
                # These jobs go last next time, so that trouble of their own holds up no others.
                waiting[number] = waiting.pop(number)
                jobs = dict(waiting[number])
            left = self._send(jobs)
            with self._lock:
                waiting[number] = {job_id: spec for job_id, spec in waiting.get(number, {}).items() if job_id in left}
                if not waiting[number]:
                    del waiting[number]
