"""Starts a client's background work on a job, and brings all of it to an end when the client closes."""

import atexit
import contextlib
import logging
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from ..htcondor import PulsarLikeError
from ..stores.base import DamagedRecord
from ..stores.records import JobRecord
from . import pipelines
from .callbacks import CallbackDispatcher
from .context import Context
from .driver_job import DriverJob
from .errors import DriverError, NoSuchJob
from .open_job import Interest, OpenJob
from .results import Result
from .specs import pool_settings
from .watcher import Watcher

log = logging.getLogger(__name__)

_open_coordinators: "weakref.WeakSet[Coordinator]" = weakref.WeakSet()


class Coordinator:
    """Its threads refer to it, so it lives for as long as it has work, even if the caller has dropped the Client."""

    def __init__(self, context: Context, on_outcome: Callable[[Result], object] | None) -> None:
        self.context = context
        self.watcher = Watcher(context, self._listens_to)
        self.callbacks = CallbackDispatcher(context, on_outcome, self.watcher.follow) if on_outcome else None
        self.driver = DriverJob(context)
        self._keeper: threading.Thread | None = None
        _open_coordinators.add(self)

    def _listens_to(self, job: OpenJob) -> bool:
        return self.callbacks is not None and job in self.callbacks

    def callback_is_behind(self, job: OpenJob) -> bool:
        return self.callbacks is not None and self.callbacks.is_behind(job)

    def start_new(self, job: OpenJob) -> None:
        """Begin to send a job that this client has just recorded, with the leases that it needs."""
        if self.callbacks:
            self.callbacks.listen(job, has_lease=True)
        if job.record.submitter == self.context.leases.me:
            job.raise_interest(Interest.SEND)
            job.sender.start(new=True)
            self.watcher.follow(job)
        elif not job.record.detached:
            self.see_through(job, Interest.SEND)
        elif self.callbacks:
            self.watcher.follow(job)

    def see_through(self, job: OpenJob, interest: Interest = Interest.RUN) -> None:
        """Follow a job and the jobs for which it waits, and send whatever no live client is sending."""
        self.context.check_open()
        job.raise_interest(interest)
        if not job.sender.running or job.waiting:
            self.context.cache.sync()
            job.reload()
            if job.waiting and (error := self.watcher.advance([job]).get(job)):
                raise error
        if not job.sender.running or interest is Interest.SEND:
            job.sender.take_over()
        if self.callbacks and job not in self.callbacks:
            self.callbacks.listen(job)
        job.follow_error = None
        self.watcher.follow(job)
        if job.must_finish_sending and job.waiting:
            self._keep_process_alive()

    def submit_again(self, job: OpenJob) -> None:
        """Have a job sent that was asked for again without `detach`. A detached one that waits stays the driver's."""
        if job.record.detached and job.waiting:
            try:
                self.driver.ensure_running(job)
            except DriverError as error:
                log.warning("%s\nThis process stays to send it.", error)
            else:
                self.see_through(job)
                return
        self.see_through(job, Interest.SEND)

    def carry_on(self, job: OpenJob, has_new_work: bool) -> None:
        """After a retry or an update, have the job sent, and then the jobs that wait for it."""
        record = job.record
        takes_long = record.detached and (job.waiting or record.max_in_flight)
        self.see_through(job, Interest.SEND if has_new_work and not takes_long else Interest.RUN)
        self.carry_on_dependents(job, also=job if takes_long and job.has_work else None)

    def carry_on_dependents(self, job: OpenJob, also: OpenJob | None = None) -> None:
        waiting = self.dependents(job)
        pipelines.review(self.context, waiting)
        free = [other for other in (*filter(None, [also]), *waiting) if not other.blocked]
        for other in free:
            if not other.record.detached:
                self.see_through(other, Interest.SEND)
        if detached := [other for other in free if other.record.detached]:
            self.driver.ensure_running(detached[0])

    def dependents(self, job: OpenJob, directly: bool = False) -> list[OpenJob]:
        found = []
        for record in pipelines.dependents(self.context.store, job.name, directly):
            with contextlib.suppress(DamagedRecord, NoSuchJob):
                found.append(self.context.open_job(record))
        return [other for other in found if other.waiting]

    def note_pool(self, job: OpenJob, settings: Mapping[str, Any]) -> None:
        """Record that a retry sends subjobs to another pool, so that `reconcile` looks there too."""

        def change(record: JobRecord) -> JobRecord:
            return record if pool in record.pools else record._replace(pools=[*record.pools, pool])

        if pool := pool_settings(settings):
            self.context.leases.update(job.record, change)

    def why_unsent(self, job: OpenJob) -> str:
        """Say so if a detached job has subjobs that could be sent, but nobody to send them."""
        record = job.record
        if not record.detached or not job.table.unsent or job.blocked or job.wanted:
            return ""
        return self.driver.why_not_running() if self.context.leases.is_open(record.submitter) else ""

    def _keep_process_alive(self) -> None:
        """A waiting job has no sender's thread yet, so this thread keeps a script from ending before it is sent."""

        def keep() -> None:
            with self.context.cache.changed:
                self.context.cache.changed.wait_for(lambda: self.context.closed.is_set() or self._all_sent())
                self._keeper = None

        with self.context.cache.changed:
            if self._keeper is None:
                thread = threading.Thread(target=keep, name="pulsar_like pipeline", daemon=False)
                thread.start()
                self._keeper = thread

    def _all_sent(self) -> bool:
        return all(map(_is_sent, self.watcher.jobs))

    def close(self, send: bool, deliver: bool) -> None:
        """Stop, after waiting until our jobs are sent and their outcomes so far are delivered, if asked to."""
        context = self.context
        if context.inherited or context.closed.is_set():
            return
        with contextlib.ExitStack() as closing:
            closing.callback(context.cache.close)
            closing.callback(context.leases.release_all)
            closing.callback(self._join)
            closing.callback(context.shut_down_managers)
            closing.callback(context.cache.notify)
            closing.callback(context.closed.set)
            if send:
                self._finish_sending()
            if deliver and self.callbacks:
                jobs = list(filter(self._listens_to, self.watcher.jobs))
                self.watcher.look_at_all(jobs)
                with context.cache.changed:
                    context.cache.changed.wait_for(lambda: not any(map(self.callback_is_behind, jobs)))
            for job in self.watcher.jobs if send else ():
                if job.must_finish_sending and not job.sender.error_reported:
                    if job.sender.error:
                        raise job.sender.error
                    _warn_of_unsent(job)

    def _finish_sending(self) -> None:
        # A callback can submit or retry, so the two waits are one.
        with self.context.cache.changed:
            self.context.cache.changed.wait_for(
                lambda: self._all_sent() and not any(map(self.callback_is_behind, self.watcher.jobs))
            )

    def _join(self) -> None:
        self.watcher.join()
        threads = [job.sender.thread for job in self.context.open_jobs]
        for thread in (*threads, self._keeper, self.callbacks.thread if self.callbacks else None):
            if thread and thread.is_alive() and thread is not threading.current_thread():
                thread.join()


def _is_sent(job: OpenJob) -> bool:
    """Say whether there is no point in waiting any longer for a job to be sent."""
    if job.sender.error or job.follow_error or job.blocked or (job.waiting and job.upstream.error):
        return True
    return not job.must_finish_sending if job.has_work else not job.sender.running


def _warn_of_unsent(job: OpenJob) -> None:
    why = job.trouble or (job.upstream.message if job.waiting else "This process is ending.")
    log.warning("Not all of the job %r was submitted. It is on record, and waiting for it goes on. %s", job.name, why)


@atexit.register
def _close_at_exit() -> None:
    """Close the clients that a script has left open. Python has waited for their senders and local jobs by now."""
    for coordinator in list(_open_coordinators):
        if not coordinator.context.inherited and not coordinator.context.closed.is_set():
            for job in coordinator.watcher.jobs:
                if job.must_finish_sending and not job.sender.error_reported:
                    _warn_of_unsent(job)
            try:
                coordinator.close(send=False, deliver=True)
            except PulsarLikeError as error:
                log.warning("A client that was left open could not be closed: %s", error)
