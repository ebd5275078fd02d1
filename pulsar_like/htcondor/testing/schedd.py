"""The queue and the history of a schedd in memory, and the ways in which its calls can fail."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections import Counter
from typing import Any, Callable, Iterable, Mapping, Sequence, TypeVar
from unittest import mock

from ..core.destination import ScheddRoute
from ..core.errors import PulsarLikeError, ScheddError, ScheddUnreachable
from ..core.holds import BARRIER_ATTRIBUTE, BARRIER_OPEN, HOLD_REASON_SPOOLING
from ..core.retrying import SYSTEM_TIMER
from ..schedd import clients
from ..schedd.base import REASON, RELEASE, Ad, ScheddClient
from ..schedd.messages import submit_error
from .classads import Expression, Scope, is_true, parse, parse_value
from .descriptions import make_ad, read_commands
from .job import FakeJob
from .timer import FakeTimer

T = TypeVar("T")
FAILURES = ("refuse", "stall", "lose_reply", "commit_late")
CALLS = ("name", "submit", "spool", "retrieve", "query", "history", "act", "edit", "machines")
#: The schedds whose `with` blocks are open.
_entered: list[FakeSchedd] = []


class FakeSchedd(ScheddClient):
    """Inside `with FakeSchedd() as schedd:`, every engine and manager of this process uses it and its timer.

    A schedd with a `name` answers where `htcondor_schedd` is that name or is not set. One without answers everywhere.
    """

    def __init__(self, name: str | None = None, timer: FakeTimer | None = None) -> None:
        self.timer = timer or FakeTimer()
        self.timer.listeners.append(self.apply_policy)
        #: Every job that was ever submitted, oldest first.
        self.jobs: list[FakeJob] = []
        #: The ad of the pool's only machine, with keys in lower case. It runs any number of jobs at once.
        self.machine: dict[str, Any] = {"name": "slot1@fake", "machine": "fake", "state": "Unclaimed"}
        self.machine.update(opsys="LINUX", arch="X86_64", cpus=64, memory=2**18, disk=2**30)
        #: While this is true, every call is refused.
        self.down = False
        #: The queue is full when it has this many jobs.
        self.max_jobs = math.inf
        #: A job stays in the queue for this many seconds after it has ended.
        self.linger = 0.0
        #: The requests that `commit_late` will carry out.
        self.late: list[Callable[[], object]] = []
        self._name = name
        self._queue: list[FakeJob] = []
        self._history: list[FakeJob] = []
        self._clusters = 0
        self._failures: list[tuple[str | BaseException, str | None]] = []
        self._lock = threading.RLock()

    def __enter__(self) -> FakeSchedd:
        self._patches = contextlib.ExitStack()
        _entered.append(self)
        self._patches.callback(_entered.remove, self)
        self._patches.enter_context(mock.patch.object(clients, "connect", _choose))
        clock: dict[str, Any] = {"now": self.timer.now, "sleep": self.timer.sleep, "threads": False}
        self._patches.enter_context(mock.patch.multiple(SYSTEM_TIMER, **clock))
        return self

    def __exit__(self, *exception: object) -> None:
        self._patches.close()

    # What a test calls.

    @property
    def queue(self) -> list[FakeJob]:
        """The jobs that are in the queue."""
        with self._lock:
            self._move_to_history()
            return list(self._queue)

    @property
    def starts(self) -> dict[str, int]:
        """How often each job has started, by job id. Jobs that never started are left out."""
        return Counter(job.job_id for job in self.jobs for _ in range(job["NumJobStarts"]))

    def job(self, job_id: str) -> FakeJob:
        """Find a job by the engine's id or by HTCondor's. Of several, it is the last that has run or may."""
        found = [job for job in reversed(self.jobs) if job_id in (job.job_id, job.external_id)]
        if not found:
            raise KeyError(f"No job {job_id!r} was submitted")
        return max(
            found,
            key=lambda job: bool(
                job["NumJobStarts"] or not (job.ended or job[BARRIER_ATTRIBUTE] not in (None, BARRIER_OPEN))
            ),
        )

    def start_all(self) -> list[FakeJob]:
        """Start each job that is idle and whose requirements are true, and return them."""
        matched = [job for job in self.queue if job.can_start]
        for job in matched:
            job.start()
        return [job for job in matched if job.state == "running"]

    def release_all(self) -> None:
        """Do what `condor_release -all` does."""
        self._act(RELEASE, "true", "via condor_release")

    def apply_policy(self) -> None:
        """Evaluate each job's periodic expressions once. The timer calls this whenever time has passed."""
        with self._lock:
            for job in self.queue:
                job.apply_policy()

    def fail_next(self, how: str | BaseException, call: str | None = None, times: int = 1) -> None:
        """Make the next calls fail, or only those of the method `call`. `how` is an error to raise, or one of these.

        refuse       The request is not sent.
        stall        The request is dropped, and the caller waits for its timeout.
        lose_reply   The request is carried out, and the caller gets an error.
        commit_late  The caller waits for its timeout, and the request is carried out at `commit_late()`.
        """
        if not isinstance(how, BaseException) and how not in FAILURES:
            raise ValueError(f"how = {how!r}: expected an exception or one of {', '.join(FAILURES)}")
        if call is not None and call not in CALLS:
            raise ValueError(f"call = {call!r}: expected one of {', '.join(CALLS)}")
        self._failures += [(how, call)] * times

    def commit_late(self) -> None:
        """Carry out the requests whose callers have given up."""
        with self._lock:
            while self.late:
                self.late.pop(0)()

    # What an engine calls.

    def name(self) -> str:
        return self._call("name", lambda: self._name or "fake")

    def submit(self, description: str, spool: bool = False) -> tuple[int, int]:
        submitted_at = self.timer.now()  # It is the client that sets QDate, however late the commit is.
        return self._call("submit", lambda: self._commit(description, spool, submitted_at))

    def spool(self, cluster: int) -> None:
        def receive_files() -> None:
            for job in self._matching(f"ClusterId == {cluster} && HoldReasonCode == {HOLD_REASON_SPOOLING}"):
                job.ad["stageinfinish"] = int(self.timer.now())
                job.release("Data files spooled")

        self._call("spool", receive_files)

    def retrieve(self, constraint: str) -> None:
        self._call("retrieve", lambda: self._edit(constraint, "StageOutFinish", str(int(self.timer.now()))))

    def query(self, constraint: str, attributes: Sequence[str]) -> list[Ad]:
        return self._call("query", lambda: _project((job.ad for job in self._matching(constraint)), attributes))

    def history(self, constraint: str, attributes: Sequence[str], until: str) -> list[Ad]:
        def scan() -> Iterable[Mapping[str, Any]]:
            wanted, last = self._test(constraint), self._test(until)
            self._move_to_history()
            for job in reversed(self._history):
                if last(job.ad):
                    return
                if wanted(job.ad):
                    yield job.ad

        return self._call("history", lambda: _project(scan(), attributes))

    def act(self, action: str, constraint: str) -> None:
        self._call("act", lambda: self._act(action, constraint, REASON))

    def edit(self, constraint: str, attribute: str, value: str) -> None:
        self._call("edit", lambda: self._edit(constraint, attribute, value))

    def machines(self, constraint: str, attributes: Sequence[str], timeout: float | None = None) -> list[Ad]:
        return self._call("machines", lambda: _project(filter(self._test(constraint), [self.machine]), attributes))

    def _call(self, call: str, request: Callable[[], T]) -> T:
        with self._lock:
            failure = next((entry for entry in self._failures if entry[1] in (None, call)), None)
            if failure:
                self._failures.remove(failure)
            how = "refuse" if self.down else failure and failure[0]
            if not how:
                return request()
            if isinstance(how, BaseException):
                raise how
            if how == "refuse":
                raise ScheddUnreachable(f"Failed to connect to the schedd for the call `{call}`")
            if how == "lose_reply":
                _unanswered(request)
                raise ScheddError(f"The schedd's reply to the call `{call}` was lost")
            if how == "commit_late":
                self.late.append(functools.partial(_unanswered, request))
        self.timer.sleep(ScheddRoute().timeout)
        raise ScheddError(f"The schedd did not answer the call `{call}` in time")

    def _commit(self, description: str, spool: bool, submitted_at: float) -> tuple[int, int]:
        cluster = self._clusters = self._clusters + 1
        try:
            jobs = [
                FakeJob(commands, dict(make_ad(commands), clusterid=cluster, procid=proc), self.machine, self.timer.now)
                for proc, commands in enumerate(read_commands(description, cluster))
            ]
        except ValueError as error:
            raise submit_error(str(error), sent=False, description=description) from None
        if len(self.queue) + len(jobs) > self.max_jobs:
            raise submit_error("Number of submitted jobs would exceed MAX_JOBS_PER_OWNER")
        for job in jobs:
            job.enqueue(submitted_at, spool)
        self.jobs += jobs
        self._queue += jobs
        return cluster, len(jobs)

    def _act(self, action: str, constraint: str, reason: str) -> None:
        for job in self._matching(constraint):
            if action != RELEASE and job.state != "removed":
                job.remove(reason)
            elif action == RELEASE and job.state == "held" and job["HoldReasonCode"] != HOLD_REASON_SPOOLING:
                job.release(reason)

    def _edit(self, constraint: str, attribute: str, value: str) -> None:
        for job in self._matching(constraint):
            job.ad[attribute.lower()] = _parsed(parse_value, value)

    def _move_to_history(self) -> None:
        leaving = [job for job in self._queue if job.ended and self._may_leave(job)]
        if leaving:
            self._history += leaving
            gone = set(leaving)
            self._queue = [job for job in self._queue if job not in gone]

    def _may_leave(self, job: FakeJob) -> bool:
        return self.timer.now() >= job.ad["enteredcurrentstatus"] + self.linger and not is_true(job["LeaveJobInQueue"])

    def _test(self, constraint: str) -> Callable[[Mapping[str, Any]], bool]:
        evaluate, now = _parsed(parse, constraint).evaluate, self.timer.now()
        return lambda ad: is_true(evaluate(Scope(ad, {}, now)))

    def _matching(self, constraint: str) -> list[FakeJob]:
        test = self._test(constraint)
        return [job for job in self.queue if test(job.ad)]


def _choose(route: ScheddRoute) -> FakeSchedd:
    """Return the schedd that a destination names. Where there is none, it is one that cannot be reached."""
    for schedd in _entered:
        if schedd._name is None or (route.name or route.schedd) in (None, schedd._name):
            return schedd
    missing = FakeSchedd()
    missing.down = True
    return missing


def _parsed(parser: Callable[[str], T], text: str) -> T:
    try:
        return parser(text)
    except ValueError as error:
        raise ScheddError(str(error)) from None


def _unanswered(request: Callable[[], object]) -> None:
    """Carry out a request whose caller will get neither its answer nor its refusal."""
    with contextlib.suppress(PulsarLikeError):
        request()


def _project(ads: Iterable[Mapping[str, Any]], attributes: Sequence[str]) -> list[Ad]:
    keys = [(name, name.lower()) for name in attributes]
    return [{name: _json(ad[key]) for name, key in keys if key in ad} for ad in ads]


def _json(value: Any) -> Any:
    return f"/Expr({value.text})/" if type(value) is Expression else value
