"""Callers who arrive during one group's work form the next group."""

import contextlib
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import wait_for
from support.grouping import together

from pulsar_like.htcondor.core import group_commit
from pulsar_like.htcondor.core.group_commit import GroupCommit, GroupFailed
from pulsar_like.htcondor.core.retrying import Timer


class Doubler:
    """Doubles numbers. It fails on a negative one, and stops at 0 until `resume` is set."""

    def __init__(self):
        self.groups, self.resume = [], threading.Event()

    def __call__(self, items):
        self.groups.append(list(items))
        if 0 in items:
            self.resume.wait()
        if min(items) < 0:
            raise ValueError(min(items))
        return [2 * item for item in items]


def test_a_lone_caller_waits_for_nothing_and_gets_its_own_error():
    class NoWaiting(Timer):
        def wait(self, event, seconds=None):
            pytest.fail("It waited")

    commits = GroupCommit(Doubler(), NoWaiting())
    assert [commits.run(1), commits.run(2)] == [2, 4]
    with pytest.raises(ValueError):
        commits.run(-1)
    assert commits.run(3) == 6 and not commits._latest


def test_those_who_arrive_during_the_work_share_the_next(monkeypatch):
    monkeypatch.setattr(group_commit, "LONGEST_WAIT", 300)
    work = Doubler()
    commits = GroupCommit(work)
    with ThreadPoolExecutor(6) as threads:
        first = threads.submit(commits.run, 0)
        wait_for(lambda: work.groups)
        later = [threads.submit(commits.run, item) for item in range(1, 6)]
        wait_for(lambda: sum(len(group.items) for group in list(commits._latest.values())) == 5)
        assert commits.run(7, key="another") == 14
        work.resume.set()
    assert [future.result() for future in (first, *later)] == [0, 2, 4, 6, 8, 10]
    assert list(map(sorted, work.groups)) == [[0], [7], [1, 2, 3, 4, 5]]


def test_a_group_that_is_stuck_does_not_stop_the_next():
    work = Doubler()
    commits = GroupCommit(work)
    with ThreadPoolExecutor(1) as threads:
        stuck = threads.submit(commits.run, 0)
        wait_for(lambda: work.groups)
        assert commits.run(1) == 2 and not stuck.done()
        work.resume.set()


def test_nobody_gets_the_error_of_another():
    commits = GroupCommit(Doubler())
    futures = together(commits, [lambda item=item: commits.run(item) for item in (1, -1)])
    assert all(isinstance(future.exception(), GroupFailed) for future in futures)
    good, bad = together(commits, [lambda item=item: commits.run_or_repeat_alone(item) for item in (1, -1)])
    assert good.result() == 2 and isinstance(bad.exception(), ValueError)


def test_an_interrupt_of_the_first_caller_lets_the_others_go_on():
    def work(items):
        if len(items) > 1:
            raise KeyboardInterrupt
        return items

    commits = GroupCommit(work)
    first, second = together(commits, [lambda item=item: commits.run_or_repeat_alone(item) for item in (1, 2)])
    assert isinstance(first.exception(), KeyboardInterrupt) and second.result() == 2


@pytest.mark.parametrize("nth_call", range(1, 8))
def test_an_interrupt_at_any_call_leaves_no_group_that_nobody_runs(nth_call):
    commits, calls, results = GroupCommit(list), itertools.count(1), []

    def interrupt(frame, event, _):
        if event == "call" and frame.f_code.co_filename == group_commit.__file__ and next(calls) == nth_call:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(interrupt)
        try:
            commits.run(1)
        finally:
            sys.setprofile(None)
    assert not commits._latest
    threading.Thread(target=lambda: results.append(commits.run(2)), daemon=True).start()
    assert wait_for(lambda: results) == [2]
