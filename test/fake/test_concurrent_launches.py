"""Concurrent launches each get a cluster of their own, and the result that they would get alone."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.driving import outcomes

from pulsar_like.htcondor import (
    ConfigurationError,
    Destination,
    Engine,
    JobSpec,
    MemoryLedger,
    StoreError,
    cluster_id,
)


class FailingLedger(MemoryLedger):
    unwritable = None

    def write(self, changes):
        if any(new.job_id == self.unwritable for _, new in changes):
            raise StoreError("The disk is full")
        return super().write(changes)


@pytest.fixture
def engine(schedd, tmp_path):
    return Engine(FailingLedger(), Destination({"outage_grace": 600}), log_directory=str(tmp_path))


def echo(**fields):
    return {name: JobSpec(["/bin/echo", name], **fields) for name in "abcd"}


def assert_each_starts_once(schedd, names):
    schedd.start_all()
    assert schedd.starts == dict.fromkeys(names, 1)


def launch_together(engine, jobs):
    """Launch each job in a thread of its own, and return its status or the error that the call raised."""
    ready = threading.Barrier(len(jobs))

    def launch(job_id):
        ready.wait()
        return engine.launch({job_id: jobs[job_id]})[job_id]

    with ThreadPoolExecutor(len(jobs)) as threads:
        futures = {job_id: threads.submit(launch, job_id) for job_id in jobs}
    return {job_id: future.exception() or future.result() for job_id, future in futures.items()}


def test_concurrent_launches_never_share_a_cluster(engine, schedd):
    assert len(set(map(cluster_id, launch_together(engine, echo()).values()))) == 4
    assert_each_starts_once(schedd, "abcd")


def test_launches_that_have_waited_for_the_schedd_never_share_a_cluster(engine, schedd):
    jobs, schedd.down = echo(), True
    for names in ("ab", "c", "d"):
        engine.launch_later({name: jobs[name] for name in names})
    schedd.down = False
    schedd.timer.sleep(60)
    a, b, c, d = map(cluster_id, engine.status(jobs).values())
    assert a == b and len({b, c, d}) == 3
    assert_each_starts_once(schedd, "abcd")


def test_share_clusters_is_refused_in_a_configuration_and_ignored_in_a_record(engine, schedd):
    with pytest.raises(ConfigurationError, match="no longer share a cluster. Delete this setting"):
        Destination({"share_clusters": False})
    engine.launch({"a": JobSpec(["/bin/true"])})
    [attempt] = engine.ledger.read(["a"]).values()
    terms = json.dumps({**json.loads(attempt.terms), "share_clusters": False})
    assert engine.ledger.write([(attempt, attempt._replace(terms=terms, revision=attempt.revision + 1))])
    schedd.start_all()[0].finish()
    assert Engine(engine.ledger).status(["a"])["a"].state == "complete"


def test_the_jobs_of_a_parallel_launch_are_not_made_nodes_of_one_job(engine):
    statuses = engine.launch(echo(settings={"universe": "parallel", "machine_count": 1}))
    assert len(set(map(cluster_id, statuses.values()))) == 4


def test_a_record_that_cannot_be_written_costs_only_its_own_caller(engine, schedd):
    engine.ledger.unwritable = "b"
    results = launch_together(engine, echo())
    assert isinstance(results.pop("b"), StoreError) and set(outcomes(results).values()) == {"queued"}
    assert_each_starts_once(schedd, "acd")


@pytest.mark.parametrize("call", ["submit", "edit"])
@pytest.mark.parametrize("how", ["refuse", "stall", "lose_reply", "commit_late"])
def test_after_a_failed_call_each_caller_finishes_its_own_job(engine, schedd, call, how):
    schedd.fail_next(how, call)
    assert set(outcomes(launch_together(engine, echo())).values()) == {"queued"}
    schedd.commit_late()
    assert_each_starts_once(schedd, "abcd")


def test_a_launch_gets_room_that_our_last_job_leaves_just_after_a_refusal(schedd, tmp_path, monkeypatch):
    engine = Engine(MemoryLedger(), Destination({"outage_grace": 1}), log_directory=str(tmp_path))
    engine.launch({"first": JobSpec(["/bin/true"])})
    [running] = schedd.start_all()
    schedd.max_jobs, ends_at, query = 1, schedd.timer.now() + 30, schedd.query

    def ending_first(constraint, attributes):
        if "JobStatus == 2" in constraint and schedd.timer.now() > ends_at and not running.ended:
            running.finish()
        return query(constraint, attributes)

    monkeypatch.setattr(schedd, "query", ending_first)
    assert engine.launch({"second": JobSpec(["/bin/true"])})["second"].state == "queued"
