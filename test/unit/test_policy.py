"""From events to a status, on an injected clock. The schedd's answers are handed in, as a monitor would."""

import math

import pytest
from support.recorded import (
    ABORTED,
    EVICTED,
    EXECUTE,
    EXIT_0,
    EXIT_3,
    RELEASED,
    SHADOW_EXCEPTION,
    SUBMIT,
    held,
    recorded,
)

from pulsar_like.htcondor import Attempt, Destination, EventLogSummary, JobStatus
from pulsar_like.htcondor.core.holds import SUBCODE_IDLE, SUBCODE_WALLTIME
from pulsar_like.htcondor.engine.questions import Answer
from pulsar_like.htcondor.engine.watch import Watch
from pulsar_like.htcondor.eventlog.log_file import EventLog
from pulsar_like.htcondor.ledger.encoding import decode, encode
from pulsar_like.htcondor.policy.decisions import decide

TAG = "pl-" + "a" * 20
MEMORY = held(34, 102, "Job has gone over cgroup memory limit of 128 megabytes")
SITE = held(26, 120, "CPU overuse")
DAY = 86400


class Job:
    """Job 1.0. Each method moves its story on, and returns its state and failure."""

    def __init__(self, path, cluster=1, **settings):
        self.path, self.now = path, 1000.0
        terms = Destination(settings).terms
        self.attempt = Attempt("job", 1, JobStatus("queued"), TAG, self.now, terms, str(path), cluster, 0)
        self.restarts()

    def restarts(self):
        """The monitor's process is replaced, and only the ledger is left."""
        self.attempt = decode(encode(self.attempt))
        self.watch = Watch(self.attempt, EventLog(str(self.path)))

    def after(self, seconds):
        self.now += seconds
        self.watch.log.poll()
        self.watch.read_log(self.now)
        evidence = self.watch.evidence()
        self.attempt, self.review_at = decide(self.attempt, evidence, self.now)
        self.watch.attempt = self.attempt
        self.ask_at = self.watch.next_question(evidence)
        self.message = self.attempt.status.message
        return self.attempt.status[:2]

    def logs(self, *events):
        with open(self.path, "a") as file:
            file.write("".join(events))
        return self.after(0)

    def schedd_says(self, **ad):
        summary = EventLogSummary.from_ad({"ClusterId": 1, "ProcId": 0, **ad}) if ad else None
        self.watch.begin_question()
        self.watch.take_answer(Answer(self.now, summary))
        return self.after(0)

    def schedd_confirms(self):
        hold = self.watch.log_summary.hold
        return self.schedd_says(JobStatus=5, HoldReasonCode=hold.code, HoldReasonSubCode=hold.subcode)


@pytest.fixture
def new(tmp_path):
    return lambda **settings: Job(tmp_path / "job.log", **settings)


def test_a_job_moves_back_and_forth(new):
    job = new()
    steps = (SUBMIT, EXECUTE, EVICTED, EXECUTE, held(1), RELEASED, EXECUTE, EXIT_0)
    states = [job.logs(step)[0] for step in steps]
    assert states == ["queued", "running", "queued", "running", "held", "queued", "running", "complete"]
    assert not job.attempt.removal_owed


@pytest.mark.parametrize(
    "name, cluster, failure, words",
    [
        ("hold-memory.log", 7, "memory", ("limit of 64 MiB", "reached 305 MiB", "Raise request_memory")),
        ("hold-job-duration.log", 10, "walltime", ("limit of 3s", "Raise allowed_job_duration")),
        ("hold-execute-duration.log", 11, "walltime", ("Raise allowed_execute_duration",)),
        ("hold-input-missing.log", 15, "files", ("job.sub",)),
        ("hold-exec-failure.log", 17, "executable", ("/no/such/shell",)),
        ("hold-stdout-unwritable.log", 18, "files", ("job.out",)),
        ("hold-iwd-missing.log", 19, "files", ("working directory",)),
    ],
)
def test_a_named_cause_fails_at_once_with_the_removal_owed(new, name, cluster, failure, words):
    job = new(cluster=cluster, request_memory=64, allowed_job_duration=3)
    assert job.logs(recorded(name)) == ("failed", failure)
    assert all(word in job.message for word in words), job.message
    assert job.attempt.removal_owed


@pytest.mark.parametrize(
    "hold, words",
    [
        (held(21, 104), "more disk than its limit of 2 GiB. Raise request_disk"),
        (held(3, SUBCODE_WALLTIME), "time limit of 1h 30m"),
    ],
)
def test_the_message_gives_the_limit(new, hold, words):
    job = new(request_disk="2G", request_walltime="90:00")
    job.logs(SUBMIT, EXECUTE.replace("Disk = 1024", "Disk = 2097152"), hold)
    assert words in job.message


@pytest.mark.parametrize(
    "settings, hold, failure, grace",
    [
        ({}, SITE, "hold", 600),
        ({"periodic_release": "NumJobStarts < 2"}, MEMORY, "memory", 600),
        ({"hold_grace": "20m"}, MEMORY, "memory", 1200),
        ({"hold_grace": 5, "periodic_release": "true"}, SITE, "hold", 5),
    ],
)
def test_a_hold_fails_after_its_grace_which_outlives_a_restart(new, settings, hold, failure, grace):
    job = new(**settings)
    assert job.logs(SUBMIT, EXECUTE, hold) == ("held", failure)
    job.schedd_confirms()
    assert job.review_at == job.now + grace
    assert job.after(grace - 2) == ("held", failure)
    job.restarts()
    assert job.after(1) == job.schedd_confirms() == ("held", failure)
    assert job.after(1) == ("failed", failure)
    assert "hold_grace" in job.message and job.attempt.removal_owed


def test_a_periodic_release_of_false_is_none(new):
    assert new(periodic_release=False).logs(SUBMIT, MEMORY) == ("failed", "memory")


@pytest.mark.parametrize("seen_released", [True, False])
def test_each_hold_has_a_grace_of_its_own(new, seen_released):
    job = new()
    job.logs(SUBMIT, SITE)
    job.after(599)
    if seen_released:
        job.logs(RELEASED)
    assert job.logs(RELEASED * (not seen_released), EXECUTE, SITE) == job.after(599) == ("held", "hold")
    assert job.after(1) == ("failed", "hold")


@pytest.mark.parametrize("grace", ["never", "30m"])
def test_a_site_that_releases_memory_holds_itself(new, grace):
    job = new(hold_grace=grace)
    assert job.logs(SUBMIT, EXECUTE, MEMORY) == job.after(900) == ("held", "memory")
    assert job.logs(RELEASED, EXECUTE, EXIT_0) == ("complete", None)


def test_a_hold_that_was_over_before_we_looked_is_history(new):
    job = new()
    assert job.logs(SUBMIT, EXECUTE, MEMORY, RELEASED, EXECUTE, EXIT_0) == ("complete", None)
    assert [hold.code for hold in job.watch.log_summary.holds] == [34]


def test_reruns_stop_at_the_cap_and_a_shadow_exception_ends_nothing(new):
    job = new(hold_grace="never")
    job.logs(SUBMIT)
    for state in ("held", "held", "failed"):
        assert job.logs(RELEASED, EXECUTE, SHADOW_EXCEPTION) == ("queued", None)
        assert job.logs(MEMORY) == (state, "memory")
        job.restarts()
    assert "held 3 times (max_held_count)" in job.message


def test_the_cap_holds_for_a_job_that_is_never_seen_on_hold(new):
    job = new(periodic_release=True)
    assert job.logs(SUBMIT, *[EXECUTE, MEMORY, RELEASED] * 2) == ("queued", None)
    assert job.logs(EXECUTE, MEMORY, RELEASED, EXECUTE) == ("running", None)
    assert job.logs(MEMORY, RELEASED) == ("failed", "memory")
    assert "held 4 times" in job.message and job.attempt.removal_owed


def test_no_cap(new):
    job = new(max_held_count=0, hold_grace="never")
    assert job.logs(SUBMIT, *[SITE, RELEASED] * 20, SITE) == job.after(365 * DAY) == ("held", "hold")


def test_a_monitor_that_lags_behind_another_counts_no_hold_twice(new):
    job = new(max_held_count=2)
    job.logs(SUBMIT, SITE)
    job.attempt = job.attempt._replace(held_since=None)  # As the other wrote it, having seen the release.
    assert job.after(0) == ("held", "hold")


def test_holds_that_only_the_schedd_tells_of_are_counted_as_seen(new):
    job = new()
    for state in ("held", "held", "failed"):
        job.schedd_says(JobStatus=2)
        for _ in range(2):
            assert job.schedd_says(JobStatus=5, HoldReasonCode=26, NumHolds=6) == (state, "hold")


def test_a_hold_that_is_seen_again_between_older_answers_does_not_use_up_the_memory_retries(new):
    job = new(request_memory="128M", retry_request_memory="256M, 384M")
    hold = {"JobStatus": 5, "HoldReasonCode": 34, "HoldReasonSubCode": 102, "MemoryProvisioned": 128, "NumHolds": 1}
    for _ in range(8):
        job.schedd_says(JobStatus=2)
        assert job.schedd_says(**hold) == ("held", "memory")


def test_a_persons_hold_just_waits(new):
    job = new(hold_grace=0, max_held_count=1)
    assert job.logs(SUBMIT, *[held(1), RELEASED] * 3, held(1)) == job.after(365 * DAY) == ("held", "hold")
    assert job.review_at == math.inf


@pytest.mark.parametrize("code", [15, 16])
def test_the_holds_of_a_new_cluster_are_queued(new, code):
    job = new(hold_grace=0, max_held_count=1)
    assert job.logs(SUBMIT, held(code)) == job.after(DAY) == ("queued", None)
    assert job.schedd_says(JobStatus=5, HoldReasonCode=code) == ("queued", None)


@pytest.mark.parametrize(
    "before, failure", [((MEMORY,), "memory"), ((SITE,), "removed"), ((MEMORY, RELEASED), "removed"), ((), "removed")]
)
def test_removed_while_held_keeps_a_named_cause(new, before, failure):
    job = new(hold_grace="never")
    job.logs(SUBMIT, EXECUTE, *before, ABORTED)
    assert job.schedd_says() == ("failed", failure)
    assert "via condor_rm" in job.message


@pytest.mark.parametrize("released, failure", [("", "submit"), (RELEASED, "removed")])
def test_a_cluster_that_removed_itself_unreleased_never_ran(new, released, failure):
    expression = "ifThenElse(JobStatus == 5 && HoldReasonCode =?= 15,time() - QDate > 86400,false)"
    reason = f"The job attribute PeriodicRemove expression '{expression}' evaluated to TRUE"
    removal = ABORTED.replace("via condor_rm (by user pooluser)", reason)
    assert new().logs(SUBMIT, released, removal) == ("failed", failure)


def test_memory_steps_are_not_counted_and_the_last_names_them_all(new):
    job = new(request_memory=128, retry_request_memory="1G, 2G, 8G", max_held_count=2)
    job.logs(SUBMIT)
    for size, state in ((128, "held"), (1024, "held"), (2048, "held"), (8192, "failed")):
        assert job.logs(RELEASED, EXECUTE.replace("Memory = 128", f"Memory = {size}"), MEMORY) == (state, "memory")
    assert "128 MiB, 1 GiB, 2 GiB, 8 GiB" in job.message


def test_waiting_too_long_fails_with_the_reason_or_soon_without(new):
    job = new(hold_grace="never")
    assert job.logs(SUBMIT, held(3, SUBCODE_IDLE)) == job.after(29) == ("held", "hold")
    job.watch.idle_reason = "No machine can ever match."
    assert job.after(0) == ("failed", "hold")
    assert job.message.endswith("No machine can ever match.")


def test_a_final_state_never_changes(new):
    job = new()
    job.logs(SUBMIT, EXECUTE, MEMORY)
    job.restarts()
    assert job.logs(RELEASED, EXECUTE, EXIT_0) == job.schedd_says(JobStatus=4, ExitCode=0) == ("failed", "memory")


def test_only_the_recorded_clusters_events_count(new):
    job = new()
    others = [event.replace("(001.000.", other) for other in ("(002.000.", "(001.001.") for event in (MEMORY, EXIT_3)]
    assert job.logs(SUBMIT, EXECUTE, *others) == ("running", None)


def test_an_earlier_job_with_the_same_id_does_not_count(new):
    job = new()
    assert job.logs(SUBMIT.replace("\n...", f"\n    pl-{'b' * 20}\n..."), EXIT_3) == ("queued", None)
    assert job.logs(SUBMIT.replace("\n...", f"\n    {TAG}\n..."), EXIT_0) == ("complete", None)


@pytest.mark.parametrize(
    "settings, unreadable, grace",
    [({}, False, 60), ({}, True, 30), ({"missing_log_grace": "5m"}, False, 300), ({"status_error_grace": 9}, True, 9)],
)
def test_without_a_log_or_a_record_it_is_unknown_after_the_grace(new, settings, unreadable, grace):
    job = new(**settings)
    job.logs(SUBMIT, EXECUTE)
    job.path.unlink()
    if unreadable:
        job.path.mkdir()
    assert job.after(0) == ("running", None)
    assert job.ask_at == job.now + grace
    job.after(grace - 1)
    assert job.schedd_says() == ("running", None)
    assert job.after(1) == ("running", None), "the schedd has not been asked since the grace ran out"
    job.restarts()
    assert job.schedd_says() == ("failed", "unknown")
    assert str(job.path) in job.message and job.attempt.removal_owed


def test_a_log_that_comes_back_ends_the_doubt(new):
    job = new()
    job.after(0), job.after(59)
    assert job.logs(SUBMIT, EXECUTE) == ("running", None)
    assert job.attempt.doubted_since is None


@pytest.mark.parametrize(
    "ad, expected",
    [
        ({"JobStatus": 2}, ("running", None)),
        ({"JobStatus": 6}, ("running", None)),
        ({"JobStatus": 7}, ("running", None)),
        ({"JobStatus": 4, "ExitBySignal": False, "ExitCode": 0, "ExitSignal": 15}, ("complete", None)),
        ({"JobStatus": 4}, ("failed", "unknown")),
        ({"JobStatus": 3, "LastJobStatus": 5, "LastHoldReasonCode": 34}, ("failed", "memory")),
        ({"JobStatus": 3, "LastJobStatus": 2, "LastHoldReasonCode": 34}, ("failed", "removed")),
    ],
)
def test_without_a_log_the_schedds_word_is_followed(new, ad, expected):
    job = new()
    job.after(0), job.after(60)
    assert job.schedd_says(**ad) == job.after(DAY) == expected


def test_a_log_that_never_appears_has_its_cause_named_by_the_schedd(new):
    job = new()
    job.after(0), job.after(60)
    held = {"JobStatus": 5, "HoldReasonCode": 4, "HoldReason": "no Kerberos credential"}
    assert job.schedd_says(**held) == job.after(600) == ("held", "hold")
    assert job.schedd_says(**held) == ("failed", "hold")
    assert "no Kerberos credential" in job.message


def test_a_schedd_outage_alone_fails_nothing(new):
    job = new()
    assert job.after(0) == job.after(30 * DAY) == ("queued", None)


def test_a_silent_log_is_checked_with_the_schedd_every_few_minutes(new):
    job = new()
    job.logs(SUBMIT, EXECUTE)
    assert job.ask_at == job.now + 180
    job.after(180)
    assert job.schedd_says(JobStatus=2) == ("running", None)
    assert job.ask_at == job.now + 180
    assert job.schedd_says(JobStatus=4, ExitCode=3) == ("failed", "exit_code")


def test_a_damaged_log_is_checked_with_the_schedd_soon(new):
    job = new()
    job.logs(SUBMIT, EXECUTE)
    job.schedd_says(JobStatus=2)
    assert job.logs(EXIT_0[:60], "\0\0\0", EXIT_0[63:]) == ("running", None)
    assert job.ask_at == job.now + 5


def test_empty_answers_do_not_fail_a_job_that_its_log_shows_running_until_its_lease_is_over(new):
    job = new()
    job.logs(SUBMIT, EXECUTE)
    for _ in range(40):
        assert job.schedd_says() == job.after(60) == ("running", None)
    assert job.schedd_says() == ("failed", "unknown")


def test_a_queued_job_that_the_schedd_has_forgotten(new):
    job = new()
    job.logs(SUBMIT, RELEASED)
    assert job.schedd_says() == job.after(60) == ("queued", None)
    assert job.schedd_says() == ("failed", "unknown")


OUTPUT_MISSING = held(12, 2, "Transfer output files failure: nope")
ON_EXIT = held(3, 0, "The job attribute OnExitHold expression 'ExitCode != 0' evaluated to TRUE")
#: The ad of a job whose only run has ended by itself.
RAN_ONCE = {"NumJobStarts": 1, "NumJobCompletions": 1, "JobCurrentStartDate": 900, "JobCurrentStartExecutingDate": 900}


def on_hold(code, subcode=0, **ad):
    return {"JobStatus": 5, "LastJobStatus": 2, "HoldReasonCode": code, "HoldReasonSubCode": subcode, **RAN_ONCE, **ad}


@pytest.mark.parametrize("source", ["log and ad", "ad alone"])
@pytest.mark.parametrize(
    "settings, ad, failure",
    [
        ({}, {"ExitCode": 3}, "exit_code"),
        ({}, {"ExitCode": 0, "ExitSignal": 15}, "files"),
        ({}, {"ExitCode": 0, "ExitBySignal": True, "ExitSignal": 11}, "killed"),
        ({"success_exit_code": 4}, {"ExitCode": 4}, "files"),
        ({}, {"ExitCode": 85, "SuccessCheckpointExitCode": 85}, "files"),
        ({}, {"ExitBySignal": True, "ExitSignal": 15, "ToE": {"HowCode": 1}}, "files"),
    ],
)
def test_a_missing_output_is_the_cause_only_if_the_program_did_not_fail(new, source, settings, ad, failure):
    job = new(**settings)
    if source == "log and ad":
        job.logs(SUBMIT, EXECUTE)
        job.schedd_says(JobStatus=2)
        assert job.logs(OUTPUT_MISSING) == ("running", None), "no cause is shown before it is known"
        assert job.ask_at <= job.now + 1
        assert job.schedd_says(JobStatus=2) == ("running", None), "the ad can lag behind the log"
    assert job.schedd_says(**on_hold(12, 2, HoldReason="nope", **ad)) == ("failed", failure)
    assert "nope" in job.message and job.attempt.removal_owed


def test_a_silent_schedd_delays_the_verdict_for_half_a_minute_in_each_process(new):
    job = new()
    job.logs(SUBMIT, EXECUTE)
    assert job.logs(OUTPUT_MISSING) == job.after(29) == ("running", None)
    job.restarts()
    assert job.after(DAY) == job.after(29) == ("running", None)
    assert job.review_at == job.now + 1
    assert job.after(1) == ("failed", "files")
    assert "may have failed first" in job.message and job.attempt.removal_owed


def test_a_job_that_was_held_and_removed_before_we_looked_has_its_exit_code_from_history(new):
    job = new()
    assert job.logs(SUBMIT, EXECUTE, OUTPUT_MISSING, ABORTED) == ("queued", None)
    removed = {"JobStatus": 3, "LastJobStatus": 5, "LastHoldReasonCode": 12, "ExitCode": 3}
    assert job.schedd_says(**removed) == ("failed", "exit_code")
    assert "nope" in job.message and "condor_rm" in job.message


@pytest.mark.parametrize(
    "ad, expected",
    [
        ({}, ("failed", "exit_code")),
        ({"NumJobStarts": 2, "LastVacateTime": 800}, ("failed", "exit_code")),
        ({"ExitCode": 0}, ("held", "hold")),
        # In these the exit status is an earlier run's, or comes from the signal that stopped the job.
        ({"NumJobStarts": 2, "LastVacateTime": 950, "ExitBySignal": True, "ExitSignal": 15}, ("held", "hold")),
        ({"NumJobStarts": 2, "RemoteHost": "slot1@node"}, ("held", "hold")),
        ({"JobCurrentStartDate": 950}, ("held", "hold")),
        ({"LastJobStatus": 1}, ("held", "hold")),
        ({"NumJobCompletions": 0}, ("held", "hold")),
    ],
)
def test_a_policy_hold_has_the_exit_code_only_of_a_run_that_ended_just_before_it(new, ad, expected):
    job = new()
    job.logs(SUBMIT, EXECUTE, ON_EXIT)
    assert job.schedd_says(**on_hold(3, **{"ExitCode": 7, **ad})) == expected
    assert job.attempt.status.exit_code == (7 if expected[1] == "exit_code" else None)


def test_a_site_that_holds_failed_jobs_is_given_time_to_release_them(new):
    job = new()
    job.logs(SUBMIT, EXECUTE, SITE)
    assert job.schedd_says(**on_hold(26, 120, ExitCode=7)) == job.after(599) == ("held", "exit_code")
    assert job.after(1) == ("failed", "exit_code")


def test_a_job_that_is_held_and_released_at_each_exit_fails_with_its_exit_code(new):
    job = new(periodic_release=True)
    job.logs(SUBMIT, *[EXECUTE, ON_EXIT, RELEASED] * 3)
    released = {**RAN_ONCE, "JobStatus": 1, "LastJobStatus": 5, "LastHoldReasonCode": 3, "ExitCode": 7}
    assert job.schedd_says(**released) == ("failed", "exit_code")
    assert "held 3 times" in job.message


@pytest.mark.parametrize(
    "reason, failure",
    [
        ("Job removed by SYSTEM_PERIODIC_REMOVE due to wall time exceeded allowed max.", "walltime"),
        ("Job removed by SYSTEM_PERIODIC_REMOVE due to disk usage exceeded allowed max", "disk"),
        ("Job removed by SYSTEM_PERIODIC_REMOVE due to being in hold state for 24 hours", "removed"),
        ("Too much RAM", "memory"),
        ("too much RAM for my liking (by user root)", "removed"),
        ("coded", "removed"),
    ],
)
def test_a_site_that_enforces_a_limit_by_removal(new, reason, failure):
    job = new(hold_rules=[{"failure": "memory", "text": "much ram"}, {"failure": "disk", "code": 26, "text": "coded"}])
    assert job.logs(SUBMIT, EXECUTE, ABORTED.replace("via condor_rm (by user pooluser)", reason)) == ("failed", failure)
    assert reason in job.message and "request_walltime" not in job.message


@pytest.mark.parametrize(
    "settings, events, words",
    [
        ({"request_memory": "2G"}, (EVICTED, MEMORY), "of 64 MiB, which the machine raised to 128 MiB (it reached 305"),
        ({"request_memory": "2G"}, (MEMORY,), "of 128 MiB. The pool lowered request_memory from 2 GiB"),
        ({"request_memory": "32M"}, (EVICTED, MEMORY), "raised to 128 MiB (it reached 305 MiB). Raise request_memory"),
        (
            {"request_disk": "2G"},
            (EVICTED, held(34, 104)),
            "of 1 MiB (it reached 1 KiB). The pool lowered",
        ),
        ({"allowed_job_duration": "9h"}, (held(46, 0, "allowed job duration of 02:00:00"),), "limit of 2h"),
        ({}, (held(46, 0, "The job exceeded allowed job duration of 1+00:00:00"),), "limit of 1d"),
    ],
)
def test_the_limit_is_the_one_that_applied(new, settings, events, words):
    job = new(**settings)
    job.logs(SUBMIT, EXECUTE, *events)
    assert words in job.message
    assert job.attempt.status.failure_detail == ("pool_limit" if "lowered" in job.message else None)


@pytest.mark.parametrize(
    "hold, detail",
    [((3, 7603, "3 times"), "container"), ((6, 0, "Singularity test failed"), "container"), ((6, 2, "No file"), None)],
)
def test_a_container_that_does_not_start_is_told_from_a_program(new, hold, detail):
    job = new()
    assert job.logs(SUBMIT, held(*hold)) == ("failed", "executable")
    assert job.attempt.status.failure_detail == detail


def test_a_run_at_a_size_that_was_already_too_small_uses_up_no_step(new):
    job = new(request_memory=128, retry_request_memory="256M, 640M")
    job.logs(SUBMIT)
    for size in (128, 128, 256, 256):
        assert job.logs(EXECUTE.replace("Memory = 128", f"Memory = {size}"), MEMORY) == ("held", "memory")
        assert job.logs(RELEASED) == ("queued", None)


@pytest.mark.parametrize("source", ["log", "ad"])
def test_memory_retries_end_if_the_pool_never_gives_more(new, source):
    job = new(request_memory=128, retry_request_memory="1G")
    for state in ("held", "held", "held", "failed"):
        if source == "log":
            assert job.logs(RELEASED, EXECUTE, MEMORY) == (state, "memory")
        else:
            job.schedd_says(JobStatus=2)
            assert job.schedd_says(**on_hold(34, 102, MemoryProvisioned=128)) == (state, "memory")
    assert "limit of 128 MiB. The pool did not give it the 1 GiB" in job.message
