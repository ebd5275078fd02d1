"""Client.map: values in order, and after a kill only what is missing."""

import contextlib
import os
import pickle
import pty
import signal
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from support import commands, pools, releases, wait_for

from pulsar_like import Client, ConfigurationError, JobExists, JobFailed
from pulsar_like.functions import calls, durable_map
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
        assert len(list(home.glob("functions/*"))) == 1
        client.job("n").forget()
        assert not list(home.glob("functions/*")) and not list(home.glob("jobs/*"))


def test_an_item_whose_stored_result_is_torn_runs_again():
    with Client(LOCAL) as client:
        assert list(client.map(bytes, [1000, 1], name="torn")) == [bytes(1000), bytes(1)]
        os.truncate(client.job("torn")[0].stdout, 900)
        assert list(client.map(bytes, [1000, 1], name="torn")) == [bytes(1000), bytes(1)]
        assert [len(result.earlier) for result in client.job("torn")] == [1, 0]


def test_an_exception_or_a_death_in_a_chunk_fails_its_own_item():
    def fussy(item):
        print("item", item)
        if item == 1:
            os._exit(7)
        return {0: "a", 2: "c", 4: "e", 5: "f"}[item]

    with Client(LOCAL) as client:
        values = client.map(fussy, range(2, 6), name="raises", chunksize=6)
        assert next(values) == "c"
        with pytest.raises(KeyError):
            next(values)
        a, died, c, raised, *rest = client.map(fussy, range(6), chunksize=6, return_exceptions=True)
        assert (a, died.status.exit_code, c, type(raised), rest) == ("a", 7, "c", KeyError, ["e", "f"])

    def cli(*arguments):
        return commands.finish(commands.start(*arguments))[0]

    assert "KeyError: 3" in cli("status", "raises") and "KeyError: 3" in cli("logs", "raises", "--stderr")
    assert cli("logs", "raises") == "item 2\nitem 3\nitem 4\nitem 5\n"


def test_after_an_edit_of_a_module_that_it_reaches_a_map_is_refused_or_updated(home):
    def run(update=False):
        script = f"""
import first, unrelated, pulsar_like
with pulsar_like.Client({LOCAL}) as client:
    print(*client.map(first.scale, [1, 2], name="m", update={update}))
"""
        return "".join(commands.start("-Bc", script, program=[sys.executable]).communicate(timeout=60))

    first = "def scale(x):\n    import second\n    print(x, file=open('runs', 'a'))\n    return second.K * x\n"
    for name, text in {"first": first, "second": "K = 2", "unrelated": ""}.items():
        Path(f"{name}.py").write_text(text)
    assert run() == "2 4\n"
    Path("unrelated.py").write_text("K = 1")
    assert run(update=True) == "2 4\n" and runs() == ["1", "2"]
    Path("second.py").write_text("K = 3")
    assert f"{Path('second.py').absolute()} has changed" in run()
    assert run(update=True) == run() == "3 6\n" and runs() == ["1", "1", "2", "2"]
    assert not list(home.glob("functions/*"))


def test_a_large_argument_is_stored_once_and_another_python_is_refused(home, monkeypatch):
    large = os.urandom(2_000_000)
    with Client(LOCAL) as client:
        with pytest.raises(TypeError):
            list(client.map(divmod, [large] * 4, range(4), name="m"))
        client.job("m").wait()
        assert len(large) < sum(path.stat().st_size for path in home.glob("functions/*/*")) < 1.25 * len(large)
        monkeypatch.setattr(durable_map, "PYTHON_VERSION", "3.99")
        with pytest.raises(JobExists, match=f"pickled by Python {calls.PYTHON_VERSION}, and 3.99 cannot"):
            client.map(divmod, [large] * 4, range(4), name="m")


def test_a_map_of_the_last_release_goes_on_and_nothing_runs_twice(tmp_path, home):
    Path("helper.py").write_text("K = 2")
    script = f"""
import os, helper, pulsar_like
def scale(item, large):
    print(item, file=open("runs", "a"))
    assert item < 2 or os.path.exists("mended")
    return helper.K * item
with pulsar_like.Client({LOCAL}) as client:
    try:
        print(*client.map(scale, range(3), [({{1, 2}}, bytes(10**6))] * 3, name="m", chunksize=2))
    except AssertionError:
        print("failed")
"""

    def run(**variables):
        return subprocess.check_output([sys.executable, "-c", script], env={**os.environ, **variables}, text=True)

    assert run(PYTHONPATH=str(releases.checkout("b3841f6", tmp_path / "old"))) == "failed\n"
    Path("mended").touch()
    assert run() == run() == "0 2 4\n" and runs() == ["0", "1", "2", "2"]
    with Client(LOCAL) as client:
        os.truncate(client.job("m")[1].stdout, 30)
    assert run() == "0 2 4\n" and runs() == ["0", "1", "2", "2", "2"] and not list(home.glob("functions/*"))


def test_many_short_calls_are_told_a_chunksize(caplog):
    with Client(LOCAL) as client:
        assert next(client.map(abs, range(40), max_in_flight=1, name="short")) == 0
        client.job("short").cancel()
    assert "chunksize=20" in caplog.text


def test_ctrl_c_says_how_to_go_on_or_cancel(pool):
    script = """
import pulsar_like.functions.durable_map
pulsar_like.functions.durable_map.IDLE_SECONDS = 0.2
with pulsar_like.Client() as client:
    list(client.map(abs, [1, 2], name="my map", settings={"requirements": "false"}))
"""
    process = commands.start("-c", script, program=[sys.executable])
    wait_for(lambda: len(pools.queue(pool)) == 2 and not pools.closed(pool))
    assert any("Calls are waiting" in line for line in process.stderr)
    process.send_signal(signal.SIGINT)
    errors = process.communicate(timeout=60)[1]
    assert "the same call with name='my map'" in errors and "pulsar-like cancel 'my map'" in errors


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
        *(f"import functools\n@functools.cache\ndef x(): return x() + {k}" for k in (1, 2)),
        *(f"x = [{k}]\nfor _ in range(40): x = [x, x]" for k in (1, 2)),
        *(f"x = frozenset([{k}])\nfor _ in range(40): x = frozenset([(x, 1), (x, 2)])" for k in (1, 2)),
        *(f"class S(set): pass\nx = S()\nx.k = {k}" for k in (1, 2)),
    ]
    assert len(set(map(defined, sources))) == len(sources)
    assert list(map(defined, sources)) == [defined("\n\n" + source) for source in sources]
    assert defined("name = 1\nx = lambda item: item.name") == defined("name = 2\nx = lambda item: item.name")
    assert defined("x = ['ab' * 50] * 2") == defined("x = ['ab' * 50, ''.join(['ab'] * 50)]")
