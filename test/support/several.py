"""One job on three real schedds, which are killed, paused and restarted while it is sent and runs."""

import contextlib
import os
import random
import signal
import threading
from collections import Counter
from unittest import mock

from pulsar_like import Client, ScheddError
from pulsar_like.htcondor.schedd.helper import HelperClient
from pulsar_like.sandbox import Sandbox, SandboxError

from . import pools, wait_for
from .driving import noting, starts

# A job whose schedd is killed as it starts would otherwise wait 40 minutes for a reconnect.
_SETTINGS = {"htcondor_timeout": 4, "query_interval": 0.5, "outage_grace": "never", "job_lease_duration": 30}


@contextlib.contextmanager
def three_schedds(*config, directory=None):
    """Three pools with a schedd each. Their logs are kept only if there is a `directory` for them."""
    names = [f"ap{n}" for n in range(3)]
    boxes = [Sandbox(directory and directory / n, config=[f"SCHEDD_NAME = {n}@localhost", *config]) for n in names]
    with contextlib.ExitStack() as stack:
        yield list(map(stack.enter_context, boxes))


def settings_for(sandboxes, **more):
    return {"htcondor_pools": [{"htcondor_config": str(one.config_file)} for one in sandboxes], **more}


def _disturb(sandboxes, over, faults, chance):
    while not over.wait(chance.uniform(1, 3)):
        victim, fault = chance.choice(sandboxes), ("kill", "pause", "restart")[faults.total() % 3]
        with contextlib.suppress(SandboxError, ProcessLookupError):  # It may still be down.
            pid = victim.pid("schedd")
            if fault == "pause":
                with pools.paused(pid):
                    over.wait(6)
            else:
                os.kill(pid, signal.SIGKILL if fault == "kill" else signal.SIGQUIT)
            faults[fault] += 1


def trial(directory, size, seed=0):
    """Check that one proc of each subjob starts, and completes.

    Return the faults, the number of subjobs on each schedd, and the history's ad for each run that HTCondor repeated.
    """
    real, withheld, faults, over = HelperClient.submit, [], Counter(), threading.Event()

    def submit(client, *arguments):
        """The first submit gets no reply. Its schedd commits it once the batch has gone to another."""
        if not withheld:
            withheld.append(lambda: real(client, *arguments))
            raise ScheddError("no reply")
        return real(client, *arguments)

    def committed_late():
        with contextlib.suppress(ScheddError):
            return withheld[0]()

    work = [noting(directory, f"line-{index}") for index in range(size)]
    with three_schedds() as sandboxes, mock.patch.object(HelperClient, "submit", submit):
        config = {"manager": {"type": "queued_htcondor", **settings_for(sandboxes, **_SETTINGS)}}
        with Client(config, home=directory / "home") as client:
            job = client.submit(work, batch_size=max(2, size // 40), max_in_flight=max(8, size // 10))
            wait_for(lambda: job.counts.keys() - {"submitting"})
            wait_for(committed_late)
            thread = threading.Thread(target=_disturb, args=(sandboxes, over, faults, random.Random(seed)))
            thread.start()
            try:
                report = job.wait()
                wait_for(lambda: len(faults) == 3)
            finally:
                over.set(), thread.join()
            assert report.counts == {"complete": size}, [one for one in report.subjobs if one.state != "complete"]
            wait_for(lambda: all(map(pools.answers, sandboxes)) and not client.reconcile().problems)
        for sandbox in sandboxes:
            pools.assert_empty(sandbox)
        started = "NumJobStarts > 0 || JobStatus == 4"
        histories = [pools.history(one, started, "PulsarLikeJob", "UserLog") for one in sandboxes]
        # HTCondor may write a job to history twice after a kill, and itself rerun one that lost its shadow.
        ran = {(ad["PulsarLikeJob"], n, ad["ClusterId"]) for n, history in enumerate(histories) for ad in history}
        assert len(ran) == len({job_id for job_id, _, _ in ran}) == size
    assert starts(directory).keys() == {f"line-{index}" for index in range(size)}
    ads = {f"line-{ad['PulsarLikeJob'].partition('.')[2]}": ad for history in histories for ad in history}
    repeated = [ads[line] for line, count in starts(directory).items() for _ in range(count - 1)]
    return faults, Counter(n for _, n, _ in ran), repeated
