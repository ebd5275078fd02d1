"""All that monitoring needs from one schedd, done in batches on a thread that runs only while there is any."""

from __future__ import annotations

import logging
import math
import threading
from typing import TYPE_CHECKING

from .destination import Destination, from_terms
from .errors import PulsarLikeError, ScheddError
from .expressions import AT_GATE
from .idle import why_idle
from .ledger import Attempt, load
from .lookup import Lookup, gate, relevant
from .schedd import RELEASE, Ad
from .status import FAILED, FAILURE_FILES, HELD, JobStatus
from .summary import AD_ATTRIBUTES, EventLogSummary
from .watch import Watch

if TYPE_CHECKING:
    from .monitor import Monitor

log = logging.getLogger(__name__)
_EXPIRED = JobStatus(
    FAILED, FAILURE_FILES, message="The job ended, but the schedd discarded its output files unfetched."
)


class Errands:
    """Asks about jobs whose logs do not tell, opens gates, fetches spooled output and pays owed removals.

    A stalled schedd holds up this thread and nothing else. All attributes are guarded by the monitor's lock.
    """

    def __init__(self, monitor: Monitor, destination: Destination) -> None:
        self.watches: set[Watch] = set()
        #: Why the last round failed, if it did.
        self.error: PulsarLikeError | None = None
        self._monitor = monitor
        self._destination = destination
        self._changed = threading.Condition(monitor.lock)
        self._owed: set[Watch] = set()
        self._ask_at = math.inf
        self._not_before = -math.inf
        self._failures = 0
        self._wanted: threading.Event | None = None
        self._new_debt = self._running = self._busy = self._stopped = False

    def expect(self, ask_at: float) -> None:
        self._ask_at = min(self._ask_at, ask_at)

    def owe(self, watch: Watch) -> None:
        self._new_debt |= watch not in self._owed
        self._owed.add(watch)

    def forget(self, watch: Watch) -> None:
        self.watches.discard(watch)
        self._owed.discard(watch)

    def start_if_due(self, now: float) -> threading.Event | None:
        """Start a round if one is due. Returns an event for its end, if it is worth waiting for."""
        due = self._new_debt or max(self._ask_at, self._not_before) <= now
        if not due or self._stopped:
            return None
        self._wanted = self._wanted or threading.Event()
        self._changed.notify_all()
        if not self._running:
            self._running = True
            threading.Thread(target=self._run, name="pulsar_like errands", daemon=True).start()
        return None if self._busy or self._failures else self._wanted

    def drain(self, timeout: float) -> list[str]:
        """Wait until no removal is owed, or a round fails. Returns the jobs that still owe one."""
        with self._changed:
            self.start_if_due(self._monitor.clock())
            self._changed.wait_for(lambda: not self._owed or self.error is not None, timeout)
            return [watch.attempt.job_id for watch in self._owed]

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def _run(self) -> None:
        pause = 0.05
        while True:
            with self._changed:
                if self._wanted is None and self._owed:
                    self._changed.wait_for(lambda: self._wanted or self._stopped, pause)
                finished, self._wanted = self._wanted, None
                if self._stopped or not (finished or self._owed):
                    self._running = False
                    if finished:
                        finished.set()
                    return
                pause = 0.05 if self._new_debt else min(pause * 1.5, 30.0 if self._failures else 5.0)
                self._new_debt, self._busy = False, True
            error = self._round()
            with self._changed:
                if error and not self._stopped and str(error) != str(self.error):
                    log.warning("%s. The jobs keep their states, and this is tried again.", str(error).rstrip("."))
                self.error, self._busy = error, False
                self._failures = self._failures + 1 if error else 0
                self._not_before = self._monitor.clock() + min(2 ** min(self._failures, 5) - 1, 30)
                self._changed.notify_all()
            if finished:
                finished.set()

    def _round(self) -> PulsarLikeError | None:
        failure = None
        for errand in (self._ask, self._remove):
            try:
                errand()
            except PulsarLikeError as error:
                failure = error
            except Exception as error:
                log.exception("Unexpected error while following jobs")
                failure = ScheddError(repr(error))
        return failure

    def _remove(self) -> None:
        with self._changed:
            owed = list(self._owed)
            attempts = [watch.attempt for watch in owed]
        if owed:
            stored = self._monitor.protocol(self._destination).remove(attempts)
            with self._changed:
                for watch, attempt in zip(owed, stored):
                    self._monitor.update(watch, attempt)

    def _ask(self) -> None:
        monitor = self._monitor
        with self._changed:
            now = monitor.clock()
            if max(self._ask_at, self._not_before) > now:
                return
            # Those that are nearly due come along, so that the number of questions does not grow with the jobs.
            due = [watch for watch in self.watches if watch.ask_at <= now + _slack(watch)]
        # Another process may have cancelled them, or their host may have deleted them.
        stored = load(monitor.ledger, [watch.attempt.job_id for watch in due])
        with self._changed:
            due = [watch for watch, attempt in zip(due, stored) if monitor.update(watch, attempt)]
            monitor.review(due)
            due = [watch for watch in due if watch in self.watches and not watch.attempt.status.final]
            attempts = [watch.attempt for watch in due]
            unexplained = [watch.attempt for watch in due if watch.waits_for_idle_reason()]
        lookup = monitor.protocol(self._destination).lookup
        queued = relevant(attempts, lookup.queued(attempts, AD_ATTRIBUTES))
        missing = [attempt for attempt in attempts if attempt.job_id not in queued]
        found = {**queued, **relevant(missing, lookup.departed(missing, AD_ATTRIBUTES))}
        ads = {job_id: listed[0] for job_id, listed in found.items()}
        lookup.act(RELEASE, [a for a in attempts if a.tag and gate(ads.get(a.job_id, {})) == 15], AT_GATE)
        unfetched = [a for a in attempts if not a.log and _awaits_fetching(ads.get(a.job_id, {}))]
        obstacles = _fetch(lookup, [attempt for attempt in unfetched if attempt.job_id in queued])
        obstacles.update({attempt.job_id: _EXPIRED for attempt in unfetched if attempt.job_id not in queued})
        reasons = why_idle(lookup, unexplained, held=True)
        with self._changed:
            monitor.review(due)
            for watch in due:
                if watch in self.watches and not watch.attempt.status.final:
                    job_id = watch.attempt.job_id
                    watch.obstacle = obstacles.get(job_id)
                    ad = dict(ads[job_id], JobStatus=2) if watch.obstacle else ads.get(job_id)
                    watch.hear(EventLogSummary.from_ad(ad) if ad else None, now)
                    if watch.attempt in unexplained:
                        watch.idle_reason = reasons.get(job_id, "")
                    watch.review_at = -math.inf
            monitor.review(due)
            self._ask_at = min((watch.ask_at for watch in self.watches), default=math.inf)


def _slack(watch: Watch) -> float:
    destination = from_terms(watch.attempt.terms)
    merely_silent = watch.told is not None and watch.attempt.doubted_since is None
    return float(destination["silence_interval"] / 2 if merely_silent else destination["query_interval"])


def _awaits_fetching(ad: Ad) -> bool:
    return ad.get("JobStatus") == 4 and not ad.get("StageOutFinish")


def _fetch(lookup: Lookup, attempts: list[Attempt]) -> dict[str, JobStatus]:
    """Fetch spooled output, and return what stands in the way for each job where that fails.

    The schedd keeps a job until a fetch has succeeded, so a crash or failure here only means fetching again.
    """
    try:
        for constraint in lookup.constraints(attempts):
            lookup.client.retrieve(f"{constraint} && JobStatus == 4")
    except ScheddError as error:
        # This raises if the trouble is with the schedd rather than with a job's files.
        queued = lookup.queued(attempts, ("JobStatus", "StageOutFinish"))
        if len(attempts) > 1:
            left = [a for a in attempts if any(map(_awaits_fetching, queued.get(a.job_id, ())))]
            halves = left[: len(left) // 2], left[len(left) // 2 :]
            return {**_fetch(lookup, halves[0]), **_fetch(lookup, halves[1])}
        message = f"The job has ended and its output is safe with the schedd, but not yet here. {error}"
        return {attempts[0].job_id: JobStatus(HELD, FAILURE_FILES, message=message)}
    return {}
