"""A kill that reaches Pulsar before its job does, as happens over a message queue. REST calls the same handlers."""

import os

import pytest
from hosts.pulsar_server import Pulsar
from hosts.scenarios import QUICK
from support import pools

MANAGERS = {"_default_": {"type": "queued_htcondor", **QUICK, "num_concurrent_jobs": 1}}


@pytest.fixture(scope="module")
def pulsar(plug, htcondor_pool, tmp_path_factory):
    with Pulsar(tmp_path_factory.mktemp("pulsar"), htcondor_pool).start(MANAGERS) as server:
        yield server


def test_a_job_that_is_killed_before_its_launch_never_reaches_the_pool(pulsar):
    names = ("before-a-restart", "before-setup", "after-setup")
    for name in names:
        pulsar.add(name, "true", {"+Doomed": True})
    pulsar.cancel("before-a-restart")
    pulsar.kill()
    pulsar.start(MANAGERS)
    pulsar.cancel("before-setup")
    for name in names:
        pulsar.set_up(name)
    pulsar.cancel("after-setup")
    for name in names:
        pulsar.send(name)
    assert [pulsar.state(name) for name in names] == ["cancelled"] * 3
    assert pools.queue(pulsar.pool, "Doomed =?= true") == pools.history(pulsar.pool, "Doomed =?= true") == []


def test_a_kill_spares_the_next_job_with_its_id(pulsar):
    names = ("used-up", "late", "expired")
    for name in names:
        pulsar.add(name, "echo ran")
    pulsar.cancel("expired")
    for record in pulsar.directory.glob("persisted/*-kills/*"):
        os.utime(record, (0, 0))
    pulsar.cancel("used-up")
    pulsar.submit("used-up")
    assert pulsar.state("used-up") == "cancelled"
    pulsar.clean("used-up")
    pulsar.set_up("late")
    pulsar.clean("late")
    pulsar.cancel("late")
    for name in names:
        pulsar.submit(name)
    assert [pulsar.outcome(name).output for name in names] == ["ran\n"] * 3
