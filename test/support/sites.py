"""A site whose hosts share no disk: an access point, an execute host, and a laptop that has a token.

It is one sandbox, whose schedd and startd each start in a mount namespace (hiding.py). A path means the same on every
host that sees it, so a test reads and writes any host's files directly.

| Host | Does not see |
|---|---|
| The access point | The laptop's files |
| The laptop | The user's files on the access point, the spool, or a job's scratch directory |
| The execute host | Anybody's files, the spool, this package or its Python. It has its own /tmp |

Every host sees `Site.shared`, through which a test can hold a job back or count its starts. The execute host
has Apptainer, whose containers see that directory as `containers.SHARED`.
"""

import contextlib
import json
import os
import shlex
import signal
import sys
import tempfile
import textwrap
from pathlib import Path

import pulsar_like
from pulsar_like.sandbox import Sandbox, _install

from . import commands, containers, hiding, pools, wait_for
from .driving import QUICK, collector_of, is_running

SCHEDD_NAME = "ap@site.test"
LAPTOP_USER = "alice@localhost"
_LAPTOP_UID = 2  # The laptop's account is neither the pool's nor the one in its token.
_CHECKOUT = Path(__file__).parents[2]


class Site:
    def __init__(self, directory, config=()):
        self.directory = directory = Path(directory).resolve()
        for name in ("access-point", "laptop", "shared", "boot"):
            (directory / name).mkdir()
        self.shared = directory / "shared"
        self._execute_host_is_down = directory / "boot/down"
        self._apptainer = containers.find_apptainer()
        lines = (
            f"SCHEDD = {directory}/boot/schedd",
            f"STARTD = {directory}/boot/startd",
            f"SCHEDD_NAME = {SCHEDD_NAME}",
            "SEC_DEFAULT_AUTHENTICATION_METHODS = FS, IDTOKENS",
            "TRUST_DOMAIN = localhost",
            "SEC_TOKEN_DIRECTORY = $(RUN)/tokens",
            f"ALLOW_READ = $(SANDBOX_OWNER), {LAPTOP_USER}/127.0.0.1",
            "ALLOW_WRITE = $(ALLOW_READ)",
            f"SINGULARITY = {self._apptainer}",
            "SINGULARITY_TARGET_DIR = /srv",
            f'SINGULARITY_BIND_EXPR = "{self.shared}:{containers.SHARED}"',
        )
        self.pool = Sandbox(directory / "pool", config=[*lines, *pools.SITE_POLICY, *config])

    def start(self):
        htcondor = _install.find(None).prefix
        self._write_daemon_scripts(htcondor)
        self.pool.start()
        try:
            self.collector = collector_of(self.pool)
            self._set_up_laptop(htcondor)
            pools.await_machine(self.pool)
        except BaseException:
            self.pool.stop()
            raise
        return self

    def _view(self, host, hidden, kept=(), uid=None):
        """Return the words that run a program as that host sees the disk."""
        path = self.directory / f"boot/{host}.json"
        view = {"hidden": list(map(os.path.realpath, hidden)), "kept": list(map(os.path.realpath, kept)), "uid": uid}
        path.write_text(json.dumps(view))
        return [sys.executable, "-I", "-S", hiding.__file__, str(path)]

    def _write_daemon_scripts(self, htcondor):
        pool = self.pool.directory
        ours = [_CHECKOUT, Path(pulsar_like.__file__).parent, sys.prefix, sys.base_prefix]
        users = [Path.home(), "/tmp", tempfile.gettempdir(), self.directory.parent, pool / "spool"]
        hidden = [path for path in (*ours, *users) if str(path) not in ("/", "/usr")]
        schedd = self._view("access-point", [self.directory / "laptop", pool / "execute"])
        startd = self._view("execute-host", hidden, [pool, self.shared, htcondor.parent, self._apptainer.parents[1]])
        scripts = {
            "schedd": f'exec {shlex.join(schedd)} {htcondor}/sbin/condor_schedd "$@"',
            "startd": f"""
                while [ -e {self._execute_host_is_down} ]; do sleep 0.1; done
                export _CONDOR_FILESYSTEM_DOMAIN=execute.test _CONDOR_UID_DOMAIN=execute.test
                export PATH=/usr/bin:/bin
                exec {shlex.join(startd)} {htcondor}/sbin/condor_startd "$@"
            """,
        }
        for name, text in scripts.items():
            script = self.directory / "boot" / name
            script.write_text(f"#!/bin/sh\n{textwrap.dedent(text)}\n")
            script.chmod(0o755)

    def _set_up_laptop(self, htcondor):
        laptop = self.directory / "laptop"
        (laptop / "tokens").mkdir(mode=0o700)
        (laptop / "tokens/site").touch(0o600)
        (laptop / "tokens/site").write_text(self.pool.run("condor_token_create", "-identity", LAPTOP_USER))
        lines = (
            f"RELEASE_DIR = {htcondor}",
            f"LOCAL_DIR = {laptop}",
            f"CONDOR_IDS = {os.getuid()}.{os.getgid()}",
            *(f"{name} =" for name in ("LOCAL_CONFIG_FILE", "LOCAL_CONFIG_DIR", "USER_CONFIG_FILE")),
            f"COLLECTOR_HOST = {self.collector}",
            "NETWORK_INTERFACE = 127.0.0.1",
            "NETWORK_HOSTNAME = localhost",
            "BIND_ALL_INTERFACES = False",
            "ENABLE_IPV6 = False",
            "UID_DOMAIN = laptop.test",
            "FILESYSTEM_DOMAIN = laptop.test",
            "SEC_CLIENT_AUTHENTICATION_METHODS = IDTOKENS",
            f"SEC_TOKEN_DIRECTORY = {laptop}/tokens",
            f"SEC_TOKEN_SYSTEM_DIRECTORY = {laptop}/tokens",
        )
        (laptop / "condor_config").write_text("\n".join((*lines, "")))
        hidden = [self.directory / "access-point", self.pool.directory]
        self._on_laptop = self._view("laptop", hidden, [self.pool.directory / "bin"], _LAPTOP_UID)

    def access_point(self):
        """Return a new user's place on the access point."""
        return Host(self, "access-point", [], self.pool.config_file, {})

    def laptop(self):
        """Return a new user's place on the laptop."""
        settings = {"htcondor_collector": self.collector, "htcondor_schedd": SCHEDD_NAME, "spool": True}
        return Host(self, "laptop", self._on_laptop, self.directory / "laptop/condor_config", settings)

    def schedd_paused(self):
        return pools.paused(self.pool.pid("schedd"))

    @contextlib.contextmanager
    def execute_host_lost(self):
        """SIGKILL every process of the execute host. It boots again after the block, and knows nothing of its jobs."""
        self._execute_host_is_down.touch()
        try:
            family = _frozen_family(self.pool.pid("startd"))
            for pid in family:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            wait_for(lambda: not any(map(is_running, family)), what="the execute host to die")
            yield
        finally:
            self._execute_host_is_down.unlink()


def _frozen_family(pid):
    """Stop a process and its descendants, so that none can report the end of another. Return their ids."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGSTOP)
    return [pid, *(each for child in pools.children(pid) for each in _frozen_family(child))]


class Host:
    """A user on one host, with an empty working `directory`, a `home` for the library and a `shared` directory."""

    def __init__(self, site, name, prefix, condor_config, settings):
        self.site, self.name, self._prefix = site, name, prefix
        root = Path(tempfile.mkdtemp(dir=site.directory / name))
        self.directory, self.home, self.shared = root / "work", root / "home", site.shared / root.name
        for directory in (self.directory, self.home, self.shared):
            directory.mkdir(mode=0o700)
        self.environ = {**site.pool.environ, "CONDOR_CONFIG": str(condor_config), "PULSAR_LIKE_HOME": str(self.home)}
        self.config = root / "config.yml"
        self.settings = {"type": "queued_htcondor", **QUICK, **settings}
        self.configure()

    def configure(self, **settings):
        """Change the settings of the user's one manager. None removes a setting."""
        self.settings = {key: value for key, value in {**self.settings, **settings}.items() if value is not None}
        lines = [f"  {key}: {json.dumps(value)}" for key, value in self.settings.items()]
        self.config.write_text("\n".join(("manager:", *lines, "")))

    def start(self, *arguments, program=commands.COMMAND, **options):
        """Start another program on this host, or `pulsar-like`, whose command gets the option `-c config`."""
        if program is commands.COMMAND:
            arguments = (arguments[0], "-c", self.config, *arguments[1:])
        options = {"cwd": self.directory, "env": {**os.environ, **self.environ}, **options}
        return commands.start(*arguments, program=[*self._prefix, *program], **options)

    def cli(self, *arguments, code=0, **options):
        return commands.finish(self.start(*arguments, **options), code)

    def cli_json(self, command, *arguments, **options):
        return json.loads(self.cli(command, "--json", *arguments, **options)[0])

    def python(self, code, **options):
        """Run Python code on this host, and return its stdout."""
        return self.cli(textwrap.dedent(code), program=[sys.executable, "-c"], **options)[0]

    def adopt(self, monkeypatch):
        """Give the test's own process this host's configuration and directory. It still sees every file."""
        for name, value in self.environ.items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(self.directory)
