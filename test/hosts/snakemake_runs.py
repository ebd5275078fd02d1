"""Runs an unmodified Snakemake, and takes the table of scenarios through it."""

import os
import re
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from support import wait_for

from .scenarios import QUICK

# This is Snakemake's own command, except that it stalls once HTCondor has accepted a job, for a test to kill it there.
_STALLING = """
import pathlib, pkgutil, sys, threading
from snakemake.cli import main
owner = pkgutil.resolve_name(sys.argv.pop(1))
submit = owner.submit
def stalling(*arguments, **options):
    submit(*arguments, **options)
    pathlib.Path("stalled").touch()
    threading.Event().wait()
owner.submit = stalling
main()
"""


class Plugin(NamedTuple):
    """Says how to use one executor plugin."""

    arguments: list[str]
    #: The class whose `submit` hands a job to HTCondor.
    submitter: str
    #: Turns a trial's settings into a rule's resources.
    resources: object
    python: str = sys.executable


OURS = Plugin(
    ["--executor", "pulsar-like", "--pulsar-like-set", *(f"{key}={value}" for key, value in QUICK.items())],
    "pulsar_like.htcondor.schedd.helper:HelperClient",
    lambda settings: {f"submit_{key}": value for key, value in settings.items()},
)


class Told(NamedTuple):
    """Holds Snakemake's last word on a rule."""

    ok: bool
    exit_code: int | None
    message: str
    output: str


class Workflow:
    """A Snakefile in a directory of its own. As a context manager, it kills what it has started."""

    def __init__(self, directory, pool, snakefile, plugin=OURS):
        self.directory, self.plugin, self.processes = Path(directory), plugin, []
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / "Snakefile").write_text(textwrap.dedent(snakefile))
        # With another home, Snakemake reads no profile of the user's and leaves no cache behind.
        dropped = ("SNAKEMAKE_", "XDG_", "PYTHONDONTWRITEBYTECODE")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
        self.env.update(pool.environ if pool else {}, HOME=str(self.directory))

    def start(self, *arguments, stalling=False):
        program = ["-c", _STALLING, self.plugin.submitter] if stalling else ["-m", "snakemake"]
        # By default, a rule without input asks for 50 GB of disk.
        options = ["--default-resources", "mem_mb=512", "disk_mb=10", "--scheduler", "greedy", "--jobs", "200"]
        command = [self.plugin.python, *program, *self.plugin.arguments, *options, *arguments]
        self._log = self.directory / f"snakemake-{len(self.processes)}.log"
        with open(self._log, "wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(command, cwd=self.directory, env=self.env, start_new_session=True, **streams)
        self.processes.append(process)
        return process

    def log(self):
        """Return what the latest Snakemake has printed."""
        return self._log.read_text(errors="replace")

    def run(self, *arguments, code=0):
        assert self.start(*arguments).wait(240) == code, self.log()
        return self.log()

    def kill(self):
        for process in self.processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def told(self, rule):
        """Return None while Snakemake has said nothing of the rule's end."""
        log = self.log()
        if f"(Rule: {rule})" in log or "Nothing to be done" in log:
            return Told(True, 0, "", (self.directory / f"{rule}.out").read_text())
        if error := re.search(rf"Error in rule {rule}:\n    message: ((?s:.*?))\n    jobid", log):
            code = re.search(r"(?i)(?:code|status) (\d+)", error[1])
            return Told(False, code and int(code[1]), error[1], "")
        return None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def _workflow(directory, trials, plugin):
    rules = [f"rule all:\n    input: {[f'{trial.scenario.name}.out' for trial in trials]}\n"]
    for trial in trials:
        name = trial.scenario.name
        (trial.directory / "line").write_text(trial.line)
        rules.append(f"""
rule {name}:
    output: "{name}.out"
    resources: **{plugin.resources(trial.settings)!r}
    shell: "sh {trial.directory}/line > {{output}}"
""")
    return Workflow(directory, trials[0].pool, "".join(rules), plugin)


def _run_together(directory, trials, plugin, patience):
    def outcome(trial):
        trial.disturb()
        name = trial.scenario.name
        try:
            wait_for(lambda: workflow.told(name) or process.poll() is not None, patience)
        except AssertionError:
            return name, None
        return name, workflow.told(name) or Told(False, None, f"Snakemake ended first:\n{workflow.log()}", "")

    with _workflow(directory, trials, plugin) as workflow, ThreadPoolExecutor(len(trials)) as threads:
        if trials[0].scenario.host_dies:
            workflow.start(stalling=True)
            wait_for((directory / "stalled").exists, 240)
            workflow.kill()
            workflow.run("--unlock")
        process = workflow.start("--keep-going", "--rerun-incomplete")
        told = dict(threads.map(outcome, trials))
        if all(told.values()):
            process.wait(240)
        return told


def run_table(directory, trials, plugin=OURS, patience=240):
    """Return Snakemake's last word on each trial by name, or None where it had none after `patience` seconds."""
    # These two would disturb the other jobs of their workflow.
    alone = [trial for trial in trials if trial.scenario.name in ("log_deleted", "host_killed")]
    groups = [[trial for trial in trials if trial not in alone], *([trial] for trial in alone)]
    with ThreadPoolExecutor(len(groups)) as threads:
        runs = [
            threads.submit(_run_together, Path(directory, f"workflow-{number}"), group, plugin, patience)
            for number, group in enumerate(groups)
        ]
        return {name: told for run in runs for name, told in run.result().items()}
