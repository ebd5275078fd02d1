"""What an adapter's author can expect of the engine's calls."""

import json

import pytest

from pulsar_like.htcondor import ConfigurationError, Engine, FileLedger, JobSpec, JobStatus

TRUE = JobSpec(["/bin/true"])


@pytest.fixture
def new_engine(schedd, tmp_path):
    return lambda: Engine(FileLedger(tmp_path / "ledger"), log_directory=str(tmp_path))


def test_wrong_arguments_are_named(new_engine, tmp_path):
    engine = new_engine()
    with pytest.raises(ConfigurationError, match="to its JobStatus"):
        engine.reopen(["a"])
    for launch in (engine.launch, engine.launch_later):
        with pytest.raises(ConfigurationError, match="to its JobSpec"):
            launch({"a": ["/bin/true"]})
    with pytest.raises(ConfigurationError, match="Destination"):
        Engine(FileLedger(tmp_path), {"request_memory": "1G"})


def test_a_status_that_has_been_through_json_reopens_its_job_once(schedd, new_engine):
    engine = new_engine()
    engine.launch({"a": TRUE})
    schedd.job("a").finish(3)
    restored = JobStatus(**json.loads(json.dumps(engine.status(["a"])["a"].as_dict())))
    assert engine.reopen({"a": restored}) == ["a"]
    engine.launch({"a": TRUE._replace(settings={"request_memory": "1T"})})
    with pytest.raises(AssertionError, match="RequestMemory is 1048576"):
        schedd.job("a").start()
    engine.kill(["a"])
    assert engine.reopen({"a": restored}) == []


def test_start_up_survives_a_crash_and_a_lone_damaged_record(schedd, new_engine, tmp_path):
    schedd.fail_next(KeyboardInterrupt(), "edit")
    with pytest.raises(KeyboardInterrupt):
        new_engine().launch({"a": TRUE})
    assert new_engine().recover()["a"].state == "queued" and len(schedd.start_all()) == 1
    (tmp_path / "ledger/a/2.jsonl").write_text("damaged")
    assert new_engine().recover()["a"].state == "lost"


def test_an_engine_with_a_stale_view_reports_and_keeps_the_latest_attempts_outcome(schedd, new_engine):
    stale, other = new_engine(), new_engine()
    stale.launch({"a": TRUE}), stale.status(["a"])
    schedd.job("a").finish(3)
    other.reopen(other.status(["a"])), other.launch({"a": TRUE})
    schedd.job("a").finish()
    status = stale.kill(["a"])["a"]
    assert (status.state, status.attempt) == ("complete", 2)


def test_a_pending_removal_does_not_hide_a_later_attempt(schedd, new_engine):
    stuck, other = new_engine(), new_engine()
    stuck.launch({"a": TRUE})
    schedd.fail_next("refuse", "act")
    stuck.kill(["a"])
    other.reopen(other.status(["a"])), other.launch({"a": TRUE})
    assert stuck.status(["a"])["a"].attempt == 2


def test_an_outcome_that_launch_has_reported_stays(schedd, new_engine, tmp_path):
    first, other = new_engine(), new_engine()
    first.launch({"a": TRUE}), first.status(["a"])
    schedd.job("a").finish(), other.status(["a"])
    next(tmp_path.glob("*.log")).unlink()
    assert first.launch({"a": TRUE})["a"].state == first.status(["a"])["a"].state == "complete"
