"""A submitter stops after it has recorded a cluster, and before it has opened the cluster's start barrier."""

import contextlib
import threading
from unittest.mock import Mock

import pytest
from support import pools

from pulsar_like import Client, JobSpec, ScheddError
from pulsar_like.htcondor import Engine
from pulsar_like.htcondor.schedd.helper import HelperClient
from pulsar_like.jobs import closing
from pulsar_like.jobs.loop import Loop

# No poll asks the schedd within a test, so only recovery can open the barrier.
CONFIG = {"manager": {"outage_grace": 0, "query_interval": 3600}}
IDLE = JobSpec(["true"], settings={"requirements": "false"})


@contextlib.contextmanager
def unanswered(*calls):
    def fail(*_):
        raise ScheddError("no answer")

    with pytest.MonkeyPatch.context() as patch:
        for call in calls:
            patch.setattr(HelperClient, call, fail)
        yield


@pytest.fixture
def left_closed(pool):
    with unanswered("edit"), pytest.raises(ScheddError), Client(CONFIG) as client:
        client.submit([IDLE], name="job").wait_submitted()
    assert pools.closed(pool)
    yield
    with Client(CONFIG) as client:
        client.job("job").cancel()


def test_a_recovery_during_an_outage_leaves_the_barrier_to_the_next_one(pool, left_closed):
    with unanswered("query", "edit"), Client(CONFIG) as client:
        assert "no answer" in client.reconcile().problems[0]
    Client(CONFIG).close()
    assert not pools.closed(pool)


def test_a_submit_during_an_outage_does_not_pass_for_finished(pool, left_closed):
    with unanswered("query", "edit"), pytest.raises(ScheddError), Client(CONFIG, recover=False) as client:
        client.submit([IDLE], name="job").wait_submitted()
    with Client(CONFIG, recover=False) as client:
        assert client.submit([IDLE], name="job").wait_submitted().state == "queued"
    assert not pools.closed(pool)


def test_an_update_opens_the_barriers_of_the_rows_that_it_keeps(pool, left_closed):
    with Client(CONFIG, recover=False) as client:
        report = client.submit([IDLE, IDLE], name="job", update=True).wait_submitted()
    assert report.counts == {"queued": 2} and not pools.closed(pool)


def test_recovery_does_not_fail_the_rows_of_a_job_that_this_client_has_just_submitted_again(pool, monkeypatch):
    with unanswered("submit"), pytest.raises(ScheddError), Client(CONFIG) as client:
        client.submit([IDLE], name="job").wait_submitted()
    with Client(CONFIG, recover=False) as client:
        with monkeypatch.context() as patch:
            patch.setattr(Loop, "_start_thread", lambda _: None)
            job = client.submit([IDLE], name="job")
            client.recover()
        [result] = job.wait_submitted().subjobs
        job.cancel()
    assert (result.state, result.attempt) == ("queued", 1)


def test_a_wait_sits_out_an_outage_in_which_the_barrier_cannot_be_checked(pool, monkeypatch):
    config, refusals = {"manager": {**CONFIG["manager"], "outage_grace": 600}}, []
    with monkeypatch.context() as patch, pytest.raises(RuntimeError), Client(config) as client:
        patch.setattr(HelperClient, "edit", Mock(side_effect=RuntimeError))
        client.submit([IDLE], name="job").wait_submitted()
    open_barriers = Engine.open_barriers

    def after_two_refusals(engine, job_ids):
        if len(refusals) < 2:
            refusals.append(job_ids)
            raise ScheddError("no answer")
        open_barriers(engine, job_ids)

    monkeypatch.setattr(Engine, "open_barriers", after_two_refusals)
    with Client(config, recover=False) as client:
        job = client.job("job")
        assert job.wait_submitted().state == "queued"
        assert len(refusals) == 2 and not pools.closed(pool)
        job.cancel()


def test_a_repeated_submit_leaves_the_schedd_to_the_loop(pool, left_closed, monkeypatch):
    """A Ctrl-C in such a call would leave the lease with a live client that does not follow the job."""
    with Client(CONFIG, recover=False) as client:
        with monkeypatch.context() as patch:
            patch.setattr(Loop, "_start_thread", lambda _: None)
            patch.setattr(HelperClient, "query", query := Mock(return_value=[]))
            job = client.submit([IDLE], name="job")
        query.assert_not_called()
        job.wait_submitted()
    assert not pools.closed(pool)


def test_a_submit_does_not_pass_for_finished_if_one_of_several_schedds_fails_before_the_opening(pool, tmp_path):
    (tmp_path / "same pool").write_text(pool.config_file.read_text())
    two_ways = [{"htcondor_config": str(path)} for path in (pool.config_file, tmp_path / "same pool")]
    config = {"manager": {**CONFIG["manager"], "htcondor_pools": two_ways}}
    with unanswered("edit"), pytest.raises(ScheddError, match="no answer"), Client(config) as client:
        client.submit([IDLE], name="job").wait_submitted()
    assert pools.closed(pool)
    with Client(config) as client:
        assert not pools.closed(pool)
        client.job("job").cancel()


def test_a_batch_that_is_on_its_way_when_its_client_closes_is_opened(pool, monkeypatch):
    submit, submitted = HelperClient.submit, threading.Event()

    def submit_until_closed(*arguments):
        cluster = submit(*arguments)
        submitted.set()
        client._session.closed.wait()
        return cluster

    monkeypatch.setattr(HelperClient, "submit", submit_until_closed)
    monkeypatch.setattr(closing, "_LAST_BATCH_SECONDS", 120)
    client = Client(CONFIG)
    client.submit([IDLE])
    assert submitted.wait(90)
    client.close(wait=False)
    assert len(pools.queue(pool)) == 1 and not pools.closed(pool)
