"""A large job gives the true answers from a few reads. The tests count what is read from the store."""

import asyncio
import contextlib
import json
import os
import random
import sqlite3
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import wait_for
from support.large import COMPLETE, FAILED, add_finished_jobs, give_outcomes

from pulsar_like import Client, JobSpec, StoreError
from pulsar_like.cli import main
from pulsar_like.htcondor import JobStatus
from pulsar_like.htcondor.ledger.base import load, update
from pulsar_like.jobs import codes, output_paths, subjob_table, watcher
from pulsar_like.jobs.cached_store import CachedStore
from pulsar_like.jobs.context import LaunchSlots
from pulsar_like.jobs.keys import Keys, runs_of
from pulsar_like.jobs.sender import Sender
from pulsar_like.jobs.subjob_table import SubjobTable
from pulsar_like.jobs.summaries import summarize
from pulsar_like.stores import open_store
from pulsar_like.stores.base import Store

SIZE = 6000


def work(size=SIZE, changed=()):
    return [JobSpec(["echo", "new" if n in changed else n], label=f"row-{n}") for n in range(size)]


@contextlib.contextmanager
def dying_client(store, **options):
    """A client that sends nothing, as if it were killed first."""
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setattr(Sender, "start", lambda *_, **__: None)
        client = Client(store=store, recover=False, **options)
        stack.callback(client.close, wait=False)
        yield client


def prepare(store, finished, size=SIZE, failed=(), **options):
    with dying_client(store) as client:
        job = client.submit(work(size), name="job", **options)
        give_outcomes(job, finished, lambda index: FAILED if index in failed else COMPLETE)


@pytest.fixture
def reads(store, monkeypatch):
    """Counts the attempts that are asked of the store, and the chunks of specs."""
    with closing(open_store(store)) as opened:
        kind, counts = type(opened), Counter()
    read, chunk = Store.read, kind.chunk
    monkeypatch.setattr(
        Store, "read", lambda self, ids, *a, **k: counts.update(attempts=len(ids)) or read(self, ids, *a, **k)
    )
    monkeypatch.setattr(kind, "chunk", lambda *arguments: counts.update(chunks=1) or chunk(*arguments))
    return counts


def let_writes_age(store):
    """For a moment, MongoDB lists the latest writes to every reader, which then reads them."""
    with closing(open_store(store)) as opened:
        wait_for(lambda: not opened.changes(opened.changes(None)[1])[0])


def command(store, verb, *arguments):
    done = CliRunner().invoke(main, [verb, "--store", store, *arguments], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


@pytest.mark.parametrize("finished", [50, SIZE - 50])
def test_counts_and_single_subjobs_cost_a_few_reads(store, reads, finished):
    prepare(store, range(finished), failed={7})
    let_writes_age(store)
    reads.clear()
    with Client(store=store) as client:
        job = client.job("job")
        assert job.counts == {"failed": SIZE - finished + 1, "complete": finished - 1} and len(job) == SIZE
        assert (job[7].failure, job[-1].interrupted, job["row-3456"].command[1]) == ("exit_code", True, "3456")
        assert job.status([3]).counts == {"complete": 1}
    assert job[finished - 1].state == "complete"  # The client has been closed.
    assert reads["attempts"] < 700 and reads["chunks"] <= 6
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
        assert reads["attempts"] < 200 and reads["chunks"] <= 5, arguments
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
    let_writes_age(store)
    reads.clear()
    with Client(store=store) as client:
        job = client.job("job")
        assert job.counts == {"complete": SIZE - 10}
        assert (job["row-5000"].index, job[4990].attempt, job[4991].attempt) == (4990, 2, 1)
        assert Path(job[4990].stdout).read_text() == "new\n"
    assert reads["attempts"] < 100 and reads["chunks"] <= 5


def test_a_label_is_found_after_another_client_has_updated_the_job(store):
    prepare(store, range(1200), size=1200)
    with Client(store=store) as client:
        job = client.job("job")
        with Client(store=store) as other:
            other.submit(work(1200)[10:], name="job", update=True).wait_submitted(brief=True)
        assert job["row-500"].index == 490


def test_the_subjobs_that_an_update_replaced_are_not_listed_at_each_opening(store):
    prepare(store, [], size=1200)
    with dying_client(store) as client:
        client.submit(work(1200, changed=range(1200)), name="job", update=True)
    with Client(store=store) as client:
        job = client.job("job")
        assert job.counts == {"failed": 1200}
        assert len(client._context.store.unsummarized(job._job.record.uid)) == 1  # That is the summary itself.


def test_a_summarized_subjob_that_is_retried_is_counted_as_it_now_is(store):
    prepare(store, range(1500), size=1500, failed={7, 1400})
    with Client(store=store) as watching, Client(store=store) as retrying:
        watched = watching.job("job")
        assert retrying.job("job").retry() == [7, 1400]
        retrying.job("job").wait(brief=True)
        assert watched.counts == {"failed": 2, "complete": 1498}
        assert watched.status(brief=True).counts == {"complete": 1500}
    with Client(store=store) as client:
        assert client.job("job").counts == {"complete": 1500}


def prepare_retried(directory):
    """Return a store with a job whose subjobs are to be sent again, which a new client knows only from the summary.

    It is SQLite, because a client of MongoDB also reads whatever has been written lately.
    """
    store = str(directory / "store.db")
    prepare(store, range(1200), size=1200, failed=range(1200))
    with dying_client(store) as client:
        client.job("job").retry()
    return store


def test_a_waiter_wakes_when_another_thread_reads_its_outcome_first(tmp_path, monkeypatch):
    store = prepare_retried(tmp_path)
    monkeypatch.setattr(watcher, "POLL_SECONDS", 3600)
    with ThreadPoolExecutor() as threads, dying_client(store) as client, dying_client(store) as other:
        job = client.job("job")
        waited = threads.submit(job.wait, [5])
        wait_for(lambda: job._context.cache.changed._waiters)
        give_outcomes(other.job("job"), [5])
        assert job[5].state == "complete"
        assert waited.result(20).counts == {"complete": 1}


def test_a_cancel_just_before_a_batch_is_no_error_of_its_sender(tmp_path, monkeypatch):
    store = prepare_retried(tmp_path)
    monkeypatch.setattr(watcher, "POLL_SECONDS", 3600)
    with Client(store=store, recover=False) as client, Client(store=store, recover=False) as other:
        job, for_batch = client.job("job"), LaunchSlots.for_batch
        monkeypatch.setattr(LaunchSlots, "for_batch", lambda *a: other.job("job").cancel(brief=True) and for_batch(*a))
        assert job.wait_submitted(brief=True).counts == {"cancelled": 1200}


def test_results_raise_for_a_damaged_record_that_the_summary_calls_finished(tmp_path):
    store = str(tmp_path / "store.db")
    prepare(store, range(1200), size=1200)
    with closing(sqlite3.connect(store)) as db, db:
        db.execute("UPDATE attempts SET data = 'junk' WHERE job_id LIKE '%.7'")
    with Client(store=store) as client:
        job = client.job("job")
        for _ in range(2):  # The second time, the damage is known from the start.
            states = Counter()
            with pytest.raises(StoreError, match="damaged"):
                states.update(result.state for result in job.results())
            assert states == {"complete": 1199}
        assert [result.index for result in job.results([8])] == [8]


def test_waiters_get_each_outcome_once_and_keep_few_attempts(store):
    prepare(store, range(10, SIZE), max_in_flight=4)

    async def indices(job):
        return [result.index async for result in job]

    with Client(store=store, recover=False) as client:
        job = client.job("job")
        assert sorted(result.index for result in job.results()) == list(range(SIZE))
        assert sum(job._job.table.in_memory(index) is not None for index in range(SIZE)) <= 3000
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


def test_a_callback_gets_the_outcomes_that_only_the_summary_has(store):
    with dying_client(store, on_outcome=lambda result: None) as client:
        client.submit(work(1001), name="job")
    with dying_client(store) as client:
        give_outcomes(client.job("job"), range(1001))
    for expected in (list(range(1001)), []):
        delivered = []
        with Client(store=store, on_outcome=lambda result: delivered.append(result.index)) as client:  # noqa: B023
            client.job("job").wait(brief=True)
        assert sorted(delivered) == expected


def test_a_job_without_a_summary_gets_one_and_a_damaged_summary_is_not_believed(store, reads, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(CachedStore, "_summarize_if_due", lambda *_: None)
        prepare(store, range(1500), size=1500, failed={7})
    for most_reads in (4000, 10):
        reads.clear()
        with Client(store=store) as client:
            assert client.job("job").counts == {"failed": 1, "complete": 1499}
        assert reads["attempts"] < most_reads
    with closing(open_store(store)) as opened:
        summary = load(opened, [f"{opened.job('job').uid}.summary"])
        update(opened, summary, lambda attempt: attempt._replace(notes=dict.fromkeys(attempt.notes, "junk")))
    with Client(store=store) as client:
        assert client.job("job").counts == {"failed": 1, "complete": 1499}


def test_finished_jobs_are_listed_without_a_call_for_each(store, monkeypatch):
    add_finished_jobs(store, 300)
    with dying_client(store) as client:
        give_outcomes(client.submit(work(3), name="unfinished"), [0])
    calls = Counter()
    for name in ("read", "job"):
        real = getattr(Store, name)
        monkeypatch.setattr(Store, name, lambda *a, real=real, **k: calls.update([real]) or real(*a, **k))
    *finished, last = command(store, "status").splitlines()[-301:]
    assert len(finished) == 300 and all(line.endswith(" 1 complete") for line in finished)
    assert last.endswith("2 failed, 1 complete") and calls.total() < 40


def test_a_client_that_only_sends_follows_the_oldest_and_a_waiter_follows_all(pool, monkeypatch):
    for module in (subjob_table, watcher):
        monkeypatch.setattr(module, "BULK", 50)
    monkeypatch.setattr(watcher, "_SENDING_SECONDS", 3600)
    with Client({"manager": {"type": "queued_htcondor", "requirements": "false"}}) as client:
        job, engine = client.submit(work(1001)), client.manager().engine
        assert job.wait_submitted().counts == {"queued": 1001}
        wait_for(lambda: engine.census().jobs.get("queued"))
        assert engine.census().jobs["queued"] <= 50 and len(job._job.table._kept) == 50
        pool.run("condor_rm", job[1000].external_id)
        assert job.wait([1000]).subjobs[0].failure == "removed"
        assert job.cancel(brief=True).counts == {"failed": 1, "cancelled": 1000}


class Disturbed:
    """A store before each of whose calls others write or summarize, and whose caller may be killed in mid-call."""

    def __init__(self, store, chance, disturb):
        self._store, self._chance, self._disturb = store, chance, disturb

    def __getattr__(self, name):
        def call(*arguments):
            self._disturb()
            if name == "mark_summarized" and self._chance.random() < 0.3:
                self._store.mark_summarized(arguments[0][::2])
                raise StoreError("killed")
            return getattr(self._store, name)(*arguments)

        return call if callable(getattr(self._store, name)) else getattr(self._store, name)


def test_the_summary_stays_true_through_races_and_kills(store):
    chance, job_ids = random.Random(1), [f"aa.{index}" for index in range(6)]
    states = ("submitting", "running", "complete", "failed", "cancelled")

    def change():
        state = JobStatus(chance.choice(states))
        update(opened, load(opened, chance.sample(job_ids, 2)), lambda attempt: attempt._replace(status=state))

    def summarize_some(through):
        with contextlib.suppress(StoreError):
            summarize(through, "aa", chance.sample(job_ids, 5), lambda _: None)

    def disturb():
        if chance.random() < 0.5:
            change()
        if chance.random() < 0.4:
            summarize_some(opened)

    def attached(through):
        cache = CachedStore(through)
        return cache.attach(SubjobTable("aa", 6, read=cache.read_for_table))

    def is_true(table):
        return list(table.codes) == [codes.code_of(a) if a.revision else 0 for a in load(opened, job_ids)]

    with closing(open_store(store)) as opened:
        for _ in range(25):
            summarize_some(Disturbed(opened, chance, disturb))
            assert is_true(attached(opened))
            change()
            racing = Disturbed(opened, chance, lambda: chance.random() < 0.5 and summarize_some(opened))
            assert is_true(attached(racing))


@pytest.mark.parametrize("seed", range(5))
def test_keys_map_both_ways(seed):
    chance = random.Random(seed)
    numbers = [n for start in chance.sample(range(0, 100, 10), 7) for n in range(start, start + chance.randint(1, 10))]
    listed = [f"{number}{chance.choice(['', '', '', '-aa', '-bb'])}" for number in numbers]
    keys = Keys(runs_of(listed))
    assert list(map(keys.key, range(len(listed)))) == listed
    for key in (f"{number}{suffix}" for number in range(101) for suffix in ("", "-aa", "-ab", "-bb", "x")):
        assert keys.index_of(key) == (listed.index(key) if key in listed else None)


@pytest.fixture
def small_directories(monkeypatch):
    monkeypatch.setattr(output_paths, "MOST_FLAT", 3)
    monkeypatch.setattr(output_paths, "PER_DIRECTORY", 2)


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


def test_the_paths_of_format_1_stay(small_directories, monkeypatch):
    with Client() as client:
        with monkeypatch.context() as patch:
            patch.setattr("pulsar_like.jobs.client.flat_outputs_of_new_job", lambda size: None)
            assert relative_paths(client.submit(work(4), name="job")) == ["0.out", "1.out", "2.out", "3.out"]
        assert relative_paths(client.submit(work(5), name="job", update=True))[3:] == ["3.out", "4/4.out"]


@pytest.mark.parametrize("spool", [False, True])
def test_spread_outputs_and_event_logs_on_a_pool(pool, small_directories, spool):
    settings = {"type": "queued_htcondor", "query_interval": 0.5, "spool": spool}
    with Client({"manager": settings}) as client:
        job = client.submit(work(4))
        assert [Path(result.stdout).read_text() for result in job.wait().subjobs] == ["0\n", "1\n", "2\n", "3\n"]
        assert sorted(os.listdir(job.directory)) == ["0", "2"]
        assert len(list(Path(job.directory).glob("*/*.log"))) == (0 if spool else 2)
        assert len({result.external_id.partition(".")[0] for result in job}) == 1
