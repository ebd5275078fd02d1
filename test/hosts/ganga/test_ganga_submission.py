"""What happens during a submission, and after a session that did not get to its end."""

import pytest
from hosts.ganga.session import GangaDied, GangaError
from support import pools, wait_for


def create(ganga, directory, count=6):
    """As `j`, a job whose subjobs note their starts. Batches have two."""
    arguments = [["-c", f"echo {index} >> {directory}/starts"] for index in range(count)]
    ganga.run(f"j = Job(application=Executable(exe='sh'), backend=HTCondor(), splitter=ArgSplitter(args={arguments}))")


def starts(directory):
    return sorted(map(int, (directory / "starts").read_text().split()))


def killed_by(ganga, code):
    with pytest.raises(GangaDied):
        ganga.run(code)
    assert ganga.process.wait() == -9


def test_subjobs_are_followed_while_others_are_submitted_and_a_failure_stops_none(start, tmp_path):
    ganga = start()
    create(ganga, tmp_path)
    ganga.run("""
        import threading
        open("vanishes", "w").close()
        arguments, settings = [list(words) for words in j.splitter.args], [{} for _ in range(6)]
        settings[2]["requirements"] = "OpSys == == 1"
        arguments[3].append(File(os.path.abspath("vanishes")))
        j.splitter = GenericSplitter(multi_attrs={"application.args": arguments, "backend.settings": settings})
        go = threading.Event()
        after_submit(1, lambda: os.unlink("vanishes"))
        after_submit(2, go.wait)
        thread = threading.Thread(target=j.submit, daemon=True)
        thread.start()
    """)
    wait_for(lambda: ganga.subjobs("j") == ["completed"] * 2 + ["failed"] * 2 + ["submitting"] * 2)
    assert ganga.value("j.status") == "submitting"
    ganga.run("go.set(); thread.join()")
    assert ganga.ends("j")["status"] == "failed"
    assert ganga.subjobs("j", "failure") == ["", "", "submit", "submit", "", ""]
    reasons = ganga.subjobs("j", "reason")
    assert "Parse error" in reasons[2] and "vanishes" in reasons[3]
    assert starts(tmp_path) == [0, 1, 4, 5]


def test_after_sigkill_what_htcondor_has_is_adopted_and_the_rest_fail(start, pool, tmp_path):
    ganga = start()
    create(ganga, tmp_path)
    killed_by(ganga, "after_submit(2, die); j.submit()")
    ganga = start(lock_seconds=0)
    assert ganga.subjobs("jobs(0)")[4:] == ["failed"] * 2
    assert ganga.ends("jobs(0)")["status"] == "failed"
    assert ganga.subjobs("jobs(0)") == ["completed"] * 4 + ["failed"] * 2
    assert "never ran" in ganga.subjobs("jobs(0)", "reason")[5]
    assert starts(tmp_path) == [0, 1, 2, 3]

    killed_by(ganga, "after_submit(1, die); jobs(0).resubmit()")
    assert start(lock_seconds=0).ends("jobs(0)")["status"] == "completed"
    assert starts(tmp_path) == [0, 1, 2, 3, 4, 5]
    pools.assert_empty(pool)


def test_a_submission_is_left_alone_until_its_session_is_dead(start, tmp_path):
    first = start()
    create(first, tmp_path, 4)
    first.run("import threading; after_submit(1, threading.Event().wait); threading.Thread(target=j.submit).start()")
    wait_for(lambda: list(tmp_path.glob("ganga/gangadir/workspace/*/*/0/pulsar_like/*.log")))
    second = start()
    assert second.subjobs("jobs(0)") == ["submitting"] * 4
    first.process.kill()
    first.process.wait()
    for path in tmp_path.glob(f"ganga/gangadir/**/sessions/*.PID.{first.process.pid}.*"):
        path.unlink()  # As Ganga does after 45 seconds.
    wait_for(lambda: second.subjobs("jobs(0)")[2:] == ["failed"] * 2)
    second.run("enableMonitoring()")
    second.ends("jobs(0)")
    assert second.subjobs("jobs(0)") == ["completed"] * 2 + ["failed"] * 2


def test_a_session_that_saw_half_a_submission_does_not_undo_the_rest(start, tmp_path):
    first = start()
    create(first, tmp_path, 2)
    first.run("from GangaCore.Core.GangaRepository import getRegistry; getRegistry('jobs').flush_all()")
    second = start()
    assert second.value("[jobs(0).status, len(jobs(0).subjobs)]") == ["new", 0]
    first.run("j.submit()")
    first.ends("j")
    first.close()
    assert second.ends("jobs(0)")["status"] == "completed"
    assert second.subjobs("jobs(0)") == ["completed"] * 2
    wait_for(lambda: not list(tmp_path.glob("ganga/gangadir/workspace/*/*/0/pulsar_like/open")))


def test_sigkill_before_anything_is_sent_or_after_everything_is(start, tmp_path):
    ganga = start(monitor=False)
    create(ganga, tmp_path, 2)
    ganga.run("j.submit()")
    create(ganga, tmp_path, 2)
    killed_by(
        ganga,
        """
        from GangaCore.Core.GangaRepository import getRegistry
        from GangaCore.Lib.Executable.Executable import RTHandler
        RTHandler.master_prepare = lambda *_: (getRegistry("jobs").flush_all(), die())
        j.submit()
        """,
    )
    ganga = start(lock_seconds=0)
    assert ganga.value("[jobs(1).status, len(jobs(1).subjobs)]") == ["new", 0]
    ganga.run("jobs(1).submit()")
    assert [ganga.ends(job)["status"] for job in ("jobs(0)", "jobs(1)")] == ["completed"] * 2
    assert starts(tmp_path) == [0, 0, 1, 1]


def test_without_monitoring_ctrl_c_kill_and_exit_leave_the_truth(start, pool, tmp_path):
    ganga = start(monitor=False)
    create(ganga, tmp_path)
    ganga.run("after_submit(2, lambda: signal.default_int_handler(signal.SIGINT, None)); j.submit()")
    assert [ganga.value("j.status"), *ganga.subjobs("j")] == ["submitted"] * 3 + ["failed"] * 4
    assert ganga.subjobs("j", "reason")[2:] == ["Not submitted: interrupted"] * 4
    ganga.run("k = Job(backend=HTCondor()); k.submit()")
    pools.assert_empty(pool)
    with pytest.raises(GangaError, match="already ended"):
        ganga.run("k.kill()")
    assert ganga.value("k.status") == "completed"
    ganga.close()
    saved = [path.read_text() for path in sorted(tmp_path.glob("ganga/gangadir/repository/**/jobs/0xxx/0/?/data"))]
    assert ["<value>'submitted'</value>" in text for text in saved] == [True] * 2 + [False] * 4
    assert start().ends("jobs(0)")["status"] == "failed"
    assert starts(tmp_path) == [0, 1]


def test_without_monitoring_a_batch_starts_although_ctrl_c_came_before_its_opening(start, pool, tmp_path):
    ganga = start(monitor=False)
    create(ganga, tmp_path, 2)
    ganga.run("interrupt_first_opening(); j.submit()")
    assert ganga.subjobs("j") == ["submitted"] * 2
    pools.assert_empty(pool)
    assert starts(tmp_path) == [0, 1]


def test_an_outage_fails_what_could_not_be_sent(start, pool, tmp_path):
    ganga = start(settings={"outage_grace": 0, "htcondor_timeout": 3})
    create(ganga, tmp_path, 4)
    with pools.paused(pool.pid("schedd")), pytest.raises(GangaError, match="did not answer"):
        ganga.run("j.submit()")
    assert [ganga.value("j.status"), *ganga.subjobs("j")] == ["failed"] * 5
    ganga.run("j.resubmit(backend=HTCondor(settings={'htcondor_timeout': 60}))")
    assert ganga.ends("j")["status"] == "completed"
    assert starts(tmp_path) == [0, 1, 2, 3]
    pools.assert_empty(pool)


def test_jobs_that_are_removed_during_an_outage_leave_when_the_schedd_is_back(start, pool, tmp_path):
    ganga = start(settings={"requirements": "false"})
    for _ in range(3):
        create(ganga, tmp_path, 2)
        ganga.run("j.submit()")
    ganga.run("JobTemplate(jobs(0)).remove()")  # It is number 0 too.
    ganga.run("jobs(1).force_status('failed', force=True)")
    assert len(pools.queue(pool, "JobStatus == 1")) == 6
    with pools.schedd_down(pool):
        ganga.run("jobs(0).remove(); jobs(1).remove()")
    wait_for(lambda: len(pools.queue(pool)) == 2)
    with pools.schedd_down(pool):
        killed_by(ganga, "jobs(2).remove(); die()")
    assert len(pools.queue(pool)) == 2 and not list(tmp_path.glob("ganga/gangadir/workspace/*/*/2"))
    start(lock_seconds=0)
    pools.assert_empty(pool)
    wait_for(lambda: not list(tmp_path.glob("ganga/gangadir/workspace/*/*/pulsar_like_removals/*")))
