"""What the Pulsar and Galaxy drivers share: a server on loopback, and running the table of scenarios through one."""

import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import requests
from support import pools, wait_for
from support.programs import free_ports

from pulsar_like.htcondor.schedd.child_process import ChildProcess

from .scenarios import FULL_OUTPUT

#: In the server's environment, and not among the variables that every job needs.
HOST_VARIABLE = "SET_FOR_THE_HOST"
#: A job's line that prints where it would find Python, and that variable.
SHOW_ENVIRONMENT = f'command -v python; echo "${{{HOST_VARIABLE}:-unset}}"'


class Told(NamedTuple):
    """A host's last word on a job."""

    ok: bool
    exit_code: int | None
    message: str
    output: str


def stall_at(point):
    """The settings that stall a job's submitter: see stalling.py.

    By default one thread sends all jobs, so only one job can stall there. With a limit, each job has its caller's.
    """
    return {"+StallAt": f'"{point}"', **({} if point == "submit" else {"outage_grace": 60})}


class Server:
    """Subclasses give `ready_path`, `submit(name)` and `told(name)`, which is None while the job is live."""

    def __init__(self, directory, pool, environment=Path(sys.prefix)):
        self.directory, self.pool, self.bin = Path(directory), pool, Path(environment, "bin")
        self.directory.mkdir(parents=True, exist_ok=True)
        [self.port] = free_ports(1)
        self.url = f"http://127.0.0.1:{self.port}"
        self._child = None

    @property
    def pid(self):
        return self._child.process.pid

    def _start(self, program, *arguments, stalling=False, open_files=None):
        command = [self.bin / program, *arguments]
        if stalling:
            script = str(Path(__file__).with_name("stalling.py"))
            command = [self.bin / "python", "-c", f"import runpy; runpy.run_path({script!r})", *command]
        if open_files:
            command = ["sh", "-c", f'ulimit -n {open_files} && exec "$@"', "sh", *command]
        # No proxy stands between the servers, and Galaxy takes twice as long without bytecode.
        dropped = ("pythondontwritebytecode", "http_proxy", "https_proxy", "all_proxy", "virtual_env")
        env = {name: value for name, value in os.environ.items() if name.lower() not in dropped}
        env.update(
            self.pool.environ,
            HOME=str(self.directory),
            PULSAR_LIKE_HOME=str(self.directory / "state"),
            **{HOST_VARIABLE: "inherited"},
        )
        env["PATH"] = f"{self.bin}:{env['PATH']}"
        with open(self.directory / "server.log", "ab") as log:
            self._child = ChildProcess(command, cwd=self.directory, env=env, stdout=log, stderr=log)
        wait_for(self._answers, 600, f"{program} to answer")

    def _answers(self):
        assert self._child.process.poll() is None, self.log()[-4000:]
        try:
            return self.call("GET", self.ready_path)
        except requests.ConnectionError:
            return False

    def call(self, method, path, raw=False, **options):
        with requests.Session() as session:
            session.trust_env = False
            reply = session.request(method, self.url + path, timeout=300, **options)
        assert reply.ok, f"{method} {path}: {reply.status_code} {reply.text[:1000]}"
        return reply.text if raw or reply.text in ("", "OK") else reply.json()

    def log(self):
        return (self.directory / "server.log").read_text(errors="replace")

    def has_logged(self, pattern):
        return bool(re.search(pattern, self.log()))

    def await_stall(self, point):
        wait_for((self.directory / f"stalled-{point}").exists, 240, f"the stall at {point}")

    def outcome(self, name, timeout=300):
        return wait_for(lambda: self.told(name), timeout, f"the end of {name}")

    def stop(self):
        """As its administrator would."""
        self._child.process.send_signal(signal.SIGTERM)
        self._child.process.wait(120)
        self.kill()

    def kill(self):
        if self._child:
            self._child.close()
            self._child = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def begin(server, trials, timeout=300):
    """Run trials side by side. Returns by name the future of each one's outcome."""

    def run(trial):
        server.submit(trial.scenario.name)
        trial.disturb()
        return server.outcome(trial.scenario.name, timeout)

    executor = ThreadPoolExecutor(len(trials))
    futures = {trial.scenario.name: executor.submit(run, trial) for trial in trials}
    executor.shutdown(wait=False)
    return futures


def assert_runs_spooled(server, name, trial):
    server.submit(name)
    trial.disturb()
    assert_right(server, trial, server.outcome(name))
    assert wait_for(lambda: pools.history(server.pool, f"{trial.constraint} && StageInFinish > 0"))


def assert_right(server, trial, told):
    scenario = trial.scenario
    assert told.ok == (scenario.state == "complete"), told
    if told.ok:
        assert (told.exit_code, told.output) == (0, FULL_OUTPUT)
    elif scenario.failure == "exit_code":
        assert told.exit_code == scenario.exit_code
    else:
        assert all(word in told.message for word in scenario.words), told
        logged = [line for line in server.log().splitlines() if f"failed ({scenario.failure})" in line]
        assert any(all(word in line for word in scenario.words) for line in logged)
    trial.assert_clean()
