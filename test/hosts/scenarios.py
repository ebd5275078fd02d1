"""The twelve scenarios that every host must get right, and what they need done to the pool.

A host's driver makes a Trial of each, runs `trial.line` in a shell with `trial.settings` over its own, calls
`trial.disturb()`, waits for the host's last word, and compares that with the scenario. Trials share a pool and can run
at the same time. Where `host_dies` is set, the driver kills its host between HTCondor accepting the job and the id
being saved, starts it again, and sends the job again if the host does not.
"""

import os
import shlex
import signal
import sys
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from support import pools, until_file, wait_for

#: The standard output of a job that ran to its end, once.
FULL_OUTPUT = "partial\ndone\n"
#: A setting of ours for every destination, so that a missing log is doubted in seconds.
QUICK = {"missing_log_grace": 2, "query_interval": 1}
#: The scenarios that are also run with `spool: true`.
SPOOLED = ("exit_0", "exit_3", "sigkill", "walltime")


@dataclass(frozen=True)
class Scenario:
    name: str
    title: str
    #: What the job does between printing "partial" and "done". `{wait}` waits for Trial.finish().
    work: str
    #: The right outcome, and words that its message must have.
    state: str = "complete"
    failure: str | None = None
    words: tuple[str, ...] = ()
    exit_code: int | None = None
    #: Bare keys, as in a Galaxy destination. `{directory}` is the trial's own.
    settings: Mapping[str, str] = field(default_factory=dict)
    #: What happens once the job runs.
    meanwhile: Callable[["Trial"], None] | None = None
    host_dies: bool = False
    #: How often the job starts. None where a limit may strike before its first line.
    starts: int | None = 1


class Trial:
    """One run of a scenario. The pool needs pools.SITE_POLICY."""

    def __init__(self, scenario, pool, directory):
        self.scenario, self.pool = scenario, pool
        self.directory = Path(directory, scenario.name)
        self.directory.mkdir(parents=True)
        mark = f'"{uuid.uuid4().hex}"'
        #: Matches every HTCondor job of this trial.
        self.constraint = f"Trial =?= {mark}"
        self.settings = {key: value.format(directory=self.directory) for key, value in scenario.settings.items()}
        self.settings["+Trial"] = mark
        work = scenario.work.format(wait=until_file(self.directory / "finish"), python=shlex.quote(sys.executable))
        self.line = f"echo $$ >> '{self.directory}/starts'; echo partial; {work}; echo done"

    def starts(self):
        """The process id of the job's shell, for each time that it has started."""
        path = self.directory / "starts"
        return [int(pid) for pid in path.read_text().split()] if path.exists() else []

    def queue(self, *attributes):
        return pools.queue(self.pool, self.constraint, *attributes)

    def external_id(self):
        [ad] = self.queue()
        return f"{ad['ClusterId']}.{ad['ProcId']}"

    def finish(self):
        (self.directory / "finish").touch()

    def disturb(self):
        """Blocks until it is done. The host should be watching the job meanwhile."""
        if self.scenario.meanwhile:
            wait_for(self.starts, 240, f"{self.scenario.name} to start")
            self.scenario.meanwhile(self)

    def assert_clean(self):
        """The job ran as often as it should have, and nothing of it is left in the queue."""
        assert self.scenario.starts in (None, len(self.starts())), f"started {len(self.starts())} times"
        pools.assert_empty(self.pool, self.constraint)


def _parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def _kill_the_job_script(trial):
    """That is the process which HTCondor started, however many shells the host has put below it."""
    [pid] = trial.starts()
    while "condor_starter" not in Path(f"/proc/{_parent(pid)}/comm").read_text():
        pid = _parent(pid)
    os.kill(pid, signal.SIGKILL)


def _remove(trial):
    trial.pool.run("condor_rm", "-reason", "making room", trial.external_id())


def _kill_the_shadow(trial):
    job, processes = trial.external_id(), pools.children(trial.pool.pid("schedd"))
    # A shadow that has finished one job may take the next, and keeps its first command line.
    [shadow] = [pid for pid, line in processes.items() if job in line.split()] or [_shadow_in_log(trial.pool, job)]
    os.kill(shadow, signal.SIGKILL)
    wait_for(lambda: len(trial.starts()) == 2, 240, "the second start")
    wait_for(lambda: not Path(f"/proc/{trial.starts()[0]}").exists(), what="the first run to be evicted")
    trial.finish()


def _shadow_in_log(pool, job):
    lines = (pool.directory / "log/ShadowLog").read_text(errors="replace")
    return int(lines.rpartition(f"({job}) (")[2].partition(")")[0])


def _delete_the_log(trial):
    [ad] = trial.queue("UserLog")
    Path(ad["UserLog"]).unlink()
    trial.finish()


SCENARIOS = (
    Scenario("exit_0", "Exit 0", "true", exit_code=0),
    Scenario("exit_3", "Exit 3", "exit 3", "failed", "exit_code", ("code 3",), exit_code=3),
    Scenario(
        "sigkill",
        "The job script gets SIGKILL",
        "{wait}",
        *("failed", "killed", ("signal 9", "memory")),
        meanwhile=_kill_the_job_script,
    ),
    Scenario(
        "memory",
        "Over `request_memory`",
        "{python} -c 'import time; kept = b\"x\" * 300_000_000; time.sleep(600)'",
        *("failed", "memory", ("128 MiB", "request_memory")),
        # The limit is the slot's, and a schedd reuses a larger slot that an earlier job has left.
        settings={"request_memory": "128", "requirements": "PartitionableSlot =?= true || Memory < 2 * RequestMemory"},
    ),
    Scenario(
        "walltime",
        "Over `request_walltime`",
        "sleep 60",
        *("failed", "walltime", ("3s", "request_walltime")),
        settings={"request_walltime": "3"},
        starts=None,
    ),
    Scenario(
        "execute_duration",
        "Over `allowed_execute_duration`",
        "sleep 60",
        *("failed", "walltime", ("3s", "allowed_execute_duration")),
        settings={"allowed_execute_duration": "3"},
        starts=None,
    ),
    Scenario(
        "site_hold",
        "Held by the site's policy",
        "sleep 60",
        *("failed", "hold", ("allocation expired",)),
        settings={"+HoldMe": "true", "hold_grace": "2"},
        starts=None,
    ),
    Scenario(
        "missing_input",
        "An input file is missing",
        "true",
        *("failed", "files", ("absent.txt",)),
        settings={"should_transfer_files": "YES", "transfer_input_files": "{directory}/absent.txt"},
        starts=0,
    ),
    Scenario(
        "removed",
        "`condor_rm` by an administrator",
        "{wait}",
        *("failed", "removed", ("removed", "making room")),
        meanwhile=_remove,
    ),
    Scenario(
        "shadow_killed",
        "The shadow is killed and HTCondor reruns the job",
        "{wait}",
        exit_code=0,
        settings={"job_lease_duration": "20"},
        meanwhile=_kill_the_shadow,
        starts=2,
    ),
    # The job outlives its log for longer than any host waits for one.
    Scenario(
        "log_deleted", "The event log is deleted mid-run", "{wait}; sleep 15", exit_code=0, meanwhile=_delete_the_log
    ),
    Scenario("host_killed", "The host is killed before it saves the id", "sleep 5", exit_code=0, host_dies=True),
)
