"""The two HTCondor managers: the contract of every manager, and what sets them apart."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest
from support import pools
from support.driving import HTCONDOR_TYPES, NEVER_STARTS, engine_in, finish, manager_of, outcomes, python, shell

from pulsar_like.htcondor.schedd.clients import Clients

pytest.register_assert_rewrite("support.contract")
from support.contract import ManagerContract  # noqa: E402


@pytest.mark.core
class TestQueued(ManagerContract):
    @pytest.fixture(params=HTCONDOR_TYPES)
    def kind(self, request, pool):
        yield request.param
        pools.assert_empty(pool)


def test_the_example_in_the_manual(pool, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/managers.md").read_text()
    example = python(manual.split("```python")[1].split("```")[0], cwd=tmp_path, stdout=subprocess.PIPE)
    assert example.communicate()[0].split() == ["complete"] and (tmp_path / "hello.out").read_text() == "hello\n"


EXERCISE = """
    manager, here = manager_of({kind!r}, **{settings!r}), {here!r}
    jobs = {{"idle": shell("true", here, settings=NEVER_STARTS), "job": shell("exit 3", here)}}
    manager.launch(jobs)
    assert "No machine can" in manager.why_idle(jobs)["idle"]
    manager.kill(["idle"])
    assert outcomes(finish(manager, jobs)) == {{"idle": "cancelled", "job": "exit_code"}}
    manager.recover(jobs), manager.sweep(), manager.drain()
"""


@pytest.mark.parametrize("client", ["helper", "in_process"])
def test_queued_htcondor_never_runs_a_tool(pool, tmp_path, client):
    """The tools are off PATH, and the only program that the host starts is Python."""
    code = """
    started = []
    sys.addaudithook(lambda event, details: started.append(details[0]) if event in STARTS else None)
    STARTS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn")
    """
    code += EXERCISE.format(kind="queued_htcondor", settings={"htcondor_client": client}, here=str(tmp_path))
    code += f"""
    from support.pools import children
    assert set(started) == {{sys.executable}}, started
    assert len(children(os.getpid())) == {int(client == "helper")}
    """
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/sh").symlink_to("/bin/sh")
    assert python(code, env={**os.environ, "PATH": str(tmp_path / "bin")}).wait() == 0


def test_queued_condor_needs_no_bindings_and_queued_htcondor_says_that_it_does(pool, tmp_path):
    for name in ("htcondor2", "classad2", "htcondor"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not installed')")
    code = EXERCISE.format(kind="queued_condor", settings={}, here=str(tmp_path))
    code += "    manager_of('queued_htcondor').launch({'other': jobs['job']})"
    process = python(code, env={**os.environ, "PYTHONPATH": str(tmp_path)}, stderr=subprocess.PIPE)
    last = process.communicate()[1].splitlines()[-1]
    assert "ConfigurationError" in last and "bindings cannot be imported" in last and "queued_condor" in last


def test_a_sites_notices_in_the_tools_output_disturb_nothing(pool, tmp_path, monkeypatch):
    for tool in ("condor_submit", "condor_q", "condor_history", "condor_release", "condor_rm", "condor_status"):
        real = shlex.quote(str(pool.directory / "bin" / tool))
        notice = "echo '[NOTICE] Maintenance 1.0 - 2.0'; echo 'WARNING: quota nearly used' >&2"
        (tmp_path / tool).write_text(f'#!/bin/sh\n{notice}\n{real} "$@"; code=$?\n{notice}\nexit $code\n')
        (tmp_path / tool).chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        with manager_of("queued_condor") as manager:
            jobs = {"idle": shell("true", tmp_path, settings=NEVER_STARTS), "job": shell("true", tmp_path)}
            manager.launch(jobs)
            assert "No machine can" in manager.why_idle(["idle"])["idle"]
            manager.kill(["idle"])
            manager.drain()
            assert outcomes(finish(manager, jobs)) == {"idle": "cancelled", "job": "complete"}


def test_an_error_in_one_step_of_shutdown_propagates_and_the_rest_still_close(pool, tmp_path):
    class Failing(Clients):
        def connect(self, where):
            client = super().connect(where)
            if where.timeout == 61:
                close = client.close
                client.close = lambda: (close(), 1 / 0)
            return client

    def helpers():
        return [pid for pid, command in pools.children(os.getpid()).items() if "helper_process" in command]

    before, engine = helpers(), engine_in(tmp_path, NEVER_STARTS, clients=Failing())
    engine.launch({f"j{n}": shell("true", tmp_path, settings={"htcondor_timeout": n}) for n in (60, 61, 62)})
    assert len(helpers()) == len(before) + 1  # One for each schedd, whatever the timeouts are.
    with pytest.raises(ZeroDivisionError):
        engine.shutdown()
    assert helpers() == before
    assert len(pools.queue(pool)) == 3
