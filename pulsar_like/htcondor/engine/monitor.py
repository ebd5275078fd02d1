"""Follows live jobs through their logs and their schedds, and records what the policy decides.

The monitor keeps a Watch for each live job, and nothing else changes a Watch. Logs are read in the caller's thread.
Each schedd is asked on its own poller's thread. The lock guards the watches, and is never held while a log is read
or during a call to a schedd or to the ledger.
"""

from __future__ import annotations

import collections
import functools
import logging
import math
import operator
import threading
from typing import Callable, Iterable, Mapping, Sequence

from ..core.attempt import Attempt
from ..core.destination import ScheddRoute
from ..core.errors import StoreError, StoreUnavailable
from ..core.log_once import LogOnce
from ..core.retrying import Timer
from ..core.status import FAILED, FAILURE_UNKNOWN, LOST, JobStatus
from ..eventlog.log_file import EventLog
from ..eventlog.summary import EventLogSummary
from ..ledger.base import Change, Ledger, give_up, load_readable, write
from ..policy.decisions import decide
from ..schedd.base import Ad
from ..schedd.lookup import Lookup, parts
from ..submitfile.barrier import is_behind_barrier
from .fetching import awaits_fetching
from .followed import Followed
from .poller import ScheddPoller
from .questions import Answers, ask
from .removals import RemovalQueue
from .submit_once import SubmitOnce, WarningSubject, awaits_input, route_of
from .watch import LONG_AGO, UNREAD, Watch

log = logging.getLogger(__name__)

#: How long a status call waits for the schedd before it goes on with what the logs say.
SCHEDD_WAIT_SECONDS = 5.0
#: How long a cancel waits to learn whether a job that has no usable log has already ended.
CANCEL_WAIT_SECONDS = 30.0
_DECISIONS_PER_WRITE = 2000
_REVISION = operator.attrgetter("revision")


class Monitor:
    def __init__(
        self,
        ledger: Ledger,
        steps: Callable[[ScheddRoute], SubmitOnce],
        removals: RemovalQueue,
        about: WarningSubject,
        timer: Timer,
    ) -> None:
        self._ledger, self._steps, self._removals, self._timer = ledger, steps, removals, timer
        self._about = about
        self._lock = threading.RLock()
        self.followed = Followed()
        self.pollers: dict[ScheddRoute, ScheddPoller] = {}
        #: For each schedd, the earliest time at which one of its jobs needs a question.
        self._ask_at: dict[ScheddRoute, float] = {}
        self._unanswered_since: dict[str, float] = {}
        #: For each thread that is reading the ledger, the attempts that other threads have written since it began.
        self._loads: dict[int, dict[str, Attempt]] = {}
        self.warnings = LogOnce(log)

    def status(self, job_ids: Sequence[str]) -> dict[str, JobStatus]:
        """Bring these jobs up to date, start the work that is due on any schedd, and wait a moment for their own."""
        watches = self.look(job_ids)
        rounds = self._removals.add(self._ledger, [watch.attempt for watch in watches if watch.attempt.removal_owed])
        with self._lock:
            now = self._timer.now()
            due = [route for route, ask_at in self._ask_at.items() if ask_at <= now]
        if due:
            concerned = {route_of(watch.attempt) for watch in watches if watch in self.followed}
            started = [(route, self._poller(route).request()) for route in due]
            rounds += [(self.pollers[route], number) for route, number in started if route in concerned]
        self._wait(rounds, SCHEDD_WAIT_SECONDS)
        return dict(zip(job_ids, [watch.status for watch in watches]))

    def _wait(self, rounds: Iterable[tuple[ScheddPoller, int]], timeout: float) -> None:
        deadline = self._timer.monotonic() + timeout
        for poller, number in rounds:
            poller.wait(number, deadline - self._timer.monotonic())

    def look(self, job_ids: Sequence[str]) -> list[Watch]:
        """Bring these jobs up to date with their logs. Raises StoreError if none of their records can be read."""
        found = list(map(self.followed.get, job_ids))
        if None in found:
            new = self._load([job_id for job_id, watch in zip(job_ids, found) if watch is None], len(set(job_ids)))
            found = [watch or new[job_id] for job_id, watch in zip(job_ids, found)]
        watches: list[Watch] = found  # type: ignore[assignment]
        self._review(watches)
        # Another process may have ended a job and sent it again, and then the new attempt's log has to be read.
        stale = [w.attempt.job_id for w in watches if w.log is None and self.followed.has_dropped(w)]
        again = self._load(stale, len(set(job_ids))) if stale else {}
        self._review(list(again.values()))
        return [again.get(watch.attempt.job_id, watch) for watch in watches] if again else watches

    def _load(self, job_ids: Sequence[str], asked: int) -> dict[str, Watch]:
        with self._lock:
            written = self._loads[threading.get_ident()] = {}
        try:
            attempts, errors = load_readable(self._ledger, job_ids)
            with self._lock:
                latest = (max(a, written.get(a.job_id, a), key=_REVISION) for a in attempts)
                watches = {attempt.job_id: self.followed.add(attempt) for attempt in latest}
        finally:
            with self._lock:
                del self._loads[threading.get_ident()]
        if len(errors) == asked:
            raise next(iter(errors.values()))
        for job_id, error in errors.items():
            self.warnings.warning(f"Job {job_id} keeps its state: {error}")
            watches[job_id] = self.followed.add(Attempt(job_id))
            watches[job_id].status = unreadable(error)
        return watches

    def note_stored(self, attempts: Sequence[Attempt], wait: bool = False, own: bool = False) -> None:
        """Take in attempts as the ledger has them, and start their pending removals. `own` is for our decisions."""
        with self._lock:
            for attempt in attempts:
                watch = self.followed.get(attempt.job_id)
                if watch is not None:
                    self.followed.update(watch, attempt, own)
            for written_meanwhile in self._loads.values():
                written_meanwhile.update((attempt.job_id, attempt) for attempt in attempts)
        self._removals.discard(self._ledger, attempts)
        self._wait(self._removals.add(self._ledger, attempts), SCHEDD_WAIT_SECONDS if wait else 0)

    def look_before_cancel(self, job_ids: Sequence[str]) -> list[Attempt]:
        """Record the outcome of jobs that have just ended, asking the schedd if no log tells. Return the attempts."""
        watches = self.look(job_ids)
        with self._lock:
            unsure = [watch for watch in watches if watch in self.followed and not watch.log_answers()]
        for poller in self._ask_at_once(unsure).values():
            poller.run_once(SCHEDD_WAIT_SECONDS if poller.error else CANCEL_WAIT_SECONDS)
        return [watch.attempt for watch in watches]

    def as_of(self, job_ids: Sequence[str]) -> float | None:
        """Wait for the schedds' answers about the jobs that no log tells of. See `Engine.as_of`."""
        watches, began = self.look(job_ids), self._timer.now()

        def unconfirmed() -> list[Watch]:
            with self._lock:
                unlogged = (watch for watch in watches if not watch.log_answers() and watch in self.followed)
                return [watch for watch in unlogged if watch.asked_at + _slack(watch) + SCHEDD_WAIT_SECONDS < began]

        for route, poller in self._ask_at_once(unconfirmed()).items():
            if not poller.error:
                poller.finish_round(route.timeout)
            if not poller.error and not poller.busy and any(route_of(w.attempt) == route for w in unconfirmed()):
                poller.run_once(route.timeout)
        return min((max(watch.attempt.began, watch.attempt.changed_at) for watch in unconfirmed()), default=None)

    def _ask_at_once(self, watches: Sequence[Watch]) -> dict[ScheddRoute, ScheddPoller]:
        """Make these jobs part of their schedds' next rounds, and return the pollers."""
        with self._lock:
            for watch in watches:
                watch.ask_at = watch.asked_at = self._ask_at[route_of(watch.attempt)] = LONG_AGO
        return {route: self._poller(route) for route in dict.fromkeys(route_of(watch.attempt) for watch in watches)}

    def stop(self) -> None:
        for poller in list(self.pollers.values()):
            poller.stop()

    def _review(self, watches: Sequence[Watch]) -> None:
        """Read the logs of these jobs, and decide anew on those for which something has changed."""
        now = self._timer.now()
        self._read_logs(watches, now)
        with self._lock:
            due = [watch for watch in watches if watch.review_at <= now]
        for start in range(0, len(due), _DECISIONS_PER_WRITE):
            part = due[start : start + _DECISIONS_PER_WRITE]
            while part:
                part = self._record(self._decide(part, now))

    def _read_logs(self, watches: Iterable[Watch], now: float) -> None:
        """Poll each log of these jobs once, and make a decision due for those of which it has news."""
        by_log: dict[EventLog | None, list[Watch]] = collections.defaultdict(list)
        for watch in watches:
            by_log[watch.log].append(watch)
        for event_log, readers in by_log.items():
            if event_log is None:
                continue
            with event_log.reading:
                unread = {watch: watch.attempt for watch in readers if watch.version == UNREAD}
                event_log.poll(self._lock)
                with self._lock:
                    for watch in readers:
                        # Another monitor's write has been taken in during the poll, and it may know of later events.
                        overtaken = watch.version == UNREAD and unread.get(watch) is not watch.attempt
                        if watch.version != event_log.version and not overtaken and watch.read_log(now):
                            watch.review_at = LONG_AGO

    def _decide(self, watches: Sequence[Watch], now: float) -> list[tuple[Watch, Change]]:
        """Return the decisions that have to be written. Their watches stay due: nothing is reported unrecorded."""
        while True:
            with self._lock:
                unread = [watch for watch in watches if watch.version == UNREAD and watch.log is not None]
                if not unread:
                    return self._changes(filter(self.followed.__contains__, watches), now)
            self._read_logs(unread, now)

    def _changes(self, watches: Iterable[Watch], now: float) -> list[tuple[Watch, Change]]:
        changes = []
        for watch in watches:
            evidence, old = watch.evidence(), watch.attempt
            new, review_at = decide(old, evidence, now)
            if _is_worth_a_write(old, new):
                if evidence.from_schedd and not new.status.final and new.status.state != old.status.state:
                    new = new._replace(changed_at=now)
                if watch.fetch_began and new.status.final:
                    new = new._replace(fetch_began=watch.fetch_began)
                changes.append((watch, (old, new)))
                continue
            watch.status = old.status if new.status == old.status else new.status
            watch.review_at, watch.ask_at, route = review_at, watch.next_question(evidence), route_of(old)
            self._ask_at[route] = min(self._ask_at.get(route, math.inf), watch.ask_at)
        return changes

    def _record(self, changes: Sequence[tuple[Watch, Change]]) -> list[Watch]:
        """Write decisions, and return the watches to decide on again in the light of what the ledger now holds."""
        failure: StoreError | None = None
        try:
            stored = write(self._ledger, [change for _, change in changes])
        except StoreUnavailable:
            raise
        except StoreError as error:
            stored, failure = None, error
        written = stored is not None
        if stored is None:
            stored, damaged = load_readable(self._ledger, [old.job_id for _, (old, _) in changes])
            if failure and not damaged:
                raise failure
            revisions = {attempt.job_id: attempt.revision for attempt in stored}
            with self._lock:  # A record that is damaged, or was restored from a backup, is read afresh next time.
                for watch, (old, _) in changes:
                    if old.job_id in damaged or 0 < revisions[old.job_id] < old.revision:
                        self.followed.remove(watch)
        self.note_stored(stored, own=written)
        return [watch for watch, _ in changes if watch in self.followed]

    def _poller(self, route: ScheddRoute) -> ScheddPoller:
        with self._lock:
            if route not in self.pollers:
                about, work = functools.partial(self._unanswered, route), functools.partial(self._ask, route)
                self.pollers[route] = ScheddPoller(about, work, lambda: False, self._timer)
            return self.pollers[route]

    def _unanswered(self, route: ScheddRoute) -> str:
        with self._lock:
            job_ids = [watch.attempt.job_id for watch in self.followed.of_route(route)]
        return f"{self._about(route, job_ids)} could not be asked about"

    def census(self) -> collections.Counter[str]:
        with self._lock:
            return collections.Counter(watch.status.state for watch in self.followed)

    def _ask(self, route: ScheddRoute) -> None:
        """Run one round of questions to a schedd, on its poller's thread."""
        with self._lock:
            now = self._timer.now()
            # Those that are nearly due come along, so that the number of questions does not grow with the jobs.
            due = [watch for watch in self.followed.of_route(route) if watch.ask_at <= now + _slack(watch)]
        steps = self._steps(route)
        watches = {watch.attempt.job_id: watch for watch in self._without_opened(steps.lookup, due, now)}
        stuck: list[Watch] = []
        ads: dict[str, list[Ad]] = {}
        for part in parts([watch.attempt for watch in watches.values()]):
            answers = self._ask_about(steps.lookup, [watches[attempt.job_id] for attempt in part], now)
            for attempt in part:
                own = answers.ads.get(attempt.job_id, [])
                if any(is_behind_barrier(ad) or awaits_input(attempt, ad) for ad in own):
                    stuck.append(watches[attempt.job_id])
                    ads[attempt.job_id] = own
        with self._lock:
            live = [watch.attempt for watch in stuck if watch in self.followed]
            self._ask_at[route] = min((watch.ask_at for watch in self.followed.of_route(route)), default=math.inf)
        # These come last, so that a refusal does not cost the other jobs their answers.
        steps.open_barriers(live, ads)
        steps.remove_unspooled([a for a in live if _lacks_input_for_good(a, ads[a.job_id], now)])

    def _without_opened(self, lookup: Lookup, due: list[Watch], now: float) -> list[Watch]:
        """Settle the jobs that are due only for their start barrier, if it is not closed. Return the others."""
        with self._lock:
            unsure = {w: w.attempt for w in due if w.doubts_only_barrier() and w.silent_at() > now + _slack(w)}
        closed = lookup.behind_barrier(list(unsure.values()))
        with self._lock:
            opened = {w for w in unsure if w.attempt.job_id not in closed and w.doubts_only_barrier()}
            for watch in filter(self.followed.__contains__, opened):
                watch.opened, watch.ask_at = True, watch.silent_at()
        return [watch for watch in due if watch not in opened]

    def _ask_about(self, lookup: Lookup, due: list[Watch], now: float) -> Answers:
        # Another process may have cancelled them, or their host may have deleted them.
        stored, _ = load_readable(self._ledger, [watch.attempt.job_id for watch in due])
        self.note_stored(stored)
        self._review(due)
        with self._lock:
            asked = {watch: watch.begin_question() for watch in due if watch in self.followed}
            unexplained = [watch.attempt for watch in asked if watch.waits_for_idle_reason()]
            in_full = {watch.attempt.job_id for watch in asked if watch.needs_exit_status()}
            absent = {watch.attempt.job_id for watch in asked if watch.unknown_at is not None}
        answers = ask(lookup, list(asked.values()), unexplained, self._ledger.owner, in_full, absent)
        self._review(due)
        self._apply(asked, answers, now)
        self._review(due)
        return answers

    def _apply(self, asked: Mapping[Watch, Attempt], answers: Answers, asked_at: float) -> None:
        """Take in the answers. `asked` has each job's attempt as it was before the question."""
        given_up: dict[str, list[Attempt]] = {}
        with self._lock:
            for watch in filter(self.followed.__contains__, asked):
                job_id, watch.review_at = watch.attempt.job_id, LONG_AGO
                if job_id in answers.unanswered:  # That is not the same as "no such job".
                    watch.asked_at = asked_at
                    since = watch.attempt.doubted_since or self._unanswered_since.setdefault(job_id, asked_at)
                    if asked_at >= since + watch.attempt.policy.forgotten_job_grace:
                        given_up.setdefault(answers.unanswered[job_id], []).append(watch.attempt)
                        self._unanswered_since.pop(job_id, None)
                    continue
                self._unanswered_since.pop(job_id, None)
                watch.obstacle = answers.obstacles.get(job_id)
                watch.idle_reason = answers.idle_reasons.get(job_id, watch.idle_reason)
                ad = answers.ads[job_id][0] if job_id in answers.ads else None
                if ad and not watch.attempt.log and awaits_fetching(ad) and not watch.obstacle:
                    watch.fetch_began = asked_at
                ad = dict(ad, JobStatus=2) if ad and watch.obstacle else ad
                watch.apply_ad(EventLogSummary.from_ad(ad) if ad else None, asked_at, asked[watch].revision)
        for reason in dict.fromkeys(answers.unanswered.values()):
            self.warnings.warning(f"Jobs have left the queue, and their outcome is not known yet. {reason}")
        for reason, attempts in given_up.items():
            message = f"The job's outcome cannot be learned: it has left the queue, and no log tells how. {reason}"
            self.note_stored(give_up(self._ledger, attempts, JobStatus(FAILED, FAILURE_UNKNOWN, message=message)))


def unreadable(error: StoreError) -> JobStatus:
    """Return the status of a job whose record is damaged."""
    return JobStatus(LOST, FAILURE_UNKNOWN, message=str(error))


def _is_worth_a_write(old: Attempt, new: Attempt) -> bool:
    """A running job's resource figures change all the time, and are not written until something else changes."""
    return new != old and new._replace(status=new.status._replace(usage=old.status.usage)) != old


def _slack(watch: Watch) -> float:
    policy = watch.attempt.policy
    merely_silent = watch.log_answers() and watch.attempt.doubted_since is None
    return policy.silence_interval / 2 if merely_silent else policy.query_interval


def _lacks_input_for_good(attempt: Attempt, ads: Sequence[Ad], now: float) -> bool:
    """Whether a spooled job has no input files, although its submitter has had all the time that it could take."""
    policy = attempt.policy
    waited = now > attempt.began + 2 * (policy.route.transfer_timeout + min(policy.patience, 3600))
    return waited and any(awaits_input(attempt, ad) for ad in ads)
