"""Callers that share a clock, a ledger and some schedds. One runs at a time, and yields around each of its calls."""

import contextlib
import functools
import math
import os

import greenlet

from pulsar_like.htcondor import AccessDenied, Ledger, StoreUnavailable, SubmitRejected
from pulsar_like.htcondor.schedd.clients import Clients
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
    """A thread that uses an engine. The callers that share an engine are one process."""

    def __init__(self, name, engine, program):
        super().__init__(functools.partial(program, engine))
        self.name, self.engine = name, engine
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
        with contextlib.suppress(Killed):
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
        #: The chance that a caller lets something else happen before the effect of a call, and again after it.
        self.yield_rate = 1.0
        #: The ledger writes that are still on their way.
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

    def fault(self, kinds):
        """Choose how the next call fails, if it does."""
        if not kinds or self.random.random() >= self.fault_rate:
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

    def _may_yield(self, caller):
        if caller and (caller.killed or self.random.random() < self.yield_rate):
            caller.pause()


class FaultyLedger(Ledger):
    def __init__(self, world, store, patience):
        self._world, self._store = world, store
        self.owner, self.timer, self.patience = OWNER, world.timer, patience

    def _read(self, description, request):
        def read():
            if self._world.fault(("not read",) if self._world.store_faults else ()):
                raise StoreUnavailable("The read was not answered")
            return request()

        return self._world.call(description, read)

    def read(self, job_ids):
        return self._read(("  read", list(job_ids)), lambda: self._store.read(job_ids))

    def unsettled(self):
        return self._read(("  unsettled",), self._store.unsettled)

    def write(self, changes):
        return self._world.call(("  write", [new for _, new in changes]), lambda: self._write(list(changes)))

    def _write(self, changes):
        fault = self._world.fault(self._world.store_faults)
        if fault is None:
            return self._store.write(changes)
        if fault == "made late":
            self._world.late_writes.append(changes)
        elif fault != "not made":
            self._store.write(changes if fault == "made" else changes[: len(changes) // 2])
        raise StoreUnavailable(f"The write was not answered, and {fault}")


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
            return getattr(schedd, call)(*arguments, **options)

        shown = {"submit": (), "query": arguments[:1], "history": arguments[:1]}.get(call, arguments)
        return self._world.call((f"  {self._name}.{call}", *shown), request)

    def close(self):
        pass

    warm_up = close


class FaultyClients(Clients):
    def __init__(self, world):
        super().__init__()
        self._world = world

    def connect(self, pool):
        return FaultyClient(self._world, pool.name or pool.schedd)


def _shown(value):
    """Abbreviate attempts, statuses and ads for the trace."""
    if isinstance(value, dict) and "ClusterId" in value:
        return f"{value['ClusterId']}.{value.get('ProcId')}:{value.get('JobStatus', '')}"
    if isinstance(value, dict):
        items = (_shown(item) if hasattr(item, "job_id") else f"{key}={_shown(item)}" for key, item in value.items())
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_shown, value)) + "]"
    if hasattr(value, "revision"):
        owed = " removal owed" if value.removal_owed else ""
        return f"{value.job_id} r{value.revision} {_shown(value.tag)} {value.schedd} {_shown(value.status)}{owed}"
    if hasattr(value, "interrupted"):
        return "/".join(filter(None, (f"#{value.attempt}", value.state, value.failure, value.external_id)))
    return str(value).replace("PulsarLike", "").replace("pl-" + "0" * 18, "t").replace(OWNER, "simulation")
