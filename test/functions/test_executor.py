"""What our executor does that CPython's cannot show: cloudpickle, the pool's failures, files, kills and Ctrl-C."""

import concurrent.futures as futures
import dataclasses
import gc
import importlib
import os
import pickle
import signal
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from support import commands, functions, pools, pythons, wait_for

from pulsar_like import ConfigurationError, Executor, JobFailed, JobStatus
from pulsar_like.functions import dispatcher, worker
from pulsar_like.functions.results import Results
from pulsar_like.htcondor import ScheddError, SubmitRejected
from pulsar_like.htcondor.schedd.helper import HelperClient
from pulsar_like.managers import LocalManager
from pulsar_like.sandbox import Sandbox
from pulsar_like.sandbox.pytest_plugin import unavailable

NO_MACHINE = {"requirements": "false"}


def workspaces(home):
    return list(home.glob("functions/executor-*"))


def module_in(directory, name, monkeypatch):
    directory.mkdir(exist_ok=True)
    (directory / f"{name}.py").write_text("def double(x):\n    return 2 * x\n")
    monkeypatch.syspath_prepend(directory)
    monkeypatch.delitem(sys.modules, name, raising=False)
    return importlib.import_module(name)


def test_closures_and_awkward_exceptions(executor):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    class NeedsTwo(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")
            self.a = a

    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    class Impostor(Exception):
        def __reduce__(self):
            return str, ()

    def throw(make):
        raise make()

    def leave_a_thread_and_close_stdout():
        threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
        sys.stdout.close()
        os.close(1)
        return "back"

    step = 3
    closure, untidy = executor.submit(lambda x: x + step, 1), executor.submit(leave_a_thread_and_close_stdout)
    needs_two, frozen = executor.submit(throw, lambda: NeedsTwo(1, 2)), executor.submit(throw, lambda: Frozen(4))
    missing = executor.submit(open, "absent")
    cases = {
        executor.submit(id, threading.Lock()): (pickle.PicklingError, "its arguments cannot be pickled.*lock"),
        executor.submit(threading.Lock): (pickle.PicklingError, "value, a lock, cannot be pickled"),
        executor.submit(functions.raise_generator): (pickle.PicklingError, "raised ValueError.*cannot be pickled"),
        executor.submit(throw, Impostor): (pickle.UnpicklingError, "exception cannot be unpickled here.*str"),
        executor.submit(Unloadable): (pickle.UnpicklingError, "value cannot be unpickled here.*not a number"),
        executor.submit(id, Unloadable()): (pickle.UnpicklingError, "cannot be unpickled by the job.*not a number"),
    }
    assert (closure.result(), untidy.result()) == (4, "back")
    error = needs_two.exception()
    assert (type(error), str(error), error.a) == (NeedsTwo, "1 and 2", 1)
    assert isinstance(frozen.exception(), Frozen) and frozen.exception().code == 4
    assert isinstance(missing.exception(), FileNotFoundError) and missing.exception().filename == "absent"
    for future, (kind, words) in cases.items():
        with pytest.raises(kind, match=words):
            future.result()


def test_a_worker_that_dies_fails_its_own_future_alone(executor):
    def complain_and_exit():
        os.write(2, b"last \x1b[2Jwords")
        os._exit(5)

    killed, exited = executor.submit(lambda: os.kill(os.getpid(), 9)), executor.submit(complain_and_exit)
    silent, healthy = executor.submit(os._exit, 0), executor.submit(abs, -1)
    assert (killed.exception().failure, killed.exception().status.signal) == ("killed", 9)
    assert (exited.exception().failure, exited.exception().status.exit_code) == ("exit_code", 5)
    assert str(exited.exception()).endswith("last  [2Jwords")
    assert "left no result" in str(silent.exception()) and healthy.result() == 1
    copy = pickle.loads(pickle.dumps(killed.exception()))
    assert (type(copy), copy.status) == (JobFailed, killed.exception().status)


def test_the_time_limit_names_its_setting(config):
    with Executor(config, request_walltime=1) as executor, pytest.raises(JobFailed, match="request_walltime") as caught:
        executor.submit(time.sleep, 600).result()
    assert caught.value.failure == "walltime"


def test_the_pool_ends_jobs_for_memory_and_by_hand(pool, tmp_path):
    # A schedd would otherwise reuse a larger slot that an earlier job has left.
    exact = "PartitionableSlot =?= true || Memory < 2 * RequestMemory"
    waiting = 'JobBatchName =?= "w"'
    with Executor(request_memory=128, requirements=exact) as small, Executor(batch_name="w", **NO_MACHINE) as idle:
        greedy, removed = small.submit(lambda: (b"x" * 300_000_000, time.sleep(600))), idle.submit(abs, 1)
        wait_for(lambda: pools.queue(pool, waiting) and not pools.closed(pool))
        pool.run("condor_rm", "-reason", "making room", "-constraint", waiting)
    assert greedy.exception().failure == "memory" and "Raise request_memory" in str(greedy.exception())
    assert removed.exception().failure == "removed" and "making room" in str(removed.exception())
    pools.assert_empty(pool)


def test_another_python_version_is_named(tmp_path):
    python = pythons.environment("3.7", tmp_path)
    with Executor(type="local", python=python) as executor, pytest.raises(JobFailed) as caught:
        executor.submit(abs, 1).result()
    assert f"needs Python 3.{sys.version_info.minor}" in str(caught.value)
    assert f"{python} is Python 3.7" in str(caught.value)


def test_another_environment_has_its_own_packages_and_the_users_modules(tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "other"], check=True)
    [packages] = tmp_path.glob("other/lib/*/site-packages")
    (packages / "pytest.py").write_text("__version__ = 'its own'")
    own = module_in(tmp_path / "code", "own_module", monkeypatch)
    with Executor(type="local", python=tmp_path / "other/bin/python") as executor:
        assert executor.submit(lambda: (pytest.__version__, own.double(1))).result() == ("its own", 2)


def test_a_result_too_large_for_the_callers_memory_fails_its_own_future_alone():
    script = """
import resource, pulsar_like
def large():
    resource.setrlimit(resource.RLIMIT_DATA, (-1, -1))
    return bytes(150_000_000)
with pulsar_like.Executor(type="local", num_concurrent_jobs=1) as executor:
    executor.submit(abs, 1).result()
    used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + 100_000_000, -1))
    print(type(executor.submit(large).exception()).__name__, executor.submit(abs, -1).result())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "MemoryError 1\n"


def test_a_result_that_is_cut_or_changed_anywhere_is_no_value(tmp_path):
    inner = worker.result(worker.VALUE, data=pickle.dumps("another value"))
    whole = worker.result(worker.VALUE, data=pickle.dumps(inner))

    def read(data):
        (tmp_path / "out").write_bytes(data)
        [outcome] = Results(JobStatus("complete", exit_code=0), tmp_path / "out", tmp_path / "err", 1)
        return outcome.value, outcome.error

    assert read(b"a site's banner\n" + whole + b"and its farewell\n") == (inner, None)
    for end in range(len(whole)):
        assert read(whole[:end])[1].failure == "files"
    for at in range(len(worker.RESULT), len(whole)):
        assert "damaged" in str(read(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])[1])


def test_files_are_private_and_go_with_the_executor(config, home, tmp_path, monkeypatch):
    def modes():
        beside = Path(sys.argv[0]).parent
        return [stat.S_IMODE(os.stat(file).st_mode) for file in (beside / Path(sys.argv[1]).name, 1)]

    def noting(status, stdout, **others):
        seen.append(stat.S_IMODE(os.stat(stdout).st_mode))
        return Results(status, stdout, **others)

    seen = []
    monkeypatch.setattr(dispatcher, "Results", noting)
    umask = os.umask(0)
    try:
        with Executor(config) as executor:
            assert executor.submit(modes).result() == [0o600, 0o600] and seen[0] == 0o600
            [directory] = workspaces(home)
            assert stat.S_IMODE(directory.stat().st_mode) == 0o700 and not list(directory.glob("call-*"))
    finally:
        os.umask(umask)
    assert not workspaces(home) and {path.name for path in tmp_path.iterdir()} == {"home"}


def test_calls_share_a_cluster_and_cancelled_ones_leave_the_queue(pool, monkeypatch, caplog):
    monkeypatch.setattr(dispatcher, "IDLE_SECONDS", 0.2)
    # A busy test machine may pause this thread for longer than the real figures, so the batch ends by being full.
    for name in ("_QUIET_SECONDS", "_LONGEST_WAIT_SECONDS", "BATCH_SIZE"):
        monkeypatch.setattr(dispatcher, name, 50)
    with Executor(**NO_MACHINE) as executor:
        submitted = [executor.submit(abs, n) for n in range(50)]
        wait_for(lambda: len(pools.queue(pool)) == 50)
        assert len({ad["ClusterId"] for ad in pools.queue(pool)}) == 1
        wait_for(lambda: "Calls are waiting. No machine can ever match" in caplog.text)
        assert submitted[0].cancel() and futures.wait(submitted[:1], timeout=0).done
        wait_for(lambda: len(pools.queue(pool)) == 49)
        executor.shutdown(cancel_futures=True)
    assert all(future.cancelled() for future in submitted) and not pools.queue(pool)


def test_a_cancelled_call_is_not_made_even_if_its_job_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalManager, "kill", lambda self, job_ids: {})
    with Executor(type="local", num_concurrent_jobs=1) as executor:
        executor.submit(functions.run_until, tmp_path / "started", tmp_path / "finish")
        unwanted, last = executor.submit(functions.touch, tmp_path / "ran"), executor.submit(abs, 1)
        wait_for((tmp_path / "started").exists)
        assert unwanted.cancel()
        (tmp_path / "finish").touch()
    assert last.result() == 1 and not (tmp_path / "ran").exists()


def test_a_refusal_and_an_outage_fail_the_futures(pool, tmp_path):
    (tmp_path / "down.conf").write_text(f"SCHEDD_ADDRESS_FILE = {tmp_path}/absent\nCOLLECTOR_HOST =\n")
    with Executor(requirements="1 +") as refusing, Executor(htcondor_config="down.conf", outage_grace=0.1) as down:
        submitted = [executor.submit(abs, n) for executor in (refusing, down) for n in range(2)]
    assert [future.exception().failure for future in submitted] == ["submit"] * 4


def test_an_outage_in_the_middle_of_a_batch_fails_only_the_calls_that_were_not_sent(pool, monkeypatch):
    submit, sent = HelperClient.submit, []

    def only_one_cluster(client, description, spool):
        if "queue 1" not in description.splitlines():
            raise SubmitRejected("too many jobs")
        if sent:
            raise ScheddError("no answer")
        sent.append(description)
        return submit(client, description, spool)

    monkeypatch.setattr(HelperClient, "submit", only_one_cluster)
    with Executor(outage_grace=0) as executor:
        values = executor.map(abs, [-1, -2], chunksize=1)
        assert next(values) == 1
        with pytest.raises(JobFailed, match="could not be submitted: no answer"):
            next(values)


@pytest.mark.daemons
def test_calls_wait_for_room_in_a_full_queue(caplog):
    with Sandbox(config=["MAX_JOBS_PER_OWNER = 3"]) as pool:
        settings = {"htcondor_config": pool.config_file, "outage_grace": 0.2}
        with Executor(**settings, **NO_MACHINE) as filling, Executor(**settings) as executor:
            in_the_way = [filling.submit(abs, 1) for _ in range(3)]
            wait_for(lambda: len(pools.queue(pool)) == 3)
            values = executor.map(abs, range(5))
            wait_for(lambda: "MAX_JOBS_PER_OWNER" in caplog.text)
            assert all(future.cancel() for future in in_the_way)
            assert list(values) == list(range(5))


@pytest.mark.parametrize("method", ["launch", "status"])
def test_an_unforeseen_error_fails_the_futures_and_closes_the_executor(method, monkeypatch):
    monkeypatch.setattr(LocalManager, method, lambda *_: 1 / 0)
    executor = Executor(type="local")
    with pytest.raises(JobFailed, match="ZeroDivisionError"):
        executor.submit(abs, 1).result(timeout=60)
    executor.shutdown()
    with pytest.raises(RuntimeError):
        executor.submit(abs, 1)


def test_callbacks_may_submit_and_shut_down(tmp_path):
    executor, later = Executor(type="local"), []
    first = executor.submit(functions.run_until, tmp_path / "started", tmp_path / "finish")
    first.add_done_callback(lambda _: (later.append(executor.submit(abs, -1)), executor.shutdown()))
    (tmp_path / "finish").touch()
    assert wait_for(lambda: later)[0].result(timeout=60) == 1
    executor.shutdown()


def test_a_dropped_executor_finishes_its_calls_and_clears_up(home):
    future = Executor(type="local").submit(abs, -1)
    gc.collect()
    assert future.result(timeout=60) == 1
    wait_for(lambda: not workspaces(home))


def test_a_forked_process_is_refused_and_leaves_the_executor_alone():
    script = """
import os, pulsar_like
with pulsar_like.Executor(type="local") as executor:
    future = executor.submit(abs, -1)
    if not (child := os.fork()):
        try:
            executor.submit(abs, 2)
        except RuntimeError as error:
            raise SystemExit(error)
    os.waitpid(child, 0)
    print(future.result())
"""
    out, err = commands.finish(commands.start("-c", script, program=[sys.executable]))
    assert out == "1\n" and "after a fork" in err


def test_a_program_that_reaps_the_executors_children_gets_values_or_the_true_cause():
    script = """
import os, signal, pulsar_like
signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # This does to every child what os.wait() does when it wins the race.
def kill_the_worker():
    os.kill(os.getppid(), 9)
with pulsar_like.Executor(type="local") as executor:
    print(executor.submit(abs, -1).result())
    error = executor.submit(kill_the_worker).exception()
    print(error.failure, error)
"""
    out = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
    assert out.startswith("1\nunknown The job ended, but other code") and "os.wait()" in out


def test_an_earlier_ctrl_c_at_the_prompt_removes_nothing_at_exit():
    lines = "import pulsar_like\nraise KeyboardInterrupt\npulsar_like.Executor(type='local').submit(print, 'made')\n"
    done = subprocess.run([sys.executable, "-i"], input=lines, capture_output=True, text=True, timeout=60)
    assert "made" in done.stdout


@pytest.mark.parametrize(
    "options, words",
    [
        ({"config": 4}, "max_workers=4"),
        ({"max_workers": 0}, "max_workers"),
        ({"initializer": print}, "initializer does not apply"),
        ({"request_walltime": "soon"}, "request_walltime"),
        ({"manager": "gpu"}, "no manager 'gpu'"),
    ],
)
def test_bad_options_are_refused_and_leave_nothing(options, words, home):
    with pytest.raises(ConfigurationError, match=words):
        Executor(**{"type": "local", **options})
    assert not workspaces(home)


def test_settings_beat_the_managers_however_they_are_spelt():
    config = {"managers": {"slow": {"type": "local", "submit_request_walltime": "1h"}, "other": {"type": "scripted"}}}
    with Executor(config, "slow", request_walltime=1) as executor:
        assert executor.submit(time.sleep, 30).exception().failure == "walltime"


def start_script(config, ending):
    """Start a program with one running call and one that has to wait, and return it with the call's process id."""
    script = f"""
import os, time, pulsar_like
def note_and_sleep():
    open("draft", "w").write(str(os.getpid()))
    os.rename("draft", "pid")
    time.sleep(600)
executor = pulsar_like.Executor({config!r}, max_workers=1)
futures = [executor.submit(note_and_sleep), executor.submit(open, "second", "w")]
{ending}
"""
    process = commands.start("-c", script, program=[sys.executable], start_new_session=True)
    wait_for(Path("pid").exists)
    return process, int(Path("pid").read_text())


@pytest.mark.parametrize(
    "config, ending",
    [
        ("local", "with executor: futures[0].result()"),
        ("local", "futures[0].result()"),
        ("local", "with executor: pass"),
        ("local", ""),
        pytest.param("queued_htcondor", "futures[0].result()", marks=pytest.mark.daemons),
    ],
    indirect=["config"],
)
def test_ctrl_c_removes_the_jobs(config, home, ending):
    process, pid = start_script(config, ending)
    os.killpg(process.pid, signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]
    wait_for(lambda: not Path(f"/proc/{pid}").exists(), 30)
    assert not workspaces(home) and not Path("second").exists()


def test_the_next_executor_removes_the_jobs_of_a_killed_one_and_of_no_other(pool, home):
    process, _ = start_script(None, "")
    Executor().shutdown()
    assert [ad["JobStatus"] for ad in pools.queue(pool)] == [2] and len(workspaces(home)) == 1
    process.kill()
    process.communicate()
    Executor(type="local").shutdown()
    pools.assert_empty(pool)
    Executor(type="local").shutdown()
    assert not workspaces(home)


@pytest.mark.daemons
def test_machines_that_share_no_files(tmp_path_factory, tmp_path, monkeypatch):
    """The jobs see neither the caller's directories nor its virtual environment, and have a bare Python on PATH."""
    if subprocess.run("unshare -rm true", shell=True).returncode:
        unavailable("this account cannot make a mount namespace")
    machine = tmp_path_factory.mktemp("machine")
    (machine / "python3").symlink_to(os.path.realpath(sys.executable))
    hidden = [tmp_path, *({sys.prefix} - {sys.base_prefix})]
    mounts = "".join(f"mount -t tmpfs none {path} && " for path in hidden)
    (machine / "wrapper").write_text(
        f"""#!/bin/sh\nPATH={machine}:$PATH exec unshare -rm sh -c '{mounts}exec "$@"' - "$@"\n"""
    )
    (machine / "wrapper").chmod(0o755)
    lines = [
        f"USER_JOB_WRAPPER = {machine}/wrapper",
        "STARTD.FILESYSTEM_DOMAIN = far",
        "STARTER.FILESYSTEM_DOMAIN = far",
    ]
    absent = module_in(tmp_path / "site-packages", "absent_there", monkeypatch)
    sent = module_in(tmp_path, "sent_along", monkeypatch)
    with Sandbox(config=lines) as pool:
        settings = {"htcondor_config": pool.config_file, "query_interval": 0.5}
        with Executor(**settings) as plain, Executor(spool=True, **settings) as spooled:
            both = [
                (
                    executor.submit(lambda: (sys.executable, os.listdir(tmp_path))),
                    executor.submit(sent.double, 21),
                    executor.submit(lambda: 1 / 0),
                    executor.submit(absent.double, 1),
                    executor.submit(Path(f"written-{number}").write_text, "far away"),
                )
                for number, executor in enumerate((plain, spooled))
            ]
    for number, (where, doubled, failing, lacking, _) in enumerate(both):
        assert where.result()[0] != sys.executable and where.result()[1] == []
        assert doubled.result() == 42 and isinstance(failing.exception(), ZeroDivisionError)
        with pytest.raises(ModuleNotFoundError, match="needs the module 'absent_there'.*register_pickle_by_value"):
            lacking.result()
        assert Path(f"written-{number}").read_text() == "far away"
