"""The calls with odd documents and bad input, from asyncio, and in the example."""

# ruff: noqa: F811
import asyncio
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pymongo
import pytest
from support import pools, wait_for
from support.kbase import IDLE, OLD, answer, live, schedd_down, service  # noqa: F401

from pulsar_like import JobSpec
from pulsar_like.hosts.kbase import AsyncResolver, JobNotInDatabase, MayStillBeSubmitting, Resolver, WillNeverHaveId
from pulsar_like.htcondor import ConfigurationError, ScheddError, SubmitRejected
from pulsar_like.htcondor.schedd.helper import HelperClient
from pulsar_like.sandbox.pytest_plugin import unavailable

RECORDED = ["created", "download_submitted"]
WAITING = JobSpec(["true"], settings={"requirements": "false"})


def test_every_shape_of_no_id_takes_one(service):
    resolver = service.resolver()
    for details in (None, {}, {"cluster_id": None}, {"cluster_id": [], "kept": "$state"}):
        job_id = service.save(htcondor_details=details)
        cluster = service.condor_submit(job_id, IDLE)
        model = SimpleNamespace(id=job_id, htcondor_details=details and SimpleNamespace(**details))
        assert resolver.get_cluster_id(model) == cluster
        assert service.job(job_id)["htcondor_details"] == {**(details or {}), "cluster_id": [cluster]}
    assert resolver.get_cluster_id(SimpleNamespace(htcondor_details=SimpleNamespace(cluster_id=[4, 9]))) == 9


def test_recording_needs_no_schedd_and_can_be_repeated(service, pool, monkeypatch):
    asked = []
    name = HelperClient.name
    monkeypatch.setattr(HelperClient, "name", lambda client: asked.append(client) or name(client))
    service.db = service.database("hasty", w=1)
    resolver = service.resolver()
    with pools.paused(pool.pid("schedd")):
        for cluster in range(1, 11):
            job_id = service.save()
            assert resolver.record_cluster_id(job_id, cluster) == resolver.record_cluster_id(job_id, cluster) == cluster
            assert service.story(job_id) == (RECORDED, [cluster])
    assert 0 < len(asked) < 10, "Each call waited for a question of its own to the stalled schedd"


def test_recording_stores_the_name_of_a_schedd_that_answers(service, pool):
    resolver = service.resolver()

    def recorded_schedd():  # On a busy machine the first answer can come too late.
        job_id = service.save()
        resolver.record_cluster_id(job_id, service.condor_submit(job_id, IDLE))
        return service.job(job_id).get("pulsar_like", {}).get("schedd")

    name = wait_for(lambda: pool.run("condor_status", "-schedd", "-af", "Name").strip())
    assert wait_for(recorded_schedd) == name


def test_of_duplicate_clusters_the_lowest_is_kept(service, pool):
    job_id, resolver = service.save(), service.resolver()
    first, second = service.condor_submit(job_id, IDLE), service.condor_submit(job_id, IDLE)
    assert resolver.get_cluster_id(job_id) == first
    assert live(pool, job_id) == [first]
    assert resolver.record_cluster_id(job_id, service.condor_submit(job_id, IDLE)) == first < second
    assert live(pool, job_id) == service.story(job_id)[1] == [first]


def test_a_removal_that_fails_does_not_hide_the_id(service, pool, caplog):
    job_id, resolver = service.save(), service.resolver()
    cluster = service.condor_submit(job_id, IDLE)
    service.move(job_id, "canceled")
    with schedd_down(pool):
        assert resolver.record_cluster_id(job_id, cluster) == cluster
    assert "until the next sweep" in caplog.text
    assert resolver.sweep() == [f"{cluster}.0"]


def test_only_the_exact_tag_of_our_owner_is_ours(service, pool):
    odd = 'A" || true || "'
    for job_id in (odd, odd.lower()):
        service.save(job_id=job_id)
    cluster = service.condor_submit(odd, IDLE, tag="Mine")
    owner = pools.queue(pool, "true", "Owner")[0]["Owner"]
    stranger, resolver = (service.resolver(tag_attribute="Mine", owner=name) for name in ("stranger", owner))
    assert answer(service.resolver(), odd) is answer(stranger, odd) is MayStillBeSubmitting
    assert answer(resolver, odd.lower()) is MayStillBeSubmitting
    assert resolver.get_cluster_id(odd) == cluster
    assert stranger.detect_dead_subjobs() == 0


def test_an_id_that_now_belongs_to_another_job_is_neither_believed_nor_removed(service, pool):
    other = service.save()
    cluster = service.start(other, IDLE)
    job_id = service.save(age=OLD, htcondor_details={"cluster_id": [cluster]})
    resolver = service.resolver()
    assert resolver.detect_dead_subjobs() == 1
    assert "no record" in service.subjobs(job_id)[0]["admin_error"]
    service.move(job_id, "error")
    assert (resolver.sweep(), live(pool, other)) == ([], [cluster])


def test_a_job_that_ran_but_is_not_found_is_not_said_never_to_have_run(service):
    job_id = service.save(2, OLD)
    service.move(job_id, "job_submitted", 1)
    with pytest.raises(WillNeverHaveId, match="did start"):
        service.resolver().get_cluster_id(job_id)
    assert "did start" in service.job(job_id)["error"]


def test_clocks_that_disagree(service, monkeypatch):
    ahead, young, resolver = service.save(age=-600), service.save(), service.resolver()
    before = service.job(ahead)["_update_time"]
    resolver.record_cluster_id(ahead, 5)
    assert service.job(ahead)["_update_time"] == before
    fast = (before + timedelta(days=1)).timestamp()
    monkeypatch.setattr("pulsar_like.hosts.kbase.documents.time", SimpleNamespace(time=lambda: fast))
    assert answer(resolver, young) is MayStillBeSubmitting


@pytest.mark.core
def test_submitting_from_several_threads_runs_each_container_once(service, pool, tmp_path):
    job_id, resolver, words = service.save(2), service.resolver(), ["$(ProcId) 'a'", '"b" \\']
    specs = [JobSpec(["sh", "-c", 'printf "%s\\n" "$0" >> ran', word], cwd=tmp_path, log=tmp_path) for word in words]
    with ThreadPoolExecutor() as threads:
        (cluster,) = set(threads.map(resolver.submit, [job_id] * 4, itertools.repeat(specs)))
    pools.assert_empty(pool)
    assert resolver.submit(job_id, specs) == cluster
    assert sorted((tmp_path / "ran").read_text().splitlines()) == sorted(words)
    assert service.story(job_id) == (RECORDED, [cluster]) and (tmp_path / f"{job_id}.log").exists()
    ads = pools.history(pool, f'CTSJobID =?= "{job_id}" && JobStatus == 4', "CTSContainerNumber")
    assert sorted((ad["ClusterId"], ad["CTSContainerNumber"]) for ad in ads) == [(cluster, 0), (cluster, 1)]


def test_a_job_that_is_refused_or_already_cancelled_is_not_submitted(service, pool):
    refused, cancelled, resolver = service.save(), service.save(), service.resolver()
    service.move(cancelled, "canceled")
    with pytest.raises(SubmitRejected):
        resolver.submit(refused, [JobSpec(["true"], settings={"requirements": "1 +"})])
    assert "HTCondor refused the job" in service.job(refused)["error"]
    for job_id, state in ((refused, "error"), (cancelled, "canceled")):
        with pytest.raises(WillNeverHaveId):
            resolver.submit(job_id, [WAITING])
        assert service.story(job_id) == (["created", state], [])
    assert pools.queue(pool) == []


def test_bad_input_is_named_and_changes_nothing(service, pool, mongod):
    job_id, resolver = service.save(2), service.resolver()
    for words, call in {
        "give_up_after": lambda: service.resolver(give_up_after=-1),
        "not the name of a job attribute": lambda: service.resolver(tag_attribute="true || x"),
        "not MongoClient": lambda: Resolver(service.db.client),
        "not Collection": lambda: Resolver(service.db.jobs),
        "mongodb://host/database": lambda: Resolver(mongod.url("")),
        "Expected a job's id": lambda: resolver.get_cluster_id({"id": {"$ne": None}}),
        "not a cluster id": lambda: resolver.record_cluster_id(job_id, "12"),
        "a list of JobSpec": lambda: resolver.submit(job_id, WAITING),
        "2 containers, not 1": lambda: resolver.submit(job_id, [WAITING]),
        "program or settings": lambda: resolver.submit(job_id, [WAITING, WAITING._replace(command=["false"])]),
        "only one has output": lambda: resolver.submit(job_id, [WAITING, WAITING._replace(stdout="out")]),
        "would get KEY": lambda: resolver.submit(job_id, [WAITING._replace(env={name: "1"}) for name in ("KEY", "B")]),
        "lose its stderr": lambda: resolver.submit(job_id, [WAITING._replace(stderr=to) for to in ("/dev/null", "e")]),
        "a text that holds": lambda: resolver.submit(job_id, [JobSpec(["true", "\x1f"]), JobSpec(["true"])]),
        "spooled": lambda: resolver.submit(job_id, [JobSpec(["true"], settings={"spool": True})] * 2),
    }.items():
        with pytest.raises(ConfigurationError, match=words):
            call()
    with pytest.raises(JobNotInDatabase, match="no job 'typo'"):
        resolver.get_cluster_id("typo")
    with pytest.raises(JobNotInDatabase, match="for the site 'elsewhere'"):
        service.resolver(site="elsewhere").get_cluster_id(job_id)
    assert (service.story(job_id), pools.queue(pool)) == ((["created"], []), [])


def open_database(kind, service):
    if kind == "motor":
        try:
            from motor.motor_asyncio import AsyncIOMotorClient
        except ImportError:
            unavailable("motor is not installed")
        return AsyncIOMotorClient(service.url, tz_aware=True).get_default_database()
    if kind == "AsyncMongoClient":
        return pymongo.AsyncMongoClient(service.url).get_default_database()
    return service.db if kind == "MongoClient" else service.url


@pytest.mark.parametrize("kind", ["URL", "MongoClient", "AsyncMongoClient", "motor"])
def test_from_asyncio_the_loop_runs_while_the_schedd_and_the_database_stall(service, pool, mongod, kind):
    found, sent, lost, rolled_up = service.save(), service.save(), service.save(age=OLD), set()
    cluster = service.condor_submit(found, IDLE)

    async def roll_up(job_id):
        assert await resolver.sweep() == []
        rolled_up.add(job_id)

    async def stalled(pid, call):
        with pools.paused(pid):  # Only the loop can end this, so a call that blocked it would never return.
            task = asyncio.ensure_future(call)
            assert not (await asyncio.wait([task], timeout=0.3))[0]
        return await task

    async def main():
        nonlocal resolver
        database = open_database(kind, service)
        async with AsyncResolver(database, roll_up=roll_up) as resolver:
            assert await stalled(mongod.pid, resolver.get_cluster_id(found)) == cluster
            second = await stalled(pool.pid("schedd"), resolver.submit(sent, [WAITING]))
            assert await resolver.record_cluster_id(sent, second) == second
            with pytest.raises(WillNeverHaveId):
                await resolver.get_cluster_id(lost)
            assert (await resolver.detect_dead_subjobs(), await resolver.backfill_stats()) == (1, 1)
        if kind == "AsyncMongoClient":
            with pytest.raises(ConfigurationError, match="needs AsyncResolver"):
                service.resolver(database).get_cluster_id(found)
            await database.client.close()
        elif kind == "motor":
            database.client.close()

    resolver = None
    asyncio.run(main())
    assert rolled_up == {found, sent, lost}


def test_a_frozen_schedd_is_an_error_that_writes_nothing(service, pool):
    job_id = service.save(age=OLD)
    before, resolver = service.job(job_id), service.resolver(settings={"htcondor_timeout": 1})
    with pools.paused(pool.pid("schedd")), pytest.raises(ScheddError, match="did not answer"):
        resolver.get_cluster_id(job_id)
    assert service.job(job_id) == before


def test_the_example_service(pool, mongo_url, tmp_path):
    example = Path(__file__).parents[2] / "examples/kbase_service.py"
    done = subprocess.run([sys.executable, example, mongo_url], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    ran, lost = done.stdout.split("\njob ")
    assert "error, cluster" in ran and "exited with code 3" in ran and "CPU" in ran
    assert "will never have an id" in lost and "stats missing" in lost
