"""What is particular to a ledger in files. Each FileLedger here stands for a process of its own."""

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
