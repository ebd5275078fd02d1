"""One schedule: processes and the pool act at random while calls fail, then the faults stop and a recovery runs."""

import contextlib
import functools
import itertools
import logging
import os
import random
import shutil
import threading
import types
from collections import defaultdict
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
    Destination,
    Engine,
    JobSpec,
    ScheddError,
    StoreUnavailable,
)
from pulsar_like.htcondor.engine.placement import FRESH_SECONDS
from pulsar_like.htcondor.submitfile import barrier
from pulsar_like.htcondor.testing import FakeSchedd

from .checks import Checks, Violation, require
from .world import SCHEDD_FAULTS, STORE_FAULTS, Caller, FaultyClients, FaultyLedger, World, current_caller

MOST_SCHEDDS = 3
#: How a job can end: the state or failure that is then true, its exit code and its signal.
ENDINGS = ((COMPLETE, 0, None), (FAILURE_EXIT_CODE, 3, None), (FAILURE_KILLED, None, 11))
#: How a job can be held: the failure that is then true, the code and the subcode.
HOLDS = (
    (None, HOLD_REASON_USER, 0),
    (FAILURE_HOLD, HOLD_REASON_SYSTEM_POLICY, 0),
    (FAILURE_MEMORY, HOLD_REASON_OUT_OF_RESOURCES, 102),
)
OPERATIONS = ("launch", "launch", "status", "status", "kill", "retry", "recover", "abandon", "sweep", "drain")
USUAL_EVENTS = ("start", "start", "start", "finish", "finish", "pass_time", "land_late", "spawn", "spawn")
RARE_EVENTS = (
    *("crash", "freeze", "evict", "hold", "remove", "release_all", "expire_barrier", "toggle_outage", "fill_queue"),
    *("delete_log", "replace_requirements"),
)
_LOSES_AN_ANSWER = {"crash", "toggle_outage", "not read", "failed operation", *SCHEDD_FAULTS, *STORE_FAULTS}
_MOST_STEPS = 20_000
#: The monitor tells its callers apart by their thread ids.
THREADING = types.SimpleNamespace(**{**vars(threading), "get_ident": lambda: id(current_caller())})


def run(seed, directory):
    """Run one schedule with its logs in an empty directory, and return its World. A Violation carries the trace."""
    tags = itertools.count(1)
    schedule = Schedule(seed, str(directory))
    with (
        mock.patch("os.urandom", lambda size: next(tags).to_bytes(size, "big")),
        mock.patch("pulsar_like.htcondor.engine.monitor.threading", THREADING),
        mock.patch.object(logging.Logger, "_log", schedule.logged),
    ):
        try:
            schedule.run()
        except Exception as error:
            violation = schedule.checks.violation or error
            rule = violation.rule if isinstance(violation, Violation) else "unexpected error"
            raise Violation(rule, f"seed {seed}\n{schedule.world.trace()}\n{violation!r}") from error
        finally:
            for caller in schedule.callers:
                caller.kill()
            for entry in os.scandir(directory):
                (shutil.rmtree if entry.is_dir() else os.unlink)(entry)
    return schedule.world


class Schedule:
    def __init__(self, seed, directory):
        self.random = rng = random.Random(seed)
        self.world = world = World(rng)
        self.directory = directory
        #: Every fifth schedule begins with threads that launch a job each through one engine.
        self.begins_with_threads = seed % 5 == 2
        names = ["a", "b", "c"][: rng.randint(1, MOST_SCHEDDS)]
        for name in names:
            world.schedds[name] = FakeSchedd(name, world.timer)
            world.schedds[name].linger = rng.choice((0, 0, 1))
        self.checks = Checks(world.schedds)
        self.callers, self.spawned = [], 0
        #: The engines whose callers have ended without shutting them down.
        self.survivors = []
        #: For each engine, the attempts that it has promised to send in the background.
        self.deferred = defaultdict(set)

        # Each schedule has a few kinds of trouble, since with all of them at once few jobs would get far.
        world.fault_rate = rng.choice((0, 0.03, 0.1, 0.3))
        world.schedd_faults, world.store_faults = self.some(SCHEDD_FAULTS), self.some(STORE_FAULTS)
        self.thread_share = rng.choice((0, 0, 0.5))
        self.events = [*USUAL_EVENTS, *self.some(RARE_EVENTS, 0.35)]
        self.operations = ["launch", *self.some(OPERATIONS, 0.7)]
        settings = {"htcondor_schedd": names if names[1:] else names[0], "htcondor_config": os.devnull}
        settings.update(outage_grace=rng.choice((0, 1, 70, "never")), spool=rng.random() < 0.1, skip_filechecks=True)
        self.destination = Destination(settings)
        log = os.path.join(directory, "shared.log") if rng.random() < 0.2 else None
        self.specs = {
            f"j{number}": JobSpec([rng.choice(("/bin/true", "/bin/true", "/bin/echo")), str(number)], "/", log=log)
            for number in range(4 if self.begins_with_threads else rng.randint(1, 4))
        }
        world.note("settings", settings, "log", log, "jobs", list(self.specs))

    def some(self, choices, share=0.5):
        return [choice for choice in choices if self.random.random() < share]

    def logged(self, level, message, arguments, exc_info=None, **_):
        """Put the engine's warnings into the trace. It catches a bug in its background work, and only logs that."""
        self.world.note("  logs", message % arguments if arguments else message)
        if exc_info:
            self.checks.violation = self.checks.violation or Violation("unexpected error", repr(exc_info))

    def new_engine(self):
        ledger = FaultyLedger(self.world, self.checks, patience=self.random.choice((0, 1, 1)))
        clients = FaultyClients(self.world)
        return Engine(ledger, self.destination, log_directory=self.directory, clients=clients, timer=self.world.timer)

    def run(self):
        rng, timer = self.random, self.world.timer
        if self.begins_with_threads:
            self.spawn_threads()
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
        self.recover()
        if self.checks.violation:
            raise self.checks.violation

    # What a caller does.

    def program(self, engine, first_jobs=None):
        seen = set()
        first = "launch" if first_jobs or self.spawned < 3 or self.random.random() < 0.5 else "recover"
        for operation in (first, *self.random.choices(self.operations, k=self.random.randint(0, 4))):
            job_ids, first_jobs = first_jobs or self.some(self.specs, 0.75) or list(self.specs), None
            self.world.note(operation.upper(), job_ids)
            try:
                statuses = self.checks.ask(functools.partial(self.operate, engine, operation, job_ids), seen)
            except (ScheddError, StoreUnavailable) as error:
                self.world.note(operation.upper(), "raises", error)
                self.world.happened.append("failed operation")
            else:
                self.world.note(operation.upper(), "returns", statuses)
            self.world.timer.sleep(self.random.choice((0, 0, 6, 200)))
        if self.callers_of(engine) == [current_caller()]:
            if self.random.random() < 0.5:
                self.survivors.append(engine)
            else:
                current_caller().engine = None  # No new thread may take it up.
                engine.shutdown(1)

    def callers_of(self, engine):
        return [caller for caller in self.callers if caller.engine is engine and not caller.dead]

    def operate(self, engine, operation, job_ids):
        if operation == "retry":
            outcomes = {job_id: status for job_id, status in engine.status(job_ids).items() if status.final}
            job_ids = engine.reopen(outcomes)
        if operation in ("launch", "retry"):
            jobs = {job_id: self.specs[job_id] for job_id in job_ids}
            if self.destination["outage_grace"] != "never" or self.random.random() < 0.2:
                return engine.launch(jobs, self.random.random() < 0.8)
            self.event("launch_later")
            attempts = self.checks.attempt_numbers()
            statuses = engine.launch_later(jobs)
            self.deferred[engine].update((job_id, attempts.get(job_id, 1)) for job_id in jobs)
            return statuses
        if operation == "kill":
            job_ids = job_ids[:2]
            self.checks.cancelling(job_ids)
            return engine.kill(job_ids)
        if operation == "status":
            return engine.status(job_ids)
        if operation == "recover":
            return engine.recover()
        if operation == "abandon":
            return engine.abandon(job_ids, "Given up.")
        if operation == "sweep":
            engine.sweep()
        else:
            engine.drain(2)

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

    def spawn_threads(self):
        engine = self.new_engine()
        for job_id in self.specs:
            self.callers.append(Caller(f"p0.{job_id}", engine, functools.partial(self.program, first_jobs=[job_id])))

    def spawn(self):
        if self.spawned < 5 and len(self.callers) < 3 + 2 * self.begins_with_threads:
            self.spawned += 1
            running = [caller for caller in self.callers if caller.engine and not caller.dead]
            if running and self.random.random() < self.thread_share:
                other = self.random.choice(running)
                name, engine = f"{other.name[:2]}.{self.spawned}", other.engine
            else:
                name, engine = f"p{self.spawned}", self.new_engine()
            self.callers.append(Caller(name, engine, self.program))

    def crash(self):
        for victim in self.pick("crash", self.callers):
            for caller in self.callers_of(victim.engine):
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
            changes = self.world.late_writes.pop(self.random.randrange(len(self.world.late_writes)))
            self.event("late write", [new for _, new in changes], "->", self.checks.write(changes))

    def start(self):
        for proc in self.pick("start", [proc for proc in self.queue() if proc.can_start]):
            self.checks.observe()
            proc.start()
            self.checks.observe()
            if proc.state == "running":
                self.checks.started(proc)

    def finish(self):
        for proc in self.pick_proc("finish", "running"):
            outcome, exit_code, signal = self.random.choice(ENDINGS)
            proc.finish(exit_code, signal)
            self.checks.finished(proc, outcome, exit_code, signal)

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

    def recover(self):
        """With no more faults, one engine has to bring every job to its true end and leave the queues empty."""
        world, checks = self.world, self.checks
        # A process that lives to the end and gets every answer cleans up after itself.
        orderly = _LOSES_AN_ANSWER.isdisjoint(world.happened)
        world.note("THE FAULTS STOP")
        world.fault_rate = 0
        for schedd in world.schedds.values():
            schedd.down, schedd.max_jobs = False, 100
        world.timer.sleep(FRESH_SECONDS)  # An old engine remembers for that long which schedds did not answer.
        engine = self.survivors[-1] if self.survivors else self.new_engine()
        job_ids, seen = list(self.specs), set()

        if self.deferred[engine]:
            for _ in range(2):  # The first round may find that it has to wait.
                world.timer.sleep(60)
                engine.status(job_ids)
            for job_id, attempt in checks.read(job_ids).items():
                promised = (job_id, attempt.status.attempt) in self.deferred[engine]
                require(not (promised and attempt.unrecorded), "job lost", "{} is never sent", job_id)

        accepted = [attempt for attempt in checks.read(job_ids).values() if self.is_accepted(attempt)]
        checks.ask(engine.recover, seen)
        for attempt in accepted:
            adopted = (attempt.job_id, attempt.status.attempt) in checks.procs
            require(adopted, "accepted job not adopted", "the schedd had {} under {}", attempt.job_id, attempt.tag)

        for pause in (1, 6, 6, 70, 200, 200, 700, 700, 4000, 4000):
            self.land_late(0.5)
            statuses = checks.ask(lambda: engine.status(job_ids), seen)
            engine.reopen({job_id: status for job_id, status in statuses.items() if status.interrupted})
            unsent = [job_id for job_id in job_ids if not self.is_sent(job_id)]
            engine.launch({job_id: self.specs[job_id] for job_id in unsent})
            if not unsent and all(status.final for status in statuses.values()):
                break
            for proc in self.queue():
                if proc.state == "held" and proc["HoldReasonCode"] == HOLD_REASON_USER:
                    proc.release()
                self.start()
                self.finish()
            world.timer.sleep(pause)
        else:
            raise Violation("job lost", f"these never end: {statuses}")

        engine.drain()
        require(not checks.unsettled(), "job left behind", "{} are not settled", checks.unsettled())
        while world.late_writes or any(schedd.late for schedd in world.schedds.values()):
            self.land_late(1)
        self.start()
        world.timer.sleep(2)
        left = [proc for proc in self.queue() if orderly or proc in checks.procs.values()]
        require(not left, "job left behind", "{} are still in the queue", left)
        if self.queue():
            if self.random.random() < 0.5:
                self.event("final sweep", engine.sweep())
            else:
                for _ in range(2):  # The first pass may only hold a job.
                    world.timer.sleep(barrier.LIFETIME + 1)
            world.timer.sleep(2)
            require(not self.queue(), "job left behind", "{} outlast a sweep or their barrier", self.queue())

    def is_sent(self, job_id):
        attempt = self.checks.read([job_id]).get(job_id)
        return attempt is not None and not attempt.unrecorded

    def is_accepted(self, attempt):
        """Whether the attempt has no id although its schedd has a job for it that could run."""
        if not attempt.unrecorded or not attempt.schedd or self.destination["spool"]:
            return False
        queue = self.world.schedds[attempt.schedd].queue
        return any((p.job_id, p[barrier.TAG_ATTRIBUTE], p.ended) == (attempt.job_id, attempt.tag, False) for p in queue)
