"""The chunks that Executor.map picks, and the arguments that calls share."""

import functools
import gc
import os
import time
from pathlib import Path

import pytest
from support import functions, wait_for

from pulsar_like import Executor, JobFailed
from pulsar_like.functions.chunks import Chunking
from pulsar_like.htcondor import Attempt


def chunking(calls, seconds, walltime=0):
    made = Chunking(calls, walltime)
    made.measured(seconds)
    return made


def test_a_chunk_grows_with_the_work_and_stays_well_within_the_walltime():
    assert chunking(2000, []).size == chunking(10**6, [20]).size == 1
    assert 100 <= chunking(2000, [0.01]).size < chunking(10**6, [0.01]).size <= 3000
    for walltime in (1, 10, 600):
        limited = chunking(10**6, [0.01], walltime)
        assert limited.size * 0.01 < limited.limits["total_seconds"] == walltime / 10
    slowing = chunking(2000, [0.01])
    slowing.measured([20])
    assert slowing.size == 1 and chunking(16, []).most_jobs >= 16


def note(n):
    with open("runs", "a") as file:
        print(n, os.getppid(), file=file)


def runs():
    """The item and the job of each call that was made."""
    return [tuple(map(int, line.split())) for line in Path("runs").read_text().splitlines()]


def by_value(function):
    """A copy that a job need not import this module for."""
    return type(function)(function.__code__, {"os": os, "__builtins__": __builtins__})


def test_short_calls_share_jobs_and_a_death_or_an_exception_fails_its_own_item(config, monkeypatch):
    monkeypatch.setattr("pulsar_like.functions.dispatcher.SLOW_JOB_SECONDS", 600)  # A slow start is no slow call.
    record = by_value(note)

    def call(n):
        record(n)
        if n == 150:
            os.kill(os.getpid(), 9)
        return 1 / (n - 151)

    with Executor(config) as executor:
        values = executor.map(call, range(300))
    assert sorted(n for n, _ in runs()) == list(range(300)) and len({job for _, job in runs()}) < 30
    assert [next(values) for _ in range(150)] == [1 / (n - 151) for n in range(150)]
    with pytest.raises(JobFailed, match="signal 9"):
        next(values)


def test_long_calls_get_a_job_each_before_any_has_ended(tmp_path):
    with Executor(type="local", num_concurrent_jobs=6) as executor:
        values = executor.map(functions.run_until, [f"started-{n}" for n in range(30)], ["finish"] * 30)
        try:
            wait_for(lambda: len(list(tmp_path.glob("started-*"))) == 6)
        finally:
            Path("finish").touch()
    assert list(values) == ["finished"] * 30


def test_a_chunk_of_calls_that_turn_out_slow_hands_the_rest_back():
    record = by_value(note)

    def call(n):
        record(n)
        time.sleep(1.1 if n >= 37 else 0)
        return n

    with Executor(type="local", request_walltime=10) as executor:
        assert list(executor.map(call, range(40))) == list(range(40))
    assert sorted(n for n, _ in runs()) == list(range(40)) and len({job for n, job in runs() if n >= 37}) == 3


def test_the_time_limit_of_a_chunk_spares_the_calls_that_had_ended(config):
    with Executor(config, request_walltime=12) as executor:
        values = executor.map(time.sleep, [0, 600, 0], chunksize=3)
    assert next(values) is None
    with pytest.raises(JobFailed, match="request_walltime"):
        next(values)


@pytest.mark.parametrize("make", [os.urandom, lambda size: {n: str(n) for n in range(size // 11)}])
def test_a_large_argument_is_stored_once_and_goes_with_its_last_call(make, home):
    def stored():
        return sum(path.stat().st_size for path in home.glob("functions/*/*") if "worker" not in path.name)

    large = make(2_000_000)
    with Executor(type="local", num_concurrent_jobs=1) as executor:
        executor.submit(functions.run_until, "started", "finish")
        try:
            futures = [executor.submit(lambda n, data: len(data), str(n), data=large) for n in range(2)]
            futures.append(executor.submit(functools.partial(len, large)))
            values = executor.map(lambda pair: len(pair[1]), ((n, large) for n in range(2)))
            wait_for(lambda: len(list(home.glob("functions/*/call-?"))) == 6)
            assert 1_900_000 < stored() < 3_000_000
        finally:
            Path("finish").touch()
        assert [*(future.result() for future in futures), *values] == [len(large)] * 5
        wait_for(lambda: stored() < 10_000)


def test_a_shared_argument_is_pickled_once_for_a_map_and_as_it_is_at_each_submit():
    class Counted:
        times = 0

        def __reduce__(self):
            Counted.times += 1
            return int, ()

    large = [bytearray(1_000_000), *range(20), Counted()]
    with Executor(type="local") as executor:
        values = executor.map(len, [large] * 100)
        assert Counted.times == 1 and list(values) == [22] * 100
        before = executor.submit(lambda data: data[0][-1], large)
        large[0][-1] = 7
        assert (before.result(), executor.submit(lambda data: data[0][-1], large).result()) == (0, 7)


def test_an_item_that_its_generator_changes_later_is_sent_as_it_was():
    def refilled(buffer):
        for buffer[0] in range(3):
            yield buffer

    with Executor(type="local") as executor:
        assert list(executor.map(max, refilled(bytearray(100_000)))) == [0, 1, 2]


def test_an_executor_keeps_no_record_of_the_jobs_that_have_ended(config):
    def records():
        gc.collect()
        return [each for each in gc.get_objects() if isinstance(each, Attempt) and each.job_id.startswith("call-")]

    others = len(records())
    with Executor(config) as executor:
        assert list(executor.map(abs, [-1, -2])) == [1, 2]
        wait_for(lambda: len(records()) <= others)
