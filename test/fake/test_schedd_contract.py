"""FakeSchedd and the three real clients get the same requests, and have to give the same answers."""

import contextlib

import pytest
from support import wait_for

from pulsar_like.htcondor import Destination, JobSpec, ScheddError, SubmitRejected
from pulsar_like.htcondor.core.quoting import quote_arguments
from pulsar_like.htcondor.eventlog.events import read_text
from pulsar_like.htcondor.eventlog.log_file import EventLog
from pulsar_like.htcondor.eventlog.summary import AD_ATTRIBUTES, EventLogSummary
from pulsar_like.htcondor.schedd.base import RELEASE, REMOVE
from pulsar_like.htcondor.schedd.bindings_reader import read_with_bindings
from pulsar_like.htcondor.schedd.tools import ToolsClient
from pulsar_like.htcondor.submitfile.description import Describer, render
from pulsar_like.htcondor.testing import FakeSchedd
from pulsar_like.htcondor.testing.descriptions import split_arguments

WAITING = "executable = /bin/true\nrequirements = false\n"
WHOLE_HISTORY = "ClusterId < 0"
#: What the fake's jobs do in place of running these shell lines.
PROGRAMS = {"exit 0": {}, "exit 3": {"exit_code": 3}, "kill -9 $$": {"signal": 9}}


def eventually(client, condition):
    """Wait while the pool works. The fake's work is done here."""

    def look():
        if isinstance(client, FakeSchedd):
            client.timer.sleep(1)
            for job in client.start_all():
                line = job.command[-1]
                if line in PROGRAMS:
                    job.finish(**PROGRAMS[line])
        return condition()

    return wait_for(look, 5 if isinstance(client, FakeSchedd) else 60)


def rows(ads, *names):
    return [tuple(ad.get(name) for name in names) for ad in sorted(ads, key=lambda ad: ad["ProcId"])]


def queue(client, constraint, *names):
    return rows(client.query(constraint, ["ProcId", *names]), *names)


EXPRESSIONS = {
    "true": [
        *('"aB" == "Ab"', '"a" < "B"', "1 == 1.0", "true == 1", "Absent || true", "true || error", "2 && 1", "!0"),
        *("Absent =?= undefined", "Absent is undefined", '1 isnt "1"', "isUndefined(MY.Absent)", "isString(Text)"),
        *('member("A", {1, "a"})', 'regexp("^X.", Text, "i")', 'stringListMember("b", "a, b")', "isError(1/0)"),
        *("true || false && false", "1 < 2 == 2 < 3", "time() - QDate < 600", "isInteger(tWiCe)", "- 1 < 0"),
        *(r'Text == "x \"y\" \z"', "1e3 == 1000", "isUndefined(TARGET.Absent)"),
    ],
    "false": [
        *('"a" =?= "A"', "1 =?= 1.0", "true =?= 1", "Absent && false", "false && error", "member(3, {1,2})"),
        *("isString(Absent)", 'regexp("^X", Text)', 'regexp("^(ab)?+.*b", "ab")', "Absent =!= undefined", "!5"),
    ],
    "undefined": [
        *("Absent == 1", "Absent && true", "false || Absent", "!Absent", "Absent + 1", "ifThenElse(Absent, 1, 2)"),
        *("Absent ? 1 : 2", 'regexp("a", Absent)', "member(Absent, {1})", 'strcat("a", Absent)'),
    ],
    "error": [
        *('"a" == 1', '"a" + "b"', "1 / 0", "error || true", "Absent && error", '"a" && true', '!"a"'),
        *('ifThenElse("a", 1, 2)', 'regexp("a", 1)'),
    ],
    "7": [
        *("1 + 2 * 3", "10 - 2 - 1", "15 / 2", "-(-15 / 2)", "15 % 8", "Absent ?: 7", "7 ?: 1", "Twice - 1"),
        *("false ? 1 : true ? 7 : 2", "ifThenElse(2, 7, error)", 'int("7.5")', "max({1, 7})", "min({9, 7})"),
        'size("seventh")',
    ],
    "7.5": ["15 / 2.0", "real(15) / 2"],
    '"a1true"': ['strcat("a", string(1), true)'],
}


@pytest.mark.core
def test_expressions_have_the_same_values(client):
    cases = [(text, value) for value, texts in EXPRESSIONS.items() for text in texts]
    attributes = 'My.Text = "x \\"y\\" \\z"\nMy.Four = 4\nMy.Twice = 2 * Four\n'
    client.submit(f"{WAITING}{attributes}hold = true\nqueue {len(cases)}\n")
    for relation, expected in (("=!=", []), ("=?=", cases)):
        terms = [f"ProcId == {proc} && ({text}) {relation} {value}" for proc, (text, value) in enumerate(cases)]
        assert [cases[proc] for (proc,) in queue(client, " || ".join(terms), "ProcId")] == expected


def test_our_descriptions_give_the_same_ads(client, tmp_path):
    settings = {"request_memory": "1.5G", "request_disk": "2M", "request_cpus": 2, "+Group": '"a b"', "+Ratio": -0.5}
    describer = Describer(Destination(settings, {"requirements": "MY.Absent =?= 1"}))
    arguments = [["plain", ""], ["two words", "it's", 'a "quote"'], ["$(Cluster)", "$$(Arch)", "a,b", "café \\"]]
    specs = [JobSpec(["/bin/echo", *words], str(tmp_path)) for words in arguments]
    log = f"{tmp_path}/$(odd) name.log"
    shared = {**describer.shared_commands(specs[0]), "log": log.replace("$", "$(DOLLAR)"), "My.Index": "$(ProcId)"}
    cluster, count = client.submit(render(shared, [describer.own_commands(spec) for spec in specs]))
    assert count == 3
    assert [split_arguments(text) for (text,) in queue(client, "true", "Arguments")] == arguments
    names = ("ClusterId", "Cmd", "Iwd", "UserLog", "RequestMemory", "RequestDisk", "RequestCpus", "Group", "Ratio")
    values = (cluster, "/bin/echo", str(tmp_path), log, 1536, 2048, 2, "a b", -0.5)
    assert queue(client, "true", *names, "Absent", "Index") == [(*values, None, proc) for proc in range(3)]
    assert queue(client, "ProcId == 0", "Requirements")[0][0].startswith("/Expr(")


@pytest.mark.parametrize(
    "lines, words",
    [("requirements = 1 == == 2", "Parse error"), ("initialdir = /no/such/directory", "/no/such/directory")],
)
def test_a_bad_description_is_rejected_whole(client, lines, words):
    with pytest.raises(SubmitRejected, match=words):
        client.submit(f"{WAITING}{lines}\nqueue 2\n")
    assert queue(client, "true") == []


def test_a_bad_constraint_is_an_error_and_no_match_is_none(client):
    def calls(constraint):
        yield lambda: client.query(constraint, ["ProcId"])
        yield lambda: client.history(constraint, ["ProcId"], WHOLE_HISTORY)
        yield lambda: client.machines(constraint, ["Name"])
        yield lambda: client.act(REMOVE, constraint)
        yield lambda: client.edit(constraint, "Note", "1")

    for call in calls("1 == == 2"):
        with pytest.raises(ScheddError):
            call()
    assert not any(call() for call in calls("false"))
    assert client.name() and eventually(client, lambda: client.machines("Cpus >= 0", ["Machine"]))[0]["Machine"]


@pytest.mark.core
def test_release_edit_remove_and_history(client):
    cluster, _ = client.submit(f"{WAITING}hold = true\nqueue 3\n")
    ours = f"ClusterId == {cluster}"
    for _ in range(2):
        client.act(RELEASE, f"{ours} && ProcId == 1")
    client.edit(f"{ours} && ProcId > 0", "Note", '"a \\"b\\""')
    assert queue(client, ours, "JobStatus", "Note") == [(5, None), (1, 'a "b"'), (5, 'a "b"')]
    assert queue(client, "HoldReasonCode =?= 15 && JobStatus == 5", "ProcId") == [(0,), (2,)]
    for proc in range(3):
        client.act(REMOVE, f"{ours} && ProcId == {proc}")
        eventually(client, lambda: len(queue(client, ours)) == 2 - proc)  # noqa: B023
    gone = client.history(ours, ["ProcId", "JobStatus", "LastJobStatus", "RemoveReason"], "ProcId == 0")
    assert [(ad["ProcId"], ad["JobStatus"], ad["LastJobStatus"]) for ad in gone] == [(2, 3, 5), (1, 3, 1)]
    assert all("by pulsar_like" in ad["RemoveReason"] for ad in gone)


RUNS = "JobStatus == 2"
#: A job's shell line and commands, and then its phase, exit code, signal, hold codes and the start of its reason.
STORIES = [
    ("exit 0", {}, ("terminated", 0, None, None, "")),
    ("exit 3", {}, ("terminated", 3, None, None, "")),
    ("kill -9 $$", {}, ("terminated", None, 9, None, "")),
    ("sleep 600", {}, ("running", None, None, None, "")),
    ("exit 0", {"requirements": "MY.Go =?= 1"}, ("terminated", 0, None, None, "")),
    ("exit 0", {"requirements": "MY.Go =?= 2"}, ("queued", None, None, None, "")),
    ("exit 0", {"hold": "true", "periodic_release": "true"}, ("terminated", 0, None, None, "")),
    ("exit 0", {"My.Needs": '"$$(Unheard)"'}, ("held", None, None, (0, 0), "Cannot expand $$ expression (Unheard)")),
    ("exit 3", {"on_exit_hold": "ExitCode != 0"}, ("held", 3, None, (3, 0), "The job attribute OnExitHold expr")),
    ("sleep 600", {"allowed_job_duration": "1"}, ("held", None, None, (46, 0), "The job exceeded")),
    (
        "sleep 600",
        {"periodic_hold": RUNS, "periodic_hold_subcode": "40 + 2", "periodic_hold_reason": '"enough"'},
        ("held", None, None, (3, 42), "enough"),
    ),
    ("sleep 600", {"periodic_remove": RUNS}, ("aborted", None, None, None, "The job attribute PeriodicRemove expr")),
    (
        "exit 0",
        {"hold": "true", "periodic_remove": "true", "My.PeriodicRemoveReason": '"too old"'},
        ("aborted", None, None, None, "too old"),
    ),
]


def test_jobs_end_the_same_in_their_ads_and_in_both_readers_of_their_log(client, tmp_path):
    log, tag = str(tmp_path / "events.log"), "pl-" + "0" * 20
    shared = {"executable": "/bin/sh", "transfer_executable": "false", "initialdir": str(tmp_path), "log": log}
    shared.update(submit_event_notes=tag, submit_event_user_notes=tag, request_memory="128")
    clusters = [
        client.submit(render({**shared, **commands}, [{"My.Arguments": quote_arguments(["-c", line])}]))[0]
        for line, commands, _ in STORIES
    ]
    ours, names = f"ClusterId >= {clusters[0]}", ["ClusterId", "ProcId", *AD_ATTRIBUTES]
    client.edit(ours, "Go", "1")

    def from_ads():
        queued = client.query(ours, names)
        ads = client.history(ours, names, f"ClusterId < {clusters[0]}") + queued
        return {(ad["ClusterId"], 0): EventLogSummary.from_ad(ad) for ad in ads}

    def from_log(reader):
        followed = EventLog(log, reader)
        followed.poll()
        assert not followed.suspect and {summary.tag for summary in followed.summaries.values()} == {tag}
        return followed.summaries

    def stories(summaries):
        for cluster, (_, _, expected) in zip(clusters, STORIES, strict=True):
            job = summaries[cluster, 0]
            hold = job.hold if job.phase == "held" else None
            reason = (hold.reason if hold else job.remove_reason)[: len(expected[-1])]
            yield job.phase, job.exit_code, job.signal, hold and (hold.code, hold.subcode), reason

    in_ads = [story for _, _, story in STORIES]
    # Only its ad has the exit code of a job that is held on exit.
    in_log = [(phase, None if phase == "held" else code, *rest) for phase, code, *rest in in_ads]
    for source, expected in ((lambda: from_log(read_text), in_log), (from_ads, in_ads)):
        with contextlib.suppress(AssertionError):  # The comparison below shows the difference.
            eventually(client, lambda: list(stories(source())) == expected)  # noqa: B023
        assert list(stories(source())) == expected
    assert list(stories(from_log(read_with_bindings))) == in_log
    for summaries in (from_ads(), from_log(read_text), from_log(read_with_bindings)):
        assert summaries[clusters[0], 0].provisioned_memory_mib == 128 and summaries[clusters[0], 0].usage.host


def test_a_spooled_job_waits_for_its_input_and_then_for_a_fetch(client, tmp_path):
    commands = {"executable": "/bin/sh", "transfer_executable": "false", "initialdir": str(tmp_path)}
    commands["leave_in_queue"] = "JobStatus == 4 && isUndefined(StageOutFinish)"
    cluster, _ = client.submit(render(commands, [{"My.Arguments": quote_arguments(["-c", "exit 3"])}]), spool=True)
    ours = f"ClusterId == {cluster}"
    if not isinstance(client, ToolsClient):  # condor_submit has already sent the files.
        client.act(RELEASE, ours)
        assert queue(client, ours, "JobStatus", "HoldReasonCode") == [(5, 16)]
    client.spool(cluster)
    eventually(client, lambda: queue(client, "StageInFinish > 0", "JobStatus", "ExitCode") == [(4, 3)])
    client.retrieve(ours)
    eventually(client, lambda: not queue(client, ours))
    assert client.history(ours, ["StageOutFinish"], f"ClusterId < {cluster}")[0]["StageOutFinish"]
