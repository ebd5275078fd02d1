"""Clients of one store submit, update, retry, cancel and forget the jobs of a short pipeline, with callbacks."""

import contextlib
import functools
import os
import types

from pulsar_like import Client, JobExists, JobNotFinished, JobSpec, NoSuchJob
from pulsar_like.htcondor import COMPLETE, ConfigurationError, PulsarLikeError, ScheddError, StoreUnavailable
from pulsar_like.jobs import closing, leases
from pulsar_like.jobs.followed import FollowedJob
from pulsar_like.jobs.loop import Loop
from pulsar_like.managers.config import load_config
from pulsar_like.stores import JobRecord

from .checks import Violation, require
from .job_checks import JobChecks
from .schedule import ENDINGS, PAUSES, Schedule
from .store import FaultyStore, empty_database
from .world import Caller, current_caller

OPERATIONS = (
    "submit",
    "update",
    "update",
    "wait",
    "results",
    "retry",
    "retry",
    "cancel",
    "cancel",
    "forget",
    "reconcile",
)
OUTAGES = (ScheddError, StoreUnavailable, TimeoutError)
#: This only saves time.
_decode_once = functools.lru_cache(100)(JobRecord.decode)
_REFUSALS = (JobExists, JobNotFinished, NoSuchJob)


class CallbackFailed(Exception):
    pass


class ClientsSchedule(Schedule):
    """Each process has one caller, which opens a Client with the real manager on the real store."""

    checks_class = JobChecks
    most_schedds, most_spawned, most_at_once = 2, 3, 4

    def __init__(self, seed, directory):
        super().__init__(seed, directory)
        self.db, self.thread_share = empty_database(), 0
        self.world.read_share = 0.2  # A client reads far more often than an engine does.
        #: The chance that a step of a client's loop runs beside it, as it does with real threads.
        self.worker_share = self.random.choice((0, 0.5, 1))
        self.events += ["pass_moment"] * len(self.events)
        #: Whether the processes are on different machines, so that only its silence tells that one has died.
        self.are_apart = self.random.random() < 0.3
        self.settings.update(type="queued_htcondor", outage_grace=self.random.choice((0, 1)), skip_filechecks=True)

    def replacements(self):
        return [
            *super().replacements(),
            (leases, "this_process", lambda: getattr(current_caller(), "name", "last")),
            (leases, "is_alive", self.is_alive),
            (JobRecord, "decode", _decode_once),
            (Loop, "_on_worker", self.on_worker),
            (closing, "close_at_exit", lambda loop: None),
            # The loop has sets of these, whose order must not depend on addresses in memory.
            (FollowedJob, "__hash__", lambda job: int(job.record.uid, 16)),
        ]

    def is_alive(self, name):
        if self.are_apart:
            return None
        return name == "last" or any(c.name.partition(".")[0] == name and not c.dead for c in self.callers)

    def on_worker(self, _, call):
        caller = current_caller()
        if caller and not caller.killed and self.random.random() < self.worker_share:
            worker = Caller(f"{caller.name}.w", caller.process, lambda _: call())
            worker.parent = caller.parent
            self.callers.append(worker)
        else:
            call()

    def pass_moment(self):
        """Nothing happens, so that the other events are as rare in one operation as they are for an engine."""

    def new_process(self):
        return types.SimpleNamespace()

    @functools.cached_property
    def config(self):
        return load_config({"manager": self.settings})

    def open_client(self, **options):
        store = FaultyStore(self.world, self.db, self.checks, patience=self.random.choice((0, 1, 1)))
        return Client(self.config, store=store, home=os.path.join(self.directory, "home"), **options)

    def submit(self, client, name, work, **options):
        self.checks.asked.setdefault(name, []).append([list(spec.command) for spec in work])
        return client.submit(work, name=name, **options)

    def wait_for_all(self, client, names):
        """With no more faults, the jobs have to end. Return their reports."""
        # A hold's grace can use up most of PAUSES, and then `max_in_flight=1` still takes a round for each row.
        for pause in (*PAUSES, *[6] * 12):
            reports = {}
            for name in names:
                with contextlib.suppress(TimeoutError):
                    reports[name] = client.job(name).wait(timeout=0.01)
            if len(reports) == len(names):
                return reports
            self.run_queue()
            self.world.timer.sleep(pause)
        return None


class JobsSchedule(ClientsSchedule):
    def __init__(self, seed, directory):
        super().__init__(seed, directory)
        rng = self.random
        self.settings.update(should_transfer_files="NO")
        self.names = ["first", "second", "third"][: rng.choice((1, 1, 2, 2, 3))]
        self.operations = ["update", *self.some(OPERATIONS, 0.7)]
        self.has_labels, self.calls_back = rng.random() < 0.7, rng.random() < 0.5
        self.options = {"max_in_flight": rng.choice((None, None, 1)), "batch_size": rng.choice((1, 1000))}
        self.options["keep_going"] = rng.random() < 0.8
        #: What was last asked for under each name: the argument of each row, by its label.
        self.sheets = {name: dict.fromkeys("xyz"[: rng.randint(1, 2)], 0) for name in self.names}
        self.delivered = set()
        self.world.note("settings", self.settings, self.options, "apart" if self.are_apart else "")

    def play(self):
        """Most schedules begin with the jobs on record, and some of those with a stage that has run."""
        if self.random.random() < 0.7:
            fault_rate, self.world.fault_rate = self.world.fault_rate, 0
            client = self.open_client(on_outcome=self.on_outcome if self.calls_back else None, recover=False)
            for name in self.names:
                self.operate(client, "submit", name)
            for name in self.names[: self.random.randint(0, 2)]:
                with contextlib.suppress(TimeoutError):
                    client.job(name).wait_submitted(timeout=0.01)
                self.run_queue()
            client.close(wait=False)
            self.world.fault_rate = fault_rate
        super().play()

    def end_program(self, proc):
        return ENDINGS[0] if self.random.random() < 0.6 else super().end_program(proc)

    def logged(self, level, message, arguments, exc_info=None, **_):
        if not message.startswith("The callback failed"):
            super().logged(level, message, arguments, exc_info)

    def on_outcome(self, result):
        def take():
            if self.world.fault(("callback fails",), share=2):
                raise CallbackFailed
            self.delivered.add((os.path.dirname(result.stdout), _number(result), result.attempt, result.state))

        self.world.call(("  callback", result.job, result.index, result), take)

    def program(self, process):
        self.attempt("open", "", functools.partial(self.use_client, process), OUTAGES)

    def use_client(self, process):
        rng = self.random

        def on_outcome(result):
            self.on_outcome(result)
            if result.state != COMPLETE and rng.random() < 0.3:
                with contextlib.suppress(PulsarLikeError):
                    self.event("callback retries", client.job(result.job).retry([result.index]))

        client = self.open_client(on_outcome=on_outcome if self.calls_back else None, recover=rng.random() < 0.7)
        for operation in rng.choices(self.operations, k=rng.randint(1, 3)):
            name = rng.choice(self.names)
            if missing := [name for name in self.names if name not in self.checks.records]:
                operation, name = "submit", missing[0]
            self.attempt(operation, name, functools.partial(self.operate, client, operation, name), OUTAGES + _REFUSALS)
            if rng.random() < 0.3:
                self.attempt("wait", name, functools.partial(self.operate, client, "wait", name), OUTAGES + _REFUSALS)
            self.world.timer.sleep(rng.choice((0, 0, 6, 200)))
        # Closing polls for as long as a job is held, a queue is full or the submitter is frozen.
        may_wait = {"fill_queue", "hold", "freeze"}.isdisjoint(self.events) and len(self.callers) == 1
        client.close(wait=may_wait and rng.random() < 0.5)

    def edit(self, sheet):
        label = self.random.choice("xyz")
        if label in sheet and len(sheet) > 1 and self.random.random() < 0.4:
            del sheet[label]
        else:
            sheet[label] = len(self.world.happened)

    def work(self, name):
        return [
            JobSpec(["/bin/echo", label, str(argument)], "/", label=label if self.has_labels else None)
            for label, argument in sorted(self.sheets[name].items())
        ]

    def operate(self, client, operation, name):
        rng = self.random
        if operation == "reconcile":
            return client.reconcile()
        if operation in ("submit", "update"):
            for _ in range(rng.choice((0, 1, 1, 2)) if operation == "update" else 0):
                self.edit(self.sheets[name])
            after = self.names[: self.names.index(name)][-1:] or None
            work = self.work(name)
            return self.submit(client, name, work, update=operation == "update", after=after, **self.options).changes
        job = client.job(name)
        if operation == "forget":
            return job.forget()
        indices = [rng.randrange(job.size)] if rng.random() < 0.4 else None
        try:
            if operation == "retry":
                return job.retry(indices, force=rng.random() < 0.4)
            if operation == "cancel":
                self.checks.cancelling_job(os.path.basename(job.directory))
                return self.checked(job.cancel(indices, timeout=1).subjobs)
            if operation == "results":
                return self.checked(list(job.results(indices, timeout=0.5)))
            report = job.wait(indices, timeout=0.5) if rng.random() < 0.7 else job.status(indices)
            return self.checked(report.subjobs)
        except ConfigurationError as error:
            if indices is None or not str(error).startswith((f"{name!r} has no subjob", "An update has dropped")):
                raise
            return error

    def checked(self, results):
        """An outcome that a caller is given has been recorded, unless it is of an attempt that was never sent."""
        for result in results:
            if result.final and result.external_id:
                row = f"{os.path.basename(os.path.dirname(result.stdout))}.{_number(result)}"
                outcome = self.checks.outcomes.get((row, result.attempt))
                same = outcome and (outcome.state, outcome.external_id) == (result.state, result.external_id)
                require(same, "unrecorded outcome", "{} is reported as {}", outcome, result)
        return results

    def recover(self):
        """One client has to bring every job to its end, deliver every outcome, and leave the queues empty."""
        self.stop_faults()
        self.land_all()
        self.world.timer.sleep(leases.SILENCE_SECONDS + 1)
        client = self.open_client(on_outcome=self.on_outcome if self.calls_back else None)
        reports = self.wait_for_all(client, client.names())
        if reports is None:
            raise Violation("job lost", f"these never end: {[client.job(name) for name in client.names()]}")
        for name, report in reports.items():
            self.checked(report.subjobs)
            before = [reports.get(parent) for parent in client.job(name).after]
            may_wait = any(parent is None or parent.state != COMPLETE for parent in before)
            require(may_wait or all(result.final for result in report.subjobs), "job lost", "{} waits", name)
        problems = client.reconcile().problems
        require(not problems, "unexpected error", "{}", problems)
        client.close()
        if self.calls_back:
            self.check_callbacks()
        self.check_queues(lambda: self.open_client().reconcile())

    def check_callbacks(self):
        for record in self.checks.records.values():
            for row in self.checks.rows_of(record):
                attempt = row.attempt()
                for status in (*attempt.earlier, attempt.status):
                    if status.final and not status.interrupted:
                        key = (record.directory, row.number, status.attempt, status.state)
                        require(key in self.delivered, "outcome not delivered", "{} of {}", status, row.key)


def _number(result):
    """Return the number that a row keeps through every update."""
    return int(os.path.basename(result.stdout).partition(".")[0])
