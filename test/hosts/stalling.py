"""Runs a host's own command, in which a marked job's submitter stalls, for a test to kill the host just there.

A job with `+StallAt = "intent"`, `"submit"` or `"start"` stalls before HTCondor hears of it, once HTCondor has accepted
it, or once it is released. The stall makes the file `stalled-<that word>`. Nothing of the host's logic is changed.
"""

import runpy
import sys
import threading
from importlib import import_module
from pathlib import Path


def stall(owner, name, after, before=None, text=repr):
    call = getattr(owner, name)

    def reach(point, arguments):
        if point and f'"{point}"' in text(arguments):
            Path(f"stalled-{point}").touch()
            threading.Event().wait()

    def stalling(*arguments, **options):
        reach(before, arguments)
        result = call(*arguments, **options)
        reach(after, arguments)
        return result

    setattr(owner, name, stalling)


stall(import_module("pulsar_like.htcondor.schedd.helper").HelperClient, "submit", "submit", before="intent")
stall(import_module("pulsar_like.htcondor.embed.scripts").ScriptEngine, "start", "start")
sys.argv.pop(0)
if sys.argv[0].endswith(("pulsar-serve", "pulsar-main")):
    stock = import_module("pulsar.managers.queued_condor")
    stall(stock, "condor_submit", "submit", text=lambda arguments: Path(arguments[0]).read_text())
else:
    import_module("galaxy.jobs")
    stall(import_module("galaxy.jobs.runners.htcondor")._HTCondorInProcessClient, "submit", "submit")
runpy.run_path(sys.argv[0], run_name="__main__")
