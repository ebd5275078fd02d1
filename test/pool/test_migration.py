"""The code of earlier releases leaves jobs in every state in one store. This release then ends each of them once."""

import json
import os
import signal
import subprocess
import sys

import pytest
from support import old_client, pools, releases, wait_for
from support.commands import cli

from pulsar_like import Client

RAN = {
    "updating": ["kept", "first", "second", "replacing"],
    "in-flight": [0],
    "half-sent": [0, 1, 2],
    "waiting": [0],
    "detached": [0],
    "still-open": [0, 1],
}
OLD_COMMAND = "import sys; from pulsar_like.cli import main; sys.exit(main())"


class OldRelease:
    def __init__(self, commit, directory, store):
        self._code = releases.checkout(commit, directory / "release")
        self._directory, self._store = directory, store

    def start(self, *arguments):
        env = {**os.environ, "PYTHONPATH": str(self._code), "PULSAR_LIKE_HOME": str(self._directory)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, *arguments], env=env, cwd=self._directory, **pipes)

    def start_client(self, name):
        return self.start(old_client.__file__, self._store, name)

    def leave(self, name):
        with self.start_client(name) as process:
            errors = process.communicate(timeout=120)[1]
        assert process.returncode == -signal.SIGKILL, errors


def kill_the_migration_at_each_step(store):
    code = "import sys; from support.killed_migrations import main; main(sys.argv[1])"
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert int(subprocess.check_output([sys.executable, "-c", code, store], env=env)) > 15


@pytest.mark.parametrize("commit", [releases.FIRST, releases.SECOND])
def test_the_jobs_of_an_earlier_release_end_once(commit, pool, store, tmp_path):
    old, is_first = OldRelease(commit, tmp_path, store), commit == releases.FIRST
    run = ["run", "--json", "--store", store, "--name", "done", "--memory", "64M"]
    command = ["--", "sh", "-c", "echo done:0 | tee -a ran"]
    with old.start("-c", OLD_COMMAND, *run, *command) as process:
        output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    [done] = json.loads(output)["subjobs"]
    names = ["in-flight", "half-sent"] if is_first else ["updating", "in-flight", "half-sent", "waiting"]
    for name in names:
        old.leave(name)
    kill_the_migration_at_each_step(store)
    if not is_first:
        names += ["detached", "still-open"]
        old.leave("detached")
        still_open = old.start_client("still-open")
        assert still_open.stdout.readline() == "sent\n"

    with Client(store=store, home=tmp_path) as client:
        if not is_first:
            errors = still_open.communicate(timeout=120)[1]
            assert still_open.returncode == 1 and "StoreError" in errors, errors
            client.job("updating").wait_submitted(120)
            assert client.reconcile().problems == []
        (tmp_path / "go").touch()
        if not is_first:  # Nobody here waits for this job, so only a driver of this release can send it.
            wait_for(lambda: "detached:0" in (tmp_path / "ran").read_text(), 120)
        for name in names:
            assert client.job(name).wait(timeout=120).state == "complete", name
        for name in names:
            work = old_client.work(name, 2, tmp_path)
            assert client.dry_run(work, name=name) == []
            assert client.submit(work, name=name, update=True).ran_nothing
        if not is_first:
            _, second, replacing = client.job("updating")
            earlier = [status.state for status in (*second.earlier, *replacing.earlier) if not status.interrupted]
            assert earlier == ["complete", "cancelled"]
            assert (tmp_path / client.job("updating").directory / "1.out").read_text() == "updating:first\n"

    [again] = json.loads(cli(*run, "--update", *command, home=tmp_path, cwd=tmp_path)[0])["subjobs"]
    assert all(again[field] == done[field] for field in ("attempt", "external_id", "stdout"))
    pools.assert_empty(pool)
    expected = ["done:0", *(f"{name}:{word}" for name in names for word in RAN[name])]
    assert sorted((tmp_path / "ran").read_text().split()) == sorted(expected)


def test_a_large_job_of_the_first_release_keeps_its_files_in_one_directory(pool, store, tmp_path):
    OldRelease(releases.FIRST, tmp_path, store).leave("large")
    with Client(store=store, home=tmp_path, recover=False) as client:
        job = client.job("large")
        assert job[10_000].stdout == f"{job.directory}/10000.out"
