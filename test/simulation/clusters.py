"""An application whose job is a whole cluster uses Clusters. It submits some jobs itself, with no start barrier."""

import functools

from pulsar_like.htcondor import (
    CANCELLED,
    FAILED,
    FAILURE_SUBMIT,
    Attempt,
    Destination,
    JobSpec,
    JobStatus,
    ScheddError,
    StoreUnavailable,
    SubmitRejected,
)
from pulsar_like.htcondor.embed.clusters import Clusters
from pulsar_like.htcondor.ledger.base import load, update
from pulsar_like.htcondor.submitfile import barrier

from .checks import CheckedLedger, Checks, require
from .schedule import RARE_EVENTS, Schedule
from .world import FaultyClient, FaultyLedger

OPERATIONS = ("submit cluster", "submit cluster", "resolve", "give up", "cancel cluster", "find procs", "sweep")
_GIVEN_UP = JobStatus(FAILED, FAILURE_SUBMIT, message="Given up.")
_SIZE = 2
_OWN_DESCRIPTION = 'executable = /bin/true\nMy.Tag = "{}"\nMy.Number = $(ProcId)\nMy.IsOwn = true\nqueue {}\n'


class ClusterChecks(Checks):
    def __init__(self, schedds):
        super().__init__(schedds)
        #: The schedd and the cluster that are recorded for each job.
        self.clusters = {}

    def procs_at(self, place):
        schedd, cluster = place
        return [proc for proc in self._schedds[schedd].jobs if proc["ClusterId"] == cluster]

    def recorded_procs(self, job_id):
        return self.procs_at(self.clusters[job_id]) if job_id in self.clusters else []

    def written(self, attempt):
        job_id, place = attempt.job_id, (attempt.schedd, attempt.cluster)
        if attempt.cluster is not None or job_id in self.clusters:
            require(self.clusters.setdefault(job_id, place) == place, "id changed", "{} is now {}", job_id, place)
            tags = [proc["Tag"] for proc in self.procs_at(place)]
            require(tags == [job_id] * _SIZE, "wrong id", "{} is recorded for {}", place, job_id)
        if attempt.status.final:
            state = self.outcomes.setdefault(job_id, attempt.status.state)
            require(state == attempt.status.state, "final state changed", "{} was {}", attempt, state)

    def started(self, proc):
        recorded = proc["IsOwn"] or proc in self.recorded_procs(proc["Tag"])
        require(recorded, "unrecorded start", "{} has started, and its job does not have its id", proc)


class ClustersSchedule(Schedule):
    checks_class = ClusterChecks
    # Clusters leaves a proc's ad to the application, which reads no log.
    rare_events = tuple(event for event in RARE_EVENTS if event != "delete_log")

    def __init__(self, seed, directory):
        super().__init__(seed, directory)
        rng = self.random
        self.settings.update(outage_grace=rng.choice((0, 1, 70)), skip_filechecks=True)
        self.destination, self.ledger = Destination(self.settings), CheckedLedger(self.checks)
        self.job_ids = [f"j{number}" for number in range(rng.randint(1, 2))]
        #: The jobs that the application submits itself.
        self.own = self.some(self.job_ids, 0.4)
        now = self.world.timer.now()
        self.ledger.write([(Attempt(job_id), Attempt(job_id, 1, tag=job_id, began=now)) for job_id in self.job_ids])
        self.world.note("settings", self.settings, "own", self.own)

    def new_process(self):
        ledger = FaultyLedger(self.world, self.ledger, patience=self.random.choice((0, 1, 1)))
        return Clusters(ledger, self.destination, tag="Tag", number="Number", report=self.world.note), ledger

    def program(self, process):
        first = "submit cluster" if self.spawned < 3 else "resolve"
        for operation in (first, *self.random.choices(OPERATIONS, k=self.random.randint(0, 3))):
            job_id = self.random.choice(self.job_ids)
            call = functools.partial(self.operate, *process, operation, job_id)
            self.attempt(operation, job_id, call, (ScheddError, StoreUnavailable, SubmitRejected))
            self.world.timer.sleep(self.random.choice((0, 0, 6, 200)))

    def operate(self, clusters, ledger, operation, job_id):
        if operation == "sweep":
            return clusters.sweep()
        [job] = load(ledger, [job_id])
        if operation == "submit cluster" and job_id in self.own:
            self.event("claim")
            schedd = self.random.choice(list(self.world.schedds))
            cluster, _ = FaultyClient(self.world, schedd).submit(_OWN_DESCRIPTION.format(job_id, _SIZE))
            return clusters.claim(job, cluster, schedd)
        if operation == "submit cluster":
            return clusters.submit(job, [JobSpec(["/bin/true", str(number)], "/") for number in range(_SIZE)])
        if operation == "cancel cluster":
            [job] = update(ledger, [job], lambda attempt: attempt.closed(JobStatus(CANCELLED)))
            return clusters.remove([(job, proc) for proc in self.find(clusters, job).procs.values()])
        if operation == "find procs":
            return list(self.find(clusters, job).procs)
        resolved = clusters.resolve([job])
        return clusters.abandon(resolved, _GIVEN_UP) if operation == "give up" else resolved

    def find(self, clusters, job):
        found = clusters.procs([job], {job.job_id: range(_SIZE)})
        for (_, number), proc in found.procs.items():
            own = (proc.ad["ClusterId"], proc.ad["ProcId"]) == (job.cluster, number)
            require(own, "wrong id", "{} is taken for proc {} of {}", proc, number, job)
        if job.cluster is not None and job.job_id not in found.doubts:
            require(len(found.procs) == _SIZE, "job lost", "only {} of {} are found", list(found.procs), job)
        return found

    def recover(self):
        """Each job that a schedd has and that was not given up gets its id. Nothing else may stay in the queues."""
        self.stop_faults()
        self.land_all()
        clusters, ledger = self.new_process()
        accepted = {proc["Tag"] for proc in self.queue() if not proc.ended}
        jobs = clusters.resolve(load(ledger, self.job_ids))
        for job in jobs:
            missed = job.job_id in accepted and clusters.wants_id(job)
            require(not missed, "accepted job not adopted", "a schedd has {}", job)
            self.find(clusters, job)
        clusters.open([job for job in jobs if job.cluster is not None and not job.status.final])
        clusters.sweep()
        self.run_queue()
        self.world.timer.sleep(2)
        wanted = [proc for job in jobs if not job.status.final for proc in self.checks.recorded_procs(job.job_id)]
        left = [proc for proc in self.queue() if proc not in wanted]
        require(not left, "job left behind", "{} outlast a sweep", left)
        stuck = [proc for proc in wanted if proc.state == "idle" or proc[barrier.ON_BARRIER_HOLD]]
        require(not stuck, "job lost", "{} never start", stuck)
