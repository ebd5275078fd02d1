"""The submit-once protocol, with the file ledger and a real schedd."""

import contextlib
import signal

import pytest
from support import pools, wait_for
from support.driving import NEVER_STARTS, Tap, engine_in, finish, launcher, noting, outcomes, starts

from pulsar_like import ScheddError
from pulsar_like.htcondor import AccessDenied, ScheddUnreachable
from pulsar_like.htcondor.submitfile import barrier
from pulsar_like.sandbox import Sandbox

pytestmark = pytest.mark.core


@pytest.fixture(params=["helper", "tools"])
def settings(request, pool):
    return {"htcondor_client": request.param}


@pytest.fixture
def engine_with(settings, tmp_path):
    engines = []

    def build(more=None, directory=tmp_path, **hooks):
        tap = Tap(**hooks)
        engines.append(engine_in(directory, {**settings, **(more or {})}, clients=tap))
        engines[-1].tap = tap
        return engines[-1]

    yield build
    for engine in engines:
        engine.shutdown()


def batch(directory, count=2):
    return {f"j{number}": noting(directory, f"j{number}") for number in range(count)}


def ran_once(engine, directory, jobs):
    assert outcomes(finish(engine, jobs)) == dict.fromkeys(jobs, "complete")
    assert starts(directory) == dict.fromkeys(jobs, 1)


def failing(times, instead):
    """A hook that does `instead(real, *arguments)` the first few times."""
    calls = []

    def hook(real, *arguments):
        calls.append(arguments)
        return instead(real, *arguments) if len(calls) <= times else real(*arguments)

    return hook


def lose_reply(real, *arguments):
    real(*arguments)
    raise ScheddError("no reply")


def refuse(real, *arguments):
    raise ScheddUnreachable("refused")


def test_replies_are_lost(engine_with, pool, tmp_path):
    engine = engine_with(submit=failing(1, lose_reply), edit=failing(1, lose_reply))
    ran_once(engine, tmp_path, engine.launch(batch(tmp_path)))
    assert engine.tap.count()["submit"] == 1
    pools.assert_empty(pool)


def test_the_schedd_refuses_three_times(engine_with, pool, tmp_path):
    engine = engine_with(submit=failing(3, refuse))
    ran_once(engine, tmp_path, engine.launch(batch(tmp_path)))
    assert engine.tap.count()["submit"] == 4
    pools.assert_empty(pool)


def test_one_refusal_of_our_credentials_is_not_believed(engine_with, tmp_path):
    def die_in_handshake(real, *arguments):
        raise AccessDenied("AUTHENTICATE:1003:Failed to authenticate with any method")

    engine = engine_with(NEVER_STARTS, submit=failing(1, die_in_handshake))
    assert set(outcomes(engine.launch(batch(tmp_path))).values()) == {"queued"}


def test_a_commit_after_the_second_submit_never_runs_and_is_swept(engine_with, pool, tmp_path):
    engine = engine_with(submit=failing(1, refuse))
    jobs = engine.launch(batch(tmp_path))
    late = engine.tap.calls[0]
    cluster, _ = engine.tap[engine.destination.route].submit(*late[1:])
    ran_once(engine, tmp_path, jobs)
    engine.recover(jobs), engine.launch(batch(tmp_path))
    assert len(pools.closed(pool, f"ClusterId == {cluster}")) == 2
    assert sorted(engine.sweep()) == [f"{cluster}.0", f"{cluster}.1"]
    pools.assert_empty(pool)


def test_a_commit_after_giving_up_never_runs_and_expires(engine_with, pool, tmp_path, monkeypatch):
    monkeypatch.setattr(barrier, "LIFETIME", 2)
    engine = engine_with({"outage_grace": 0, "periodic_release": "true"}, submit=failing(1, refuse))
    with pytest.raises(ScheddError):
        engine.launch(batch(tmp_path))
    assert set(outcomes(engine.abandon(["j0", "j1"], "gave up")).values()) == {"submit"}
    engine.drain()
    cluster, _ = engine.tap[engine.destination.route].submit(*engine.tap.calls[0][1:])
    pools.assert_empty(pool)
    # The schedd evaluated the job's policy, as it removed the job, and yet `periodic_release` did not start it.
    assert [ad["NumJobStarts"] for ad in pools.history(pool, f"ClusterId == {cluster}", "NumJobStarts")] == [0, 0]
    assert not starts(tmp_path)


def test_a_submit_that_times_out_at_a_stopped_schedd_runs_once(engine_with, pool, tmp_path):
    def stall(real, *arguments):
        with pools.paused(pool.pid("schedd")):
            return real(*arguments)

    engine = engine_with({"htcondor_timeout": 3}, submit=failing(1, stall))
    ran_once(engine, tmp_path, engine.launch(batch(tmp_path)))
    pools.assert_empty(pool)


def test_a_cluster_that_a_person_let_through_the_barrier_is_adopted_from_history(engine_with, pool, tmp_path):
    def let_through(real, *arguments):
        pool.run("condor_qedit", str(real(*arguments)[0]), "PulsarLikeBarrier", '"open"')
        wait_for(lambda: not pools.queue(pool))
        raise ScheddError("no reply")

    engine = engine_with(submit=failing(1, let_through))
    ran_once(engine, tmp_path, engine.launch(batch(tmp_path)))


def test_a_cancel_during_the_submit_wins(engine_with, pool, tmp_path):
    def overtaken(real, *arguments):
        engine_with().kill(["j0"])
        return real(*arguments)

    engine = engine_with(submit=overtaken)
    assert outcomes(engine.launch(batch(tmp_path)))["j0"] == "cancelled"
    ran_once(engine, tmp_path, ["j1"])
    pools.assert_empty(pool)


def test_the_loser_of_a_race_removes_its_own_cluster(engine_with, pool, tmp_path):
    def overtaken(real, *arguments):
        engine_with().launch(batch(tmp_path))
        return real(*arguments)

    engine = engine_with(submit=overtaken)
    ran_once(engine, tmp_path, engine.launch(batch(tmp_path)))
    pools.assert_empty(pool)


def test_racing_processes(engine_with, settings, pool, tmp_path):
    jobs = batch(tmp_path, 6)
    racers = [launcher(tmp_path, dict(list(jobs.items())[::step]), settings) for step in (1, -1, 2, 1)]
    assert [racer.wait() for racer in racers] == [0] * 4
    ran_once(engine_with(), tmp_path, jobs)
    pools.assert_empty(pool)


#: Each point at which the submitter is killed, and whether the schedd has the jobs by then.
POINTS = {
    **dict.fromkeys(("before write 1", "before submit"), False),
    **dict.fromkeys(("after submit", "after write 2", "after edit", "after write 3"), True),
}


@pytest.mark.parametrize("then", ["launch", "recover"])
def test_a_kill_at_each_step(engine_with, settings, pool, tmp_path, then):
    places = {point: tmp_path / point.replace(" ", "-") for point in POINTS}
    for directory in places.values():
        directory.mkdir()
    doomed = [launcher(directory, batch(directory), settings, point) for point, directory in places.items()]
    assert {process.wait() for process in doomed} == {-signal.SIGKILL}
    engines = {point: engine_with(directory=directory) for point, directory in places.items()}
    for point, engine in engines.items():
        if then == "recover":
            given_up = {key: status for key, status in engine.recover(["j0", "j1"]).items() if status.interrupted}
            assert len(given_up) == (0 if POINTS[point] else 2), point
            engine.reopen(given_up)
        if then == "launch" or not POINTS[point]:
            engine.launch(batch(places[point]))
        assert engine.tap.count()["submit"] == (not POINTS[point]), point
    for point, engine in engines.items():
        ran_once(engine, places[point], ["j0", "j1"])
    pools.assert_empty(pool)


def test_a_monitor_opens_the_barrier_that_a_dead_submitter_left_closed(engine_with, settings, pool, tmp_path):
    assert launcher(tmp_path, batch(tmp_path), settings, "before edit").wait() == -signal.SIGKILL
    assert len(pools.closed(pool)) == 2
    ran_once(engine_with(), tmp_path, ["j0", "j1"])


@pytest.mark.parametrize("keep_going", [True, False])
def test_one_rejected_item_is_isolated(engine_with, pool, tmp_path, keep_going):
    jobs = batch(tmp_path, 6)
    jobs["j3"] = jobs["j3"]._replace(cwd=str(tmp_path / "absent"))
    engine = engine_with()
    failed = {job_id: status for job_id, status in engine.launch(jobs, keep_going).items() if status.final}
    assert outcomes(failed) == dict.fromkeys(["j3"] if keep_going else ["j3", "j4", "j5"], "submit")
    assert "absent" in failed["j3"].message
    ran_once(engine, tmp_path, [job_id for job_id in jobs if job_id not in failed])
    pools.assert_empty(pool)


def test_a_sites_submit_requirement_and_its_limits(engine_with, tmp_path):
    config = [
        *pools.NO_STARTD,
        "MAX_JOBS_PER_SUBMISSION = 3",
        "MAX_JOBS_PER_OWNER = 7",
        "SUBMIT_REQUIREMENT_NAMES = Polite",
        'SUBMIT_REQUIREMENT_Polite = PulsarLikeJob =!= "j2"',
        'SUBMIT_REQUIREMENT_Polite_REASON = "not that one"',
    ]

    def room_for(jobs):
        with contextlib.suppress(ScheddError):
            return engine.launch(jobs)

    with Sandbox(config=config) as strict:
        engine = engine_with({"htcondor_config": str(strict.config_file), "outage_grace": 1})
        launched = engine.launch(batch(tmp_path, 8))
        assert "not that one" in launched.pop("j2").message and set(outcomes(launched).values()) == {"queued"}
        with pytest.raises(ScheddError, match="queue is full"):
            engine.launch(batch(tmp_path, 9))
        engine.kill(["j0"]), engine.drain()
        # The schedd takes a moment to count again.
        wait_for(lambda: room_for(batch(tmp_path, 9)))
        assert [ad["JobStatus"] for ad in pools.queue(strict)] == [1] * 7


def test_a_removal_stays_owed_through_refusals_and_a_restart(engine_with, pool, tmp_path):
    engine_with(NEVER_STARTS).launch(batch(tmp_path))
    refused = engine_with(act=refuse)
    assert set(outcomes(refused.kill(["j0", "j1"])).values()) == {"cancelled"}
    with pytest.raises(ScheddError, match="stays owed: refused"):
        refused.drain()
    refused.shutdown()
    assert len(pools.queue(pool)) == 2
    ignored = engine_with(act=failing(2, lambda *arguments: None))
    assert set(outcomes(ignored.recover()).values()) == {"cancelled"}
    ignored.drain()
    assert not pools.queue(pool) and not ignored.ledger.unsettled()
