"""A host uses ScriptEngine on real file ledgers: it starts, polls and cancels scripts, and reruns those that ended."""

import contextlib
import functools
import os
import shutil
import types

from pulsar_like.htcondor import COMPLETE, FileLedger, ScheddError, StoreError
from pulsar_like.htcondor.embed.scripts import Script, ScriptEngine

from .checks import Checks, Violation, require
from .schedule import PAUSES, Schedule

OPERATIONS = ("start script", "poll", "poll", "cancel script", "cancel script", "cancel script", "rerun", "renew")


class ScriptChecks(Checks):
    settled_means_gone = False

    def begin_anew(self, job_id):
        """The host has deleted a job's directory, so its attempts are numbered from 1 again."""
        former = f"{job_id} before {len(self.outcomes)}"
        for table in (self.procs, self.outcomes):
            table.update({(former, key[1]): table.pop(key) for key in list(table) if key[0] == job_id})
        self._cancels.pop(job_id, None)


class ScriptsSchedule(Schedule):
    checks_class = ScriptChecks
    most_spawned = 3

    def __init__(self, seed, directory):
        super().__init__(seed, directory)
        rng = self.random
        self.world.store_faults = [fault for fault in self.world.store_faults if fault != "made late"]
        self.thread_share = rng.choice((0, 0.5, 1))
        self.settings.update(outage_grace=rng.choice((0, 70, "never", "never")), skip_filechecks=True)
        self.scripts = [self.make_directory(f"j{number}") for number in range(rng.randint(1, 2))]
        #: The ids of the jobs whose start has returned, and of those whose end it has been told.
        self.started, self.ended = set(), set()
        #: The id of the job of each call that is under way.
        self.in_use = []
        self.world.note("settings", self.settings)

    def make_directory(self, job_id):
        directory = os.path.join(self.directory, job_id)
        os.mkdir(directory)
        files = (os.path.join(directory, name) for name in ("out", "err", "log", "exit_code"))
        return Script(job_id, directory, "/bin/true", *files)

    def replacements(self):
        world, real_read, real_write = self.world, FileLedger.read, FileLedger.write

        def read(ledger, job_ids):
            return world.read(("  read", list(job_ids)), lambda: real_read(ledger, job_ids), StoreError)

        def checked_write(ledger, changes):
            made = real_write(ledger, changes)
            if ledger.root == self.root:  # The others hold detached removals.
                with self.checks.noting():
                    for attempt in real_read(ledger, [old.job_id for old, _ in changes]).values():
                        self.checks.written(attempt)
            return made

        def write(ledger, changes):
            description = ("  write" if ledger.root == self.root else "  write removal", [new for _, new in changes])
            return world.write(description, functools.partial(checked_write, ledger), list(changes), StoreError)

        return [*super().replacements(), (FileLedger, "read", read), (FileLedger, "write", write)]

    @property
    def root(self):
        return os.path.join(self.directory, "removals")

    def new_process(self):
        return types.SimpleNamespace(engine=None)

    def program(self, host):
        engine = host.engine or ScriptEngine(self.root, self.settings)
        host.engine = engine = host.engine or engine  # Another thread may have been faster.
        for _ in range(self.random.randint(1, 5)):
            script = self.random.choice(self.scripts)
            operation = self.choose_operation(script.job_id)
            self.in_use.append(script.job_id)
            try:
                call = functools.partial(self.operate, engine, operation, script)
                self.attempt(operation, script.job_id, call, (ScheddError, StoreError))
            finally:
                self.in_use.remove(script.job_id)
            self.world.timer.sleep(self.random.choice((0, 0, 6, 200)))

    def choose_operation(self, job_id):
        if job_id not in self.started:
            return "start script" if self.random.random() < 0.9 else "cancel script"
        return "rerun" if job_id in self.ended and self.random.random() < 0.7 else self.random.choice(OPERATIONS)

    def operate(self, engine, operation, script):
        job_id = script.job_id
        if operation == "cancel script":
            self.checks.cancelling([job_id])
            with self.short_outage() if self.random.random() < 0.5 else contextlib.nullcontext():
                engine.cancel(script)
            return self.has_ended(job_id)
        if operation == "rerun" and job_id in self.ended and self.in_use.count(job_id) == 1:
            self.event("delete directory", job_id)
            self.ended.discard(job_id)
            self.started.discard(job_id)
            self.checks.begin_anew(job_id)
            shutil.rmtree(script.directory)
            self.make_directory(job_id)
            operation = "start script"
        if operation == "renew" and (outcome := engine.outcome(script)) and self.in_use.count(job_id) == 1:
            self.ended.discard(job_id)
            return engine.renew(script, outcome) and engine.start(script, {})
        if operation == "start script" or engine.unsent(script):
            status = engine.start(script, {})
            self.started.add(job_id)
            return status
        return self.poll(engine, script)

    @contextlib.contextmanager
    def short_outage(self):
        schedd = self.random.choice(list(self.world.schedds.values()))
        self.event("short outage")
        schedd.down = True
        try:
            yield
        finally:
            schedd.down = False

    def has_ended(self, job_id):
        """A host takes an end for the last word only if it has no other call on that job under way."""
        if self.in_use.count(job_id) <= 1:
            self.ended.add(job_id)

    def poll(self, engine, script):
        status = engine.poll([script]).get(script.job_id)
        if status and status.final:
            self.has_ended(script.job_id)
            if status.state == COMPLETE:
                proc = self.checks.procs[script.job_id, status.attempt]
                true = proc["ExitCode"] == status.exit_code
                require(true, "untrue outcome", "{} is reported as {}", proc, status)
        return status

    def end_program(self, proc):
        ending = _, exit_code, _ = super().end_program(proc)
        if exit_code is not None:
            with contextlib.suppress(FileNotFoundError), open(f"{proc['Iwd']}/exit_code", "w") as file:
                file.write(str(exit_code))
        return ending

    def recover(self):
        """The host restarts, and has to bring every script to its end."""
        self.stop_faults()
        engine = ScriptEngine(self.root, self.settings)
        for pause in PAUSES:
            self.land_late(0.5)
            for script in self.scripts:
                if engine.unsent(script) or not engine.knows(script):
                    engine.start(script, {})
            statuses = [self.poll(engine, script) for script in self.scripts]
            if all(status and status.final for status in statuses):
                break
            self.run_queue()
            self.world.timer.sleep(pause)
        else:
            raise Violation("job lost", f"these never end: {statuses}")
        engine.drain()
        self.check_queues(engine.sweep)
