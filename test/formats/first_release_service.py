"""The part of first_release_program.py that needs MongoDB and a pool. Its argument is an empty database's URL."""

import asyncio
import sys
from datetime import datetime, timedelta, timezone

import pymongo

from pulsar_like import htcondor as h
from pulsar_like.hosts import kbase

db = pymongo.MongoClient(sys.argv[1]).get_default_database()
IDLE = h.JobSpec(["/bin/true"], settings={"requirements": "false"})


def save(job_id, age=0):
    born = [{"state": "created", "time": datetime.now(timezone.utc) - timedelta(seconds=age)}]
    db.jobs.insert_one({"id": job_id, "state": "created", "transition_times": born, "job_input": {"cluster": "here"}})
    return job_id


def error_of(call, *arguments):
    try:
        call(*arguments)
    except h.PulsarLikeError as error:
        return error


options = {"give_up_after": "3m", "roll_up": print, "site": "here", "owner": None}
with kbase.Resolver(db, {}, tag_attribute="CTSJobID", container_attribute="CTSContainerNumber", **options) as resolver:
    assert isinstance(error_of(resolver.get_cluster_id, "absent"), kbase.JobNotInDatabase)
    assert isinstance(error_of(resolver.get_cluster_id, save("young")), kbase.MayStillBeSubmitting)
    assert isinstance(error_of(resolver.get_cluster_id, save("old", 200)), kbase.WillNeverHaveId)
    cluster = resolver.submit(save("sent"), [IDLE])
    assert resolver.record_cluster_id("sent", cluster) == resolver.get_cluster_id("sent") == cluster
    assert (resolver.detect_dead_subjobs(), resolver.backfill_stats(), resolver.sweep()) == (0, 0, [])

ledger, read = kbase.JobLedger(db, "here"), db.jobs.find_one({"id": "young"})
ledger.add_cluster_id(read, 7777)
assert isinstance(error_of(ledger.add_cluster_id, read, 8888), kbase.ClusterIdConflict)
assert ledger.require("young").cluster == ledger.read(["young"])["young"].cluster == 7777


async def main():
    async with kbase.AsyncResolver(sys.argv[1], None, site="here") as resolver:
        assert await resolver.get_cluster_id("sent") == cluster and await resolver.sweep() == []


asyncio.run(main())

engine = h.Engine(h.MemoryLedger(), log_directory=".")
assert engine.launch({"idle": IDLE})["idle"].state == h.QUEUED and engine.sweep() == []
assert engine.kill(["idle"])["idle"].state == h.CANCELLED
engine.shutdown()
