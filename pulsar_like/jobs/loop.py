"""The one loop of a client: it reads the jobs that the client follows, has `plan` decide, and starts the steps.

A full round comes every POLL_SECONDS. A job whose step has ended, or for which a caller has asked, gets a round of its
own at once. Steps run on other threads, so that a slow schedd or callback holds up no other job, and their errors are
left with their job. The lock is never held over I/O. With a timer that has no threads, `round` runs the steps itself,
and whoever waits for a job calls it.
"""

import functools
import logging
import math
import queue
import threading
from collections.abc import Callable, Iterable, Sequence

from ..htcondor import PulsarLikeError, ScheddError
from ..htcondor.core.log_once import LogOnce
from ..managers.workers import Workers
from ..stores import Damaged, JobRecord, Subjob
from . import sending, steps
from .callbacks import Callbacks, stages_to_deliver
from .errors import NoSuchJob
from .followed import FollowedJob, Lane, View
from .leases import Lease, replace_record
from .overview import Overview, Overviews, count_stages, read_overviews
from .plan import Facts, Interest, Step, plan
from .polling import SLOW_POLL_SECONDS, Poller
from .session import Session

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
#: How long sending rests after an error, and how long any lane rests after a setback that is expected to pass.
REST_SECONDS, SHORT_REST_SECONDS = 10.0, 1.0
#: How often a client with a callback looks in the store for jobs whose listener has died.
SEARCH_SECONDS = 5.0
_MOST_SENDERS = 32


class Loop:
    def __init__(self, session: Session, callbacks: Callbacks | None) -> None:
        self.session, self.callbacks = session, callbacks
        #: This guards every FollowedJob, and is notified when a round has published its views or a step has failed.
        self.changed = threading.Condition()
        #: The jobs that are being followed, by uid.
        self.jobs: dict[str, FollowedJob] = {}
        #: The uids of the jobs of which this client has launched subjobs that cannot outlive it.
        self.runs_here: set[str] = set()
        #: The uids of the later jobs that it has carried on after an update or a retry. Closing does not cancel them.
        self.carried_on: set[str] = set()
        self._timer = session.timer
        self._rounds = 0
        self._due: set[FollowedJob] = set()
        self._wake = threading.Event()
        self._full_round_at = self._search_at = -math.inf
        self._poller = Poller(session, self._note_poll, self._note_error)
        self._thread: threading.Thread | None = None
        self._workers: dict[str, Workers] = {}
        self._callback_steps: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._callback_thread = threading.Thread(target=self._call_back, name="pulsar_like callbacks", daemon=True)
        self._warned = LogOnce(log)

    def start(self) -> None:
        """With a callback, take over the jobs whose listener has died, now and for as long as the client is open."""
        if self.callbacks:
            self._search()
            if self._timer.threads:
                self._callback_thread.start()
                with self.changed:
                    self._start_thread()

    def follow(self, record: JobRecord, interest: Interest) -> FollowedJob:
        """Work on a job until nothing is left to do, and try at once what has failed before."""
        with self.changed:
            job = self._take_up(record, interest)
            if job.view or not job.busy:  # Otherwise its first batch is on its way, and a round follows that.
                self.look_again([job])
        return job

    def send_new_job(self, record: JobRecord, first_batch: Sequence[Subjob]) -> None:
        """Follow a job that this client has just recorded. Its first batch is sent at once, with no round or plan."""
        with self.changed:
            job = self._take_up(record, Interest.SEND)
            if not first_batch or job.busy:
                self.look_again([job])
                return
            job.busy.add(Lane.SEND)
            job.poll_at = self._timer.monotonic() + SLOW_POLL_SECONDS
            job.launched = threading.Event() if len(first_batch) == record.size else None
        self._start([job], Lane.SEND, Step.SEND, functools.partial(sending.launch, self.session, record, first_batch))

    def _take_up(self, record: JobRecord, interest: Interest) -> FollowedJob:
        self.session.check_open()
        job = self.jobs.setdefault(record.uid, FollowedJob(record))
        job.interest, job.calls_back = max(job.interest, interest), self.callbacks is not None
        job.asked_in, job.error_reported = self._rounds + 1, False
        for failed in (job.errors, job.resume_at, job.planned_from):
            failed.clear()
        self._start_thread()
        return job

    def look_again(self, jobs: Iterable[FollowedJob]) -> int:
        """Have a round read these jobs soon, and return its number. The caller holds the lock."""
        self._due.update(jobs)
        self._wake.set()
        return self._rounds + 1

    def hurry(self, job: FollowedJob) -> None:
        """See to it that a new job gets its first view without waiting for a full round. The caller holds the lock."""
        if not (job.is_hurried or job.view or job.busy):
            self.look_again([job])
        job.is_hurried = True

    def wait_for_news(self, seconds: float | None = None) -> None:
        """Wait until a round has ended. The caller holds the lock, once."""
        if self._timer.threads:
            self.changed.wait(None if seconds is None else min(seconds, threading.TIMEOUT_MAX))
            return
        self.changed.release()
        try:
            if not self._due:
                self._timer.sleep(POLL_SECONDS)
            self.round()
        finally:
            self.changed.acquire()

    def error_of(self, job: FollowedJob) -> Exception | None:
        """Return what keeps a job, or one for which it waits, from being sent or followed. It needs the lock."""
        if job.error or not (job.view and job.view.facts.job.upstream.unfinished):
            return job.error
        by_name, jobs = {other.record.name: other for other in self.jobs.values() if other.view}, [job]
        for other in jobs:
            if other.error:
                return other.error
            names = other.view.facts.job.upstream.unfinished if other.view else ()
            jobs += [by_name.pop(name) for name in names if name in by_name]
        return None

    def _start_thread(self) -> None:
        if self._thread is None and self._timer.threads:
            thread = threading.Thread(target=self._run, name="pulsar_like loop", daemon=True)
            thread.start()
            self._thread = thread

    def _run(self) -> None:
        while not self.session.closed.is_set():
            self._wake.wait(max(0, self._full_round_at - self._timer.monotonic()))
            self._wake.clear()
            self.round()
            with self.changed:
                if not self.jobs and not self.callbacks:
                    self._thread = None
                    return

    def round(self) -> None:
        """Read, plan and act once: for the jobs that have news, and in a full round for all that are due."""
        began = self._timer.monotonic()
        is_full = began >= self._full_round_at
        with self.changed:
            self._rounds += 1
            if is_full:
                self._due.update(job for job in self.jobs.values() if job.is_due(began))
            number, jobs, self._due = self._rounds, list(self._due), set()
            busy = {job: set(job.busy) for job in self.jobs.values() if job.busy}
        try:
            if not self.session.closed.is_set():
                views = self._read(jobs, number, busy)
                self._act(views, busy, is_full)
                if is_full:
                    self._poller.poll_due(views, functools.partial(self._on_worker, "poller"))
                    self._keep_leases(views)
        except BaseException as error:
            self._note_error(jobs, Lane.READ, error)
        if is_full:  # Very many subjobs must not keep a core busy.
            ended = self._timer.monotonic()
            self._full_round_at = ended + min(max(POLL_SECONDS, 4 * (ended - began)), 3)

    def _read(
        self, jobs: list[FollowedJob], number: int, busy: dict[FollowedJob, set[Lane]]
    ) -> dict[FollowedJob, View]:
        overviews = read_overviews(self.session.store, [job.record.name for job in jobs])
        readable = {}
        for job in jobs:
            found = overviews.get(job.record.name)
            if isinstance(found, Overview) and found.record.uid == job.record.uid:
                readable[job] = found
            else:
                gone = NoSuchJob(f"The job {job.record.name!r} has been forgotten")
                self._note_error([job], Lane.READ, found if isinstance(found, Exception) else gone)
        readable.update(self._follow_earlier_jobs(readable, overviews))
        listened = [found.record for job, found in readable.items() if job.calls_back]
        undelivered = count_stages(self.session.store, listened, undelivered=True)
        held_by, views = functools.cache(self.session.leases.held_by), {}
        for job, found in readable.items():
            record, is_behind = found.record, False
            submitter = held_by(record.submitter)
            cut_short = submitter is Lease.OURS and record.uid in self.session.leases.cut_short
            facts = Facts(found, job.interest, submitter, job.send_failed, cut_short)
            if self.callbacks and record.uid in undelivered:
                owed = sum(undelivered[record.uid].get(s, 0) for s in stages_to_deliver(job.interest >= Interest.RUN))
                due = max(0, owed - self.callbacks.postponed(record.uid))
                facts = facts._replace(listener=held_by(record.listener), undelivered=owed, due=due)
                is_behind = facts.listener is not Lease.THEIRS and owed > self.callbacks.failed(record.uid)
            views[job] = View(number, facts, plan(facts), Lane.SEND in busy.get(job, ()), is_behind)
        return views

    def _follow_earlier_jobs(
        self, jobs: dict[FollowedJob, Overview], overviews: Overviews
    ) -> dict[FollowedJob, Overview]:
        """Follow the unfinished jobs for which these wait, and return them. A job that is wanted wants them too."""
        interests = {job.record.name: job.interest for job in jobs}
        earlier = {}
        with self.changed:
            for name, found in reversed(overviews.items()):
                if isinstance(found, Overview) and name in interests:
                    job = self.jobs.setdefault(found.record.uid, FollowedJob(found.record))
                    job.interest = max(job.interest, interests[name])
                    earlier[job] = found
                    for parent in found.upstream.unfinished:
                        interests[parent] = max(interests.get(parent, Interest.LOOK), min(job.interest, Interest.RUN))
        return earlier

    def _act(self, views: dict[FollowedJob, View], busy: dict[FollowedJob, set[Lane]], is_full: bool) -> None:
        now, starting = self._timer.monotonic(), []
        with self.changed:
            for job, view in views.items():
                job.view, job.record = view, view.facts.job.record
                job.errors.pop(Lane.READ, None)
                for lane, step in ((Lane.SEND, view.plan.sending), (Lane.CALLBACK, view.plan.callback)):
                    if lane in busy.get(job, ()) or lane in job.busy:
                        continue
                    if step is None:
                        job.errors.pop(lane, None)
                    elif now >= job.resume_at.get(lane, now) and (is_full or job.planned_from.get(lane) != view.facts):
                        job.planned_from[lane] = view.facts
                        job.busy.add(lane)
                        starting.append((job, lane, step, view))
                if not view.plan.poll:
                    job.errors.pop(Lane.POLL, None)
                if view.plan.done and job.current_view and not (job.waiters or job.busy or job in busy):
                    self.jobs.pop(job.record.uid, None)
            self.changed.notify_all()
        for job, lane, step, view in starting:
            if step is not Step.RELEASE:
                call = functools.partial(steps.take_step, self.session, self.callbacks, step, view)
                self._start([job], lane, step, call)
        if sent := [job for job, _, step, _ in starting if step is Step.RELEASE]:  # They share one write.
            records = [job.record._replace(submitter="") for job in sent]
            self._start(sent, Lane.SEND, Step.RELEASE, functools.partial(replace_record, self.session.store, *records))

    def _start(self, jobs: list[FollowedJob], lane: Lane, step: Step, call: Callable[[], object]) -> None:
        run = functools.partial(self._take, jobs, lane, step, call)
        if lane is Lane.CALLBACK and self._timer.threads:
            self._callback_steps.put(run)
        elif step is Step.RELEASE:  # The jobs may be of several managers, and one of those may be stalled.
            self._on_worker("senders' release", run)
        else:
            self._on_worker(f"sender for {jobs[0].record.manager['name']}", run)

    def _on_worker(self, name: str, call: Callable[[], None]) -> None:
        if self._timer.threads:
            self._workers.setdefault(name, Workers(_MOST_SENDERS, f"pulsar_like {name}")).submit(call)
        else:
            call()

    def _call_back(self) -> None:
        while step := self._callback_steps.get():
            step()

    def _take(self, jobs: list[FollowedJob], lane: Lane, step: Step, call: Callable[[], object]) -> None:
        failure, will_pass = None, False
        try:
            self.session.check_open()
            if step is Step.SEND and not self.session.manager(jobs[0].record.manager).durable:
                self.runs_here.add(jobs[0].record.uid)
            try:
                call()
                if step is Step.OPEN_BARRIERS:
                    jobs[0].unanswered_since = None
            except ScheddError as error:
                will_pass = steps.will_pass(self.session, jobs[0], step, error, self._warned)
                if not will_pass:
                    raise
        except BaseException as error:
            failure = error
        with self.changed:
            for job in jobs:
                job.busy.discard(lane)
                job.errors.pop(lane, None)
                if step in (Step.SEND, Step.TAKE_OVER):
                    job.send_failed = will_pass or failure is not None
                if job.send_failed and step is Step.SEND:
                    self.session.leases.cut_short.add(job.record.uid)
                if failure or will_pass:
                    rest = REST_SECONDS if failure and lane is Lane.SEND else SHORT_REST_SECONDS
                    job.resume_at[lane] = self._timer.monotonic() + rest
                if job.launched and lane is Lane.SEND:
                    job.launched.set()
                    if job.send_failed or job.record.uid in self.session.leases.cut_short:
                        job.launched = None
                if job.launched is None or job.is_hurried or job.view:
                    self.look_again([job])
            if failure:
                self._note_error(jobs, lane, failure)
            elif self.session.closed.is_set():
                self.changed.notify_all()

    def _note_poll(self, jobs: Iterable[FollowedJob], with_news: set[str]) -> None:
        with self.changed:
            for job in jobs:
                job.errors.pop(Lane.POLL, None)
                if job.record.uid in with_news:
                    self.look_again([job])

    def _keep_leases(self, views: dict[FollowedJob, View]) -> None:
        if any(Lease.OURS in (view.facts.submitter, view.facts.listener) for view in views.values()):
            self.session.leases.heartbeat()
        if self.callbacks and self._timer.monotonic() >= self._search_at:
            self._search()
        if not any(job.errors or job.send_failed for job in views):
            self._warned.clear()

    def _search(self) -> None:
        """Follow the jobs that have outcomes to deliver and no live listener."""
        self._search_at = self._timer.monotonic() + SEARCH_SECONDS
        for record in self.session.store.jobs(only="claimed", damaged=Damaged()):
            known = self.jobs.get(record.uid)
            if not (known and known.calls_back) and self.session.leases.held_by(record.listener) is Lease.FREE:
                self.follow(record, Interest.LOOK)

    def _note_error(self, jobs: Iterable[FollowedJob], lane: Lane, raised: BaseException) -> None:
        """Leave an error for the jobs' waiters, or log it if they have none."""
        error = raised if isinstance(raised, Exception) else PulsarLikeError(f"The manager raised {raised!r}")
        with self.changed:
            for job in jobs:
                job.errors[lane] = error
                if isinstance(error, NoSuchJob):
                    self.jobs.pop(job.record.uid, None)
                elif not self.session.closed.is_set() and (lane is Lane.CALLBACK or not job.waiters):
                    unexpected = None if isinstance(error, PulsarLikeError) else error
                    self._warned.warning(
                        f"Work on {job.record.name} failed, and will be tried again: {error}", unexpected
                    )
            self.changed.notify_all()

    def wake_all(self) -> None:
        """Let every thread see that the session has been closed."""
        self._wake.set()
        self._callback_steps.put(None)
        with self.changed:
            self.changed.notify_all()

    def join(self) -> None:
        for thread in (self._thread, self._callback_thread):
            if thread and thread.is_alive() and thread is not threading.current_thread():
                thread.join()
        for workers in list(self._workers.values()):
            workers.shutdown()
