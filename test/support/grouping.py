"""Makes calls from several threads meet in one group commit, whatever the timing."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from pulsar_like.htcondor.core.group_commit import GroupCommit

from . import wait_for


def together(commits: GroupCommit, calls):
    """Make the calls at once, and return their futures when all have ended.

    No group of `commits` begins until each call has joined one or has ended. The calls join in the order given.
    """
    joined, go, run_group = [], threading.Event(), commits._run_group

    def held_back(*arguments):
        go.wait()
        run_group(*arguments)

    def members():
        with commits._lock:
            return sum(len(group.items) for group in commits._latest.values())

    with mock.patch.object(commits, "_run_group", held_back), ThreadPoolExecutor(len(calls)) as threads:
        try:
            for call in calls:
                before = members()
                joined.append(threads.submit(call))
                wait_for(lambda before=before: members() > before or joined[-1].done())
        finally:
            go.set()
    return joined
