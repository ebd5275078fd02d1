"""Removes ended jobs from the queue, until the queue shows that nothing of them is left."""

from __future__ import annotations

from typing import Callable, Collection, Dict, Iterable, Sequence, Tuple

from ..core.attempt import Attempt
from ..core.destination import ScheddRoute
from ..core.errors import AccessDenied, PulsarLikeError, ScheddError
from ..core.retrying import Timer
from ..ledger.base import Ledger, update
from ..schedd.base import REMOVE, Ad
from ..schedd.lookup import Lookup, at, parts
from .poller import RUNNING_AND_DUE, Backlog, ScheddPoller
from .submit_once import WarningSubject, route_of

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


class RemovalQueue(Backlog[ScheddRoute, _Key, _Removal]):
    """Holds the attempts that owe a removal, and works through them in the background, with a poller for each schedd.

    The queue itself is not durable. Each attempt says in its ledger that a removal is owed, until it is confirmed here.
    """

    def __init__(self, lookup: Callable[[ScheddRoute], Lookup], about: WarningSubject, timer: Timer):
        super().__init__(timer)
        self._lookup, self._about = lookup, about
        self._skipping_since: dict[ScheddRoute, float] = {}
        #: This is called with a ledger whenever removals have been confirmed in it.
        self.on_confirmed: Callable[[Ledger], None] = lambda _: None

    def add(self, ledger: Ledger, attempts: Iterable[Attempt]) -> list[tuple[ScheddPoller, int]]:
        """Take those of the attempts that owe a removal. Return the rounds that this starts, to wait for."""
        has_news: dict[ScheddRoute, bool] = {}
        with self._lock:
            for attempt in (attempt for attempt in attempts if attempt.removal_owed):
                route, key = route_of(attempt), (ledger, attempt.job_id)
                pending = self._items_of(route)
                known = pending.get(key)
                if known is not None and known.attempt.tag == attempt.tag:
                    known.attempt = attempt
                    has_news.setdefault(route, False)
                else:
                    pending[key], has_news[route] = _Removal(attempt), True
        # A poller with a thread goes on by itself, so only a new removal requests a round.
        due = [(self._pollers[route], news) for route, news in has_news.items() if news or not self._timer.threads]
        return [(poller, poller.request(urgent=news)) for poller, news in due]

    def _describe(self, place: ScheddRoute) -> str:
        job_ids = sorted({job_id for _, job_id in list(self._waiting[place])})
        return f"{self._about(place, job_ids)} may still be in the queue"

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
        with self._lock:  # Removals that are added later must not keep this call waiting for ever.
            wanted = None if job_ids is None else set(job_ids)
            watched = {
                route: [key for key in pending if wanted is None or key[1] in wanted]
                for route, pending in self._waiting.items()
            }

        def left(route: ScheddRoute) -> int:
            return sum(wanted is None or job_id in wanted for _, job_id in list(self._waiting[route]))

        def steps_left() -> int:
            removals = (self._waiting[route].get(key) for route, keys in watched.items() for key in keys)
            return sum(1 if removal.sent else 2 for removal in removals if removal)

        deadline, fewest = self._timer.monotonic() + timeout, steps_left()

        def time_left() -> float:
            nonlocal deadline, fewest
            steps = steps_left() if renew else fewest
            if steps < fewest:
                deadline, fewest = self._timer.monotonic() + timeout, steps
            return deadline - self._timer.monotonic()

        problems = []
        for route, poller in list(self._pollers.items()):
            poller.run_until(lambda: not left(route), time_left)  # noqa: B023
            if left(route):
                why = poller.error or "they are still shutting down"
                problems.append(f"{left(route)} ended job(s) may still be in the queue; the removal stays owed: {why}")
        if problems:
            raise ScheddError("\n".join(problems))

    def _round(self, place: ScheddRoute) -> None:
        """Remove what the queue still has of the pending jobs, and confirm those that are gone."""
        lookup = self._lookup(place)
        # Two ledgers can have the same job id, and one call to the schedd takes each id once.
        batches: list[_Batch] = []
        for (ledger, job_id), removal in list(self._waiting[place].items()):
            if not batches or job_id in batches[-1]:
                batches.append({})
            batches[-1][job_id] = (ledger, removal)
        errors: list[PulsarLikeError] = []
        for batch in batches:
            _send(lookup, [removal for _, removal in batch.values() if not removal.sent], errors)
        for batch in batches:
            self._check(place, lookup, batch, errors)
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
            # A round that has been requested has new removals to send, for which the schedd should not have to wait.
            if (many_leaving or self._pollers[route].state == RUNNING_AND_DUE) and now < since + _LONGEST_SKIP:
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
        self._pollers[route].note_progress()
        self.on_confirmed(ledger)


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
