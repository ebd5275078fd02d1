"""Callers that share a clock, a ledger and some schedds. One runs at a time, and yields around each of its calls."""

import contextlib
import functools
import math
import os
import re

import greenlet

from pulsar_like.htcondor import AccessDenied, Ledger, StoreUnavailable, SubmitRejected
from pulsar_like.htcondor.testing import FakeTimer
from pulsar_like.htcondor.testing.schedd import FAILURES

EPOCH = 1_800_000_000.0
#: The lock around fetching has this name for the whole machine, so two simulations must not share it.
OWNER = f"simulation{os.getpid()}"
SCHEDD_FAULTS = (*FAILURES, "deny", "reject")
STORE_FAULTS = ("not made", "made", "half made", "made late")


class Killed(BaseException):
    """Unwinds a caller whose process has crashed. None of its calls has any effect from then on."""


class Caller(greenlet.greenlet):
    """A thread. The callers that share a `process`, such as an engine, crash together."""

    def __init__(self, name, process, program):
        super().__init__(functools.partial(program, process))
        self.name, self.process = name, process
        self.wake_at = 0.0
        #: It wakes early once this event is set.
        self.awaited = None
        self.killed = False

    def is_awake(self, now):
        return self.wake_at <= now or (self.awaited is not None and self.awaited.is_set())

    def pause(self):
        """Let the others run."""
        if not self.killed:
            self.parent.switch()
        if self.killed:
            raise Killed

    def kill(self):
        self.killed = True
        with contextlib.suppress(Killed, Exception):  # A client's loop passes it on as an error of its own.
            self.throw(Killed)


def current_caller():
    """The caller that is running, or None in the schedule's own code."""
    current = greenlet.getcurrent()
    return current if isinstance(current, Caller) else None


class SharedTimer(FakeTimer):
    """A caller that sleeps lets the others run. Only the schedule moves the clock."""

    def sleep(self, seconds):
        caller = current_caller()
        if caller is None:
            return super().sleep(seconds)
        caller.wake_at = self.now() + seconds
        caller.pause()

    def wait(self, event, seconds=None):
        caller = current_caller()
        caller.awaited, deadline = event, math.inf if seconds is None else self.now() + seconds
        while not event.is_set() and self.now() < deadline:
            caller.wake_at = deadline
            caller.pause()
        caller.awaited, caller.wake_at = None, 0.0


class World:
    """Holds what the callers share, and keeps the trace."""

    def __init__(self, random):
        self.random = random
        self.timer = SharedTimer(EPOCH)
        self.schedds = {}
        #: The chance that a call fails, and the ways in which it can.
        self.fault_rate, self.schedd_faults, self.store_faults = 0.0, (), ()
        #: The share of that chance which a read has.
        self.read_share = 1.0
        #: The chance that a caller lets something else happen before the effect of a call, and again after it.
        self.yield_rate = 1.0
        #: The writes that are still on their way. Each is made by calling it.
        self.late_writes = []
        #: The name of each fault and event so far.
        self.happened = []
        self._trace = []

    def note(self, *words):
        caller = current_caller()
        self._trace.append((self.timer.now(), caller.name if caller else "", words))

    def trace(self):
        return "\n".join(
            f"{now - EPOCH:9.1f} {who:4} {' '.join(map(_shown, words))}" for now, who, words in self._trace
        )

    def fault(self, kinds, share=1.0):
        """Choose how the next call fails, if it does."""
        if not kinds or self.random.random() >= self.fault_rate * share:
            return None
        self.happened.append(self.random.choice(kinds))
        return self.happened[-1]

    def call(self, description, request):
        """Make one call. Others can run, and the caller can crash, both before its effect and after it."""
        caller = current_caller()
        self._may_yield(caller)
        try:
            answer = request()
        except Exception as error:
            self.note(*description, "raises", error)
            raise
        else:
            self.note(*description, "->", answer)
            return answer
        finally:
            self._may_yield(caller)

    def read(self, description, request, error=StoreUnavailable):
        """Read from a ledger or a store, which may not answer."""

        def read():
            if self.fault(("not read",) if self.store_faults else (), self.read_share):
                raise error("The read was not answered")
            return request()

        return self.call(description, read)

    def write(self, description, request, batch, error=StoreUnavailable):
        """Give a batch of writes to `request`. If that gets no answer, any part of it may have been made."""

        def write():
            fault = self.fault(self.store_faults)
            if fault is None:
                return request(batch)
            if fault == "made late":
                self.late_writes.append(lambda: self.note(*description, "->", request(batch)))
            elif fault != "not made":
                request(batch if fault == "made" else batch[: len(batch) // 2])
            raise error(f"The write was not answered, and {fault}")

        return self.call(description, write)

    def _may_yield(self, caller):
        if caller and (caller.killed or self.random.random() < self.yield_rate):
            caller.pause()


class FaultyLedger(Ledger):
    def __init__(self, world, store, patience):
        self._world, self._store = world, store
        self.owner, self.timer, self.patience = OWNER, world.timer, patience

    def read(self, job_ids):
        return self._world.read(("  read", list(job_ids)), lambda: self._store.read(job_ids))

    def unsettled(self):
        return self._world.read(("  unsettled",), self._store.unsettled)

    def write(self, changes):
        return self._world.write(("  write", [new for _, new in changes]), self._store.write, list(changes))


class FaultyClient:
    def __init__(self, world, name):
        self._world, self._name = world, name

    def __getattr__(self, call):
        return functools.partial(self._call, call)

    def _call(self, call, *arguments, **options):
        schedd = self._world.schedds[self._name]

        def request():
            kinds = self._world.schedd_faults
            fault = self._world.fault(kinds if call == "submit" else [kind for kind in kinds if kind != "reject"])
            if fault:
                errors = {"deny": AccessDenied("Not authorized"), "reject": SubmitRejected("Not allowed here")}
                schedd.fail_next(errors.get(fault, fault))
            if call in ("owner", "is_remote"):  # The fake knows these without a call, which could not fail.
                schedd.name()
            return getattr(schedd, call)(*arguments, **options)

        shown = {"submit": (), "query": arguments[:1], "history": arguments[:1]}.get(call, arguments)
        return self._world.call((f"  {self._name}.{call}", *shown), request)

    def close(self):
        pass

    warm_up = close

    def parameter(self, name, timeout=None):
        return ""


def _shown(value):
    """Abbreviate attempts, statuses and ads for the trace."""
    if isinstance(value, dict) and "ClusterId" in value:
        return f"{value['ClusterId']}.{value.get('ProcId')}:{value.get('JobStatus', '')}"
    if isinstance(value, dict):
        items = (_shown(item) if hasattr(item, "job_id") else f"{key}={_shown(item)}" for key, item in value.items())
        return "{" + ", ".join(items) + "}"
    if type(value) is list:
        return "[" + ", ".join(map(_shown, value)) + "]"
    if hasattr(value, "removal_owed"):
        owed = " removal owed" if value.removal_owed else ""
        return (
            f"{_shown(value.job_id)} r{value.revision} {_shown(value.tag)} {value.schedd} {_shown(value.status)}{owed}"
        )
    if hasattr(value, "subjobs"):
        return _shown(value.subjobs)
    if hasattr(value, "external_id") and hasattr(value, "attempt"):
        return "/".join(filter(None, (f"#{value.attempt}", value.state, value.failure, value.external_id)))
    text = str(value).replace("PulsarLike", "").replace("pl-" + "0" * 18, "t").replace(OWNER, "simulation")
    return re.sub(r"\b0{6,}", "", text)
