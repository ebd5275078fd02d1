"""Sending jobs in the background for as long as it takes, for `outage_grace: never`."""

from __future__ import annotations

import functools
import itertools
import threading
from typing import Callable, Container, Iterable, Mapping, Tuple

from ..core.destination import Pool
from ..core.errors import PulsarLikeError
from ..core.retrying import Timer
from ..core.spec import JobSpec
from .poller import ScheddPoller
from .submit_once import About

#: How long a caller waits for its job to be sent, unless the schedd is known to be failing or slow.
WAIT_SECONDS = 1.0
_Pools = Tuple[Pool, ...]


class DeferredLaunches:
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
        self._send, self._about, self._clock, self._timer = send, about, clock, timer
        self._lock = threading.Lock()
        self._waiting: dict[_Pools, dict[str, JobSpec]] = {}
        self._pollers: dict[_Pools, ScheddPoller] = {}

    def __len__(self) -> int:
        return sum(map(len, list(self._waiting.values())))

    def add(self, pools: _Pools, jobs: Mapping[str, JobSpec]) -> None:
        with self._lock:
            if pools not in self._pollers:
                waiting = self._waiting[pools] = {}
                self._pollers[pools] = ScheddPoller(
                    lambda: f"{self._about(pools[0], list(waiting))} cannot be submitted yet",
                    functools.partial(self._round, waiting),
                    lambda: bool(waiting),
                    self._clock,
                    self._timer,
                )
            self._waiting[pools].update(jobs)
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

    def stop(self) -> None:
        for poller in list(self._pollers.values()):
            poller.stop()

    def _round(self, waiting: dict[str, JobSpec]) -> None:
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
