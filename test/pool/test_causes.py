"""The reported cause is the true one, whether it comes from the log, from the ad alone or from a local process.

One pool runs all the jobs at once, and each test then looks at its own.
"""

import contextlib
import sys
import time

import pytest
from support import pools, wait_for
from support.driving import manager_of

from pulsar_like import JobSpec
from pulsar_like.htcondor import Destination
from pulsar_like.htcondor.embed import procs
from pulsar_like.sandbox import Sandbox, SandboxError
from pulsar_like.sandbox.pytest_plugin import unavailable

pytestmark = pytest.mark.core


def transform(name, action):
    return f"JOB_TRANSFORM_{name} @=end\nREQUIREMENTS {name} =?= true\n{action}\n@end"


SITE = (
    "NUM_CPUS = 24",
    "JOB_TRANSFORM_NAMES = LessMemory LessDisk LessTime FarAway",
    transform("LessMemory", "SET RequestMemory 32"),
    transform("LessDisk", "SET RequestDisk 2048"),
    transform("LessTime", "SET AllowedJobDuration 2"),
    transform("FarAway", 'SET FileSystemDomain "far.example.org"'),
    "use POLICY : WANT_HOLD_IF(DISK_EXCEEDED, 104, disk usage exceeded request_disk)",
    "DISK_EXCEEDED = (LessDisk =?= true && DiskUsage > RequestDisk)",
    "SYSTEM_PERIODIC_HOLD = HoldFailures =?= true && ExitCode =?= 7",
    "SYSTEM_PERIODIC_REMOVE = TimeLimited =?= true && JobStatus == 2 && time() - EnteredCurrentStatus > 2",
    'SYSTEM_PERIODIC_REMOVE_REASON = "Job removed by SYSTEM_PERIODIC_REMOVE due to wall time exceeded allowed max"',
)
HOG = f"exec {sys.executable} -c 'import time; kept = b\"x\" * 150_000_000; time.sleep(100)'"
#: The limit counts from the match, and these jobs have to print before it while the pool starts two dozen at once.
LIMITED = {"allowed_job_duration": 15}
MISSING = {"outputs": ["never-made"]}
IN_SCRATCH = {"should_transfer_files": "YES"}
#: The pool's one machine shares the directory, so a job that did not ask to travel would be kept on such machines.
FAR_AWAY = {"+FarAway": True, "should_transfer_files": "IF_NEEDED"}
STREAMED = {"stream_output": True, "stream_error": True}
SECOND_RUN_HELD = "NumJobStarts > 1 && JobStatus == 2 && time() - EnteredCurrentStatus > 2"

#: For each case: the script, its fields, its settings, the (failure, exit code, signal), and words of the message.
CASES = {
    "crash_and_no_output": ("echo why >&2; exit 3", MISSING, {}, ("exit_code", 3, None), ["code 3", "never-made"]),
    "signal_and_no_output": ("kill -11 $$", MISSING, {}, ("killed", None, 11), ["SIGSEGV", "never-made"]),
    "no_output": ("true", MISSING, {}, ("files", None, None), ["never-made"]),
    "on_exit_hold": (
        "echo why >&2; exit 7",
        {},
        {"on_exit_hold": "ExitCode != 0"},
        ("exit_code", 7, None),
        ["OnExitHold"],
    ),
    "site_holds_failures": ("exit 7", {}, {"+HoldFailures": True, "hold_grace": 0}, ("exit_code", 7, None), ["SYSTEM"]),
    "earlier_exit_code": (
        "test -e {here}/ran && exec sleep 100; touch {here}/ran; exit 5",
        {},
        {"max_retries": 1, "periodic_hold": SECOND_RUN_HELD, "hold_grace": 0},
        ("hold", None, None),
        ["PeriodicHold"],
    ),
    "success_code": ("exit 4", {}, {"success_exit_code": 4}, (None, 4, None), []),
    "not_success_code": ("true", {}, {"success_exit_code": 4, "max_retries": 1}, ("exit_code", 0, None), ["is 4"]),
    "success_code_and_no_output": ("exit 4", MISSING, {"success_exit_code": 4}, ("files", None, None), ["never-made"]),
    "retry_until": ("exit 7", {}, {"retry_until": 7, "max_retries": 3}, ("exit_code", 7, None), []),
    "less_memory": (
        HOG,
        {},
        {"request_memory": "2G", "+LessMemory": True},
        ("memory", None, None),
        ["limit of 32 MiB, which the machine raised to 128 MiB"],
    ),
    "less_disk": (
        "head -c 9000000 /dev/zero > big; exec sleep 100",
        {},
        {"request_disk": "1G", "+LessDisk": True, **IN_SCRATCH},
        ("disk", None, None),
        ["limit of 2 MiB"],
    ),
    "less_time": (
        "exec sleep 100",
        {},
        {"allowed_job_duration": "1h", "+LessTime": True},
        ("walltime", None, None),
        ["limit of 2s"],
    ),
    "removed_for_time": ("exec sleep 100", {}, {"+TimeLimited": True}, ("walltime", None, None), ["the pool allows"]),
}
LOCAL = ("crash_and_no_output", "signal_and_no_output", "no_output", *(name for name in CASES if "success" in name))
#: These need no second opinion from a spooled job.
NOTES = {
    "far": ("mkdir o; echo 1 > o/r", {}, FAR_AWAY),
    "far_unlaunched": ("mkdir o; echo 1 > o/r", {}, {**FAR_AWAY, "preserve_relative_paths": False}),
    "far_with_files": ("mkdir o; echo 1 > o/r", {"outputs": ["o/r"]}, {"+FarAway": True}),
    "near": ("true", {}, {}),
    "stopped": ("echo progress; exec sleep 100", {}, {**LIMITED, **IN_SCRATCH}),
    "stopped_streaming": ("echo progress; exec sleep 100", {}, {**LIMITED, **IN_SCRATCH, **STREAMED}),
    "stopped_in_place": ("echo progress; exec sleep 100", {}, LIMITED),
}
ROUTES = {
    "log": ("queued_htcondor", {}, {**CASES, **NOTES}),
    "tools": ("queued_condor", {}, {name: CASES[name] for name in ("crash_and_no_output", "on_exit_hold")}),
    "spool": ("queued_htcondor", {"spool": True}, CASES),
    "local": ("local", {}, {name: CASES[name] for name in LOCAL}),
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("causes")


@pytest.fixture(scope="module")
def ended(directory):
    """By route and case, the final status. The route "ad" is a proc of a whole cluster, as KBase's resolver sees it."""
    try:
        pool = Sandbox(config=SITE).start()
    except SandboxError as error:
        unavailable(f"no HTCondor pool: {error}")
    with pool, pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        pools.await_machine(pool)  # How a job that names no files is sent depends on the machines that are known.
        for name, value in pool.environ.items():
            patch.setenv(name, value)
        managers = {}
        for route, (kind, settings, cases) in ROUTES.items():
            managers[route] = stack.enter_context(manager_of(kind, directory / route / "state", **settings))
            managers[route].launch({name: spec(directory / route / name, *case[:3]) for name, case in cases.items()})

        def statuses():
            return {route: manager.status(ROUTES[route][2]) for route, manager in managers.items()}

        def live():
            return {(route, name): s for route, of in statuses().items() for name, s in of.items() if not s.final}

        try:
            wait_for(lambda: not live(), 150, "the jobs to end")
        finally:
            assert not live(), pool.run("condor_q", "-better-analyze")
        found = statuses()
        pools.assert_empty(pool)
        ads = {f"{ad['ClusterId']}.{ad['ProcId']}": ad for ad in pools.history(pool, "true", *procs._ATTRIBUTES)}
    of_log = {name: procs.Proc(ads[status.external_id], False) for name, status in found["log"].items()}
    return {**found, "ad": {name: proc.outcome(Destination(), time.time()) for name, proc in of_log.items()}}


def spec(here, script, fields, settings):
    here.mkdir(parents=True)
    command = ["sh", "-c", script.replace("{here}", str(here))]
    return JobSpec(command, cwd=str(here), stdout="out", stderr="err", settings=settings, **fields)


@pytest.mark.parametrize(
    "route, name",
    [(route, name) for route in (*ROUTES, "ad") for name in CASES if route == "ad" or name in ROUTES[route][2]],
)
def test_the_cause(ended, route, name):
    status, (*_, cause, words) = ended[route][name], CASES[name]
    # The ad is read after our own removal, and a removal takes the place of a hold that has no named cause.
    expected = ("removed", None, None) if (route, cause[0]) == ("ad", "hold") else cause
    assert (status.failure, status.exit_code, status.signal) == expected, status
    assert status.state == ("failed" if cause[0] else "complete")
    assert all(word in status.message for word in words), status


@pytest.mark.parametrize("route", ["log", "spool"])
def test_a_request_that_the_pool_lowered_is_not_to_be_raised(ended, route):
    for name, asked in (("less_memory", "2 GiB"), ("less_disk", "1 GiB"), ("less_time", "1h")):
        assert f"from {asked}" in ended[route][name].message and "Raise" not in ended[route][name].message


@pytest.mark.parametrize("route", ["log", "spool", "ad"])
def test_usage_has_the_peak_disk_use_and_the_size_of_the_slot(ended, route):
    assert ended[route]["less_disk"].usage.peak_disk_mib == 9
    assert ended[route]["less_memory"].usage.allocated_memory_mib == 128


@pytest.mark.parametrize("route", ["log", "ad"])
def test_only_a_job_without_the_launcher_drops_subdirectories_and_is_told_so(ended, directory, route):
    assert {ended[route][name].state for name in NOTES if "stopped" not in name} == {"complete"}
    assert "were dropped" in ended[route]["far_unlaunched"].message
    kept = {name for name in NOTES if (directory / "log" / name / "o/r").exists()}
    assert kept == {"far", "far_with_files"}
    assert ended["log"]["far"].message == ended[route]["far_with_files"].message == ended[route]["near"].message == ""


@pytest.mark.parametrize("route", ["log", "ad"])
@pytest.mark.parametrize("name, lost", [("stopped", True), ("stopped_streaming", False), ("stopped_in_place", False)])
def test_a_stopped_job_has_its_output_or_word_that_it_is_lost(ended, directory, route, name, lost):
    status, out = ended[route][name], directory / "log" / name / "out"
    assert status.failure == "walltime"
    assert ("stream_output" in status.message) == lost == (not out.exists() or not out.read_text())


@pytest.mark.parametrize("route", ["log", "spool"])
@pytest.mark.parametrize("name", ["crash_and_no_output", "on_exit_hold"])
def test_the_output_of_a_program_that_ended_is_not_lost(ended, directory, route, name):
    assert "lost" not in ended[route][name].message and (directory / route / name / "err").read_text() == "why\n"
