"""Removes ended jobs from the queue, until the queue shows that nothing of them is left."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from typing import Callable, Collection, Dict, Iterable, Sequence, Tuple

from ..core.attempt import Attempt
from ..core.destination import ScheddRoute
from ..core.errors import AccessDenied, PulsarLikeError, ScheddError
from ..ledger.base import Ledger, update
from ..schedd.base import REMOVE, Ad
from ..schedd.lookup import Lookup, at, parts
from .schedds import Schedds
from .worker import Task

# The ledger that records a removal as owed, and the job's id in it.
_Key = Tuple[Ledger, str]
# The schedd lets jobs go in the order of their removal. While this many of one part are still there, listing the later
# parts would only slow it. They are listed after these seconds all the same, in case the earlier jobs are stuck.
_MANY_LEAVING = 1000
_LONGEST_SKIP = 15.0
# The schedd answers nobody while it removes the jobs of one call.
_MOST_PER_CALL = 10_000


class _Removal:
    __slots__ = ("attempt", "sent")

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        #: This process has asked the schedd to remove the recorded proc, or there is no such proc.
        self.sent = attempt.cluster is None


# Removals by job id, each with its ledger.
_Batch = Dict[str, Tuple[Ledger, _Removal]]


class RemovalQueue:
    """Holds the attempts that owe a removal, and has the workers of their schedds work through them.

    The queue itself is not durable. Each attempt says in its ledger that a removal is owed, until it is confirmed here.
    """

    def __init__(self, schedds: Schedds) -> None:
        self._schedds, self._timer = schedds, schedds.timer
        self._lock = threading.Lock()
        self._waiting: dict[ScheddRoute, dict[_Key, _Removal]] = {}
        self._skipping_since: dict[ScheddRoute, float] = {}
        #: This is called with a ledger and the jobs whose removals have been confirmed in it.
        self.on_confirmed: Callable[[Ledger, Iterable[str]], None] = lambda ledger, job_ids: None

    def __len__(self) -> int:
        return sum(map(len, list(self._waiting.values())))

    def _task(self, route: ScheddRoute) -> Task:
        return self._schedds.workers.task(route.identity, self._round, route, self._about, self._has_more)

    def _has_more(self, route: ScheddRoute) -> bool:
        return bool(self._waiting[route])

    def _about(self, route: ScheddRoute) -> str:
        job_ids = sorted({job_id for _, job_id in list(self._waiting[route])})
        return f"{self._schedds.about(route, job_ids)} may still be in the queue"

    def add(self, ledger: Ledger, attempts: Iterable[Attempt]) -> list[Future[None]]:
        """Take those of the attempts that owe a removal. Return the rounds that are worth waiting for."""
        with_news: dict[ScheddRoute, None] = {}
        with self._lock:
            for attempt in (attempt for attempt in attempts if attempt.removal_owed):
                route, key = attempt.route, (ledger, attempt.job_id)
                pending = self._waiting.setdefault(route, {})
                if key in pending and pending[key].attempt.tag == attempt.tag:
                    pending[key].attempt = attempt
                else:
                    pending[key], with_news[route] = _Removal(attempt), None
        rounds = {task: task.request(urgent=True) for task in map(self._task, with_news)}
        return [rounds[task] for task in rounds if not task.error]

    def discard(self, ledger: Ledger, attempts: Sequence[Attempt]) -> None:
        """Forget the removals that these later revisions of their attempts no longer owe."""
        with self._lock:
            for pending in filter(None, self._waiting.values()):
                for attempt in attempts:
                    known = pending.get((ledger, attempt.job_id))
                    if known and known.attempt.revision < attempt.revision and not attempt.removal_owed:
                        del pending[ledger, attempt.job_id]

    def drain(self, timeout: float, job_ids: Collection[str] | None = None, renew: bool = True) -> None:
        """Wait until these jobs, or all, have left the queue. Raises ScheddError if some have not.

        With `renew`, the timeout begins again whenever the removal of one of them gets a step further.
        """
        wanted = None if job_ids is None else set(job_ids)
        with self._lock:  # Removals that are added later must not keep this call waiting for ever.
            watched = {
                route: [key for key in pending if wanted is None or key[1] in wanted]
                for route, pending in self._waiting.items()
            }

        def left(route: ScheddRoute) -> list[_Removal]:
            return list(filter(None, map(self._waiting[route].get, watched[route])))

        def steps_left() -> int:
            return sum(1 if removal.sent else 2 for route in watched for removal in left(route))

        deadline, fewest, problems = self._timer.monotonic() + timeout, steps_left(), []
        for route in filter(left, watched):
            task = self._task(route)
            awaited = task.request(urgent=True)
            while left(route) and not (awaited.done() and awaited.exception()):
                if renew and steps_left() < fewest:
                    deadline, fewest = self._timer.monotonic() + timeout, steps_left()
                if self._timer.monotonic() >= deadline:
                    break
                if not self._timer.threads:
                    self._timer.sleep(min(1.0, deadline - self._timer.monotonic()))
                if awaited.done() or not self._timer.threads:
                    awaited = task.request()
                self._schedds.workers.wait([awaited], deadline - self._timer.monotonic())
            if left(route):
                why = task.error or "they are still shutting down"
                count = len(left(route))
                problems.append(f"{count} ended job(s) may still be in the queue; the removal stays owed: {why}")
        if problems:
            raise ScheddError("\n".join(problems))

    def _round(self, route: ScheddRoute) -> None:
        """Remove what the queue still has of the pending jobs, and confirm those that are gone."""
        lookup = self._schedds.lookup(route)
        # Two ledgers can have the same job id, and one call to the schedd takes each id once.
        batches: list[_Batch] = []
        for (ledger, job_id), removal in list(self._waiting[route].items()):
            if not batches or job_id in batches[-1]:
                batches.append({})
            batches[-1][job_id] = (ledger, removal)
        errors: list[PulsarLikeError] = []
        for batch in batches:
            _send(lookup, [removal for _, removal in batch.values() if not removal.sent], errors)
        for batch in batches:
            self._check(route, lookup, batch, errors)
        if errors:
            raise errors[0]

    def _check(self, route: ScheddRoute, lookup: Lookup, batch: _Batch, errors: list[PulsarLikeError]) -> None:
        """Confirm the removals of which the queue shows nothing, and repeat those that have had no effect."""
        now = self._timer.monotonic()
        since = self._skipping_since.pop(route, now)
        for part in parts([removal.attempt for _, removal in batch.values()]):
            gone: dict[Ledger, list[Attempt]] = {}
            for attempt in _remove_from_queue(lookup, part, errors):
                gone.setdefault(batch[attempt.job_id][0], []).append(attempt)
            for ledger, attempts in gone.items():
                self._confirm(route, ledger, attempts, errors)
            many_leaving = len(part) - sum(map(len, gone.values())) >= _MANY_LEAVING
            # The next round has new removals to send, for which the schedd should not have to wait.
            has_news = not all(removal.sent for removal in list(self._waiting[route].values()))
            if (many_leaving or has_news) and now < since + _LONGEST_SKIP:
                self._skipping_since[route] = since
                return

    def _confirm(
        self, route: ScheddRoute, ledger: Ledger, attempts: list[Attempt], errors: list[PulsarLikeError]
    ) -> None:
        tags = {attempt.job_id: attempt.tag for attempt in attempts}
        try:
            update(ledger, attempts, lambda a: a.removal_confirmed() if a.tag == tags[a.job_id] else a)
        except PulsarLikeError as error:
            errors.append(error)
            return
        with self._lock:
            for job_id, tag in tags.items():
                latest = self._waiting[route].get((ledger, job_id))
                if latest and latest.attempt.tag == tag:
                    del self._waiting[route][ledger, job_id]
        self._task(route).rounds_in_vain = 0
        self.on_confirmed(ledger, tags)


def _send(lookup: Lookup, removals: Sequence[_Removal], errors: list[PulsarLikeError]) -> None:
    """Remove recorded procs without listing them first. This is tried once, and a later round goes by the queue."""
    for start in range(0, len(removals), _MOST_PER_CALL):
        part = removals[start : start + _MOST_PER_CALL]
        try:
            lookup.act(REMOVE, [removal.attempt for removal in part])
        except AccessDenied as error:
            errors.append(error)
        finally:
            for removal in part:
                removal.sent = True


def _remove_from_queue(lookup: Lookup, attempts: Sequence[Attempt], errors: list[PulsarLikeError]) -> list[Attempt]:
    """Remove every proc that carries these attempts' tags, and return the attempts of which nothing is left."""
    found = lookup.queued(attempts, ["JobStatus"])
    unremoved = [at(a, ad) for a in attempts for ad in found.get(a.job_id, ()) if ad.get("JobStatus") != 3]
    if unremoved:
        try:
            lookup.act(REMOVE, unremoved)
            found = lookup.queued(attempts, ["JobStatus"])
        except ScheddError as error:  # A job that we may not remove must not keep the others from being confirmed.
            errors.append(error)
    return [attempt for attempt in attempts if _is_gone(attempt, found.get(attempt.job_id, ()))]


def _is_gone(attempt: Attempt, ads: Sequence[Ad]) -> bool:
    """A job with `leave_in_queue` stays in the queue after its removal, as its owner asked."""
    return all(attempt.policy.leave_in_queue and ad.get("JobStatus") == 3 for ad in ads)
