"""One process of the soak: it sees the jobs of a series through, two at a time, until the file `stop` appears."""

import itertools
import logging
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from pulsar_like import Client, JobSpec, PulsarLikeError, Result

#: Each kind of subjob, and the state or failure that it has to end in.
KINDS = {
    "complete": JobSpec(["sleep", "0.5"]),
    "exit_code": JobSpec(["sh", "-c", "exit 3"]),
    "killed": JobSpec(["sh", "-c", "kill -9 $$"]),
    "walltime": JobSpec(["sleep", "9999"], settings={"request_walltime": 2}),
    "files": JobSpec(["true"], inputs=["absent"]),
    "submit": JobSpec(["true"], settings={"requirements": "1 +"}),
    "cancelled": JobSpec(["sleep", "9999"]),
}
# A schedd that is killed just as it starts a job holds it for running until the lease is over: 40 minutes by default.
SETTINGS = {"request_memory": "64M", "htcondor_timeout": 10, "job_lease_duration": 60}


def kinds_of(name: str) -> list[str]:
    chance = random.Random(name)
    return chance.choices(list(KINDS), (12, 3, 2, 1, 1, 1, 1), k=chance.randint(1, 10))


def note(result: Result) -> None:
    with open("delivered", "a") as file:
        file.write(f"{result.job} {result.index} {result.attempt}\n")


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


def connect(store: str) -> Client:
    while True:
        try:
            return Client({"manager": SETTINGS}, store=store, on_outcome=note)
        except PulsarLikeError as error:
            logging.warning("%s", error)


def main(store: str, series: str) -> None:
    logging.basicConfig(level=logging.INFO, format=f"%(asctime)s {os.getpid()} %(message)s")
    with connect(store) as client:
        begun = sum(name.startswith(series) for name in client.names())
        numbers = itertools.count(max(0, begun - 4))

        def work(_: int) -> None:
            while not os.path.exists("stop"):
                see_through(client, f"{series}-{next(numbers)}")

        with ThreadPoolExecutor(2) as threads:
            list(threads.map(work, range(2)))


if __name__ == "__main__":
    main(*sys.argv[1:])
