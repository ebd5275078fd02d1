"""What following jobs costs the schedd, and what happens when the log or the schedd lets the monitor down."""

import os
import threading
import time

import pytest
from support import pools, until_file, wait_for
from support.driving import NEVER_STARTS, Tap, finish, outcomes, reaches, shell, timer_showing

from pulsar_like import ScheddError, StoreError
from pulsar_like.htcondor import Destination, Engine, MemoryLedger
from pulsar_like.htcondor.engine import launch


class Rig:
    """An engine on a real pool, whose clock the test moves on."""

    def __init__(self, directory, client):
        self.directory, self.logs, self.ahead, self.tap = directory, directory / "logs", 0, Tap()
        self.others = set(threading.enumerate())
        (directory / "kept").mkdir()
        self.logs.symlink_to("kept")
        destination = Destination({"htcondor_client": client})
        self.engine = Engine(
            MemoryLedger(), destination, log_directory=self.logs, timer=timer_showing(self.now), clients=self.tap
        )

    def now(self):
        return time.time() + self.ahead

    def launch(self, count, line="true", prefix="j", **settings):
        jobs = {f"{prefix}{n}": shell(line, self.directory, settings=settings) for n in range(count)}
        return list(self.engine.launch(jobs))

    def poll(self, job_ids, after=0):
        """The distinct outcomes at a poll some seconds from now. The tap has that poll's calls."""
        self.ahead += after
        self.tap.calls.clear()
        self.engine.status(job_ids)
        wait_for(lambda: "pulsar_like worker" not in {one.name for one in set(threading.enumerate()) - self.others})
        return set(outcomes(self.engine.status(job_ids)).values())

    def lose_logs(self):
        """In one step, or the schedd makes the directory again for its next event."""
        (self.directory / "file").touch()
        (self.directory / "file").replace(self.logs)


@pytest.fixture(params=["helper", "tools"])
def rig(request, pool, tmp_path):
    built = Rig(tmp_path, request.param)
    yield built
    built.engine.shutdown()


@pytest.mark.parametrize("count", [10, 1000])
def test_schedd_calls_do_not_grow_with_the_jobs(rig, pool, count, monkeypatch):
    monkeypatch.setattr(launch, "BATCH_SIZE", 40)
    jobs = rig.launch(count, **NEVER_STARTS)
    descriptors = len(os.listdir("/proc/self/fd"))
    for _ in range(3):
        assert rig.poll(jobs, after=10) == {"queued"} and not rig.tap.calls
    assert rig.poll(jobs, after=180) == {"queued"} and rig.tap.count() == {"query": 1}
    assert len(os.listdir("/proc/self/fd")) <= descriptors

    rig.tap.calls.clear()
    assert len(rig.engine.why_idle(jobs)) == count
    assert rig.tap.count()["query"] <= 3 and rig.tap.count()["machines"] <= 20  # One or two for each clause.

    rig.tap.calls.clear()
    rig.engine.kill(jobs[::2]), rig.engine.drain(100)
    assert rig.tap.count()["act"] == 1
    assert sorted(ad["PulsarLikeJob"] for ad in pools.queue(pool, "true", "PulsarLikeJob")) == sorted(jobs[1::2])

    rig.lose_logs()
    pools.empty(pool)
    assert rig.poll(jobs[1::2]) == {"queued"} and not rig.tap.calls
    assert rig.poll(jobs[1::2], after=61) == {"removed"} and rig.tap.count() == {"query": 1, "history": 1}


def test_of_silent_jobs_only_those_that_are_not_idle_are_asked_about_in_full(rig, pool):
    jobs = rig.launch(3, **NEVER_STARTS)
    assert rig.poll(jobs) == {"queued"}
    assert rig.poll(jobs, after=200) == {"queued"}
    [(_, _, attributes)] = rig.tap.calls
    assert {name for name in attributes if not name.startswith("PulsarLike")} == {"ClusterId", "JobStatus", "ProcId"}

    [log] = rig.logs.iterdir()
    size = log.stat().st_size
    pool.run("condor_hold", "-reason", "for a check", "-constraint", "ProcId == 1")
    pool.run("condor_rm", "-constraint", "ProcId == 2")
    wait_for(lambda: "for a check" in log.read_text() and "aborted" in log.read_text())
    wait_for(lambda: len(pools.queue(pool)) == 2)
    os.truncate(log, size)  # As if those events had never been written.
    rig.poll(jobs, after=200)
    assert rig.tap.count() == {"query": 2, "history": 1}
    idle, held, removed = rig.engine.status(jobs).values()
    assert (idle.state, held.state, removed.failure) == ("queued", "held", "removed")
    assert "for a check" in held.message


def test_the_first_look_at_history_stops_at_jobs_that_left_before_ours_began(rig, pool):
    rig.engine.kill(rig.launch(1, prefix="old", **NEVER_STARTS)), rig.engine.drain()
    rig.ahead = 2 * 3600
    jobs = rig.launch(1, **NEVER_STARTS)
    rig.lose_logs()
    pools.empty(pool)
    rig.poll(jobs)
    assert rig.poll(jobs, after=61) == {"removed"}  # By this clock it left before it began, so the second finds it.
    [(_, _, attributes, until), _] = [call for call in rig.tap.calls if call[0] == "history"]
    assert pools.history(pool) and not rig.tap[rig.engine.destination.route].history("true", attributes, until)


@pytest.mark.core
def test_with_no_log_the_schedd_names_the_cause(rig):
    """As where a missing credential keeps both the log from being written and the job from starting."""
    reason = {"periodic_hold": "JobStatus == 1", "periodic_hold_reason": '"no Kerberos credential"'}
    [job] = rig.launch(1, hold_grace=0, **reason, **NEVER_STARTS)
    rig.lose_logs()
    wait_for(lambda: rig.poll([job], after=61) == {"hold"})
    assert "no Kerberos credential" in rig.engine.status([job])[job].message


def test_unusual_states_in_the_queue_keep_no_job_from_its_answer(rig, pool):
    def query(real, *arguments):
        odd = {0: 6, 1: 7, 2: "WARNING", 3: None}
        return [dict(ad, JobStatus=odd.get(ad["ProcId"], ad["JobStatus"])) for ad in real(*arguments)]

    jobs = rig.launch(5, **NEVER_STARTS)
    rig.lose_logs()
    pool.run("condor_hold", "-constraint", "ProcId == 4")
    rig.tap.hooks["query"] = query
    rig.poll(jobs), rig.poll(jobs, after=61)
    assert [status.state for status in rig.engine.status(jobs).values()] == [*["running"] * 2, *["queued"] * 2, "held"]


def test_neither_an_outage_nor_a_passing_empty_answer_fails_a_running_job(rig, tmp_path):
    def down(real, *arguments):
        raise ScheddError("down")

    def is_asked_about():
        assert rig.poll([job], after=3600) == {"running"}
        return rig.tap.count()["query"]

    [job] = rig.launch(1, until_file(tmp_path / "go"))
    reaches(rig.engine, job, "running")
    for query in (lambda *arguments: [], lambda real, *arguments: real(*arguments), down, down, down):
        rig.tap.hooks["query"] = query
        wait_for(is_asked_about)  # A poll that finds a new event in the log, as of the job's memory, asks nothing.
    (tmp_path / "go").touch()
    assert outcomes(finish(rig.engine, [job])) == {job: "complete"}


def test_a_job_that_the_schedd_keeps_denying_is_unknown(rig):
    jobs = rig.launch(1, **NEVER_STARTS)
    rig.poll(jobs)
    rig.tap.hooks["query"] = lambda *arguments: []
    assert [rig.poll(jobs, after) for after in (181, 30, 31)] == [{"queued"}, {"queued"}, {"unknown"}]


@pytest.mark.parametrize("rig", ["tools"], indirect=True)
@pytest.mark.parametrize("listing", ["echo '1.0 someone R'", "echo '[{ \"ClusterId\": '"])
def test_an_unreadable_listing_is_no_answer(rig, tmp_path, monkeypatch, caplog, listing):
    jobs = rig.launch(1, **NEVER_STARTS)
    rig.poll(jobs)
    (tmp_path / "condor_q").write_text(f"#!/bin/sh\n{listing}\n")
    (tmp_path / "condor_q").chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        assert [rig.poll(jobs, after=3600) for _ in range(3)] == [{"queued"}] * 3
    assert len(caplog.messages) == 1 and "condor_q printed" in caplog.text


def test_status_does_not_wait_for_the_schedd_of_other_jobs(rig, monkeypatch):
    monkeypatch.setattr("pulsar_like.htcondor.engine.engine.SCHEDD_WAIT_SECONDS", 600)
    stalled, resumed = threading.Event(), threading.Event()

    def stall(real, *arguments):
        stalled.set(), resumed.wait(100)
        return real(*arguments)

    # Other terms of access make another client, as another pool would.
    theirs = rig.launch(1, prefix="theirs", htcondor_timeout=99, **NEVER_STARTS)
    ours = rig.launch(1, silence_interval="10h", **NEVER_STARTS)
    rig.poll(theirs + ours)
    rig.tap.hooks["query"], rig.ahead = stall, 200
    polling = threading.Thread(target=rig.engine.status, args=[ours])
    polling.start()
    assert stalled.wait(60)
    polling.join(60)
    assert not polling.is_alive()
    resumed.set()


def test_drain_asks_again_once_the_schedd_is_back(rig, pool):
    def down(real, *arguments):
        raise ScheddError("down")

    jobs = rig.launch(1, **NEVER_STARTS)
    rig.tap.hooks["act"] = down
    rig.engine.kill(jobs)
    with pytest.raises(ScheddError, match="down"):
        rig.engine.drain()
    del rig.tap.hooks["act"]
    rig.engine.drain()
    assert not pools.queue(pool)


def test_one_damaged_record_does_not_stop_the_questions_about_other_jobs(rig, pool, monkeypatch):
    damaged, sound = rig.launch(2, **NEVER_STARTS)
    rig.lose_logs()
    rig.poll([damaged, sound])
    read = rig.engine.ledger.read

    def faulty(job_ids):
        if damaged in job_ids:
            raise StoreError("damaged")
        return read(job_ids)

    monkeypatch.setattr(rig.engine.ledger, "read", faulty)
    pool.run("condor_rm", "-constraint", f'PulsarLikeJob == "{sound}"')
    pools.assert_empty(pool, f'PulsarLikeJob == "{sound}"')
    assert rig.poll([sound], after=61) == {"removed"}


def test_a_repeated_launch_waits_out_an_outage(rig):
    [job], failures = rig.launch(1, **NEVER_STARTS), [ScheddError("down")] * 2

    def query(real, *arguments):
        if failures:
            raise failures.pop()
        return real(*arguments)

    rig.tap.hooks["query"] = query
    assert rig.launch(1, **NEVER_STARTS) == [job] and not failures
