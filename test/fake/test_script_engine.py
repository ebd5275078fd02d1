"""A host's job never runs twice at once, whatever becomes of its directory."""

import shutil
from pathlib import Path

import pytest

from pulsar_like.htcondor import Script, ScriptEngine


def script_in(directory):
    directory.mkdir()
    (directory / "sh").write_text("#!/bin/sh\n")
    (directory / "sh").chmod(0o755)
    return Script("7", str(directory), *(str(directory / name) for name in ("sh", "out", "err", "log", "code")))


@pytest.mark.parametrize("grace", ["never", 60])
@pytest.mark.parametrize("again", ["renewed", "in a new directory", "in another engine"])
def test_a_job_that_is_cancelled_in_an_outage_leaves_before_its_next_attempt_is_sent(schedd, tmp_path, again, grace):
    engine, other = (ScriptEngine(str(tmp_path / "removals"), {"outage_grace": grace}) for _ in range(2))
    script = script_in(tmp_path / "job")
    engine.start(script, {})
    [first] = schedd.start_all()
    schedd.fail_next("refuse", "act", times=6)
    engine.cancel(script)
    assert first.state == "running"
    if again == "renewed":
        assert engine.renew(script, engine.outcome(script))
    else:
        shutil.rmtree(script.directory)
        script_in(Path(script.directory))
    engine = other if again == "in another engine" else engine
    status = engine.start(script, {})
    for _ in range(100):
        assert len(schedd.queue) <= 1
        schedd.timer.sleep(10)
        status = engine.poll([script])["7"]
    assert first.ended and status.state == "queued" and len(schedd.queue) == 1


def test_a_damaged_record_fails_its_job_for_good_and_is_kept(schedd, tmp_path):
    script = script_in(tmp_path / "job")
    ScriptEngine(str(tmp_path / "removals"), {}).start(script, {})
    schedd.start_all()
    (tmp_path / "job/.pulsar_like/1.jsonl").write_text("garbage")
    engine = ScriptEngine(str(tmp_path / "removals"), {})
    status = engine.poll([script])["7"]
    assert (status.state, status.failure) == ("failed", "unknown") and "1.jsonl is damaged" in status.message
    assert engine.start(script, {}) == status and (schedd.queue, schedd.starts) == ([], {"7": 1})
    assert [path.read_text() for path in tmp_path.glob("job/.pulsar_like.damaged-*/1.jsonl")] == ["garbage"]
