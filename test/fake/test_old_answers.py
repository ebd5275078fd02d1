"""A schedd's answer can be old by the time that somebody asks about its job."""

import pytest

from pulsar_like.htcondor import Destination, Engine, JobSpec, MemoryLedger


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("spool", [False, True])
def test_a_hold_without_a_log_expires_only_by_an_answer_from_after_its_grace(schedd, tmp_path, spool, released):
    settings = {"spool": spool, "hold_grace": 100, "missing_log_grace": 0, "skip_filechecks": True}
    engine = Engine(MemoryLedger(), Destination(settings), log_directory=str(tmp_path))
    engine.launch({name: JobSpec(["/bin/true"], str(tmp_path)) for name in ("held", "other")})
    job, _ = schedd.start_all()
    job.hold(26, 0, "By the site")

    def state(job_id):
        for log in tmp_path.glob("*.log"):
            log.unlink()
        schedd.timer.sleep(6)
        return engine.status([job_id])[job_id].state

    assert state("held") == "held" and state("other") == "running"
    if released:
        job.release()
    for _ in range(20):
        state("other")
    assert state("held") == ("queued" if released else "failed")


def test_a_question_that_somebody_waited_for_in_vain_is_repeated(schedd, tmp_path):
    engine = Engine(MemoryLedger())
    engine.launch({"a": JobSpec(["/bin/true"], log=str(tmp_path / "log"))})
    schedd.start_all()[0].finish()
    (tmp_path / "log").unlink()
    schedd.fail_next("refuse", "query")
    assert engine.as_of(["a"]) is not None
    schedd.timer.sleep(6)
    assert engine.status(["a"])["a"].state == "complete"
