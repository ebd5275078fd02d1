"""One contract for both stores."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from pulsar_like.htcondor import Attempt, JobStatus, Usage
from pulsar_like.htcondor.ledger.base import load, update
from pulsar_like.stores import open_store
from pulsar_like.stores.records import JobRecord

JOB = JobRecord("job", "aa", 3, "digest", 1.5, "/jobs/aa", {"name": "m", "type": "local", "settings": {"$a.b": 1}}, [])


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
    assert two[1].unsettled() == ["aa.0"]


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
    store, job_ids, cursor = two[0], [f"aa.{index}" for index in range(2500)], two[1].changes(None)[1]
    for revision in (1, 2):
        read = load(store, job_ids)
        [rival] = update(two[1], [read[7]], lambda attempt: attempt._replace(holds=attempt.revision + 1))
        changes = [(old, old._replace(revision=old.revision + 1, tag="$tag", log=f"${old.job_id}")) for old in read]
        assert not store.write(changes)
        assert load(store, job_ids) == [rival if index == 7 else new for index, (_, new) in enumerate(changes)]
        changed, cursor = two[1].changes(cursor)
        assert changed == dict.fromkeys(job_ids, revision)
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
        return two[number % 2].add_job(JOB._replace(uid=f"u{number}"), [(0, f"specs {number}")]).uid

    with ThreadPoolExecutor(8) as threads:
        [winner] = set(threads.map(add, range(8)))
    assert [number for number in range(8) if two[0].chunk(f"u{number}", 0)] == [int(winner[1:])]
    assert add(int(winner[1:])) == winner and two[0].chunk(winner, 0)


@pytest.mark.parametrize("name", ["$where", "a'; DROP TABLE jobs; --", '{"$ne": null}', "%", "é/../☃"])
def test_a_name_is_only_text(two, name):
    two[0].add_job(JOB, [])
    assert two[0].job(name) is None
    assert two[0].add_job(JOB._replace(name=name, uid="bb"), []) == two[1].job(name) != JOB


def test_a_job_is_updated_only_from_its_latest_revision(two):
    two[0].add_job(JOB, [])
    claimed = JOB._replace(submitter="me", revision=2)
    assert two[1].jobs(claimed_only=True) == []
    assert not two[0].update_job(claimed._replace(uid="bb"))
    assert two[0].update_job(claimed)
    assert not two[1].update_job(claimed._replace(submitter="you"))
    assert two[1].jobs(claimed_only=True) == two[1].jobs() == [claimed]


def test_deleting_a_job_takes_all_of_it_and_nothing_else(two):
    store = two[0]
    for name, uid in (("job", "aa"), ("other", "aab")):
        store.add_job(JOB._replace(name=name, uid=uid), [(0, "first"), (2, "second")])
        store.write([(Attempt(f"{uid}.1"), Attempt(f"{uid}.1", 1))])
    assert [store.chunk("aa", index) for index in range(3)] == [(0, "first"), (0, "first"), (2, "second")]
    store.delete_job(JOB)
    store.prune()
    assert (store.job("job"), store.chunk("aa", 0), store.unsettled()) == (None, None, ["aab.1"])
    assert store.job("other") and store.chunk("aab", 0)


def test_changes_tell_of_another_connections_writes(two):
    cursor = two[0].changes(None)[1]
    for revision in (1, 2):
        update(two[1], load(two[1], ["aa.0", "aa.1"]), lambda attempt: attempt._replace(holds=revision))  # noqa: B023
        changed, cursor = two[0].changes(cursor)
        assert changed == {"aa.0": revision, "aa.1": revision}


def test_a_mark_lasts_until_the_next_write_and_needs_the_latest_revision(two):
    def rewritten(attempts):
        return update(two[1], attempts, lambda attempt: attempt._replace(holds=attempt.holds + 1))

    job_ids = [f"aa.{index}" for index in range(40)]
    *attempts, _ = rewritten(load(two[1], [*job_ids, "aab.0"]))
    rewritten(attempts[:1])
    two[0].mark_summarized(attempts)
    assert two[1].unsummarized("aa") == ["aa.0"]
    rewritten(attempts[1:2]), rewritten(attempts[2:30])
    assert sorted(two[0].unsummarized("aa")) == sorted(job_ids[:30])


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
