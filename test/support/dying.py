"""The pulsar-like command, with a first argument that says when it gets SIGKILL.

"7" is at the seventh step, which is just before or just after a write to the store or a call to the schedd. "7+0.3" is
0.3 s after that, and "after submit#2" counts only the steps of that name. "sending#7" leaves out the steps of polls,
which can come at any moment.
"""

import functools
import itertools
import os
import signal
import sys
import threading

from pulsar_like.cli import main
from pulsar_like.htcondor.schedd.helper import HelperClient
from pulsar_like.stores.mongo import MongoStore
from pulsar_like.stores.sqlite import SQLiteStore

CALLS = ("beat", "add_job", "write", "update_job", "replace_subjobs", "submit", "act", "edit", "query", "history")


def arm(when):
    only, _, when = when.rpartition("#")
    fatal, _, delay = when.partition("+")
    steps = itertools.count(1)

    def die(what):
        os.write(2, f"\nkilled {what}\n".encode())
        os.kill(os.getpid(), signal.SIGKILL)

    def step(what):
        is_sending = threading.current_thread().name.startswith(("MainThread", "pulsar_like sender"))
        if (is_sending if only == "sending" else only in ("", what)) and next(steps) == int(fatal):
            if not delay:
                die(what)
            timer = threading.Timer(float(delay), die, [f"{delay} s {what}"])
            timer.daemon = True
            timer.start()

    def stepped(method):
        @functools.wraps(method)
        def call(*arguments, **options):
            step(f"before {method.__name__}")
            result = method(*arguments, **options)
            step(f"after {method.__name__}")
            return result

        return call

    for owner, name in itertools.product((SQLiteStore, MongoStore, HelperClient), CALLS):
        if hasattr(owner, name):
            setattr(owner, name, stepped(getattr(owner, name)))


if __name__ == "__main__":
    arm(sys.argv.pop(1))
    main()
