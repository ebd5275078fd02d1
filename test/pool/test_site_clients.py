"""What each schedd client does at a site: credentials, warnings, refusals, limits on history, several access points."""

import contextlib
import os
import re
import signal
import subprocess

import pytest
from support import pools, wait_for
from support.credentials import credd_config, producer, tickets
from support.driving import HTCONDOR_TYPES, collector_of, is_running, manager_of, outcomes, python, shell

from pulsar_like.htcondor import ScheddError, ScheddUnreachable, SubmitRejected
from pulsar_like.htcondor.core.destination import ScheddRoute
from pulsar_like.htcondor.core.errors import DescriptionRejected, HistoryIncomplete
from pulsar_like.htcondor.schedd.base import REMOVE
from pulsar_like.htcondor.schedd.bindings import BindingsClient
from pulsar_like.htcondor.schedd.clients import connect
from pulsar_like.htcondor.schedd.helper import HelperClient, import_bindings
from pulsar_like.htcondor.schedd.messages import submit_warnings
from pulsar_like.htcondor.schedd.tools import ToolsClient
from pulsar_like.sandbox import Sandbox

pytestmark = pytest.mark.core
JOB = "executable = /bin/true\n"
NEVER = "ClusterId < 0"
POLICY = (
    "SUBMIT_REQUIREMENT_NAMES = project quota banned",
    "SUBMIT_REQUIREMENT_project = isUndefined(Warn)",
    "SUBMIT_REQUIREMENT_project_IS_WARNING = true",
    'SUBMIT_REQUIREMENT_project_REASON = "name a project"',
    "SUBMIT_REQUIREMENT_quota = isUndefined(Warn)",
    "SUBMIT_REQUIREMENT_quota_IS_WARNING = true",
    'SUBMIT_REQUIREMENT_quota_REASON = "quota nearly used"',
    "SUBMIT_REQUIREMENT_banned = Banned =!= ProcId",
    'SUBMIT_REQUIREMENT_banned_REASON = "executable = that one is banned"',
    'EXTENDED_SUBMIT_COMMANDS = Flavour = "string"',
    "IMMUTABLE_JOB_ATTRS = Fixed",
    "SUBMIT_ALLOW_GETENV = false",
)


@pytest.fixture(scope="module")
def vault(tmp_path_factory):
    return tmp_path_factory.mktemp("vault")


@pytest.fixture(scope="module")
def first(vault):
    lines = [*pools.NO_STARTD, *credd_config(vault), *POLICY, "SCHEDD_NAME = first@localhost"]
    with Sandbox(config=[*lines, "HISTORY_HELPER_MAX_HISTORY = 3"]) as sandbox:
        collector_of(sandbox)
        # The schedd learns the credd's address when it reads its configuration, and the two start together.
        wait_for((sandbox.directory / "run/credd.address").exists)
        os.kill(sandbox.pid("schedd"), signal.SIGHUP)
        yield sandbox


@pytest.fixture(scope="module")
def second():
    lines = [*pools.NO_STARTD, "SCHEDD_NAME = second@localhost", "HISTORY_HELPER_MAX_CONCURRENCY = 0"]
    with Sandbox(config=lines) as sandbox:
        collector_of(sandbox)
        yield sandbox


class Home:
    """A user's configuration file, which can be made to lead to any pool, and clients of one kind that read it."""

    def __init__(self, kind, path, cleanup):
        self.kind, self.path, self.cleanup = kind, path, cleanup

    def leads_to(self, sandbox, *lines):
        self.path.write_text("\n".join((f"include : {sandbox.config_file}", *lines, "")))
        if self.kind == "in_process":
            # The bindings have one configuration for the whole process, which each test has to put back.
            self.cleanup.callback(self._load, os.devnull)
            self._load(self.path)
        return self

    def client(self, **fields):
        pool = ScheddRoute(self.kind, str(self.path), timeout=30, **fields)
        client = BindingsClient(import_bindings(), pool) if self.kind == "in_process" else connect(pool)
        return self.cleanup.enter_context(contextlib.closing(client))

    @staticmethod
    def _load(config):
        bindings = import_bindings()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CONDOR_CONFIG", str(config))
            bindings.reload_config()


@pytest.fixture(params=["helper", "in_process", "tools"])
def user(request, first, second, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", first.environ["PATH"])
    with contextlib.ExitStack() as cleanup:
        yield Home(request.param, tmp_path / "condor_config", cleanup)
    pools.empty(first)
    pools.empty(second)


def calls_of(client):
    return (
        lambda: client.submit(JOB + "queue\n"),
        lambda: client.query("true", ["ProcId"]),
        lambda: client.history("true", ["ProcId"], NEVER),
        lambda: client.edit("true", "Note", "1"),
        lambda: client.act(REMOVE, "true"),
        lambda: client.retrieve("true"),
        client.job_count,
    )


def test_every_way_to_a_schedd_gives_the_name_that_it_gives_itself(user, first, second):
    user.leads_to(first)
    assert user.client().name() == user.client(schedd="first@localhost").name() == "first@localhost"
    assert user.client(collector=collector_of(second)).name() == "second@localhost"
    user.leads_to(first, f"COLLECTOR_HOST = {collector_of(second)}", "SCHEDD_HOST = second@localhost")
    assert user.client().name() == "second@localhost"


def test_a_job_that_is_sent_to_an_address_keeps_the_name_of_its_output(user, first, second, tmp_path):
    address = (second.directory / "run/schedd.address").read_text().splitlines()[0]
    user.leads_to(first).client(schedd=address).submit(JOB + f"output = {tmp_path}/out\nqueue\n")
    assert ([ad["Out"] for ad in pools.queue(second, "true", "Out")], pools.queue(first)) == ([f"{tmp_path}/out"], [])


def test_a_named_client_never_talks_to_another_schedd(user, first, second):
    live = user.leads_to(first).client(name="first@localhost")
    live.submit(JOB + "queue\n")
    user.leads_to(second).client().submit(JOB + "queue 2\n")
    assert len(live.query("true", ["ProcId"])) == 1
    user.leads_to(second, "SCHEDD_HOST = second@localhost")
    assert len(live.query("true", ["ProcId"])) == 1
    user.leads_to(second)
    for call in calls_of(user.client(name="first@localhost")):
        with pytest.raises(ScheddUnreachable, match="first@localhost.*second@localhost.*access point of first"):
            call()
    live.act(REMOVE, "true")
    pools.assert_empty(first)
    assert [(ad["JobStatus"], ad.get("Note")) for ad in pools.queue(second, "true", "Note")] == [(1, None)] * 2


def test_a_named_client_finds_its_schedd_in_the_collector(user, first, second):
    client = user.leads_to(second, f"COLLECTOR_HOST = {collector_of(first)}").client(name="first@localhost")
    assert user.client().name() == "second@localhost"
    cluster, _ = client.submit(JOB + "queue\n")
    client.edit("true", "Note", "7")
    assert [ad["Note"] for ad in pools.queue(first, "true", "Note")] == [7] and not pools.queue(second)
    client.act(REMOVE, "true")
    pools.assert_empty(first)
    assert len(client.history(f"ClusterId == {cluster}", ["ProcId"], f"ClusterId < {cluster}")) == 1


def test_the_jobs_in_the_queue_are_counted(user, first):
    client = user.leads_to(first).client()
    assert client.job_count() == 0
    client.submit(JOB + "queue 2\n")
    client.submit(JOB + "hold = true\nqueue\n")
    assert client.job_count() == 3


def test_an_edit_that_matches_nothing_is_no_error_and_a_refused_one_is(user, first):
    client = user.leads_to(first).client()
    client.submit(JOB + "My.Fixed = 1\nqueue\n")
    client.edit("false", "Note", "1")
    with pytest.raises(ScheddError, match="Fixed"):
        client.edit("true", "Fixed", "2")


def test_the_job_ad_is_the_one_that_condor_submit_makes(user, first, tmp_path):
    site = ("Site = 7", "SUBMIT_ATTRS = Site", "APPEND_REQUIREMENTS = HasCvmfs =?= true", "APPEND_RANK = Mips")
    user.leads_to(first, *site, "JOB_DEFAULT_REQUESTMEMORY = 2000", producer(tmp_path / "producer"))
    description = JOB + f"initialdir = {tmp_path}\noutput = {tmp_path}/out\nflavour = espresso\nqueue\n"
    ours, _ = user.client().submit(description)
    environment = {**os.environ, "CONDOR_CONFIG": str(user.path)}
    subprocess.run(["condor_submit", "-"], input=description, env=environment, text=True, check=True)
    names = ("Site", "Requirements", "Rank", "RequestMemory", "Flavour", "SendCredential", "Owner", "FileSystemDomain")
    names += ("Out",)
    our_ad, their_ad = sorted(pools.queue(first, "true", *names), key=lambda ad: ad.pop("ClusterId") != ours)
    for ad in (our_ad, their_ad):  # The bindings are of version 25 on every pool, and it words this clause differently.
        ad["Requirements"] = re.sub(
            r"\(versionGE\(.*?\|\| (\(TARGET.Disk >= RequestDisk\))\)", r"\1", ad["Requirements"]
        )
    assert our_ad == their_ad and set(names) <= set(our_ad) and "HasCvmfs" in our_ad["Requirements"]


@pytest.mark.parametrize("remote", [False, True])
def test_the_ticket_reaches_the_credd_of_the_schedd(user, first, second, vault, tmp_path, monkeypatch, remote):
    if remote and "CondorVersion: 23." in first.run("condor_version"):
        pytest.skip("A 23.9 schedd does not advertise its credd")
    for path in (vault / "krb").iterdir():
        path.unlink()
    user.leads_to(second if remote else first, producer(tmp_path / "producer", 'echo "ticket of $KRB5CCNAME"'))
    if remote:
        wait_for(lambda: "<" in first.run("condor_status", "-schedd", "-af", "CredDIpAddr"), 30)
    client = user.client(collector=collector_of(first) if remote else None)
    client.name()
    monkeypatch.setenv("KRB5CCNAME", "today")
    client.submit(JOB + "queue\n")
    assert tickets(vault) == ["ticket of today\n"]


def test_a_failed_producer_and_a_missing_token_are_refusals_that_say_what_to_do(user, first, tmp_path):
    user.leads_to(first, producer(tmp_path / "producer", "echo no ticket cache >&2; exit 1"))
    words = "kinit" if user.kind == "in_process" else "kinit.*no ticket cache"
    with pytest.raises(DescriptionRejected, match=words):
        user.client().submit(JOB + "queue 2\n")
    with pytest.raises(DescriptionRejected, match=r"Visit https://ap.example.org/key/\w+ "):
        user.leads_to(first).client().submit(JOB + "use_oauth_services = box\nqueue 2\n")
    assert not pools.queue(first)


def test_each_warning_of_the_site_is_logged_once(user, first, caplog):
    submit_warnings.clear()
    client = user.leads_to(first).client()
    for tail in ("queue\n", "My.Warn = 1\nqueue 3\n", "My.Warn = 1\nqueue\n"):
        client.submit(JOB + tail)
    assert sorted(caplog.messages) == ["HTCondor warns: name a project", "HTCondor warns: quota nearly used"]


def test_a_refusal_says_whether_it_could_be_about_one_job(user, first):
    client = user.leads_to(first).client()
    shared = ("requirements = a == == 1", "My.Note = a b", "universe = moon", "getenv = true", "not a command")
    shared += ("x509userproxy = /no/such/proxy",)
    own = ("should_transfer_files = NO\ntransfer_input_files = in$(Step)",)
    own += ("initialdir = /no/$(Step)/executable=1", "My.Note = 1 $(Step)", "My.Banned = 1")
    for line in (*shared, *own):
        with pytest.raises(SubmitRejected) as refusal:
            client.submit(f"{JOB}{line}\nqueue 2\n")
        assert (refusal.type is DescriptionRejected) == (line in shared), (line, refusal.value)
    assert not pools.queue(first)


def test_a_disabled_user_is_refused_and_not_kept_waiting(user):
    with Sandbox(config=pools.NO_STARTD) as strict:
        client = user.leads_to(strict).client()
        client.submit(JOB + "queue\n")
        [ad] = pools.queue(strict, "true", "User")
        strict.run("condor_qusers", "-disable", ad["User"], "-reason", "see the help desk")
        with pytest.raises(DescriptionRejected, match="disabled"):
            client.submit(JOB + "queue\n")


def five_that_left(sandbox, client):
    cluster, _ = client.submit(JOB + "queue 5\n")
    client.act(REMOVE, "true")
    pools.assert_empty(sandbox)
    return f"ClusterId == {cluster}", ["ProcId"], f"ClusterId < {cluster}"


@pytest.mark.parametrize("limit, came", [("HISTORY_HELPER_MAX_HISTORY", 3), ("HISTORY_HELPER_MAX_CONCURRENCY", 0)])
def test_a_limited_history_is_read_from_its_file_or_else_called_incomplete(user, first, second, limit, came):
    limited, other = (first, second) if came else (second, first)
    local = user.leads_to(limited).client()
    question = five_that_left(limited, local)
    assert len(local.history(*question)) == 5
    # The file can be read from here too, but nothing says that it is that schedd's.
    with pytest.raises(HistoryIncomplete, match=limit) as cut:
        user.leads_to(other).client(collector=collector_of(limited)).history(*question)
    assert len(cut.value.ads) == came


def test_clients_share_one_helper_until_the_last_closes_and_a_fork_gets_its_own(first):
    code = f"""
        from support import pools
        from pulsar_like.htcondor.schedd.clients import ScheddRoute, connect
        pool = ScheddRoute(config={str(first.config_file)!r})
        clients = [connect(pool._replace(name=name)) for name in (None, "first@localhost", "first@localhost")]
        assert [client.name() for client in clients] == ["first@localhost"] * 3
        [helper] = pools.children(os.getpid())
        if not (child := os.fork()):
            clients[0].query("true", ["ProcId"])
            own = pools.children(os.getpid())
            [client.close() for client in clients]
            os._exit(len(own) != 1 or bool(pools.children(os.getpid())))
        assert os.waitpid(child, 0)[1] == 0
        for client in clients:
            client.query("true", ["ProcId"])
            assert list(pools.children(os.getpid())) == [helper]
            client.close()
        assert not pools.children(os.getpid())
    """
    assert python(code).wait() == 0


def test_a_forked_child_does_not_keep_its_dead_parents_helper_alive(first):
    code = f"""
        from support import pools
        from pulsar_like.htcondor.schedd.clients import ScheddRoute, connect
        client = connect(ScheddRoute(config={str(first.config_file)!r}))
        client.query("true", ["ProcId"])
        [helper] = pools.children(os.getpid())
        if not os.fork():
            print(helper, flush=True)
        sys.stdin.read()
    """
    with python(code, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        helper = int(host.stdout.readline())
        host.send_signal(signal.SIGKILL)
        wait_for(lambda: not is_running(helper), 10)


@pytest.fixture(params=HTCONDOR_TYPES)
def session(request, first, second, tmp_path, monkeypatch):
    """Gives the user's configuration, and a function that builds a manager as a new process of that user would."""
    home = Home(request.param, tmp_path / "condor_config", None)
    monkeypatch.setenv("PATH", first.environ["PATH"])
    monkeypatch.setenv("CONDOR_CONFIG", str(home.path))
    yield home, lambda **settings: manager_of(request.param, tmp_path / "state", **settings)
    pools.empty(first)
    pools.empty(second)


def test_a_second_access_point_neither_loses_a_job_nor_pretends_to_cancel_it(session, first, second, tmp_path, caplog):
    home, new_manager = session
    hasty = dict.fromkeys(("missing_log_grace", "status_error_grace", "forgotten_job_grace", "outage_grace"), 0)
    jobs = {name: shell("true", tmp_path) for name in ("idle", "cancelled")}
    home.leads_to(first)
    with new_manager(silence_interval=0.1, **hasty) as manager:
        manager.launch(jobs)
    home.leads_to(second)
    with new_manager() as manager:
        wait_for(lambda: manager.status(jobs) and "first@localhost" in caplog.text, 30, "a question to the schedd")
        manager.kill(["cancelled"])
        with pytest.raises(ScheddError, match="first@localhost.*second@localhost"):
            manager.drain(5)
        assert outcomes(manager.status(["idle"])) == {"idle": "queued"} and len(pools.queue(first)) == 2
    home.leads_to(second, f"COLLECTOR_HOST = {collector_of(first)}")
    with new_manager() as manager:
        assert outcomes(manager.recover(jobs)) == {"idle": "queued", "cancelled": "cancelled"}
        manager.drain()
    assert [ad["PulsarLikeJob"] for ad in pools.queue(first, "true", "PulsarLikeJob")] == ["idle"]


def test_a_producer_that_fails_is_run_once_and_fails_the_jobs_with_its_words(session, first, tmp_path):
    home, new_manager = session
    home.leads_to(first, producer(tmp_path / "producer", f"echo >> {tmp_path}/runs; echo no ticket cache >&2; exit 1"))
    with new_manager() as manager:
        ended = manager.launch({f"j{number}": shell("true", tmp_path) for number in range(8)})
    assert all(status.failure == "submit" and "no ticket cache" in status.message for status in ended.values())
    assert (tmp_path / "runs").read_text() == "\n"


def test_a_submit_is_sent_again_although_the_schedd_answers_no_history_query(session, first, second, tmp_path):
    home, new_manager = session
    home.leads_to(first)
    client_class, failures = ToolsClient if home.kind == "queued_condor" else HelperClient, [ScheddError("No answer")]

    def submit(*arguments, real=client_class.submit):
        if failures:
            raise failures.pop()
        return real(*arguments)

    with pytest.MonkeyPatch.context() as patch, new_manager(htcondor_collector=collector_of(second)) as manager:
        patch.setattr(client_class, "submit", submit)
        assert outcomes(manager.launch({"job": shell("true", tmp_path)})) == {"job": "queued"}
    assert len(pools.queue(second)) == 1 and not failures
