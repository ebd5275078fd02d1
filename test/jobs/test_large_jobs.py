"""A large job gives the true answers from a few reads. The tests count the rows that are read from the store."""

import asyncio
import contextlib
import json
import os
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import wait_for
from support.large import COMPLETE, FAILED, add_finished_jobs, give_outcomes

from pulsar_like import Client, JobSpec, StoreError
from pulsar_like.cli import main
from pulsar_like.jobs import describing, loop, polling
from pulsar_like.stores import open_store

SIZE = 6000


def work(size=SIZE, changed=()):
    return [JobSpec(["echo", "new" if n in changed else n], label=f"row-{n}") for n in range(size)]


@contextlib.contextmanager
def dying_client(store, **options):
    """A client that sends nothing, as if it were killed first."""
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setattr(loop.Loop, "follow", lambda *_: None)
        patch.setattr(loop.Loop, "send_new_job", lambda *_: None)
        client = Client(store=store, recover=False, **options)
        stack.callback(client.close, wait=False)
        yield client


def prepare(store, finished, size=SIZE, failed=(), **options):
    with dying_client(store) as client:
        job = client.submit(work(size), name="job", **options)
        give_outcomes(job, finished, lambda index: FAILED if index in failed else COMPLETE)


@pytest.fixture
def reads(store, monkeypatch):
    """Counts the calls to the store that read, and the rows that they give."""
    with closing(open_store(store)) as opened:
        kind, counts = type(opened), Counter()

    def counted(read):
        def call(*arguments, **options):
            found = read(*arguments, **options)
            counts.update(calls=1, rows=len(found))
            return found

        return call

    for name in ("read", "subjobs", "find", "count", "job_rows"):
        monkeypatch.setattr(kind, name, counted(getattr(kind, name)))
    return counts


def command(store, verb, *arguments):
    done = CliRunner().invoke(main, [verb, "--store", store, *arguments], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


@pytest.mark.parametrize("finished", [50, SIZE - 50])
def test_counts_and_single_subjobs_cost_a_few_reads(store, reads, finished):
    prepare(store, range(finished), failed={7})
    reads.clear()
    with Client(store=store) as client:
        job = client.job("job")
        assert job.counts == {"failed": SIZE - finished + 1, "complete": finished - 1} and len(job) == SIZE
        assert (job[7].failure, job[-1].interrupted, job["row-3456"].command[1]) == ("exit_code", True, "3456")
        assert job.status([3]).counts == {"complete": 1}
    assert job[finished - 1].state == "complete"  # The client has been closed.
    assert reads["rows"] < 700
    Path(job[3].stdout).parent.mkdir(parents=True)
    Path(job[3].stdout).write_text("three\n")
    for arguments, text in (
        (["status"], f"{finished - 1:,} complete"),
        (["status", "job"], "1 failed (exit_code): subjob 7 (row-7)"),
        (["status", "job", "--index", "7"], "failed (exit_code)"),
        (["logs", "job", "--index", "row-3"], "three"),
    ):
        reads.clear()
        assert text in command(store, *arguments)
        assert reads["rows"] < 200, arguments
    assert command(store, "logs", "job") == "==> 3 (row-3) <==\nthree\n"


def test_an_updated_job_is_as_cheap_and_counts_only_its_present_subjobs(store, reads):
    prepare(store, range(SIZE), failed={7, 4000})
    with Client(store=store) as client:
        before = client.job("job")
        with Client(store=store) as other:
            job = other.submit(work(changed={20, 5000})[10:], name="job", update=True)
            assert tuple(job.changes) == (0, 2, 1, 10, SIZE - 13)
            assert job.wait(brief=True).counts == {"complete": SIZE - 10}
        assert before[3000].label == "row-3010"  # The rows that this handle began with have been deleted.
    reads.clear()
    with Client(store=store) as client:
        job = client.job("job")
        assert job.counts == {"complete": SIZE - 10}
        assert (job["row-5000"].index, job[4990].attempt, job[4991].attempt) == (4990, 2, 1)
        assert Path(job[4990].stdout).read_text() == "new\n"
    assert reads["rows"] < 100


def test_a_label_is_found_after_another_client_has_updated_the_job(store):
    prepare(store, range(1200), size=1200)
    with Client(store=store) as client:
        job = client.job("job")
        with Client(store=store) as other:
            other.submit(work(1200)[10:], name="job", update=True).wait_submitted(brief=True)
        assert job["row-500"].index == 490


def test_a_subjob_that_another_client_has_retried_is_counted_as_it_now_is(store):
    prepare(store, range(1500), size=1500, failed={7, 1400})
    with Client(store=store) as watching, Client(store=store) as retrying:
        watched = watching.job("job")
        assert retrying.job("job").retry() == [7, 1400]
        retrying.job("job").wait(brief=True)
        assert watched.counts == watched.status(brief=True).counts == {"complete": 1500}
    with Client(store=store) as client:
        assert client.job("job").counts == {"complete": 1500}


def test_a_cancel_just_before_a_batch_is_no_error_of_its_sender(store, monkeypatch):
    prepare(store, [], size=1200)
    with Client(store=store, recover=False) as client, Client(store=store, recover=False) as other:
        job, launch = client.job("job"), type(client.manager()).launch
        monkeypatch.setattr(
            type(client.manager()), "launch", lambda *a: other.job("job").cancel(brief=True) and launch(*a)
        )
        assert job.wait_submitted(brief=True).counts == {"cancelled": 1200}


def test_results_raise_for_a_damaged_record_that_is_counted_as_finished(tmp_path):
    store = str(tmp_path / "store.db")
    prepare(store, range(1200), size=1200)
    with closing(sqlite3.connect(store)) as db, db:
        db.execute("UPDATE subjobs SET data = 'junk' WHERE position = 1199")
    with Client(store=store) as client:
        job = client.job("job")
        for _ in range(2):
            states = Counter()
            with pytest.raises(StoreError, match="damaged"):
                states.update(result.state for result in job.results())
            assert states == {"complete": 1199}
        assert [result.index for result in job.results([8])] == [8]


def test_waiters_get_each_outcome_once(store):
    prepare(store, range(10, SIZE), max_in_flight=4)

    async def indices(job):
        return [result.index async for result in job]

    with Client(store=store, recover=False) as client:
        job = client.job("job")
        assert sorted(result.index for result in job.results()) == list(range(SIZE))
        assert [result.index for result in job.results([5, 5000])] == [5, 5000]
        assert asyncio.run(indices(job)) == list(range(SIZE))
        assert [result.index for result in job.wait().subjobs] == list(range(SIZE))


def test_what_a_dead_submitter_never_touched_is_interrupted_until_it_is_sent_or_cancelled(store):
    prepare(store, range(100), size=1200, max_in_flight=2)
    with Client(store=store, recover=False) as client:
        assert [client.reconcile().not_submitted for _ in range(2)] == [1100, 0]
        job = client.job("job")
        assert job.status().counts == job.counts == {"failed": 1100, "complete": 100}
        assert job.indices("failed") == list(range(100, 1200)) and job.indices("submitting") == []
        assert "At least 21 failed (submit)" in command(store, "status", "job")
        assert len(json.loads(command(store, "status", "job", "--failed", "--json"))["subjobs"]) == 1100
        assert job.cancel(range(104, 1200)).counts == {"cancelled": 1096}
        assert job.retry([100], memory="1G") == [100]
        assert job.wait().counts == {"cancelled": 1096, "complete": 104}
        assert job[100].requested.memory_mib == 1024
        job.forget()


def test_a_callback_gets_the_outcomes_that_came_while_nobody_listened(store):
    with dying_client(store, on_outcome=lambda result: None) as client:
        client.submit(work(1001), name="job")
    with dying_client(store) as client:
        give_outcomes(client.job("job"), range(1001))
    for expected in (list(range(1001)), []):
        delivered = []
        with Client(store=store, on_outcome=lambda result: delivered.append(result.index)) as client:  # noqa: B023
            client.job("job").wait(brief=True)
        assert sorted(delivered) == expected


def test_finished_jobs_are_listed_without_a_call_for_each(store, reads):
    add_finished_jobs(store, 300)
    with dying_client(store) as client:
        give_outcomes(client.submit(work(3), name="unfinished"), [0])
    reads.clear()
    *finished, last = command(store, "status").splitlines()[-301:]
    assert len(finished) == 300 and all(line.endswith(" 1 complete") for line in finished)
    assert last.endswith("2 failed, 1 complete") and reads["calls"] < 40


def test_a_client_follows_only_the_oldest_subjobs_until_it_has_sent_them_all(pool, monkeypatch):
    monkeypatch.setattr(polling, "_MOST_POLLED_WHILE_SENDING", 20)
    with Client({"manager": {"type": "queued_htcondor", "requirements": "false"}}) as client:
        manager, launch, followed = client.manager(), client.manager().launch, []

        def slow_launch(jobs, keep_going):
            if len(jobs) == 1:
                wait_for(lambda: manager.engine.census().jobs.get("queued"))
                followed.append(manager.engine.census().jobs["queued"])
            return launch(jobs, keep_going)

        monkeypatch.setattr(manager, "launch", slow_launch)
        job = client.submit(work(101), batch_size=100)
        wait_for(lambda: job.counts == {"queued": 101})
        assert followed == [20]
        pool.run("condor_rm", job[100].external_id)
        assert job.wait([100]).subjobs[0].failure == "removed"
        assert job.cancel(brief=True).counts == {"failed": 1, "cancelled": 100}


@pytest.fixture
def small_directories(monkeypatch):
    monkeypatch.setattr(describing, "MOST_FLAT", 3)
    monkeypatch.setattr(describing, "PER_DIRECTORY", 2)


def relative_paths(job):
    return [os.path.relpath(result.stdout, job.directory) for result in job.wait().subjobs]


def test_very_many_outputs_are_spread_and_an_update_moves_none(small_directories):
    with Client() as client:
        assert relative_paths(client.submit(work(4))) == ["0/0.out", "0/1.out", "2/2.out", "2/3.out"]
        assert relative_paths(client.submit(work(2), name="job")) == ["0.out", "1.out"]
        job = client.submit(work(5, changed={1}), name="job", update=True)
        assert relative_paths(job) == ["0.out", "1.2.out", "2.out", "2/3.out", "4/4.out"]
        assert [piece.data for piece in job.logs()] == [b"0\n", b"new\n", b"2\n", b"3\n", b"4\n"]
        job.forget()
        assert not os.path.exists(job.directory)


@pytest.mark.parametrize("spool", [False, True])
def test_spread_outputs_and_event_logs_on_a_pool(pool, small_directories, spool):
    settings = {"type": "queued_htcondor", "query_interval": 0.5, "spool": spool}
    with Client({"manager": settings}) as client:
        job = client.submit(work(4))
        assert [Path(result.stdout).read_text() for result in job.wait().subjobs] == ["0\n", "1\n", "2\n", "3\n"]
        assert sorted(os.listdir(job.directory)) == ["0", "2"]
        assert len(list(Path(job.directory).glob("*/*.log"))) == (0 if spool else 2)
        assert len({result.external_id.partition(".")[0] for result in job}) == 1
