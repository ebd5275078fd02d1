"""Several schedds, `outage_grace: never` and the observer, on schedds in memory."""

from collections import Counter

import pytest

from pulsar_like import Client
from pulsar_like.htcondor import (
    ConfigurationError,
    Destination,
    Engine,
    JobSpec,
    MemoryLedger,
    Observer,
    ScheddError,
    StoreError,
)
from pulsar_like.htcondor.testing import FakeSchedd


@pytest.fixture
def schedds():
    with FakeSchedd("a") as one, FakeSchedd("b", one.timer) as two:
        yield one, two


@pytest.fixture
def engine_with(schedds, tmp_path):
    ledger = MemoryLedger()
    return lambda **settings: Engine(
        ledger, Destination({"htcondor_schedd": ["a", "b"], **settings}), log_directory=str(tmp_path), name="Manager m"
    )


def jobs(*names):
    return {name: JobSpec(["/bin/true"]) for name in names}


def test_a_late_commit_after_a_failover_never_starts(schedds, engine_with, caplog):
    one, two = schedds
    engine = engine_with()
    one.fail_next("commit_late", "submit")
    assert engine.launch(jobs("j"))["j"].state == "queued"
    assert "Manager m: job j on schedd a will go to another schedd" in caplog.text
    one.commit_late(), one.release_all(), one.start_all(), two.start_all()
    assert (one.starts, two.starts) == ({}, {"j": 1})
    assert engine.sweep() == ["1.0"] and one.queue == []


def test_a_full_schedd_is_passed_over_and_tried_again_later(schedds, engine_with):
    one, two = schedds
    engine, one.max_jobs = engine_with(), 0
    began = one.timer.now()
    engine.launch(jobs("j0", "j1", "j2", "j3"))
    assert len(two.queue) == 4 and one.timer.now() == began
    one.max_jobs = 10
    one.timer.sleep(60)
    engine.launch(jobs("later"))
    assert len(one.queue) == 1


def test_every_launch_says_that_a_barrier_may_be_closed(schedds, engine_with):
    engine = engine_with(outage_grace=0)
    schedds[0].fail_next("refuse", "edit", times=3)
    for _ in range(2):
        status = engine.launch(jobs("j"))["j"]
        assert status.state == "queued" and "barrier may still be closed" in status.message
    assert not engine.launch(jobs("j"))["j"].message and schedds[0].start_all()


def test_a_full_queue_does_not_make_a_client_forget_a_closed_barrier(schedds, tmp_path):
    one, two = schedds
    config = {"manager": {"type": "queued_htcondor", "htcondor_schedd": ["a", "b"], "outage_grace": 20}}
    one.max_jobs, two.max_jobs, room_at = 1, 0, one.timer.now() + 60
    one.timer.listeners.append(lambda: setattr(two, "max_jobs", int(one.timer.now() > room_at)))
    one.fail_next("refuse", "edit", times=10_000)
    with pytest.raises(ScheddError, match="`edit`"), Client(config, home=tmp_path) as client:
        client.submit([["/bin/true"], ["/bin/echo"]]).wait_submitted(timeout=1000)
    assert (len(one.queue), len(two.queue), one.start_all()) == (1, 1, [])


def test_with_every_schedd_down_the_jobs_stay_submitting(schedds, engine_with):
    engine = engine_with(outage_grace=10)
    for schedd in schedds:
        schedd.down = True
    with pytest.raises(ScheddError, match="None of the 2 schedds answers. schedd a: .* schedd b: "):
        engine.launch(jobs("j"))
    assert engine.status(["j"])["j"].state == "submitting"
    schedds[1].down = False
    assert engine.launch(jobs("j"))["j"].state == "queued" and len(schedds[1].queue) == 1


def test_schedds_that_answer_questions_and_stall_on_every_submit_are_given_up(schedds, engine_with):
    began = schedds[0].timer.now()
    for schedd in schedds:
        schedd.fail_next("stall", "submit", times=50)
    with pytest.raises(ScheddError):
        engine_with(outage_grace=60).launch(jobs("j"))
    assert schedds[0].timer.now() - began < 600


def test_a_half_sent_job_leaves_a_schedd_that_is_off_the_list(schedds, engine_with):
    one, two = schedds
    one.fail_next("refuse", "submit")
    with pytest.raises(ScheddError):
        engine_with(htcondor_schedd="a", outage_grace=0).launch(jobs("j"))
    engine_with(htcondor_schedd="b").launch(jobs("j"))
    assert (len(one.queue), len(two.queue)) == (0, 1)


@pytest.mark.parametrize("listed", ["a", "a, b"])
def test_a_deferred_job_is_sent_when_a_schedd_is_back_unless_it_was_cancelled(schedds, engine_with, listed):
    engine, began = engine_with(htcondor_schedd=listed, outage_grace="never"), schedds[0].timer.now()
    for schedd in schedds:
        schedd.down = True
    assert {status.state for status in engine.launch_later(jobs("kept", "dropped")).values()} == {"submitting"}
    assert schedds[0].timer.now() == began and engine.census().jobs == {"submitting": 2}
    engine.kill(["dropped"])
    schedds[0].timer.sleep(86400)
    assert engine.status(["kept"])["kept"].state == "submitting"
    schedds[0].down = False
    schedds[0].timer.sleep(60)
    assert engine.status(["kept"])["kept"].state == "queued"
    schedds[0].start_all()
    assert schedds[0].starts == {"kept": 1}


def test_a_deferred_job_whose_record_cannot_be_read_for_a_while_is_still_sent(schedds, engine_with, monkeypatch):
    schedd, engine = schedds[0], engine_with(htcondor_schedd="a", outage_grace="never")
    schedd.down, read = True, engine.ledger.read
    engine.launch_later(jobs("unreadable", "sound"))

    def failing_read(job_ids):
        if "unreadable" in job_ids:
            raise StoreError("Stale file handle")
        return read(job_ids)

    schedd.down = False
    schedd.timer.sleep(60)
    with monkeypatch.context() as patch:
        patch.setattr(engine.ledger, "read", failing_read)
        assert engine.status(["sound"])["sound"].state == "queued"
    assert engine.status(["unreadable"])["unreadable"].state == "queued"


def test_the_observer_hears_of_each_outcome_once_and_cannot_harm_a_job(schedds, engine_with):
    heard = Counter()

    class Counting(Observer):
        def outcome(self, job_id, status):
            heard[job_id, status.failure or status.state] += 1
            raise RuntimeError("a fault of the observer's")

        def schedd_call(self, schedd, operation, seconds, error):
            heard[schedd, operation, bool(error)] += 1

    engine = engine_with(htcondor_schedd="a")
    engine.observer = Counting()
    schedds[0].fail_next("refuse", "submit")
    engine.launch(jobs("good", "bad", "unwanted"))
    schedds[0].job("good").finish(), schedds[0].job("bad").finish(3)
    for _ in range(2):
        engine.kill(["good", "bad", "unwanted"])
    expected = [("good", "complete"), ("bad", "exit_code"), ("unwanted", "cancelled")]
    assert [heard[key] for key in (*expected, ("a", "submit", True), ("a", "submit", False))] == [1] * 5


def test_how_pools_are_listed():
    entries = [{"htcondor_schedd": ["a", "b"]}, {"htcondor_config": "/other"}, {"htcondor_schedd": "a"}]
    destination = Destination({"htcondor_pools": entries, "htcondor_config": "/main"})
    found = [(pool.config, pool.schedd) for pool in destination.routes]
    assert found == [
        ("/main", "a"),
        ("/main", "b"),
        ("/other", None),
    ]
    assert Destination(destination.as_dict()).routes == destination.routes
    assert [pool.schedd for pool in destination.for_job({"htcondor_schedd": "c"}).routes] == ["c"]
    for wrong in ("a", ["a"], [{}], [{"request_memory": 1}], [{"htcondor_schedd": "a b"}]):
        with pytest.raises(ConfigurationError, match="htcondor_pools"):
            Destination({"htcondor_pools": wrong})


def test_two_schedds_that_write_the_same_id_into_one_log_are_not_confused(schedds, engine_with, tmp_path):
    engine = engine_with()
    for name in ("first", "second"):
        engine.launch({name: JobSpec(["/bin/true"], log=str(tmp_path / "shared.log"))})
    schedds[0].job("first").finish(3), schedds[1].job("second").finish()
    engine.status(["first", "second"]), schedds[0].timer.sleep(61)
    ended = engine.status(["first", "second"]).values()
    assert [(status.external_id, status.exit_code) for status in ended] == [("1.0", 3), ("1.0", 0)]


def test_one_unanswered_question_does_not_end_the_wait_for_room(schedds, engine_with):
    schedd, engine = schedds[0], engine_with(htcondor_schedd="a")
    schedd.max_jobs, room_at = 0, schedd.timer.now() + 10
    schedd.timer.listeners.append(lambda: setattr(schedd, "max_jobs", int(schedd.timer.now() > room_at)))
    schedd.fail_next("refuse", "query")
    assert engine.launch(jobs("j"))["j"].state == "queued"
