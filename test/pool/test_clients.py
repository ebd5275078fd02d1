"""The three schedd clients, the helper's life, and two pools in one process."""

import contextlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import pools, wait_for
from support.clients import connected
from support.driving import (
    HTCONDOR_TYPES,
    NEVER_STARTS,
    collector_of,
    finish,
    is_running,
    noting,
    outcomes,
    python,
    shell,
    starts,
)

from pulsar_like import ConfigurationError, ScheddError, build_managers
from pulsar_like.htcondor import ScheddUnreachable, SubmitRejected
from pulsar_like.htcondor.core.destination import ScheddRoute
from pulsar_like.htcondor.schedd.base import RELEASE, REMOVE
from pulsar_like.htcondor.schedd.clients import connect
from pulsar_like.sandbox import Sandbox

NEVER = "ClusterId < 0"
HELD = 'executable = /bin/true\nrequirements = false\nhold = true\nMy.Note = "caf\u00e9 \\"x\\""\n'


@pytest.fixture(scope="module")
def second_pool(htcondor_pool):
    with Sandbox(config=[*pools.NO_STARTD, "SCHEDD_NAME = second@localhost", "HISTORY ="]) as sandbox:
        yield sandbox


@pytest.fixture
def second(second_pool, pool):
    yield second_pool
    pools.empty(second_pool)


@pytest.fixture(params=["helper", "in_process", "tools"])
def client_for(request, pool):
    with contextlib.ExitStack() as cleanup:

        def client_for(sandbox, collector=None, schedd=None, name=None):
            where = ScheddRoute(request.param, str(sandbox.config_file), collector, schedd, name=name)
            return cleanup.enter_context(connected(where))

        yield client_for


@pytest.mark.core
def test_submit_query_act_history_and_machines(pool, client_for):
    client = client_for(pool)
    cluster, count = client.submit(HELD + "queue 3\n")
    ours = f"ClusterId == {cluster}"
    assert count == 3
    client.act(RELEASE, f"{ours} && ProcId == 1")
    ads = sorted(client.query(ours, ["ProcId", "JobStatus", "Note", "Absent"]), key=lambda ad: ad["ProcId"])
    assert [(ad["JobStatus"], ad["Note"], ad.get("Absent")) for ad in ads] == [(n, 'café "x"', None) for n in (5, 1, 5)]
    assert client.query("false", ["ProcId"]) == client.history("false", ["ProcId"], NEVER) == []
    for action in (RELEASE, REMOVE):
        client.act(action, "false")
    client.act(RELEASE, f"{ours} && ProcId == 1")
    for proc in range(3):
        client.act(REMOVE, f"{ours} && ProcId == {proc}")
        pools.assert_empty(pool, f"ProcId == {proc}")
    gone = client.history(ours, ["ProcId", "RemoveReason"], "ProcId == 0")
    assert [ad["ProcId"] for ad in gone] == [2, 1] and "by pulsar_like" in gone[0]["RemoveReason"]
    slots = wait_for(lambda: client.machines("PartitionableSlot", ["TotalSlotMemory"]))
    assert [slot["TotalSlotMemory"] for slot in slots] == [8192] and client.machines("false", ["Name"]) == []


@pytest.mark.core
@pytest.mark.parametrize(
    "tail, words",
    [
        ("rank = 1 == == 2\nqueue\n", "Parse error"),
        ("initialdir = /no/such/directory\nqueue\n", "/no/such/directory"),
        ("getenv = true\nqueue\n", "getenv"),
    ],
)
def test_a_bad_description_is_rejected_with_htcondors_text(pool, client_for, tail, words):
    with pytest.raises(SubmitRejected, match=words):
        client_for(pool).submit(HELD + tail)
    assert not pools.queue(pool)


def test_text_that_is_not_utf8_spoils_no_answer(pool, client_for):
    client = client_for(pool)
    cluster, _ = client.submit(HELD + "queue 2\n")
    pool.run("condor_qedit", f"{cluster}.0", "Note", os.fsdecode(b'"caf\xe9"'))
    assert sorted(ad["Note"] for ad in client.query("true", ["Note"])) == ['café "x"', "caf\ufffd"]


def test_a_failed_query_is_not_an_empty_answer(pool, client_for):
    client = client_for(pool)
    for call in (client.query, client.machines, lambda *arguments: client.history(*arguments, NEVER)):
        with pytest.raises(ScheddError):
            call("1 == == 2", ["Name"])
    with pytest.raises(ScheddError):
        client.act(REMOVE, "1 == == 2")


@pytest.mark.core
@pytest.mark.parametrize("schedd", [None, "second@localhost"])
def test_a_collector_and_a_name_pick_the_schedd(pool, second, client_for, schedd):
    client = client_for(pool, collector_of(second), schedd)
    client.submit(HELD + "queue\n")
    assert (len(pools.queue(second)), len(pools.queue(pool)), len(client.query("true", ["ProcId"]))) == (1, 0, 1)
    client.act(REMOVE, "true")
    pools.assert_empty(second)
    assert client.history("true", ["ProcId"], NEVER) == client.machines("true", ["Name"]) == []


def test_a_schedd_that_the_collector_does_not_know_is_unreachable(pool, client_for):
    client = client_for(pool, collector_of(pool), "nobody@localhost")
    for call in (lambda: client.submit(HELD + "queue\n"), lambda: client.query("true", ["ProcId"])):
        with pytest.raises(ScheddUnreachable, match="nobody@localhost"):
            call()
    assert not pools.queue(pool)


def test_a_collector_with_several_schedds_needs_a_name(pool, client_for):
    twins = ("TWIN = $(SCHEDD)", "TWIN_ARGS = -local-name twin", "DAEMON_LIST = MASTER COLLECTOR SCHEDD TWIN")
    own = ("SCHEDD_NAME = twin@localhost", "SPOOL = $(EXECUTE)", "SCHEDD_ADDRESS_FILE = $(RUN)/twin.address")
    with Sandbox(config=[*twins, *(f"TWIN.{line}" for line in own)]) as crowded:
        wait_for(lambda: len(crowded.run("condor_status", "-schedd", "-af", "Name").split()) == 2)
        with pytest.raises(ConfigurationError, match="set htcondor_schedd to one of .*twin@localhost"):
            client_for(pool, collector_of(crowded)).query("true", ["ProcId"])


def test_a_client_follows_a_restarted_schedd(second, client_for):
    client = client_for(second)
    client.submit(HELD + "queue\n")
    pools.restart_schedd(second)
    assert len(client.query("true", ["ProcId"])) == 1


def helper_of(parent, besides=()):
    found = [pid for pid, line in pools.children(parent).items() if "helper_process" in line and pid not in besides]
    return found[0] if found else None


@pytest.mark.parametrize("mishap", [signal.SIGKILL, signal.SIGSTOP])
def test_a_helper_that_dies_or_hangs_is_replaced(pool, mishap):
    others = pools.children(os.getpid())
    with contextlib.closing(connect(ScheddRoute(config=str(pool.config_file), timeout=5))) as client:
        client.submit(HELD + "queue\n")
        first = helper_of(os.getpid(), others)
        os.kill(first, mishap)
        if mishap == signal.SIGSTOP:
            with pytest.raises(ScheddError, match="within 5 s .htcondor_timeout"):
                client.query("true", ["ProcId"])
        wait_for(lambda: not is_running(first), 10)
        assert len(client.query("true", ["ProcId"])) == 1
    assert not helper_of(os.getpid(), others)


def test_a_helper_outlives_the_thread_that_started_it_and_not_its_parent_even_mid_call(second):
    code = f"""
        import threading
        from pulsar_like.htcondor.schedd.clients import ScheddRoute, connect
        client = connect(ScheddRoute(config={str(second.config_file)!r}, timeout=300))
        thread = threading.Thread(target=client.submit, args=[{HELD + "queue"!r}])
        thread.start(), thread.join(), print(flush=True), input()
        client.history("true", ["ProcId"], {NEVER!r})
    """
    with python(code, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host, contextlib.ExitStack() as stalled:
        host.stdout.readline()
        helper = helper_of(host.pid)
        assert is_running(helper)
        stalled.enter_context(pools.paused(second.pid("schedd")))
        descriptors = len(os.listdir(f"/proc/{helper}/fd"))
        print(file=host.stdin, flush=True)
        wait_for(lambda: len(os.listdir(f"/proc/{helper}/fd")) > descriptors, what="the helper to connect")
        host.kill()
        wait_for(lambda: not is_running(helper), 10)


@pytest.mark.parametrize("client", ["helper", "in_process", "tools"])
def test_a_bad_htcondor_configuration_is_an_error_and_does_not_exit_the_host(pool, tmp_path, client):
    (tmp_path / "bad.conf").write_text("this is not configuration\n")
    kind = HTCONDOR_TYPES[client == "tools"]
    code = f"""
        from pulsar_like import ConfigurationError
        for config in (None, "absent.conf"):
            manager = manager_of({kind!r}, htcondor_client={client!r}, htcondor_config=config)
            try:
                manager.launch({{"job": shell("true", ".")}})
            except ConfigurationError as error:
                print(" ".join(str(error).split()))
    """
    environment = {**os.environ, "CONDOR_CONFIG": str(tmp_path / "bad.conf")}
    host = python(code, env=environment, cwd=tmp_path, stdout=subprocess.PIPE)
    syntax, _ = host.communicate()[0].splitlines()
    assert host.returncode == 0 and "bad.conf" in syntax and "line 1" in syntax.lower()


def test_a_bad_configuration_of_the_hosts_own_does_not_stop_a_destination_with_a_good_one(pool, tmp_path):
    (tmp_path / "bad.conf").write_text("this is not configuration\n")
    code = f"""
        manager = manager_of(htcondor_config={str(pool.config_file)!r})
        assert finish(manager, manager.launch({{"job": shell("exit 3", ".")}}))["job"].exit_code == 3
    """
    assert python(code, env={**os.environ, "CONDOR_CONFIG": str(tmp_path / "bad.conf")}, cwd=tmp_path).wait() == 0


@pytest.mark.core
@pytest.mark.parametrize("kind", HTCONDOR_TYPES)
def test_a_stopped_schedd_holds_up_neither_the_other_pool_nor_other_threads(pool, second, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("CONDOR_CONFIG", os.devnull)
    sections = {
        name: {"type": kind, "htcondor_config": str(sandbox.config_file), **settings}
        for name, sandbox, settings in (
            ("live", pool, {}),
            ("stuck", second, NEVER_STARTS),
            ("hasty", second, {"htcondor_timeout": 2, "outage_grace": 0, **NEVER_STARTS}),
        )
    }
    managers = build_managers({"managers": sections})
    with managers["live"] as live, managers["stuck"] as stuck, managers["hasty"] as hasty:
        stuck.launch({"early": shell("true", tmp_path)})
        with ThreadPoolExecutor() as threads, pools.paused(second.pid("schedd")):
            blocked = threads.submit(stuck.launch, {"blocked": shell("true", tmp_path)})
            with pytest.raises(ScheddError, match=" 2 s .htcondor_timeout"):
                hasty.launch({"hasty": shell("true", tmp_path)})
            assert outcomes(finish(live, live.launch({"job": noting(tmp_path, "job")}))) == {"job": "complete"}
            assert outcomes(stuck.status(["early", "blocked"])) == {"early": "queued", "blocked": "submitting"}
            assert not blocked.done()
        assert outcomes(blocked.result()) == {"blocked": "queued"}
    idle = pools.queue(second, "JobStatus == 1", "PulsarLikeJob")
    assert sorted(ad["PulsarLikeJob"] for ad in idle) == ["blocked", "early"] and starts(tmp_path) == {"job": 1}


def test_submits_do_not_use_up_the_references_to_none(pool):
    code = f"""
import sys, htcondor2
from pulsar_like.htcondor.core.destination import ScheddRoute
from pulsar_like.htcondor.schedd.bindings import BindingsClient
client, counts = BindingsClient(htcondor2, ScheddRoute(config={str(pool.config_file)!r})), []
for _ in range(400):
    client.submit({HELD + "queue"!r})
    counts.append(sys.getrefcount(None))
print(counts[199] - counts[399])
"""
    lost = subprocess.check_output([sys.executable, "-c", code], env={**os.environ, **pool.environ})
    assert int(lost) < 100
