"""Run with an earlier release on PYTHONPATH: leaves the job of a name in a store, in the state that the name says."""

import os
import signal
import sys

from pulsar_like import Client, JobSpec


def work(name, version=1, directory="."):
    """Each row adds a line to the file `ran` when it gets to its end. Most wait for the file `go` first."""

    def row(word, waits=True):
        wait = "until [ -e go ]; do sleep 0.2; done; " if waits else ""
        command = ["/bin/sh", "-c", f'{wait}echo "$0" | tee -a ran', f"{name}:{word}"]
        return JobSpec(command, os.path.abspath(directory), settings={"request_memory": "64M"})

    if name == "updating" and version == 1:
        return [row("kept", False), row("first", False), row("replaced"), row("dropped")]
    if name == "updating":
        return [row("kept", False), row("second"), row("replacing")]
    return [row(number) for number in range({"half-sent": 3, "still-open": 2, "large": 10_001}.get(name, 1))]


def die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def die_after_submit(number):
    try:
        from pulsar_like.htcondor.schedd.helper import HelperClient
    except ImportError:  # This is the first release.
        from pulsar_like.htcondor.helper import HelperClient

    submit, answers = HelperClient.submit, []

    def submit_and_die(*arguments, **options):
        answers.append(submit(*arguments, **options))
        return die() if len(answers) == number else answers[-1]

    HelperClient.submit = submit_and_die if number else die


def leave(store, name):
    client = Client(store=store, recover=False)
    if name == "in-flight":
        client.submit(work(name), name=name).wait_submitted()
    elif name in ("half-sent", "large"):
        die_after_submit(2 if name == "half-sent" else 0)
        client.submit(work(name), name=name, batch_size=1).wait_submitted()
    elif name in ("waiting", "detached"):
        client.submit(work(name), name=name, after="in-flight", detach=name == "detached")
    elif name == "updating":
        from pulsar_like.jobs import updates

        client.submit(work(name), name=name).wait([0, 1])
        updates.cancel_replaced = die
        client.submit(work(name, 2), name=name, update=True).wait_submitted()
    else:
        job = client.submit(work(name), name=name, max_in_flight=1)
        while job[0].external_id is None:
            job.status()
        print("sent", flush=True)
        job.wait()
    die()


if __name__ == "__main__":
    leave(*sys.argv[1:])
