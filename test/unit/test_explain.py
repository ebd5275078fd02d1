"""`explain`, from Python and from the command line."""

import json
import sys

import pytest
from click.testing import CliRunner
from support.recorded import DIRECTORY, EXIT_0, EXIT_3, EXPECTED, SUBMIT, held, recorded

from pulsar_like import ConfigurationError, explain
from pulsar_like.cli import main

SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
    "spaces for tabs": lambda text: text.expandtabs().encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "job.log"


def command(*arguments):
    return CliRunner().invoke(main, ["explain", *map(str, arguments)])


def test_a_byte_that_does_not_decode_spoils_only_its_letter(path):
    original = DIRECTORY / "format-json.log"
    path.write_bytes(original.read_text(encoding="utf-8").encode("cp1252"))
    assert explain(path) == [job._replace(message=job.message.replace("é", "\ufffd")) for job in explain(original)]


def test_json_has_the_expected_answer_for_every_log():
    result = command("--json", *(DIRECTORY / name for name in EXPECTED))
    assert (result.exit_code, result.stderr) == (0, "")
    found = {(job["log"], job["external_id"]): job for job in json.loads(result.stdout)}
    expected = {
        (str(DIRECTORY / name), job_id): job["explain"]
        for name in EXPECTED
        for job_id, job in EXPECTED[name]["jobs"].items()
    }
    assert list(found) == list(expected)
    for key, answer in expected.items():
        assert answer.items() <= found[key].items()
        assert {"state", "failure", "exit_code", "signal", "message"} <= found[key].keys()


def test_a_line_for_each_job():
    lines = command(DIRECTORY / "multi-proc.log").stdout.splitlines()
    assert lines[:2] == ["40.0  complete", "40.1  failed (exit_code)  The job exited with code 1."]
    assert len(lines) == 4


@pytest.mark.parametrize("form", ["xml", "json", "old-dates", "utc-subsecond"])
def test_every_format_gives_reasons_and_resource_use(form):
    complete, _, _, on_hold, *_ = explain(DIRECTORY / f"format-{form}.log")
    assert 'café <b> & "quoted" {x}' in on_hold.message
    unknown = [name for name, value in complete.usage._asdict().items() if value is None]
    assert unknown == (["started_at", "ended_at"] if form == "old-dates" else [])  # Those dates have no year.


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("form", ["xml", "json", "old-dates"])
def test_however_it_was_saved(form, how, path, caplog):
    path.write_bytes(SAVED[how](recorded(f"format-{form}.log")))
    assert explain(path) == explain(DIRECTORY / f"format-{form}.log")
    assert not caplog.text


@pytest.mark.parametrize(
    "form, frame",
    [
        ("xml", lambda text: f'<?xml version="1.0"?>\n<!DOCTYPE classads SYSTEM "x">\n<classads>\n{text}</classads>\n'),
        ("json", lambda text: text.replace("\n}\n", "\n}\n...\n")),
    ],
)
def test_with_a_header_or_separators(form, frame, path, caplog):
    path.write_text(frame(recorded(f"format-{form}.log")), encoding="utf-8")
    assert explain(path) == explain(DIRECTORY / f"format-{form}.log")
    assert not caplog.text


def test_jobs_that_had_the_same_id_are_all_told(path):
    path.write_text(SUBMIT + EXIT_3 + SUBMIT + EXIT_0)
    assert [status.exit_code for status in explain(path)] == [3, 0]


def test_it_goes_on_past_damage_with_a_warning(path):
    path.write_text(SUBMIT + EXIT_0[:90] + "\0\0junk\n" + EXIT_3 + SUBMIT[:50])
    result = command("--json", path)
    assert [job["exit_code"] for job in json.loads(result.stdout)] == [3]
    assert result.exit_code == 0
    assert "skipped 1 damaged part" in result.stderr and "ends in the middle of an event" in result.stderr


def test_an_empty_log(path):
    path.touch()
    assert command("--json", path).stdout == "[]\n"
    assert "No job" in command(path).stdout


@pytest.mark.parametrize("content, words", [(None, "cannot be read"), (b"\x1f\x8b hello\n", "not an HTCondor event")])
def test_what_is_no_log(path, content, words):
    if content:
        path.write_bytes(content)
    result = command("--json", path)
    assert (result.exit_code, result.stdout) == (2, "")
    assert f"{path} " in result.stderr and words in result.stderr


def test_a_log_past_the_limit_is_refused_unread(path):
    with open(path, "wb") as file:
        file.truncate(sys.modules[explain.__module__].MAX_LOG_BYTES + 1)
    with pytest.raises(ConfigurationError, match="limit of 1 GiB"):
        explain(path)


def test_a_reason_cannot_steer_the_terminal_or_show_a_password(path):
    path.write_text(held(13, 2, "\x1b[2J fetching https://me:hunter2@example.org/data failed"))
    printed = command(path).stdout
    assert "example.org/data" in printed and "\x1b" not in printed and "hunter2" not in printed
