"""A real Ganga session in a child process, which runs the Python that it is sent."""

import json
import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

from support import wait_for

GANGA = Path(sys.executable).with_name("ganga")
CONFIG = """# Ganga configuration file ($Name: 8.7.12 $)
[Configuration]
gangadir = {directory}/gangadir
RUNTIME_PATH = pulsar_like.hosts.ganga
ReleaseNotes = False
DiskIOTimeout = {lock_seconds}
[PollThread]
autostart = {monitor}
base_poll_rate = 1
default_backend_poll_rate = 2
[HTCondor]
poll_rate = 0.5
batch_size = 2
settings = {settings!r}
"""
SERVER = """
import json, os, signal, sys, time

def facts(job):
    names = "id", "status", "failure", "exitcode", "reason", "actualCE"
    backend = {name: getattr(job.backend, name, None) for name in names}
    return dict(backend, state=backend["status"], status=job.status, outputdir=job.outputdir)

def interrupt_first_opening():
    from pulsar_like.htcondor.schedd.helper import HelperClient
    real = HelperClient.edit
    def edit(*arguments):
        HelperClient.edit = real
        raise KeyboardInterrupt
    HelperClient.edit = edit

def after_submit(count, action):
    "Act when HTCondor has accepted that many clusters, before the backend hears of the last."
    from pulsar_like.htcondor.schedd.helper import HelperClient
    calls = []
    def wrap(real):
        def submit(*arguments, **options):
            calls.append(real(*arguments, **options))
            if len(calls) == count:
                action()
            return calls[-1]
        return submit
    for client in filter(None, [HelperClient, getattr(sys.modules.get("htcondor"), "Schedd", None)]):
        client.submit = wrap(client.submit)

def die():
    os.kill(os.getpid(), signal.SIGKILL)

with open(int(os.environ["REPLIES"]), "w", buffering=1) as replies:
    for line in sys.stdin:
        mode, code = json.loads(line)
        try:
            reply = [eval(compile(code, "<test>", mode), globals()), None]
        except BaseException as error:
            reply = [None, f"{type(error).__name__}: {error}"]
        print(json.dumps(reply), file=replies)
"""


class GangaError(Exception):
    """What the session raised."""


class GangaDied(Exception):
    pass


class Session:
    """Sessions in one directory share their jobs. `lock_seconds` is how soon another's locks count as dead."""

    def __init__(self, pool, directory, settings=None, monitor=True, lock_seconds=45):
        directory.mkdir(parents=True, exist_ok=True)
        values = {"settings": settings or {}, "monitor": monitor, "lock_seconds": lock_seconds}
        (directory / "gangarc").write_text(CONFIG.format(directory=directory, **values))
        (directory / "server.py").write_text(SERVER)
        self.log = directory / "output.txt"
        self._lock = threading.Lock()
        read, write = os.pipe()
        with self.log.open("a") as output:
            self.process = subprocess.Popen(
                [GANGA, f"--config={directory}/gangarc", "server.py"],
                cwd=directory,
                env={**os.environ, **pool.environ, "HOME": str(directory), "REPLIES": str(write)},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[write],
                text=True,
            )
        os.close(write)
        self._replies = open(read)

    def _ask(self, mode, code):
        with self._lock:
            print(json.dumps([mode, textwrap.dedent(code)]), file=self.process.stdin, flush=True)
            line = self._replies.readline()
        if not line:
            raise GangaDied(self.log.read_text()[-3000:])
        value, error = json.loads(line)
        if error:
            raise GangaError(error)
        return value

    def run(self, code):
        self._ask("exec", code)

    def value(self, expression):
        return self._ask("eval", expression)

    def reaches(self, job, *statuses, timeout=120):
        """The facts of a job, once it has one of these statuses."""
        wait_for(lambda: self.value(f"{job}.status") in statuses, timeout, f"{job} to be {statuses}; see {self.log}")
        return self.value(f"facts({job})")

    def ends(self, job, timeout=120):
        return self.reaches(job, "completed", "failed", "killed", timeout=timeout)

    def subjobs(self, job, name="status"):
        return [facts[name] for facts in self.value(f"[facts(subjob) for subjob in {job}.subjobs]")]

    def close(self):
        try:
            self.process.communicate(timeout=60)
        finally:
            self.process.kill()
            self.process.wait()
            self._replies.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if not self._replies.closed:
            self.close()
