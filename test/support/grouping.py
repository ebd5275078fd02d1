"""Makes calls from several threads meet in one group commit, whatever the timing."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from pulsar_like.htcondor.core.group_commit import GroupCommit

from . import wait_for


def together(commits: GroupCommit, calls, before_the_work=lambda: None):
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
            before_the_work()
        finally:
            go.set()
    return joined


def launch_together(engine, jobs, **options):
    """Launch each job in a call of its own, and return its status or the error that the call raised."""
    calls = [lambda job=job: engine.launch(dict([job]))[job[0]] for job in jobs.items()]
    futures = together(engine._around.shared_sends, calls, **options)
    return {job_id: future.exception() or future.result() for job_id, future in zip(jobs, futures, strict=True)}


def cluster_of(status):
    return status.external_id.partition(".")[0]
