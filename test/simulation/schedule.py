"""What all schedules share: processes and the pool act at random while calls fail, and then the faults stop."""

import contextlib
import itertools
import logging
import os
import random
import shutil
import threading
import types
from unittest import mock

from pulsar_like.htcondor import (
    COMPLETE,
    FAILURE_EXIT_CODE,
    FAILURE_HOLD,
    FAILURE_KILLED,
    FAILURE_MEMORY,
    FAILURE_REMOVED,
    HOLD_REASON_OUT_OF_RESOURCES,
    HOLD_REASON_SYSTEM_POLICY,
    HOLD_REASON_USER,
)
from pulsar_like.htcondor.core.retrying import SYSTEM_TIMER
from pulsar_like.htcondor.engine import monitor
from pulsar_like.htcondor.engine.placement import FRESH_SECONDS
from pulsar_like.htcondor.schedd import clients
from pulsar_like.htcondor.submitfile import barrier
from pulsar_like.htcondor.testing import FakeSchedd

from .checks import Checks, Violation, require
from .world import SCHEDD_FAULTS, STORE_FAULTS, Caller, FaultyClient, World, current_caller

MOST_SCHEDDS = 3
#: How a job can end: the state or failure that is then true, its exit code and its signal.
ENDINGS = ((COMPLETE, 0, None), (FAILURE_EXIT_CODE, 3, None), (FAILURE_KILLED, None, 11))
#: How a job can be held: the failure that is then true, the code and the subcode.
HOLDS = (
    (None, HOLD_REASON_USER, 0),
    (FAILURE_HOLD, HOLD_REASON_SYSTEM_POLICY, 0),
    (FAILURE_MEMORY, HOLD_REASON_OUT_OF_RESOURCES, 102),
)
USUAL_EVENTS = ("start", "start", "start", "finish", "finish", "pass_time", "land_late", "spawn", "spawn")
RARE_EVENTS = (
    *("crash", "freeze", "evict", "hold", "remove", "release_all", "expire_barrier", "toggle_outage", "fill_queue"),
    *("delete_log", "replace_requirements"),
)
#: The pauses between the rounds of the recovery at the end.
PAUSES = (1, 6, 6, 70, 200, 200, 700, 700, 4000, 4000)
_MOST_STEPS = 20_000
#: The monitor tells its callers apart by their thread ids.
THREADING = types.SimpleNamespace(**{**vars(threading), "get_ident": lambda: id(current_caller())})


class Schedule:
    """A kind of schedule adds `new_process`, the `program` that a caller runs with that, and the final `recover`."""

    checks_class = Checks
    most_schedds, most_spawned, most_at_once = MOST_SCHEDDS, 5, 3
    rare_events = RARE_EVENTS

    def __init__(self, seed, directory):
        self.seed, self.directory = seed, directory
        self.random = rng = random.Random(seed)
        self.world = world = World(rng)
        names = ["a", "b", "c"][: rng.randint(1, self.most_schedds)]
        for name in names:
            world.schedds[name] = FakeSchedd(name, world.timer)
            world.schedds[name].linger = rng.choice((0, 0, 1))
        self.checks = self.checks_class(world.schedds)
        self.callers, self.spawned = [], 0

        # Each schedule has a few kinds of trouble, since with all of them at once few jobs would get far.
        world.fault_rate = rng.choice((0, 0.03, 0.1, 0.3))
        world.schedd_faults, world.store_faults = self.some(SCHEDD_FAULTS), self.some(STORE_FAULTS)
        #: The chance that a new caller is a thread of a process that is already there.
        self.thread_share = rng.choice((0, 0, 0.5))
        self.events = [*USUAL_EVENTS, *self.some(self.rare_events, 0.35)]
        self.settings = {"htcondor_schedd": names if names[1:] else names[0], "htcondor_config": os.devnull}

    def replacements(self):
        """Return what the simulation stands in for, each as an object, the name of its attribute and a value."""
        tags, timer = itertools.count(1), self.world.timer
        return [
            (os, "urandom", lambda size: next(tags).to_bytes(size, "big")),
            (monitor, "threading", THREADING),
            (logging.Logger, "_log", self.logged),
            (clients, "connect", lambda pool: FaultyClient(self.world, pool.name or pool.schedd)),
            *((SYSTEM_TIMER, name, getattr(timer, name)) for name in ("now", "sleep", "wait", "threads")),
        ]

    def run(self):
        """Run the schedule, empty its directory, and return its World. A Violation carries the trace."""
        with contextlib.ExitStack() as patches:
            for replacement in self.replacements():
                patches.enter_context(mock.patch.object(*replacement))
            try:
                self.play()
                if self.checks.violation:
                    raise self.checks.violation
            except Exception as error:
                violation = self.checks.violation or error
                rule = violation.rule if isinstance(violation, Violation) else "unexpected error"
                raise Violation(rule, f"seed {self.seed}\n{self.world.trace()}\n{violation!r}") from error
            finally:
                for caller in self.callers:
                    caller.kill()
                for entry in os.scandir(self.directory):
                    (shutil.rmtree if entry.is_dir() else os.unlink)(entry)
        return self.world

    def play(self):
        self.interleave()
        self.recover()

    def some(self, choices, share=0.5):
        return [choice for choice in choices if self.random.random() < share]

    def logged(self, level, message, arguments, exc_info=None, **_):
        """Put warnings into the trace. A bug in background work is caught where it happens, and only logged."""
        caller = current_caller()
        if not (caller and caller.killed):
            self.world.note("  logs", message % arguments if arguments else message)
            if exc_info:
                self.checks.violation = self.checks.violation or Violation("unexpected error", repr(exc_info))

    def interleave(self):
        """Start a few callers, and let them and the pool take turns until no caller is left."""
        rng, timer = self.random, self.world.timer
        for _ in range(rng.randint(1, 3)):
            self.spawn()
        event_rate, switch_rate = rng.choice((0.1, 0.25, 0.5)), rng.choice((0.1, 0.5, 1))
        self.world.yield_rate = yield_rate = 1 - (1 - event_rate) * (1 - switch_rate)
        caller = None
        for _ in range(_MOST_STEPS):
            # A caller yields only where an event or a switch follows, so an event is likelier here than at any call.
            chance = event_rate / yield_rate
            while rng.random() < chance:
                getattr(self, rng.choice(self.events))()
                self.checks.observe()
                chance = event_rate
            if self.checks.violation:
                raise self.checks.violation
            self.callers = [each for each in self.callers if not each.dead]
            if not self.callers:
                break
            now = timer.now()
            awake = [each for each in self.callers if each.is_awake(now)]
            if not awake:
                self.start()
                self.finish()
                timer.sleep(min(each.wake_at for each in self.callers) - now + 1e-3)
                continue
            if caller not in awake or rng.random() < switch_rate / yield_rate:
                caller = rng.choice(awake)
            caller.switch()
        else:
            raise Violation("no progress", "the callers do not end")

    def attempt(self, operation, subject, call, errors):
        """Make a caller's call, which may raise one of `errors`, and put it into the trace."""
        self.world.note(operation.upper(), subject)
        self.world.happened.append(operation)
        try:
            answer = call()
        except errors as error:
            self.world.note(operation.upper(), "raises", error)
            self.world.happened.append("failed operation")
        else:
            self.world.note(operation.upper(), "returns", answer)

    def callers_of(self, process):
        return [caller for caller in self.callers if caller.process is process and not caller.dead]

    # What happens to the processes and in the pool.

    def event(self, name, *details):
        self.world.happened.append(name)
        self.world.note(f"* {name}", *details)

    def queue(self):
        return [proc for schedd in self.world.schedds.values() for proc in schedd.queue]

    def pick(self, name, choices):
        """Choose what an event happens to, as a list of one or of none."""
        if not choices:
            return []
        choice = self.random.choice(choices)
        self.event(name, choice if isinstance(choice, str) else getattr(choice, "name", None) or repr(choice))
        return [choice]

    def pick_proc(self, name, *states):
        return self.pick(name, [proc for proc in self.queue() if proc.state in states])

    def spawn(self):
        if self.spawned < self.most_spawned and len(self.callers) < self.most_at_once:
            self.spawned += 1
            running = [caller for caller in self.callers if caller.process and not caller.dead]
            if running and self.random.random() < self.thread_share:
                other = self.random.choice(running)
                name, process = f"{other.name[:2]}.{self.spawned}", other.process
            else:
                name, process = f"p{self.spawned}", self.new_process()
            self.callers.append(Caller(name, process, self.program))

    def crash(self):
        for victim in self.pick("crash", self.callers):
            for caller in self.callers_of(victim.process):
                caller.kill()

    def freeze(self):
        for caller in self.pick("freeze", self.callers):
            caller.wake_at = self.world.timer.now() + self.random.choice((10, 300))

    def pass_time(self):
        self.world.timer.sleep(self.random.choice((0.1, 0.1, 1, 6, barrier.IDLE_LIFETIME + 1)))

    def expire_barrier(self):
        if self.random.random() < 0.3:
            self.event("expire_barrier")
            self.world.timer.sleep(barrier.LIFETIME + 1)

    def land_late(self, chance=0.3):
        for name, schedd in self.world.schedds.items():
            if schedd.late and self.random.random() < chance:
                self.event("late request", name)
                schedd.late.pop(self.random.randrange(len(schedd.late)))()
        if self.world.late_writes and self.random.random() < chance:
            self.event("late write")
            self.world.late_writes.pop(self.random.randrange(len(self.world.late_writes)))()

    def start(self):
        for proc in self.pick("start", [proc for proc in self.queue() if proc.can_start]):
            self.checks.observe()
            proc.start()
            self.checks.observe()
            if proc.state == "running":
                self.checks.started(proc)
                self.begin_program(proc)

    def finish(self):
        for proc in self.pick_proc("finish", "running"):
            outcome, exit_code, signal = self.end_program(proc)
            proc.finish(exit_code, signal)
            self.checks.finished(proc, outcome, exit_code, signal)

    def begin_program(self, proc):
        """Do what a job's program does when it starts."""

    def end_program(self, proc):
        """Do what a job's program does when it ends, and return one of ENDINGS."""
        return self.random.choice(ENDINGS)

    def evict(self):
        for proc in self.pick_proc("evict", "running"):
            proc.evict()

    def hold(self):
        for proc in self.pick_proc("hold", "idle", "running"):
            failure, code, subcode = self.random.choice(HOLDS if proc.state == "running" else HOLDS[:2])
            proc.hold(code, subcode, "Held from outside")
            self.checks.disturbed(proc, failure)

    def remove(self):
        for proc in self.pick_proc("remove", "idle", "running", "held"):
            proc.remove()
            self.checks.disturbed(proc, FAILURE_REMOVED)

    def replace_requirements(self):
        """A site's transform can do this."""
        for proc in self.pick_proc("replace_requirements", "idle", "held"):
            proc.ad["requirements"] = True

    def release_all(self):
        for name in self.pick("release_all", list(self.world.schedds)):
            self.world.schedds[name].release_all()

    def toggle_outage(self):
        for name in self.pick("toggle_outage", list(self.world.schedds)):
            self.world.schedds[name].down ^= True

    def fill_queue(self):
        for name in self.pick("fill_queue", list(self.world.schedds)):
            self.world.schedds[name].max_jobs = self.random.choice((0, 1, 2, 100))

    def delete_log(self):
        logs = {proc["UserLog"] for proc in self.queue() if self.checks.has_log(proc)}
        for path in self.pick("delete_log", sorted(logs)):
            self.checks.deleted_logs.add(path)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    # The end.

    def stop_faults(self):
        self.world.note("THE FAULTS STOP")
        self.world.fault_rate = 0
        for schedd in self.world.schedds.values():
            schedd.down, schedd.max_jobs = False, 100
        self.world.timer.sleep(FRESH_SECONDS)  # An old engine remembers for that long which schedds did not answer.

    def run_queue(self):
        """Let the jobs in the queues run. Those that somebody has held are released."""
        for proc in self.queue():
            if proc.state == "held" and proc["HoldReasonCode"] == HOLD_REASON_USER:
                proc.release()
            self.start()
            self.finish()

    def land_all(self):
        while self.world.late_writes or any(schedd.late for schedd in self.world.schedds.values()):
            self.land_late(1)

    def check_queues(self, sweep, orderly=False):
        """No recorded proc may be left. Others may be, unless all was `orderly`, until a sweep or their own expiry."""
        timer = self.world.timer
        self.land_all()
        self.start()
        timer.sleep(2)
        left = [proc for proc in self.queue() if orderly or proc in self.checks.procs.values()]
        require(not left, "job left behind", "{} are still in the queue", left)
        if self.queue():
            if self.random.random() < 0.5:
                self.event("final sweep", sweep())
            else:
                for _ in range(2):  # The first pass may only hold a job.
                    timer.sleep(barrier.LIFETIME + 1)
            timer.sleep(2)
            require(not self.queue(), "job left behind", "{} outlast a sweep or their barrier", self.queue())
