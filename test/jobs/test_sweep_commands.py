"""Sheets, labels, output, pipelines and housekeeping on the command line."""

import csv
import os
import pty
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from support import pools, until_file, wait_for
from support.commands import cli, cli_json, finish, start

from pulsar_like import Client, ConfigurationError, JobSpec
from pulsar_like.cli.subjob_selection import index_arguments, picked
from pulsar_like.htcondor.core.retrying import Timer

LOCAL = {"manager": {"type": "local"}}
TABLE = ["--name", "job", "--table", "sheet", "--key", "id"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_locally(name, work):
    with Client(LOCAL) as client:
        return client.submit(work, name=name).wait()


def remedy(text, after):
    return shlex.split(re.search(f"{after}: pulsar-like (.*)", text)[1])


def test_an_index_or_a_label_picks_subjobs_unless_it_could_be_either():
    labels = ["1", "007", "2", "a,b", "liver", "2024", "0-1"]
    with Client(LOCAL) as client:
        job = client.submit([JobSpec(["true"], label=label) for label in labels])
        for text, indices in {
            "liver,3": [3, 4],
            "007": [1],
            "2": [2],
            "2024": [5],
            "a,b": [3],
            "label:1": [0],
            "index:0-1,3-4": [0, 1, 3, 4],
        }.items():
            assert picked(job, [text]) == indices, text
        for text, words in {"1": "ambiguous", "0-1": "ambiguous", "livre": "mean liver", "003": "not an"}.items():
            with pytest.raises(ConfigurationError, match=words):
                picked(job, [text])
        for group in ([0], [1, 6], [0, 1, 3]):
            assert picked(job, index_arguments([job[index] for index in group])[1:]) == group


def test_no_text_of_a_jobs_steers_the_terminal_or_the_spreadsheet():
    script = r"printf '\033]0;out\007\r\n'; printf '=1+1\033[2J\n\n' >&2; exit 1"
    labels = ["@SUM(A1)\x1b[31m\nforged", "007"]
    run_locally("+job", [JobSpec(["sh", "-c", script], label=label) for label in labels])
    for arguments in (["status", "--failed"], ["logs"], ["usage", "--index", "0"]):
        ours, theirs = pty.openpty()
        process = start(*arguments, "+job", stdout=theirs, stderr=theirs)
        os.close(theirs)
        screen = subprocess.run(["cat"], stdin=ours, capture_output=True).stdout.decode()
        os.close(ours)
        finish(process)
        assert r"@SUM(A1)\x1b[31m\nforged" in screen and not re.search("[\x1b\x07]", screen)
    assert cli("logs", "--index", "007", "+job", text=False)[0] == b"\x1b]0;out\x07\r\n"
    rows = list(csv.DictReader(cli("status", "--csv")[0].splitlines()))
    assert [(row["job"], row["label"], row["exit_code"], row["last_stderr_line"]) for row in rows] == [
        ("'+job", label, "1", r"'=1+1\x1b[2J") for label in (r"'@SUM(A1)\x1b[31m\nforged", "007")
    ]


def test_forgetting_several_jobs_and_old_ones(monkeypatch):
    for name in "abc":
        run_locally(name, ["true"])
    with Client(LOCAL) as client:
        with monkeypatch.context() as long_ago:
            long_ago.setattr(Timer, "now", lambda self: 1e9)
            client.submit(["true"], name="old").wait()
            client.submit(["sleep", "1000"], name="busy").wait_submitted()
        wait_for(lambda: not client._session.store.job("old").claimed)
        done = cli_json("forget", "--older-than", "30d")
        assert {job["name"]: job["forgotten"] for job in done} == {"old": True, "busy": False}
        assert "no job 'x'" in cli("forget", "a", "x", "b", code=2)[1]
        assert set(client.names()) == {"c", "busy"}
        assert cli_json("wait", "--timeout", "0.1s", "busy", code=124)["state"] in ("queued", "running")


def test_one_retry_finishes_a_local_pipeline():
    run_locally("a", ["true"])
    run_locally("b", ["test", "-e", "go"])
    err = cli("run", "--name", "c", "--after", "a", "b", "--", "touch", "done", code=1)[1]
    assert "c: waiting" in err and re.search(r"\bb\b.* failed", err)
    assert "waiting, after a, b" in cli("status")[0]
    assert [report["name"] for report in cli_json("status", "--failed")] == ["b"]
    Path("go").touch()
    cli("retry", "b")
    assert Path("done").exists()


def test_failures_are_grouped_by_the_last_line_of_stderr():
    lines = ["common"] * 4 + [f"rare {n}" for n in range(6)]
    run_locally("job", [["sh", "-c", 'printf "first\\n9%%\\r$0\\n\\n" >&2; exit 1', line] for line in lines])
    summary = cli("status", "job")[0]
    assert "subjobs 0-3 (4 in all) ends with:\n    common\n" in summary and "2 other last lines" in summary
    assert "subjob 9 ends with:\n    rare 5\n" in cli(*remedy(summary, "last lines, in"))[0]
    assert "first" in cli(*remedy(summary, "To read it all"))[0]


def test_verbose_shows_the_librarys_log():
    Path("sheet").write_text("id\na\n")
    for before, after in ((["--verbose"], []), ([], ["-v"]), ([], [])):
        err = cli(*before, "run", *after, *TABLE, "echo", "{id}")[1]
        assert ("has 1 rows below its header" in err) == bool(before or after)


def test_rows_share_a_cluster_and_one_command_corrects_a_request_that_cannot_match(pool):
    cell = '$(Cluster) "x" $ENV(HOME) {id}'
    Path("sheet").write_text(f"id\tcpus\ttime\tnote\nfine\t1\t1h\t{cell}\ngreedy\t999\t2h\t{cell}\n")
    requests = ["--cpus", "{cpus}", "--walltime", "{time}"]
    cli("submit", *TABLE, *requests, "--set", '+Note="{note}"', "--env", "A={note}", "printenv", "A")
    first = cli_json("wait", "--index", "fine", "job")["subjobs"][0]
    assert (first["label"], first["command"][1:], first["requested"]["cpus"]) == ("fine", ["A"], 1)
    assert Path(first["stdout"]).read_text() == cell + "\n"
    cluster = int(first["external_id"].partition(".")[0])
    assert [ad["ClusterId"] for ad in pools.queue(pool, "RequestCpus == 999")] == [cluster]
    assert wait_for(lambda: pools.history(pool, f"ClusterId == {cluster}", "Note"))[0]["Note"] == cell

    command = remedy(cli("status", "job")[0], "To replace it")
    assert command == ["retry", "--force", "--cpus", "N", "--index", "greedy", "job"]
    cli(*[word.replace("N", "1") for word in command], "--set", "priority=3")
    assert [subjob["attempt"] for subjob in cli_json("wait", "job")["subjobs"]] == [1, 2]
    assert cli_json("usage", "job")["cpus"]["requested"] == 1


@pytest.mark.core
def test_logs_of_running_subjobs_whose_files_are_transferred_or_shared(pool, tmp_path, monkeypatch):
    Path("in").touch()
    script = f"printf 'one\\nt'; echo oops >&2; touch {tmp_path}/$0; {until_file(tmp_path / 'go')}; echo wo"
    work = [
        JobSpec(["sh", "-c", script, label], inputs=files, label=label) for label, files in (("a", ["in"]), ("b", []))
    ]
    Path("a.txt").write_text("from an earlier run")
    os.utime("a.txt", (1e9, 1e9))
    work[0] = work[0]._replace(stdout="a.txt")
    work.append(JobSpec(["sh", "-c", f"touch c; {until_file('go')}"]))
    with Client() as client:
        job = client.submit(work, name="job")
        wait_for(lambda: all(map(os.path.exists, "abc")) and job.status().counts == {"running": 3})
        assert [(piece.subjob.label, piece.data) for piece in job.logs(stderr=True)] == [(x, b"oops\n") for x in "ab"]
        assert cli("logs", "job") == ("==> 0 (a) <==\none\nt\n==> 1 (b) <==\none\nt", "")
        with monkeypatch.context() as no_tools:
            no_tools.setenv("PATH", str(tmp_path))
            assert "when subjob 0 ends. condor_tail cannot be run" in cli("logs", "job")[1]
        followers = [start("logs", "-f", "--index", label, "job") for label in "ab"]
        assert [os.read(follower.stdout.fileno(), 100) for follower in followers] == [b"one\nt"] * 2
        Path("go").touch()
        assert [finish(follower) for follower in followers] == [("wo\n", "")] * 2


def test_the_index_is_the_subjobs_after_an_update_too():
    for sheet in ("id\na\nb\n", "id\nc\nb\nd\na\n"):
        Path("sheet").write_text(sheet)
        subjobs = cli_json("run", "--update", *TABLE, "echo", "{index}")["subjobs"]
        assert [Path(one["stdout"]).read_text() for one in subjobs] == [f"{one['index']}\n" for one in subjobs]
