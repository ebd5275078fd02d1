"""The core scenarios on pools that are configured as real sites are. docs/sites.md has the table and its sources."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
from support import pools, wait_for
from support.credentials import credd_config, producer, tickets
from support.driving import HTCONDOR_TYPES, finish, manager_of, noting, outcomes, starts

from pulsar_like import ScheddError
from pulsar_like.htcondor.schedd.helper import HelperClient
from pulsar_like.htcondor.schedd.tools import ToolsClient
from pulsar_like.sandbox import Sandbox, SandboxError

pytestmark = pytest.mark.core


class Site(NamedTuple):
    config: tuple
    #: A constraint that all of our jobs meet only if the configuration has had its effect.
    evidence: str = "true"
    #: What a user of the site has to set.
    settings: tuple = ()


def transform(*statements):
    return ("JOB_TRANSFORM_NAMES = site", "JOB_TRANSFORM_site @=end", *statements, "@end")


def requirement(expression, reason, warning=False):
    return (
        "SUBMIT_REQUIREMENT_NAMES = site",
        f"SUBMIT_REQUIREMENT_site = {expression}",
        f'SUBMIT_REQUIREMENT_site_REASON = "{reason}"',
        f"SUBMIT_REQUIREMENT_site_IS_WARNING = {warning}",
    )


SITES = {
    "factories": Site(("SUBMIT_FACTORY_JOBS_BY_DEFAULT = true",), "isUndefined(JobMaterializeDigestFile)"),
    "periodic-release": Site(("SYSTEM_PERIODIC_RELEASE = NumJobStarts < 1",)),
    "units": Site(
        ("SUBMIT_REQUEST_MISSING_UNITS = error",),
        "RequestMemory == 1024",
        (("request_memory", "1G"), ("request_disk", "1M")),
    ),
    # There is no credmon to renew the ticket for a machine, so the job is kept from asking for it there.
    "kerberos": Site(transform("EVALSET HadCredential SendCredential", "SET SendCredential false"), "HadCredential"),
    "no-history-queries": Site(("HISTORY_HELPER_MAX_CONCURRENCY = 0",)),
    "short-history": Site(("HISTORY_HELPER_MAX_HISTORY = 2",)),
    "no-history": Site(("HISTORY =",)),
    "warning": Site(requirement("isString(Project)", "name a project", warning=True)),
    "forced-memory": Site(transform("SET RequestMemory 32"), "RequestMemory == 32", (("request_memory", "512M"),)),
    "diverted-log": Site(
        transform('SET UserLog "/dev/null"'),
        'UserLog == "/dev/null"',
        (("missing_log_grace", 1), ("silence_interval", 1)),
    ),
    "no-shared-filesystem": Site(("STARTD.FILESYSTEM_DOMAIN = elsewhere", "STARTER.FILESYSTEM_DOMAIN = elsewhere")),
    "required-accounting": Site(
        (*requirement("isString(AcctGroup)", "an accounting tag is required"), "SUBMIT_ALLOW_GETENV = false"),
        'AcctGroup == "search"',
        (("accounting_group", "search"),),
    ),
    "forced-accounting": Site(
        (
            *transform('EVALSET AccountingGroup strcat("physics.", Owner)', 'SET AcctGroup "physics"'),
            *("GROUP_NAMES = physics", "GROUP_QUOTA_DYNAMIC_physics = 1.0", "GROUP_ACCEPT_SURPLUS = true"),
        ),
        'AcctGroup == "physics"',
    ),
    "added-requirements": Site(
        transform('SET Requirements ($(MY.Requirements)) && TARGET.OpSys =!= "RETIRED"'),
        'regexp("RETIRED", unparse(Requirements))',
    ),
    "replaced-requirements": Site(
        transform('SET Requirements TARGET.OpSys == "LINUX"'), '!regexp("PulsarLike", unparse(Requirements))'
    ),
    "default-runtime": Site(
        (
            *transform("DEFAULT MaxRuntime 1200"),
            "SYSTEM_PERIODIC_REMOVE = JobStatus == 2 && time() - EnteredCurrentStatus > MaxRuntime"
            " || JobStatus == 5 && time() - EnteredCurrentStatus > 86400 || NumJobStarts > 10",
        ),
        "MaxRuntime == 1200",
    ),
    "system-hold": Site(
        (
            "SYSTEM_PERIODIC_HOLD = (JobStatus == 1 || JobStatus == 2) && time() - JobStartDate >= 2592000",
            "SYSTEM_PERIODIC_REMOVE = JobStatus == 5 && time() - EnteredCurrentStatus > 172800",
        )
    ),
    "static-slots": Site(("use FEATURE : StaticSlots",)),
    "json-utc-logs": Site(("DEFAULT_USERLOG_FORMAT_OPTIONS = JSON UTC SUB_SECOND",)),
}
LINES = {"success": "true", "exit": "exit 3", "signal": "kill -9 $$", "cancel": "sleep 600"}
EXPECTED = {"success": "complete", "exit": "exit_code", "signal": "killed", "cancel": "cancelled", "slow": "walltime"}


class FaultyNetwork:
    """Disturbs the submits of the main batch. The first is delayed, and the reply to the second is lost."""

    def __init__(self, client_class, monkeypatch):
        self.real, self.sent = client_class.submit, []
        monkeypatch.setattr(client_class, "submit", lambda *arguments: self.submit(*arguments))

    def submit(self, client, description, spool=False):
        if "exit 3" not in description:
            return self.real(client, description, spool)
        self.sent.append((client, description))
        if len(self.sent) > 1:
            self.real(client, description, spool)
        raise ScheddError("The schedd did not answer")

    def commit_late(self):
        assert len(self.sent) == 2, "The cluster whose reply was lost was not found"
        return self.real(*self.sent[0])[0]


def run_scenarios(pool, kind, network, directory, site):
    directory.mkdir()
    jobs = {name: noting(directory, name, line) for name, line in LINES.items()}
    jobs["slow"] = noting(directory, "slow", "sleep 600", settings={"request_walltime": 3})
    with manager_of(kind, directory / "state", **dict(site.settings)) as manager:
        manager.launch(jobs)
        duplicate = network.commit_late()
        with contextlib.suppress(SandboxError):  # It fails if no job is held.
            pool.run("condor_release", "-all")
        wait_for(lambda: starts(directory)["cancel"], what="the job to start")
        assert not pools.queue(pool, f"ClusterId == {duplicate} && ({site.evidence}) =!= true")
        manager.kill(["cancel"])
        ended = finish(manager, jobs)
        assert outcomes(ended) == EXPECTED, ended
        assert (ended["exit"].exit_code, ended["signal"].signal) == (3, 9)
        # A job that is sent after the duplicate has run, so the duplicate has had its turn.
        assert outcomes(finish(manager, manager.launch({"last": noting(directory, "last")}))) == {"last": "complete"}
        waiting = pools.queue(pool, f"ClusterId == {duplicate} && NumJobStarts == 0", "PulsarLikeJob")
        assert {ad["PulsarLikeJob"] for ad in waiting} == {"success", "exit", "signal"}  # A cancel removes duplicates.
        manager.sweep()
        manager.drain()
    started = starts(directory)
    # The time limit counts from the match, so on a busy machine it can be over before the program has started.
    assert started.pop("slow", 1) == 1 and started == dict.fromkeys([*LINES, "last"], 1)


@pytest.mark.parametrize("name", SITES)
def test_the_core_scenarios(name, tmp_path, monkeypatch):
    site = SITES[name]
    credentials = [*credd_config(tmp_path), producer(tmp_path / "producer")] if name == "kerberos" else []
    networks = [FaultyNetwork(client_class, monkeypatch) for client_class in (HelperClient, ToolsClient)]
    with Sandbox(config=["NUM_CPUS = 12", *credentials, *site.config]) as pool, ThreadPoolExecutor() as threads:
        for variable, value in pool.environ.items():
            monkeypatch.setenv(variable, value)
        runs = [
            threads.submit(run_scenarios, pool, kind, network, tmp_path / kind, site)
            for kind, network in zip(HTCONDOR_TYPES, networks, strict=True)
        ]
        for run in runs:
            run.result()
        pools.assert_empty(pool)
    assert tickets(tmp_path) == ["ticket\n"] * bool(credentials)


def test_the_manual_lists_every_site(request):
    manual = (request.config.rootpath / "docs/sites.md").read_text()
    assert set(re.findall(r"(?m)^\| `([a-z-]+)` \|", manual)) == set(SITES)
