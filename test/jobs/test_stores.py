"""One contract for both stores."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from pulsar_like.htcondor import Attempt, JobStatus, Usage
from pulsar_like.htcondor.ledger.base import load, update
from pulsar_like.stores import JobRecord, Subjob, open_store

UID = "a" * 16
JOB = JobRecord("job", UID, 3, "digest", 1.5, "/jobs/aa", {"name": "m", "type": "local", "settings": {"$a.b": 1}}, [])


def rows(uid, size=3):
    return [Subjob(f"{uid}.{n}", uid, f"{uid}.{n}", n, f'"row {n}"', "{}", added=time.time()) for n in range(size)]


@pytest.fixture
def two(store):
    """Two connections to one store."""
    with closing(open_store(store)) as one, closing(open_store(store)) as other:
        yield one, other


def test_an_attempt_comes_back_whole(two):
    status = JobStatus("failed", "memory", None, 9, "naïve \udcff $x", "1.0", Usage(0.0, 2.0, 3, "h"), 2)
    attempt = Attempt("aa.0", 1, status, "tag", 1.0, "{}", "/log", 1, 0, True, 2, 3.0, 4.0, (status,), {"a": [1]})
    assert two[0].write([(Attempt("aa.0"), attempt)])
    assert two[1].read(["aa.0", "aa.1"]) == {"aa.0": attempt}
    assert two[1].find([""], ["failed, leaving"]) == [("", "failed, leaving", -1, "aa.0")]


def test_a_write_needs_the_revision_and_tag_that_were_read(two):
    store, first = two[0], Attempt("aa.0", 1, tag="one")
    assert store.write([(Attempt("aa.0"), first)])
    second = first._replace(revision=2, cluster=5)
    for stale in (Attempt("aa.0"), first._replace(tag="two"), first._replace(revision=7)):
        assert not store.write([(stale, second)])
    assert not store.write([(Attempt("aa.9", 1), Attempt("aa.9", 2))])
    assert store.read(["aa.0", "aa.9"]) == {"aa.0": first}
    assert not store.write([(Attempt("aa.0"), second), (Attempt("aa.1"), Attempt("aa.1", 1))])
    assert store.read(["aa.0", "aa.1"]) == {"aa.0": first, "aa.1": Attempt("aa.1", 1)}


def test_a_large_write_is_conditional_for_each_of_its_attempts(two):
    store, job_ids = two[0], [row.id for row in rows(UID, 2500)]
    store.add_job(JOB, rows(UID, 2500))
    for _ in range(2):
        read = load(store, job_ids)
        [rival] = update(two[1], [read[7]], lambda attempt: attempt._replace(holds=attempt.revision + 1))
        changes = [(old, old._replace(revision=old.revision + 1, tag="$tag", log=f"${old.job_id}")) for old in read]
        assert not store.write(changes)
        assert load(store, job_ids) == [rival if index == 7 else new for index, (_, new) in enumerate(changes)]
    assert store.write([(old, old._replace(revision=3)) for old in load(store, job_ids)])


def test_racing_writers_lose_no_update(two):
    def count(number):
        store = two[number % 2]
        update(store, load(store, ["aa.0"]), lambda attempt: attempt._replace(holds=attempt.holds + 1))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(count, range(60)))
    assert load(two[0], ["aa.0"])[0].holds == 60


def test_a_name_has_one_job(two):
    def add(number):
        return two[number % 2].add_job(JOB._replace(uid=f"u{number}"), rows(f"u{number}")).uid

    with ThreadPoolExecutor(8) as threads:
        [winner] = set(threads.map(add, range(8)))
    assert [number for number in range(8) if two[0].subjobs(f"u{number}", [0])] == [int(winner[1:])]
    assert add(int(winner[1:])) == winner and two[0].subjobs(winner, [0])


@pytest.mark.parametrize("name", ["$where", "a'; DROP TABLE jobs; --", '{"$ne": null}', "%", "é/../☃"])
def test_a_name_is_only_text(two, name):
    two[0].add_job(JOB, [])
    assert two[0].job(name) is None
    assert two[0].add_job(JOB._replace(name=name, uid="bb"), []) == two[1].job(name) != JOB


def test_a_job_is_updated_only_from_its_latest_revision(two):
    two[0].add_job(JOB, [])
    claimed = JOB._replace(submitter="me", revision=2)
    assert two[1].jobs(only="claimed") == []
    assert not two[0].update_job(claimed._replace(uid="bb"))
    assert two[0].update_job(claimed)
    assert not two[1].update_job(claimed._replace(submitter="you"))
    assert two[1].jobs(only="claimed") == two[1].jobs() == [claimed]


def test_deleting_a_job_takes_all_of_it_and_nothing_else(two):
    store = two[0]
    for name, uid in (("job", "aa"), ("other", "aab")):
        store.add_job(JOB._replace(name=name, uid=uid), rows(uid))
        store.add_subjobs(rows(f"{uid}+staged"))
    store.delete_job("job", "aa")
    store.prune()
    assert store.job("job") is None and store.job("other")
    sizes = dict.fromkeys(["aa", "aa+staged", "aab", "aab+staged"], 3)
    assert {uid for uid, _, _ in store.count(sizes)} == {"aab", "aab+staged"}


def test_rows_of_no_job_are_pruned_only_when_they_are_old(two):
    two[0].add_subjobs([*rows("new"), *(row._replace(added=1.0) for row in rows("old"))])
    two[1].prune()
    assert two[0].count({"old": 3, "new": 3}) == [("new", "untouched", 3)]


def test_the_store_counts_finds_and_pages(two):
    two[0].add_job(JOB, rows(UID, 30))
    states = ["complete", "running", "failed"]
    attempts = load(two[0], [f"{UID}.{n}" for n in range(20)])
    update(two[0], attempts, lambda a: a._replace(status=JobStatus(states[int(a.job_id[17:]) % 3])))
    store = two[1]
    counts = {"complete": 7, "running": 7, "failed": 6, "untouched": 10}
    for sizes in ({UID: 20}, {UID: 1_000_000}):  # MongoDB counts a large job in another way.
        assert {stage: count for _, stage, count in store.count(sizes)} == counts
        assert sorted(store.count(sizes, undelivered=True)) == [(UID, "complete", 7), (UID, "failed", 6)]
    assert [entry.position for entry in store.find([UID], ["running", "failed"], start=5, limit=4)] == [5, 7, 8, 10]
    assert [row.stage for row in store.subjobs(UID, [29, 1, 99])] == ["running", "untouched"]
    assert (store.position_of(UID, '"row 12"'), store.position_of(UID, '"row"')) == (12, None)


def test_nothing_can_run_under_an_id_that_its_subjob_has_given_up(two):
    two[0].add_job(JOB, rows(UID))
    [old] = two[0].subjobs(UID, [1])
    new = old._replace(version=1).with_successor()
    assert two[0].replace_subjobs([(old, new)]) and not two[1].replace_subjobs([(old, old._replace(files="{}"))])
    assert not two[1].write([(Attempt(old.id), Attempt(old.id, 1, tag="late"))])
    assert [a.status.state for a in load(two[1], [old.id, new.id, f"{UID}.9"])] == [
        "cancelled",
        "submitting",
        "cancelled",
    ]


def test_signs_of_life(two):
    assert two[1].silence("me") is None
    two[0].beat("me")
    two[1].prune()
    assert 0 <= two[1].silence("me") < 300
    two[0].beat("me", alive=False)
    assert two[1].silence("me") is None


def test_each_store_has_an_owner_of_its_own(two, new_store):
    with closing(open_store(new_store())) as another:
        assert two[0].owner == two[1].owner != another.owner
