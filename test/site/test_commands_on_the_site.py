"""Logs, cancel and pipelines, where the execute host has none of the user's files."""

import pytest
from support import commands, pools, until_file, wait_for
from support.driving import HTCONDOR_TYPES, finish, manager_of, outcomes, shell


def test_logs_and_cancel_reach_a_running_job(site, submit_host):
    host = submit_host
    (host.directory / "rows").write_text("ends\nstays\n")
    line = f'echo "out $0"; echo "err $0" >&2; {until_file(host.shared / "go")}; test $0 = ends || sleep 600; echo last'
    host.cli("submit", "--name", "job", "--each", "rows", "--", "sh", "-c", line, "{}")
    wait_for(lambda: host.cli("logs", "job")[0].count("\nout ") == 2, what="both rows to print")
    assert host.cli("logs", "job", "--stderr", "--index", "1")[0] == "err stays\n"
    follower = host.start("logs", "job", "--index", "0", "--follow")
    assert follower.stdout.readline() == "out ends\n"
    (host.shared / "go").touch()
    assert commands.finish(follower)[0] == "last\n"

    report = host.cli_json("cancel", "job")
    assert [subjob["state"] for subjob in report["subjobs"]] == ["complete", "cancelled"]
    pools.assert_empty(site.pool)
    assert host.cli("logs", "job", "--index", "0")[0] == "out ends\nlast\n"


def first_stage(host):
    line = f"{until_file(host.shared / 'go')}; echo 21 > half"
    host.cli("submit", "--name", "first", "--output", "half", "--", "sh", "-c", line)


SECOND_STAGE = ("--name", "second", "--after", "first", "--input", "half", "--output", "whole")
DOUBLE = ("--", "sh", "-c", "expr 2 '*' $(cat half) > whole")


def test_the_driver_takes_a_pipeline_through_on_the_access_point(site, access_point):
    first_stage(access_point)
    access_point.cli("submit", *SECOND_STAGE, *DOUBLE)
    assert access_point.cli_json("status", "second")["state"] == "waiting"
    (access_point.shared / "go").touch()
    wait_for((access_point.directory / "whole").exists)
    pools.assert_empty(site.pool)
    assert access_point.cli_json("status", "second")["state"] == "complete"
    assert (access_point.directory / "whole").read_text() == "42\n"


@pytest.mark.parametrize("getenv", ["true", "PATH, *", "!HOME"])
def test_a_whole_environment_is_not_put_into_the_store(access_point, getenv):
    access_point.environ["DATABASE_URL"] = "hunter2"
    _, error = access_point.cli("submit", "--detach", "--set", f"getenv={getenv}", "--", "true", code=2)
    assert "Name those that the job needs" in error
    assert not any(b"hunter2" in path.read_bytes() for path in access_point.home.rglob("*") if path.is_file())


@pytest.mark.parametrize("kind", HTCONDOR_TYPES)
def test_a_laptop_runs_a_pipeline_itself_and_refuses_to_detach_it(site, laptop, kind):
    laptop.configure(type=kind)
    first_stage(laptop)
    _, error = laptop.cli("submit", *SECOND_STAGE, *DOUBLE, code=2)
    assert "does not have this one's files" in error and "Use `run`" in error
    assert [job["name"] for job in laptop.cli_json("status")] == ["first"] and len(pools.queue(site.pool)) == 1
    second = laptop.start("run", *SECOND_STAGE, *DOUBLE)
    (laptop.shared / "go").touch()
    commands.finish(second)
    assert (laptop.directory / "whole").read_text() == "42\n"


@pytest.mark.parametrize("kind", HTCONDOR_TYPES)
def test_a_laptop_that_does_not_spool_is_told_so_and_a_retry_takes_the_mended_file(site, laptop, kind):
    laptop.configure(type=kind, spool=None)
    assert "fault: The schedd is on another machine" in laptop.cli("check", code=1)[0]
    [subjob] = laptop.cli_json("submit", "--name", "job", "--memory", "256M", "--", "echo", "ran", code=1)["subjobs"]
    assert subjob["failure"] == "submit" and "Set `spool: true`" in subjob["message"]
    pools.assert_empty(site.pool)

    laptop.configure(spool=True, request_memory="1G")
    laptop.cli("check")
    laptop.cli("retry", "job")
    [subjob] = laptop.cli_json("wait", "job")["subjobs"]
    assert subjob["requested"]["memory_mib"] == 256 and laptop.cli("logs", "job")[0] == "ran\n"


def test_a_schedd_of_another_domain_that_sees_the_files_needs_no_spooling(access_point):
    access_point.environ["_CONDOR_FILESYSTEM_DOMAIN"] = "container.test"
    assert access_point.cli("run", "--", "echo", "ran")[0] == "ran\n"


@pytest.mark.parametrize("kind", HTCONDOR_TYPES)
def test_streaming_is_refused_with_spooling(site, laptop, kind):
    laptop.configure(type=kind)
    _, error = laptop.cli("run", "--set", "stream_output=true", "--", "true", code=2)
    assert "stream_output cannot be used with spool" in error
    assert laptop.cli_json("status") == []
    laptop.configure(stream_error=True)
    assert "stream_error cannot be used with spool" in laptop.cli("check", code=2)[0]


@pytest.mark.parametrize("kind", HTCONDOR_TYPES)
def test_a_job_is_left_alone_while_the_schedd_has_yet_to_mark_its_files_as_sent(site, laptop, monkeypatch, kind):
    """The schedd does that a second after the transfer, when its submitter has already gone."""
    laptop.adopt(monkeypatch)
    jobs = {"job": shell("true", laptop.directory)}
    with manager_of(**{**laptop.settings, "type": kind}) as manager:
        manager.launch(jobs)
        manager.launch(jobs)
        assert outcomes(finish(manager, jobs)) == {"job": "complete"}
