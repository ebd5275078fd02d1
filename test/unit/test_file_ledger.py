"""What is particular to a ledger in files. Each FileLedger here stands for a process of its own."""

import errno
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from pulsar_like.htcondor import Attempt, FileLedger, StoreError
from pulsar_like.htcondor.ledger.base import load, update


def count_a_hold(ledger):
    return update(ledger, load(ledger, ["job"]), lambda attempt: attempt._replace(holds=attempt.holds + 1))[0]


def test_racing_writers_lose_nothing(tmp_path):
    ledgers = [FileLedger(tmp_path) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        counted = [attempt.holds for attempt in threads.map(count_a_hold, ledgers * 10)]
    assert sorted(counted) == list(range(1, 41))
    assert not list((tmp_path / "job").glob(".*"))


def test_a_directory_that_its_host_has_deleted_is_neither_remembered_nor_made_again(tmp_path):
    ledger = FileLedger(tmp_path)
    stale = count_a_hold(ledger)
    shutil.rmtree(tmp_path / "job")
    assert not ledger.write([(stale, stale._replace(revision=2))])
    assert ledger.read(["job"]) == {} and not (tmp_path / "job").exists()


def test_a_directory_that_its_host_has_replaced_is_read_afresh(tmp_path):
    ledger = FileLedger(tmp_path)
    count_a_hold(ledger)
    shutil.rmtree(tmp_path / "job")
    update(FileLedger(tmp_path), [Attempt("job")], lambda attempt: attempt._replace(tag="new"))
    assert ledger.read(["job"]) == {"job": Attempt("job", 1, tag="new")}


@pytest.mark.parametrize(
    "content, words",
    [
        (b"", "damaged"),
        (b"\0" * 50, "damaged"),
        (b"\xff\xfe", "damaged"),
        (b"pulsar_like ledger 1 1\n", "cut short"),
        (b"pulsar_like ledger 1 1\n[]\n", "damaged"),
        (b"pulsar_like ledger 3 0\n", "newer pulsar_like"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_and_never_taken_for_no_job(tmp_path, content, words):
    count_a_hold(FileLedger(tmp_path))
    (tmp_path / "job/2.jsonl").write_bytes(content)
    with pytest.raises(StoreError, match=rf"2\.jsonl.*{words}"):
        count_a_hold(FileLedger(tmp_path))
    assert (tmp_path / "job/2.jsonl").read_bytes() == content


def test_a_write_to_many_directories_syncs_each_file_before_its_link_and_each_new_name_after(tmp_path, monkeypatch):
    unsynced, calls = set(), {name: getattr(os, name) for name in ("fsync", "link", "mkdir")}

    def fsync(descriptor):
        calls["fsync"](descriptor)
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        synced.add(path), unsynced.discard(path)

    def link(draft, name):
        assert draft in synced
        calls["link"](draft, name)
        unsynced.add(os.path.dirname(name))

    def mkdir(path):
        calls["mkdir"](path)
        unsynced.add(os.path.dirname(path))

    synced, ledger = set(), FileLedger(tmp_path / "new")
    with monkeypatch.context() as patch:
        for function in (fsync, link, mkdir):
            patch.setattr(os, function.__name__, function)
        assert ledger.write([(Attempt(f"j{n}"), Attempt(f"j{n}", 1)) for n in range(40)])
    assert not unsynced and len(FileLedger(tmp_path / "new").unsettled()) == 40


def test_threads_that_write_to_overlapping_directories_lose_nothing(tmp_path):
    ledgers, job_ids = [FileLedger(tmp_path) for _ in range(2)], [f"j{n}" for n in range(20)]

    def add_a_note(seed):
        ledger, shuffled = ledgers[seed % 2], random.Random(seed).sample(job_ids, len(job_ids))
        update(ledger, load(ledger, shuffled), lambda a: a._replace(notes={**(a.notes or {}), str(seed): True}))

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(add_a_note, range(12)))
    assert {len(attempt.notes) for attempt in load(FileLedger(tmp_path), job_ids)} == {12}


def created(*job_ids):
    return [(Attempt(job_id), Attempt(job_id, 1)) for job_id in job_ids]


@pytest.fixture
def syncs(monkeypatch):
    """The paths that have been synced, and those whose sync fails."""
    synced, failing, real = [], set(), os.fsync

    def fsync(descriptor):
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        if path in failing:
            raise OSError(errno.EIO, "Input/output error")
        real(descriptor)
        synced.append(path)

    monkeypatch.setattr(os, "fsync", fsync)
    return synced, failing


def test_a_new_directory_is_synced_although_another_job_has_failed_the_write_that_made_it(tmp_path, syncs):
    ledger = FileLedger(tmp_path)
    (tmp_path / "b").symlink_to("nowhere")
    with pytest.raises(StoreError):
        ledger.write(created("a", "b"))
    assert ledger.write(created("a")) and str(tmp_path) in syncs[0]


@pytest.mark.parametrize("directory", ["a", ""])
def test_a_job_is_not_read_or_written_until_its_failed_sync_has_been_made_up_for(tmp_path, syncs, directory):
    ledger, (synced, failing) = FileLedger(tmp_path), syncs
    failing.add(str(tmp_path / directory))
    with pytest.raises(StoreError):
        ledger.write(created("a", "b"))
    with pytest.raises(StoreError, match="Input/output error"):
        ledger.read(["a"])
    failing.clear()
    ledger.read(["a"])
    assert str(tmp_path / directory) in synced
