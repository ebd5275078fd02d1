"""Following jobs through their logs, and recording what the policy decides."""

from __future__ import annotations

import math
import threading
import time
from typing import Callable, Iterable, Sequence

from ..core.attempt import Attempt
from ..core.destination import Destination, Pool, from_terms
from ..core.status import LOST, JobStatus
from ..eventlog.events import read_text
from ..eventlog.log_file import EventLog
from ..ledger.base import Ledger, load, update
from ..policy.decisions import decide
from ..schedd.bindings_reader import read_with_bindings
from .poller import ScheddPoller
from .submit_once import SubmitOnce
from .watch import Watch

#: How long a status call waits for the schedd before it goes on with what the logs say.
SCHEDD_WAIT_SECONDS = 5.0
_DECISIONS_PER_WRITE = 2000
_LOST = JobStatus(LOST, message="The ledger has no such job.")


class _SharedLog(EventLog):
    watchers = 0
    polled_in = 0


class Monitor:
    """Logs are read in the caller's thread. Whatever needs a schedd is left to its poller."""

    def __init__(
        self, ledger: Ledger, protocol: Callable[[Destination], SubmitOnce], clock: Callable[[], float]
    ) -> None:
        self.ledger = ledger
        self.protocol = protocol
        self.clock = clock
        #: Guards all watches. It is never held during a call to a schedd.
        self.lock = threading.RLock()
        self._watches: dict[str, Watch] = {}
        self._logs: dict[str, _SharedLog] = {}
        self._errands: dict[Pool, ScheddPoller] = {}
        self._round = 0

    def status(self, job_ids: Sequence[str]) -> dict[str, JobStatus]:
        with self.lock:
            watches = self.look(job_ids)
            now = self.clock()
            rounds = {pool: errands.start_if_due(now) for pool, errands in self._errands.items()}
        if any(rounds.values()):
            # One pool's schedd is no reason to keep another pool's jobs waiting.
            concerned = {from_terms(terms).pool for terms in {watch.attempt.terms for watch in watches}} or rounds
            deadline = time.monotonic() + SCHEDD_WAIT_SECONDS
            for finished in filter(None, map(rounds.get, concerned)):
                finished.wait(deadline - time.monotonic())
        return dict(zip(job_ids, [watch.status for watch in watches]))

    def look(self, job_ids: Sequence[str]) -> list[Watch]:
        """Bring these jobs up to date with their logs."""
        with self.lock:
            known = self._watches
            try:
                watches = list(map(known.__getitem__, job_ids))
            except KeyError:
                unknown = load(self.ledger, [job_id for job_id in job_ids if job_id not in known])
                new = {attempt.job_id: self.follow(attempt) for attempt in unknown}
                watches = [known.get(job_id) or new[job_id] for job_id in job_ids]
            self.review(watches)
            return watches

    def review(self, watches: Iterable[Watch]) -> None:
        """Poll the logs of these jobs, and decide anew on those for which something has changed."""
        now = self.clock()
        self._round = this_round = self._round + 1
        due = []
        for watch in watches:
            log: _SharedLog | None = watch.log  # type: ignore[assignment]
            if log is not None:
                if log.polled_in != this_round:
                    log.polled_in = this_round
                    log.poll()
                if watch.version != log.version and watch.read_log(now):
                    watch.review_at = -math.inf
            if watch.review_at <= now:
                due.append(watch)
        for start in range(0, len(due), _DECISIONS_PER_WRITE):
            self._decide(due[start : start + _DECISIONS_PER_WRITE], now)

    def _decide(self, due: list[Watch], now: float) -> None:
        by_id = {watch.attempt.job_id: (watch, watch.evidence()) for watch in due}
        decided = {}

        def change(attempt: Attempt) -> Attempt:
            watch, evidence = by_id[attempt.job_id]
            if not _same_attempt(attempt, watch.attempt):
                return attempt
            new, _ = decided[attempt.job_id] = decide(attempt, evidence, now)
            worth_a_write = new[3:] != attempt[3:] or new.status[:5] != attempt.status[:5]
            return new if worth_a_write else attempt

        # Nothing is reported before it is recorded: if this raises, the watches stay due.
        for stored in update(self.ledger, [watch.attempt for watch, _ in by_id.values()], change):
            watch, evidence = by_id[stored.job_id]
            if self.update(watch, stored):
                new, watch.review_at = decided[stored.job_id]
                watch.status = stored.status if new.status == stored.status else new.status
                watch.ask_at = watch.next_question(evidence)
                self._errands_of(stored).expect(watch.ask_at)

    def follow(self, attempt: Attempt) -> Watch:
        """Start to watch a job, if there is anything to watch, or update its watch."""
        with self.lock:
            watch = self._watches.get(attempt.job_id)
            if watch is not None:
                if attempt.revision > watch.attempt.revision or not _same_attempt(attempt, watch.attempt):
                    self.update(watch, attempt)
                if attempt.job_id in self._watches:
                    return watch
            watch = Watch(attempt, None)
            if attempt.unrecorded or attempt.settled:
                watch.review_at, watch.status = math.inf, attempt.status if attempt.revision else _LOST
                return watch
            self._watches[attempt.job_id] = watch
            self._errands_of(attempt).watches.add(watch)
            if attempt.log and not attempt.status.final:
                watch.log = self._log(attempt)
            self.update(watch, attempt)
            return watch

    def update(self, watch: Watch, stored: Attempt) -> bool:
        """Tell a watch what the ledger holds. True if the job is still live."""
        same = _same_attempt(stored, watch.attempt)
        errands = self._errands_of(watch.attempt)
        if same and stored.revision < watch.attempt.revision:
            return False  # Read before our own last write.
        watch.status = stored.status if stored.revision else _LOST
        if same:
            watch.attempt = stored
            if not stored.status.final:
                watch.review_at = -math.inf
                return True
        watch.review_at = watch.ask_at = math.inf
        log = watch.log
        if isinstance(log, _SharedLog):
            watch.log = watch.told = None
            log.watchers -= 1
            if not log.watchers:
                del self._logs[log.path]
        if same and stored.removal_owed:
            errands.owe(watch)
        elif self._watches.get(stored.job_id) is watch:
            del self._watches[stored.job_id]
            errands.forget(watch)
        return False

    def _log(self, attempt: Attempt) -> _SharedLog:
        log = self._logs.get(attempt.log)
        if log is None:
            destination = from_terms(attempt.terms)
            choice = destination["event_log_reader"] or ("text" if destination.pool.client == "tools" else "bindings")
            reader = read_text if choice == "text" else read_with_bindings
            log = self._logs[attempt.log] = _SharedLog(attempt.log, reader)
        log.watchers += 1
        return log

    def _errands_of(self, attempt: Attempt) -> ScheddPoller:
        destination = from_terms(attempt.terms)
        errands = self._errands.get(destination.pool)
        if errands is None:
            errands = self._errands[destination.pool] = ScheddPoller(self, destination)
        return errands

    def errands(self) -> list[ScheddPoller]:
        with self.lock:
            return list(self._errands.values())


def _same_attempt(one: Attempt, other: Attempt) -> bool:
    return bool(one.revision) and (one.tag, one.cluster) == (other.tag, other.cluster)
