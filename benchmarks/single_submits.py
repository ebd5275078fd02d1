"""A victim of the crash benchmark: python -m benchmarks.single_submits STORE WHEN LINE...

One Client submits a job for each line, each from a thread of its own and all at once, and waits for them. The process
gets SIGKILL at the moment WHEN, as test/support/dying.py reads it. At "0" it is never killed.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

from support import dying

from pulsar_like import Client, JobSpec


def main(store: str, when: str, *lines: str) -> None:
    dying.arm(when)
    with Client(store=store) as client, ThreadPoolExecutor(len(lines)) as threads:

        def run(line: str) -> None:
            spec = JobSpec(["sh", "-c", 'echo "$0" >> ran', line], settings={"request_memory": "64M"})
            report = client.submit(spec, name=line).wait()
            assert report.state == "complete", report

        list(threads.map(run, lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
