"""No shared filesystem: jobs go from one pool's configuration to another pool's schedd, with their files."""

import fcntl
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import pools, until_file, wait_for
from support.driving import (
    Tap,
    collector_of,
    engine_in,
    finish,
    launcher,
    manager_of,
    noting,
    outcomes,
    reaches,
    shell,
    starts,
    timer_showing,
)

from pulsar_like.sandbox import Sandbox

pytestmark = pytest.mark.core
PAYLOAD = "0123456789" * 100_000


@pytest.fixture(scope="module")
def near(htcondor_pool):
    with Sandbox(config=pools.NO_STARTD) as sandbox:
        yield sandbox


@pytest.fixture
def remote(near, pool):
    """Settings that send jobs from `near` to `pool`."""
    yield {"spool": True, "htcondor_config": str(near.config_file), "htcondor_collector": collector_of(pool)}
    assert not pools.queue(near) and not pools.history(near)


def copier(directory, name, then="true"):
    """A job in a directory of its own, which turns its input into an output."""
    cwd = directory / name
    cwd.mkdir()
    (cwd / "in").write_text(PAYLOAD)
    spec = noting(directory, name, f"cat in > result; pwd; {then}", inputs=["in"], outputs=["result"], stdout="out")
    return {name: spec._replace(cwd=str(cwd))}


def delivered(cwd):
    return (cwd / "result").read_text() == PAYLOAD and (cwd / "out").read_text().startswith("/")


def ended_unfetched(pool):
    return pools.queue(pool, "JobStatus == 4 && isUndefined(StageOutFinish)")


def test_a_job_runs_with_its_directory_gone_and_ends_only_once_its_output_is_back(pool, remote, tmp_path):
    cwd, go = tmp_path / "job", tmp_path / "go"
    jobs = {**copier(tmp_path, "job", until_file(go)), **copier(tmp_path, "other", f"{until_file(go)}; exit 3")}
    with manager_of(**remote) as manager:
        assert outcomes(manager.launch(jobs)) == {"job": "queued", "other": "queued"}
        cwd.rename(tmp_path / "away")
        cwd.write_text("Nothing can be read from here, or written.")
        reaches(manager, "job", "running")
        go.touch()
        wait_for(lambda: len(ended_unfetched(pool)) == 2)
        stuck = reaches(manager, "job", "held")
        assert stuck.failure == "files" and "safe with the schedd" in stuck.message and str(cwd) in stuck.message
        assert finish(manager, ["other"])["other"].exit_code == 3 and delivered(tmp_path / "other")
        cwd.unlink()
        (tmp_path / "away").rename(cwd)
        assert outcomes(finish(manager, ["job"])) == {"job": "complete"}
        assert delivered(cwd) and (cwd / "out").read_text().startswith(str(pool.directory))
    assert starts(tmp_path) == {"job": 1, "other": 1}
    pools.assert_empty(pool)


def test_many_jobs_cost_one_submit_and_one_fetch(pool, remote, tmp_path):
    jobs = {name: spec for number in range(8) for name, spec in copier(tmp_path, f"j{number}").items()}
    tap = Tap()
    engine = engine_in(tmp_path, remote, clients=tap)
    engine.launch(jobs)
    assert tap.count() == {"submit": 1, "spool": 1, "edit": 1}
    wait_for(lambda: len(ended_unfetched(pool)) == len(jobs))
    assert set(outcomes(finish(engine, jobs)).values()) == {"complete"}
    engine.shutdown()
    assert tap.count()["retrieve"] == 1 and all(delivered(tmp_path / name) for name in jobs)


def test_what_goes_wrong_with_one_job_is_told_and_spares_the_others(pool, remote, tmp_path):
    jobs = {**copier(tmp_path, "good"), **copier(tmp_path, "no-input"), **copier(tmp_path, "no-output", "rm result")}
    (tmp_path / "no-input/in").unlink()
    jobs["leaves"] = copier(tmp_path, "leaves")["leaves"]._replace(settings={"leave_in_queue": "JobStatus == 99"})
    jobs["slow"] = shell("sleep 100", tmp_path, settings={"request_walltime": 1})
    jobs["cancelled"] = shell("sleep 100", tmp_path)
    with manager_of(**remote) as manager:
        manager.launch(jobs)
        manager.kill(["cancelled"])
        ended = finish(manager, jobs)
    failed = {"no-input": "files", "no-output": "files", "slow": "walltime", "cancelled": "cancelled"}
    assert outcomes(ended) == {"good": "complete", "leaves": "complete", **failed}
    assert "no-input/in" in ended["no-input"].message and "result" in ended["no-output"].message
    assert delivered(tmp_path / "good") and delivered(tmp_path / "leaves")
    pools.assert_empty(pool)


def test_a_job_removed_just_before_its_fetch_is_not_complete(pool, remote, tmp_path):
    def retrieve(real, constraint):
        pool.run("condor_rm", "-all")
        pools.assert_empty(pool)
        real(constraint)

    engine = engine_in(tmp_path, remote, clients=Tap(retrieve=retrieve))
    status = finish(engine, engine.launch(copier(tmp_path, "job")))["job"]
    engine.shutdown()
    assert status.state == "failed" and status.failure in ("removed", "files")


def test_two_monitors_do_not_fetch_at_once(pool, remote, tmp_path):
    fetching, carry_on, tap = threading.Event(), threading.Event(), Tap()

    def retrieve(real, constraint):
        fetching.set()
        carry_on.wait(100)
        real(constraint)

    one, other = engine_in(tmp_path, remote, clients=Tap(retrieve=retrieve)), engine_in(tmp_path, remote, clients=tap)
    one.launch(copier(tmp_path, "job"))
    wait_for(lambda: ended_unfetched(pool))
    threading.Thread(target=one.status, args=[["job"]]).start()
    wait_for(fetching.is_set)
    assert "being fetched" in wait_for(lambda: other.status(["job"])["job"].message)
    carry_on.set()
    for engine in (other, one):
        assert outcomes(finish(engine, ["job"])) == {"job": "complete"} and delivered(tmp_path / "job")
    one.shutdown(), other.shutdown()
    assert not tap.count()["retrieve"]


def test_a_job_that_is_fetched_on_hold_and_then_released_is_fetched_again(pool, remote, tmp_path):
    ran, out = tmp_path / "ran", tmp_path / "job/out"
    jobs = copier(tmp_path, "job", f"test -e {ran} || {{ touch {ran}; rm result; echo first; }}")
    with manager_of(**remote, hold_grace="never") as manager:
        manager.launch(jobs)
        reaches(manager, "job", "held")
        assert out.read_text().endswith("first\n")
        pool.run("condor_release", "-all")
        assert outcomes(finish(manager, jobs)) == {"job": "complete"}
    assert delivered(tmp_path / "job") and "first" not in out.read_text().split()
    pools.assert_empty(pool)


def test_a_second_launch_leaves_a_job_alone_while_its_inputs_are_being_sent(pool, remote, tmp_path):
    jobs, other = copier(tmp_path, "job"), engine_in(tmp_path, remote)

    def spool(real, cluster):
        assert outcomes(other.launch(jobs)) == outcomes(other.recover(jobs)) == {"job": "queued"}
        real(cluster)

    one = engine_in(tmp_path, remote, clients=Tap(spool=spool))
    assert outcomes(finish(one, one.launch(jobs))) == {"job": "complete"}
    one.shutdown(), other.shutdown()
    assert delivered(tmp_path / "job") and starts(tmp_path) == {"job": 1}


def resume(directory, remote):
    """What a host does after a crash: recover, and send again what never ran."""
    engine = engine_in(directory, remote)
    try:
        engine.recover(["job"])
        status = finish(engine, ["job"])["job"]
        if status.interrupted:
            assert not starts(directory)
            assert engine.reopen({"job": status}) == ["job"]
            (directory / "job").rename(directory / "first")
            status = finish(engine, engine.launch(copier(directory, "job")))["job"]
        engine.sweep()
    finally:
        engine.shutdown()
    assert status.state == "complete" and delivered(directory / "job"), status
    assert starts(directory) == {"job": 1}
    return status.attempt


def test_a_kill_at_any_step_loses_no_output_and_starts_nothing_twice(pool, remote, tmp_path):
    unsent = ("before submit", "after submit", "before spool")
    points = (*unsent, "after spool", "after edit", "before retrieve", "after retrieve")
    doomed = {}
    for point in points:
        directory = tmp_path / point.replace(" ", "-")
        directory.mkdir()
        doomed[point] = directory, launcher(directory, copier(directory, "job"), remote, point)
    for point, (directory, process) in doomed.items():
        assert process.wait() == -signal.SIGKILL
        assert resume(directory, remote) == (2 if point in unsent else 1), point
    pools.assert_empty(pool)


def test_a_kill_while_the_input_is_being_sent(pool, remote, tmp_path):
    jobs = copier(tmp_path, "job")
    with open(tmp_path / "job/in", "r+") as leased:
        # Whoever opens a leased file waits. The kernel's notice to us is a signal that is ignored by default.
        fcntl.fcntl(leased, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(leased, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        process = launcher(tmp_path, jobs, remote)
        wait_for(lambda: pools.queue(pool, "StageInStart > 0"))
        process.kill(), process.wait()
    assert resume(tmp_path, remote) == 2
    pools.assert_empty(pool)


def test_a_long_transfer_holds_up_no_other_job(pool, remote, tmp_path):
    engine, slow = engine_in(tmp_path, remote), copier(tmp_path, "slow")
    with ThreadPoolExecutor() as threads, open(tmp_path / "slow/in", "r+") as leased:
        fcntl.fcntl(leased, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(leased, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        sending = threads.submit(engine.launch, slow)
        wait_for(lambda: pools.queue(pool, "StageInStart > 0"))
        assert outcomes(engine.launch(copier(tmp_path, "quick"))) == {"quick": "queued"}
        assert not sending.done()
    assert outcomes(finish(engine, ["slow", "quick"])) == {"slow": "complete", "quick": "complete"}
    assert delivered(tmp_path / "slow") and delivered(tmp_path / "quick")
    engine.shutdown()
    pools.assert_empty(pool)


def test_a_kill_while_the_output_is_being_fetched(pool, remote, tmp_path):
    jobs, result = copier(tmp_path, "job"), tmp_path / "job/result"
    os.mkfifo(result)
    process = launcher(tmp_path, jobs, remote)
    with open(result) as arriving:
        assert arriving.read(10) == PAYLOAD[:10]
        process.kill(), process.wait()
    result.unlink()
    result.write_text(PAYLOAD[:10])
    assert resume(tmp_path, remote) == 1
    pools.assert_empty(pool)


def test_the_command_line_tools_spool_too(pool, remote, tmp_path):
    with manager_of("queued_condor", **remote) as manager:
        manager.launch(copier(tmp_path, "job"))
        assert outcomes(finish(manager, ["job"])) == {"job": "complete"}
    assert delivered(tmp_path / "job") and (tmp_path / "job/out").read_text().startswith(str(pool.directory))
    pools.assert_empty(pool)


def test_a_job_whose_files_never_come_is_given_up_by_a_monitor(pool, remote, tmp_path):
    assert launcher(tmp_path, copier(tmp_path, "job"), remote, "before spool").wait() == -signal.SIGKILL
    ahead = []
    engine = engine_in(tmp_path, remote, timer=timer_showing(lambda: time.time() + sum(ahead)))
    assert outcomes(engine.status(["job"])) == {"job": "queued"} and pools.queue(pool, "HoldReasonCode =?= 16")
    ahead.append(3 * 3600)
    assert finish(engine, ["job"])["job"].interrupted
    engine.shutdown()
    pools.assert_empty(pool)
