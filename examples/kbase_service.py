"""A small asyncio service in the style of KBase's CDM Task Service: python kbase_service.py MONGODB_URL

It runs one job whose two containers die without reporting, and saves another as if it had crashed before submitting.
The pollers then settle both. Give it a database of its own: they settle every job that they find.
"""

import asyncio
import sys
import uuid
from datetime import datetime, timezone

from pymongo import AsyncMongoClient

from pulsar_like import JobSpec
from pulsar_like.hosts.kbase import AsyncResolver, WillNeverHaveId
from pulsar_like.htcondor import ScheddError, StoreUnavailable


def new(job_id, state):
    now = datetime.now(timezone.utc)
    return {"id": job_id, "state": state, "_update_time": now, "transition_times": [{"state": state, "time": now}]}


async def save(db, containers):
    job_id = str(uuid.uuid4())
    await db.subjobs.insert_many({**new(job_id, "download_submitted"), "sub_id": n} for n in range(containers))
    await db.jobs.insert_one(new(job_id, "created"))
    return job_id


async def report(db, resolver, job_id):
    job = await db.jobs.find_one({"id": job_id})
    try:
        print(f"job {job_id}: {job['state']}, cluster {await resolver.get_cluster_id(job)}")
    except WillNeverHaveId as error:
        print(f"job {job_id}: {job['state']}. {error}")
    async for subjob in db.subjobs.find({"id": job_id}):
        stats = subjob["stats"]
        used = "stats missing" if stats["missing"] else f"{stats['cpu_seconds']} s CPU in {stats['wall_seconds']} s"
        print(f"  {subjob['sub_id']}: {subjob['state']}, {used}. {subjob['admin_error']}")


async def main(url):
    async with AsyncMongoClient(url) as client:
        db = client.get_default_database()

        async def roll_up(job_id):
            """The service's own rule for moving a job on. This one knows only that all subjobs have failed."""
            if not await db.subjobs.count_documents({"id": job_id, "state": {"$ne": "error"}}):
                await db.jobs.update_one({"id": job_id, "state": "download_submitted"}, {"$set": {"state": "error"}})

        async with AsyncResolver(db, {"request_memory": "128M"}, give_up_after="5s", roll_up=roll_up) as resolver:
            submitted = await save(db, 2)
            await resolver.submit(submitted, [JobSpec(["sh", "-c", line]) for line in ("exit 3", "kill -9 $$")])
            forgotten = await save(db, 1)

            unsettled = {"$or": [{"state": {"$ne": "error"}}, {"stats": None}]}  # Either poller can be the first.
            while await db.subjobs.count_documents(unsettled):  # A real service goes on for ever.
                try:
                    await resolver.detect_dead_subjobs()
                    await resolver.backfill_stats()
                    await resolver.sweep()
                except (ScheddError, StoreUnavailable) as error:
                    print(f"The next pass will try again: {error}", file=sys.stderr)
                await asyncio.sleep(1)

            for job_id in (submitted, forgotten):
                await report(db, resolver, job_id)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(main(sys.argv[1]))
