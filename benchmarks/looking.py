"""The counts of a job of very many subjobs. Each look is a process of its own."""

import subprocess
import sys

from support import pools, wait_for
from support.commands import COMMAND
from support.large import COMPLETE, FAILED, give_outcomes

from pulsar_like import Client

from .scaling import Cost, cost_of
from .submitting import bench

IN_FLIGHT = 100
_COUNTS = """
import sys, pulsar_like
with pulsar_like.Client(store=sys.argv[1]) as client:
    job = client.job("job")
    assert sum(job.counts.values()) == len(job) == int(sys.argv[2])
"""


def counts(store: str, size: int, repeat: int) -> list[Cost]:
    """The first subjobs stay idle in a real schedd. The outcomes of the others are written, not run."""
    with bench() as here:
        verb, *arguments = here.submit_command(store, size)
        command = [*COMMAND, verb, "--max-in-flight", str(IN_FLIGHT), *arguments]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, **here.options) as submitter:
            try:
                wait_for(lambda: len(pools.queue(here.pool)) == IN_FLIGHT, 600)
            finally:
                submitter.kill()
        with Client(store=store, recover=False) as client:
            rest = range(IN_FLIGHT, size)
            give_outcomes(client.job("job"), rest, lambda index: FAILED if index % 1000 == 999 else COMPLETE)
        return [cost_of(here, [sys.executable, "-c", _COUNTS, store, str(size)]) for _ in range(repeat + 1)][1:]
