"""Writers that share a commit of a store each get their own answer."""

import functools
from contextlib import closing

import pytest
from support.grouping import together

from pulsar_like.stores import JobRecord, Subjob, open_store


def job(name, uid):
    return JobRecord(name, uid, 1, "digest", 1.5, f"/jobs/{uid}", {"name": "m", "type": "local", "settings": {}}, [])


def rows(uid):
    return [Subjob(f"{uid}.0", uid, f"{uid}.0", 0, spec=uid)]


@pytest.fixture
def opened(store):
    with closing(open_store(store)) as one:
        yield one


def answers(store, calls):
    commits = getattr(store, "_inserts", None) or store._commits
    return [future.result() for future in together(commits, calls)]


def test_of_jobs_that_are_added_together_each_name_goes_to_one(opened):
    opened.add_job(job("taken", "old"), rows("old"))
    records = [job("a", "a1"), job("taken", "new"), job("a", "a2"), job("b", "b1")]
    calls = [functools.partial(opened.add_job, record, rows(record.uid)) for record in records]
    assert [stored.uid for stored in answers(opened, calls)] == ["a1", "old", "a1", "b1"]
    found = [row for uid in ("a1", "a2", "b1", "old", "new") for row in opened.subjobs(uid, [0])]
    assert found == [*rows("a1"), *rows("b1"), *rows("old")]


def test_of_updates_that_are_made_together_only_the_current_ones_succeed(opened):
    a, b, c = (opened.add_job(job(name, name), rows(name)) for name in "abc")
    assert opened.update_job(b._replace(revision=2))
    records = [a._replace(submitter="first"), b._replace(submitter="late"), c]
    assert not opened.update_job(*(record._replace(revision=2) for record in records))
    assert [(stored.revision, stored.submitter) for stored in map(opened.job, "abc")] == [
        (2, "first"),
        (2, ""),
        (2, ""),
    ]
