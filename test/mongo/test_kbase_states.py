"""Each state that a failed submission can leave, made by a real fault, and how it ends."""

# ruff: noqa: F811
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import pools, wait_for
from support.kbase import IDLE, OLD, StalledSubmit, answer, failing, live, schedd_down, service  # noqa: F401

from pulsar_like import JobSpec
from pulsar_like.hosts.kbase import MayStillBeSubmitting, WillNeverHaveId
from pulsar_like.htcondor import ScheddError

RECORDED = ["created", "download_submitted"]


def test_a_job_with_an_id_asks_no_one(service, pool, mongod):
    job_id = service.save()
    cluster = service.start(job_id, IDLE)
    job, resolver = service.job(job_id), service.resolver()
    with pools.paused(pool.pid("schedd")):
        with pools.paused(mongod.pid):
            assert resolver.get_cluster_id(job) == cluster
        assert resolver.get_cluster_id(job_id) == cluster
    assert service.job(job_id) == job


def test_created_with_a_submission_is_adopted(service, pool):
    job_id = service.save(age=OLD)
    service.crash(job_id, IDLE)
    stale = service.job(job_id)
    assert service.story(job_id) == (["created"], [])

    resolver = service.resolver()
    cluster = resolver.get_cluster_id(stale)
    assert resolver.get_cluster_id(stale) == cluster
    assert live(pool, job_id) == [cluster]
    assert service.story(job_id) == (RECORDED, [cluster])
    job = service.job(job_id)
    first, second = job["transition_times"]
    assert second.keys() == first.keys() and second["trans_id"] != first["trans_id"]
    assert (second["notif_sent"], second["_retry"], second["time"]) == (False, 0, job["_update_time"])


def test_a_job_that_has_gone_to_history_is_adopted(service, pool):
    job_id = service.save(age=OLD)
    service.crash(job_id, scripts=["true"])
    pools.assert_empty(pool)
    (ad,) = pools.history(pool, f'CTSJobID =?= "{job_id}"')
    assert service.resolver().get_cluster_id(job_id) == ad["ClusterId"]
    assert service.story(job_id) == (RECORDED, [ad["ClusterId"]])


def test_error_with_a_submission_gets_its_id_and_keeps_what_is_left_of_its_cluster(service, pool, mongod):
    removed, running = service.save(), service.save()
    with failing(mongod, "service", commands=["update"], closeConnection=True), contextlib.ExitStack() as outage:
        clusters = {removed: service.start(removed, IDLE)}
        clusters[running] = service.start(running, IDLE, between=lambda: outage.enter_context(schedd_down(pool)))
    assert (live(pool, removed), live(pool, running)) == ([], [clusters[running]])

    resolver = service.resolver()
    for job_id, cluster in clusters.items():
        assert service.story(job_id) == (["created", "error"], [])
        assert resolver.get_cluster_id(job_id) == cluster
        assert service.story(job_id) == (["created", "error"], [cluster])
    assert (resolver.sweep(), live(pool, running)) == ([], [clusters[running]])


def test_without_a_submission_a_job_is_given_up_once_old(service, pool, mongod):
    jobs = {(state, age): service.save(age=age) for state in ("created", "error") for age in (0, OLD)}
    resolver = service.resolver()
    with schedd_down(pool):
        for (state, _), job_id in jobs.items():
            with failing(mongod, "service", "alwaysOn" if state == "created" else "off", closeConnection=True):
                service.start(job_id)
        before = {key: service.job(job_id) for key, job_id in jobs.items()}
        assert [job["state"] for job in before.values()] == [state for state, _ in jobs]
        for job_id in jobs.values():
            with pytest.raises(ScheddError):
                resolver.get_cluster_id(job_id)
    assert {key: service.job(job_id) for key, job_id in jobs.items()} == before

    for state in ("created", "error"):
        with pytest.raises(MayStillBeSubmitting, match="may still be submitting"):
            resolver.get_cluster_id(jobs[state, 0])
        assert service.job(jobs[state, 0]) == before[state, 0]
        with pytest.raises(WillNeverHaveId, match="will never have an id"):
            resolver.get_cluster_id(jobs[state, OLD])
        assert service.story(jobs[state, OLD]) == (["created", "error"], [])
    assert "not found in HTCondor" in service.job(jobs["created", OLD])["error"]
    assert "error" not in service.job(jobs["error", OLD])
    with pools.paused(pool.pid("schedd")):
        assert answer(resolver, jobs["created", OLD]) is answer(resolver, jobs["error", OLD]) is WillNeverHaveId


@pytest.mark.parametrize("submitter", ["service", "service that then dies", "ours"])
def test_a_submit_that_commits_after_the_job_was_given_up(service, pool, monkeypatch, submitter):
    stall, job_id = StalledSubmit(service, monkeypatch), service.save()
    resolver = service.resolver(settings={"htcondor_client": "tools"}, give_up_after=1)
    submit = {
        "service": lambda: resolver.record_cluster_id(job_id, service.condor_submit(job_id)),
        "service that then dies": lambda: service.crash(job_id),
        "ours": lambda: resolver.submit(job_id, [JobSpec(["sleep", "600"], cwd=service.directory)]),
    }[submitter]
    with ThreadPoolExecutor() as threads:
        late = threads.submit(submit)
        try:
            stall.wait()
            wait_for(lambda: answer(resolver, job_id) is WillNeverHaveId)
        finally:
            stall.go()
    if submitter == "service that then dies":
        late.result()
        (cluster,) = live(pool, job_id)
        assert resolver.sweep() == [f"{cluster}.0"]
    else:
        assert isinstance(late.exception(), WillNeverHaveId)
    pools.assert_empty(pool)
    (ad,) = pools.history(pool, f'CTSJobID =?= "{job_id}"', "NumJobStarts")
    assert ad["JobStatus"] == 3
    assert submitter != "ours" or ad["NumJobStarts"] == 0
    assert answer(resolver, job_id) is WillNeverHaveId
    assert service.story(job_id) == (["created", "error"], [])
