"""The sandbox on real daemons. PULSAR_LIKE_SANDBOX_VERSION picks which."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import pytest

from pulsar_like.sandbox import Sandbox, SandboxError

# Every test needs daemons, so each is skipped where the fixture finds none.
pytestmark = pytest.mark.usefixtures("htcondor_pool")

DAEMONS = ("master", "procd", "collector", "negotiator", "schedd", "startd")
Spawn = Callable[..., "subprocess.Popen[str]"]


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while True:
        with suppress(SandboxError, FileNotFoundError):
            if condition():
                return
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


def stat(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def alive(pids: list[int]) -> list[int]:
    found = []
    for pid in pids:
        with suppress(OSError):
            found += [pid] if stat(pid)[0] != "Z" else []
    return found


def keeper_of(pool: Sandbox) -> int:
    return int(stat(pool.pid("master"))[1])


def pids_of(pool: Sandbox) -> list[int]:
    until(lambda: all(map(pool.pid, DAEMONS)))  # A start waits only for the schedd.
    return [keeper_of(pool), *map(pool.pid, DAEMONS)]


def submit(pool: Sandbox, directory: Path, script: str) -> None:
    (directory / "job.sh").write_text(f"#!/bin/sh\n{script}\n")
    (directory / "job.sh").chmod(0o755)
    (directory / "job.sub").write_text(
        f"executable = {directory}/job.sh\ninitialdir = {directory}\nshould_transfer_files = NO\nlog = job.log\nqueue\n"
    )
    pool.run("condor_submit", directory / "job.sub")


def start_stubborn_job(pool: Sandbox, directory: Path) -> list[int]:
    """A job that ignores SIGTERM, with a child that has left its session, its parent and its environment."""
    submit(pool, directory, "trap '' TERM\n(env -i setsid sleep 600 & echo $$ $! >new)\nmv new pids\nexec sleep 600")
    until((directory / "pids").exists)
    return [*map(int, (directory / "pids").read_text().split()), pool.pid("shadow"), pool.pid("starter")]


@pytest.fixture
def pool(tmp_path: Path) -> Iterator[Sandbox]:
    """Not started yet."""
    sandbox = Sandbox(tmp_path / "pool")
    yield sandbox
    sandbox.stop()


@pytest.fixture
def spawn() -> Iterator[Spawn]:
    """Runs Python code in another process, with Sandbox imported."""
    children = []

    def run(code: str, env: dict[str, str] | None = None) -> "subprocess.Popen[str]":
        argv = [sys.executable, "-c", f"from pulsar_like.sandbox import Sandbox\n{code}"]
        children.append(subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env))
        return children[-1]

    yield run
    for child in children:
        with child:
            child.kill()


def test_a_job_runs_as_the_owner(htcondor_pool: Sandbox, tmp_path: Path) -> None:
    submit(htcondor_pool, tmp_path, "touch made")
    until(lambda: "return value 0" in (tmp_path / "job.log").read_text())
    assert (tmp_path / "made").stat().st_uid == os.getuid()


def test_environ_leads_clients_to_the_tools(htcondor_pool: Sandbox) -> None:
    tools = subprocess.check_output(["condor_config_val", "BIN"], env=htcondor_pool.environ, text=True).strip()
    assert shutil.which("condor_submit", path=htcondor_pool.environ["PATH"]) == f"{tools}/condor_submit"


def test_a_failing_tool_raises_with_its_message(htcondor_pool: Sandbox) -> None:
    with pytest.raises(SandboxError, match="Not defined: NO_SUCH_SETTING"):
        htcondor_pool.run("condor_config_val", "NO_SUCH_SETTING")
    with pytest.raises(SandboxError, match="cannot run condor_nothing"):
        htcondor_pool.run("condor_nothing")


def test_every_socket_is_on_loopback(htcondor_pool: Sandbox) -> None:
    descriptors = set()
    for pid in pids_of(htcondor_pool):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                descriptors.add(os.readlink(link))
    tables = [table for name in ("tcp*", "udp*") for table in Path("/proc/net").glob(name)]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    assert {row[1].split(":")[0] for row in rows if f"socket:[{row[9]}]" in descriptors} == {"0100007F"}


def test_a_second_start_is_refused_and_harms_nothing(htcondor_pool: Sandbox) -> None:
    before = pids_of(htcondor_pool)
    with pytest.raises(SandboxError, match="already running"):
        Sandbox(htcondor_pool.directory).start()
    assert pids_of(htcondor_pool) == before


def test_extra_lines_apply_and_the_callers_overrides_do_not(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("_CONDOR_NUM_CPUS", "5")
    with Sandbox(config=["NUM_CPUS = 3"]) as pool:
        assert pool.run("condor_config_val", "-schedd", "NUM_CPUS").strip() == "3"
    assert not pool.directory.exists()


def test_a_killed_schedd_comes_back(pool: Sandbox) -> None:
    pool.start()
    killed = pool.pid("schedd")
    os.kill(killed, signal.SIGKILL)
    until(lambda: pool.pid("schedd") != killed and pool.run("condor_q"))
    assert alive([killed]) == []


def test_stop_ends_frozen_daemons_and_stubborn_jobs(pool: Sandbox, tmp_path: Path) -> None:
    with pool:
        pids = pids_of(pool) + start_stubborn_job(pool, tmp_path)
        for daemon in ("master", "procd", "schedd", "starter"):
            os.kill(pool.pid(daemon), signal.SIGSTOP)
    assert alive(pids) == []
    with pytest.raises(SandboxError, match="no schedd is running"):
        pool.pid("schedd")


def test_a_job_that_was_running_runs_again_after_a_restart(pool: Sandbox, tmp_path: Path) -> None:
    with pool:
        submit(pool, tmp_path, "test -e started && exit 7\ntouch started\nexec sleep 600")
        until((tmp_path / "started").exists)
    with pool:
        until(lambda: "Job terminated" in (tmp_path / "job.log").read_text())
    assert "return value 7" in (tmp_path / "job.log").read_text()


def test_the_pool_ends_when_its_owner_is_killed(spawn: Spawn, tmp_path: Path) -> None:
    owner = spawn("with Sandbox() as pool: print(pool.directory, flush=True); input()")
    assert owner.stdout
    pool = Sandbox(owner.stdout.readline().strip())
    pids = pids_of(pool) + start_stubborn_job(pool, tmp_path)
    owner.kill()
    until(lambda: not alive(pids))
    assert not pool.directory.exists()


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_an_interrupted_start_leaves_nothing(spawn: Spawn, pool: Sandbox, interruption: int) -> None:
    never_ready = ["DAEMON_LIST = MASTER COLLECTOR"]
    owner = spawn(f"Sandbox({str(pool.directory)!r}, config={never_ready}).start(detach=True)")
    until(lambda: pool.pid("collector"))
    pids = [keeper_of(pool), pool.pid("master"), pool.pid("collector")]
    owner.send_signal(interruption)
    assert owner.wait() == -interruption
    until(lambda: not alive(pids))


def test_a_failed_start_says_why_and_leaves_nothing() -> None:
    pool = Sandbox(config=["this is no setting"])
    with pytest.raises(SandboxError, match="(?s)did not start.*Configuration Error"):
        pool.start()
    assert not pool.directory.exists()


def test_a_detached_pool_outlives_its_starter_until_stopped(spawn: Spawn, pool: Sandbox, tmp_path: Path) -> None:
    starter = spawn(f"Sandbox({str(pool.directory)!r}).start(detach=True)")
    starter.communicate()  # would hang if the pool had kept the pipe
    submit(pool, tmp_path, "touch made")
    until((tmp_path / "made").exists)
    pids = pids_of(pool)
    pool.stop()
    assert alive(pids) == []
    assert pool.config_file.exists()


def test_deleting_the_directory_ends_the_pool(pool: Sandbox) -> None:
    pids = pids_of(pool.start(detach=True))
    shutil.rmtree(pool.directory, ignore_errors=True)
    until(lambda: not alive(pids))
    with pytest.raises(SandboxError, match="no pool has been started"):
        pool.run("condor_q")


def test_stop_works_without_the_keeper(pool: Sandbox, tmp_path: Path) -> None:
    submit(pool.start(), tmp_path, "echo $$ >new\nmv new pid\nexec sleep 600")
    until((tmp_path / "pid").exists)
    pids = [*pids_of(pool), int((tmp_path / "pid").read_text())]
    os.kill(pool.pid("master"), signal.SIGSTOP)
    os.kill(keeper_of(pool), signal.SIGKILL)
    Sandbox(pool.directory).stop()
    assert alive(pids) == []


def test_stop_spares_the_pool_that_stale_files_name_and_its_clients(
    htcondor_pool: Sandbox, pool: Sandbox, spawn: Spawn
) -> None:
    pool.start().stop()
    for name in ("condor_config", "sandbox.lock", "run/schedd.address"):
        shutil.copy(htcondor_pool.directory / name, pool.directory / name)
    bystanders = [*pids_of(htcondor_pool), spawn("input()", {**os.environ, **pool.environ}).pid]
    pool.stop()
    assert alive(bystanders) == bystanders


@pytest.mark.parametrize(("name", "reason"), [("a b", "contains ' '"), ("$(x)", "contains"), ("x" * 200, "longer")])
def test_unusable_directories_are_refused(tmp_path: Path, name: str, reason: str) -> None:
    with pytest.raises(SandboxError, match=reason):
        Sandbox(tmp_path / name).start()
    assert list(tmp_path.iterdir()) == []


def test_the_longest_directory_allowed_works(tmp_path: Path) -> None:
    with Sandbox(str(tmp_path.resolve() / "pool").ljust(200, "x")) as pool:
        submit(pool, tmp_path, "exit 3")
        until(lambda: "Job terminated" in (tmp_path / "job.log").read_text())
    assert "return value 3" in (tmp_path / "job.log").read_text()


def test_someone_elses_files_are_not_overwritten(tmp_path: Path) -> None:
    (tmp_path / "bin").mkdir()
    with pytest.raises(SandboxError, match="not a sandbox and already holds bin"):
        Sandbox(tmp_path).start()
    assert [path.name for path in tmp_path.iterdir()] == ["bin"]


def test_the_fixture_takes_a_users_configuration(tmp_path: Path) -> None:
    (tmp_path / "test_user.py").write_text(
        "import os, pytest\n"
        "before = os.environ.get('CONDOR_CONFIG'), os.environ['PATH']\n"
        "@pytest.fixture(scope='session')\n"
        "def htcondor_pool_config(): return ['FLAVOUR = plum']\n"
        "def test_it(htcondor_pool):\n"
        "    assert htcondor_pool.run('condor_config_val', 'FLAVOUR') == 'plum\\n'\n"
        "    assert (os.environ.get('CONDOR_CONFIG'), os.environ['PATH']) == before\n"
    )
    argv = [sys.executable, "-m", "pytest", "-p", "pulsar_like.sandbox.pytest_plugin", str(tmp_path)]
    assert "1 passed" in subprocess.check_output(
        argv, env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, text=True
    )
