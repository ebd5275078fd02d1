"""Choosing a schedd for each batch, where a destination has several."""

from __future__ import annotations

import functools
import math
import threading
from typing import Callable, Sequence

from ..core.destination import ScheddRoute
from ..core.errors import PulsarLikeError, ScheddUnreachable
from ..core.retrying import Timer
from ..schedd.base import ScheddClient
from .poller import ScheddPoller

#: A schedd is asked again how many jobs it has when its last answer is this many seconds old.
FRESH_SECONDS = 2.0
#: Once one schedd has answered, the others get at least this long before they are passed over.
STRAGGLER_SECONDS = 0.25
#: A schedd that has failed to take a batch gets none for this long, unless no other will do.
REST_SECONDS = 30.0


class _Schedd:
    """What is known of one schedd."""

    poller: ScheddPoller

    def __init__(self) -> None:
        self.jobs = 0
        #: How many seconds its latest answer took.
        self.took = 0.0
        self.asked_at = self.rests_until = -math.inf
        #: Whether the latest question has been answered, or has failed.
        self.replied = True
        self.error: PulsarLikeError | None = None


class Placement:
    """Picks the schedd with the fewest jobs in its queue, among those that answer.

    Each schedd is asked on a thread of its own, so one that is stalled delays nothing but the first choice after that.
    """

    def __init__(
        self, client: Callable[[ScheddRoute], ScheddClient], about: Callable[[ScheddRoute], str], timer: Timer
    ) -> None:
        self._client, self._about, self._timer = client, about, timer
        self._changed = threading.Condition()
        self._schedds: dict[ScheddRoute, _Schedd] = {}

    def choose(self, routes: Sequence[ScheddRoute], jobs: int) -> ScheddRoute:
        """Return the pool for a batch of so many jobs. Raises ScheddUnreachable if no schedd answers."""
        now = self._timer.monotonic()
        with self._changed:
            schedds = [self._schedd(route) for route in routes]
            due = [one for one in schedds if one.replied and now - one.asked_at >= FRESH_SECONDS]
            for schedd in due:
                schedd.asked_at, schedd.replied = now, False
        self._start_questions(due)

        def usable(schedd: _Schedd) -> bool:
            return schedd.replied and not schedd.error

        def worth_waiting_for(schedd: _Schedd) -> bool:
            return not schedd.replied and not schedd.error and now - schedd.asked_at < grace

        with self._changed:
            answered: list[_Schedd] = []  # Their answers hold although another thread may ask again meanwhile.
            if self._timer.threads:
                self._changed.wait_for(lambda: any(map(usable, schedds)) or all(one.replied for one in schedds))
                answered = list(filter(usable, schedds))
                # A distant pool or a busy machine makes every answer slow, and that is not a stall.
                grace = max(STRAGGLER_SECONDS, min(2 * max(one.took for one in schedds), FRESH_SECONDS))
                self._changed.wait_for(lambda: not any(map(worth_waiting_for, schedds)), grace)
            candidates = [
                (route, schedd)
                for route, schedd in zip(routes, schedds)
                if usable(schedd) or (schedd in answered and not schedd.error)
            ]
            if not candidates:
                reasons = (f"{route.label}: {schedd.error}" for route, schedd in zip(routes, schedds))
                raise ScheddUnreachable(f"None of the {len(routes)} schedds answers. {' '.join(reasons)}")
            route, schedd = min(candidates, key=lambda one: (max(now, one[1].rests_until), one[1].jobs))
            schedd.jobs += jobs
            return route

    def _start_questions(self, due: Sequence[_Schedd]) -> None:
        for index, schedd in enumerate(due):
            try:
                schedd.poller.request(urgent=True)
            except BaseException:  # No reply will come to these, so nobody may wait for one.
                with self._changed:
                    for unasked in due[index:]:
                        unasked.asked_at, unasked.replied = -math.inf, True
                    self._changed.notify_all()
                raise

    def answering(self, routes: Sequence[ScheddRoute]) -> list[ScheddRoute]:
        """Return those of the pools whose schedd has answered the question of the last `choose`."""
        with self._changed:
            return [route for route in routes if self._schedd(route).replied and not self._schedd(route).error]

    def pass_over(self, routes: Sequence[ScheddRoute], failed: ScheddRoute) -> bool:
        """Rest a schedd that has failed to take a batch. Return whether another one is worth trying at once."""
        now = self._timer.monotonic()
        with self._changed:
            self._schedd(failed).rests_until = now + REST_SECONDS
            return any(self._schedd(route).rests_until <= now and not self._schedd(route).error for route in routes)

    def stop(self) -> None:
        with self._changed:
            for schedd in self._schedds.values():
                schedd.poller.stop()
                schedd.replied, schedd.asked_at = True, math.inf
                schedd.error = ScheddUnreachable("The connection to the pool has been shut down.")
            self._changed.notify_all()

    def _schedd(self, route: ScheddRoute) -> _Schedd:
        if route not in self._schedds:
            schedd = self._schedds[route] = _Schedd()
            work, about = functools.partial(self._ask, route, schedd), f"{self._about(route)} is passed over"
            schedd.poller = ScheddPoller(lambda: about, work, lambda: False, self._timer)
        return self._schedds[route]

    def _ask(self, route: ScheddRoute, schedd: _Schedd) -> None:
        jobs, error = 0, None
        try:
            jobs = self._client(route).job_count()
        except Exception as caught:
            error = caught if isinstance(caught, PulsarLikeError) else ScheddUnreachable(repr(caught))
            raise
        finally:
            with self._changed:
                schedd.jobs, schedd.error, schedd.replied = jobs, error, True
                schedd.took = 0.0 if error else self._timer.monotonic() - schedd.asked_at
                self._changed.notify_all()
