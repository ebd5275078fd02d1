"""Client.map: values in order, and after a kill only what is missing."""

import contextlib
import os
import pickle
import pty
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from support import commands, wait_for

from pulsar_like import Client, ConfigurationError, JobExists, JobFailed
from pulsar_like.functions.fingerprint import fingerprint

LOCAL = {"manager": {"type": "local"}}


def runs():
    return sorted(Path("runs").read_text().split()) if Path("runs").exists() else []


def test_values_come_in_order_whichever_job_ends_first(config, home):
    def after_the_last(n, power):
        while n == 0 and not os.path.exists("last"):
            time.sleep(0.02)
        if n == 4:
            open("last", "w").close()
        return n**power

    if config == LOCAL:
        config["manager"]["num_concurrent_jobs"] = 2
    with Client(config) as client:
        values = client.map(after_the_last, iter(range(5)), [2] * 9, name="squares", chunksize=2)
        [directory] = home.glob("functions/*")
        assert list(values) == [0, 1, 4, 9, 16] and client.job("squares").counts == {"complete": 3}
        result = Path(client.job("squares").status().subjobs[0].stdout)
        assert [stat.S_IMODE(path.stat().st_mode) for path in (result, result.parent)] == [0o600, 0o700]
        assert not directory.exists() and list(client.map(abs, [])) == []


def test_after_a_kill_the_same_script_runs_only_what_is_missing(config):
    script = f"""
import dataclasses, os, time, pulsar_like

@dataclasses.dataclass
class Fit:
    name: str
    tags: set

def fit(item):
    with open("runs", "a") as file:
        print(item.name, file=file)
    while item.name == "b" and not os.path.exists("finish"):
        time.sleep(0.02)
    return item

items = [Fit(name, set("many words")) for name in "abc"]
with pulsar_like.Client({config!r}) as client:
    print(list(client.map(fit, items, name="fit", max_in_flight=1)) == items)
"""
    first = commands.start("-c", script, program=[sys.executable], env={**os.environ, "PYTHONHASHSEED": "1"})
    wait_for(lambda: runs() == ["a", "b"])
    first.kill()
    first.communicate()
    Path("finish").touch()
    for seed in "23":
        again = commands.start(
            "-c", "\n" + script, program=[sys.executable], env={**os.environ, "PYTHONHASHSEED": seed}
        )
        assert commands.finish(again)[0] == "True\n"
    # A local job ends with its process, while a job in a pool goes on.
    assert runs() == (["a", "b", "b", "c"] if config == LOCAL else ["a", "b", "c"])


def test_an_exception_comes_in_its_place_and_the_next_call_tries_that_item_again():
    def fussy(item):
        with open("runs", "a") as file:
            print(item, file=file)
        if item == 1 and not os.path.exists("mended"):
            raise LookupError(item)
        return item

    with Client(LOCAL) as client:
        values = client.map(fussy, range(3), name="fussy")
        assert next(values) == 0
        with pytest.raises(LookupError) as caught:
            next(values)
        assert "in fussy" in str(caught.value.__cause__)
        assert client.job("fussy").wait().counts == {"failed": 1, "complete": 2}
        Path("mended").touch()
        assert list(client.map(fussy, range(3), name="fussy")) == [0, 1, 2]
    assert runs() == ["0", "1", "1", "2"]


def test_a_job_that_ran_out_of_time_goes_on_with_more():
    def slow(seconds):
        time.sleep(seconds if os.path.exists("go") else 600)

    with Client(LOCAL) as client:
        call = {"name": "slow", "settings": {"request_walltime": 1}}
        with pytest.raises(JobFailed, match="request_walltime"):
            list(client.map(slow, [1.5], **call))
        Path("go").touch()
        client.job("slow").retry(walltime="1h")
        assert list(client.map(slow, [1.5], **call)) == [None]


def test_other_calls_under_the_name_are_refused_until_it_is_forgotten(home):
    with Client(LOCAL) as client:
        assert list(client.map(lambda x: x + 1, [1], name="n")) == [2]
        for function, items in ((lambda x: x + 2, [1]), (lambda x: x + 1, [2]), (lambda x: x + 1, [1, 1])):
            with pytest.raises(JobExists, match="function and the items"):
                client.map(function, items, name="n")
        with pytest.raises(pickle.PicklingError, match="cannot be pickled"):
            client.map(id, [1, threading.Lock()], name="lock")
        with pytest.raises(ConfigurationError, match="Expected a function"):
            client.map([1], abs)
        assert client.names() == ["n"] and not list(home.glob("functions/*"))
        client.job("n").forget()
        with pytest.raises(ZeroDivisionError):
            list(client.map(lambda x: x / 0, [1], name="n"))
        [left] = home.glob("functions/*")
        client.job("n").forget()
        assert list(client.map(abs, [-1])) == [1] and not left.exists()


def test_a_stored_result_that_is_torn_is_no_value():
    with Client(LOCAL) as client:
        assert list(client.map(bytes, [1000], name="torn")) == [bytes(1000)]
        os.truncate(client.job("torn").status().subjobs[0].stdout, 900)
        with pytest.raises(JobFailed, match="cut short"):
            list(client.map(bytes, [1000], name="torn"))


def test_a_terminal_gets_a_bar_and_stdout_stays_the_programs():
    script = f"""
import pulsar_like
with pulsar_like.Client({LOCAL}) as client:
    for value in client.map(abs, [-1, -2], name="[b]"):
        print(value)
"""
    ours, theirs = pty.openpty()
    environment, shown = {**os.environ, "TERM": "xterm"}, b""
    process = subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=theirs, env=environment)
    os.close(theirs)
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while data := terminal.read(4096):
            shown += data
    assert process.communicate()[0] == b"1\n2\n" and b"[b]" in shown and b"2/2" in shown


def defined(source):
    names = {"__name__": "__main__"}
    exec(source, names)
    return fingerprint(names["x"])


def test_a_fingerprint_changes_with_whatever_can_change_a_value():
    sources = [
        *(f"x = {data}" for data in (1, 1.0, True, "'1'", [1], (1,), {1}, {2}, {1: 2}, {1: 3}, "abs", "len")),
        *(f"k = {k}\nx = lambda: [k for _ in 'a']" for k in (1, 2)),
        *(f"x = (lambda k: lambda: k)({k})" for k in (1, 2)),
        *(f"x = lambda k={k}: k" for k in (1, 2)),
        *(f"def g(): return {k}\ndef x(): return g() + x()" for k in (1, 2)),
        *(f"class A:\n def f(self): return {k}\nx = A()" for k in (1, 2)),
        *(f"class A:\n k = {k}\nx = A" for k in (1, 2, [1], [2])),
        *(f"class A: pass\nx = A()\nx.k = {k}\nx.me = x" for k in (1, 2)),
        *(f"import enum\nclass A(enum.Enum):\n B = {k}\nx = lambda: A.B" for k in (1, 2)),
        *(f"import functools\nx = functools.partial(pow, {k})" for k in (1, 2)),
        *(f"import functools\n@functools.wraps(abs)\ndef x(): return {k}" for k in (1, 2)),
        *(f"class S(set): pass\nx = S()\nx.k = {k}" for k in (1, 2)),
    ]
    assert len(set(map(defined, sources))) == len(sources)
    assert list(map(defined, sources)) == [defined("\n\n" + source) for source in sources]
    assert defined("name = 1\nx = lambda item: item.name") == defined("name = 2\nx = lambda item: item.name")
    assert defined("x = ['ab' * 50] * 2") == defined("x = ['ab' * 50, ''.join(['ab'] * 50)]")
