"""Removes ended jobs from the queue, until the queue shows that nothing of them is left."""

from __future__ import annotations

import functools
import threading
from typing import Callable, Collection, Iterable, Sequence, Tuple

from ..core.attempt import Attempt
from ..core.destination import Pool, from_terms
from ..core.errors import PulsarLikeError, ScheddError
from ..core.retrying import Timer
from ..ledger.base import Ledger, update
from ..schedd.base import REMOVE, Ad
from ..schedd.lookup import Lookup, at, parts
from .poller import ScheddPoller
from .submit_once import About, pool_of

# The ledger that records a removal as owed, and the job's id in it.
_Key = Tuple[Ledger, str]


class RemovalQueue:
    """Holds the attempts that owe a removal, and works through them in the background, with a poller for each schedd.

    The queue itself is not durable. Each attempt says in its ledger that a removal is owed, until it is confirmed here.
    """

    def __init__(self, lookup: Callable[[Pool], Lookup], about: About, clock: Callable[[], float], timer: Timer):
        self._lookup, self._about, self._clock, self._timer = lookup, about, clock, timer
        self._lock = threading.Lock()
        self._stopped = False
        self._pending: dict[Pool, dict[_Key, Attempt]] = {}
        self._pollers: dict[Pool, ScheddPoller] = {}
        #: This is called with a ledger whenever removals have been confirmed in it.
        self.on_confirmed: Callable[[Ledger], None] = lambda _: None

    def __len__(self) -> int:
        return sum(map(len, list(self._pending.values())))

    def add(self, ledger: Ledger, attempts: Iterable[Attempt]) -> list[tuple[ScheddPoller, int]]:
        """Take those of the attempts that owe a removal. Return the rounds that this starts, to wait for."""
        has_news: dict[Pool, bool] = {}
        with self._lock:
            for attempt in (attempt for attempt in attempts if attempt.removal_owed):
                pool, key = pool_of(attempt), (ledger, attempt.job_id)
                if pool not in self._pollers:
                    self._add_pool(pool)
                known = self._pending[pool].get(key)
                has_news[pool] = has_news.get(pool, False) or known is None or known.tag != attempt.tag
                self._pending[pool][key] = attempt
        # A poller with a thread goes on by itself, so only a new removal requests a round.
        due = [(self._pollers[pool], news) for pool, news in has_news.items() if news or not self._timer.threads]
        return [(poller, poller.request(urgent=news)) for poller, news in due]

    def _add_pool(self, pool: Pool) -> None:
        pending = self._pending[pool] = {}
        self._pollers[pool] = ScheddPoller(
            lambda: f"{self._about(pool, sorted({job_id for _, job_id in list(pending)}))} may still be in the queue",
            functools.partial(self._remove, pool),
            lambda: bool(pending),
            self._clock,
            self._timer,
        )
        if self._stopped:
            self._pollers[pool].stop()

    def discard(self, ledger: Ledger, attempts: Sequence[Attempt]) -> None:
        """Forget the removals that these later revisions of their attempts no longer owe."""
        with self._lock:
            for pending in filter(None, self._pending.values()):
                for attempt in attempts:
                    known = pending.get((ledger, attempt.job_id))
                    if known and known.revision < attempt.revision and not attempt.removal_owed:
                        del pending[ledger, attempt.job_id]

    def drain(self, timeout: float, job_ids: Collection[str] | None = None) -> None:
        """Wait until these jobs, or all, have left the queue. Raises ScheddError if some have not."""
        deadline, wanted = self._timer.monotonic() + timeout, None if job_ids is None else set(job_ids)

        def left(pool: Pool) -> int:
            return sum(wanted is None or job_id in wanted for _, job_id in list(self._pending[pool]))

        problems = []
        for pool, poller in list(self._pollers.items()):
            poller.run_until(lambda: not left(pool), deadline - self._timer.monotonic())  # noqa: B023
            if left(pool):
                why = poller.error or "they are still shutting down"
                problems.append(f"{left(pool)} ended job(s) may still be in the queue; the removal stays owed: {why}")
        if problems:
            raise ScheddError("\n".join(problems))

    def stop(self) -> None:
        self._stopped = True
        for poller in list(self._pollers.values()):
            poller.stop()

    def _remove(self, pool: Pool) -> None:
        """Run one round: remove what the queue still has of the pending jobs, and confirm those that are gone."""
        lookup = self._lookup(pool)
        # Two ledgers can have the same job id, and one call to the schedd takes each id once.
        batches: list[dict[str, tuple[Ledger, Attempt]]] = []
        for (ledger, job_id), attempt in list(self._pending[pool].items()):
            if not batches or job_id in batches[-1]:
                batches.append({})
            batches[-1][job_id] = (ledger, attempt)
        errors: list[PulsarLikeError] = []
        for batch in batches:
            for part in parts([attempt for _, attempt in batch.values()]):
                gone: dict[Ledger, list[Attempt]] = {}
                for attempt in _remove_from_queue(lookup, part, errors):
                    gone.setdefault(batch[attempt.job_id][0], []).append(attempt)
                for ledger, attempts in gone.items():
                    self._confirm(pool, ledger, attempts, errors)
        if errors:
            raise errors[0]

    def _confirm(self, pool: Pool, ledger: Ledger, attempts: list[Attempt], errors: list[PulsarLikeError]) -> None:
        tags = {attempt.job_id: attempt.tag for attempt in attempts}
        try:
            update(ledger, attempts, lambda a: a.removal_confirmed() if a.tag == tags[a.job_id] else a)
        except PulsarLikeError as error:
            errors.append(error)
            return
        with self._lock:
            for job_id, tag in tags.items():
                latest = self._pending[pool].get((ledger, job_id))
                if latest and latest.tag == tag:
                    del self._pending[pool][ledger, job_id]
        self.on_confirmed(ledger)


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
    return all(from_terms(attempt.terms)["leave_in_queue"] and ad.get("JobStatus") == 3 for ad in ads)
