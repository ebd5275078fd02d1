"""The engine's background work on real threads, which the simulation does not use."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support import wait_for

from pulsar_like.htcondor import Engine, JobSpec, MemoryLedger, ScheddError
from pulsar_like.htcondor.core.destination import ScheddRoute
from pulsar_like.htcondor.core.retrying import SYSTEM_TIMER, Timer
from pulsar_like.htcondor.engine.deferred import DeferredLaunches
from pulsar_like.htcondor.engine.placement import Placement

A, B = ScheddRoute(config="", schedd="a"), ScheddRoute(config="", schedd="b")


def poller_threads():
    return {thread for thread in threading.enumerate() if thread.name == "pulsar_like poller"}


def test_a_job_is_sent_that_comes_just_after_a_failed_round_left_nothing_to_send():
    sent, others = [], poller_threads()

    def send(jobs):
        if "cancelled" in jobs:
            deferred.discard(["cancelled"])
            raise ScheddError("The schedd did not answer")
        sent.extend(jobs)
        return ()

    deferred = DeferredLaunches(send, lambda pool, job_ids: "Jobs", SYSTEM_TIMER)
    deferred.add((A,), {"cancelled": JobSpec(["true"])})
    wait_for(lambda: poller_threads() <= others)
    deferred.add((A,), {"next": JobSpec(["true"])})
    wait_for(lambda: sent == ["next"])


def test_a_schedd_that_has_answered_is_chosen_although_another_thread_is_asking_it_again(monkeypatch):
    monkeypatch.setattr("pulsar_like.htcondor.engine.placement.STRAGGLER_SECONDS", 1.0)
    now, questions, over = [0.0], [], threading.Event()

    class Frozen(Timer):
        def monotonic(self):
            return now[0]

    def job_count(pool):
        questions.append(pool)
        if pool == B or questions.count(A) > 1:
            over.wait()
        return 0

    def ask_again():
        wait_for(lambda: A in questions)
        over.wait(0.3)  # The first choice is waiting for B by now.
        now[0] = 10.0
        placement.choose([A, B], 1)

    placement = Placement(lambda pool: SimpleNamespace(job_count=lambda: job_count(pool)), str, Frozen())
    other = threading.Thread(target=ask_again)
    other.start()
    try:
        assert placement.choose([A, B], 1) == A
    finally:
        over.set()
        other.join()


def test_a_slow_log_holds_up_only_the_calls_about_its_job(schedd, tmp_path, monkeypatch):
    engine, stat = Engine(MemoryLedger()), os.stat
    for name in ("slow", "quick"):
        engine.launch({name: JobSpec(["/bin/true"], log=str(tmp_path / name))})
    for job in schedd.start_all():
        job.finish()
    reading, released = threading.Event(), threading.Event()

    def hanging(path, **options):
        if path == str(tmp_path / "slow"):
            reading.set()
            released.wait()
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", hanging)
    with ThreadPoolExecutor() as threads:
        try:
            slow = threads.submit(engine.status, ["slow"])
            assert reading.wait(30)
            assert threads.submit(engine.status, ["quick"]).result(30)["quick"].state == "complete"
        finally:
            released.set()
    assert slow.result()["slow"].state == "complete"


def test_a_question_whose_thread_could_not_start_is_asked_again(monkeypatch):
    def no_thread(self):
        raise RuntimeError("can't start new thread")

    placement, chosen = Placement(lambda pool: SimpleNamespace(job_count=lambda: 0), str, SYSTEM_TIMER), []
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(threading.Thread, "start", no_thread)
        placement.choose([A, B], 1)
    threading.Thread(target=lambda: chosen.append(placement.choose([A, B], 1)), daemon=True).start()
    wait_for(lambda: chosen)
