"""Both readers on the recorded logs: whole, growing, and damaged."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.recorded import (
    ABORTED,
    DIRECTORY,
    EXECUTE,
    EXIT_0,
    EXIT_3,
    EXPECTED,
    SUBMIT,
    TEXT_LOGS,
    event,
    held,
    recorded,
)
from support.seeded import SEEDED

from pulsar_like.htcondor.core.policy import parse_terms
from pulsar_like.htcondor.eventlog import events, formats
from pulsar_like.htcondor.eventlog.log_file import EventLog
from pulsar_like.htcondor.eventlog.summary import EventLogSummary, fold
from pulsar_like.htcondor.policy.outcomes import status_of
from pulsar_like.htcondor.schedd import bindings_reader
from pulsar_like.sandbox.pytest_plugin import unavailable


@pytest.fixture(scope="module")
def bindings():
    try:
        import htcondor2
    except ImportError:
        unavailable("no htcondor2")
    return htcondor2


@pytest.fixture(params=["text", "bindings"])
def reader(request):
    if request.param == "text":
        return events.read_text
    request.getfixturevalue("bindings")
    return bindings_reader.read_with_bindings


class Followed(EventLog):
    def __init__(self, path, reader):
        super().__init__(str(path), reader)
        self.file = path

    def gets(self, *texts, mode="ab"):
        with open(self.path, mode) as file:
            file.write("".join(texts).encode(errors="surrogateescape"))
        self.poll()
        return outcomes(self)


@pytest.fixture
def log(tmp_path, reader):
    return Followed(tmp_path / "job.log", reader)


def statuses(log):
    return {f"{s.cluster}.{s.proc}": status_of(s, parse_terms("")) for s in log.summaries.values()}


def outcomes(log):
    return {job: status.failure or status.state for job, status in statuses(log).items()}


def whole(name, reader=events.read_text):
    log = EventLog(str(DIRECTORY / name), reader)
    log.poll()
    return log


def test_every_log_has_an_expected_answer():
    assert {path.name for path in DIRECTORY.glob("*.log")} == set(EXPECTED)


@pytest.mark.parametrize("name", EXPECTED)
def test_the_expected_answer(name, reader):
    log, jobs = whole(name, reader), EXPECTED[name]["jobs"]
    found = {job: status._asdict() for job, status in statuses(log).items()}
    assert found.keys() == jobs.keys()
    for job, expected in jobs.items():
        assert {key: found[job][key] for key in expected["explain"]} == expected["explain"]
    assert not log.suspect


@pytest.mark.parametrize("name", [name for name in EXPECTED if not name.startswith(("format", "dag"))])
def test_the_schedds_last_word_gives_the_same_answer(name):
    for expected in EXPECTED[name]["jobs"].values():
        status = status_of(
            EventLogSummary.from_ad({"ClusterId": 1, "ProcId": 0, **expected["schedd"]}), parse_terms("")
        )
        assert {key: getattr(status, key) for key in expected["explain"]} == expected["explain"]


@pytest.mark.parametrize("name", TEXT_LOGS)
def test_both_readers_give_the_same_events(name, bindings, monkeypatch):
    from_text = events.read_text(recorded(name))
    if any(number in bindings_reader._WITH_DETAILS for number, *_ in from_text[0]):
        monkeypatch.delattr(events, "read_text")  # Falling back to it would prove nothing.
    assert bindings_reader.read_with_bindings(recorded(name)) == from_text


@pytest.mark.parametrize("name", EXPECTED)
def test_the_events_are_those_that_htcondor_reads(name, bindings):
    with bindings.JobEventLog(str(DIRECTORY / name)) as log:
        theirs = [
            (int(e.type), e.cluster, e.proc, events.details_from_attributes(int(e.type), e)) for e in log.events(0)
        ]
    ours, damage = formats.read_events((DIRECTORY / name).read_bytes(), events.read_text)
    assert ([_comparable(*found[:3], found[4]) for found in ours], damage) == ([_comparable(*e) for e in theirs], 0)


def _comparable(number, cluster, proc, details):
    """The bindings drop the resource table of an eviction, and keep only its CPU time."""
    return number, cluster, proc, details[0] if number == events.EVICTED else details


@pytest.mark.parametrize("name", EXPECTED)
def test_a_log_that_arrives_byte_by_byte(name, tmp_path, reader):
    data, seen = (DIRECTORY / name).read_bytes(), []

    def noting(text):
        found, damage = reader(text)
        seen.extend(found)
        return found, damage

    log = EventLog(str(tmp_path / name), noting)
    with open(log.path, "wb", buffering=0) as file:
        for index in range(len(data)):
            file.write(data[index : index + 1])
            log.poll()
    assert (statuses(log), log.suspect) == (statuses(whole(name)), False)
    assert seen == (events.read_text(recorded(name))[0] if name in TEXT_LOGS else [])


@pytest.mark.parametrize("name", ["multi-proc.log", "format-xml.log", "format-json.log"])
def test_the_size_of_the_pieces_makes_no_difference(name, monkeypatch):
    expected = statuses(whole(name))
    for size in range(1, 3000, 53):
        monkeypatch.setattr(formats, "_PIECE_BYTES", size)
        log = whole(name)
        assert (statuses(log), log.suspect) == (expected, False)


def test_resource_use(reader):
    [status] = statuses(whole("hold-memory.log", reader)).values()
    assert status.usage[:6] == (0, 7, 305, "localhost", 1, 128)


@pytest.mark.parametrize(
    "address, host",
    [
        ("<192.0.2.1:9618?addrs=192.0.2.1-9618&alias=node.example.org&sock=startd>", "node.example.org"),
        ("<192.0.2.1:9618>", "192.0.2.1"),
        ("<[2001:db8::1]:9618>", "[2001:db8::1]"),
    ],
)
def test_the_host_of_an_old_log_without_slot_names(log, address, host):
    used = EXIT_0.replace("Usr 0 00:00:00, Sys 0 00:00:00", "Usr 1 02:03:04, Sys 0 00:01:01", 1)
    log.gets(
        f"001 (001.000.000) 12/25 01:37:05 Job executing on host: {address}\n...\n", used.replace("2026-12-", "12/")
    )
    assert statuses(log)["1.0"].usage[:6] == (93845, 3600, 0, host, 1, None)


def test_the_run_time_from_the_ad_of_a_job_that_was_held_and_then_removed():
    ad = {"ClusterId": 1, "ProcId": 0, "JobStatus": 3, "LastJobStatus": 5, "EnteredCurrentStatus": 9000}
    summary = EventLogSummary.from_ad({**ad, "JobCurrentStartDate": 1000, "LastRemoteWallClockTime": 7.0})
    assert summary.usage.wall_seconds == 7


def test_the_first_ending_counts(log):
    assert log.gets(SUBMIT, EXECUTE, EXIT_0, ABORTED, EXIT_3) == {"1.0": "complete"}


def test_a_job_with_no_submit_event(log):
    assert log.gets(ABORTED) == {"1.0": "removed"}


def test_an_id_that_is_used_again(log):
    assert log.gets(SUBMIT, EXIT_3, SUBMIT) == {"1.0": "queued"}


def test_an_unchanged_log_is_not_opened(log, monkeypatch):
    log.gets(SUBMIT, EXECUTE[:20])
    version = log.version
    monkeypatch.setattr(log, "_read", None)
    log.poll()
    assert log.version == version


def test_truncated(log):
    log.gets(SUBMIT, EXECUTE)
    assert (log.gets(SUBMIT, mode="wb"), log.suspect) == ({"1.0": "queued"}, True)
    assert log.gets(EXIT_3) == {"1.0": "exit_code"}


@pytest.mark.parametrize("more", ["", EXIT_0.replace("(001.", "(002.")])
def test_overwritten_with_as_much_or_more(log, more):
    log.gets(SUBMIT, EXECUTE)
    os.utime(log.path, (1, 1))
    log.poll()
    other = (SUBMIT + EXECUTE).replace("(001.", "(002.")
    assert (log.gets(other, more, mode="wb").keys(), log.suspect) == ({"2.0"}, True)


def test_replaced(log, tmp_path):
    log.gets(SUBMIT, EXECUTE)
    (tmp_path / "new").write_text(SUBMIT + EXECUTE)
    os.replace(tmp_path / "new", log.path)
    assert (log.gets(EXIT_0), log.suspect) == ({"1.0": "complete"}, True)


def test_absent_then_there_then_deleted(log):
    log.poll()
    assert isinstance(log.error, FileNotFoundError)
    assert (log.gets(SUBMIT), log.error, log.suspect) == ({"1.0": "queued"}, None, False)
    log.file.unlink()
    log.poll()
    assert isinstance(log.error, FileNotFoundError)
    assert (log.gets(EXIT_0), log.suspect) == ({"1.0": "complete"}, True)


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_not_a_file(log, make):
    make(log.path)
    log.poll()
    assert "not a regular file" in str(log.error)


@pytest.mark.parametrize("junk", ["junk\n", '{"a": 1}\n', "\0" * 500, "\udcff\udcfe", "0", "005 (001.0"])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_junk_is_noticed_and_loses_no_event(log, junk, place):
    parts = [SUBMIT, EXECUTE, EXIT_3]
    parts.insert(place, junk)
    assert (log.gets(*parts), log.suspect) == ({"1.0": "exit_code"}, True)
    assert log.summaries[1, 0].event_count == 3


@pytest.mark.parametrize(
    "torn", [EXIT_0, held(34, 102), ABORTED, event("tagged.log", 28), event("hold-memory.log", 4)], ids=lambda e: e[:3]
)
def test_a_torn_event_ends_nothing_and_spares_the_next(torn, reader):
    good = EXIT_3.replace("(001.", "(002.")
    for cut in range(1, len(torn) - 1):
        found, damage = reader(torn[:cut] + good)
        assert (found, damage) == (events.read_text(good)[0], 1), torn[:cut]


@pytest.mark.parametrize("name", ["format-old-dates.log", "format-xml.log", "format-json.log"])
def test_a_hole_never_gives_one_job_the_end_of_another(name):
    data = (DIRECTORY / name).read_bytes()
    true = formats.read_events(data, events.read_text)[0]
    for start in range(0, len(data) - 1500, 17):
        length = 1 + start * 7 % 900
        found, damage = formats.read_events(data[:start] + bytes(length) + data[start + length :], events.read_text)
        assert damage and all(one in true for one in found), start
        assert found[-1] == true[-1]


@pytest.mark.parametrize("name, end", [("format-xml.log", "\n</c>\n"), ("format-json.log", "\n}\n")])
def test_a_torn_xml_or_json_event_spares_the_next(name, end):
    first, *_, last, _ = (part + end for part in recorded(name).split(end))
    expected = formats.read_events(last.encode(), events.read_text)[0]
    for cut in range(1, len(first) - 1):
        found, damage = formats.read_events((first[:cut] + last).encode(), events.read_text)
        assert found == expected and damage, first[:cut]


def test_a_reason_that_quotes_an_event_is_not_that_event(log):
    quoted = ABORTED.partition("\n")[0].replace("(001.", "(002.")
    assert log.gets(SUBMIT, held(1, reason=f"see {quoted}")) == {"1.0": "hold"}
    assert log.summaries[1, 0].hold == (1, 0, f"see {quoted}")


def test_odd_but_sound_text(log):
    unknown = "099 (001.000.000) 2026-12-25 02:37:04 An event of a later version\n...\n"
    log.gets((SUBMIT + unknown).replace("\n", "\r\n"), held(26, 5, "caf\udce9 " + "x" * 2_000_000))
    assert log.summaries[1, 0].hold.reason.startswith("caf\ufffd xxx")
    assert not log.suspect


def test_an_ending_without_an_exit_status_is_no_ending(log):
    assert (log.gets(SUBMIT, EXECUTE, EXIT_0.replace("return value 0", "")), log.suspect) == ({"1.0": "running"}, True)


def test_an_event_past_the_limit_is_skipped(log):
    assert log.gets(SUBMIT, held(26, 0, "x" * formats.MAX_EVENT_BYTES), EXIT_3) == {"1.0": "exit_code"}
    assert log.suspect


def test_no_descriptor_stays_open(tmp_path, reader):
    reader(EXIT_0)
    before = set(os.listdir("/proc/self/fd"))
    logs = [Followed(tmp_path / f"{index}.log", reader) for index in range(50)]
    for log in logs:
        assert log.gets(SUBMIT, EXECUTE, EXIT_0[:50]) == {"1.0": "running"}
    assert len(os.listdir("/proc/self/fd")) <= len(before)


@SEEDED
@given(st.sampled_from(list(EXPECTED)), st.integers(0, 5000), st.integers(0, 50), st.binary(max_size=8))
def test_no_damage_raises(name, start, length, junk):
    data = (DIRECTORY / name).read_bytes()
    start %= len(data)
    summaries = {}
    found, _ = formats.read_events(data[:start] + junk + data[start + length :], events.read_text)
    fold(found, summaries)
    for summary in summaries.values():
        assert status_of(summary, parse_terms("")).state in ("queued", "running", "held", "complete", "failed")
