"""The engine's background work on real threads, which the simulation does not use."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support import wait_for

from pulsar_like.htcondor import Engine, JobSpec, MemoryLedger, ScheddError
from pulsar_like.htcondor.core.destination import ScheddRoute
from pulsar_like.htcondor.core.retrying import Timer
from pulsar_like.htcondor.engine.placement import Placement
from pulsar_like.htcondor.engine.worker import ScheddWorkers

A, B = ScheddRoute(config="", schedd="a"), ScheddRoute(config="", schedd="b")
TRUE = JobSpec(["/bin/true"])


def worker_threads():
    return {thread for thread in threading.enumerate() if thread.name == "pulsar_like worker"}


@pytest.fixture
def engine(schedd, tmp_path):
    """An engine with real threads, on the schedd in memory."""
    built = Engine(MemoryLedger(), log_directory=str(tmp_path), timer=Timer())
    yield built
    built.shutdown(0)


def test_a_job_is_sent_that_comes_just_after_a_failed_round_left_nothing_to_send(engine, schedd, monkeypatch):
    others = worker_threads()

    def cancel_and_fail(*arguments):
        patch.undo()
        engine.kill(["cancelled"])
        raise ScheddError("The schedd did not answer")

    with monkeypatch.context() as patch:
        patch.setattr(schedd, "submit", cancel_and_fail)
        engine.launch_later({"cancelled": TRUE})
        wait_for(lambda: worker_threads() <= others)
    engine.launch_later({"next": TRUE})
    wait_for(lambda: [job.job_id for job in schedd.queue] == ["next"])


def test_one_thread_does_a_schedds_questions_and_removals_and_ends_with_them(engine, schedd, monkeypatch):
    others, threads, released = worker_threads(), set(), threading.Event()
    engine.launch({"asked": TRUE._replace(settings={"silence_interval": 0.01}), "removed": TRUE})
    query = schedd.query

    def slow_query(*arguments):
        threads.add(threading.current_thread())
        released.wait()
        return query(*arguments)

    monkeypatch.setattr(schedd, "query", slow_query)
    monkeypatch.setattr("pulsar_like.htcondor.engine.engine.SCHEDD_WAIT_SECONDS", 0)
    try:
        wait_for(lambda: engine.status(["asked"]) and threads)
        assert engine.kill(["removed"])["removed"].state == "cancelled"
        assert worker_threads() - others == threads
    finally:
        released.set()
    engine.drain()
    assert [job.job_id for job in schedd.queue] == ["asked"]
    wait_for(lambda: worker_threads() <= others)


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

    placement = Placement(lambda pool: SimpleNamespace(job_count=lambda: job_count(pool)), str, ScheddWorkers(Frozen()))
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


def test_a_hanging_log_keeps_no_other_job_from_its_answer_or_its_removal(engine, schedd, tmp_path, monkeypatch):
    often = {"silence_interval": 0.01, "query_interval": 0.01, "missing_log_grace": 0}
    names = ("hanging", "without_log", "unwanted")
    for name in names:
        engine.launch({name: TRUE._replace(log=str(tmp_path / name), settings=often)})
    engine.status(names)
    schedd.start_all()
    schedd.job("without_log").finish()
    (tmp_path / "without_log").unlink()
    stat, released = os.stat, threading.Event()

    def hanging(path, **options):
        if path == str(tmp_path / "hanging"):
            released.wait()
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", hanging)
    try:
        wait_for(lambda: engine.status(["without_log"])["without_log"].state == "complete")
        engine.kill(["unwanted"]), engine.drain()
        assert [job.job_id for job in schedd.queue] == ["hanging"]
    finally:
        released.set()


def test_a_question_whose_thread_could_not_start_is_asked_again(monkeypatch):
    def no_thread(self):
        raise RuntimeError("can't start new thread")

    placement, chosen = Placement(lambda pool: SimpleNamespace(job_count=lambda: 0), str, ScheddWorkers(Timer())), []
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(threading.Thread, "start", no_thread)
        placement.choose([A, B], 1)
    threading.Thread(target=lambda: chosen.append(placement.choose([A, B], 1)), daemon=True).start()
    wait_for(lambda: chosen)


def test_a_cancel_keeps_its_answer_although_another_call_asks_again(engine, schedd, tmp_path, monkeypatch):
    engine.launch({"a": TRUE._replace(log=str(tmp_path / "log"))})
    schedd.start_all()[0].finish()
    (tmp_path / "log").unlink()
    monkeypatch.setattr("pulsar_like.htcondor.engine.engine.SCHEDD_WAIT_SECONDS", 0)
    history, wait, searches, later_rounds = schedd.history, ScheddWorkers.wait, [], []
    cancelled = threading.Event()

    def slow_history(*arguments):
        searches.append(arguments)
        if len(searches) == 1:
            threads.submit(engine.as_of, ["a"])
            wait_for(lambda: later_rounds)
        else:
            cancelled.wait()
        return history(*arguments)

    def wait_and_wake_late(workers, rounds, timeout):
        if threading.current_thread() is not threading.main_thread():
            later_rounds.extend(rounds)
            cancelled.wait()
        elif not searches[1:] and timeout:
            wait(workers, rounds, timeout)
            wait_for(lambda: searches[1:] or later_rounds[0].done())

    monkeypatch.setattr(schedd, "history", slow_history)
    monkeypatch.setattr(ScheddWorkers, "wait", wait_and_wake_late)
    with ThreadPoolExecutor() as threads:
        try:
            assert engine.kill(["a"])["a"].state == "complete"
        finally:
            cancelled.set()
