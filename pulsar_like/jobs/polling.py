"""Asks the managers about the subjobs in flight, for the jobs that a client's loop follows."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from ..managers import ManagerInterface
from ..stores import Entry, stages
from . import reports
from .followed import FollowedJob, Lane, View
from .plan import Step
from .session import Session

#: A job is polled only this often if nobody needs its news, or while it is being sent, which polls would slow down.
SLOW_POLL_SECONDS = 2.0
#: While a job is being sent, only this many of its subjobs are followed, because each takes a kilobyte.
_MOST_POLLED_WHILE_SENDING = 10_000
_MOST_POLLED_PER_SECOND = 50_000


class Poller:
    """`on_answer` gets the jobs that were polled and the uids of those with news. `on_error` gets any other jobs."""

    def __init__(
        self,
        session: Session,
        on_answer: Callable[[Sequence[FollowedJob], set[str]], None],
        on_error: Callable[[Sequence[FollowedJob], Lane, BaseException], None],
    ) -> None:
        self._session, self._on_answer, self._on_error = session, on_answer, on_error
        #: When each manager may next be polled. That is never while a poll of it is under way.
        self._poll_at: dict[ManagerInterface, float] = {}

    def poll_due(self, views: Mapping[FollowedJob, View], start: Callable[[Callable[[], None]], None]) -> None:
        """Ask each manager once about all its jobs that are due. `start` runs each such poll in the background."""
        due: dict[ManagerInterface, list[FollowedJob]] = {}
        now = self._session.timer.monotonic()
        awaited = {name for view in views.values() for name in view.facts.job.upstream.unfinished}
        for job, view in views.items():
            is_urgent = (job.needs_news or job.record.name in awaited) and Lane.SEND not in job.busy
            if not view.plan.poll or not (is_urgent or now >= job.poll_at):
                continue
            try:
                manager = self._session.manager(job.record.manager)
            except Exception as error:
                self._on_error([job], Lane.POLL, error)
                continue
            if now >= self._poll_at.get(manager, -math.inf):
                job.poll_at = now + SLOW_POLL_SECONDS
                due.setdefault(manager, []).append(job)
        for manager, jobs in due.items():
            self._poll_at[manager] = math.inf
            start(functools.partial(self._poll, manager, jobs))

    def _poll(self, manager: ManagerInterface, jobs: list[FollowedJob]) -> None:
        began = self._session.timer.monotonic()
        self._poll_at[manager] = began + self._ask(manager, jobs) / _MOST_POLLED_PER_SECOND

    def _ask(self, manager: ManagerInterface, jobs: list[FollowedJob]) -> int:
        """Return the number of subjobs asked about. If the manager fails, it is asked about each job alone."""
        try:
            asked, news = reports.ask(manager, self._in_flight(jobs))
        except BaseException as error:
            if len(jobs) > 1 and not self._session.closed.is_set():
                return sum(self._ask(manager, [job]) for job in jobs)
            self._on_error(jobs, Lane.POLL, error)
            return 0
        self._on_answer(jobs, news)
        return asked

    def _in_flight(self, jobs: list[FollowedJob]) -> Iterator[Entry]:
        """Yield the subjobs to ask about. Those of all small jobs are read together, and a large job's in pages."""
        store, small = self._session.store, []
        for job in jobs:
            if job.record.size <= _MOST_POLLED_WHILE_SENDING:
                small.append(job.record.uid)
            else:
                is_sending = Lane.SEND in job.busy or (job.view and job.view.plan.sending is Step.SEND)
                most = _MOST_POLLED_WHILE_SENDING if is_sending else None
                yield from itertools.islice(store.each(job.record.uid, stages.IN_FLIGHT), most)
        yield from store.find(small, stages.IN_FLIGHT)
