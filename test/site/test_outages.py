"""What the access point and the laptop say when the execute host is lost, and when the schedd is paused."""

import calendar
import contextlib
import json
import re
import time

import pytest
from support import commands, pools, until_file, wait_for
from support.driving import HTCONDOR_TYPES

LEASE = 20  # HTCondor allows none that is shorter.


@pytest.fixture
def users(site):
    """A user of each manager on each host."""
    users = []
    for kind in HTCONDOR_TYPES:
        for host in (site.access_point(), site.laptop()):
            host.configure(type=kind)
            users.append(host)
    return users


def on_all(users, *arguments, code=0):
    """Run a command for all users at once. Return each one's stdout and stderr."""
    return [commands.finish(process, code) for process in [user.start(*arguments) for user in users]]


def subjobs(users, command="status"):
    return [json.loads(out)["subjobs"][0] for out, _ in on_all(users, command, "job", "--json")]


def start_jobs(site, users, *options):
    """Start a job for each user, and return the files that count their starts and that let them end."""
    starts, go = users[0].shared / "starts", users[0].shared / "go"
    line = f"echo >> {starts}; {until_file(go)}; echo done"
    on_all(users, "submit", "--name", "job", "--set", "requirements=MY.Go =?= true", *options, "--", "sh", "-c", line)
    site.pool.run("condor_qedit", "-constraint", "true", "Go", "true")  # So no `submit` has seen its job running.
    wait_for(lambda: starts.exists() and len(starts.read_text()) == len(users), what="the jobs to start")
    wait_for(lambda: len(pools.queue(site.pool, "JobStatus == 2 && NumJobStarts == 1")) == len(users))
    return starts, go


def test_a_lost_execute_host_is_reported_and_its_jobs_run_again(site, users):
    starts, go = start_jobs(site, users, "--set", f"job_lease_duration={LEASE}")
    with site.execute_host_lost():
        lost_at = time.time()
        wait_for(lambda: len(pools.queue(site.pool, "JobDisconnectedDate > 0")) == len(users))
        with contextlib.ExitStack() as pauses:  # The shadows must not give up while a slow machine looks.
            for shadow in pools.shadows(site.pool):
                pauses.enter_context(pools.paused(shadow))
            for subjob in subjobs(users):
                until = re.search(r"Contact with its machine is lost\. .* until (.*) UTC", subjob["message"])
                assert subjob["state"] == "running" and until, subjob
                assert lost_at < calendar.timegm(time.strptime(until[1], "%Y-%m-%d %H:%M:%S")) <= time.time() + LEASE
            for out, error in on_all(users, "logs", "job"):
                assert not out and "Contact with its machine is lost" in error and "condor_tail" not in error
    go.touch()
    assert {subjob["state"] for subjob in subjobs(users, "wait")} == {"complete"}
    assert len(starts.read_text()) == 2 * len(users)


def test_contact_is_no_longer_lost_once_a_restarted_schedd_has_found_its_jobs(site, users):
    starts, go = start_jobs(site, users)
    pools.restart_schedd(site.pool)
    wait_for(lambda: len(pools.queue(site.pool, "NumJobReconnects > 0")) == len(users))
    assert [(subjob["state"], subjob["message"]) for subjob in subjobs(users)] == [("running", "")] * 4
    go.touch()
    assert {subjob["state"] for subjob in subjobs(users, "wait")} == {"complete"}
    assert len(starts.read_text()) == len(users)


def test_a_paused_schedd_makes_a_laptop_say_how_old_its_knowledge_is(site, users):
    began = time.time()
    _, go = start_jobs(site, users)
    with_logs = [user for user in users if user.name == "access-point"]
    laptops = [user for user in users if user.name == "laptop"]
    running_at = time.time()
    assert subjobs(laptops[:1])[0]["state"] == "running"
    with site.schedd_paused():
        listings = [laptops[0].start("status"), laptops[0].start("logs", "job")]
        (seen, _), (unseen, error) = on_all(laptops, "status", "job", "--json", code=3)
        assert json.loads(seen)["state"] == "running" and running_at <= json.loads(seen)["as_of"] <= time.time()
        assert json.loads(unseen)["state"] == "queued" and began <= json.loads(unseen)["as_of"] <= running_at
        assert re.search(r"The schedd did not answer, so this is up to (\d+[hms] )+old", error)
        assert not re.search(r"\blogs?\b", error)
        for process in listings:
            assert "The schedd did not answer" in commands.finish(process, 3)[1]
        assert [subjob["state"] for subjob in subjobs(with_logs)] == ["running"] * 2
        go.touch()
    assert {subjob["state"] for subjob in subjobs(users, "wait")} == {"complete"}
    assert all("as_of" not in json.loads(out) for out, _ in on_all(laptops, "status", "job", "--json"))
