"""Gets one job's subjobs into the queue, on a thread that keeps the process from exiting."""

import enum
import itertools
import logging
import math
import os
import threading
import time
from array import array
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from ..htcondor import (
    FAILURE_EXECUTABLE,
    FAILURE_FILES,
    FAILURE_SUBMIT,
    JobSpec,
    JobStatus,
    PulsarLikeError,
    StoreError,
)
from ..htcondor.core.attempt import NOT_SUBMITTED
from ..htcondor.core.errors import ScheddFull
from ..htcondor.core.log_once import LogOnce
from ..htcondor.ledger.base import give_up, load, load_readable
from ..stores.records import JobRecord
from . import codes
from .cached_store import DRIVER_ID
from .earlier_outputs import set_aside
from .keys import number_of
from .leases import NOBODY
from .output_paths import directory_of
from .recovery import recover_job
from .subjob_table import BULK, SubjobTable, pages
from .updates import finish_update

if TYPE_CHECKING:
    from .open_job import OpenJob

log = logging.getLogger(__name__)

#: How often to ask whether another submitter is still alive, and how long to back off after an error.
CHECK_SECONDS = 1.0
REST_SECONDS = 10.0


class State(enum.Enum):
    IDLE = enum.auto()
    #: The thread is making a pass, in which it sends all that can be sent.
    SENDING = enum.auto()
    #: More work has come during the pass, which may have missed it, so another pass follows.
    AGAIN = enum.auto()
    #: The last pass failed. The next begins after REST_SECONDS, or when a caller asks for it.
    BACKING_OFF = enum.auto()


#: For each state, the state that follows each event. A thread runs exactly in SENDING and AGAIN.
TRANSITIONS = {
    State.IDLE: {"start": State.SENDING},
    State.SENDING: {"start": State.AGAIN, "done": State.IDLE, "error": State.BACKING_OFF},
    State.AGAIN: {"start": State.AGAIN, "done": State.SENDING, "error": State.BACKING_OFF},
    State.BACKING_OFF: {"start": State.SENDING},
}


class Sender:
    """Its state changes under the cache's lock."""

    def __init__(self, job: "OpenJob") -> None:
        self._job, self._context = job, job.context
        self.state = State.IDLE
        self.thread: threading.Thread | None = None
        #: Why the last pass failed, and whether a caller has been given that error.
        self.error: Exception | None = None
        self.error_reported = False
        #: A launch has not returned, so its subjobs may be recorded and still be behind the start barrier.
        self.launching = False
        self.has_launched = False
        #: When the latest launch returned, on the monotonic clock.
        self.launched_at = -math.inf
        self._first_batch_ended: threading.Event | None = None
        self._resume_at = -math.inf
        #: The queue had subjobs of this store when it was last found full.
        self._waited_for_room = False
        self._warned = LogOnce(log)

    @property
    def running(self) -> bool:
        return self.state in (State.SENDING, State.AGAIN)

    def start(self, inherited: bool = False, new: bool = False) -> None:
        """Make a pass in the background. Subjobs `inherited` from a dead submitter are recovered first.

        A `new` job has just been recorded by this client, so its first batch is sent without reading anything back.
        """
        with self._context.cache.changed:
            self._context.check_open()
            if not self.running:
                name = f"pulsar_like sender of {self._job.name}"
                thread = threading.Thread(target=self._run, args=(inherited, new), name=name, daemon=False)
                self._first_batch_ended = threading.Event() if new else None
                thread.start()
                self.thread = thread
            self.state, self.error, self.error_reported = TRANSITIONS[self.state]["start"], None, False

    def await_first_batch(self, timeout: float | None) -> None:
        """Wait a moment for a new job's first batch. A waiter on the cache would wake for every other job's news."""
        if event := self._first_batch_ended:
            event.wait(CHECK_SECONDS if timeout is None else min(timeout, CHECK_SECONDS))

    def take_over(self) -> None:
        """Start to send whatever is left, unless a live client already does or the job has to wait."""
        job, leases = self._job, self._context.leases
        record = job.reload()
        if job.waiting and not record.superseded:
            return
        if (job.has_work or record.submitter) and leases.is_open(record.submitter):
            job.apply(leases.take(record, "submitter"))
            if job.record.submitter == leases.me:
                self.start(inherited=record.submitter not in ("", leases.me))

    def resume_if_due(self) -> None:
        """Take over from a submitter that has died, or try again after an error. The watcher calls this often."""
        job = self._job
        due = time.monotonic() >= self._resume_at and (not job.waiting or job.record.superseded)
        if due and not self.running and job.has_work and (job.wanted or not job.record.detached):
            self._resume_at = time.monotonic() + CHECK_SECONDS
            self.take_over()

    def _run(self, inherited: bool, new: bool) -> None:
        changed = self._context.cache.changed
        while True:
            error, new = self._make_pass(inherited, new), False
            with changed:
                self.state = TRANSITIONS[self.state]["error" if error else "done"]
                if not self.running:
                    self.error = error
                    self._resume_at = time.monotonic() + REST_SECONDS if error else -math.inf
                    changed.notify_all()
                    return

    def _make_pass(self, inherited: bool, new: bool) -> Exception | None:
        try:
            if new and self._send_new():
                return None
            if self._job.wanted:
                self._send(inherited)
            else:
                recover_job(self._job)
        except BaseException as error:
            level = logging.DEBUG if self._context.closed.is_set() else logging.INFO
            log.log(level, "Submitting %s stopped: %s", self._job.name, error, exc_info=level == logging.DEBUG)
            return error if isinstance(error, Exception) else PulsarLikeError(f"The manager raised {error!r}")
        return None

    def _send_new(self) -> bool:
        """Send a new job's first batch. Return True if that was all, and the lease is released."""
        job, record = self._job, self._job.record
        try:
            self._send_batch(record)
        finally:
            assert self._first_batch_ended
            self._first_batch_ended.set()
        # A retry or an update in the meantime has changed the record, so that the release fails.
        unchanged = record.submitter == self._context.leases.me and not self._context.closed.is_set()
        return unchanged and not job.has_work and self._context.leases.replace(record._replace(submitter=""))

    def _send(self, inherited: bool) -> None:
        job, leases, cache = self._job, self._context.leases, self._context.cache
        check_refusals = True
        while not self._context.closed.is_set():
            if inherited or self.launching:
                if in_flight := self._ids(lambda table: table.in_flight):
                    job.manager.recover(in_flight)
                inherited = self.launching = False
            # The record is read before the subjobs. A retry writes them in the other order, so either we see its
            # subjobs, or our release of the lease fails.
            record = job.reload()
            if record.submitter != leases.me:
                return
            if record.superseded:
                finish_update(job)
                continue
            if record.interrupted:
                leases.replace(record._replace(interrupted=False))
                continue
            cache.sync()
            self._reopen_interrupted()
            if check_refusals and not record.keep_going:
                self._give_up_after_a_refusal()
            check_refusals = False
            if job.waiting:
                if leases.replace(record._replace(submitter=NOBODY)):
                    return
            elif job.table.unsent:
                check_refusals = self._send_batch(record)
            elif not job.table.interrupted and leases.replace(record._replace(submitter="")):
                return

    def _ids(self, indices: Callable[[SubjobTable], Iterable[int]]) -> list[str]:
        with self._context.cache.changed:
            return self._job.table.ids(indices(self._job.table))

    def _reopen_interrupted(self) -> None:
        with self._context.cache.changed:
            table = self._job.table
            interrupted = array("i", table.interrupted)
        for page in pages(interrupted, BULK):
            with self._context.cache.changed:
                outcomes = {a.job_id: a.status for _, a in table.each(page) if a.status.interrupted}
            self._job.manager.reopen(outcomes)
            self._context.cache.sync(list(outcomes))

    def _send_batch(self, record: JobRecord) -> bool:
        """Launch as many subjobs as there is room for, and say whether any of them may have been refused."""
        job, cache, manager, table = self._job, self._context.cache, self._job.manager, self._job.table

        def room() -> int:
            return min(record.batch_size, (record.max_in_flight or record.size) - len(table.in_flight))

        with cache.changed:
            if not cache.changed.wait_for(lambda: room() > 0 or not table.unsent or self._context.closed.is_set(), 1):
                return False

        attempts: dict[str, tuple[str, int]] = {}

        def next_batch() -> tuple[dict[int, int], dict[str, JobSpec], set[str]]:
            """Return the revisions of the subjobs to send, their specs, and their directories."""
            if job.record.generation != record.generation:
                return {}, {}, set()
            indices = list(itertools.islice(table.unsent, max(0, room())))
            # Reading a large job's attempts can show that another process has just cancelled or sent them.
            unsent = {index: attempt for index, attempt in table.each(indices) if index in table.unsent}
            specs = {table.job_id(index): job.spec(index, attempt) for index, attempt in unsent.items()}
            for index, attempt in unsent.items():
                number = number_of(table.keys.key(index))
                attempts[table.job_id(index)] = f"{directory_of(record, number)}/{number}", attempt.status.attempt
            return {index: table.revision(index) for index in unsent}, specs, job.directories(unsent)

        with self._context.launch_slots[manager].for_batch(min(record.size, record.batch_size)):
            self._context.check_open()
            batch, specs, directories = job.read(next_batch)
            if not batch:
                return False
            _make_directories(directories)
            specs = {job_id: set_aside(spec, *attempts[job_id]) for job_id, spec in specs.items()}
            self.has_launched = self.launching = True
            try:
                statuses = manager.launch(job.with_batch_name(specs), record.keep_going)
            except ScheddFull as error:
                self._wait_for_room(error)
                return True
            self.launching, self.launched_at = False, time.monotonic()
            cache.notify()
        # What another process has written meanwhile, such as a cancellation, is not in the table yet.
        if unchanged := table.ids(filter(table.unsent.__contains__, batch)):
            cache.sync(unchanged)
        untouched = all(table.revision(index) == revision for index, revision in batch.items())
        if untouched and not table.damaged and job.reload().generation == record.generation:
            raise PulsarLikeError(f"The manager {manager.name} did not record in its ledger what it launched")
        log.debug("Sent %d subjobs of %s", len(specs), record.name)
        return any(map(self._was_refused, statuses.values()))

    def _wait_for_room(self, error: ScheddFull) -> None:
        """Pause if the full queue has subjobs of this store, which will make room as they end. Otherwise raise."""
        job_ids = [job_id for job_id in self._context.store.unsettled() if not job_id.startswith(DRIVER_ID)]
        attempts, _ = load_readable(self._context.cache, job_ids)
        waited, self._waited_for_room = self._waited_for_room, any(a.cluster is not None for a in attempts)
        # The last of them may have ended since the schedd refused us, so one more try follows every wait.
        if not (waited or self._waited_for_room):
            raise error
        self._warned.warning(f"The rest of {self._job.name} waits for room in the schedd's queue. {error}")
        self._context.closed.wait(CHECK_SECONDS)

    def _give_up_after_a_refusal(self) -> None:
        """Fail the subjobs that are not to be sent without `keep_going`. Those that a caller has retried are sent."""
        cache = self._context.cache
        with cache.changed:
            table = self._job.table
            refused = (index for index, a in table.each(table.of_kind(codes.FAILED)) if self._was_refused(a.status))
            first = next(refused, None)
            after = array("i", () if first is None else (index for index in table.unsent if index > first))
        for page in pages(after, BULK):
            self._give_up(table.ids(page))

    def _give_up(self, job_ids: list[str]) -> None:
        cache = self._context.cache
        unsent = (a for a in load(cache, job_ids) if not a.tag and not a.status.final)
        give_up(cache, [a for a in unsent if all(status.interrupted for status in a.earlier)], NOT_SUBMITTED)

    def _was_refused(self, status: JobStatus) -> bool:
        never_queued = self._job.manager.durable and not status.external_id
        unsendable = status.failure in (FAILURE_EXECUTABLE, FAILURE_FILES) and never_queued
        return unsendable or (status.failure == FAILURE_SUBMIT and not status.interrupted)


def _make_directories(directories: Iterable[str]) -> None:
    try:
        for directory in directories:
            os.makedirs(directory, exist_ok=True)
    except OSError as error:
        raise StoreError(f"The job's directory cannot be made: {error}") from None
