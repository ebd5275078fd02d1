"""Looking at a real pool, and disturbing it, through HTCondor's own tools."""

import contextlib
import functools
import json
import os
import signal
from pathlib import Path

from pulsar_like.sandbox import SandboxError

from . import wait_for

#: Holds the jobs that carry `+HoldMe = true`, as a site's own policy would.
SITE_POLICY = (
    "SYSTEM_PERIODIC_HOLD = HoldMe =?= true && JobStatus == 2",
    'SYSTEM_PERIODIC_HOLD_REASON = "allocation expired"',
    "SUBMIT_ALLOW_GETENV = False",
)
#: For load without execution.
NO_STARTD = ("DAEMON_LIST = MASTER COLLECTOR SCHEDD",)


def _ads(pool, tool, constraint, attributes, *options):
    names = ",".join(("ClusterId", "ProcId", "JobStatus", *attributes))
    out = pool.run(tool, *options, "-constraint", constraint, "-json", "-attributes", names)
    return json.loads(out or "[]", strict=False)


def queue(pool, constraint="true", *attributes):
    return _ads(pool, "condor_q", constraint, attributes, "-allusers")


def history(pool, constraint="true", *attributes):
    return _ads(pool, "condor_history", constraint, attributes)


def answers(pool):
    try:
        return bool(pool.run("condor_q", "-totals"))
    except SandboxError:
        return False


def assert_empty(pool, constraint="true"):
    """A job that has ended takes a moment to leave the queue. One that is held or idle never does."""
    wait_for(lambda: not queue(pool, constraint), what="an empty queue")


def closed(pool, constraint="true"):
    """The jobs that wait behind their start barrier."""
    return queue(pool, f'({constraint}) && isString(PulsarLikeBarrier) && PulsarLikeBarrier != "open"')


def empty(pool):
    wait_for(lambda: answers(pool))
    if queue(pool):
        with contextlib.suppress(SandboxError):
            pool.run("condor_rm", "-all")
        assert_empty(pool)


@functools.cache
def await_machine(pool):
    """A pool has started once its schedd answers. Its machine reaches the collector some time after that."""
    wait_for(lambda: pool.run("condor_status", "-af", "Name").strip(), what="the pool's machine")


def as_own(pool, monkeypatch):
    """The body of a fixture that makes a pool this machine's own for one test, and empties its queue afterwards."""
    await_machine(pool)
    for name, value in pool.environ.items():
        monkeypatch.setenv(name, value)
    yield pool
    empty(pool)


def restart_schedd(pool):
    """SIGKILL the schedd, and return when the next one answers."""
    os.kill(pool.pid("schedd"), signal.SIGKILL)
    wait_for(lambda: answers(pool))


@contextlib.contextmanager
def schedd_down(pool):
    """Stop the schedd as for maintenance. Its jobs run on, and it finds them again."""
    pid = pool.pid("schedd")
    with paused(pool.pid("master")):  # The master would start another at once.
        os.kill(pid, signal.SIGKILL)
        yield
    wait_for(lambda: answers(pool))


@contextlib.contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def children(pid):
    """The ids and command lines of a process's children."""
    found = {}
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in listing.read_text().split():
                found[int(child)] = Path(f"/proc/{child}/cmdline").read_text().replace("\0", " ")
    return found


def shadows(pool):
    return [pid for pid, command in children(pool.pid("schedd")).items() if "shadow" in command]
