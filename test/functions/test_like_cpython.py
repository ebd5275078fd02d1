"""One suite over CPython's ProcessPoolExecutor, which is the oracle, and over ours on `local` and on a real pool."""

import asyncio
import concurrent.futures as futures
import functools
import json
import multiprocessing
import operator
import os
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import dask
import pytest
from support import functions, scripts, wait_for

from pulsar_like import Executor, JobFailed

CPYTHON = "ProcessPoolExecutor"


@pytest.fixture(params=[CPYTHON, "local", pytest.param("queued_htcondor", marks=pytest.mark.daemons)])
def kind(request):
    if request.param == "queued_htcondor":
        request.getfixturevalue("pool")
    return request.param


@pytest.fixture
def new(kind, tmp_path):
    made = []

    def new(max_workers=8):
        if kind == CPYTHON:
            made.append(futures.ProcessPoolExecutor(min(max_workers, 2), multiprocessing.get_context("spawn")))
        else:
            slots = {"num_concurrent_jobs": 2} if kind == "local" else {}
            made.append(Executor(type=kind, max_workers=max_workers, **slots))
        return made[-1]

    yield new
    (tmp_path / "finish").touch()
    for executor in made:
        executor.shutdown(cancel_futures=True)


def block(executor, tmp_path):
    """Submit a call that runs until the file `finish` exists, and return once it is running."""
    future = executor.submit(functions.run_until, tmp_path / "started", tmp_path / "finish")
    wait_for((tmp_path / "started").exists)
    wait_for(future.running)
    return future


def test_values_and_exceptions(new, tmp_path):
    executor = new()
    assert isinstance(executor, futures.Executor)
    Path("beside.txt").write_text("here")
    blob = os.urandom(3_000_000)
    good = {
        executor.submit(pow, 2, 8): 256,
        executor.submit(dict, fn=1, self=2): {"fn": 1, "self": 2},
        executor.submit(functions.touch, "relative"): None,
        executor.submit(Path("beside.txt").read_text): "here",
        executor.submit(bytes, blob): blob,
    }
    returned = executor.submit(ValueError, "a value")
    refused, exited = executor.submit(functions.refuse, 7), executor.submit(sys.exit, 3)
    unpicklable = [
        executor.submit(id, threading.Lock()),
        executor.submit(functions.make_generator),
        executor.submit(functions.raise_generator),
    ]
    assert all(type(future).__mro__.count(futures.Future) for future in good)
    assert [future.result() for future in good] == list(good.values())
    assert (tmp_path / "relative").exists()
    assert returned.result().args == ("a value",)

    with pytest.raises(functions.Refusal) as caught:
        refused.result()
    assert caught.value is refused.exception()
    assert (caught.value.args, caught.value.detail) == (("no", 7), {"code": 7})
    assert "in refuse\n    raise error" in "".join(traceback.format_exception(caught.value.__cause__))
    assert isinstance(exited.exception(), SystemExit) and exited.exception().code == 3
    for future in unpicklable:
        assert "cannot pickle" in str(future.exception())


def test_map(new):
    executor = new()
    plain, chunked = executor.map(pow, [2, 3, 4], [3, 2]), executor.map(abs, range(-7, 0), chunksize=3)
    failing = executor.map(operator.truediv, [1, 1, 1], [1, 0, 2])
    assert (list(plain), list(chunked), list(executor.map(abs, []))) == ([8, 9], [7, 6, 5, 4, 3, 2, 1], [])
    assert next(failing) == 1
    with pytest.raises(ZeroDivisionError):
        next(failing)
    with pytest.raises(ValueError):
        executor.map(abs, [1], chunksize=0)


def test_waiting_timeouts_and_callbacks(new, tmp_path):
    executor, called = new(), []
    slow, quick, failing = block(executor, tmp_path), executor.submit(abs, -1), executor.submit(functions.refuse, 1)
    quick.add_done_callback(lambda _: 1 / 0)
    quick.add_done_callback(called.append)
    assert failing in futures.wait([slow, failing], return_when=futures.FIRST_EXCEPTION).done
    assert futures.wait([slow, quick], return_when=futures.FIRST_COMPLETED) == ({quick}, {slow})
    with pytest.raises(futures.TimeoutError):
        slow.result(timeout=0.01)
    with pytest.raises(futures.TimeoutError):
        next(executor.map(functions.run_until, ["other"], [tmp_path / "finish"], timeout=0.01))
    completed = futures.as_completed([slow, quick, failing])
    assert {next(completed), next(completed)} == {quick, failing}
    (tmp_path / "finish").touch()
    assert list(completed) == [slow] and slow.result() == "finished" and not slow.running()
    assert wait_for(lambda: called) == [quick]


def test_cancel_and_shutdown(new, tmp_path):
    executor = new(max_workers=1)
    running = block(executor, tmp_path)
    # CPython hands two more calls to its workers' queue, from where they cannot be cancelled.
    waiting = [executor.submit(functions.touch, tmp_path / f"ran-{n}") for n in range(6)]
    assert not running.cancel()
    assert waiting[-1].cancel() and waiting[-1].cancel() and waiting[-1].cancelled() and waiting[-1].done()
    with pytest.raises(futures.CancelledError):
        waiting[-1].result()
    executor.shutdown(wait=False, cancel_futures=True)
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)
    wait_for(lambda: all(future.cancelled() for future in waiting[2:]))
    assert not running.done()
    (tmp_path / "finish").touch()
    assert running.result() == "finished" and not running.cancel()
    executor.shutdown()
    assert not any((tmp_path / f"ran-{n}").exists() for n in range(2, 6))


def test_leaving_the_block_waits_for_every_call_even_after_an_exception(new):
    with pytest.raises(KeyError), new(max_workers=2) as executor:
        submitted = [executor.submit(abs, -n) for n in range(3)]
        raise KeyError
    assert [future.result(timeout=0) for future in submitted] == [0, 1, 2]


def test_a_worker_that_dies_fails_its_future(new, kind):
    with pytest.raises(futures.BrokenExecutor if kind == CPYTHON else JobFailed):
        new().submit(os._exit, 0).result()


def test_asyncio_and_dask(new):
    executor = new()

    async def main():
        run = functools.partial(asyncio.get_running_loop().run_in_executor, executor)
        total = dask.delayed(sum)([dask.delayed(operator.mul)(n, n) for n in range(4)])
        computing = asyncio.to_thread(total.compute, scheduler=executor)
        return await asyncio.gather(computing, run(pow, 2, 5), run(functions.refuse, 1), return_exceptions=True)

    total, power, error = asyncio.run(main())
    assert (total, power, type(error)) == (14, 32, functions.Refusal)


def test_a_script_with_modules_threads_caches_and_pools_of_its_own(kind, tmp_path):
    command = scripts.write(tmp_path, None if kind == CPYTHON else {"manager": {"type": kind}})
    assert json.loads(subprocess.check_output(command, timeout=120)) == scripts.EXPECTED


def test_a_script_that_ends_without_shutdown_waits_for_its_calls(kind, tmp_path):
    made = f"concurrent.futures.{CPYTHON}()" if kind == CPYTHON else f"pulsar_like.Executor(type={kind!r})"
    (tmp_path / "script.py").write_text(f"""
import concurrent.futures, dataclasses, sys, pulsar_like

@dataclasses.dataclass
class Point:
    x: int
    def scaled(self):
        return self.x * SCALE

def shifted(point):
    print("out")
    print("err", file=sys.stderr)
    return Point(point.x + SCALE)

SCALE = 1
if __name__ == "__main__":
    executor = {made}
    future = executor.submit(shifted, Point(1))
    SCALE = 10
    future.add_done_callback(lambda done: print(done.result() == Point(2), done.result().scaled()))
""")
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=120)
    assert (done.returncode, sorted(done.stdout.splitlines()), done.stderr) == (0, ["True 20", "out"], "err\n")
