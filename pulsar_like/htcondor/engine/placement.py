"""Chooses a schedd for each batch, where a destination has several."""

from __future__ import annotations

import concurrent.futures
import math
import threading
from typing import Callable, Sequence

from ..core.destination import ScheddRoute
from ..core.errors import ScheddUnreachable
from ..schedd.base import ScheddClient
from .worker import ScheddWorkers, Task

#: A schedd is asked again how many jobs it has when the last question is this many seconds old.
FRESH_SECONDS = 2.0
#: Once one schedd has answered, the others get at least this long before they are passed over.
STRAGGLER_SECONDS = 0.25
#: A schedd that has failed to take a batch gets none for this long, unless no other will do.
REST_SECONDS = 30.0


class _Count:
    """One question to a schedd about the number of its jobs."""

    def __init__(self, task: Task, now: float) -> None:
        self.task, self.asked_at = task, now
        #: Its result is the number, and the time of the answer.
        self.round = task.request(urgent=True)
        #: The jobs that have been placed on the schedd since.
        self.placed = 0

    @property
    def is_answered(self) -> bool:
        return not self.problem

    @property
    def problem(self) -> object:
        return self.round.exception() if self.round.done() else "It has not answered yet."


class Placement:
    """Picks the schedd with the fewest jobs in its queue, among those that answer.

    Each schedd is asked by its own worker, so one that is stalled delays nothing but the first choice after that.
    """

    def __init__(
        self, client: Callable[[ScheddRoute], ScheddClient], about: Callable[[ScheddRoute], str], workers: ScheddWorkers
    ) -> None:
        self._client, self._about, self._workers, self._timer = client, about, workers, workers.timer
        self._lock = threading.Lock()
        self._counts: dict[ScheddRoute, _Count] = {}
        self._rests_until: dict[ScheddRoute, float] = {}

    def choose(self, routes: Sequence[ScheddRoute], jobs: int) -> ScheddRoute:
        """Return the route for a batch of so many jobs. Raises ScheddUnreachable if no schedd answers."""
        now = self._timer.monotonic()
        counts = {route: self._fresh_count(route, now) for route in routes}
        if self._timer.threads:
            self._await_answers(list(counts.values()), now)
        answered = [route for route, count in counts.items() if count.is_answered]
        if not answered:
            reasons = (f"{route.label}: {count.problem}" for route, count in counts.items())
            raise ScheddUnreachable(f"None of the {len(routes)} schedds answers. {' '.join(reasons)}")

        def rank(route: ScheddRoute) -> tuple[float, int]:
            queued, _ = counts[route].round.result()
            return max(now, self._rests_until.get(route, now)), queued + counts[route].placed

        with self._lock:
            best = min(answered, key=rank)
            counts[best].placed += jobs
        return best

    def _fresh_count(self, route: ScheddRoute, now: float) -> _Count:
        count = self._counts.get(route)
        if count is None or (count.round.done() and now - count.asked_at >= FRESH_SECONDS):
            task = self._workers.task(route.identity, self._ask, route, self._passed_over)
            count = self._counts[route] = _Count(task, now)
        return count

    def _ask(self, route: ScheddRoute) -> tuple[int, float]:
        return self._client(route).job_count(), self._timer.monotonic()

    def _passed_over(self, route: ScheddRoute) -> str:
        return f"{self._about(route)} is passed over"

    def _await_answers(self, counts: Sequence[_Count], now: float) -> None:
        """Wait for the first answer, and then a moment for those of the schedds that have been sound."""
        for ended in concurrent.futures.as_completed([count.round for count in counts]):
            if not ended.exception():
                break
        # A distant pool or a busy machine makes every answer slow, and that is not a stall.
        took = max((count.round.result()[1] - count.asked_at for count in counts if count.is_answered), default=0)
        grace = max(STRAGGLER_SECONDS, min(2 * took, FRESH_SECONDS))
        self._workers.wait([one.round for one in counts if not one.task.error and now - one.asked_at < grace], grace)

    def answering(self, routes: Sequence[ScheddRoute]) -> list[ScheddRoute]:
        """Return those of the routes whose schedd has answered the question of the last `choose`."""
        return [route for route in routes if self._counts[route].is_answered]

    def pass_over(self, routes: Sequence[ScheddRoute], failed: ScheddRoute) -> bool:
        """Rest a schedd that has failed to take a batch. Return whether another one is worth trying at once."""
        now = self._timer.monotonic()
        self._rests_until[failed] = now + REST_SECONDS
        failing = {route for route, count in list(self._counts.items()) if count.task.error}
        return any(self._rests_until.get(route, -math.inf) <= now and route not in failing for route in routes)
