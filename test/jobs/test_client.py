"""Jobs and subjobs on the scripted manager, in both stores."""

import asyncio
import itertools
import signal
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest
from support import until_file, wait_for
from support.commands import finish, start

from pulsar_like import Client, ConfigurationError, JobExists, JobNotFinished, JobSpec, NoSuchJob, ScheddError
from pulsar_like.jobs import leases, loop, sending, specs
from pulsar_like.managers import local_run
from pulsar_like.stores import open_store

SCRIPTED = {"manager": {"type": "scripted", "num_concurrent_jobs": 4, "reject": "bad"}}


@pytest.fixture
def client(store):
    client = Client(SCRIPTED, store=store)
    yield client
    client.close(wait=False)


def echo(*words):
    return [["echo", word] for word in words]


def states(report):
    return [result.failure or result.state for result in report.subjobs]


def test_one_job(client):
    [result] = client.submit(["sh", "-c", "echo out; echo err >&2"]).wait().subjobs
    assert (result.state, result.exit_code) == ("complete", 0)
    assert (Path(result.stdout).read_text(), Path(result.stderr).read_text()) == ("out\n", "err\n")


def test_the_first_subjob_is_complete_while_later_ones_are_submitting(client):
    client.manager().allow(1)
    job = client.submit(echo(*range(3000)))
    assert next(job.results()).index == 0
    assert (job.state, job.counts) == ("submitting", {"submitting": 2999, "complete": 1})


def test_results_come_in_the_order_of_finishing(client, tmp_path):
    results = client.submit([["sh", "-c", until_file(tmp_path / "go")], ["false"]]).results()
    assert next(results)[1:4] == (1, "failed", "exit_code")
    (tmp_path / "go").touch()
    assert [result.index for result in results] == [0]


def test_keep_going_then_retrying_the_rejected_ones_singly(client):
    job = client.submit(echo(*("bad" if n in (2, 3, 7) else n for n in range(10))))
    report = job.wait()
    assert (report.state, report.counts) == ("failed", {"failed": 3, "complete": 7})
    assert report.subjobs[2][3:7] == ("submit", None, None, "Rejected by the script.")
    client.manager().reject(lambda spec: False)
    for index, state in ((7, "failed"), (2, "failed"), (3, "complete")):
        assert job.retry([index]) == [index]
        assert job.wait().state == job.state == state
    assert Counter(client.manager().submitted).most_common(1)[0][1] == 1


@pytest.mark.parametrize("batch_size", [1, 2, 1000])
def test_without_keep_going_the_rest_fail_as_not_submitted(client, batch_size):
    report = client.submit(echo(0, "bad", 2, 3, 4), keep_going=False, batch_size=batch_size).wait()
    assert states(report) == ["complete"] + ["submit"] * 4
    assert all(result.message.startswith("Not submitted") for result in report.subjobs[2:])


def test_a_refusal_still_stops_the_rest_after_a_crash(store, monkeypatch):
    def crash(*arguments):
        raise ScheddError("crash")

    with monkeypatch.context() as patch, pytest.raises(ScheddError), Client(SCRIPTED, store=store) as client:
        patch.setattr(sending, "give_up", crash)
        client.submit(echo("bad", 1, 2), name="job", keep_going=False, batch_size=1).wait()
    with Client(store=store) as client:
        assert states(client.job("job").wait()) == ["submit"] * 3
        assert client.job("job").retry([2]) == [2]
        assert states(client.job("job").wait()) == ["submit", "submit", "complete"]


def test_a_local_subjob_is_stopped_even_if_it_is_forgotten_at_once(client, store, tmp_path):
    client.submit(["sh", "-c", f"echo $$ > {tmp_path}/new; mv {tmp_path}/new {tmp_path}/pid; sleep 999"], name="job")
    wait_for(lambda: (tmp_path / "pid").exists() and not open_store(store).jobs(only="claimed"))
    with Client(store=store) as other:
        other.job("job").cancel()
        other.job("job").forget()
    wait_for(lambda: not Path("/proc", (tmp_path / "pid").read_text().strip()).exists())


def test_max_in_flight(client, tmp_path):
    count = f"touch {tmp_path}/in.$$; ls {tmp_path} | grep -c '^in'; {until_file(tmp_path / 'go')}; rm {tmp_path}/in.$$"
    job = client.submit([["sh", "-c", count]] * 6, max_in_flight=2)
    wait_for(lambda: len(list(job.logs())) == 2)
    assert job.status().counts == {"submitting": 4, "running": 2}
    (tmp_path / "go").touch()
    assert max(int(Path(result.stdout).read_text()) for result in job.results()) == 2


def test_a_name_is_an_idempotency_key(client, store):
    first = client.submit(echo(1, 2), name="job").wait()
    with Client(SCRIPTED, store=store) as other:
        assert other.submit(echo(1, 2), name="job").wait() == other.job("job").status() == first
        for different in (echo(1, 3), echo(1), [JobSpec(words, env={"A": "b"}) for words in echo(1, 2)]):
            with pytest.raises(JobExists, match="'job'"):
                other.submit(different, name="job")
        with pytest.raises(NoSuchJob, match="Did you mean job"):
            other.job("jobs")
        assert other.manager().submitted == []


def test_retry_keeps_earlier_attempts_and_their_output(client, tmp_path, monkeypatch):
    supervise = local_run._supervise

    def once_it_has_printed(child, job, *rest):  # The time limit counts from this call.
        wait_for(lambda: not job.walltime or Path(job.spec.stdout).read_text())
        return supervise(child, job, *rest)

    monkeypatch.setattr(local_run, "_supervise", once_it_has_printed)
    slow = JobSpec(["sh", "-c", f"echo ran; {until_file(tmp_path / 'go')}"], settings={"submit_Request_Walltime": 1})
    job = client.submit([slow, ["true"]])
    first = job.wait().subjobs[0]
    with pytest.raises(ConfigurationError, match="request_walltime = 'soon'"):
        job.retry(walltime="soon")
    assert job.status().subjobs[0] == first
    assert job.retry(walltime="1h") == [0]
    with pytest.raises(TimeoutError):
        job.wait(timeout=2)
    (tmp_path / "go").touch()
    second = job.wait().subjobs[0]
    assert (second.state, second.attempt, [status.failure for status in second.earlier]) == (
        "complete",
        2,
        ["walltime"],
    )
    assert Path(first.stdout).read_text() == "ran\n" and first.stdout != second.stdout
    assert job.retry() == job.retry([0, 1]) == []


def test_cancel_during_submission_from_another_client(client, store):
    client.manager().allow(2)
    job = client.submit([["true"], *[["sleep", "1000"]] * 4], name="job")
    wait_for(lambda: job.counts == {"submitting": 3, "running": 1, "complete": 1})
    with Client(store=store) as other:
        assert states(other.job("job").cancel([4])) == ["cancelled"]
        assert other.job("job").cancel().state == "cancelled"
    client.manager().allow(None)
    assert states(job.wait()) == ["complete"] + ["cancelled"] * 4
    assert job.retry() == []


def test_an_outage_is_raised_to_the_waiter_and_loses_nothing(client):
    client.manager().outage()
    job = client.submit(echo(1, 2))
    with pytest.raises(ScheddError, match="pool is down"):
        job.wait()
    assert job.counts == {"submitting": 2}
    client.manager().outage(None)
    assert [result.attempt for result in job.wait().subjobs] == [1, 1]


def test_with_nobody_waiting_sending_is_tried_again(client, monkeypatch, caplog):
    monkeypatch.setattr(loop, "REST_SECONDS", 0.5)
    client.manager().outage()
    job = client.submit(echo(1))
    wait_for(lambda: "will be tried again" in caplog.text)
    client.manager().outage(None)
    wait_for(lambda: job.state == "complete")


def test_closing_finishes_the_submission_or_says_why_not(store):
    with Client({"manager": {"type": "scripted", "delay": 0.1}}, store=store) as client:
        client.submit(echo(1, 2, 3))
    assert len(client.manager().submitted) == 3
    with pytest.raises(ScheddError), Client(SCRIPTED, store=store) as client:
        client.manager().outage()
        client.submit(echo(1), name="left")
    with Client(SCRIPTED, store=store) as client:
        assert client.job("left").status().subjobs[0].interrupted
        assert client.job("left").wait().state == "complete"


def test_a_submitter_on_another_host_is_left_alone_until_it_falls_silent(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(leases, "this_process", lambda: "elsewhere 1 1")
        remote = Client(SCRIPTED, store=store)
    remote.manager().allow(0)
    remote.submit(echo(1), name="job")
    with Client(store=store) as client:
        assert client.job("job").status().state == "submitting"
        monkeypatch.setattr(leases, "SILENCE_SECONDS", -1)
        assert client.reconcile().not_submitted == 1
    remote.close(wait=False)


def test_forget(client, store, tmp_path):
    job = client.submit(["sleep", "1000"], name="job")
    with pytest.raises(JobNotFinished):
        job.forget()
    directory = Path(job.cancel().subjobs[0].stdout).parent
    wait_for(lambda: not open_store(store).jobs(only="claimed"))
    job.forget()
    assert client.names() == [] and not directory.exists()
    with pytest.raises(NoSuchJob):
        job.status()
    job = client.submit(JobSpec(["echo", "mine"], stdout=tmp_path / "out"), name="job")
    assert job.wait().subjobs[0].stdout == str(tmp_path / "out")
    job.forget()
    assert (tmp_path / "out").read_text() == "mine\n"


def test_awaiting_does_not_block_the_loop(client, tmp_path):
    async def main():
        job = await asyncio.to_thread(client.submit, [["true"], ["sh", "-c", until_file(tmp_path / "go")]])
        whole = asyncio.ensure_future(job)
        async for result in job:
            assert result.index == (tmp_path / "go").exists()
            (tmp_path / "go").touch()
        return await whole

    assert asyncio.run(main()).counts == {"complete": 2}


def test_a_callback_gets_each_outcome_once_and_can_retry(store):
    seen = []

    def on_outcome(result):
        seen.append((result.index, result.attempt, result.state))
        if result.failure and result.attempt < 3:
            client.job(result.job).retry([result.index])

    with Client(SCRIPTED, store=store, on_outcome=on_outcome) as client:
        client.submit([["true"], ["false"]]).wait()
    assert sorted(seen) == [(0, 1, "complete"), (1, 1, "failed"), (1, 2, "failed"), (1, 3, "failed")]
    with Client(store=store, on_outcome=seen.append) as client:
        client.job(client.names()[0]).wait()
    assert len(seen) == 4


def test_a_callback_that_raises_is_called_again_and_holds_up_no_other(store):
    calls = []

    def on_outcome(result):
        calls.append(result.index)
        if result.index == 0 and (calls.count(0) < 2 or 1 not in calls):
            raise RuntimeError("not now")

    with Client(SCRIPTED, store=store, on_outcome=on_outcome) as client:
        client.submit(echo(0, 1))
        wait_for(lambda: not open_store(store).jobs(only="claimed"))
    assert calls.count(0) >= 2 and calls.count(1) == 1


def test_an_outcome_is_delivered_again_after_a_crash_in_the_callback(store):
    script = """if True:
        import os, sys, pulsar_like
        client = pulsar_like.Client(store=sys.argv[1], on_outcome=lambda result: os.kill(os.getpid(), 9))
        client.submit(["false"], name="job").wait()
    """
    finish(start(script, store, program=[sys.executable, "-c"]), -signal.SIGKILL)
    with Client(store=store) as client:  # Without a callback, so both outcomes stay owed.
        client.job("job").retry()
        client.job("job").wait()
    seen = []
    Client(store=store, on_outcome=seen.append).close()
    assert [(result.job, result.attempt, result.exit_code) for result in seen] == [("job", 1, 1), ("job", 2, 1)]


def test_many_threads_and_no_thread_left(store):
    before, reports = set(threading.enumerate()), []
    with Client(SCRIPTED, store=store) as client:

        def work(number):
            reports.append(client.submit(echo(1, 2), name=f"job {number % 4}").wait())

        threads = [threading.Thread(target=work, args=(number,)) for number in range(12)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
    assert [report.state for report in reports] == ["complete"] * 12 and len(set(client.manager().submitted)) == 8
    assert [thread for thread in set(threading.enumerate()) - before if "pulsar_like" in thread.name] == []


@pytest.mark.parametrize(
    ("work", "options", "words"),
    [
        ("echo hello", {}, "list of words"),
        ([], {}, "no subjobs"),
        ([["true"], []], {}, "no command"),
        ([["true"], None], {}, "must be a list"),
        (JobSpec(["true"], env=["A=1"]), {}, "must be a mapping"),
        ([["true"], "false"], {}, "must be a list"),
        ([["true"]] * 11, {}, "limit of 10 subjobs"),
        (["echo", "x" * 5_000_000], {}, "limit of 4 MiB"),
        (JobSpec(["true"], settings={"request_memory": "lots"}), {}, "request_memory = 'lots'"),
        (["true"], {"name": "a\nb"}, "control characters"),
        (["true"], {"max_in_flight": 0}, "max_in_flight"),
        (["true"], {"manager": "gpu"}, "no manager 'gpu'"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_recorded(work, options, words, monkeypatch):
    monkeypatch.setattr(specs, "MAX_SUBJOBS", 10)
    with Client(SCRIPTED) as client:
        with pytest.raises(ConfigurationError, match=words):
            client.submit(work, **options)
        assert client.names() == []


def test_a_label_can_be_any_text(client):
    labels = ["caf\udce9", "$where", '"', "007"]
    job = client.submit([JobSpec(["true"], label=label) for label in labels])
    assert [job[label].index for label in labels] == [0, 1, 2, 3]


def test_endless_work_is_refused_before_it_is_looked_at():
    with Client(SCRIPTED) as client, pytest.raises(ConfigurationError, match="limit of 1,000,000 subjobs"):
        client.manager().prepare = None  # A call would raise.
        client.submit(itertools.repeat(["true"]))
