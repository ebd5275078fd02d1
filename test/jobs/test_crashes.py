"""SIGKILL, races and a store that fails, on the real pool. benchmarks/crashes.py is the long form."""

import json
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import pools, wait_for
from support.commands import cli, cli_json, finish, start
from support.crashes import Trial

from pulsar_like import Client

#: What `submit` does, in order: it says it is alive, records the job, takes the protocol's four steps, and lets go.
PROTOCOL = ["beat", "add_job", "write", "submit", "write", "edit", "update_job"]


def each(function, items):
    with ThreadPoolExecutor(6) as threads:
        return list(threads.map(function, items))


@pytest.mark.core
def test_killed_at_every_step(pool, new_store, tmp_path):
    def trial(step):
        job = Trial(tmp_path / str(step), new_store(), size=2)
        where = job.kill(f"sending#{step}", "submit")
        job.complete()
        return where

    expected = [f"{side} {call}" for call in PROTOCOL for side in ("before", "after")]
    assert each(trial, range(1, len(expected) + 1)) == expected
    pools.assert_empty(pool)


def test_killed_at_random_moments(pool, new_store, tmp_path):
    def trial(seed):
        job = Trial(tmp_path / str(seed), new_store(), options=["--max-in-flight", 2 + seed % 3])
        deaths = job.kill_at_random(seed)
        job.complete()
        return deaths

    assert sum(each(trial, range(6))) >= 6
    pools.assert_empty(pool)


@pytest.mark.parametrize(("step", "adopted"), [(6, False), (8, True)])
def test_start_up_adopts_what_the_schedd_has_and_fails_the_rest(pool, store, tmp_path, step, adopted):
    job = Trial(tmp_path / "job", store, size=3, options=["--max-in-flight", 2])
    assert job.kill(str(step), "submit") == ("after submit" if adopted else "after write")
    subjobs = cli_json("status", "--store", store, "job")["subjobs"]
    assert [subjob["failure"] for subjob in subjobs] == [None if adopted else "submit"] * 2 + ["submit"]
    report = cli_json("wait", "--store", store, "job")
    assert [subjob["attempt"] for subjob in report["subjobs"]] == [1 if adopted else 2] * 2 + [2]
    assert job.ran() == job.lines
    pools.assert_empty(pool)


def test_a_waiter_takes_over_when_the_submitter_dies_and_not_before(pool, store, tmp_path):
    job = Trial(tmp_path / "job", store, size=3, options=["--max-in-flight", 1])
    submitter = job.command("submit")
    with Client(store=store) as client:
        wait_for(client.names)
        wait_for(lambda: client.job("job").status().counts.get("submitting", 0) < 3)
    with Client(store=store) as client:
        assert client.reconcile() == (0, 0, [], [])
        assert "failed" not in client.job("job").status().counts
        results = client.job("job").results()
        assert next(results).state == "complete"
        submitter.kill()
        assert [result.attempt for result in results] == [1, 1]
    finish(submitter, None)
    assert job.ran() == job.lines


def test_processes_that_start_the_same_job_at_once_make_one(pool, store, tmp_path):
    job = Trial(tmp_path / "job", store)
    reports = [json.loads(finish(process)[0]) for process in [job.command("run") for _ in range(4)]]
    assert reports.count(reports[0]) == 4
    assert job.ran() == job.lines
    pools.assert_empty(pool)


def test_a_cancel_during_submission_leaves_nothing_running(pool, store, tmp_path):
    (tmp_path / "each").write_text("1000\n" * 4000)
    options = ["--store", store, "--name", "job", "--each", tmp_path / "each", "--set", "requirements=false"]
    submitter = start("submit", *options, "--max-in-flight", 3999, "--", "sleep", "{}")
    wait_for(lambda: pools.queue(pool, "ProcId == 0"))
    assert cli_json("cancel", "--store", store, "job")["counts"] == {"cancelled": 4000}
    finish(submitter, 1)
    assert pools.queue(pool, "JobStatus != 3") == []
    pools.assert_empty(pool)


def test_ctrl_c_leaves_the_job_running_and_says_how_to_go_on(pool, tmp_path):
    process = start("run", "--name", "my job", "--", "sleep", "1000")
    wait_for(lambda: pools.queue(pool, "JobStatus == 2"))
    process.send_signal(signal.SIGINT)
    err = finish(process, 130)[1]
    assert "pulsar-like wait 'my job'" in err and "pulsar-like cancel 'my job'" in err
    assert cli_json("status", "my job")["state"] in ("queued", "running")
    cli("cancel", "my job")
    assert pools.queue(pool) == []


def test_no_subjob_runs_unrecorded_wherever_the_store_stops_growing(pool, tmp_path):
    def trial(kib):
        job = Trial(tmp_path / str(kib), str(tmp_path / f"{kib}.sqlite"), size=2)
        Client(store=job.store).close()
        limit = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, ({kib * 1024},) * 2)"
        process = job.command(
            "submit", program=[sys.executable, "-c", f"{limit}; from pulsar_like.cli import main; main()"]
        )
        err = finish(process, None)[1]
        assert process.returncode == 0 or (process.returncode == 3 and "disk full" in err), err
        mine = f'Iwd == "{job.directory}" && PulsarLikeBarrier == "open"'
        released = pools.queue(pool, mine) + pools.history(pool, mine)
        with Client(store=job.store, recover=False) as client:
            recorded = {result.external_id for name in client.names() for result in client.job(name).status().subjobs}
        assert {f"{ad['ClusterId']}.{ad['ProcId']}" for ad in released} <= recorded
        gated = bool(pools.closed(pool, f'Iwd == "{job.directory}"'))
        job.complete()
        return process.returncode, gated

    assert set(each(trial, (16, 32, 40, 48, 56, 64, 400))) == {(3, False), (3, True), (0, False)}
    pools.assert_empty(pool)
