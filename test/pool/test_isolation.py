"""One job's trouble stays with that job, and a full queue or a missing log changes no outcome."""

import os

import pytest
from support import pools, until_file, wait_for
from support.driving import NEVER_STARTS, Tap, engine_in, finish, noting, outcomes, shell, starts

from pulsar_like import Client, ScheddError, StoreError
from pulsar_like.htcondor.embed.scripts import Script, ScriptEngine
from pulsar_like.htcondor.schedd.helper import HelperClient
from pulsar_like.sandbox import Sandbox


@pytest.fixture
def engine(pool, tmp_path):
    tap = Tap()
    built = engine_in(tmp_path, {"outage_grace": 0}, clients=tap)
    built.tap = tap
    yield built
    built.shutdown(0)


def test_a_misspelt_schedd_troubles_no_other_job(engine, pool, tmp_path):
    with pytest.raises(ScheddError):
        engine.launch({"astray": shell("true", tmp_path, settings={"htcondor_schedd": "misspelt"})})
    engine.launch({"sound": shell("true", tmp_path, settings=NEVER_STARTS)})
    with pytest.raises(ScheddError, match="misspelt"):
        engine.recover()
    assert set(outcomes(engine.kill(["astray", "sound"])).values()) == {"cancelled"}
    engine.drain(job_ids=["sound"])
    assert not pools.queue(pool)
    with pytest.raises(ScheddError, match="misspelt"):
        engine.drain(job_ids=["astray"])


@pytest.mark.parametrize("damage", [b"\0" * 20, b'pulsar_like ledger 2 1\n{"job_id":"damaged","status":\n'])
def test_a_damaged_record_costs_that_job_alone(engine, pool, tmp_path, damage):
    jobs = {name: noting(tmp_path, name, until_file(tmp_path / "go")) for name in ("damaged", "sound", "unwanted")}
    engine.launch(jobs), engine.status(jobs)
    max((tmp_path / "ledger/damaged").iterdir()).write_bytes(damage)
    restarted = engine_in(tmp_path)
    for statuses in (restarted.recover(), restarted.status(jobs), restarted.launch(jobs)):
        assert statuses["damaged"].state == "lost" and "is damaged" in statuses["damaged"].message
        assert statuses["sound"].state in ("queued", "running")
    with pytest.raises(StoreError, match="is damaged"):
        restarted.status(["damaged"])
    assert outcomes(restarted.kill(["damaged", "unwanted"]))["unwanted"] == "cancelled"
    restarted.drain()
    assert restarted.sweep() == []
    (tmp_path / "go").touch()
    pools.assert_empty(pool)
    for monitor in (engine, restarted):
        assert monitor.status(jobs)["sound"].state == "complete"
    assert starts(tmp_path)["damaged"] == 1
    restarted.shutdown()


def test_removals_go_on_after_an_unexpected_error(pool, tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/sh").write_text("#!/bin/sh\n")
    (tmp_path / "job/sh").chmod(0o755)
    script = Script("job", str(tmp_path / "job"), *(str(tmp_path / "job" / n) for n in ("sh", "o", "e", "log", "code")))
    engine = ScriptEngine(str(tmp_path / "removals"), NEVER_STARTS)
    engine.start(script, {"outage_grace": 60})
    failures = []

    def broken(*arguments):
        failures.append(arguments)
        raise OSError("out of descriptors")

    with monkeypatch.context() as patch:
        patch.setattr(HelperClient, "act", broken)
        engine.cancel(script)
        wait_for(lambda: len(failures) > 3)
    pools.assert_empty(pool)
    wait_for(lambda: not list((tmp_path / "removals").iterdir()))
    engine.shutdown()


def test_a_pool_manager_recovers_in_a_store_that_has_local_jobs(pool, tmp_path):
    managers = {"_default_": {"type": "queued_htcondor"}, "here": {"type": "local"}}
    with Client({"managers": managers}) as client:
        local = client.submit(shell(until_file(tmp_path / "go"), tmp_path), manager="here")
        queued = client.submit(shell(until_file(tmp_path / "go"), tmp_path))
        local.wait_submitted(), queued.wait_submitted()
        assert {status.state for status in client.manager().recover().values()} <= {"queued", "running"}
        (tmp_path / "go").touch()
        assert local.wait().state == queued.wait().state == "complete"


@pytest.mark.parametrize("client", ["helper", "tools"])
def test_a_typo_in_the_requirements_takes_one_submit(engine, tmp_path, client):
    settings = {"requirements": "Memory >> > 5", "htcondor_client": client}
    ended = engine.launch({f"j{n}": shell(f"echo {n}", tmp_path, settings=settings) for n in range(200)})
    assert set(outcomes(ended).values()) == {"submit"} and engine.tap.count()["submit"] == 1


@pytest.mark.core
@pytest.mark.parametrize("client", ["helper", "tools"])
def test_a_job_that_ended_keeps_its_outcome_when_it_is_cancelled_without_its_log(engine, pool, tmp_path, client):
    settings = {"htcondor_client": client}
    engine.launch({f"exit{code}": shell(f"exit {code}", tmp_path, settings=settings) for code in (0, 3)})
    pools.assert_empty(pool)
    for log in tmp_path.glob("*.log"):
        log.unlink()
    assert outcomes(engine.kill(["exit0", "exit3"])) == {"exit0": "complete", "exit3": "exit_code"}


def test_a_launch_waits_while_our_own_jobs_drain_a_full_queue(pool, tmp_path):
    with Sandbox(config=["MAX_JOBS_PER_OWNER = 2"]) as small:
        engine = engine_in(tmp_path, {"htcondor_config": str(small.config_file), "outage_grace": 3})
        first = engine.launch({name: noting(tmp_path, name, "sleep 8") for name in "ab"})
        wait_for(lambda: pools.queue(small, "JobStatus == 2"))
        second = engine.launch({"c": noting(tmp_path, "c")})
        assert set(outcomes(finish(engine, [*first, *second])).values()) == {"complete"}
        engine.shutdown()
    assert starts(tmp_path) == dict.fromkeys("abc", 1)


def test_old_jobs_with_different_settings_share_one_helper(pool):
    for mib in range(128, 134):
        with Client({"manager": {"type": "queued_htcondor", "request_memory": mib, **NEVER_STARTS}}) as client:
            client.submit(["true"], name=str(mib))
    before = pools.children(os.getpid()).keys()
    with Client() as client:
        assert client.reconcile().problems == []
        started = [line for pid, line in pools.children(os.getpid()).items() if pid not in before]
    assert sum("helper_process" in line for line in started) == 1


def test_a_cancel_asks_the_schedd_although_the_last_question_failed(pool, tmp_path, caplog):
    def down(real, *arguments):
        raise ScheddError("down")

    tap = Tap()
    engine = engine_in(tmp_path, {"missing_log_grace": 0}, clients=tap)
    engine.launch({"job": shell("true", tmp_path)})
    pools.assert_empty(pool)
    next(tmp_path.glob("*.log")).unlink()
    tap.hooks["query"] = down
    wait_for(lambda: engine.status(["job"]) and "could not be asked about" in caplog.text)
    del tap.hooks["query"]
    assert outcomes(engine.kill(["job"])) == {"job": "complete"}
    engine.shutdown()
