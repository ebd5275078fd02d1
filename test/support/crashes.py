"""Killing the command in the middle of a job, running it again, and checking that each subjob ran once."""

import json
import random
import signal
import sys
from pathlib import Path

from .commands import cli, finish, start

DYING = str(Path(__file__).with_name("dying.py"))


class Trial:
    """One named job, whose subjobs each append their line to a file."""

    #: A random kill comes at one of this many first steps, or a moment after it.
    STEPS = 14

    def __init__(self, directory, store, size=4, options=()):
        directory.mkdir()
        self.directory, self.store, self.lines = directory, store, [f"line-{index}" for index in range(size)]
        (directory / "each").write_text("\n".join(self.lines))
        self._arguments = ["--json", "--store", store, "--name", "job", "--each", "each", "--memory", "64M", *options]
        self._arguments += ["--", "sh", "-c", 'echo "$0" >> ran', "{}"]

    def command(self, verb, **options):
        return start(verb, *self._arguments, home=self.directory, cwd=self.directory, **options)

    def doomed(self, when, verb):
        return self.command(verb, program=[sys.executable, DYING, when])

    def kill(self, when, verb="run"):
        """Where it was killed, or None if it came to its end first."""
        process = self.doomed(when, verb)
        err = finish(process, None)[1]
        assert process.returncode in (0, -signal.SIGKILL), err
        return err.rpartition("killed ")[2].strip() if process.returncode else None

    def kill_at_random(self, seed):
        """One to three times over, and now and then with a start-up recovery in between. Returns how often it died."""
        chance, deaths = random.Random(seed), 0
        for _ in range(chance.randint(1, 3)):
            delay = chance.choice((0.005, 0.05, 0.5, 2)) * chance.random()
            deaths += bool(self.kill(f"{chance.randint(1, self.STEPS)}+{delay:.4f}"))
            if chance.random() < 0.3:
                cli("status", "--store", self.store, home=self.directory)
        return deaths

    def ran(self):
        path = self.directory / "ran"
        return sorted(path.read_text().split()) if path.exists() else []

    def complete(self):
        report = json.loads(finish(self.command("run"))[0])
        assert report["counts"] == {"complete": len(self.lines)}, report
        assert self.ran() == sorted(self.lines), (self.directory, self.ran())
