"""The job commands, as a user runs them."""

import os
import pty
import re
import signal
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import pools, until_file, wait_for
from support.commands import COMMAND, cli, cli_json, finish, start

from pulsar_like.cli import main
from pulsar_like.sandbox import Sandbox


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def outputs(report):
    return [Path(subjob["stdout"]).read_text() for subjob in report["subjobs"]]


def test_without_a_pool_it_runs_locally_and_says_so():
    out, err = cli("run", "--env", "A=b c", "--memory", "1G", "sh", "-c", "echo $A; echo oops >&2; exit 3", code=1)
    assert out == "b c\n"
    assert all(words in err for words in ("run locally", "cannot honour request_memory", "oops", "code 3", "retry"))


def test_json_has_the_documented_fields():
    report = cli_json("run", "--name", "align", "--", "sh", "-c", "echo noise; kill -9 $$", code=1)
    assert (report["name"], report["state"]) == ("align", "failed")
    expected = {"index": 0, "state": "failed", "failure": "killed", "exit_code": None, "signal": 9, "external_id": None}
    assert expected.items() <= report["subjobs"][0].items() and outputs(report) == ["noise\n"]
    assert cli_json("status", "align") == cli_json("wait", "align", code=1) == cli_json("status")[0] == report


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_each_as_people_save_it(encoding):
    Path("each").write_bytes("\r\ncafé $HOME \r\n\r\n  \r\n{} 'two'".encode(encoding))
    named = ["--encoding", encoding] if encoding == "cp1252" else []
    assert outputs(cli_json("run", "--each", "each", *named, "echo", "<{}>")) == ["<café $HOME>\n", "<{} 'two'>\n"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["submit", "true"], "use `run`"),
        (["run", "--walltime", "soon", "true"], "request_walltime = 'soon'"),
        (["run", "--set", "priority", "true"], "--set priority: expected KEY=VALUE"),
        (["run", "--each", "absent", "true"], "--each absent cannot be read"),
        (["run", "--each", os.devnull, "true"], "has no lines"),
        (["run", "-c", "absent.yml", "true"], "absent.yml cannot be read"),
        (["status", "nothing"], "no job 'nothing'"),
        (["run", "--table", "a", "--each", "b", "true"], "not both"),
        (["run", "--key", "a", "true"], "--key names a column of --table"),
        (["run", "--update", "true"], "--update needs the --name"),
        (["forget", "--older-than", "30"], "needs a unit"),
        (["forget"], "either the names of jobs or --older-than"),
        (["run"], "COMMAND"),
    ],
)
def test_wrong_usage_exits_with_2(arguments, words):
    assert words in cli(*arguments, code=2)[1]


def test_failures_are_grouped_by_cause_and_the_remedy_works():
    Path("rows.csv").write_text("line,time\nexit 0,1h\nexit 1,1h\nexit 1,1h\ntest -e go || sleep 100,1\n")
    err = cli("run", "--name", "job", "--table", "rows.csv", "--walltime", "{time}", "sh", "-c", "{line}", code=1)[1]
    assert "2 failed (exit_code): subjobs 1-2" in err and "1 failed (walltime): subjob 3" in err
    remedy = re.search("more time: pulsar-like (.*)", err)[1]
    Path("go").touch()
    cli(*remedy.replace("TIME", "1h").split())
    assert [subjob["attempt"] for subjob in cli_json("status", "job")["subjobs"]] == [1, 1, 1, 2]
    assert "not an index" in cli("cancel", "--index", "3-1", "job", code=2)[1]
    assert "has no subjob 4" in cli("status", "--index", "4", "job", code=2)[1]
    assert "another command" in cli("run", "--name", "job", "true", code=2)[1]
    cli("wait", "--index", "0,3", "job")
    cli("forget", "job")
    assert cli_json("status") == []


def test_ctrl_c_cancels_a_local_job():
    process = start("run", "--name", "job", "sh", "-c", "touch started; sleep 1000")
    wait_for(Path("started").exists)
    process.send_signal(signal.SIGINT)
    finish(process, 130)
    assert cli_json("status", "job")["state"] == "cancelled"


def test_a_terminal_gets_a_bar_and_no_control_character_of_the_jobs(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    process = start("run", "--name", "[red]x", "printf", r"\033]0;title\007", stdout=theirs, stderr=theirs)
    os.close(theirs)
    screen = subprocess.run(["cat"], stdin=ours, capture_output=True).stdout.decode()
    os.close(ours)
    finish(process)
    assert "━" in screen and "[red]x" in screen and r"\x1b]0;title\x07" in screen and "\x1b]" not in screen


def test_submit_status_cancel_on_the_pool(pool, store):
    Path("pool.yml").write_text(f"store: {store}\nmanagers:\n  big: {{type: queued_condor, request_memory: 1 TB}}\n")
    name = cli("submit", "-c", "pool.yml", "--cpus", "2", "true")[0].strip()
    assert [ad["RequestCpus"] for ad in pools.queue(pool, "true", "RequestCpus")] == [2]
    assert "the most on offer is 8 GiB" in cli("status", "--store", store, name)[0]
    assert "still queued" in cli("forget", "--store", store, name, code=2)[1]
    assert cli_json("cancel", "--store", store, name)["state"] == "cancelled"
    assert pools.queue(pool) == []
    assert cli_json("reconcile", "--store", store) == {"adopted": 0, "not_submitted": 0, "removed": [], "problems": []}


def test_files_and_a_refused_subjob_on_the_pool(pool):
    Path("a.in").write_text("text")
    Path("each").write_text("a\nb,c\n")
    options = ["--name", "job", "--each", "each", "--input", "{}.in", "--output", "{}.out"]
    assert "holds a comma" in cli("submit", *options, "cp", "{}.in", "{}.out", code=1)[1]
    cli("wait", "--index", "0", "job")
    assert Path("a.out").read_text() == "text"


@pytest.mark.daemons
def test_a_pool_that_is_down_is_an_error_and_the_job_goes_in_later(tmp_path, monkeypatch):
    with Sandbox(tmp_path / "pool") as pool:
        monkeypatch.setenv("CONDOR_CONFIG", str(pool.config_file))
    err = cli("run", "--name", "job", "--set", "outage_grace=1", "touch", "ran", code=3)[1]
    assert "pulsar-like wait job" in err and not Path("ran").exists()
    monkeypatch.delenv("CONDOR_CONFIG")
    assert "CONDOR_CONFIG" in cli("sandbox", "up", "pool")[0]
    try:
        cli("wait", "job")
    finally:
        cli("sandbox", "down", "pool")
    assert Path("ran").exists()


@pytest.mark.daemons
def test_run_in_a_sandbox():
    report = cli_json("run", "--sandbox", "--name", "job", "echo", "hello")
    assert (report["subjobs"][0]["external_id"], outputs(report)) == ("1.0", ["hello\n"])
    cli("reconcile")
    cli("forget", "job")


def local_job(*options):
    """Starts three subjobs that run one at a time until `go` exists, and returns when the first does."""
    Path("one.yml").write_text("manager: {type: local, num_concurrent_jobs: 1}")
    Path("each").write_text("0\n1\n2\n")
    arguments = ["run", "-c", "one.yml", "--name", "job", "--each", "each", *options]
    process = start(*arguments, "--", "sh", "-c", f"touch started.{{}}; {until_file('go')}")
    wait_for(lambda: list(Path().glob("started.*")))
    return process


def failures(report):
    return [subjob["failure"] or subjob["state"] for subjob in report["subjobs"]]


def test_ctrl_c_in_a_mere_waiter_leaves_a_local_job_alone():
    runner, waiter = local_job(), start("wait", "job")
    assert "job:" in waiter.stderr.readline()
    waiter.send_signal(signal.SIGINT)
    finish(waiter, 130)
    Path("go").touch()
    finish(runner)


@pytest.mark.parametrize(("then", "rest"), [(["wait", "--index", "1"], "complete"), (["cancel"], "cancelled")])
def test_after_a_kill_only_the_local_subjobs_that_were_sent_are_unknown(then, rest):
    runner = local_job("--max-in-flight", "1")
    runner.kill()
    finish(runner, None)
    assert failures(cli_json("status", "job")) == ["unknown", "submit", "submit"]
    Path("go").touch()
    cli(*then, "job")
    assert failures(cli_json("status", "job")) == ["unknown", rest, rest]


def test_after_a_kill_the_same_command_runs_the_local_subjobs_that_were_only_queued():
    runner = local_job()
    wait_for(lambda: cli_json("status", "job", code=None)["counts"] == {"running": 1, "queued": 2})
    runner.kill()
    finish(runner, None)
    Path("go").touch()
    finish(local_job(), 1)
    assert failures(cli_json("status", "job", code=None)) == ["unknown", "complete", "complete"]


def test_a_retry_ends_with_a_report_although_an_update_drops_its_row():
    Path("local.yml").write_text("manager: {type: local}")
    Path("each").write_text("a\nb\n")
    script = f"test {{}} = a && exit; test -e mended || exit 1; touch began; {until_file('never')}"
    command = ["run", "-c", "local.yml", "--name", "job", "--each", "each", "--update", "--", "sh", "-c", script]
    cli(*command, code=1)
    Path("mended").touch()
    retrying = start("retry", "job")
    wait_for(Path("began").exists)
    Path("each").write_text("a\n")
    cli(*command)
    finish(retrying)


def test_a_local_jobs_name_is_not_taken_for_a_job_on_the_pool(pool):
    Path("local.yml").write_text("manager: {type: local}")
    cli("run", "-c", "local.yml", "--name", "job", "true")
    assert "run locally" in cli("submit", "--name", "job", "true", code=2)[1]


@pytest.mark.daemons
def test_a_job_whose_sandbox_was_killed_has_failed():
    runner = local_job("--sandbox", "--max-in-flight", "1")
    runner.kill()
    finish(runner, None)
    assert failures(cli_json("wait", "job", code=1)) == ["unknown", "submit", "submit"]
    assert "sandbox has ended" in cli("retry", "job", code=2)[1]
    cli("forget", "job")


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ('"$@" run echo x >&- 2>&-', 0),
        ('"$@" run echo x >/dev/full', 2),
        ('mkdir gone; cd gone; rmdir ../gone; "$@" status && "$@" run true', 2),
    ],
)
def test_odd_surroundings_give_no_traceback(line, code):
    cli(*COMMAND, program=["sh", "-c", line, "sh"], code=code)


def test_the_help_lists_an_administrators_commands_apart():
    text = CliRunner().invoke(main, ["--help"]).stdout.partition("Commands for running jobs:")[2]
    for_jobs, for_administrators = (re.findall(r"(?m)^  (\w+) ", part) for part in text.split("for administrators:"))
    assert for_administrators == ["queue", "check", "vendor", "plug"]
    assert sorted(for_jobs + for_administrators) == sorted(main.list_commands(None))
