"""Callers use Engine on one ledger: they launch, cancel, retry and recover a few jobs."""

import functools
import os
from collections import defaultdict

from pulsar_like.htcondor import Destination, Engine, JobSpec, ScheddError, StoreUnavailable
from pulsar_like.htcondor.submitfile import barrier

from .checks import CheckedLedger, Violation, require
from .schedule import PAUSES, Schedule
from .world import SCHEDD_FAULTS, STORE_FAULTS, Caller, FaultyLedger, current_caller

OPERATIONS = ("launch", "launch", "status", "status", "kill", "retry", "recover", "abandon", "sweep", "drain")
_LOSES_AN_ANSWER = {"crash", "toggle_outage", "not read", "failed operation", *SCHEDD_FAULTS, *STORE_FAULTS}
_EXPECTED = (ScheddError, StoreUnavailable)


class EngineSchedule(Schedule):
    def __init__(self, seed, directory):
        super().__init__(seed, directory)
        rng, settings = self.random, self.settings
        self.ledger = CheckedLedger(self.checks)
        #: Every fifth schedule begins with threads that launch a job each through one engine.
        self.begins_with_threads = seed % 5 == 2
        self.most_at_once = 5 if self.begins_with_threads else 3
        #: The engines whose callers have ended without shutting them down.
        self.survivors = []
        #: For each engine, the attempts that it has promised to send in the background.
        self.deferred = defaultdict(set)
        self.operations = ["launch", *self.some(OPERATIONS, 0.7)]
        settings.update(outage_grace=rng.choice((0, 1, 70, "never")), spool=rng.random() < 0.1, skip_filechecks=True)
        self.destination = Destination(settings)
        log = os.path.join(directory, "shared.log") if rng.random() < 0.2 else None
        self.specs = {
            f"j{number}": JobSpec([rng.choice(("/bin/true", "/bin/true", "/bin/echo")), str(number)], "/", log=log)
            for number in range(4 if self.begins_with_threads else rng.randint(1, 4))
        }
        self.world.note("settings", settings, "log", log, "jobs", list(self.specs))

    def new_process(self):
        ledger = FaultyLedger(self.world, self.ledger, patience=self.random.choice((0, 1, 1)))
        return Engine(ledger, self.destination, log_directory=self.directory)

    def play(self):
        if self.begins_with_threads:
            engine = self.new_process()
            for job_id in self.specs:
                program = functools.partial(self.program, first_jobs=[job_id])
                self.callers.append(Caller(f"p0.{job_id}", engine, program))
        super().play()

    def program(self, engine, first_jobs=None):
        seen = set()
        first = "launch" if first_jobs or self.spawned < 3 or self.random.random() < 0.5 else "recover"
        for operation in (first, *self.random.choices(self.operations, k=self.random.randint(0, 4))):
            job_ids, first_jobs = first_jobs or self.some(self.specs, 0.75) or list(self.specs), None
            call = functools.partial(self.operate, engine, operation, job_ids)
            self.attempt(operation, job_ids, functools.partial(self.checks.ask, call, seen), _EXPECTED)
            self.world.timer.sleep(self.random.choice((0, 0, 6, 200)))
        if self.callers_of(engine) == [current_caller()]:
            if self.random.random() < 0.5:
                self.survivors.append(engine)
            else:
                current_caller().process = None  # No new thread may take it up.
                engine.shutdown(1)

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

    def recover(self):
        """With no more faults, one engine has to bring every job to its true end and leave the queues empty."""
        world, checks, ledger = self.world, self.checks, self.ledger
        # A process that lives to the end and gets every answer cleans up after itself.
        orderly = _LOSES_AN_ANSWER.isdisjoint(world.happened)
        self.stop_faults()
        engine = self.survivors[-1] if self.survivors else self.new_process()
        job_ids, seen = list(self.specs), set()

        if self.deferred[engine]:
            for _ in range(2):  # The first round may find that it has to wait.
                world.timer.sleep(60)
                engine.status(job_ids)
            for job_id, attempt in ledger.read(job_ids).items():
                promised = (job_id, attempt.status.attempt) in self.deferred[engine]
                require(not (promised and attempt.unrecorded), "job lost", "{} is never sent", job_id)

        accepted = [attempt for attempt in ledger.read(job_ids).values() if self.is_accepted(attempt)]
        checks.ask(engine.recover, seen)
        for attempt in accepted:
            adopted = (attempt.job_id, attempt.status.attempt) in checks.procs
            require(adopted, "accepted job not adopted", "the schedd had {} under {}", attempt.job_id, attempt.tag)

        for pause in PAUSES:
            self.land_late(0.5)
            statuses = checks.ask(lambda: engine.status(job_ids), seen)
            engine.reopen({job_id: status for job_id, status in statuses.items() if status.interrupted})
            unsent = [job_id for job_id in job_ids if not self.is_sent(job_id)]
            engine.launch({job_id: self.specs[job_id] for job_id in unsent})
            if not unsent and all(status.final for status in statuses.values()):
                break
            self.run_queue()
            world.timer.sleep(pause)
        else:
            raise Violation("job lost", f"these never end: {statuses}")

        engine.drain()
        require(not ledger.unsettled(), "job left behind", "{} are not settled", ledger.unsettled())
        self.check_queues(engine.sweep, orderly)

    def is_sent(self, job_id):
        attempt = self.ledger.read([job_id]).get(job_id)
        return attempt is not None and not attempt.unrecorded

    def is_accepted(self, attempt):
        """Whether the attempt has no id although its schedd has a job for it that could run."""
        if not attempt.unrecorded or not attempt.schedd or self.destination["spool"]:
            return False
        queue = self.world.schedds[attempt.schedd].queue
        return any((p.job_id, p[barrier.TAG_ATTRIBUTE], p.ended) == (attempt.job_id, attempt.tag, False) for p in queue)
