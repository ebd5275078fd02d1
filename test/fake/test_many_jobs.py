"""What it costs a schedd to follow and remove many jobs, counted in calls and ads, and that only our jobs are hit."""

import random
import re

import pytest
from support import wait_for

from pulsar_like.htcondor import Attempt, Engine, JobSpec, MemoryLedger, ScheddError
from pulsar_like.htcondor.engine import launch, removals
from pulsar_like.htcondor.eventlog.log_file import EventLog
from pulsar_like.htcondor.schedd import constraints, lookup
from pulsar_like.htcondor.schedd.base import REMOVE
from pulsar_like.htcondor.schedd.lookup import Lookup
from pulsar_like.htcondor.testing import FakeSchedd

TRUE = JobSpec(["/bin/true"])
REAL = [pytest.param(kind, marks=pytest.mark.daemons) for kind in ("helper", "tools")]


class CountingSchedd(FakeSchedd):
    def __init__(self):
        super().__init__()
        self.ads_sent, self.removals = [], []

    def query(self, constraint, attributes):
        ads = super().query(constraint, attributes)
        self.ads_sent.append(len(ads))
        return ads

    def act(self, action, constraint):
        self.removals.append(constraint)
        super().act(action, constraint)


@pytest.fixture
def schedd():
    with CountingSchedd() as fake:
        yield fake


@pytest.fixture
def new_engine(schedd, tmp_path):
    ledger = MemoryLedger()
    return lambda: Engine(ledger, log_directory=str(tmp_path))


def launched(engine, count, prefix="j"):
    return list(engine.launch({f"{prefix}{n}": TRUE for n in range(count)}))


def operands(constraint):
    return len(re.findall(r'"[^"]*"|\w+', constraint))


@pytest.mark.parametrize(
    "jobs",
    [
        [(cluster, 0) for cluster in range(1, 20_000, 2)],
        [(cluster, None) for cluster in range(1, 10_001)],
        [(cluster, proc) for cluster in range(1, 21) for proc in range(0, 1000, 2)],
    ],
    ids=["one-job clusters", "whole clusters", "every other proc"],
)
def test_the_constraints_for_10000_jobs_are_few_and_have_few_operands(jobs):
    attempts = [Attempt("j", tag=f"pl-{cluster:020x}", cluster=cluster, proc=proc) for cluster, proc in jobs]
    texts = Lookup(FakeSchedd()).constraints(attempts)
    assert len(texts) <= 4 and sum(map(operands, texts)) < 2000 and max(map(len, texts)) < 120_000


@pytest.mark.core
def test_lists_match_our_procs_and_no_others_that_have_their_ids_or_tags(client, monkeypatch):
    monkeypatch.setattr(constraints, "_FEWEST_ITEMS", 1)
    monkeypatch.setattr(constraints, "MOST_CHARACTERS", 300)
    rng, queue = random.Random(1), {}
    tags = [*(f"pl-{n}" for n in range(9)), "PL-1", "pl_1", "Z", "a, b", 'a"b', "7", "é"]
    for value in [*('"' + tag.replace('"', '\\"') + '"' for tag in tags), "7", "undefined"]:
        cluster, _ = client.submit(f"executable = /bin/true\nhold = true\nMy.PulsarLikeTag = {value}\nqueue 12\n")
        queue[cluster] = tags[len(queue)] if len(queue) < len(tags) else None
    finder = Lookup(client)

    def matched(texts):
        ads = [ad for text in texts for ad in client.query(text, ["ClusterId", "ProcId"])]
        return {(ad["ClusterId"], ad["ProcId"]) for ad in ads}

    for chosen in (tags, tags[1:9] + tags[10:14], tags[2:]):
        expected = {(cluster, proc) for cluster, tag in queue.items() if tag in chosen for proc in range(12)}
        assert matched([constraints.having_any("PulsarLikeTag", chosen)]) == expected

    attempts, expected = [], set()
    for number, (cluster, tag) in enumerate(queue.items()):
        # These are attempts from before the schedd was reset, whose ids other jobs have now.
        for other in {"pl-1", "pl-2", "7", "undefined"} - {tag}:
            attempts += [Attempt("old", tag=other, cluster=cluster, proc=proc) for proc in (None, 0, 5)]
        procs = [None] if number % 5 == 4 else rng.sample(range(12), 5)
        if tag:
            attempts += [Attempt("ours", tag=tag, cluster=cluster, proc=proc) for proc in procs]
            expected |= {(cluster, proc) for proc in (range(12) if None in procs else procs)}
    finder.act(REMOVE, attempts)
    assert matched(["JobStatus == 5"]) == {(cluster, proc) for cluster in queue for proc in range(12)} - expected


@pytest.mark.parametrize("client", REAL, indirect=True)
@pytest.mark.core
def test_a_real_schedd_takes_the_longest_constraints(client):
    cluster, _ = client.submit(f'executable = /bin/true\nhold = true\nMy.PulsarLikeTag = "pl-{3000:020x}"\nqueue\n')
    attempts = [Attempt(f"j{n}", tag=f"pl-{n:020x}", cluster=cluster + n % 3000, proc=0) for n in range(4000)]
    finder = Lookup(client, lookup.Tagging(job=None))
    assert list(finder.queued(attempts)) == ["j3000"]
    finder.act(REMOVE, attempts)
    assert [ad["JobStatus"] for ad in finder.find(attempts[:3500], ["JobStatus"])["j3000"]] == [3]
    assert set(finder.departed(attempts[:3500], [])) <= {"j3000"}


def test_a_cancel_of_one_job_clusters_takes_one_removal_and_lists_nothing(schedd, new_engine, monkeypatch):
    monkeypatch.setattr(launch, "BATCH_SIZE", 1)
    engine = new_engine()
    jobs, others = launched(engine, 250), launched(engine, 5, "other")
    schedd.ads_sent.clear()
    engine.kill(jobs), engine.drain()
    assert [job.job_id for job in schedd.queue] == others
    assert len(schedd.removals) == 1 and schedd.ads_sent == [0]


def test_a_large_cancel_begins_to_remove_its_last_jobs_before_it_records_the_first(schedd, new_engine, monkeypatch):
    monkeypatch.setattr("pulsar_like.htcondor.engine.engine._FEWEST_PER_CANCEL", 10)
    engine, recorded = new_engine(), []
    jobs = launched(engine, 35)
    schedd.job("j3").finish()

    def act(action, constraint):
        FakeSchedd.act(schedd, action, constraint)
        cancelled = [job_id for job_id, attempt in engine.ledger.read(jobs).items() if attempt.status.final]
        assert {job.job_id for job in schedd.jobs if job.state == "removed"} <= set(cancelled)
        recorded.append(cancelled)

    monkeypatch.setattr(schedd, "act", act)
    states = [status.state for status in engine.kill(jobs).values()]
    assert states == ["cancelled"] * 3 + ["complete"] + ["cancelled"] * 31
    assert recorded == [jobs[23:], jobs[11:], jobs] and not schedd.queue


def leaving_slowly(schedd, per_second):
    """From now on, removed jobs leave the queue one after the other."""
    began, order = schedd.timer.now(), {job: number for number, job in enumerate(schedd.jobs, 1)}
    schedd._may_leave = lambda job: order[job] <= (schedd.timer.now() - began) * per_second


def test_drain_waits_while_jobs_leave_and_no_longer(schedd, new_engine):
    engine = new_engine()
    jobs = launched(engine, 40)
    leaving_slowly(schedd, 0.2)
    engine.kill(jobs[:20]), engine.drain(30)
    assert len(schedd.queue) == 20 and not engine.census().pending_removals

    leaving_slowly(schedd, 0)
    engine.kill(jobs[20:])
    began = schedd.timer.now()
    with pytest.raises(ScheddError, match="20 ended job"):
        engine.drain(30)
    assert schedd.timer.now() - began == pytest.approx(30, abs=0.1)


def test_neither_the_progress_of_other_jobs_nor_any_at_shutdown_renews_the_timeout(schedd, new_engine):
    engine = new_engine()
    jobs = launched(engine, 40)
    leaving_slowly(schedd, 0.2)
    engine.kill(jobs)
    began = schedd.timer.now()
    with pytest.raises(ScheddError, match="1 ended job"):
        engine.drain(30, jobs[-1:])
    engine.shutdown(30)
    assert schedd.timer.now() - began == pytest.approx(60, abs=0.1)


def test_while_the_first_jobs_are_leaving_the_later_ones_are_seldom_listed(schedd, new_engine, monkeypatch):
    monkeypatch.setattr(launch, "BATCH_SIZE", 20)
    monkeypatch.setattr(lookup, "_ADS_PER_PART", 20)
    monkeypatch.setattr(removals, "_MANY_LEAVING", 5)
    engine = new_engine()
    jobs = launched(engine, 100)
    schedd._may_leave = lambda job: job["ClusterId"] > 1
    schedd.ads_sent.clear()
    engine.kill(jobs)
    assert {job.state for job in schedd.jobs} == {"removed"} and set(schedd.ads_sent) == {20}
    engine.drain(30, jobs[20:])  # The first ones are stuck, which must not keep the others unconfirmed.
    assert engine.census().pending_removals == 20


def test_a_new_process_gets_the_ads_of_closed_jobs_only(schedd, new_engine):
    jobs = launched(new_engine(), 50)
    schedd.fail_next(KeyboardInterrupt(), "edit")
    with pytest.raises(KeyboardInterrupt):
        launched(new_engine(), 2, "closed")
    schedd.timer.sleep(10)
    schedd.ads_sent.clear()
    engine = new_engine()
    engine.status([*jobs, "closed0", "closed1"])
    assert max(schedd.ads_sent) == 2 and all(job.can_start for job in schedd.jobs)
    schedd.timer.sleep(10), engine.status(jobs)
    schedd.ads_sent.clear()
    schedd.timer.sleep(10), engine.status(jobs)
    assert not schedd.ads_sent
    schedd.timer.sleep(200), engine.status(jobs)
    assert schedd.ads_sent == [52]


def test_jobs_that_have_only_been_submitted_share_a_summary_and_part_at_their_next_event(client, tmp_path):
    log = EventLog(str(tmp_path / "log"))
    cluster, _ = client.submit(f"executable = /bin/true\nrequirements = false\nlog = {log.path}\nqueue 30\n")

    def summaries():
        log.poll()
        return [log.summary(cluster, proc) for proc in range(30)]

    wait_for(lambda: all(summaries()))
    assert len(set(summaries())) == 2 and log.summary(cluster, 30) is None
    client.act(REMOVE, f"ClusterId == {cluster} && ProcId == 7")
    wait_for(lambda: summaries()[7].ended)
    assert [summary.proc for summary in summaries() if summary.ended] == [7] and len(set(summaries())) == 3
