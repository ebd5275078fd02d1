"""Driving jobs through a manager or an engine, and getting between an engine and its real schedd."""

import os
import signal
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

from pulsar_like import JobSpec, build_managers
from pulsar_like.htcondor import Destination, Engine, FileLedger, Timer
from pulsar_like.htcondor.schedd.clients import Clients

from . import wait_for

HTCONDOR_TYPES = ("queued_htcondor", "queued_condor")
QUICK = {"query_interval": 0.5}
NEVER_STARTS = {"requirements": "false"}


def manager_of(kind="queued_htcondor", directory=None, **settings):
    quick = QUICK if kind in HTCONDOR_TYPES else {}
    return build_managers({"manager": {"type": kind, **quick, **settings}}, directory)["_default_"]


def shell(line, cwd, **fields):
    return JobSpec(["sh", "-c", line], cwd=str(cwd), **fields)


def noting(directory, job_id, then="true", **fields):
    """A job that notes each of its starts, for `starts`."""
    return shell(f"echo {job_id} >> {directory}/starts; {then}", directory, **fields)


def starts(directory):
    path = directory / "starts"
    return Counter(path.read_text().split() if path.exists() else ())


def finish(manager, job_ids):
    wait_for(lambda: all(status.final for status in manager.status(job_ids).values()), 150, "the jobs to end")
    return manager.status(job_ids)


def outcomes(statuses):
    """By job id, the failure or else the state."""
    return {job_id: status.failure or status.state for job_id, status in statuses.items()}


def reaches(manager, job_id, state):
    def arrived():
        status = manager.status([job_id])[job_id]
        return status if status.state == state or status.final else None

    status = wait_for(arrived, what=state)
    assert status.state == state, status
    return status


def collector_of(pool):
    """The pool's collector as host:port."""
    path = pool.directory / "run/collector.address"
    wait_for(lambda: path.exists() and pool.run("condor_status", "-schedd", "-af", "Name").strip())
    return path.read_text().split()[0].strip("<>").partition("?")[0]


def timer_showing(now):
    """A timer whose time of day comes from `now()`. Its pauses and threads are real."""
    timer = Timer()
    timer.now = now
    return timer


class Tap(Clients):
    """Real clients whose calls are listed in `calls`. Each hook stands in for a method: hook(real, *arguments)."""

    def __init__(self, **hooks):
        super().__init__()
        self.hooks, self.calls = hooks, []

    def connect(self, pool):
        client = super().connect(pool)
        for name in ("submit", "spool", "retrieve", "query", "history", "act", "edit", "machines"):
            setattr(client, name, self._tapped(name, getattr(client, name)))
        return client

    def _tapped(self, name, real):
        def call(*arguments):
            self.calls.append((name, *arguments))
            hook = self.hooks.get(name)
            return hook(real, *arguments) if hook else real(*arguments)

        return call

    def count(self):
        return Counter(call[0] for call in self.calls)


def engine_in(directory, settings=None, **options):
    ledger = FileLedger(directory / "ledger")
    return Engine(ledger, Destination(QUICK, settings or {}), log_directory=str(directory), **options)


def doomed_engine(directory, settings, point):
    """An engine whose process gets SIGKILL at a point such as "after submit", "before edit" or "after write 2"."""
    when, step, *nth = point.split()
    calls = Counter()

    def hook(real, *arguments):
        calls[step] += 1
        if calls[step] < int(*nth or "1"):
            return real(*arguments)
        if when == "after":
            real(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    engine = engine_in(directory, settings, clients=Tap(**{step: hook}))
    if step == "write":
        write = engine.ledger.write
        engine.ledger.write = lambda changes: hook(write, changes)
    return engine


def python(code, **options):
    """Start a Python process that has this module's names."""
    prelude = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r}); from support.driving import *\n"
    return subprocess.Popen([sys.executable, "-c", prelude + textwrap.dedent(code)], text=True, **options)


def launcher(directory, jobs, settings=None, point="after nothing"):
    """A process that launches these jobs and follows them to their end, unless `point` comes first."""
    fields = {job_id: {name: value for name, value in spec._asdict().items() if value} for job_id, spec in jobs.items()}
    return python(f"""
        engine = doomed_engine(Path({str(directory)!r}), {settings!r}, {point!r})
        finish(engine, engine.launch({{job_id: JobSpec(**fields) for job_id, fields in {fields!r}.items()}}))
        engine.shutdown()
    """)


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
