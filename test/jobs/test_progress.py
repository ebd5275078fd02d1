"""The threads that show progress read the store, and leave its errors to the command."""

import sys
import threading

import pytest
from support import wait_for

from pulsar_like import Client, Job
from pulsar_like.cli.options import Common
from pulsar_like.cli.progress import progress
from pulsar_like.cli.waiting import wait_with_progress


@pytest.mark.parametrize("terminal", [False, True])
def test_a_job_that_is_forgotten_meanwhile_gives_no_traceback(terminal, monkeypatch):
    crashes, readers, counts = [], [], Job.counts.fget
    monkeypatch.setattr(threading, "excepthook", crashes.append)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    with Client({"manager": {"type": "local"}}) as client:
        job = client.submit(["true"])
        job.wait()
        with progress(job, None):
            job.forget()
            monkeypatch.setattr(Job, "counts", property(lambda job: readers.append(None) or counts(job)))
            wait_for(lambda: crashes or len(readers) > 3)
    assert crashes == []


def test_a_job_that_is_forgotten_before_the_first_line_gives_no_traceback(monkeypatch):
    crashes, readers, counts = [], [], Job.counts.fget
    monkeypatch.setattr(threading, "excepthook", crashes.append)
    with Client({"manager": {"type": "local"}}) as client:
        job = client.submit(["true"])
        job.wait()
        job.forget()
        monkeypatch.setattr(Job, "counts", property(lambda job: readers.append(None) or counts(job)))
        with progress(job, None):
            wait_for(lambda: crashes or len(readers) > 1)
    assert crashes == []


def test_a_local_job_that_ends_just_after_a_report_is_reported_as_ended():
    with Client({"manager": {"type": "local"}}) as client:
        job = client.submit(["false"])
        earlier = job.wait()._replace(state="running", counts={"running": 1})
        assert wait_with_progress(job, Common(None, None, False), lambda: earlier).state == "failed"
