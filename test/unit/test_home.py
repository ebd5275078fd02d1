"""Whatever makes the home directory keeps other accounts out of it."""

import socket

import pytest
from support import wait_for

from pulsar_like import Client, Executor, JobSpec, checking
from pulsar_like.htcondor import Destination, Engine, MemoryLedger
from pulsar_like.managers import LocalManager
from pulsar_like.metrics import observe

LOCAL = {"manager": {"type": "local"}}


@pytest.mark.parametrize("maker", [lambda: Client(LOCAL), lambda: Executor(LOCAL)], ids=["client", "executor"])
def test_a_new_home_is_private(maker, home):
    with maker() as made:
        if isinstance(made, Executor):
            assert made.submit(abs, -1).result() == 1
    assert home.stat().st_mode & 0o777 == 0o700


def test_a_manager_makes_it_private(home):
    with LocalManager() as manager:
        manager.launch({"a": JobSpec(["true"])})
    assert home.stat().st_mode & 0o777 == 0o700


def test_metrics_make_it_private(home):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    engine = Engine(MemoryLedger(), Destination({"metrics": port}))
    observe(engine, "m")
    wait_for(home.exists)
    engine.shutdown(0)
    assert home.stat().st_mode & 0o777 == 0o700


def test_check_makes_none_and_an_existing_one_is_left_as_it_is(home):
    checking.check(LOCAL)
    home.mkdir(0o750)
    Client(LOCAL).close()
    assert home.stat().st_mode & 0o777 == 0o750
