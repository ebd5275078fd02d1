"""A local job's files, where they go beyond what the generated layouts compare with a pool."""

import pytest
from support.driving import finish, manager_of, outcomes, shell
from support.layouts import tree

from pulsar_like import ConfigurationError, JobSpec, JobStatus
from pulsar_like.htcondor import Attempt, Destination
from pulsar_like.htcondor.core.spec import normalized
from pulsar_like.managers.shared_outputs import SharedOutputs


@pytest.fixture
def work(tmp_path):
    for path in ("away/f", "work/f", "work/unnamed"):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(f"{path}\n")
    return tmp_path / "work"


def run(spec):
    with manager_of("local") as manager:
        return finish(manager, manager.launch({"job": spec}))["job"]


def test_a_job_with_an_input_from_elsewhere_still_sees_and_writes_its_own_directory(work):
    before = tree(work)
    job = shell("mkdir o; cat f unnamed > o/r; echo more >> unnamed; exit 3", work, inputs=[work.parent / "away/f"])
    assert run(job).exit_code == 3
    assert tree(work) == {**before, "o/r": "away/f\nwork/unnamed\n", "unnamed": "work/unnamed\nmore\n"}


def test_an_input_from_elsewhere_is_a_copy(work):
    source = work.parent / "away/f"
    assert run(shell("echo more >> f", work, inputs=[source], outputs=["f"])).state == "complete"
    assert (source.read_text(), (work / "f").read_text()) == ("away/f\n", "away/f\nmore\n")


@pytest.mark.parametrize("settings", [{"container_image": "image.sif"}, {"input": "f"}, {"environment": "A=1"}])
def test_a_setting_that_would_change_the_result_is_refused(work, settings):
    status = run(shell("touch ran", work, settings=settings))
    assert status.failure == "submit" and next(iter(settings)) in status.message and not (work / "ran").exists()


def test_an_edited_input_from_elsewhere_does_not_replace_its_namesake(work):
    source = work.parent / "away/f"
    job = shell(f"echo more >> f; cp f r; cp f {source}.copy", work, inputs=[source], outputs=["r"])
    assert run(job).state == "complete"
    assert [path.read_text() for path in (work / "r", work / "f", source)] == ["away/f\nmore\n", "work/f\n", "away/f\n"]


def test_a_command_that_gives_the_full_path_runs_in_its_own_directory(work):
    source = work.parent / "away/f"
    assert run(shell(f"cat {source} > r; pwd -P >> r", work, inputs=[source])).state == "complete"
    assert (work / "r").read_text() == f"away/f\n{work}\n"


def test_what_cannot_be_moved_back_is_kept_and_named(work):
    (work / "d").mkdir()
    status = run(shell("rm d; echo kept > d", work, inputs=[work.parent / "away/f"]))
    [kept] = work.glob(".pulsar-like-scratch-*/d")
    assert status.failure == "files" and str(kept) in status.message and kept.read_text() == "kept\n"


def test_a_path_that_a_pool_would_refuse_runs_with_a_warning(work, caplog):
    assert run(shell("cat ../away/f > r", work, inputs=["../away/f"], outputs=[work / "r"])).state == "complete"
    assert "a pool would refuse it" in caplog.text and "'../away/f'" in caplog.text


def test_urls_and_interpreters_that_are_not_there(work):
    (work / "run").write_text("#!/no/such/shell\n")
    (work / "run").chmod(0o755)
    jobs = {
        "scheme": shell("true", work, inputs=["osdf:///a/b"]),
        "absent": shell("true", work, inputs=[f"file://{work}/absent"]),
        "interpreter": JobSpec(["./run"], cwd=str(work)),
    }
    with manager_of("local") as manager:
        ended = finish(manager, manager.launch(jobs))
    assert outcomes(ended) == {"scheme": "submit", "absent": "files", "interpreter": "executable"}
    assert "osdf:///a/b" in ended["scheme"].message and "#! line" in ended["interpreter"].message
    assert not list(work.glob(".pulsar-like-*"))


def test_a_pools_attempts_in_the_same_ledger_are_left_alone(tmp_path):
    terms = Destination().terms
    theirs = [
        Attempt("half-sent", 1, tag="t", terms=terms),
        Attempt("queued", 1, status=JobStatus("queued"), tag="t", terms=terms, cluster=1, proc=0),
    ]
    with manager_of("local") as manager:
        manager.ledger.write([(Attempt(attempt.job_id), attempt) for attempt in theirs])
        before = manager.ledger.read(["half-sent", "queued"])
        assert manager.recover() == {}
        assert outcomes(manager.recover(before)) == {"half-sent": "submitting", "queued": "queued"}
        manager.launch({"half-sent": shell("touch ran", tmp_path)})
        assert manager.ledger.read(list(before)) == before
        manager.kill(["queued"])
        assert manager.ledger.read(["queued"])["queued"].removal_owed
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("second", [{"outputs": ["./r"]}, {"stderr": "out"}, {"stdout": "r"}])
def test_subjobs_that_write_one_file_are_refused(second, work):
    outputs, shareable = SharedOutputs(), ["new/", "."]
    first = JobSpec(["true"], outputs=["r", "out", *shareable], stdout="out", stderr="/dev/null")
    sharing = JobSpec(["true"], outputs=[*shareable, "/dev/null"], stderr="/dev/null")
    outputs.add([normalized(spec, str(work)) for spec in (first, sharing, JobSpec(["true"], "other", outputs=["r"]))])
    with pytest.raises(ConfigurationError, match="Subjobs 0 and 3 would both write .*{column}"):
        outputs.add([normalized(JobSpec(["true"], **second), str(work))])


def test_the_exit_code_decides_before_a_missing_output_does(work):
    jobs = {f"exit{code}": shell(f"exit {code}", work) for code in (0, 4)}
    jobs.update({f"{name}-missing": spec._replace(outputs=["absent"]) for name, spec in jobs.items()})
    with manager_of("local", success_exit_code=4) as manager:
        ended = finish(manager, manager.launch(jobs))
    assert list(outcomes(ended).values()) == ["exit_code", "complete", "exit_code", "files"]
    assert "absent" in ended["exit0-missing"].message and not manager.unhonoured
