"""Sending jobs in the background for as long as it takes, for `outage_grace: never`."""

from __future__ import annotations

import itertools
from typing import Callable, Container, Iterable, Mapping, Tuple

from ..core.destination import Pool
from ..core.errors import PulsarLikeError
from ..core.retrying import Timer
from ..core.spec import JobSpec
from .poller import Backlog
from .submit_once import About

#: How long a caller waits for its job to be sent, unless the schedd is known to be failing or slow.
WAIT_SECONDS = 1.0
_Pools = Tuple[Pool, ...]


class DeferredLaunches(Backlog[_Pools, str, JobSpec]):
    """Keeps the specs of recorded jobs that are not in the queue yet, and tries again and again to `send` them.

    `send` makes one try, and raises if a schedd was needed and gave no answer. It returns the jobs that it has left for
    another try. The specs are kept in memory only, so after a restart the host has to hand them over again.
    """

    def __init__(
        self,
        send: Callable[[Mapping[str, JobSpec]], Container[str]],
        about: About,
        clock: Callable[[], float],
        timer: Timer,
    ) -> None:
        super().__init__(clock, timer)
        self._send, self._about = send, about

    def add(self, pools: _Pools, jobs: Mapping[str, JobSpec]) -> None:
        with self._lock:
            self._items_of(pools).update(jobs)
        poller = self._pollers[pools]
        poller.wait(poller.request(), WAIT_SECONDS)

    def discard(self, job_ids: Iterable[str]) -> None:
        with self._lock:
            for waiting, job_id in itertools.product(filter(None, self._waiting.values()), job_ids):
                waiting.pop(job_id, None)

    def resume(self) -> None:
        """Have a round run wherever jobs wait and one is due. A poller that has a thread needs no such reminder."""
        for pools, poller in list(self._pollers.items()):
            if self._waiting[pools] and not self._timer.threads:
                poller.request()

    def _describe(self, place: _Pools) -> str:
        return f"{self._about(place[0], list(self._waiting[place]))} cannot be submitted yet"

    def _round(self, place: _Pools) -> None:
        waiting = self._waiting[place]
        with self._lock:
            jobs = dict(waiting)
        try:
            left = self._send(jobs)
        except PulsarLikeError:
            with self._lock:  # The first job goes last next time, so that trouble of its own holds up no other.
                for first in list(waiting)[:1]:
                    waiting[first] = waiting.pop(first)
            raise
        with self._lock:
            for job_id in (job_id for job_id, spec in jobs.items() if waiting.get(job_id) is spec):
                if job_id not in left:
                    del waiting[job_id]
