"""A real Pulsar server, driven through its REST interface as Galaxy drives it."""

import contextlib
import json
import shlex
import subprocess
import sys
from pathlib import Path

from .server import Server, Told


@contextlib.contextmanager
def plugged(environment=sys.prefix, name="queued_htcondor"):
    """Leaves the installed Pulsar as it found it."""
    command = [Path(environment, "bin/pulsar-like"), "plug", "pulsar", "--type", name]
    wrote = "Wrote" in subprocess.run(command, check=True, capture_output=True, text=True).stderr
    try:
        yield
    finally:
        if wrote:
            subprocess.run([*command, "--undo"], check=True, capture_output=True)


class Pulsar(Server):
    ready_path = "/healthz"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._jobs = {}

    def _configure(self, managers, **more):
        app = {
            "staging_directory": str(self.directory / "staging"),
            "persistence_directory": str(self.directory / "persisted"),
            "conda_auto_init": False,
            "conda_auto_install": False,
            "dependency_resolution": {"resolvers": []},
            "managers": managers,
            **more,
        }
        (self.directory / "app.yml").write_text(json.dumps(app))

    def start(self, managers, config=None, **options):
        self._configure(managers, **(config or {}))
        (self.directory / "server.ini").write_text(
            f"[server:main]\nhost = 127.0.0.1\nport = {self.port}\n[app:main]\napp_config = {self.directory}/app.yml\n"
        )
        self._start("pulsar-serve", "server.ini", **options)
        return self

    def add(self, name, line, settings=None, manager="_default_", bare=False):
        """`bare` sends the line as it is, without a shell of its own and without capturing its output."""
        command = f"sh -c {shlex.quote(line)} > ../metadata/tool_stdout 2> ../metadata/tool_stderr"
        self._jobs[name] = manager, {"command_line": line if bare else command, "params": json.dumps(settings or {})}

    def _job(self, method, name, path="", **options):
        return self.call(method, f"/managers/{self._jobs[name][0]}/jobs/{name}{path}", **options)

    def set_up(self, name):
        self.call("POST", f"/managers/{self._jobs[name][0]}/jobs", params={"job_id": name})

    def send(self, name):
        self._job("POST", name, "/submit", params=self._jobs[name][1])

    def submit(self, name):
        self.set_up(name)
        self.send(name)

    def run(self, name, *arguments, **options):
        self.add(name, *arguments, **options)
        self.submit(name)
        return self.outcome(name)

    def cancel(self, name):
        self._job("PUT", name, "/cancel")

    def clean(self, name):
        self._job("DELETE", name)

    def status(self, name):
        return self._job("GET", name, "/status")

    def state(self, name):
        return self.status(name)["status"]

    def told(self, name):
        reply = self.status(name)
        if reply["complete"] != "true":
            return None
        # Galaxy judges a job that is complete or cancelled by its exit code, and takes none for 0.
        ok = reply["status"] in ("complete", "cancelled") and not reply["returncode"]
        return Told(ok, reply["returncode"], reply["stderr"], reply["stdout"])
