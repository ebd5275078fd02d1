"""What the tests, the benchmarks and the long runs have in common."""

import time


def wait_for(condition, timeout=90, what=None):
    """The first true value of `condition()`."""
    deadline, pause = time.monotonic() + timeout, 0.01
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Still waiting after {timeout} s for {what or condition}"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)
    return value


def until_file(path):
    """A shell line that waits for a file: a job that runs for as long as its test wants."""
    return f"while [ ! -e '{path}' ]; do sleep 0.1; done"
