"""Jobs that run after other jobs: on `local` where a process waits, and on the real pool with the driver."""

import contextlib
import json
import os
import random
import re
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
from support import pools, until_file, wait_for
from support.commands import cli, finish, start

from pulsar_like import Client, ConfigurationError, JobExists, JobNotFinished, JobSpec, NoSuchJob, ScheddError
from pulsar_like.htcondor import Destination
from pulsar_like.htcondor.schedd.clients import Clients
from pulsar_like.htcondor.schedd.helper import HelperClient
from pulsar_like.jobs import DriverError, driver_job, output
from pulsar_like.sandbox import Sandbox

LOCAL = {"manager": {"type": "local", "num_concurrent_jobs": 4}}
DRIVERS = "JobUniverse == 7"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def client():
    client = Client(LOCAL)
    yield client
    client.close(wait=False)


def step(word, first="true"):
    """A command that appends a word to a file, if its `first` part succeeds."""
    return JobSpec(["sh", "-c", f"{first} && echo {word} >> ran"])


def ran():
    return Path("ran").read_text().split() if Path("ran").exists() else []


def test_a_job_waits_until_all_before_it_are_complete(store, tmp_path):
    with Client(LOCAL, store=store) as client:
        top = client.submit(step("top"), name="top")
        left = client.submit(step("left", f"({until_file(tmp_path / 'go')})"), name="left", after=top)
        right = client.submit(step("right"), name="right", after="top")
        bottom = client.submit([step("bottom")] * 2, name="bottom", after=[left, "right"])
        right.wait()
        with Client(LOCAL, store=store) as other:  # Its recovery must not take the job for an interrupted one.
            report = other.job("bottom").status()
        assert (report.counts, report.subjobs[0].message) == ({"waiting": 2}, "Waiting for 'left'.")
        assert bottom.wait_submitted().state == "waiting" and bottom.after == ["left", "right"]
        (tmp_path / "go").touch()
        assert [result.attempt for result in bottom.wait().subjobs] == [1, 1]
    assert ran() == ["top", "right", "left", "bottom", "bottom"]


def test_a_failure_holds_up_the_rest_until_one_retry_carries_it_on(store, caplog):
    with Client(LOCAL, store=store) as client:
        client.submit(step("a", "test -e mended"), name="a")
        client.submit(step("b"), name="b", after="a")
        [result] = client.submit(step("c"), name="c", after="b").wait().subjobs
        assert result.state == "waiting" and "for 'b', and so for 'a', which has failed" in result.message
        assert list(client.job("c").results()) == [result]
    assert "Not all of the job 'c' was submitted" in caplog.text and ran() == []
    Path("mended").touch()
    with Client(LOCAL, store=store) as client:
        assert [job.name for job in client.job("a").dependents()] == ["b", "c"]
        client.job("a").retry()
        wait_for(lambda: ran() == ["a", "b", "c"])


def test_an_update_of_a_pipeline_runs_its_stages_in_order_again(client, tmp_path):
    for version in "12":
        client.submit(step(f"a{version}", f"({until_file(tmp_path / version)}) && sleep 0.5"), name="a", update=True)
        later = client.submit(step(f"b{version}"), name="b", after="a", update=True)
        (tmp_path / version).touch()
        assert later.wait().state == "complete"
    assert ran() == ["a1", "b1", "a2", "b2"]


def test_no_cycle_can_be_made_and_bad_dependencies_record_nothing(client, tmp_path):
    client.submit(["false"], name="a")
    client.submit(["true"], name="b", after="a")
    client.submit(["true"], name="c", after="b")
    with Client(LOCAL, store=tmp_path / "other") as other:
        foreign = other.submit(["true"], name="a")
    for options, error, words in (
        ({"name": "a", "after": "c", "update": True}, ConfigurationError, "cycle: 'a' after 'c' after 'b' after 'a'"),
        ({"name": "d", "after": "d"}, ConfigurationError, "after itself"),
        ({"name": "c", "after": "a"}, JobExists, r"it runs after \['b'\], not \['a'\]"),
        ({"after": "absent"}, NoSuchJob, "no job 'absent'"),
        ({"after": [3]}, ConfigurationError, "expected jobs or their names"),
        ({"after": foreign}, ConfigurationError, "in another store"),
        ({"detach": True}, ConfigurationError, "cannot be detached"),
    ):
        with pytest.raises(error, match=words):
            client.submit(["true"], **options)
    assert [client.job(name).after for name in client.names()] == [[], ["a"], ["b"]]
    assert client.submit(["true"], name="c", after=[], update=True).wait().state == "complete"


def test_forgetting_and_cancelling_in_a_pipeline(client):
    good, bad = client.submit(["true"], name="good"), client.submit(["false"], name="bad")
    last = client.submit(step("last"), name="last", after=[good, bad])
    spare = client.submit(step("spare"), name="spare", after=bad)
    assert (good.wait().state, last.wait().state, spare.cancel().state) == ("complete", "waiting", "cancelled")
    spare.forget()
    good.forget()
    with pytest.raises(JobNotFinished, match="'last' waits for 'bad'"):
        bad.forget()
    bad.forget(force=True)
    assert "'bad', which has been forgotten" in last.status().subjobs[0].message
    with pytest.raises(ConfigurationError, match="cycle"):
        client.submit(["true"], name="bad", after="last")
    client.submit(["true"], name="bad")
    assert last.wait().state == "complete" and ran() == ["last"]


def test_a_script_that_never_closes_its_client_finishes_its_pipeline():
    script = f"""if True:
        from pulsar_like import Client
        client, job = Client({LOCAL}), []
        for word in "abc":
            job = client.submit(["sh", "-c", f"echo {{word}} >> ran"], after=job)
    """
    finish(start(script, program=[sys.executable, "-c"]))
    assert ran() == ["a", "b", "c"]


def drivers(home):
    """The ids of the processes that are drivers of the stores under this directory."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            found += [int(path.parent.name)] if f"jobs.driver\0{home}/".encode() in path.read_bytes() else []
    return found


@pytest.mark.core
def test_a_pipeline_finishes_unattended_through_kills_and_after_one_retry(pool, home, tmp_path):
    # A schedd that is killed just as it starts a job keeps that job until its lease is over.
    small = {"manager": {"request_memory": "32M", "job_lease_duration": 20}}
    with Client(small) as client:
        client.submit(step("prepare", f"({until_file(tmp_path / 'go')})"), name="prepare", detach=True)
        fan = [step(n, "test -e mended" if n == 7 else "true") for n in range(20)]
        client.submit(fan, name="fan", after="prepare", max_in_flight=8, detach=True)
        client.submit(step("merge"), name="merge", after="fan", detach=True)
    assert len(pools.queue(pool, DRIVERS)) == 1 and len(pools.queue(pool)) <= 2
    chance = random.Random(int(os.environ.get("PULSAR_LIKE_TEST_SEED", "1")))
    (tmp_path / "go").touch()
    for progress, victim in ((1, "driver"), (3, "schedd"), (9, "driver")):
        wait_for(lambda: len(ran()) >= progress and drivers(home), 150)  # noqa: B023
        time.sleep(chance.random() / 2)
        if victim == "schedd":
            pools.restart_schedd(pool)
        for pid in drivers(home) if victim == "driver" else ():
            os.kill(pid, signal.SIGKILL)
    wait_for(lambda: len(set(ran())) == 20 and not pools.queue(pool), 150)
    assert "'fan', which has failed" in cli("wait", "merge", "--json", code=1)[0]
    Path("mended").touch()
    cli("retry", "fan")
    wait_for(lambda: "merge" in ran(), 120)
    pools.assert_empty(pool)
    first, *middle, last = ran()
    assert (first, set(map(int, middle)), last) == ("prepare", set(range(20)), "merge")
    # We queue each subjob once, and the one that failed twice. If a schedd dies under a job, HTCondor may run it anew.
    logs = "".join(path.read_text() for path in home.glob("jobs/*/*.log"))
    started = re.findall(r"(?m)^001 \((.*?)\)", logs)
    # A shadow that dies before it has logged the start leaves only the next one's attempt to reconnect (022).
    first_events = {proc: code for code, proc in reversed(re.findall(r"(?m)^(001|022) \((.*?)\)", logs))}
    unlogged_starts = list(first_events.values()).count("022")
    assert len(set(started)) == 23 and len(middle) - 20 <= len(started) + unlogged_starts - 23
    wait_for(lambda: not drivers(home) and not list(home.glob("driver/*/private.json")))
    cli("forget", "merge", "fan", "prepare")
    assert [*home.glob("jobs/*"), *home.glob("driver/*")] == []


def test_the_driver_gets_a_password_from_a_private_file_and_jobs_get_their_submitters_variables(
    pool, mongod, mongo_url, home, monkeypatch
):
    from pymongo import MongoClient

    with MongoClient(mongo_url) as mongo:
        mongo.get_default_database().command("createUser", "me", pwd="hunter2", roles=[])
    url = mongo_url.replace("//", "//me:hunter2@")
    monkeypatch.setenv("COLOUR", "red")
    with Client({"manager": {"getenv": "COL*"}}, store=url) as client:
        first = client.submit(JobSpec(["true"], settings={"requirements": "false"}))
        client.submit(step("$COLOUR"), after=first, detach=True)
        assert "hunter2" not in pool.run("condor_q", "-long")
        [private] = home.glob("driver/*/private.json")
        assert json.loads(private.read_text())["store"] == url and private.stat().st_mode & 0o077 == 0
        first.retry(settings={"requirements": "true"}, force=True)
    wait_for(lambda: ran() == ["red"])
    pools.assert_empty(pool)


@pytest.mark.parametrize("fault", ["exits", "no program", "never starts"])
def test_a_driver_that_does_not_start_says_why_and_loses_nothing(pool, monkeypatch, tmp_path, fault):
    spec = driver_job.DriverJob._spec
    (tmp_path / "python").write_text("#!/bin/sh\necho No module named pulsar_like >&2; exit 1\n")
    (tmp_path / "python").chmod(0o755)
    changes, words = {
        "exits": ({"command": [tmp_path / "python"]}, "exited with code 1.*No module named pulsar_like"),
        "no program": ({"command": ["/absent/python"]}, "/absent/python"),
        "never starts": ({"settings": {"requirements": "false"}}, "still queued.*START_SCHEDULER_UNIVERSE"),
    }[fault]
    with Client() as client, monkeypatch.context() as patch:
        patch.setattr(driver_job.DriverJob, "_spec", lambda self, run: spec(self, run)._replace(**changes))
        patch.setattr(driver_job, "START_SECONDS", 1 if fault == "never starts" else 45)
        with pytest.raises(DriverError, match=f"(?s){words}.*Nothing is lost"):
            client.submit(step("job"), name="job", detach=True)
    pools.assert_empty(pool)
    with Client() as client:
        [result] = client.job("job").status().subjobs
        assert result.state == "submitting" and "No driver is running" in result.message
        assert client.reconcile().problems == [] if fault == "exits" else client.job("job").wait().state == "complete"
    wait_for(lambda: ran() == ["job"])
    pools.assert_empty(pool)


def test_a_pool_that_refuses_the_driver_and_has_room_for_two_jobs(htcondor_pool, caplog):
    site = (
        "SUBMIT_REQUIREMENT_NAMES = Universe",
        "SUBMIT_REQUIREMENT_Universe = JobUniverse != 7",
        'SUBMIT_REQUIREMENT_Universe_REASON = "No jobs on the access point"',
        "MAX_JOBS_PER_OWNER = 2",
    )
    with Sandbox(config=site) as pool:
        with Client({"manager": {"htcondor_config": str(pool.config_file), "outage_grace": 0}}) as client:
            with pytest.raises(DriverError, match="No jobs on the access point"):
                client.submit(step("job"), name="job", detach=True)
            idle = client.submit([JobSpec(["true"], settings={"requirements": "false"})] * 2)
            idle.wait_submitted()
            with pytest.raises(TimeoutError):
                client.job("job").wait(timeout=0)
            wait_for(lambda: "waits for room in the schedd's queue" in caplog.text)
            idle.cancel()
            assert client.job("job").wait().state == "complete" and ran() == ["job"]


def test_a_job_waits_again_for_one_that_was_complete_and_has_been_updated(client):
    left, right = client.submit(step("left1"), name="left"), client.submit(step("right", "test -e mended"))
    left.wait(), right.wait()
    merge = client.submit(step("merge"), after=[left, right])
    assert merge.wait().state == "waiting"
    client.submit(step("left2", "test -e repaired"), name="left", update=True).wait()
    Path("mended").touch()
    right.retry()
    assert right.wait().state == "complete"
    assert "'left', which has failed" in merge.wait().subjobs[0].message
    Path("repaired").touch()
    left.retry()
    assert merge.wait().state == "complete" and ran() == ["left1", "right", "left2", "merge"]


def test_following_the_logs_of_a_job_ends_if_it_waits_for_a_failed_one(client, monkeypatch):
    job = client.submit(["true"], after=client.submit(["false"]))
    assert job.wait().state == "waiting"
    monkeypatch.setattr(output, "_POLL_SECONDS", None)  # A pause for another look would raise.
    assert list(job.logs(follow=True)) == []


@pytest.mark.parametrize("driver_starts", [True, False])
def test_an_update_leaves_a_waiting_detached_job_to_the_driver(client, monkeypatch, tmp_path, driver_starts):
    asked = []

    def ensure_running(self, job):
        asked.append(job.name)
        if len(asked) > 1 and not driver_starts:
            raise DriverError("It is refused.")

    monkeypatch.setattr(driver_job.DriverJob, "check_possible", lambda self, manager: None)
    monkeypatch.setattr(driver_job.DriverJob, "ensure_running", ensure_running)
    client.submit(step("a", f"({until_file(tmp_path / 'go')})"), name="a").wait_submitted()
    client.submit(step("b1"), name="b", after="a", detach=True)
    with Client(LOCAL) as other:
        job = other.submit(step("b2"), name="b", update=True)
        if driver_starts:
            closing = threading.Thread(target=other.close)
            closing.start()
            closing.join(60)
        state = job.state if not driver_starts or not closing.is_alive() else "closing"
        (tmp_path / "go").touch()
        assert (asked, state) == (["b", "b"], "waiting")
        if not driver_starts:
            wait_for(lambda: job.state == "complete")
    assert client.job("b").wait().state == "complete" and ran() == ["a", "b2"]


@pytest.mark.parametrize("call", ["before", "after"])
def test_a_submit_that_was_under_way_when_its_job_went_back_to_waiting_is_settled(pool, monkeypatch, call):
    """The schedd commits the cluster `before` recovery looks for it, or only `after`."""
    submit, late = HelperClient.submit, []

    def unanswered(_, *arguments):
        late.append(arguments)
        raise ScheddError("no answer")

    def commit():
        with contextlib.closing(Clients()) as clients:
            submit(clients[Destination().route], *late[0])

    config = {"managers": {"_default_": {"outage_grace": 0}, "here": LOCAL["manager"]}}
    with Client(config) as client:
        client.submit(["true"], name="first", manager="here").wait()
    with monkeypatch.context() as patch, pytest.raises(ScheddError), Client(config) as client:
        patch.setattr(HelperClient, "submit", unanswered)
        client.submit(JobSpec(["true"], settings={"requirements": "false"}), name="second", after="first").wait()
    with Client(config, recover=False) as client:
        client.submit(["false"], name="first", manager="here", update=True).wait()
    if call == "before":
        commit()
    with Client(config) as client:
        if call == "after":
            commit()
        client.reconcile()
        wait_for(lambda: not pools.closed(pool))
        assert client.job("second").status().state == ("queued" if call == "before" else "waiting")
        client.job("second").cancel()
