"""Races, and a MongoDB that fails at the worst moment."""

# ruff: noqa: F811
import contextlib
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pymongo
import pytest
from support import pools, wait_for
from support.kbase import IDLE, OLD, StalledSubmit, answer, failing, live, processes, race, service  # noqa: F401

from pulsar_like import JobSpec
from pulsar_like.hosts.kbase import ClusterIdConflict, JobLedger, WillNeverHaveId
from pulsar_like.htcondor import Ledger, StoreUnavailable

RECORDED = ["created", "download_submitted"]
RESOLVERS = 25


def containers(service):
    return [JobSpec(["true"], cwd=service.directory, settings={"requirements": "false"})]


@pytest.fixture
def racers(service):
    """Sets 25 processes on a job, and returns a function that gives their answers."""
    barrier, rounds, answers = processes.Barrier(RESOLVERS + 1), processes.Queue(), processes.Queue()
    started = [processes.Process(target=race, args=(service, barrier, rounds, answers)) for _ in range(RESOLVERS)]

    def set_off(job_id, give_up_after):
        for _ in started:
            rounds.put((job_id, give_up_after))
        barrier.wait(120)
        return lambda: {answers.get(timeout=120) for _ in started}

    for process in started:
        process.start()
    yield set_off
    for process in started:
        process.kill()
        process.join()


def test_25_resolvers_race_with_the_submitter_and_a_cancel(service, pool, monkeypatch, racers):
    stall = StalledSubmit(service, monkeypatch)
    resolver = service.resolver(settings={"htcondor_client": "tools"})
    submitters = [
        lambda job_id: resolver.record_cluster_id(job_id, service.condor_submit(job_id, IDLE)),
        lambda job_id: resolver.submit(job_id, containers(service)),
    ]

    def cancel(job_id):
        # It removes only a cluster that it finds recorded. Any other is for the library to remove.
        for cluster in service.move(job_id, "canceling").get("htcondor_details", {}).get("cluster_id", ()):
            with contextlib.suppress(subprocess.CalledProcessError):  # A resolver was quicker.
                service.run("condor_rm", str(cluster))

    rounds = [(None, 600), ("before the commit", 600), ("after the commit", 600), (None, 0)]
    for submit in submitters:
        for cancelled, give_up_after in rounds:
            job_id = service.save()
            with ThreadPoolExecutor() as threads:
                submitted = threads.submit(submit, job_id)
                try:
                    stall.wait()
                    if cancelled == "before the commit":
                        cancel(job_id)
                finally:
                    stall.go()
                answers = racers(job_id, give_up_after)
                if cancelled == "after the commit":
                    wait_for(lambda: live(pool, job_id))  # noqa: B023
                    cancel(job_id)
            stall.reset()

            (agreed,) = answers()
            states, ids = service.story(job_id)
            if give_up_after == 0 and agreed is WillNeverHaveId:
                assert isinstance(submitted.exception(), WillNeverHaveId)
                assert (states, ids, live(pool, job_id)) == (["created", "error"], [], [])
                continue
            assert ids == [agreed] == [submitted.result()]
            if cancelled:
                assert states in (["created", "canceling"], [*RECORDED, "canceling"])
                assert live(pool, job_id) == []
            else:
                assert states == RECORDED
                queued = pools.queue(pool, f'CTSJobID =?= "{job_id}"')
                assert [(ad["ClusterId"], ad["JobStatus"]) for ad in queued] == [(agreed, 1)]


class Meddler(pymongo.monitoring.CommandListener):
    """Lets another writer in just before a client's first update, and again just after it."""

    def __init__(self, before, after=None):
        self._steps = [before, after]

    def started(self, event):
        step = self._steps.pop(0) if event.command_name == "update" and self._steps else None
        if step:
            step()

    succeeded = failed = started


def meddled(service, before, after=None):
    return service.resolver(service.database("resolver", event_listeners=[Meddler(before, after)]))


def set_ids(service, job_id, ids, w="majority"):
    jobs = service.db.jobs.with_options(write_concern=pymongo.WriteConcern(w))
    return lambda: jobs.update_one({"id": job_id}, {"$set": {"htcondor_details": {"cluster_id": ids}}})


def test_the_data_layer_raises_a_conflict_if_the_list_has_changed(service):
    job_id, jobs = service.save(), JobLedger(service.db)
    unrecorded = service.job(job_id)
    jobs.add_cluster_id(unrecorded, 5)
    recorded = service.job(job_id)
    jobs.add_cluster_id(recorded, 6)
    for stale in (dict(unrecorded, state=recorded["state"]), recorded):
        with pytest.raises(ClusterIdConflict):
            jobs.add_cluster_id(stale, 7)
    assert service.story(job_id) == (RECORDED, [5, 6])


def test_after_a_conflict_the_stored_id_is_the_answer(service, pool):
    job_id = service.save()
    service.condor_submit(job_id, IDLE)
    other = service.condor_submit(job_id, IDLE)
    assert meddled(service, set_ids(service, job_id, [other], w=1)).get_cluster_id(job_id) == other
    assert live(pool, job_id) == service.story(job_id)[1] == [other]


def test_a_conflict_that_leaves_a_live_job_without_an_id_is_a_value_error(service, pool):
    job_id = service.save()
    cluster = service.condor_submit(job_id, IDLE)
    resolver = meddled(service, set_ids(service, job_id, [cluster]), set_ids(service, job_id, []))
    with pytest.raises(ValueError, match="still has no id") as raised:
        resolver.get_cluster_id(job_id)
    assert isinstance(raised.value.__cause__, ClusterIdConflict)
    assert live(pool, job_id) == [cluster]


def test_a_job_that_is_given_up_or_cancelled_just_before_the_write_keeps_no_cluster(service, pool):
    given_up, cancelled = service.save(age=OLD), service.save()
    clusters = [service.condor_submit(job_id, IDLE) for job_id in (given_up, cancelled)]
    service.move(given_up, "error")  # So that giving it up changes nothing but the mark.
    blind = service.resolver(tag_attribute="Other")
    assert answer(meddled(service, lambda: answer(blind, given_up)), given_up) is WillNeverHaveId
    assert answer(meddled(service, lambda: service.move(cancelled, "canceling")), cancelled) == clusters[1]
    assert service.story(given_up) == (["created", "error"], [])
    assert service.story(cancelled) == (["created", "canceling"], clusters[1:])
    pools.assert_empty(pool)


def test_a_submitter_that_records_just_before_the_error_write_wins(service, pool):
    job_id, submitter = service.save(age=OLD), service.resolver()
    resolver = meddled(service, lambda: submitter.record_cluster_id(job_id, service.condor_submit(job_id, IDLE)))
    cluster = resolver.get_cluster_id(job_id)
    assert service.story(job_id) == (RECORDED, [cluster])
    assert live(pool, job_id) == [cluster]


def ways_to_record(service, resolver):
    """A new job for each call that writes an id, and that call."""
    found, handed, sent = service.save(age=OLD), service.save(age=OLD), service.save(age=OLD)
    service.condor_submit(found, IDLE)
    cluster = service.condor_submit(handed, IDLE)
    return {
        found: lambda: resolver.get_cluster_id(found),
        handed: lambda: resolver.record_cluster_id(handed, cluster),
        sent: lambda: resolver.submit(sent, containers(service)),
    }


def assert_healthy(service, pool, job_id, cluster):
    assert service.story(job_id) == (RECORDED, [cluster])
    queued = pools.queue(pool, f'CTSJobID =?= "{job_id}"')
    assert [(ad["ClusterId"], ad["JobStatus"]) for ad in queued] == [(cluster, 1)]


FAULTS = {
    "dropped write": {"closeConnection": True},
    "dropped read": {"closeConnection": True, "commands": ["aggregate"]},
    "applied but not acknowledged": {"writeConcernError": {"code": 64, "errmsg": "waiting for replication timed out"}},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failing_connection_loses_nothing(service, pool, mongod, fault):
    resolver = service.resolver(service.database("resolver", heartbeatFrequencyMS=500))
    for job_id, record in ways_to_record(service, resolver).items():
        with failing(mongod, "resolver", {"times": 2}, **FAULTS[fault]) as struck:
            cluster = record()
            assert struck() == 2
        assert_healthy(service, pool, job_id, cluster)


def updates_in_progress(mongod):
    return mongod.admin("currentOp", appName="resolver", **{"command.update": "jobs"})["inprog"]


def test_a_write_that_lands_after_its_timeout_adds_nothing(service, pool, mongod):
    resolver = service.resolver(service.database("resolver", socketTimeoutMS=300))
    for job_id, record in ways_to_record(service, resolver).items():
        with failing(mongod, "resolver", {"times": 1}, blockConnection=True, blockTimeMS=1500) as struck:
            cluster = record()
            assert struck() == 1
        wait_for(lambda: not updates_in_progress(mongod))
        assert_healthy(service, pool, job_id, cluster)


def test_a_write_that_lands_after_the_caller_has_given_up_removes_no_cluster(service, pool, mongod, monkeypatch):
    patient = service.resolver(service.db)
    calls = ways_to_record(service, service.resolver(service.database("resolver", socketTimeoutMS=2500)))
    monkeypatch.setattr(Ledger, "patience", 0)
    with failing(mongod, "resolver", blockConnection=True, blockTimeMS=9000), ThreadPoolExecutor() as threads:
        outcomes = [threads.submit(record) for record in calls.values()]
        assert all(isinstance(outcome.exception(), StoreUnavailable) for outcome in outcomes)
    wait_for(lambda: all(service.story(job_id)[1] for job_id in calls), what="the writes to land")
    assert patient.detect_dead_subjobs() == 0 and patient.sweep() == []
    for job_id in calls:
        assert_healthy(service, pool, job_id, patient.get_cluster_id(job_id))


def test_a_step_down_during_the_write_loses_nothing(service, pool, mongod):
    all_writing = threading.Barrier(3, lambda: mongod.admin("replSetStepDown", 2, force=True), timeout=60)
    refused = []

    class StepDown(pymongo.monitoring.CommandListener):
        def started(self, event):
            if event.command_name == "update" and not refused:
                all_writing.wait()

        def succeeded(self, event):
            pass

        def failed(self, event):
            refused.append(event.failure.get("codeName"))

    calls = ways_to_record(service, service.resolver(service.database("resolver", event_listeners=[StepDown()])))
    with ThreadPoolExecutor() as threads:
        outcomes = {job_id: threads.submit(record) for job_id, record in calls.items()}
    assert "NotWritablePrimary" in refused
    for job_id, outcome in outcomes.items():
        assert_healthy(service, pool, job_id, outcome.result())
