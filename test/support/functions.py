"""Functions that a ProcessPoolExecutor can run too, since it can import them."""

import os
import time
from pathlib import Path


class Refusal(Exception):
    pass


def refuse(code):
    error = Refusal("no", code)
    error.detail = {"code": code}
    raise error


def run_until(started, finish):
    """Create one file, and return once the other exists."""
    Path(started).touch()
    while not os.path.exists(finish):
        time.sleep(0.02)
    return "finished"


def touch(path):
    Path(path).touch()


def make_generator():
    return (n for n in ())


def raise_generator():
    raise ValueError(make_generator())
