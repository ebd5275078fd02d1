"""Authentication by token, through htcondor_config."""

import logging

import pytest
from support import pools, wait_for
from support.driving import HTCONDOR_TYPES, NEVER_STARTS, collector_of, manager_of, outcomes, shell

from pulsar_like.htcondor import AccessDenied, ScheddError
from pulsar_like.sandbox import Sandbox

pytestmark = [pytest.mark.core, pytest.mark.parametrize("kind", HTCONDOR_TYPES)]


@pytest.fixture(scope="module")
def guarded(htcondor_pool):
    config = ["SEC_DEFAULT_AUTHENTICATION_METHODS = FS, IDTOKENS", "TRUST_DOMAIN = localhost"]
    with Sandbox(config=[*pools.NO_STARTD, *config, "SEC_TOKEN_DIRECTORY = $(RUN)/tokens"]) as sandbox:
        collector_of(sandbox)
        yield sandbox


class Site:
    """A client's configuration that has a directory of tokens, and no other way in."""

    def __init__(self, pool, directory):
        self.pool, self.directory, self.issued, self.said = pool, directory, [], []
        self.tokens = directory / "tokens"
        self.tokens.mkdir(mode=0o700)
        lines = (
            f"include : {pool.config_file}",
            "SEC_CLIENT_AUTHENTICATION_METHODS = IDTOKENS",
            *(f"SEC_TOKEN_{name} = {self.tokens}" for name in ("DIRECTORY", "SYSTEM_DIRECTORY")),
            f"SEC_PASSWORD_DIRECTORY = {directory}/no-keys",
        )
        (directory / "client.conf").write_text("\n".join((*lines, "")))
        self.identity = pool.run("condor_ping", "-type", "schedd", "WRITE").split(" as ")[1].split()[0]

    def issue(self, *options, identity=None, damage=lambda token: token):
        token = self.pool.run("condor_token_create", "-identity", identity or self.identity, *options).strip()
        self.issued.append(damage(token))
        (self.tokens / "token").touch(0o600)
        (self.tokens / "token").write_text(self.issued[-1] + "\n")

    def manager(self, kind, **settings):
        config = str(self.directory / "client.conf")
        return manager_of(kind, self.directory / "state", htcondor_config=config, **NEVER_STARTS, **settings)


@pytest.fixture
def site(guarded, tmp_path, monkeypatch, caplog, capfd):
    monkeypatch.setenv("PATH", guarded.environ["PATH"])
    caplog.set_level(logging.DEBUG)
    site = Site(guarded, tmp_path)
    yield site
    pools.empty(guarded)
    stored = [path.read_text() for path in (tmp_path / "state").rglob("*") if path.is_file()]
    shown = [*site.said, *(record.getMessage() for record in caplog.get_records("call")), *capfd.readouterr()]
    assert stored
    for part in (part for token in site.issued for part in token.split(".")[1:]):
        assert not any(part in text for text in (*stored, *shown))


@pytest.mark.parametrize("through_collector", [False, True])
def test_a_token_lets_a_job_in_and_out(site, kind, through_collector):
    site.issue()
    with site.manager(kind, htcondor_collector=collector_of(site.pool) if through_collector else None) as manager:
        assert outcomes(manager.launch({"job": shell("true", site.directory)})) == {"job": "queued"}
        [ad] = pools.queue(site.pool, "true", "AuthTokenSubject")
        assert (ad["JobStatus"], ad["AuthTokenSubject"]) == (1, site.identity)
        site.said.append(repr(manager.kill(["job"])))
        manager.drain()
    assert not pools.queue(site.pool)


REFUSALS = {
    "none": lambda site: None,
    "damaged": lambda site: site.issue(damage=lambda token: token[:-8] + "A" * 8),
    "read-only": lambda site: site.issue("-authz", "READ"),
    "stranger": lambda site: site.issue(identity="stranger@localhost"),
}


@pytest.mark.parametrize("token, through_collector", [(name, name in ("none", "stranger")) for name in REFUSALS])
def test_a_refusal_names_the_cause_and_loses_no_job(site, kind, token, through_collector):
    REFUSALS[token](site)
    jobs = {"job": shell("true", site.directory)}
    collector = collector_of(site.pool) if through_collector else None
    with site.manager(kind, htcondor_collector=collector, outage_grace=1) as manager:
        with pytest.raises(AccessDenied, match="token") as refusal:
            manager.launch(jobs)
        site.said.append(str(refusal.value))
        assert outcomes(manager.status(jobs)) == {"job": "submitting"}
    site.issue()
    with site.manager(kind) as manager:
        assert outcomes(manager.launch(jobs)) == {"job": "queued"}
    assert len(pools.queue(site.pool)) == 1


def test_a_refused_removal_is_reported_and_retried(site, kind, caplog):
    site.issue()
    with site.manager(kind) as manager:
        manager.launch({"job": shell("true", site.directory)})
    site.issue("-authz", "READ")
    with site.manager(kind) as manager:
        assert outcomes(manager.kill(["job"])) == {"job": "cancelled"}
        with pytest.raises(ScheddError, match="stays owed.*refused") as refusal:
            manager.drain()
        site.said.append(str(refusal.value))
        assert "refused" in caplog.text
        assert len(pools.queue(site.pool)) == 1 and manager.ledger.unsettled() == ["job"]
        site.issue()
        wait_for(lambda: not manager.ledger.unsettled(), 60)
    assert not pools.queue(site.pool)
