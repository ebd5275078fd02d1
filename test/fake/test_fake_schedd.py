"""The controls that FakeSchedd gives a host's tests. How it answers is in test_schedd_contract.py."""

import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from support.driving import HTCONDOR_TYPES, outcomes

from pulsar_like import Client, build_managers
from pulsar_like.htcondor import (
    AccessDenied,
    Destination,
    Engine,
    JobSpec,
    MemoryLedger,
    ScheddError,
    ScheddUnreachable,
    SubmitRejected,
)
from pulsar_like.htcondor.core.destination import ScheddRoute
from pulsar_like.htcondor.core.retrying import SYSTEM_TIMER
from pulsar_like.htcondor.embed.scripts import Script, ScriptEngine
from pulsar_like.htcondor.schedd.clients import Clients
from pulsar_like.htcondor.testing import FakeSchedd

ONE_JOB = "executable = /bin/true\nqueue\n"
TRUE = JobSpec(["/bin/true"])


def engine_in(directory, **settings):
    return Engine(MemoryLedger(), Destination(settings), log_directory=str(directory))


@pytest.mark.parametrize("kind", HTCONDOR_TYPES)
def test_a_manager_sees_each_thing_that_a_test_does_to_a_job(schedd, tmp_path, kind):
    threads, names = threading.active_count(), ["ok", "three", "signal", "memory", "removed", "evicted", "held", "slow"]
    with build_managers({"manager": {"type": kind, "request_walltime": "1h"}}, tmp_path)["_default_"] as manager:
        manager.launch({name: JobSpec(["/bin/echo", "it's", name]) for name in names})
        assert schedd.job("three").command == ["/bin/echo", "it's", "three"]
        assert len(schedd.start_all()) == len(names)
        schedd.job("ok").finish()
        schedd.job("three").finish(3)
        schedd.job("signal").finish(signal=11)
        schedd.job("memory").hold(34, 102, "Over the limit")
        schedd.job("removed").remove()
        schedd.job("evicted").evict()
        schedd.job("held").hold()
        ended = {"ok": "complete", "three": "exit_code", "signal": "killed", "memory": "memory", "removed": "removed"}
        assert outcomes(manager.status(ended)) == ended
        assert [status.state for status in manager.status(names[5:]).values()] == ["queued", "held", "running"]
        schedd.release_all()
        schedd.timer.sleep(3601)
        for name in ("evicted", "held"):
            schedd.job(name).finish()
        assert outcomes(manager.status(names[5:])) == {"evicted": "complete", "held": "complete", "slow": "walltime"}
    assert schedd.starts == {**dict.fromkeys(names, 1), "evicted": 2, "held": 2}
    assert schedd.queue == [] and threading.active_count() <= threads


def test_a_script_engine_needs_nothing_more(schedd, tmp_path):
    script = Script("7", str(tmp_path), *(str(tmp_path / name) for name in ("job.sh", "out", "err", "log", "code")))
    Path(script.path).write_text("#!/bin/sh\n")
    Path(script.path).chmod(0o755)
    engine = ScriptEngine(str(tmp_path / "root"), {})
    engine.start(script, {})
    Path(script.exit_code_file).write_text("4")
    schedd.job("7").finish()
    assert engine.poll([script])["7"].exit_code == 4


def test_a_client_needs_nothing_more(schedd):
    with Client({"manager": {"type": "queued_htcondor"}}) as client:
        job = client.submit([["true"], ["true"]])
        job.wait_submitted()
        for code, proc in enumerate(schedd.queue):
            proc.finish(code)
        assert sorted((result.index, result.exit_code) for result in job.results()) == [(0, 0), (1, 1)]


def test_the_memory_of_a_job_steps_up(schedd, tmp_path):
    engine_in(tmp_path, request_memory="1G", retry_request_memory="2G").launch({"big": TRUE})
    job, sizes = schedd.job("big"), []
    while schedd.start_all():
        sizes.append(job["MemoryProvisioned"])
        job.hold(34, 102, "Over the limit")
        schedd.timer.sleep(60)
    assert sizes == [1024, 2048]


def test_a_job_that_does_not_fit_the_machine_cannot_start(schedd, tmp_path):
    engine = engine_in(tmp_path, request_cpus=65)
    engine.launch({"wide": TRUE})
    with pytest.raises(AssertionError, match="wide is idle, and cannot start"):
        schedd.job("wide").finish()
    assert "request_cpus is 65" in engine.why_idle(["wide"])["wide"]
    schedd.machine["cpus"] = 65
    assert schedd.start_all() == [schedd.job("wide")]


@pytest.mark.parametrize(
    "how, error, waited, at_once, later",
    [
        ("refuse", ScheddUnreachable, 0, 0, 0),
        ("stall", ScheddError, 60, 0, 0),
        ("lose_reply", ScheddError, 0, 1, 1),
        ("commit_late", ScheddError, 60, 0, 1),
        (AccessDenied("No token"), AccessDenied, 0, 0, 0),
    ],
)
def test_each_way_to_fail(how, error, waited, at_once, later):
    schedd = FakeSchedd()
    began = schedd.timer.now()
    schedd.fail_next(how, "submit")
    assert schedd.query("true", ["ProcId"]) == []
    with pytest.raises(ScheddError) as raised:
        schedd.submit(ONE_JOB)
    assert (raised.type, round(schedd.timer.now() - began), len(schedd.queue)) == (error, waited, at_once)
    schedd.commit_late()
    assert [job["QDate"] for job in schedd.queue] == [int(began)] * later
    assert schedd.submit(ONE_JOB) == (later + 1, 1)


def test_a_full_queue_takes_no_part_of_a_cluster():
    schedd = FakeSchedd()
    schedd.max_jobs = 1
    with pytest.raises(SubmitRejected, match="queue is full"):
        schedd.submit("executable = /bin/true\nqueue 2\n")
    assert schedd.queue == []


def test_a_mistake_in_a_test_is_named(schedd):
    with pytest.raises(ValueError, match="lose_reply"):
        schedd.fail_next("lose")
    with pytest.raises(ValueError, match="submit"):
        schedd.fail_next("refuse", "launch")
    with pytest.raises(KeyError, match="No job 'absent'"):
        schedd.job("absent")
    with pytest.raises(SubmitRejected, match=r"FakeSchedd cannot evaluate this call of splitusername\(\)"):
        schedd.submit("requirements = splitUserName(Owner)\n" + ONE_JOB)


def test_named_schedds_share_a_timer_and_no_other_pool_is_reached(tmp_path):
    with FakeSchedd("one") as one, FakeSchedd("two", one.timer) as two:
        engine_in(tmp_path, htcondor_schedd="two").launch({"a": TRUE})
        assert (len(one.queue), len(two.queue)) == (0, 1)
        with pytest.raises(ScheddUnreachable):
            engine_in(tmp_path, htcondor_schedd="three").launch({"b": TRUE})
    assert SYSTEM_TIMER.threads and abs(SYSTEM_TIMER.now() - time.time()) < 30 < one.timer.now() - time.time()
    assert not isinstance(Clients().connect(ScheddRoute("tools")), FakeSchedd)


def test_the_example_in_the_manual(tmp_path):
    [example] = re.findall(r"(?s)```python\n(.*?)```", (Path(__file__).parents[2] / "docs/testing.md").read_text())
    (tmp_path / "test_example.py").write_text(example)
    output = subprocess.check_output([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, text=True)
    assert "5 passed" in output
