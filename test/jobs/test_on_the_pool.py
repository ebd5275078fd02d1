"""Jobs and subjobs on the real pool."""

import sys
from contextlib import closing
from pathlib import Path

import pytest
from support import pools, until_file, wait_for

from pulsar_like import Client, JobSpec, ScheddError
from pulsar_like.htcondor.schedd.helper import HelperClient
from pulsar_like.stores import open_store

NEVER = {"requirements": "false"}


@pytest.mark.core
def test_the_first_subjob_is_complete_while_later_ones_are_submitting(pool, store, monkeypatch):
    submit, calls = HelperClient.submit, []

    def slow(self, *arguments):
        wait_for(lambda: not calls or "go on" in calls)
        calls.append("submit")
        return submit(self, *arguments)

    monkeypatch.setattr(HelperClient, "submit", slow)
    with Client(store=store) as client:
        job = client.submit([["echo", n] for n in range(5)], batch_size=2)
        assert job.wait([0]).state == "complete"
        assert [result.state for result in job.status([2, 3, 4]).subjobs] == ["submitting"] * 3
        assert job.state == "submitting"
        calls.append("go on")
        subjobs = job.wait().subjobs
    assert [Path(result.stdout).read_text() for result in subjobs] == [f"{n}\n" for n in range(5)]
    assert len({result.external_id.partition(".")[0] for result in subjobs}) == 3


@pytest.mark.core
@pytest.mark.parametrize("kind", ["queued_htcondor", "queued_condor"])
@pytest.mark.parametrize("keep_going", [True, False])
def test_one_rejected_subjob_in_a_batch(pool, tmp_path, kind, keep_going):
    work = [JobSpec(["true"], cwd=tmp_path / ("absent" if n == 2 else "")) for n in range(5)]
    with Client({"manager": {"type": kind}}) as client:
        subjobs = client.submit(work, keep_going=keep_going).wait().subjobs
    assert [result.failure for result in subjobs] == [None, None, "submit", *[None if keep_going else "submit"] * 2]
    assert "absent" in subjobs[2].message
    pools.assert_empty(pool)


def test_a_missing_input_stops_later_batches_too(pool):
    with Client() as client:
        job = client.submit([JobSpec(["true"], inputs=["absent"]), ["true"]], keep_going=False, batch_size=1)
        assert [result.failure for result in job.wait().subjobs] == ["files", "submit"]


def test_a_schedd_outage_during_submission_passes(pool):
    # A schedd that is killed just as it starts a job keeps that job until its lease is over.
    with Client({"manager": {"job_lease_duration": 20}}) as client:
        job = client.submit([["true"]] * 4, max_in_flight=1)
        results = job.results()
        next(results)
        pools.restart_schedd(pool)
        assert [(result.state, result.attempt) for result in results] == [("complete", 1)] * 3
    pools.assert_empty(pool)


def test_retry_with_more_memory(pool, tmp_path):
    hog = f"import os; kept = b'x' * 300_000_000; os.system({until_file(tmp_path / 'go')!r})"
    with Client() as client:
        job = client.submit(JobSpec([sys.executable, "-c", hog], settings={"request_memory": "128M"}))
        assert job.wait().subjobs[0].failure == "memory"
        (tmp_path / "go").touch()
        job.retry(memory="1G")
        [result] = job.wait().subjobs
    assert (result.state, result.earlier[0].failure) == ("complete", "memory")
    pools.assert_empty(pool)
    [ad] = pools.history(pool, f"ClusterId == {result.external_id.partition('.')[0]}", "RequestMemory")
    assert ad["RequestMemory"] == 1024


def test_reconcile_removes_our_unowned_clusters_and_no_others(pool, new_store, tmp_path):
    def cluster(job):
        return int(job.wait_submitted().subjobs[0].external_id.partition(".")[0])

    (tmp_path / "foreign").write_text("executable = /bin/true\nrequirements = false\nqueue\n")
    kept = {int(pool.run("condor_submit", "-terse", tmp_path / "foreign").partition(".")[0])}
    with Client(store=new_store()) as neighbour:
        kept.add(cluster(neighbour.submit(JobSpec(["true"], settings=NEVER), name="lost")))
    store = new_store()
    with Client(store=store) as client:
        kept.add(cluster(client.submit(JobSpec(["true"], settings=NEVER), name="live")))
        lost = cluster(client.submit(JobSpec(["true"], settings=NEVER), name="lost"))
    with Client(store=store) as client:
        with closing(open_store(store)) as opened:  # As after restoring a backup.
            opened.delete_job("lost", opened.uid_of("lost"))
        assert client.reconcile() == (0, 0, [f"{lost}.0"], [])
        assert "No machine can ever match" in client.job("live").why_idle()[0]
    pools.assert_empty(pool, f"ClusterId == {lost}")
    assert {ad["ClusterId"] for ad in pools.queue(pool, "JobStatus == 1")} == kept


def test_a_job_is_not_submitted_until_its_barrier_is_open(pool, monkeypatch):
    def down(*arguments):
        raise ScheddError("down")

    with Client({"manager": {"outage_grace": 0}}) as client:
        with monkeypatch.context() as patch, pytest.raises(ScheddError):
            patch.setattr(HelperClient, "edit", down)
            client.submit(JobSpec(["true"], settings=NEVER), name="job").wait_submitted()
        assert len(pools.closed(pool)) == 1
        client.job("job").wait_submitted()
        assert len(pools.queue(pool)) == 1 and not pools.closed(pool)
