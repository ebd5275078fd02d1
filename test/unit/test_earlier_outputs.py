"""Setting aside an earlier attempt's outputs survives a crash and a second caller, and moves nothing else."""

import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import until_file, wait_for
from support.driving import finish, manager_of, python, shell
from support.layouts import tree

from pulsar_like import StoreError
from pulsar_like.jobs.earlier_outputs import set_aside

WRITTEN = {f"out/sub/{number}": "broken\n" for number in range(20)}


@pytest.fixture
def failed(tmp_path):
    """The spec of a subjob whose first attempt has left WRITTEN, and the stem of its files."""
    (tmp_path / "work").mkdir()
    script = f"mkdir -p out/sub; echo broken | tee {' '.join(WRITTEN)}; exit 1"
    spec, stem = shell(script, tmp_path / "work", outputs=["out"]), str(tmp_path / "0")
    with manager_of("local") as manager:
        finish(manager, manager.launch({"job": set_aside(spec, stem, 1)}))
    return spec, stem


def test_two_callers_move_each_file_once_and_a_late_one_moves_nothing(failed):
    spec, stem = failed
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(lambda _: set_aside(spec, stem, 2), range(4)))
    assert tree(f"{stem}.earlier/1") == WRITTEN and not os.listdir(spec.cwd)
    Path(spec.cwd, "out").write_text("the second attempt's")
    set_aside(spec, stem, 2)
    assert os.listdir(spec.cwd) == ["out"]


def test_a_move_to_another_disk_that_is_cut_short_is_finished_later(failed, monkeypatch):
    spec, stem = failed

    def fail(number):
        def call(*arguments):
            raise OSError(number, os.strerror(number))

        return call

    monkeypatch.setattr(os, "rename", fail(errno.EXDEV))
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="cannot be set aside"):
        patch.setattr(os, "chmod", lambda *arguments, **options: fail(errno.ENOSPC)())
        set_aside(spec, stem, 2)
    assert tree(spec.cwd) == WRITTEN
    set_aside(spec, stem, 2)
    assert tree(f"{stem}.earlier/1") == WRITTEN and not tree(spec.cwd)


@pytest.mark.parametrize("update", [{"outputs": ["other"]}, {"inputs": ["out/sub"]}, {"cwd": None}])
def test_what_an_update_no_longer_names_or_now_reads_stays(failed, update):
    spec, stem = failed
    if "cwd" in update:
        update = {"cwd": f"{spec.cwd}.moved"}
        os.rename(spec.cwd, update["cwd"])
    updated = spec._replace(**update)
    set_aside(updated, stem, 2)
    assert tree(updated.cwd) == WRITTEN


def test_what_a_killed_process_had_let_its_job_write_is_set_aside(tmp_path):
    work, stem = tmp_path / "work", str(tmp_path / "0")
    (work / "out").mkdir(parents=True)
    (work / "out/mine").write_text("mine")
    script = "echo broken | tee out/1 r; sleep 100"
    spec = set_aside(shell(script, work, outputs=["out", "r"]), stem, 1)
    host = python(f"""
        manager, job = manager_of("local"), shell({script!r}, {str(work)!r}, outputs=["out", "r"])
        finish(manager, manager.launch({{"job": job._replace(manifest={spec.manifest!r})}}))
    """)
    manifest = Path(spec.manifest)
    try:
        wait_for(lambda: manifest.exists() and manifest.read_bytes().count(b"\0") == 2)
        wait_for(lambda: manifest.stat().st_mtime > time.time())
    finally:
        host.kill(), host.wait()
    (work / "out/later").write_text("mine")
    set_aside(spec, stem, 2)
    assert tree(work) == {"out/mine": "mine", "out/later": "mine"}
    assert tree(f"{stem}.earlier/1").keys() == {"out/1", "r"}


def test_a_retry_waits_for_what_a_cancelled_attempt_writes_as_it_stops(tmp_path):
    work, stem = tmp_path / "work", str(tmp_path / "0")
    work.mkdir()
    spec = shell("trap 'echo broken > r; exit' TERM; touch ../ready; sleep 100 & wait", work, outputs=["r"])
    with manager_of("local") as manager:
        manager.launch({"job": set_aside(spec, stem, 1)})
        wait_for((tmp_path / "ready").exists)
        manager.kill(["job"])
        set_aside(spec, stem, 2)
    assert (tree(work), tree(f"{stem}.earlier/1")) == ({}, {"r": "broken\n"})


def test_a_file_that_another_account_adds_to_an_output_directory_during_the_run_stays(tmp_path):
    if os.geteuid():
        pytest.skip("Only root can make another account's file")
    work, stem = tmp_path / "work", str(tmp_path / "0")
    (work / "out").mkdir(parents=True)
    spec = shell(f"echo broken > out/1; {until_file(tmp_path / 'go')}; exit 1", work, outputs=["out"])
    with manager_of("local") as manager:
        manager.launch({"job": set_aside(spec, stem, 1)})
        wait_for((work / "out/1").exists)
        (work / "out/theirs").write_text("theirs")
        os.chown(work / "out/theirs", 1, 1)
        (tmp_path / "go").touch()
        finish(manager, ["job"])
    set_aside(spec, stem, 2)
    assert (tree(work), tree(f"{stem}.earlier/1")) == ({"out/theirs": "theirs"}, {"out/1": "broken\n"})
