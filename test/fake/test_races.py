"""Rare orders of events, each played step by step."""

import os

import pytest

from pulsar_like import Client, JobSpec
from pulsar_like.htcondor import Attempt, Destination, FileLedger, MemoryLedger, ScheddError, ScheddFull
from pulsar_like.htcondor.embed.clusters import Clusters
from pulsar_like.htcondor.embed.scripts import Script, ScriptEngine
from pulsar_like.htcondor.testing import FakeSchedd, FakeTimer
from pulsar_like.stores import SQLiteStore

SETTINGS = {"htcondor_config": os.devnull}


@pytest.fixture
def fake():
    with FakeSchedd() as schedd:
        yield schedd


def open_client(directory, **options):
    return Client({"manager": {"type": "queued_htcondor", **SETTINGS}}, home=directory / "home", **options)


def finish_all(schedd, exit_code=0):
    for proc in schedd.queue:
        proc.finish(exit_code)


@pytest.mark.parametrize("way", ["claim", "sweep"])
def test_a_duplicate_cluster_with_the_recorded_id_on_another_schedd_is_removed(way):
    timer, ledger, job = FakeTimer(), MemoryLedger(), Attempt("job", 1, tag="job")
    ledger.write([(Attempt("job"), job)])
    with FakeSchedd("a", timer) as a, FakeSchedd("b", timer) as b:
        clusters = Clusters(ledger, Destination({**SETTINGS, "htcondor_schedd": ["a", "b"]}), tag="Tag", number="N")
        assert [schedd.submit('executable = /bin/true\nMy.Tag = "job"\nqueue\n') for schedd in (a, b)] == [(1, 1)] * 2
        job = clusters.claim(job, 1, "a")
        if way == "claim":
            clusters.claim(job, 1, "b")
        else:
            clusters.sweep()
        assert [schedd.jobs[0].state for schedd in (a, b)] == ["idle", "removed"]


def test_a_script_that_is_started_during_its_cancel_ends_as_cancelled(fake, tmp_path, monkeypatch):
    script = Script("job", str(tmp_path), "/bin/true", *(str(tmp_path / name) for name in ("o", "e", "log", "code")))
    engine, read = ScriptEngine(str(tmp_path / "removals"), SETTINGS), FileLedger.read

    def read_and_then_start(ledger, job_ids):
        monkeypatch.setattr(FileLedger, "read", read)
        found = read(ledger, job_ids)
        assert engine.start(script, {}).state == "queued"
        return found

    monkeypatch.setattr(FileLedger, "read", read_and_then_start)
    engine.cancel(script)
    assert (engine.outcome(script).state, fake.queue) == ("cancelled", [])


def test_closing_delivers_each_of_a_rows_outcomes(fake, tmp_path):
    with open_client(tmp_path) as client:
        job = client.submit(["/bin/true"], name="job")
        for _ in range(2):
            finish_all(fake, 1)
            job.retry()
            job.wait_submitted()
    finish_all(fake)
    outcomes = []
    with open_client(tmp_path, on_outcome=outcomes.append) as client:
        client.job("job").wait_submitted()
    assert [result.state for result in outcomes] == ["failed", "failed", "complete"]


def test_a_callback_does_not_wipe_out_the_fingerprint_of_the_next_attempt(fake, tmp_path):
    with open_client(tmp_path) as client:
        client.submit(["/bin/true"], name="job")
    store = SQLiteStore(str(tmp_path / "home/store.sqlite"))
    [row] = store.subjobs(store.uid_of("job"), [0])
    assert store.replace_subjobs([(row, row._replace(files='{"new":"1"}'))])
    assert not store.replace_subjobs([(row, row.with_attempt(row.attempt()._replace(notes={"delivered": 1})))])
    store.close()


def test_a_full_queue_is_waited_out_until_the_schedd_must_have_counted_its_jobs_again(tmp_path):
    store = SQLiteStore(str(tmp_path / "store.sqlite"))
    store.timer = FakeTimer()
    with FakeSchedd(timer=store.timer) as fake, open_client(tmp_path, store=store) as client:
        first = client.submit(["/bin/true"])
        first.wait_submitted()
        fake.max_jobs = 0
        second = client.submit(["/bin/true"])
        first.cancel()
        with pytest.raises(TimeoutError):
            second.wait_submitted(timeout=300)
        with pytest.raises(ScheddFull):
            second.wait_submitted(timeout=600)
        fake.max_jobs = 1
        assert second.wait_submitted().state == "queued"


def copy(directory, source, target, version=""):
    return JobSpec(["/bin/cp", source, target], directory, {"VERSION": version}, inputs=[source], outputs=[target])


@pytest.fixture
def pipeline(fake, tmp_path):
    """A client whose job `first` is complete, and whose job `second` is in the queue."""
    for name in "abc":
        (tmp_path / name).write_text("same")
    with open_client(tmp_path) as client:
        client.submit(copy(tmp_path, "a", "b"), name="first")
        finish_all(fake)
        client.submit(copy(tmp_path, "b", "c"), name="second", after="first").wait_submitted()
        with pytest.raises(TimeoutError):
            client.job("second").wait(timeout=1)
        yield client
        client.close(wait=False)


def test_a_row_that_fails_while_its_input_is_written_again_runs_again(fake, tmp_path, pipeline):
    [second] = fake.queue
    pipeline.submit(copy(tmp_path, "a", "b", "2"), name="first", update=True).wait_submitted()
    second.finish(1)
    finish_all(fake)
    with pytest.raises(TimeoutError):
        pipeline.job("second").wait(timeout=1)
    finish_all(fake)
    assert pipeline.job("second").wait(timeout=1).state == "complete"


def test_an_update_after_the_earlier_job_is_forgotten_still_checks_the_other_rows(fake, tmp_path, pipeline):
    finish_all(fake)
    pipeline.job("second").wait(timeout=1)
    pipeline.submit(copy(tmp_path, "a", "b", "2"), name="first", update=True).wait_submitted()
    (tmp_path / "b").write_text("other")
    finish_all(fake)
    pipeline.forget("first")
    job = pipeline.submit([copy(tmp_path, "b", "c"), copy(tmp_path, "a", "d")], name="second", update=True)
    with pytest.raises(TimeoutError):
        job.wait(timeout=1)
    assert [result.attempt for result in job] == [2, 1]


def test_a_callback_that_retries_a_row_which_was_cancelled_unsent_gets_its_next_outcome(fake, tmp_path):
    states = []

    def on_outcome(result):
        if result.index == 1:
            states.append(result.state)
        if result.state == "cancelled":
            job.retry([1])

    with open_client(tmp_path, on_outcome=on_outcome) as client:
        job = client.submit([["/bin/true"], ["/bin/true"]], max_in_flight=1)
        job.cancel([1])
        for _ in range(2):
            with pytest.raises(TimeoutError):
                job.wait(timeout=1)
            finish_all(fake)
        assert job.wait(timeout=1).state == "complete"
    assert states == ["cancelled", "complete"]


def test_an_update_runs_a_row_whose_earlier_replacement_was_cancelled(fake, tmp_path):
    with open_client(tmp_path) as client:
        client.submit(["/bin/echo", "1"], name="job")
        job = client.submit(["/bin/echo", "2"], name="job", update=True)
        fake.down = True
        with pytest.raises(ScheddError):
            job.cancel(timeout=1)
        fake.down = False
        client.manager().drain()
        client.submit(["/bin/echo", "3"], name="job", update=True).wait_submitted()
    assert [proc.command for proc in fake.queue] == [["/bin/echo", "3"]]
