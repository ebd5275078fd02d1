"""All that monitoring needs from one schedd, done in batches on a thread that runs only while there is any."""

from __future__ import annotations

import logging
import math
import threading
import time
from typing import TYPE_CHECKING

from ..core.attempt import Attempt
from ..core.destination import Destination, from_terms
from ..core.errors import PulsarLikeError, ScheddError, StoreError, StoreUnavailable
from ..core.holds import HOLD_REASON_SPOOLING, HOLD_REASON_SUBMITTED_ON_HOLD
from ..core.status import QUEUED, JobStatus
from ..eventlog.summary import AD_ATTRIBUTES, EventLogSummary
from ..ledger.base import Ledger, load
from ..schedd.base import RELEASE, REMOVE, Ad
from ..schedd.idle import why_idle
from ..schedd.lookup import Lookup, gate, relevant
from ..submitfile.barrier import AT_GATE
from .fetching import DISCARDED, awaits_fetching, fetch
from .submit_once import AT_SPOOL_GATE
from .watch import Watch

if TYPE_CHECKING:
    from .monitor import Monitor

log = logging.getLogger(__name__)


class ScheddPoller:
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
            # An earlier failure says nothing of the schedd as it is now.
            self._new_debt |= bool(self._owed)
            if self._owed:
                self.start_if_due(self._monitor.clock())
            failed = self._failures
            self._changed.wait_for(lambda: not self._owed or self._failures > failed or self._stopped, timeout)
            return [watch.attempt.job_id for watch in self._owed]

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def _run(self) -> None:
        pause = took = 0.05
        while True:
            with self._changed:
                if self._wanted is None and self._owed:
                    # A schedd that is busy removing thousands of jobs is not helped by listing them over and over.
                    self._changed.wait_for(lambda: self._wanted or self._stopped, max(pause, min(took, 2.0)))
                finished, self._wanted = self._wanted, None
                if self._stopped or not (finished or self._owed):
                    self._running = False
                    if finished:
                        finished.set()
                    return
                pause = 0.05 if self._new_debt else min(pause * 1.5, 30.0 if self._failures else 5.0)
                self._new_debt, self._busy = False, True
            began = time.monotonic()
            error = self._round()
            took = time.monotonic() - began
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

    def _due(self, now: float) -> list[Watch]:
        """The live jobs to ask about, up to date with the ledger and their logs."""
        monitor = self._monitor
        with self._changed:
            # Those that are nearly due come along, so that the number of questions does not grow with the jobs.
            due = [watch for watch in self.watches if watch.ask_at <= now + _slack(watch)]
        # Another process may have cancelled them, or their host may have deleted them.
        stored = _readable(monitor.ledger, [watch.attempt for watch in due])
        with self._changed:
            due = [
                watch
                for watch, attempt in zip(due, stored)
                if watch in self.watches and (attempt == watch.attempt or monitor.update(watch, attempt))
            ]
            return self._reviewed(due)

    def _reviewed(self, watches: list[Watch]) -> list[Watch]:
        self._monitor.review(watches)
        return [watch for watch in watches if watch in self.watches and not watch.attempt.status.final]

    def _ask(self) -> None:
        monitor = self._monitor
        with self._changed:
            now = monitor.clock()
            if max(self._ask_at, self._not_before) > now:
                return
        due = self._due(now)
        with self._changed:
            attempts = [watch.attempt for watch in due]
            unexplained = [watch.attempt for watch in due if watch.waits_for_idle_reason()]
        lookup = monitor.protocol(self._destination).lookup
        ads, obstacles = _look_up(lookup, attempts, monitor.ledger.owner)
        try:
            reasons = why_idle(lookup, unexplained, held=True)
        except ScheddError as error:
            reasons = {attempt.job_id: f"Why is not known. {error}" for attempt in unexplained}
        with self._changed:
            due = self._reviewed(due)
            for watch in due:
                job_id = watch.attempt.job_id
                watch.obstacle, watch.idle_reason = obstacles.get(job_id), reasons.get(job_id, watch.idle_reason)
                ad = dict(ads[job_id], JobStatus=2) if watch.obstacle else ads.get(job_id)
                watch.apply_ad(EventLogSummary.from_ad(ad) if ad else None, now)
                watch.review_at = -math.inf
            live = [watch.attempt for watch in self._reviewed(due)]
            self._ask_at = min((watch.ask_at for watch in self.watches), default=math.inf)
        # Last, so that a refusal does not cost the other jobs their answers.
        gates = [(attempt, gate(ads.get(attempt.job_id, {}))) for attempt in live if attempt.tag]
        lookup.act(RELEASE, [a for a, code in gates if code == HOLD_REASON_SUBMITTED_ON_HOLD], AT_GATE)
        unsent = [a for a, code in gates if code == HOLD_REASON_SPOOLING and _is_abandoned(a, now)]
        lookup.act(REMOVE, unsent, AT_SPOOL_GATE)


def _readable(ledger: Ledger, attempts: list[Attempt]) -> list[Attempt]:
    """As the ledger has them now. One whose record is damaged stays as it was, and must not stop the others."""
    try:
        return load(ledger, [attempt.job_id for attempt in attempts])
    except StoreUnavailable:
        raise
    except StoreError:
        middle = len(attempts) // 2
        return _readable(ledger, attempts[:middle]) + _readable(ledger, attempts[middle:]) if middle else attempts


def _is_abandoned(attempt: Attempt, now: float) -> bool:
    """Has its submitter had all the time that it could take to send its input files?"""
    destination = from_terms(attempt.terms)
    return bool(now > attempt.began + 2 * (destination["transfer_timeout"] + destination["outage_grace"]))


def _still_idle(lookup: Lookup, attempts: list[Attempt]) -> dict[str, list[Ad]]:
    """Bare ads of the jobs that are idle, as their logs say. There can be 100,000, and a full ad takes 4 KB."""
    waiting = [a for a in attempts if a.log and a.status.state == QUEUED and a.doubted_since is None]
    found = relevant(waiting, lookup.queued(waiting, ["JobStatus"]))
    return {job_id: ads for job_id, ads in found.items() if ads[0].get("JobStatus") == 1}


def _look_up(lookup: Lookup, attempts: list[Attempt], owner: str) -> tuple[dict[str, Ad], dict[str, JobStatus]]:
    """By job id, the schedd's ads, and what keeps spooled jobs from ending. Their output is fetched on the way."""
    queued = _still_idle(lookup, attempts)
    others = [attempt for attempt in attempts if attempt.job_id not in queued]
    queued.update(relevant(others, lookup.queued(others, AD_ATTRIBUTES)))
    missing = [attempt for attempt in attempts if attempt.job_id not in queued]
    found = {**queued, **relevant(missing, lookup.departed(missing, AD_ATTRIBUTES))}
    ads = {job_id: listed[0] for job_id, listed in found.items()}
    ended = [attempt for attempt in attempts if not attempt.log and awaits_fetching(ads.get(attempt.job_id, {}))]
    obstacles = fetch(lookup, [attempt for attempt in ended if attempt.job_id in queued], owner)
    return ads, {**obstacles, **{attempt.job_id: DISCARDED for attempt in ended if attempt.job_id not in queued}}


def _slack(watch: Watch) -> float:
    destination = from_terms(watch.attempt.terms)
    merely_silent = watch.told is not None and watch.attempt.doubted_since is None
    return float(destination["silence_interval"] / 2 if merely_silent else destination["query_interval"])
