"""Mistakes in settings are refused wherever they come in, and no setting replaces what we rely on."""

import contextlib
import enum
import json
import re
import resource
import sqlite3
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from types import MappingProxyType

import pytest
from support.commands import cli

from pulsar_like import Client, JobSpec, checking
from pulsar_like.htcondor import ConfigurationError, Destination, Engine, MemoryLedger, own_settings
from pulsar_like.htcondor.embed.scripts import ScriptEngine
from pulsar_like.htcondor.submitfile.description import Describer
from pulsar_like.managers import LocalManager, QueuedCondorManager, load_config


def in_a_client(kind):
    def enter(settings, _):
        with Client({"manager": {"type": kind, **settings}}) as client:
            client.manager().prepare([JobSpec(["true"], settings={"priority": n}) for n in range(2)])

    return enter


def in_a_manager(kind):
    def enter(settings, _):
        with kind("m", settings) as manager:
            manager.prepare([JobSpec(["true"], settings={"priority": n}) for n in range(2)])

    return enter


def in_jobs(kind):
    def enter(settings, _):
        with kind() as manager:
            manager.prepare([JobSpec(["true"], settings={**settings, "priority": n}) for n in range(2)])

    return enter


def in_an_engine(settings, _):
    engine = Engine(MemoryLedger(), Destination(settings))
    engine.destination_for({"priority": 1})
    engine.shutdown(0)


def in_a_hosts_jobs(settings, directory):
    engine = ScriptEngine(str(directory), {})
    for _ in range(2):
        engine.destination_for({**settings, "tmp_dir": True})
    engine.shutdown(0)


def in_submitted_jobs(settings, _):
    with Client({"manager": {"type": "local"}}) as client:
        client.submit([JobSpec(["true"], settings=settings)] * 2).wait()


WAYS_IN = {
    "configuration": in_a_client("queued_condor"),
    "local configuration": in_a_client("local"),
    "manager": in_a_manager(QueuedCondorManager),
    "local manager": in_a_manager(LocalManager),
    "jobs": in_jobs(QueuedCondorManager),
    "local jobs": in_submitted_jobs,
    "engine": in_an_engine,
    "host": in_a_hosts_jobs,
}
MISTAKES = {
    "request_memroy": "Did you mean request_memory?",
    "htcondor_confg": "Did you mean htcondor_config?",
    "cores": "Did you mean request_cpus?",
    "walltime": "Did you mean request_walltime?",
    "submit_htcondor_confg": "htcondor_config?",
    "memory": "Did you mean request_memory? To send it as it is, write submit_memory.",
    "time": "Did you mean request_walltime?",
    "periodic_hold": "JobDurationSeconds, which no job has",
    "+QDate": "cannot be set here",
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_each_mistake_is_refused(way, tmp_path):
    for key, words in MISTAKES.items():
        with pytest.raises(ConfigurationError, match=re.escape(words)):
            WAYS_IN[way]({key: "JobDurationSeconds > 1" if key == "periodic_hold" else "1"}, tmp_path)


@pytest.mark.parametrize("way", [way for way in WAYS_IN if way != "host"])
@pytest.mark.parametrize("key", ["colour", "user", "shell"])
def test_an_unknown_key_is_refused_unless_it_may_be_a_hosts(way, key, tmp_path):
    with pytest.raises(ConfigurationError, match=key):
        WAYS_IN[way]({key: "1"}, tmp_path)


def test_a_key_with_the_prefix_is_sent_as_it_is(caplog):
    destination = Destination({"submit_memory": "1G", "submit_colour": "blue"})
    assert destination.commands == Destination(destination.as_dict()).commands == {"memory": "1G", "colour": "blue"}
    assert not caplog.text
    assert Destination({"submit_requirments": "A"}).for_job({"priority": 1}).commands["requirments"] == "A"
    assert len(caplog.messages) == 1 and "Did you mean submit_requirements?" in caplog.text


def test_keys_that_were_accepted_when_a_job_was_stored_still_are(home):
    keys = {"submit_memory": "1G", "submit_colour": "x", "submit_shelf": "x", "submit_htcondor_timeout": 9}
    with Client({"manager": {"type": "local", "num_concurrent_jobs": 1, **keys}}) as client:
        client.submit(JobSpec(["false"], settings=keys), name="old").wait()
    with contextlib.closing(sqlite3.connect(home / "store.sqlite")) as store:
        dump = "\n".join(store.iterdump())
        version = [
            f"PRAGMA {name} = {store.execute(f'PRAGMA {name}').fetchone()[0]};"
            for name in ("user_version", "application_id")
        ]
    assert dump.count("submit_shelf") >= 2
    for new, old in {"submit_shelf": "shell", "_timeout": "_timout", '"submit_': '"'}.items():
        dump = dump.replace(new, old)
    with contextlib.closing(sqlite3.connect(home / "old.sqlite")) as store:
        store.executescript(dump + "".join(version))
    with Client(store=home / "old.sqlite") as client:
        job = client.job("old")
        job.retry()
        assert [(one.attempt, one.exit_code) for one in job.wait().subjobs] == [(2, 1)]


def test_pulsars_name_for_the_grace_of_a_hold():
    assert Destination(own_settings({"held_grace_seconds": 3600}))["hold_grace"] == 3600
    assert Destination().for_job({"held_grace_seconds": "0"}, lenient=True)["hold_grace"] == 0


@pytest.mark.parametrize(
    "section", [{"manager": {"type": "local"}}, {"manager": {"type": "queued_htcondor"}, "amqp_x": 1}]
)
def test_check_calls_a_mistake_an_error(section):
    nowhere = {"htcondor_config": "/no/such/file"}
    report = checking.check({**section, "manager": {**section["manager"], **nowhere, "cores": 1}})
    level, message = report.sections[0].findings[0]
    assert level == "error" and "Did you mean request_cpus?" in message


@pytest.mark.parametrize(
    "document, words",
    [
        ({"staging_directory": "/s", "manager": {"type": "queued_htcondr"}}, "Did you mean queued_htcondor?"),
        (
            {
                "runners": {"r": {"load": "pulsar_like.hosts.galaxy:HTCondorRunner"}},
                "execution": {"environments": {"e": {"runner": "r"}}},
            },
            "galaxy:HTCondorJobRunner?",
        ),
    ],
)
def test_check_finds_a_misspelt_adapter(document, words):
    report = checking.check(document)
    assert not report.as_dict()["ok"] and words in report.sections[0].findings[0].message


def test_a_jobs_request_beats_its_managers_attribute():
    assert Destination({"+RequestMemory": 100}).for_job({"request_memory": "1G"}).commands == {"request_memory": "1024"}


def test_sound_keys_raise_no_alarm(caplog):
    base = Destination({"memory": "1G", "request_memory": "$(memory)", "submit_for_jobs": 1, "batch_name": "$(user)"})
    base.for_job({"user": "me", "cron_hour": 1, "request_fpgas": 1, "box_oauth_permissions": "read", "shell": ""})
    galaxys = """tmp_dir metadata_strategy embed_metadata_in_job docker_enabled docker_memory docker_net docker_volumes
        docker_auto_rm docker_sudo docker_set_user singularity_enabled singularity_volumes require_container container
        container_monitor container_resolvers outputs_to_working_directory use_metadata_binary transport_timeout
        retry_metadata_internally remote_metadata local_slots"""
    base.for_job(dict.fromkeys(galaxys.split(), "1"), lenient=True)
    assert not caplog.text


@pytest.mark.parametrize(
    "key",
    """materialize_max_idle submit_Materialize_Max_Idle JobMaterializeLimit jobmaterializemaxidle +JobMaterializeLimit
    MY.JobMaterializeMaxIdle SUBMIT.materialize_max_idle FACTORY.Requirements""".split(),
)
def test_what_makes_a_factory_is_refused(key):
    with pytest.raises(ConfigurationError, match="max_in_flight"):
        Destination({key: 5})


@pytest.mark.parametrize("key", "shell ProcId Step +QDate My.Out +Err UserLogUseXML +LastHoldReasonCode".split())
def test_what_would_replace_our_own_is_refused_even_as_a_macro(key):
    with pytest.raises(ConfigurationError, match="cannot be set here"):
        Destination({key: 1, "description": f"$({key})"})


@pytest.mark.parametrize("key", ["+Requirements", "my.REQUIREMENTS", "submit_+requirements", "SUBMIT.My.Requirements"])
def test_the_requirements_attribute_is_the_command(key):
    settings = load_config({"manager": {"type": "queued_condor", key: "A", "requirements": "B"}}).manager().settings
    assert Destination(settings).commands == {"requirements": "A"}
    assert Destination({key: "A"}, {"requirements": "B"}).commands == {"requirements": "B"}


@pytest.mark.parametrize(
    "settings",
    [
        {"submit.hold": "true"},
        {"SUBMIT.My.PulsarLikeTag": '"x"'},
        {"submit.pl_c0": "x"},
        {"requirements": "A) || (B"},
        {"requirements": "A)) // "},
        {"requirements": "$(outer)", "outer": "$(inner)", "inner": "A) || (B"},
    ],
)
def test_other_ways_around_the_start_barrier_are_refused(settings):
    with pytest.raises(ConfigurationError, match=next(iter(settings))):
        Destination(settings)


def test_parentheses_in_strings_and_macros_that_recur_are_left_to_htcondor():
    assert Destination({"requirements": 'A == ")" || B == "(" || $(a)', "a": "$(a) $(a)"})["requirements"]


@pytest.mark.parametrize("value", [-1, 256, "four"])
def test_an_impossible_success_exit_code_is_refused(value):
    with pytest.raises(ConfigurationError, match="from 0 to 255"):
        Destination({"success_exit_code": value})


def test_sizes_get_their_unit_only_in_the_submit_text():
    destination = Destination({"request_memory": "1G", "request_disk": 5, "retry_request_disk": "10, 1 G,20"})
    assert (destination["request_memory"], destination.as_dict()["request_disk"]) == ("1024", "5")
    expected = {"request_memory": "1024M", "request_disk": "5K", "retry_request_disk": "10K, 1 G,20K"}
    assert expected.items() <= Describer(destination).base.items()
    assert Describer(Destination({"request_memory": "2 * 512"})).base["request_memory"] == "2 * 512"


class Universe(str, enum.Enum):
    LOCAL = "local"


class Location:
    def __fspath__(self):
        return "/a/proxy"


@pytest.mark.parametrize(
    "key, value, parsed",
    [
        ("request_walltime", timedelta(days=2), 172800),
        ("request_walltime", timedelta(days=1, microseconds=5), 86401),
        ("allowed_job_duration", timedelta(days=1, hours=2), "93600"),
        ("query_interval", timedelta(milliseconds=250), 0.25),
        ("x509userproxy", Location(), "/a/proxy"),
        ("universe", Universe.LOCAL, "local"),
        ("request_cpus", Decimal(2), "2"),
        ("shared_paths", {Path("/b"), Path("/a")}, ["/a/", "/b/"]),
        ("htcondor_collector", ("a", "b"), "a,b"),
        ("stream_output", False, "false"),
        ("hold_rules", MappingProxyType({"failure": "memory", "code": 26}), [{"failure": "memory", "code": 26}]),
    ],
)
def test_a_python_value_means_the_same_once_stored(key, value, parsed):
    from pulsar_like.htcondor.core.values import storable

    stored = json.loads(json.dumps(storable({key: value})))
    assert Destination({key: value})[key] == Destination(stored)[key] == parsed


@pytest.mark.parametrize("value", [object(), iter(["a"]), (name for name in "a")])
def test_an_object_with_no_text_is_refused(value):
    with pytest.raises(ConfigurationError, match="expected a single value"):
        Destination({"transfer_input_files": value})


def test_a_timedelta_of_days_runs():
    with Client({"manager": {"type": "local"}}) as client:
        job = client.submit(JobSpec(["false"], settings={"request_walltime": timedelta(days=2)}))
        assert job.wait().subjobs[0].exit_code == 1
        job.retry(walltime=timedelta(days=3))
        (result,) = job.wait().subjobs
        assert (result.attempt, result.requested.walltime_seconds) == (2, 3 * 86400)


def test_running_a_finished_name_says_that_nothing_ran(tmp_path):
    command = ("run", "--name", "v", "sh", "-c", "echo x >> ran; echo hello")
    (first, notices), (second, replayed) = (cli(*command, cwd=tmp_path) for _ in range(2))
    assert first == second == "hello\n" and (tmp_path / "ran").read_text() == "x\n"
    assert "nothing ran" not in notices and "nothing ran" in replayed and "pulsar-like forget v" in replayed


def test_a_wrong_key_records_nothing(tmp_path):
    assert "request_memory?" in cli("run", "--name", "v", "--set", "memory=1G", "touch", "ran", cwd=tmp_path, code=2)[1]
    assert "nothing ran" not in cli("run", "--name", "v", "false", cwd=tmp_path, code=1)[1]
    assert "request_walltime?" in cli("retry", "v", "--set", "time=3", code=2)[1]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "line, count, words",
    [(b"a\xe9\n", 30_000_000, "1,000,000 subjobs"), (b"a", 5_000_000, "4 MiB")],
    ids=["many lines", "one long line"],
)
def test_a_huge_each_file_is_refused_within_a_memory_limit(tmp_path, line, count, words):
    (tmp_path / "each").write_bytes(line * count)

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))

    assert words in cli("run", "--each", tmp_path / "each", "echo", "{}", code=2, preexec_fn=limit)[1]
    (tmp_path / "each").unlink()


def test_a_long_yaml_list_is_refused_for_its_length(tmp_path):
    (tmp_path / "c.yml").write_text("a: [" + "1," * 200_001 + "]")
    with pytest.raises(ConfigurationError, match="c.yml: it holds more than the limit of 200000 values"):
        load_config(tmp_path / "c.yml")
