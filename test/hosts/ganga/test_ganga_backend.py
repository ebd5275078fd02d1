"""Sandboxes, kill and resubmit, in one session of a real Ganga."""

import gzip
import os
import shutil
from pathlib import Path

import pytest
from hosts.ganga.session import GangaError, Session
from support import pools, until_file, wait_for


@pytest.fixture(scope="module")
def session(htcondor_pool, tmp_path_factory):
    with Session(htcondor_pool, tmp_path_factory.mktemp("ganga"), {"+Site": 1, "+Level": 1}) as ganga:
        yield ganga


@pytest.fixture
def ganga(session, pool):
    return session


def submit(ganga, *lines, extra="", settings=None):
    """As `j`, a job that runs a shell line, or has a subjob for each of several."""
    arguments = [["-c", line] for line in lines]
    ganga.run(f"j = Job(application=Executable(exe='sh', args={arguments[0]!r}), {extra})")
    ganga.run(f"j.backend = HTCondor(settings={settings or {}!r})")
    ganga.run(f"j.splitter = ArgSplitter(args={arguments!r}); j.submit()" if lines[1:] else "j.submit()")


@pytest.mark.parametrize("spool", [False, True])
def test_sandboxes_arguments_and_environment(ganga, tmp_path, spool):
    script = tmp_path / "my_script.sh"
    script.write_text(
        '#!/bin/sh\ncat in*.txt a.dat b.dat "$1" > all.txt; printf %s "$2|$WORD"; pwd >&2\n'
        "echo 1 > x.out; echo 2 > y.out; echo packed > big.log\n"
    )
    first = "input.txt" if spool else "in put.txt"  # HTCondor cannot spool a name with a space.
    for name in (first, "a.dat", "b.dat", "argument.txt"):
        (tmp_path / name).write_text(name + "\n")
    awkward = "a  b; $(echo no) 'c' \"d\""
    ganga.run(f"""
        j = Job(backend=HTCondor(), application=Executable(exe=File({str(script)!r}), env={{"WORD": "two words"}}))
        j.application.args = [File({str(tmp_path / "argument.txt")!r}, subdir="deep/er"), {awkward!r}]
        j.inputfiles = [LocalFile({str(tmp_path / first)!r}), LocalFile({str(tmp_path / "*.dat")!r})]
        j.backend.settings = {{"spool": {spool}, "query_interval": 1}}
        j.outputfiles = [LocalFile("all.txt"), LocalFile("*.out"), LocalFile("big.log", compressed=True)]
        j.submit()
    """)
    (tmp_path / "a.dat").write_text("edited too late\n")
    job = ganga.ends("j")
    assert (job["status"], job["exitcode"], job["actualCE"]) == ("completed", 0, "localhost"), job
    output = Path(job["outputdir"])
    assert (output / "all.txt").read_text() == f"{first}\na.dat\nb.dat\nargument.txt\n"
    assert (output / "stdout").read_text() == f"{awkward}|two words"
    assert "gangadir" not in (output / "stderr").read_text()
    assert gzip.decompress((output / "big.log.gz").read_bytes()) == b"packed\n"
    assert {"all.txt", "x.out", "y.out"} <= set(ganga.value("[file.namePattern for file in j.outputfiles]"))


def test_subjobs_get_the_masters_inputs_and_their_own_outcomes(ganga, tmp_path):
    (tmp_path / "shared.txt").write_text("shared")
    files = f"inputfiles=[LocalFile({str(tmp_path / 'shared.txt')!r})], outputfiles=[LocalFile('result')]"
    submit(ganga, "cp shared.txt result", "true", "exit 7", extra=files)
    assert ganga.ends("j")["status"] == "failed"
    assert ganga.subjobs("j") == ["completed", "failed", "failed"]
    assert ganga.subjobs("j", "exitcode") == [0, 0, 7]
    assert "an output file is missing" in ganga.subjobs("j", "reason")[1]
    assert Path(ganga.subjobs("j", "outputdir")[0], "result").read_text() == "shared"


def test_a_jobs_settings_beat_the_configurations_and_a_copy_has_only_them(ganga, pool):
    submit(ganga, "true", settings={"+Level": 2, "requirements": "false"})
    [ad] = pools.queue(pool, "true", "Site", "Level")
    assert (ad["Site"], ad["Level"], f"{ad['ClusterId']}.0") == (1, 2, ganga.value("j.backend.id"))
    ganga.run("twin = j.copy(); twin.backend.settings['+Level'] = 3")
    assert ganga.value("[j.backend.settings['+Level'], twin.backend.settings, twin.backend.id]") == [
        2,
        {"+Level": 3, "requirements": "false"},
        "",
    ]
    ganga.run("j.remove()")
    assert pools.queue(pool) == []


def test_a_bad_setting_leaves_the_job_new(ganga):
    with pytest.raises(GangaError, match="request_walltime"):
        submit(ganga, "true", "true", settings={"request_walltime": "soon"})
    assert ganga.value("j.status") == "new"


def test_a_job_that_cannot_be_sent_fails_at_once_and_can_be_resubmitted(ganga, tmp_path):
    with pytest.raises(GangaError, match="late.txt"):
        submit(ganga, "cat late.txt", extra=f"inputfiles=[LocalFile({str(tmp_path / 'late.txt')!r})]")
    assert ganga.value("[j.status, j.backend.failure]") == ["failed", "submit"]
    (tmp_path / "late.txt").write_text("here now")
    ganga.run("j.resubmit()")
    job = ganga.ends("j")
    assert (job["status"], job["failure"]) == ("completed", "")
    assert Path(job["outputdir"], "stdout").read_text() == "here now"


def test_a_hold_shows_with_its_reason(ganga, pool):
    submit(ganga, "sleep 600")
    pool.run("condor_hold", "-reason", "<let> me & look", ganga.reaches("j", "running")["id"])
    job = ganga.reaches("j", "submitted")
    wait_for(lambda: ganga.value("j.backend.status") == "held")
    assert "<let> me & look" in ganga.value("j.backend.reason"), job
    ganga.run("j.kill()")
    assert ganga.value("[j.status, j.backend.status]") == ["killed", "cancelled"]
    pools.assert_empty(pool)


def test_a_job_whose_ledger_is_deleted_keeps_its_id_and_is_not_said_to_be_killed(ganga, pool):
    submit(ganga, "true", settings={"requirements": "false", "silence_interval": 1, "query_interval": 1})
    job = ganga.value("facts(j)")
    shutil.rmtree(Path(job["outputdir"]).with_name("pulsar_like"))
    wait_for(lambda: ganga.value("j.backend.status") == "lost")
    assert ganga.value("[j.status, j.backend.id]") == ["submitted", job["id"]]
    with pytest.raises(GangaError, match="condor_rm"):
        ganga.run("j.kill()")
    pool.run("condor_rm", job["id"])
    ganga.run("j.force_status('failed', force=True); j.remove()")


def test_kill_one_subjob_and_then_the_master(ganga, pool):
    submit(ganga, "true", "sleep 600", "sleep 600", "sleep 600")
    wait_for(lambda: ganga.subjobs("j") == ["completed", "running", "running", "running"])
    ganga.run("j.subjobs(1).kill()")
    wait_for(lambda: len(pools.queue(pool)) == 2)
    assert ganga.subjobs("j") == ["completed", "killed", "running", "running"]
    ganga.run("j.kill()")
    assert [ganga.value("j.status"), *ganga.subjobs("j")] == ["killed", "completed", "killed", "killed", "killed"]
    pools.assert_empty(pool)


def test_resubmit_runs_only_the_failed_and_takes_new_settings(ganga, tmp_path):
    note = f"echo $_CONDOR_JOB_AD >> {tmp_path}/starts"
    go = tmp_path / "go"
    go.touch()
    submit(ganga, f"{note}0", f"{note}1; {until_file(go)}; grep -q '^Level = 2' $_CONDOR_JOB_AD")
    assert ganga.ends("j")["status"] == "failed"
    go.unlink()
    ganga.run("j.subjobs(1).resubmit()")
    assert ganga.value("j.status") in ("submitted", "running")
    go.touch()
    assert ganga.ends("j")["status"] == "failed"
    for job in ("j", "j.subjobs(1)"):
        with pytest.raises(GangaError, match="request_walltime"):
            ganga.run(f"{job}.resubmit(backend=HTCondor(settings={{'request_walltime': 'soon'}}))")
        assert [ganga.value("j.status"), *ganga.subjobs("j")] == ["failed", "completed", "failed"]
    ganga.run("j.resubmit(backend=HTCondor(settings={'+Level': 2}))")
    assert ganga.ends("j")["status"] == "completed"
    assert [len((tmp_path / f"starts{index}").read_text().split()) for index in (0, 1)] == [1, 3]


def test_resubmit_of_a_job_forced_to_failed_ends_its_first_run(ganga, pool, tmp_path):
    submit(ganga, f"echo $$ >> {tmp_path}/pids; {until_file(tmp_path / 'go')}")
    wait_for((tmp_path / "pids").exists)
    first = ganga.value("j.backend.id")
    ganga.run("j.force_status('failed', force=True); j.resubmit()")
    assert [f"{ad['ClusterId']}.0" for ad in pools.queue(pool)] == [ganga.value("j.backend.id")] != [first]
    assert not os.path.exists(f"/proc/{(tmp_path / 'pids').read_text().split()[0]}")
    (tmp_path / "go").touch()
    assert ganga.ends("j")["status"] == "completed"


def test_resplit(ganga):
    submit(ganga, "true", "false")
    ganga.ends("j")
    ganga.run("j.subjobs(1).resplit(ArgSplitter(args=[['-c', 'true'], ['-c', 'true']]))")
    assert ganga.ends("j")["status"] == "completed"
    assert ganga.subjobs("j") == ["completed", "failed_frozen", "completed", "completed"]
