"""The dead-subjob detector, the stats backfiller and the sweep."""

# ruff: noqa: F811
import sys

import pymongo
import pytest
from support import pools, until_file, wait_for
from support.kbase import IDLE, OLD, failing, live, schedd_down, service  # noqa: F401
from support.programs import free_ports
from support.scraping import scrape

from pulsar_like import JobSpec
from pulsar_like.htcondor import ScheddError, StoreError
from pulsar_like.htcondor.schedd.helper import HelperClient

WORK = f"""exec {sys.executable} -c '
import os, time
kept = b"x" * (60 << 20)
while os.times().user < 1.2:
    sum(range(10**5))
while not os.path.exists("measured"):
    time.sleep(0.1)'"""
HOG = f"exec {sys.executable} -c 'import time; kept = b\"x\" * (200 << 20); time.sleep(600)'"


@pytest.fixture
def questions(monkeypatch):
    """The names of the calls that reach the schedd."""
    asked = []
    for name in ("query", "history", "act"):

        def spy(*arguments, name=name, real=getattr(HelperClient, name)):  # noqa: B008
            asked.append(name)
            return real(*arguments)

        monkeypatch.setattr(HelperClient, name, spy)
    return asked


def verdicts(service, job_id):
    return [(one["state"], one.get("pulsar_like", {}).get("failure")) for one in service.subjobs(job_id)]


def statuses(pool, cluster):
    return {ad["ProcId"]: ad["JobStatus"] for ad in pools.queue(pool, f"ClusterId == {cluster}")}


def test_each_dead_subjob_gets_its_reason_and_its_stats(service, pool, tmp_path):
    job_id, rolled_up = service.save(7), []
    scripts = [HOG, "sleep 1; exit 3", "sleep 600", "true", WORK, "sleep 600", until_file(tmp_path / "go")]
    cluster = service.start(job_id, "request_memory = 128", scripts=scripts)
    # Without cgroups HTCondor samples, and misses what a job uses just before it exits.
    wait_for(lambda: pools.queue(pool, "ProcId == 4 && RemoteUserCpu >= 1 && MemoryUsage >= 60"), 200)
    (tmp_path / "measured").touch()
    wait_for(lambda: statuses(pool, cluster) == {0: 5, 1: 5, 2: 2, 5: 2, 6: 2})
    service.run("condor_rm", f"{cluster}.2")
    service.run("condor_hold", f"{cluster}.5")
    for sub_id in (4, 6):
        service.move(job_id, "complete", sub_id)

    resolver = service.resolver(roll_up=rolled_up.append)
    assert resolver.detect_dead_subjobs() == 4
    assert verdicts(service, job_id) == [
        *(("error", failure) for failure in ("memory", "exit_code", "removed", "unknown")),
        *(("complete", None), ("download_submitted", None), ("complete", None)),
    ]
    memory, exited, _, silent, *_ = service.subjobs(job_id)
    assert "limit of 128 MiB" in memory["admin_error"] and "never reported" in silent["admin_error"]
    assert exited["exit_code"] == 3 and "exited with code 3" in exited["admin_error"]
    assert [entry["state"] for entry in memory["transition_times"]] == ["download_submitted", "error"]
    assert rolled_up == [job_id]
    wait_for(lambda: statuses(pool, cluster) == {0: 5, 1: 5, 5: 5, 6: 2})

    assert resolver.backfill_stats() == 5
    stats = [subjob.get("stats") for subjob in service.subjobs(job_id)]
    assert stats[5] is stats[6] is None  # One is unfinished, and the other's figures can still change.
    assert not any(one["missing"] for one in stats[:5])
    assert stats[0]["peak_memory_mib"] > 128 and stats[1]["wall_seconds"] >= 1
    (ad,) = pools.history(pool, f"ClusterId == {cluster} && ProcId == 4", "RemoteUserCpu", "RemoteSysCpu")
    assert 1 <= stats[4]["cpu_seconds"] == ad["RemoteUserCpu"] + ad["RemoteSysCpu"] <= stats[4]["wall_seconds"]
    assert 60 <= stats[4]["peak_memory_mib"] < 128

    (tmp_path / "go").touch()
    service.run("condor_rm", *(f"{cluster}.{proc}" for proc in (0, 1, 5)))
    pools.assert_empty(pool)
    assert (resolver.detect_dead_subjobs(), resolver.backfill_stats()) == (1, 2)


def test_a_hold_that_may_be_released_is_given_its_grace(service, pool):
    plain, releasable = service.save(), service.save()
    hold = ("periodic_hold = true", IDLE)
    clusters = [service.start(plain, *hold), service.start(releasable, *hold, "periodic_release = Never =?= true")]
    wait_for(lambda: all(statuses(pool, cluster) == {0: 5} for cluster in clusters))
    assert service.resolver(settings={"hold_grace": "never"}).detect_dead_subjobs() == 0
    assert service.resolver().detect_dead_subjobs() == 1
    assert verdicts(service, plain) == [("error", "hold")]
    wait_for(service.resolver(settings={"hold_grace": 1}).detect_dead_subjobs)
    assert verdicts(service, releasable) == [("error", "hold")]
    assert all(statuses(pool, cluster) == {0: 5} for cluster in clusters)


def test_memory_retries_are_waited_for_and_the_last_size_fails_at_once(service, pool):
    job_id, resolver = service.save(), service.resolver()
    impatient = service.resolver(settings={"hold_grace": 0})
    settings = {"request_memory": 128, "retry_request_memory": 256}
    cluster = resolver.submit(job_id, [JobSpec(["sh", "-c", HOG.replace("200", "400")], settings=settings)])

    def last_hold():
        held = pools.queue(pool, f"ClusterId == {cluster} && JobStatus == 5 && MemoryProvisioned >= 256")
        return held or impatient.detect_dead_subjobs()

    wait_for(last_hold, 200)
    resolver.detect_dead_subjobs()
    assert verdicts(service, job_id) == [("error", "memory")]
    assert "each size tried: 128 MiB, 256 MiB" in service.subjobs(job_id)[0]["admin_error"]


@pytest.mark.parametrize("own_release", [False, True])
def test_only_a_jobs_own_release_gives_a_hold_its_grace(service, pool, own_release):
    job_id, resolver = service.save(), service.resolver()
    settings = {"request_memory": 128, "retry_request_memory": 256, "requirements": "false", "periodic_hold": "true"}
    settings["periodic_release"] = "Never =?= true" if own_release else None
    resolver.submit(job_id, [JobSpec(["true"], settings=settings)])
    wait_for(lambda: pools.queue(pool, "HoldReasonCode =?= 3"))
    assert resolver.detect_dead_subjobs() == (0 if own_release else 1)


def test_one_empty_answer_fails_no_subjob_and_marks_no_stats(service, monkeypatch):
    job_id, resolver = service.save(2, OLD), service.resolver()
    service.start(job_id, IDLE, scripts=["true"] * 2)
    service.move(job_id, "complete", 0)
    empty, real = [], HelperClient.query
    monkeypatch.setattr(HelperClient, "query", lambda *arguments: empty.pop() if empty else real(*arguments))
    for poller in (resolver.detect_dead_subjobs, resolver.backfill_stats):
        empty.append([])
        assert (poller(), empty) == (0, [])


def test_a_subjob_without_a_proc_is_failed_once_it_has_been_silent_for_its_grace(service):
    waiting, started, ended = (service.save(htcondor_details={"cluster_id": [999_999]}) for _ in range(3))
    service.move(started, "job_submitted", 0)
    service.move(ended, "error")
    for job_id, grace in ((ended, None), (waiting, "missing_log_grace"), (started, "forgotten_job_grace")):
        assert service.resolver(settings={grace: 0} if grace else {}).detect_dead_subjobs() == 1
        assert service.subjobs(job_id)[0]["state"] == "error"


def test_submitting_again_releases_a_cluster_that_was_only_recorded(service, pool):
    job_id, resolver = service.save(), service.resolver()
    cluster = service.start(job_id, IDLE, "hold = true")
    assert statuses(pool, cluster) == {0: 5}
    assert resolver.submit(job_id, [JobSpec(["true"])]) == cluster
    assert statuses(pool, cluster) == {0: 1}


@pytest.mark.parametrize("order", [1, -1], ids=["detector first", "backfiller first"])
def test_after_one_pass_over_settled_jobs_the_next_asks_nothing(service, pool, questions, order):
    never, failed_early, orphan = service.save(2, OLD), service.save(1, OLD), service.save(1, OLD)
    service.move(failed_early, "error")
    service.db.jobs.delete_one({"id": orphan})
    forgotten = service.save(2, OLD, htcondor_details={"cluster_id": [999_999]})
    service.move(forgotten, "complete", 0)
    unrecorded = service.save(1, OLD)
    service.crash(unrecorded, scripts=["true"])
    service.move(unrecorded, "complete", 0)
    failed, cancelled = service.save(2), service.save()
    for job_id, state, count in ((failed, "error", 2), (cancelled, "canceled", 1)):
        service.start(job_id, IDLE, scripts=["true"] * count)
        service.move(job_id, state)
    service.run("condor_rm", str(*live(pool, failed)))
    wait_for(lambda: not live(pool, unrecorded))

    resolver = service.resolver()
    pollers = [resolver.detect_dead_subjobs, resolver.backfill_stats][::order]
    for poller in pollers:
        poller()
    if order == -1:
        assert resolver.backfill_stats() == 4  # Those that the detector has only just finished.
    assert verdicts(service, never) == [("error", "submit")] * 2
    assert verdicts(service, failed_early) == verdicts(service, orphan) == [("error", "submit")]
    assert verdicts(service, forgotten) == [("complete", None), ("error", "unknown")]
    assert verdicts(service, failed) == [("error", "removed")] * 2
    assert verdicts(service, cancelled) == [("error", "cancelled")]
    assert service.story(never) == (["created", "error"], [])
    assert service.story(unrecorded)[0] == ["created", "download_submitted"]
    for subjob in service.db.subjobs.find():
        assert subjob["stats"]["missing"] == (subjob["id"] != unrecorded) == (subjob["stats"]["cpu_seconds"] is None)
    pools.assert_empty(pool)

    assert "history" in questions
    questions.clear()
    assert [poller() for poller in pollers] == [0, 0]
    assert questions == []


def test_the_backfiller_alone_marks_all_subjobs_of_a_job_that_will_never_have_an_id(service, questions):
    old, young = service.save(3, OLD), service.save()
    resolver = service.resolver()
    assert resolver.backfill_stats() == 3
    assert all("never have a cluster id" in subjob["stats"]["reason"] for subjob in service.subjobs(old))
    assert "stats" not in service.subjobs(young)[0] and service.story(young) == (["created"], [])


def test_hundreds_of_jobs_take_a_few_questions(service, pool, questions):
    service.db = service.database("hasty", w=1)
    for _ in range(249):
        service.save(2, OLD)
    service.db = service.database("service")
    service.save(2, OLD)
    assert service.resolver().backfill_stats() == 500
    assert questions == ["query", "history", "history"] * 4

    big = service.save(1000)
    cluster = service.resolver().submit(big, [JobSpec(["true"], settings={"requirements": "false"})] * 1000)
    service.run("condor_rm", str(cluster))
    pools.assert_empty(pool)
    service.db.subjobs.update_many({"id": big}, {"$set": {"state": "error"}})
    questions.clear()
    assert service.resolver().backfill_stats() == 1000
    assert questions == ["query", "history"]
    assert {subjob["stats"]["reason"] for subjob in service.subjobs(big)} == {"It never started."}


def test_pollers_leave_alone_what_is_young_foreign_or_damaged(service, caplog):
    young, unsaved = service.save(), service.save()
    service.db.jobs.delete_one({"id": unsaved})
    service.save(age=OLD, job_input={"cluster": "elsewhere"})
    service.save(age=OLD, htcondor_details={"cluster_id": "7"})
    service.save(age=OLD, job_id="ends in \\")
    before, old = list(service.db.subjobs.find()), service.save(age=OLD)
    resolver = service.resolver(site="kbase")
    assert (resolver.detect_dead_subjobs(), resolver.backfill_stats()) == (1, 1)
    assert list(service.db.subjobs.find({"id": {"$ne": old}})) == before
    assert [job["id"] for job in service.db.jobs.find({"state": "error"})] == [old] != [young]
    assert "not a list of whole numbers" in caplog.text and "cannot be a tag" in caplog.text


def test_an_outage_fails_no_subjob_and_marks_no_stats(service, pool):
    job_id = service.save(2, OLD)
    service.start(job_id, IDLE, scripts=["true"] * 2)
    service.move(job_id, "complete", 0)
    before, resolver = service.subjobs(job_id), service.resolver()
    with schedd_down(pool):
        for poller in (resolver.detect_dead_subjobs, resolver.backfill_stats, resolver.sweep):
            with pytest.raises(ScheddError):
                poller()
    assert service.subjobs(job_id) == before


def test_a_removal_and_a_roll_up_stay_owed_until_they_are_done(service, pool, mongod):
    job_id, calls = service.save(), []
    cluster = service.start(job_id, IDLE)
    service.move(job_id, "canceled")

    def roll_up(job_id):
        calls.append(job_id)
        if len(calls) == 1:
            raise RuntimeError("Kafka is down")

    resolver = service.resolver(roll_up=roll_up)
    # The pass reads four times, writes the outcome, and fails at its next read.
    with failing(mongod, "resolver", {"skip": 4}, ["aggregate"], errorCode=13), pytest.raises(StoreError):
        resolver.detect_dead_subjobs()
    assert (verdicts(service, job_id), live(pool, job_id)) == ([("error", "cancelled")], [cluster])
    for _ in range(3):
        assert resolver.detect_dead_subjobs() == 0
        assert live(pool, job_id) == []
    assert calls == [job_id] * 2


def test_a_job_that_gets_its_id_late_is_rolled_up_once(service):
    job_id, calls = service.save(), []
    service.crash(job_id, IDLE)
    resolver = service.resolver(roll_up=lambda job_id: calls.append(service.job(job_id)["state"]))
    for _ in range(2):
        assert resolver.detect_dead_subjobs() == 0
    assert calls == ["download_submitted"]


def test_a_container_that_reports_during_a_pass_keeps_its_result(service, pool):
    job_id = service.save()
    cluster = service.start(job_id, IDLE)
    service.move(job_id, "canceled")

    class Report(pymongo.monitoring.CommandListener):
        def started(self, event):
            if event.command_name == "update":
                service.move(job_id, "complete", 0)

        succeeded = failed = staticmethod(lambda event: None)

    assert service.resolver(service.database("resolver", event_listeners=[Report()])).detect_dead_subjobs() == 0
    assert (verdicts(service, job_id), live(pool, job_id)) == ([("complete", None)], [cluster])


def test_the_sweep_removes_only_duplicates_and_what_canceled_jobs_have_left(service, pool):
    jobs = {state: service.save() for state in ("job_submitted", "complete", "error", "recovering", "canceled")}
    clusters = {state: service.start(job_id, IDLE) for state, job_id in jobs.items()}
    for state, job_id in jobs.items():
        service.move(job_id, state)
    duplicate = service.condor_submit(jobs["job_submitted"], IDLE)
    unrecorded, unknown = (service.condor_submit(job_id, IDLE) for job_id in (service.save(), "another service's"))

    assert service.resolver(owner="someone else").sweep() == []
    removed = service.resolver().sweep()
    assert set(removed) == {f"{cluster}.0" for cluster in (clusters["canceled"], duplicate)}
    kept = {*clusters.values(), unrecorded, unknown} - {clusters["canceled"]}
    wait_for(lambda: {ad["ClusterId"] for ad in pools.queue(pool)} == kept)


def test_a_failed_job_keeps_its_procs_and_can_be_recovered(service, pool, tmp_path, caplog):
    job_id, resolver = service.save(2), service.resolver()
    scripts = [f"mkdir {tmp_path}/tried && exit 3; sleep 2", until_file(tmp_path / "go")]
    cluster = service.start(job_id, scripts=scripts)
    wait_for(lambda: statuses(pool, cluster) == {0: 5, 1: 2})
    service.move(job_id, "error")
    assert (resolver.detect_dead_subjobs(), wait_for(resolver.backfill_stats), resolver.sweep()) == (1, 1, [])
    assert verdicts(service, job_id) == [("error", "exit_code"), ("download_submitted", None)]
    assert statuses(pool, cluster) == {0: 5, 1: 2}

    def while_still_held():
        assert (resolver.detect_dead_subjobs(), resolver.backfill_stats(), resolver.sweep()) == (0, 0, [])

    service.recover(job_id, while_still_held)
    assert verdicts(service, job_id) == [("download_submitted", None)] * 2 and "stats" not in service.subjobs(job_id)[0]
    (tmp_path / "go").touch()
    pools.assert_empty(pool)
    service.move(job_id, "complete", 0)
    assert resolver.backfill_stats() == 1 and service.subjobs(job_id)[0]["stats"]["wall_seconds"] >= 2
    assert not caplog.messages


@pytest.mark.parametrize("poller", ["detect_dead_subjobs", "backfill_stats"])
def test_a_recovery_during_a_pass_wins(service, pool, poller):
    job_id = service.save(age=1)
    cluster = service.start(job_id, IDLE, "periodic_hold = (NumHolds ?: 0) == 0")
    wait_for(lambda: statuses(pool, cluster) == {0: 5})
    if poller == "backfill_stats":
        service.move(job_id, "error", 0)

    class Recovery(pymongo.monitoring.CommandListener):
        def started(self, event):
            if event.command_name == "update":
                service.recover(job_id)

        succeeded = failed = staticmethod(lambda event: None)

    assert getattr(service.resolver(service.database("resolver", event_listeners=[Recovery()])), poller)() == 0
    assert service.story(job_id)[0][-2:] == ["recovering", "download_submitted"]
    assert verdicts(service, job_id) == [("download_submitted", None)] and "stats" not in service.subjobs(job_id)[0]
    assert statuses(pool, cluster) == {0: 1}


def test_a_proc_that_has_yet_to_be_materialized_is_not_gone(service, pool):
    job_id = service.save(3, OLD)
    service.start(job_id, IDLE, "max_materialize = 1", scripts=["true"] * 3)
    assert len(wait_for(lambda: pools.queue(pool))) == 1
    assert service.resolver().detect_dead_subjobs() == 0


def test_the_metrics_count_what_the_detector_fails_and_no_dry_run(service):
    [port] = free_ports(1)
    service.save(2, age=OLD)
    assert service.resolver(settings={"metrics": port}, dry_run=True).detect_dead_subjobs() == 2
    resolver = service.resolver(settings={"metrics": port})
    assert [resolver.detect_dead_subjobs() for _ in range(2)] == [2, 0]
    wait_for(lambda: (scrape(port)("poll_seconds_count") or 0) >= 2)
    read = scrape(port)
    assert read("outcomes_total") == read("outcomes_total", manager="resolver", failure="submit") == 2
    assert (read("poll_seconds_count"), read("schedd_errors_total")) == (2, 0)
