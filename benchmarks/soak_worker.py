"""One process of the soak. It sees the jobs of a series through with one Client, until the file `stop` appears.

Two threads each submit jobs of up to ten subjobs, one after the other. Eight more submit a job of one subjob each, all
at the same moment, so that these can share a write to the store.
"""

import itertools
import logging
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from pulsar_like import Client, JobSpec, PulsarLikeError, Result

#: Each kind of subjob, under the state or failure that it has to end in.
KINDS = {
    "complete": JobSpec(["sleep", "0.5"]),
    "exit_code": JobSpec(["sh", "-c", "exit 3"]),
    "killed": JobSpec(["sh", "-c", "kill -9 $$"]),
    "walltime": JobSpec(["sleep", "9999"], settings={"request_walltime": 2}),
    "files": JobSpec(["true"], inputs=["absent"], settings={"skip_filechecks": True}),
    "submit": JobSpec(["true"], settings={"requirements": "1 +"}),
    "cancelled": JobSpec(["sleep", "9999"]),
}
#: Each stream of a series submits this many jobs at once, and waits for their outcomes before it goes on.
STREAMS = {"first": 1, "second": 1, "single": 8}
#: The soak writes the configuration to this file.
CONFIG = "config.yaml"


def kinds_of(name: str) -> list[str]:
    chance = random.Random(name)
    return chance.choices(list(KINDS), (12, 3, 2, 1, 1, 1, 1), k=1 if "-single-" in name else chance.randint(1, 10))


def line_for(result: Result) -> str:
    return f"{result.job} {result.index} {result.attempt} {result.failure or result.state} {result.external_id}"


def note(result: Result) -> None:
    with open("delivered", "a") as file:
        file.write(f"{line_for(result)}\n")


def see_through(client: Client, name: str) -> None:
    kinds = kinds_of(name)
    unwanted = [index for index, kind in enumerate(kinds) if kind == "cancelled"]
    while True:
        try:
            job = client.submit([KINDS[kind] for kind in kinds], name=name, batch_size=4)
            job.wait_submitted()
            if unwanted:
                job.cancel(unwanted)
            job.wait()
            return
        except PulsarLikeError as error:
            logging.warning("%s: %s", name, error)
            time.sleep(1)


def connect() -> tuple[Client, list[str]]:
    """Return a client and the names of the jobs, once the store answers."""
    while True:
        client = None
        try:
            client = Client(CONFIG, on_outcome=note)
            return client, client.names()
        except PulsarLikeError as error:
            logging.warning("%s", error)
            if client:
                client.close(wait=False)


def main(series: str) -> None:
    logging.basicConfig(level=logging.INFO, format=f"%(asctime)s {os.getpid()} %(message)s")
    client, names = connect()

    def work(stream: str) -> None:
        prefix, width = f"{series}-{stream}-", STREAMS[stream]
        # A worker that replaces a killed one begins with the jobs that the other was working on.
        begun = max((int(name.split("-")[2]) for name in names if name.startswith(prefix)), default=0)
        with ThreadPoolExecutor(width) as threads:
            for number in itertools.takewhile(lambda _: not os.path.exists("stop"), itertools.count(begun)):
                list(threads.map(see_through, [client] * width, [f"{prefix}{number}-{n}" for n in range(width)]))

    with client, ThreadPoolExecutor(len(STREAMS)) as streams:
        list(streams.map(work, STREAMS))


if __name__ == "__main__":
    main(*sys.argv[1:])
