"""What must stay true. The checks see each write to the ledger, each start of a job and each answer to a caller."""

import contextlib
from collections import defaultdict

from pulsar_like.htcondor import (
    CANCELLED,
    FAILURE_FILES,
    FAILURE_REMOVED,
    FAILURE_SUBMIT,
    HELD,
    HOLD_REASON_SPOOLING,
    LOST,
    QUEUED,
    RUNNING,
    MemoryLedger,
)
from pulsar_like.htcondor.submitfile import barrier


class Violation(AssertionError):
    """The engine has broken a promise. `rule` says which."""

    def __init__(self, rule, detail):
        super().__init__(f"{rule}: {detail}")
        self.rule = rule


def require(condition, rule, detail, *values):
    if not condition:
        raise Violation(rule, detail.format(*values))


def row_of(job_id):
    """A durable job's row has a new id for each update or retry, and the ids differ only after a dash."""
    return job_id.partition("-")[0]


class CheckedLedger(MemoryLedger):
    """The ledger behind those of all processes."""

    def __init__(self, checks):
        super().__init__()
        self._checks = checks

    def write(self, changes):
        before = self.read([old.job_id for old, _ in changes])
        made = super().write(changes)
        with self._checks.noting():
            for attempt in self.read([old.job_id for old, _ in changes]).values():
                if attempt is not before.get(attempt.job_id):
                    self._checks.written(attempt)
        return made


class Checks:
    """An attempt is known here by its row and its number."""

    #: Whether a removal that is no longer owed has to have been made. It may instead have moved to another ledger.
    settled_means_gone = True

    def __init__(self, schedds):
        self._schedds = schedds
        #: The proc that is recorded for each attempt, and each attempt's outcome.
        self.procs, self.outcomes = {}, {}
        self._numbers = {}
        #: For each proc, the failures and states that would be true to report, with exit code and signal.
        self._truths = defaultdict(set)
        self._finished = set()
        #: For each job and each call that cancels it, the procs that had finished by then.
        self._cancels = defaultdict(list)
        #: The states that each proc has gone through, without those before the one that was recorded last.
        self._states = defaultdict(lambda: [QUEUED])
        self.deleted_logs = set()
        #: The first violation. It is kept because the engine may catch what is raised inside one of its calls.
        self.violation = None

    @contextlib.contextmanager
    def noting(self):
        try:
            yield
        except Violation as violation:
            self.violation = self.violation or violation

    def written(self, attempt):
        job_id, status = row_of(attempt.job_id), attempt.status
        key, self._numbers[job_id] = (job_id, status.attempt), status.attempt
        # A cancel of an interrupted attempt makes a next one, which was never sent and still has that one's cluster.
        is_inherited = status.state == CANCELLED and not status.external_id and any(attempt.earlier[-1:])
        if attempt.cluster is not None and not (is_inherited and attempt.earlier[-1].interrupted):
            external_id = f"{attempt.cluster}.{attempt.proc}"
            proc = next(job for job in self._schedds[attempt.schedd].jobs if job.external_id == external_id)
            require(proc.job_id == attempt.job_id, "wrong id", "{} is recorded for {}", proc, attempt.job_id)
            require(self.procs.setdefault(key, proc) is proc, "id changed", "{} had {}", key, self.procs[key])
            if not proc.ended:
                rivals = [other for other in self.procs.values() if row_of(other.job_id) == job_id and not other.ended]
                require(rivals == [proc], "two attempts at once", "{} can all run", rivals)
        require(attempt.cluster is not None or key not in self.procs, "id changed", "{} has lost its id", key)
        stored = {each.attempt: each for each in (*attempt.earlier, status) if each.final}
        for (other, number), outcome in self.outcomes.items():
            if other == job_id:
                rule = "final state changed" if number in (*stored, status.attempt) else "attempt lost"
                require(stored.get(number) == outcome, rule, "{} is now {}", outcome, stored.get(number))
        if status.final and key not in self.outcomes:
            self.outcomes[key] = status
            self._is_true(job_id, status, self.procs.get(key))
        if not status.final and key in self.procs:
            self._is_not_older(status, self.procs[key])
        if attempt.settled and key in self.procs and self.settled_means_gone:
            require(self.procs[key].ended, "job left behind", "{} is on record as gone", self.procs[key])

    def observe(self):
        """Note the state of each proc. This has to be called whenever one may have changed."""
        for proc in self.procs.values():
            held = proc.state == "held" and not proc[barrier.ON_BARRIER_HOLD]
            state = HELD if held and proc["HoldReasonCode"] != HOLD_REASON_SPOOLING else QUEUED
            state = RUNNING if proc.state == "running" else state
            if not proc.ended and self._states[proc][-1] != state:
                self._states[proc].append(state)

    def _is_not_older(self, status, proc):
        self.observe()
        states = self._states[proc]
        if status.state in states:
            del states[: states.index(status.state)]
        else:  # A spooled job that has ended counts as running or held until its output is fetched.
            fetching = proc.state == "completed" and proc["StageInFinish"]
            require(fetching, "state stepped back", "{} is recorded as {} after {}", proc, status, states)

    def _is_true(self, job_id, status, proc):
        if status.state == CANCELLED:
            true = any(proc not in finished or not self.has_log(proc) for finished in self._cancels[job_id])
        elif status.failure == FAILURE_FILES:  # The schedd keeps a spooled job's output only for so long.
            discarded = not any(proc in schedd.queue for schedd in self._schedds.values())
            true = proc in self._finished and discarded and proc["StageInFinish"] and not proc["StageOutFinish"]
        elif status.failure == FAILURE_SUBMIT:
            true = proc is None or not proc["NumJobStarts"]
        else:
            true = (status.failure or status.state, status.exit_code, status.signal) in self._truths[proc]
        require(true, "untrue outcome", "{}, with the history {}, is reported as {}", proc, self._truths[proc], status)

    def attempt_numbers(self):
        return dict(self._numbers)

    def has_log(self, proc):
        return proc["UserLog"] is not None and proc["UserLog"] not in self.deleted_logs

    def started(self, proc):
        """A proc has started. That HTCondor starts the same proc again after an eviction is no second start."""
        # An attempt has one recorded proc for good, so an attempt that starts twice fails this first check.
        keys = [key for key, recorded in self.procs.items() if recorded is proc]
        require(keys, "unrecorded start", "{} has started, and no attempt has its id", proc)
        outcome = self.outcomes.get(keys[0])
        require(not outcome or outcome.failure != FAILURE_SUBMIT, "untrue outcome", "{} starts after {}", proc, outcome)

    def finished(self, proc, outcome, exit_code, signal):
        self._truths[proc] = {truth for truth in self._truths[proc] if truth[0] != FAILURE_REMOVED}
        self._truths[proc].add((outcome, exit_code, signal))
        self._finished.add(proc)

    def disturbed(self, proc, failure):
        """The pool has held or removed a proc."""
        self._truths[proc].add((failure, None, None))

    def cancelling(self, job_ids):
        """A cancel is about to be asked for. A job whose log already shows its end has to keep its own outcome."""
        for job_id in job_ids:
            self._cancels[job_id].append(set(self._finished))

    def ask(self, call, seen):
        """Make a call that returns statuses, and check them. `seen` has the attempts whose end the caller has heard."""
        before = self.attempt_numbers()
        statuses = call() or {}
        for job_id, status in statuses.items():
            key = (job_id, status.attempt)
            if status.final:
                require(status.attempt >= before.get(job_id, 1), "old outcome", "{} is reported as {}", job_id, status)
                require(self.outcomes.get(key) == status, "unrecorded outcome", "{} is reported as {}", job_id, status)
                seen.add(key)
            elif status.state != LOST:
                require(key not in seen, "final state changed", "{} is reported as {} after its end", job_id, status)
        return statuses
