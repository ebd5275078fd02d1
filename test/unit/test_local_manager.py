"""`local`, and what managers promise that needs no pool."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support import until_file, wait_for
from support.driving import finish, is_running, manager_of, noting, outcomes, python, reaches, shell, starts

from pulsar_like import ConfigurationError, ManagerInterface, StoreError

pytest.register_assert_rewrite("support.contract")
from support.contract import ManagerContract  # noqa: E402


class TestLocal(ManagerContract):
    @pytest.fixture
    def kind(self):
        return "local"


def pid_in(path):
    return int(wait_for(lambda: path.exists() and path.read_text().strip()))


@pytest.mark.parametrize("setting", [None, 3])
def test_it_runs_as_many_at_a_time_as_there_are_cpus_or_as_it_is_told(tmp_path, setting):
    slots = setting or len(os.sched_getaffinity(0))
    jobs = {f"j{n}": noting(tmp_path, f"j{n}", until_file(tmp_path / "go")) for n in range(slots + 2)}
    *_, waiting, cancelled = jobs
    with manager_of("local", num_concurrent_jobs=setting) as manager:
        manager.launch(jobs)
        wait_for(lambda: len(starts(tmp_path)) == slots)
        assert list(outcomes(manager.status(jobs)).values()) == ["running"] * slots + ["queued"] * 2
        assert list(manager.why_idle(jobs)) == [waiting, cancelled]
        manager.kill([cancelled])
        (tmp_path / "go").touch()
        assert list(outcomes(finish(manager, jobs)).values()) == ["complete"] * (slots + 1) + ["cancelled"]
    assert set(starts(tmp_path)) == jobs.keys() - {cancelled}


def test_a_damaged_record_costs_that_job_alone(tmp_path):
    jobs = {name: noting(tmp_path, name, until_file(tmp_path / "go")) for name in ("damaged", "sound", "unwanted")}
    with manager_of("local", num_concurrent_jobs=3) as manager:
        manager.launch(jobs)
        wait_for(lambda: len(starts(tmp_path)) == 3)
        Path(manager.directory, "damaged", "3.jsonl").write_text("rubbish")
        for statuses in (manager.recover(), manager.status(jobs), manager.launch(jobs)):
            assert statuses["damaged"].state == "lost" and "is damaged" in statuses["damaged"].message
            assert statuses["sound"].state == "running"
        with pytest.raises(StoreError, match="is damaged"):
            manager.status(["damaged"])
        assert manager.kill(["damaged", "unwanted"])["unwanted"].state == "cancelled"
        manager.drain()
        (tmp_path / "go").touch()
        assert finish(manager, ["sound"])["sound"].state == "complete"


@pytest.mark.parametrize("how", ["walltime", "cancel", "shutdown"])
def test_a_job_that_ignores_sigterm_is_stopped_with_its_children(tmp_path, how):
    stubborn = shell("trap '' TERM; sleep 100 & echo $! > pid; wait", tmp_path)
    with manager_of("local", request_walltime=2 if how == "walltime" else None) as manager:
        manager.launch({"job": stubborn})
        pid = pid_in(tmp_path / "pid")
        {"walltime": lambda: None, "cancel": lambda: manager.kill(["job"]), "shutdown": manager.shutdown}[how]()
        assert outcomes(finish(manager, ["job"])) == {"job": "walltime" if how == "walltime" else "cancelled"}
    wait_for(lambda: not is_running(pid), 10)


def test_it_says_once_what_it_cannot_honour(tmp_path, caplog):
    with manager_of("local", submit_request_memory="4G", request_walltime="1h") as manager:
        for job_id in "ab":
            manager.launch({job_id: shell("true", tmp_path, settings={"request_gpus": 1})})
        assert set(outcomes(finish(manager, ["a", "b"])).values()) == {"complete"}
    assert caplog.messages == ["Local jobs cannot honour request_memory.", "Local jobs cannot honour request_gpus."]


def test_jobs_end_with_the_process_that_runs_them_and_are_then_unknown_if_they_had_started(tmp_path):
    host = python(f"""
        manager = manager_of("local", num_concurrent_jobs=1)
        job = shell("sleep 100 & echo $! > pid; wait", {str(tmp_path)!r})
        finish(manager, manager.launch({{"running": job, "waiting": job}}))
    """)
    pid = pid_in(tmp_path / "pid")
    with manager_of("local") as manager:
        reaches(manager, "waiting", "queued")
        assert outcomes(manager.recover()) == {"running": "running", "waiting": "queued"}
        host.send_signal(signal.SIGKILL)
        host.wait()
        wait_for(lambda: not is_running(pid), 10)
        assert outcomes(recovered := manager.recover()) == {"running": "unknown", "waiting": "submit"}
        assert [recovered[job_id].interrupted for job_id in ("running", "waiting")] == [False, True]


def test_an_error_in_shutdown_propagates_and_the_jobs_still_stop(tmp_path, monkeypatch):
    def refuse(changes):
        raise StoreError("disk full")

    manager = manager_of("local")
    manager.launch({"job": shell("echo $$ > pid; exec sleep 100", tmp_path)})
    pid = pid_in(tmp_path / "pid")
    monkeypatch.setattr(manager.ledger, "write", refuse)
    with pytest.raises(StoreError, match="disk full"):
        manager.shutdown()
    assert not is_running(pid)


def test_another_package_adds_a_type_through_an_entry_point(tmp_path, monkeypatch):
    plugin = """
        from pulsar_like import JobStatus, ManagerInterface

        class Instant(ManagerInterface):
            def launch(self, jobs, keep_going=True):
                return self.status(jobs)

            def status(self, job_ids=()):
                return {job_id: JobStatus("complete", message=self.settings["note"]) for job_id in job_ids}

            kill = recover = status
    """
    (tmp_path / "instant_plugin.py").write_text(textwrap.dedent(plugin))
    metadata = tmp_path / "instant_plugin-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: instant-plugin\nVersion: 1.0\n")
    entries = "[pulsar_like.managers]\ninstant = instant_plugin:Instant\nbroken = no_such_module:Manager\n"
    (metadata / "entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(tmp_path)
    with manager_of("instant", note="hello") as manager:
        assert isinstance(manager, ManagerInterface)
        assert manager.launch({"job": shell("true", tmp_path)})["job"].message == "hello"
    with pytest.raises(ConfigurationError, match="no_such_module:Manager cannot be loaded"):
        manager_of("broken")
    with pytest.raises(ConfigurationError, match="Did you mean instant"):
        manager_of("instnt")


def test_importing_and_building_import_no_extra_start_no_thread_and_set_no_handler():
    code = """if True:
        import os, signal, sys
        handlers = lambda: [signal.getsignal(number) for number in sorted(signal.valid_signals())]
        before, environment = handlers(), dict(os.environ)
        from pulsar_like import *
        types = ("queued_htcondor", "queued_condor", "local")
        build_managers({"managers": {kind: {"type": kind} for kind in types}})
        extras = {"htcondor2", "classad2", "htcondor", "pymongo", "bson", "click", "rich", "pytest"}
        assert not extras & sys.modules.keys(), extras & sys.modules.keys()
        assert len(os.listdir("/proc/self/task")) == 1
        assert handlers() == before and os.environ == environment
    """
    subprocess.run([sys.executable, "-c", code], check=True)
