"""Gives very many subjobs their outcomes without running them, through the writes that a client makes."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from pulsar_like.htcondor import Attempt, Destination, JobStatus, Usage
from pulsar_like.htcondor.ledger.base import load, update
from pulsar_like.stores import JobRecord, Subjob, open_store, pages

COMPLETE = JobStatus("complete", exit_code=0, usage=Usage(41.0, 44.0, 210, "node7", 12, 1024))
FAILED = COMPLETE._replace(state="failed", failure="exit_code", exit_code=1, message="The job exited with code 1.")


def give_outcomes(job, indices, outcome=lambda index: COMPLETE):
    """`job` is a handle. Each attempt looks as if it had been through a pool."""
    store, terms, index_of = job._store, Destination().terms, {}

    def ended(attempt):
        index = index_of[attempt.job_id]
        status = outcome(index)._replace(external_id=f"{index // 100 + 1}.{index % 100}")
        fields = {"tag": f"pl-{index // 100:020}", "terms": terms, "cluster": index // 100 + 1, "proc": index % 100}
        return Attempt(attempt.job_id, attempt.revision, status, **fields, log=f"{job.directory}/{fields['tag']}.log")

    for page in pages(indices):
        index_of = {subjob.id: subjob.position for subjob in store.subjobs(store.uid_of(job.name), page)}
        update(store, load(store, list(index_of)), ended)


def add_finished_jobs(where, count):
    """Fill a store with jobs of one complete subjob each."""
    manager, terms = {"name": "_default_", "type": "queued_htcondor", "settings": {}}, Destination().terms

    def add(number):
        uid = os.urandom(8).hex()
        record = JobRecord(f"job-{number}", uid, 1, "digest", time.time(), f"/jobs/{uid}", manager)
        store.add_job(record, [Subjob(f"{uid}.0", uid, f"{uid}.0", 0, spec='{"command":["/bin/true"],"cwd":"/"}')])
        return Attempt(f"{uid}.0"), Attempt(f"{uid}.0", 1, COMPLETE, f"pl-{number:020}", terms=terms, cluster=number)

    with closing(open_store(where)) as store, ThreadPoolExecutor(32) as threads:
        assert store.write(list(threads.map(add, range(count))))
