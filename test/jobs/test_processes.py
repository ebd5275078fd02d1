"""A store is safe across fork and on a network filesystem, and a script need not close its client."""

import os
import sqlite3
import sys
from contextlib import closing

import pytest
from support.commands import finish, start

from pulsar_like import Client

LOCAL = {"manager": {"type": "local"}}
PRELUDE = f"""
import multiprocessing, os, subprocess, sys, threading
from pulsar_like import Client, PulsarLikeError
LOCAL = {LOCAL}
def run(client, name):
    return client.submit(["sh", "-c", f"echo {{name}} >> ran"], name=name).wait(timeout=60)
if True:
"""
# AFS grants every byte-range lock without asking other machines, which is what SQLite's unix-none does too.
ON_AFS = """
    import sqlite3
    from pulsar_like.stores import filesystems
    filesystems.MOUNTS, connect = "mounts", sqlite3.connect
    sqlite3.connect = lambda path, *a, **k: connect(f"file:{path}?vfs=unix-none", *a, uri=True, **k)
"""


def script(directory, text, *arguments):
    return start(PRELUDE + text, *arguments, program=[sys.executable, "-c"], cwd=directory)


def ran(directory):
    return sorted((directory / "ran").read_text().split())


def test_a_forked_childs_own_client_is_safe(tmp_path):
    text = """
    parent, (to_child, to_parent) = Client(LOCAL), multiprocessing.Pipe()
    run(parent, "first")
    def child():
        with Client(LOCAL) as own:
            to_parent.send("open"), to_parent.recv()
            run(own, "second")
            to_parent.send("ran"), to_parent.recv()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    to_child.recv(), parent.close(), to_child.send("closed"), to_child.recv()
    command = ["run", "--name", "second", "sh", "-c", "echo second >> ran"]
    subprocess.run([sys.executable, "-m", "pulsar_like.cli", *command])
    to_child.send("done"), process.join()
    """
    finish(script(tmp_path, text))
    assert ran(tmp_path) == ["first", "second"]
    with Client(LOCAL) as client:
        assert client.names() == ["first", "second"]


def test_an_inherited_client_refuses_at_once_and_leaves_the_parent_alone(tmp_path, store):
    text = """
    with Client(LOCAL, store=sys.argv[1]) as client:
        job = client.submit(["sh", "-c", "until [ -e go ]; do sleep 0.05; done"])
        if not os.fork():
            for call in (lambda: job.wait(timeout=3), job.status, job.cancel, lambda: job.state, client.names):
                try:
                    call()
                except PulsarLikeError as error:
                    print(error)
            sys.exit()
        os.wait()
        open("go", "w").close()
        print(job.wait().state)
    """
    *refusals, state = finish(script(tmp_path, text, store))[0].splitlines()
    assert state == "complete" and ["opened before a fork" in line for line in refusals] == [True] * 5


def test_forking_while_threads_use_the_store(tmp_path):
    text = """
    def work(number):
        with Client(LOCAL) as own:
            run(own, f"shared{number % 3}")
    with Client(LOCAL) as client:
        job = client.submit([["true"]] * 40)
        with multiprocessing.get_context("fork").Pool(3, maxtasksperchild=1) as pool:
            pool.map(work, range(6), chunksize=1)
        assert job.wait().state == "complete" and len(client.names()) == 4
    """
    finish(script(tmp_path, text))
    assert ran(tmp_path) == ["shared0", "shared1", "shared2"]


def test_a_script_that_never_closes_its_client_runs_its_jobs_and_callbacks(tmp_path):
    text = """
    Client(LOCAL, on_outcome=lambda r: print(r.state)).submit([["sh", "-c", f"echo {n} >> ran"] for n in range(5)])
    """
    assert finish(script(tmp_path, text))[0].split() == ["complete"] * 5
    assert ran(tmp_path) == list("01234")


def test_a_script_that_ends_before_its_job_is_sent_says_so(tmp_path):
    text = """
    client = Client({"manager": {"type": "scripted"}})
    client.manager().outage()
    client.submit(["true"], name="job")
    """
    err = finish(script(tmp_path, text))[1]
    assert "Not all of the job 'job' was submitted" in err and "pool is down" in err


def journal_mode(home):
    with closing(sqlite3.connect(home / "store.sqlite")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return db.execute("PRAGMA journal_mode").fetchone()[0]


@pytest.mark.parametrize("kind", ["afs", "nfs4"])
def test_machines_share_a_store_without_byte_range_locks_or_shared_memory(tmp_path, home, kind):
    (tmp_path / "mounts").write_text(f"server {tmp_path} {kind} rw 0 0\n")
    if kind == "nfs4":  # This store has a write-ahead log already, with a job that only the log holds.
        finish(script(tmp_path, "    run(Client(LOCAL), 'old'); os._exit(0)"))
        assert (home / "store.sqlite-wal").stat().st_size
        os.unlink(home / "store.sqlite-shm")
    text = """
    with Client(LOCAL) as client:
        for number in range(4):
            client.submit([["sh", "-c", f"echo {number}.{n} >> ran"] for n in range(5)], name=str(number))
        assert all(client.job(name).wait().state == "complete" for name in client.names())
        assert not os.path.exists(os.environ["PULSAR_LIKE_HOME"] + "/store.sqlite-shm")
    """
    for process in [script(tmp_path, ON_AFS + text) for _ in range(3)]:
        finish(process)
    old = ["old"] * (kind == "nfs4")
    assert ran(tmp_path) == [f"{number}.{n}" for number in range(4) for n in range(5)] + old
    with Client(LOCAL) as on_the_file_server:
        assert sorted(on_the_file_server.names()) == [*"0123", *old]
    assert journal_mode(home) != "wal"


def test_a_mount_whose_locks_stay_on_one_machine_gets_a_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "mounts").write_text(f"server {tmp_path} nfs rw,nolock 0 0\n")
    monkeypatch.setattr("pulsar_like.stores.filesystems.MOUNTS", str(tmp_path / "mounts"))
    Client(LOCAL).close()
    assert "locks do not reach other machines (nolock)" in caplog.text
