"""An engine's way to its schedds: their clients, their workers, and the protocol's steps on each."""

from __future__ import annotations

import functools
import threading
from typing import Iterable, Sequence, cast

from ..core.attempt import Attempt, by_route
from ..core.destination import ScheddRoute
from ..core.errors import ConfigurationError, ScheddError
from ..core.group_commit import GroupCommit
from ..core.retrying import Timer
from ..schedd.base import ScheddClient
from ..schedd.clients import Clients
from ..schedd.lookup import Lookup
from .observer import ObservedClient, ObservedLedger
from .placement import Placement
from .submit_once import SubmitOnce
from .worker import ScheddWorkers


class Schedds:
    """`name` is the engine's, with which its warnings begin."""

    def __init__(self, ledger: ObservedLedger, clients: Clients, name: str, timer: Timer) -> None:
        self.ledger, self.timer = ledger, timer
        self.workers = ScheddWorkers(timer)
        self.placement = Placement(self.client, self.about, self.workers)
        #: Once this is set, nobody waits any longer for a schedd to come back.
        self.stopping = threading.Event()
        self._clients, self._name = clients, name
        self._openings = GroupCommit(self._open_together, timer)

    def about(self, route: ScheddRoute, job_ids: Sequence[str] = ()) -> str:
        """Name the engine, one of its schedds and some jobs there, to begin a warning with."""
        more = f" and {len(job_ids) - 3:,} more" if len(job_ids) > 3 else ""
        jobs = f"{'jobs' if len(job_ids) > 1 else 'job'} {', '.join(job_ids[:3])}{more} on " if job_ids else ""
        text = f"{jobs}{route.label}"
        return f"{self._name}: {text}" if self._name else text[0].upper() + text[1:]

    def client(self, route: ScheddRoute) -> ScheddClient:
        client, observer = self._clients[route], self.ledger.observer
        schedd = route.name or route.schedd or route.collector or route.config
        return cast(ScheddClient, ObservedClient(client, schedd, observer, self.timer)) if observer else client

    def lookup(self, route: ScheddRoute) -> Lookup:
        return Lookup(self.client(route))

    def submit_once(self, route: ScheddRoute, patience: float = 0) -> SubmitOnce:
        """Return steps 2 to 4 of the protocol on a schedd, whose outage they wait out for `patience` seconds."""

        def open_new(attempts: Sequence[Attempt]) -> None:
            self._openings.run_or_repeat_alone((route, attempts), key=route)

        about = functools.partial(self.about, route)
        return SubmitOnce(
            self.ledger, self.lookup(route), patience, self.stopping, self.timer, about, open_new=open_new
        )

    def try_to_open_barriers(self, attempts: Iterable[Attempt], patience: float = 0) -> list[Attempt]:
        """Open what a submitter may have left closed, where one schedd's outage must not stop the other work.

        Return the attempts for which that has failed, each with the reason as its message. They are not to be stored.
        """
        left = []
        for route, group in by_route(attempts).items():
            try:
                steps = self.submit_once(route, patience)
                steps.retry_schedd(functools.partial(steps.open_abandoned_barriers, group), group)
            except (ScheddError, ConfigurationError) as error:
                message = f"The job's start barrier may still be closed. {error}"
                left += [attempt._replace(status=attempt.status._replace(message=message)) for attempt in group]
        return left

    def _open_together(self, launches: Sequence[tuple[ScheddRoute, Sequence[Attempt]]]) -> list[None]:
        """Open with one edit the barriers that concurrent launches have on one schedd."""
        self.lookup(launches[0][0]).open([attempt for _, attempts in launches for attempt in attempts])
        return [None] * len(launches)

    def close(self) -> None:
        self.workers.stop()
        self._clients.close()
