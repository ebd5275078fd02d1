"""Decides when a schedd is asked about the jobs that a monitor follows, and has its worker ask.

The worker leaves each answer with the job's watch, and the monitor takes it in at its next review of that job.
"""

from __future__ import annotations

import math
from concurrent.futures import Future
from typing import Mapping, Sequence

from ..core.attempt import Attempt
from ..core.destination import ScheddRoute
from ..schedd.base import Ad
from ..schedd.lookup import Lookup, parts
from ..submitfile.barrier import is_behind_barrier
from .followed import Group, group_of
from .monitor import Monitor
from .questions import Questions, ask
from .schedds import Schedds
from .submit_once import awaits_input
from .watch import LONG_AGO, Watch
from .worker import Task

#: How long a status call waits for the schedd before it goes on with what the logs say.
SCHEDD_WAIT_SECONDS = 5.0
#: How long a cancel waits to learn whether a job that has no usable log has already ended.
CANCEL_WAIT_SECONDS = 30.0
# A job is no longer followed when nobody has come for the schedd's answer for this many seconds.
_UNCLAIMED_SECONDS = 600.0


class Asker:
    def __init__(self, monitor: Monitor, schedds: Schedds) -> None:
        self._monitor, self._followed, self._lock = monitor, monitor.followed, monitor.lock
        self._schedds, self._workers, self._timer = schedds, schedds.workers, schedds.timer

    def start_due_rounds(self, watches: Sequence[Watch]) -> list[Future[None]]:
        """Start the questions that are due on any schedd. Return the rounds that are worth these jobs' waiting for."""
        with self._lock:
            now = self._timer.now()
            due = [group for group, ask_at in self._followed.ask_at.items() if ask_at <= now]
        concerned = {group_of(watch) for watch in watches if watch in self._followed} if due else set()
        rounds = []
        for group, task in zip(due, map(self._task, due)):
            if not task.is_busy:
                started = task.request()
                if group in concerned and not task.error:
                    rounds.append(started)
        return rounds

    def look_before_cancel(self, job_ids: Sequence[str]) -> list[Attempt]:
        """Record the outcome of jobs that have just ended, asking the schedd if no log tells. Return the attempts."""
        watches = self._monitor.look(job_ids)
        for task, unsure in self._by_task(self._without_log(watches)).items():
            self._ask_at_once(task, unsure, SCHEDD_WAIT_SECONDS if task.error else CANCEL_WAIT_SECONDS)
        return [watch.attempt for watch in watches]

    def as_of(self, job_ids: Sequence[str]) -> float | None:
        """Wait for the schedds' answers about the jobs that no log tells of. See `Engine.as_of`."""
        watches, began = self._monitor.look(job_ids), self._timer.now()

        def unconfirmed() -> list[Watch]:
            return [w for w in self._without_log(watches) if w.asked_at + _slack(w) + SCHEDD_WAIT_SECONDS < began]

        for task, unsure in self._by_task(unconfirmed()).items():
            if not task.error:
                self._ask_at_once(task, unsure, unsure[0].attempt.route.timeout)
        return min((max(watch.attempt.began, watch.attempt.changed_at) for watch in unconfirmed()), default=None)

    def _without_log(self, watches: Sequence[Watch]) -> list[Watch]:
        with self._lock:
            return [watch for watch in watches if watch in self._followed and not watch.log_answers()]

    def _by_task(self, watches: Sequence[Watch]) -> dict[Task, list[Watch]]:
        by_task: dict[Task, list[Watch]] = {}
        for watch in watches:
            by_task.setdefault(self._task(group_of(watch)), []).append(watch)
        return by_task

    def _ask_at_once(self, task: Task, watches: Sequence[Watch], timeout: float) -> None:
        """Have these jobs asked about in a round that begins after this call, and take in the answers."""
        began, deadline = self._timer.now(), self._timer.monotonic() + timeout
        while watches:
            with self._lock:
                for watch in watches:
                    self._followed.plan_question(watch, LONG_AGO)
            asked = task.request(urgent=True)
            self._workers.wait([asked], deadline - self._timer.monotonic())
            succeeded = asked.done() and not asked.exception()
            self._monitor.review(watches)
            if not succeeded:
                return
            # A round leaves out the jobs that still have an earlier answer, for which another caller may be waiting.
            watches = [watch for watch in self._without_log(watches) if watch.asked_at < began]

    def _task(self, group: Group) -> Task:
        return self._workers.task(group if group.spooled else group.route.identity, self._ask, group, self._unanswered)

    def _watches_of(self, group: Group) -> list[Watch]:
        with self._lock:
            return [watch for watch in self._followed if group_of(watch) == group]

    def _unanswered(self, group: Group) -> str:
        job_ids = [watch.attempt.job_id for watch in self._watches_of(group)]
        return f"{self._schedds.about(group.route, job_ids)} could not be asked about"

    def _ask(self, group: Group) -> None:
        """Run one round of questions to a schedd, on its worker's thread."""
        now, due = self._timer.now(), []
        with self._lock:
            for watch in self._watches_of(group):
                # Those that are nearly due come along, so that the number of questions does not grow with the jobs.
                if not watch.answer and watch.ask_at <= now + _slack(watch):
                    due.append(watch)
                elif watch.answer and _due_at(watch) <= now:
                    self._followed.remove(watch)
        lookup = self._schedds.lookup(group.route)
        watches = {watch.attempt.job_id: watch for watch in self._without_opened(lookup, due, now)}
        stuck: dict[Watch, list[Ad]] = {}
        for part in parts([watch.attempt for watch in watches.values()]):
            asked = [watches[attempt.job_id] for attempt in part]
            if group.spooled:  # Another process may have fetched their output, or cancelled or deleted them.
                self._monitor.reload(asked)
            stuck.update(self._ask_about(lookup, asked, now))
            if group.spooled:  # There is no log to read, and what has been fetched is recorded without delay.
                self._monitor.review(asked)
        with self._lock:
            self._followed.ask_at[group] = min(map(_due_at, self._watches_of(group)), default=math.inf)
        self._free(group.route, stuck, now)  # This comes last, so that a refusal costs no other job its answer.

    def _without_opened(self, lookup: Lookup, due: list[Watch], now: float) -> list[Watch]:
        """Return these jobs without those that are due only for their start barrier, and whose barrier is open."""
        with self._lock:
            unsure = {w: w.attempt for w in due if w.doubts_only_barrier() and w.silent_at() > now + _slack(w)}
        closed = lookup.behind_barrier(list(unsure.values()))
        with self._lock:
            opened = {w for w in unsure if w.attempt.job_id not in closed and w.doubts_only_barrier()}
            for watch in filter(self._followed.__contains__, opened):
                watch.opened, watch.ask_at = True, watch.silent_at()
        return [watch for watch in due if watch not in opened]

    def _ask_about(self, lookup: Lookup, due: list[Watch], now: float) -> dict[Watch, list[Ad]]:
        """Leave an answer with each of these watches. Return the ads of the jobs that a submitter has left stuck."""
        with self._lock:
            asked = {watch.attempt.job_id: watch for watch in due if watch in self._followed}
            questions = Questions(
                [watch.begin_question() for watch in asked.values()],
                in_full={job_id for job_id, watch in asked.items() if watch.needs_exit_status()},
                unexplained={job_id for job_id, watch in asked.items() if watch.waits_for_idle_reason()},
                known_absent={job_id for job_id, watch in asked.items() if watch.unknown_at is not None},
            )
        answers, ads = ask(lookup, questions, self._schedds.ledger.owner, now)
        with self._lock:
            for job_id, answer in answers.items():
                asked[job_id].answer = answer
        for problem in {answer.history_problem for answer in answers.values()} - {""}:
            self._monitor.warnings.warning(f"Jobs have left the queue, and their outcome is not known yet. {problem}")
        return {
            asked[job_id]: own
            for job_id, own in ads.items()
            if any(is_behind_barrier(ad) or awaits_input(asked[job_id].attempt, ad) for ad in own)
        }

    def _free(self, route: ScheddRoute, stuck: Mapping[Watch, list[Ad]], now: float) -> None:
        """Open the barriers that a submitter has left closed, and remove the jobs whose input it has never sent."""
        self._monitor.reload(list(stuck))
        with self._lock:
            live = [watch.attempt for watch in stuck if watch in self._followed]
        steps, ads = self._schedds.submit_once(route), {watch.attempt.job_id: own for watch, own in stuck.items()}
        steps.open_barriers(live, ads)
        steps.remove_unspooled([one for one in live if _lacks_input_for_good(one, ads[one.job_id], now)])


def _due_at(watch: Watch) -> float:
    """Return when a round next has to ask about a job or, if it has an answer that nobody takes, to drop it."""
    return watch.answer.asked_at + _UNCLAIMED_SECONDS if watch.answer else watch.ask_at


def _slack(watch: Watch) -> float:
    policy = watch.attempt.policy
    merely_silent = watch.log_answers() and watch.attempt.doubted_since is None
    return policy.silence_interval / 2 if merely_silent else policy.query_interval


def _lacks_input_for_good(attempt: Attempt, ads: Sequence[Ad], now: float) -> bool:
    """Whether a spooled job has no input files, although its submitter has had all the time that it could take."""
    policy = attempt.policy
    waited = now > attempt.began + 2 * (policy.route.transfer_timeout + min(policy.patience, 3600))
    return waited and any(awaits_input(attempt, ad) for ad in ads)
