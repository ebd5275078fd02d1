"""The launcher, run in a directory as HTCondor would run it, by each shell that this machine has."""

import os
import shutil
import signal
import subprocess

import pytest
from support.layouts import tree

from pulsar_like.htcondor.core.markers import NOT_STARTED_SIGNAL
from pulsar_like.htcondor.submitfile.launcher_script import SCRIPT
from pulsar_like.sandbox.pytest_plugin import unavailable

SHELLS = {"sh": ["/bin/sh"], "bash": ["bash", "--posix"], "busybox": ["busybox", "sh"]}
ALL = ("--gather", ".", "--limit", "5/1000")


@pytest.fixture(params=[name for name, command in SHELLS.items() if shutil.which(command[0])])
def launch(request, tmp_path):
    (tmp_path / "launcher").write_text(SCRIPT)
    shell, *flags = SHELLS[request.param]

    def start(*words, cwd=tmp_path, **options):
        command = [shutil.which(shell), *flags, str(tmp_path / "launcher"), *words]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(command, cwd=cwd, text=True, start_new_session=True, **pipes, **options)

    return start


def ended(process, feed=""):
    out, err = process.communicate(feed)
    return process.returncode, out, err


def markers(directory):
    names = {path.name.removeprefix(".pulsar-like-") for path in directory.glob(".pulsar-like-*")}
    return names & {"started", "in-time", "gathered", "within-limit"}


def test_a_signal_and_an_exit_code_stay_apart(launch):
    for code in (0, 3, 126, 127, 130, 137, 141, 255):
        assert ended(launch("--", "sh", "-c", f"exit {code}")) == (code, "", "")
    for name in ("KILL", "TERM", "SEGV", "PIPE", "INT", "HUP"):
        result = ended(launch("--", "sh", "-c", f"ulimit -c 0; kill -s {name} $$"))
        assert result == (-signal.Signals[f"SIG{name}"], "", ""), name


def test_a_signal_is_passed_on(launch, tmp_path):
    for number in (signal.SIGTERM, signal.SIGUSR1):
        process = launch("--", "sh", "-c", "trap 'exit 7' TERM USR1; echo up; while :; do sleep 0.05; done")
        assert process.stdout.readline() == "up\n"
        process.send_signal(number)
        assert ended(process) == (7, "", "")


def test_arguments_variables_and_stdin_arrive_verbatim(launch):
    words = ["", "a b", "*", "$x", "--", "'\"\\", "-n"]
    assert ended(launch("--", "printf", "[%s]", *words))[1] == "".join(f"[{word}]" for word in words)
    assert ended(launch("--", "cat"), "fed") == (0, "fed", "")
    given = {"PATH": "/nowhere", "LC_ALL": "C.UTF-8", "x": " a  *"}
    odd = ("--env", "a.b=1 2", "--env", "IFS=x", "--env", "pl_nl=y")
    seen = dict(
        line.split("=", 1) for line in ended(launch(*odd, *ALL, "--", "/usr/bin/env", env=given))[1].splitlines()
    )
    added_by_shells = {"PWD", "SHLVL", "_"}
    assert {k: v for k, v in seen.items() if k not in added_by_shells} == {
        **given,
        "a.b": "1 2",
        "IFS": "x",
        "pl_nl": "y",
    }


@pytest.mark.parametrize("text", ["#!/no/such/shell\n", "\x7fELF\0\0", None])
def test_a_program_that_cannot_start_leaves_no_marker(launch, tmp_path, text):
    if text:
        (tmp_path / "run").write_text(text)
    code, _, err = ended(launch("--copy", "run", "--", "/elsewhere/run"))
    assert code in (126, 127) and "run" in err and "started" not in markers(tmp_path)


def test_the_time_limit(launch, tmp_path):
    assert ended(launch("--walltime", "100", "--", "true")) == (0, "", "") and "in-time" in markers(tmp_path)
    assert ended(launch("--walltime", "4", "--", "sh", "-c", "echo so far; exec sleep 100")) == (-15, "so far\n", "")
    assert markers(tmp_path) == {"started"}


def test_only_what_the_job_wrote_is_gathered(launch, tmp_path):
    for path in ("in", "edited", "d/same", "d/edited", "d/a b/same", "away/same", "image/f", "proxy", ".job.ad"):
        (tmp_path / path).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / path).write_text("old")
    inputs = [word for name in ("in", "edited", "d", "away") for word in ("--input", name)]
    script = """printf new | tee edited d/edited .hidden ./-dash 'two
lines' .update.ad; mkdir o; cp -p in o/copy; ln -s ../in o/link; ln -s .. o/up; mkfifo o/pipe; mv d/same d/moved"""
    code, _, err = ended(launch(*inputs, *ALL, "--", "sh", "-c", script))
    assert code == 0 and "./o/up" in err and "./o/pipe" in err and len(markers(tmp_path)) == 4
    new = dict.fromkeys(("edited", "d/edited", ".hidden", "-dash", "two\nlines"), "new")
    assert tree(tmp_path / ".pulsar-like-files") == {**new, "o/copy": "old", "o/link": "old", "d/moved": "old"}
    assert not (tmp_path / ".pulsar-like-files/away").exists() and (tmp_path / "proxy").exists()


def test_an_input_that_is_overwritten_with_another_and_its_time_has_changed(launch, tmp_path):
    (tmp_path / "m").mkdir()
    for name, text in {"best one": "old", "last": "new", "other": "any"}.items():
        (tmp_path / "m" / name).write_text(text)
    assert ended(launch("--input", "m", *ALL, "--", "cp", "-p", "m/last", "m/best one")) == (0, "", "")
    assert tree(tmp_path / ".pulsar-like-files") == {"m/best one": "new"}


@pytest.fixture
def with_mounts(tmp_path):
    """Runs the launcher as a pool does that mounts parts of the scratch directory as /tmp and /var/tmp."""
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        unavailable("no user namespaces")
    (tmp_path / "launcher").write_text(SCRIPT)
    for name in ("tmp", "var/tmp"):
        (tmp_path / name).mkdir(parents=True)
    script = 'mount --bind var/tmp /var/tmp && mount --bind tmp /tmp && exec sh ./launcher "$@"'
    mounting = ["unshare", "-rm", "sh", "-c", script, "sh"]
    return lambda *words: subprocess.check_output([*mounting, *words], cwd=tmp_path, text=True)


@pytest.mark.parametrize("inputs", [(), ("--input", ".")])
def test_tmp_and_var_are_the_jobs_although_the_pool_has_mounted_them(with_mounts, tmp_path, inputs):
    script = "mkdir -p tmp var/log; echo 1 | tee tmp/r var/log/r /tmp/temporary /var/tmp/temporary"
    with_mounts(*inputs, *ALL, "--", "sh", "-c", script)
    assert tree(tmp_path / ".pulsar-like-files") == {"tmp/r": "1\n", "var/log/r": "1\n"}


@pytest.mark.parametrize("name", ["tmp", "var/tmp"])
def test_inputs_in_a_mounted_directory_stay_in_their_place_and_come_back_if_changed(with_mounts, tmp_path, name):
    for file in ("same", "edited"):
        (tmp_path / name / file).write_text("sent")
    script = f"cat {name}/same; echo 1 | tee {name}/edited /{name}/temporary > /dev/null"
    assert with_mounts("--input", name.partition("/")[0], *ALL, "--", "sh", "-c", script) == "sent"
    assert tree(tmp_path / ".pulsar-like-files") == {f"{name}/edited": "1\n"}


@pytest.mark.parametrize("script", ["touch o/1 o/2 o/3 o/4 o/5 o/6", "truncate -s 1001 o/large"])
def test_past_the_limit_only_the_top_is_gathered(launch, tmp_path, script):
    assert ended(launch(*ALL, "--", "sh", "-c", f"mkdir o; {script}; echo 1 > top")) == (0, "", "")
    assert os.listdir(tmp_path / ".pulsar-like-files") == ["top"] and "within-limit" not in markers(tmp_path)


def test_in_the_jobs_own_directory_nothing_is_moved_or_added(launch, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/in").write_text("old")
    process = launch("--input", "in", *ALL, "--", "sh", "-c", "echo $$ > r", cwd=tmp_path / "own")
    assert ended(process)[0] == 0 and tree(tmp_path / "own") == {"in": "old", "r": f"{process.pid}\n"}
    assert ended(launch("--", "/no/such", cwd=tmp_path / "own"))[0] == -NOT_STARTED_SIGNAL
