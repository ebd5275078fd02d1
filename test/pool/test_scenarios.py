"""What can happen to a job, through both HTCondor managers on a real pool."""

import os
import signal
import sys
from pathlib import Path

import pytest
from support import pools, until_file, wait_for
from support.driving import reaches

from pulsar_like import JobSpec, build_managers

pytestmark = pytest.mark.core
QUICK = {"missing_log_grace": 2, "query_interval": 0.5}


class Run:
    """One job, called "job"."""

    def __init__(self, manager, pool, directory):
        self.manager, self.pool, self.directory = manager, pool, directory
        self.go = directory / "go"

    def launch(self, command, **fields):
        command = ["sh", "-c", command] if isinstance(command, str) else command
        spec = JobSpec(command, cwd=str(self.directory), stdout="out", stderr="err", **fields)
        return self.manager.launch({"job": spec})["job"]

    def status(self):
        return self.manager.status(["job"])["job"]

    def reaches(self, state):
        return reaches(self.manager, "job", state)

    def running(self, **fields):
        """Start a job that notes each start, and runs until `go` exists."""
        self.launch(f"echo started >> {self.directory}/starts; {until_file(self.go)}; echo done", **fields)
        wait_for((self.directory / "starts").exists)
        return self.reaches("running")

    def starts(self):
        return len((self.directory / "starts").read_text().split())

    def ends(self, state, failure=None, *words):
        wait_for(lambda: self.status().final)
        status = self.status()
        assert (status.state, status.failure) == (state, failure), status
        assert all(word in status.message for word in words), status
        pools.assert_empty(self.pool)
        return status


@pytest.fixture(params=["queued_htcondor", "queued_condor"])
def run(request, pool, tmp_path):
    with build_managers({"manager": {"type": request.param, **QUICK}})["_default_"] as manager:
        yield Run(manager, pool, tmp_path)


def test_exit_0(run):
    assert run.launch("echo hello").state == "queued"
    status = run.ends("complete")
    assert (run.directory / "out").read_text() == "hello\n"
    assert (status.exit_code, status.usage.host) == (0, "localhost")
    assert None not in status.usage


def test_exit_3(run):
    run.launch("exit 3")
    assert run.ends("failed", "exit_code", "code 3").exit_code == 3


def test_sigkill(run):
    run.launch("kill -9 $$")
    status = run.ends("failed", "killed", "signal 9", "memory")
    assert (status.signal, status.exit_code) == (9, None)


def test_over_memory(run):
    hog = "import time; kept = b'x' * 400_000_000; time.sleep(100)"
    run.launch([sys.executable, "-c", hog], settings={"request_memory": "128M"})
    run.ends("failed", "memory", "128 MiB", "Raise request_memory")


def test_over_walltime(run):
    run.launch("sleep 100", settings={"request_walltime": "0:02", "periodic_hold": "NoSuchAttribute > 1"})
    run.ends("failed", "walltime", "2s", "Raise request_walltime")


def test_a_users_own_periodic_hold_is_not_walltime(run):
    own = {"periodic_hold": "JobStatus == 2", "periodic_hold_reason": '"mine"', "periodic_hold_subcode": 7}
    run.launch("sleep 100", settings={"request_walltime": "1h", "hold_grace": 0, **own})
    run.ends("failed", "hold", "mine", "subcode 7")


def test_a_sites_own_hold(run):
    run.launch("sleep 100", settings={"+HoldMe": True, "hold_grace": 3})
    assert run.reaches("held").failure == "hold"
    run.ends("failed", "hold", "allocation expired", "hold_grace")


def test_missing_input(run):
    run.launch("true", inputs=["absent.txt"])
    run.ends("failed", "files", "absent.txt")


@pytest.mark.parametrize("program", ["/no/such/program", "./no-such-script", "no-such-command"])
def test_missing_executable(run, program):
    run.launch([program])
    run.ends("failed", "executable", os.path.basename(program))


def test_removed_by_someone_else(run):
    run.pool.run("condor_rm", "-reason", "making room", run.running().external_id)
    run.ends("failed", "removed", "making room")


def test_cancel_while_idle(run):
    run.launch("true", settings={"requirements": "false"})
    assert run.manager.kill(["job"])["job"].state == "cancelled"
    run.ends("cancelled")


def test_cancel_while_running(run):
    run.running()
    assert run.manager.kill(["job"])["job"].state == "cancelled"
    run.ends("cancelled")


def test_shadow_killed_and_the_job_rerun(run):
    run.running(settings={"job_lease_duration": 20})
    for shadow in pools.shadows(run.pool):
        os.kill(shadow, signal.SIGKILL)
    wait_for(lambda: run.status().final or run.starts() == 2)
    run.go.touch()
    run.ends("complete")


def test_held_by_a_person_then_released(run):
    job = run.running(settings={"hold_grace": 0, "max_held_count": 1}).external_id
    run.pool.run("condor_hold", "-reason", "let me look", job)
    assert "let me look" in run.reaches("held").message
    run.go.touch()
    run.pool.run("condor_release", job)
    run.ends("complete")


def test_log_deleted_under_a_healthy_job(run):
    run.running()
    [ad] = pools.queue(run.pool, "true", "UserLog")
    Path(ad["UserLog"]).unlink()
    ledger = run.manager.ledger
    since = wait_for(lambda: run.status() and ledger.read(["job"])["job"].doubted_since)
    wait_for(lambda: run.status().final or run.manager.engine._timer.now() > since + 2 * QUICK["missing_log_grace"])
    assert run.status().state == "running"
    run.go.touch()
    run.ends("complete")
    assert run.starts() == 1


def test_schedd_restarted_mid_job(run):
    run.running()
    pools.restart_schedd(run.pool)
    assert run.status().state == "running"
    run.go.touch()
    run.ends("complete")
    assert (run.directory / "out").read_text() == "done\n"


def test_unparsable_requirements_carry_htcondors_text(run):
    assert run.launch("true", settings={"requirements": "OpSys == == 1"}).final
    run.ends("failed", "submit", "Parse error")


def test_files_make_the_trip(run):
    script = run.directory / "script.sh"
    script.write_text('#!/bin/sh\nmkdir made; cat "in put.txt" data/more > made/result; pwd\n')
    script.chmod(0o755)
    (run.directory / "in put.txt").write_text("one\n")
    (run.directory / "data").mkdir()
    (run.directory / "data/more").write_text("two\n")
    run.launch(["./script.sh"], inputs=["in put.txt", "data/more"], outputs=["made/result"])
    run.ends("complete")
    assert (run.directory / "made/result").read_text() == "one\ntwo\n"
    assert (run.directory / "out").read_text().startswith(str(run.pool.directory))
