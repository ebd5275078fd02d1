"""Follows live jobs through their logs and the schedd's answers, and records what the policy decides.

The monitor keeps a Watch for each live job. It reads logs and writes the ledger in the caller's thread, so a slow log
holds up only the calls about its own jobs. asking.py brings the answers.
"""

from __future__ import annotations

import collections
import logging
import operator
import threading
from concurrent.futures import Future
from typing import Iterable, Sequence

from ..core.attempt import Attempt
from ..core.errors import StoreError, StoreUnavailable
from ..core.log_once import LogOnce
from ..core.retrying import Timer
from ..core.status import FAILURE_UNKNOWN, LOST, JobStatus
from ..eventlog.log_file import EventLog
from ..ledger.base import Change, Ledger, load_readable, write
from ..policy.decisions import decide
from .followed import Followed
from .removals import RemovalQueue
from .watch import LONG_AGO, UNREAD, Watch

log = logging.getLogger(__name__)

_DECISIONS_PER_WRITE = 2000
_REVISION = operator.attrgetter("revision")


class Monitor:
    def __init__(self, ledger: Ledger, removals: RemovalQueue, timer: Timer) -> None:
        self._ledger, self._removals, self._timer = ledger, removals, timer
        #: This guards `followed` and its watches, and is never held over I/O.
        self.lock = threading.RLock()
        self.followed = Followed()
        #: For each thread that is reading the ledger, the attempts that other threads have written since it began.
        self._loads: dict[int, dict[str, Attempt]] = {}
        self.warnings = LogOnce(log)

    def look(self, job_ids: Sequence[str]) -> list[Watch]:
        """Bring these jobs up to date with their logs. Raises StoreError if none of their records can be read."""
        found = list(map(self.followed.get, job_ids))
        if None in found:
            new = self._load([job_id for job_id, watch in zip(job_ids, found) if watch is None], len(set(job_ids)))
            found = [watch or new[job_id] for job_id, watch in zip(job_ids, found)]
        watches: list[Watch] = found  # type: ignore[assignment]
        self.review(watches)
        # Another process may have ended a job and sent it again, and then the new attempt's log has to be read.
        stale = [w.attempt.job_id for w in watches if w.log is None and self.followed.has_dropped(w)]
        again = self._load(stale, len(set(job_ids))) if stale else {}
        self.review(list(again.values()))
        return [again.get(watch.attempt.job_id, watch) for watch in watches] if again else watches

    def _load(self, job_ids: Sequence[str], asked: int) -> dict[str, Watch]:
        with self.lock:
            written = self._loads[threading.get_ident()] = {}
        try:
            attempts, errors = load_readable(self._ledger, job_ids)
            with self.lock:
                latest = (max(a, written.get(a.job_id, a), key=_REVISION) for a in attempts)
                watches = {attempt.job_id: self.followed.add(attempt) for attempt in latest}
        finally:
            with self.lock:
                del self._loads[threading.get_ident()]
        if len(errors) == asked:
            raise next(iter(errors.values()))
        for job_id, error in errors.items():
            self.warnings.warning(f"Job {job_id} keeps its state: {error}")
            watches[job_id] = self.followed.add(Attempt(job_id))
            watches[job_id].status = unreadable(error)
        return watches

    def note_stored(self, attempts: Sequence[Attempt], own: bool = False) -> list[Future[None]]:
        """Take in attempts as the ledger has them, and return the removals that this starts.

        `own` says that this monitor has just written them.
        """
        with self.lock:
            for attempt in attempts:
                watch = self.followed.get(attempt.job_id)
                if watch is not None:
                    self.followed.update(watch, attempt, own)
            for written_meanwhile in self._loads.values():
                written_meanwhile.update((attempt.job_id, attempt) for attempt in attempts)
        self._removals.discard(self._ledger, attempts)
        return self._removals.add(self._ledger, attempts)

    def reload(self, watches: Sequence[Watch]) -> None:
        """Read these jobs' records again. Another process may have cancelled them, or their host deleted them."""
        for start in range(0, len(watches), _DECISIONS_PER_WRITE):
            job_ids = [watch.attempt.job_id for watch in watches[start : start + _DECISIONS_PER_WRITE]]
            self.note_stored(load_readable(self._ledger, job_ids)[0])

    def review(self, watches: Sequence[Watch]) -> None:
        """Read the logs of these jobs, take in the schedd's answers, and decide anew where something has changed."""
        now = self._timer.now()
        with self.lock:
            answers = {watch: watch.answer for watch in watches if watch.answer}
        self.reload(list(answers))
        self._read_logs(watches, now)
        with self.lock:
            for watch, answer in answers.items():
                if watch.answer is answer and watch in self.followed:
                    watch.take_answer(answer)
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
                event_log.poll(self.lock)
                with self.lock:
                    for watch in readers:
                        # Another monitor's write has been taken in during the poll, and it may know of later events.
                        overtaken = watch.version == UNREAD and unread.get(watch) is not watch.attempt
                        if watch.version != event_log.version and not overtaken and watch.read_log(now):
                            watch.review_at = LONG_AGO

    def _decide(self, watches: Sequence[Watch], now: float) -> list[tuple[Watch, Change]]:
        """Return the decisions that have to be written. Their watches stay due: nothing is reported unrecorded."""
        while True:
            with self.lock:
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
            watch.review_at = review_at
            self.followed.plan_question(watch, watch.next_question(evidence))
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
            with self.lock:  # A record that is damaged, or was restored from a backup, is read afresh next time.
                for watch, (old, _) in changes:
                    if old.job_id in damaged or 0 < revisions[old.job_id] < old.revision:
                        self.followed.remove(watch)
        self.note_stored(stored, own=written)
        return [watch for watch, _ in changes if watch in self.followed]

    def census(self) -> collections.Counter[str]:
        with self.lock:
            return collections.Counter(watch.status.state for watch in self.followed)


def unreadable(error: StoreError) -> JobStatus:
    """Return the status of a job whose record is damaged."""
    return JobStatus(LOST, FAILURE_UNKNOWN, message=str(error))


def _is_worth_a_write(old: Attempt, new: Attempt) -> bool:
    """A running job's resource figures change all the time, and are not written until something else changes."""
    return new != old and new._replace(status=new.status._replace(usage=old.status.usage)) != old
