"""What the Pulsar and Galaxy adapters share, on jobs that are taken over with their logs. No schedd is needed."""

import pytest
from support.driving import timer_showing

from pulsar_like.hosts.sections import failure_exit_code, galaxy_settings, own_settings
from pulsar_like.htcondor import ConfigurationError, Destination
from pulsar_like.htcondor.core.settings import overlaid
from pulsar_like.htcondor.embed.scripts import Script, ScriptEngine

RUNNING = """\
000 (007.000.000) 2026-01-05 10:00:00 Job submitted from host: <127.0.0.1:9618>
...
001 (007.000.000) 2026-01-05 10:00:01 Job executing on host: <127.0.0.1:9618>
...
"""
ENDED = "005 (007.000.000) 2026-01-05 10:00:02 Job terminated.\n\t(1) Normal termination (return value {})\n...\n"


class Host:
    def __init__(self, directory):
        self.directory, self.now = directory, 0.0
        settings = {"event_log_reader": "text", "silence_interval": "1w"}
        self.engine = ScriptEngine(str(directory / "removals"), settings, timer=timer_showing(lambda: self.now))

    def job(self, name, log):
        directory = self.directory / name
        directory.mkdir()
        (directory / "log").write_text(log)
        script = Script(name, str(directory), *(str(directory / file) for file in ("sh", "out", "err", "log", "code")))
        self.engine.take_over(script, "7", {"request_walltime": "ignored by the stock runner"})
        return script

    def status(self, script):
        return self.engine.poll([script])[script.job_id]


@pytest.fixture
def host(tmp_path):
    host = Host(tmp_path)
    yield host
    host.engine.shutdown(0)


@pytest.mark.parametrize("script_code, tool_code", [(0, 3), (3, 3), (1, 0)])
def test_an_exit_code_that_is_late_is_waited_for_and_left_to_the_host(host, tmp_path, script_code, tool_code):
    script = host.job("job", RUNNING + ENDED.format(script_code))
    assert host.status(script).state == "running"
    host.now = 59
    (tmp_path / "job/code").write_text("")
    assert host.status(script).state == "running"
    (tmp_path / "job/code").write_text(f"{tool_code}\n")
    assert host.status(script)[:3] == ("complete", None, tool_code)


@pytest.mark.parametrize("script_code, failure", [(0, "unknown"), (127, "exit_code")])
def test_an_exit_code_that_never_comes(host, tmp_path, script_code, failure):
    script = host.job("job", RUNNING + ENDED.format(script_code))
    assert host.status(script).state == "running"
    host.now = 60
    status = host.status(script)
    assert (status.state, status.failure) == ("failed", failure) and f"code {script_code} without" in status.message
    assert host.status(script) == status
    (tmp_path / "job/code").write_text("0\n")
    restarted = Host(tmp_path)
    assert host.status(script) == restarted.status(script) == status
    restarted.engine.shutdown(0)


def test_a_hold_is_logged_once(host, caplog):
    held = "012 (007.000.000) 2026-01-05 10:00:02 Job was held.\n\tvia condor_hold\n\tCode 1 Subcode 0\n...\n"
    script = host.job("job", RUNNING + held)
    assert [host.status(script).state for _ in range(2)] == ["held", "held"]
    [message] = caplog.messages
    assert message.startswith("Job job on ") and " is held: " in message and "via condor_hold" in message


def test_an_ignored_submit_command_is_logged_once(tmp_path, caplog):
    engine = ScriptEngine(str(tmp_path), own_settings({"max_idle": 5}))
    assert "max_idle is ignored" in caplog.text
    for _ in range(2):
        engine.destination_for({"max_idle": 5, "submit_log": "/x", "submit_foo": [1], "container": [{"a": 1}]})
    engine.shutdown(0)
    assert sorted(message.split()[0] for message in caplog.messages) == ["max_idle", "submit_foo", "submit_log"]


def test_a_ledger_that_cannot_be_read_just_now_hides_no_other_job_and_fails_none(host, tmp_path, caplog):
    scripts = [host.job(name, RUNNING) for name in ("unreadable", "sound")]
    obstacle = tmp_path / "unreadable/.pulsar_like/2.jsonl"
    obstacle.mkdir()
    for host.now in (0, 3600):
        assert {name: status.state for name, status in host.engine.poll(scripts).items()} == {"sound": "running"}
    assert caplog.text.count("cannot be used") == 1
    obstacle.rmdir()
    assert host.status(scripts[0]).state == "running"


def test_a_pulsar_managers_own_keys_are_not_settings():
    ours = {"submit_anything": 1, "hold_grace": "1h", "request_memory": "1G", "+Group": '"a"'}
    theirs = {"type": "queued_htcondor", "debug": False, "env_PATH": "/bin", "preprocess_action_max_retries": 3}
    assert own_settings({**ours, **theirs}) == ours


@pytest.mark.parametrize("weak", ["request_cpus", "submit_request_cpus", "RequestCpus"])
@pytest.mark.parametrize("strong", ["request_cpus", "submit_request_cpus"])
@pytest.mark.parametrize("value, wins", [(2, "2"), ("", "1"), (None, "1")])
def test_the_stronger_layer_wins_in_any_spelling_unless_it_is_empty(weak, strong, value, wins):
    assert Destination(overlaid({weak: 1}, {strong: value}))["request_cpus"] == wins


def test_in_galaxy_a_bare_key_beats_the_one_for_pulsar():
    destination = Destination(galaxy_settings({"request_cpus": 2, "submit_request_cpus": 8, "submit_priority": 5}))
    assert destination.commands == {"request_cpus": "2", "priority": "5"}


@pytest.mark.parametrize("value", [0, 256, -1, True, 1.5, "many"])
def test_a_failure_exit_code_that_is_none(value):
    with pytest.raises(ConfigurationError, match="failure_exit_code"):
        failure_exit_code({"failure_exit_code": value})
