"""Getting one job's subjobs into the queue, and settling what a dead submitter left."""

import functools
import itertools
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from ..htcondor import FAILURE_EXECUTABLE, FAILURE_SUBMIT, JobStatus, PulsarLikeError, StoreError
from ..htcondor.core.attempt import NOT_SUBMITTED
from ..htcondor.ledger.base import give_up, load
from ..managers import ManagerInterface
from ..stores.base import Chunk, JobRecord
from .context import Context
from .results import Result
from .specs import Specs
from .tally import Tally

log = logging.getLogger(__name__)

#: How often to ask whether another submitter is still alive, and how long to rest after an error.
CHECK_SECONDS = 1.0
REST_SECONDS = 10.0


class Submitter:
    """A job as this client has it. Sending runs on a thread of its own, which keeps the process from exiting."""

    def __init__(self, context: Context, record: JobRecord, tally: Tally) -> None:
        self.context, self.record, self.tally = context, record, tally
        self.specs = Specs(context.store, record)
        #: Somebody here wants the job to run, so interrupted subjobs are sent again rather than reported.
        self.wanted = False
        #: This client has submitted or retried it, and finishes sending it before it closes.
        self.owed = False
        self.launched = False
        #: Why sending, and following, failed when last tried.
        self.send_error: Exception | None = None
        self.follow_error: Exception | None = None
        self.error_reported = False
        self.thread: threading.Thread | None = None
        #: A launch has not returned, so its subjobs may be recorded and yet wait at the gate.
        self._at_gate = False
        self._again = self._new = False
        self._tend_at = -math.inf

    @functools.cached_property
    def manager(self) -> ManagerInterface:
        return self.context.manager(self.record.manager)

    @property
    def has_work(self) -> bool:
        return bool(self.tally.unsent or self._at_gate or (self.wanted and self.tally.interrupted))

    def result(self, index: int, status: JobStatus | None = None) -> Result:
        attempt = self.tally.attempts[index]
        status = status or attempt.status
        streams = self.specs.streams(index, status.attempt)
        return Result._make((self.record.name, index, *status, *streams, attempt.earlier[: status.attempt - 1]))

    def ids(self, indices: Iterable[int]) -> list[str]:
        return list(map(self.tally.job_id, indices))

    def start(self, inherited: bool = False) -> None:
        """Work on the job in the background. What is `inherited` from a dead submitter may still wait at the gate."""
        with self.context.feed.changed:
            self.context.check_open()
            self._again, self.send_error, self.error_reported = True, None, False
            if self.thread is None:
                name = f"pulsar_like submitter of {self.record.name}"
                thread = threading.Thread(target=self._run, args=(inherited,), name=name, daemon=False)
                thread.start()
                self.thread = thread

    def start_new(self, first_chunk: Chunk) -> None:
        """Start on a job that this client has just recorded, and so need not read back."""
        self.specs.keep(first_chunk)
        self._new = True
        self.start()

    def claim(self) -> None:
        """Start to send whatever is left, unless a live client already does."""
        claims = self.context.claims
        holder = claims.current(self.record).submitter
        if (self.has_work or holder) and claims.is_open(holder):
            self.record = claims.take(self.record, "submitter")
            if self.record.submitter == claims.me:
                self.start(inherited=holder not in ("", claims.me))

    def tend(self) -> None:
        """Called now and then, to take over from a submitter that has died or to try again after an error."""
        if self.thread is None and self.has_work and time.monotonic() >= self._tend_at:
            self._tend_at = time.monotonic() + CHECK_SECONDS
            self.claim()

    def _run(self, inherited: bool) -> None:
        changed, error = self.context.feed.changed, None
        while True:
            with changed:
                if error or not self._again:
                    self.thread, self.send_error = None, error
                    self._tend_at = time.monotonic() + REST_SECONDS if error else -math.inf
                    self.specs.release()
                    changed.notify_all()
                    return
                self._again = False
            try:
                if self.wanted:
                    self._send(inherited)
                else:
                    self.recover()
            except Exception as caught:
                error = caught
                level = logging.DEBUG if self.context.closed.is_set() else logging.INFO
                log.log(level, "Submitting %s stopped: %s", self.record.name, error, exc_info=level == logging.DEBUG)

    def _send(self, inherited: bool) -> None:
        claims, feed, tally = self.context.claims, self.context.feed, self.tally
        if inherited or self._at_gate:
            self.manager.recover(self._pick(lambda: tally.in_flight))
            self._at_gate = False
        if self._new:
            self._new = False
            self._send_batch(self.record)
        first = True
        while not self.context.closed.is_set():
            # Read before the subjobs: a retry writes them first, so it is either seen here or spoils the release.
            record = self.record = claims.current(self.record)
            if record.submitter != claims.me:
                return
            feed.sync()
            if tally.interrupted:
                with feed.changed:
                    outcomes = {tally.job_id(index): tally.attempts[index].status for index in tally.interrupted}
                self.manager.reopen(outcomes)
                feed.sync(list(outcomes))
            if first and not record.keep_going:
                self._give_up(self._pick(self._after_a_refusal))
            first = False
            if tally.unsent:
                self._send_batch(record)
            elif not tally.interrupted and claims.replace(record._replace(submitter="")):
                return

    def _pick(self, indices: Callable[[], Iterable[int]]) -> list[str]:
        with self.context.feed.changed:
            return self.ids(indices())

    def _send_batch(self, record: JobRecord) -> None:
        feed, tally, manager = self.context.feed, self.tally, self.manager

        def room() -> int:
            return min(record.batch_size, (record.max_in_flight or record.size) - len(tally.in_flight))

        with feed.changed:
            if not feed.changed.wait_for(lambda: room() > 0 or not tally.unsent or self.context.closed.is_set(), 1):
                return
        try:
            os.makedirs(record.directory, exist_ok=True)
        except OSError as error:
            raise StoreError(f"The job's directory cannot be made: {error}") from None
        with self.context.turns[manager]:
            self.context.check_open()
            with feed.changed:
                batch = {index: tally.attempts[index] for index in itertools.islice(tally.unsent, max(0, room()))}
            jobs = {tally.job_id(index): self.specs.for_attempt(index, batch[index]) for index in sorted(batch)}
            self.launched = self._at_gate = True
            statuses = manager.launch(jobs, record.keep_going)
            self._at_gate = False
            feed.notify()
        if not record.keep_going and any(map(self._was_refused, statuses.values())):
            self._give_up(self._pick(lambda: tally.unsent))
        # What another process has written, a cancel for one, has not come through the feed.
        unchanged = self._pick(lambda: filter(tally.unsent.__contains__, batch))
        if unchanged:
            feed.sync(unchanged)
        if batch and all(tally.attempts[index] is attempt for index, attempt in batch.items()):
            raise PulsarLikeError(f"The manager {manager.name} did not record in its ledger what it launched")
        log.debug("Sent %d subjobs of %s", len(jobs), record.name)

    def _give_up(self, job_ids: list[str]) -> None:
        feed = self.context.feed
        give_up(feed, [a for a in load(feed, job_ids) if not a.tag and not a.status.final], NOT_SUBMITTED)

    def _after_a_refusal(self) -> Iterator[int]:
        """The unsent subjobs that a submitter would have given up, had it lived. Those that were retried are wanted."""
        refused = False
        for index, attempt in enumerate(self.tally.attempts):
            refused = refused or self._was_refused(attempt.status)
            if refused and index in self.tally.unsent and all(status.interrupted for status in attempt.earlier):
                yield index

    def _was_refused(self, status: JobStatus) -> bool:
        unsendable = status.failure == FAILURE_EXECUTABLE and self.manager.durable and not status.external_id
        return unsendable or (status.failure == FAILURE_SUBMIT and not status.interrupted)

    def recover(self) -> tuple[int, int]:
        """If the submitter is dead, settle its subjobs. Returns how many of them were adopted, and how many failed."""
        feed, tally = self.context.feed, self.tally
        with self.context.claims.as_submitter(self.record) as ours:
            if not ours:
                return 0, 0
            feed.sync()
            with feed.changed:
                unsent = list(tally.unsent)
                job_ids = self.ids([*unsent, *tally.in_flight])
            if job_ids:
                self.manager.recover(job_ids)
                feed.sync(self.ids(unsent))
        failed = sum(tally.attempts[index].status.interrupted for index in unsent)
        if unsent:
            log.info("Recovered %s: %d adopted, %d not submitted", self.record.name, len(unsent) - failed, failed)
        return len(unsent) - failed, failed
