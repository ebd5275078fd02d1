"""`check` against a real pool."""

import json
import socket
import subprocess
import sys

import pytest
import yaml
from click.testing import CliRunner
from support import pools
from support.driving import HTCONDOR_TYPES

from pulsar_like.cli import main


@pytest.fixture
def check(pool, tmp_path):
    """Gives the exit status and the output: parsed, with --json."""

    def run(document, *options):
        (tmp_path / "c.yml").write_text(yaml.safe_dump(document, sort_keys=False))
        result = CliRunner().invoke(main, ["check", "-c", str(tmp_path / "c.yml"), *options], catch_exceptions=False)
        return result.exit_code, json.loads(result.stdout) if options else result.output

    return run


def messages(report, level):
    return {s["name"]: " ".join(f["message"] for f in s["findings"] if f["level"] == level) for s in report["sections"]}


@pytest.mark.parametrize("kind", HTCONDOR_TYPES)
def test_a_sound_configuration_is_shown_without_its_secrets(check, pool, kind):
    settings = {
        "type": kind,
        "request_walltime": "2h",
        "submit_request_memory": "1 GiB",
        "submit_requirements": 'OpSys == "LINUX"',
        "+Group": '"bio"',
        "environment": {"DB": "mongodb://me:hunter2@db/x", "TOKEN": "hunter2"},
    }
    status, printed = check({"manager": settings})
    assert status == 0, printed
    for expected in ("its pool answers", "request_memory = 1024M\n", 'My.Group = "bio"\n', "> 7200", "No fault found"):
        assert expected in printed
    assert "hunter2" not in printed and "note:" not in printed
    assert not pools.queue(pool)


FAULTS = {
    "memory": ({"request_memory": "1T"}, "request_memory is 1024 GiB, and the most on offer is 8 GiB"),
    "gpus": ({"request_gpus": 1}, "request_gpus is 1"),
    "clause": ({"requirements": 'OpSys == "PLAN9"'}, "PLAN9"),
    "last step": ({"request_memory": "1G", "retry_request_memory": "2G, 64G"}, "64 GiB"),
    "unused step": ({"request_memory": "4G", "retry_request_memory": "2G"}, "2 GiB is not above"),
    "duration": ({"submit_periodic_hold": "JobDurationSeconds > 60"}, "JobDurationSeconds"),
    "misspelt": ({"submit_requirments": "true"}, "Did you mean submit_requirements?"),
    "syntax": ({"requirements": "OpSys == == 1"}, "not a ClassAd expression"),
    "unquoted": ({"+Project": "two words"}, "+Project = two words is not"),
}


@pytest.mark.parametrize("kind", HTCONDOR_TYPES)
def test_what_would_never_work(check, kind):
    status, report = check({"managers": {name: {"type": kind, **row[0]} for name, row in FAULTS.items()}}, "--json")
    assert (status, report["ok"]) == (1, False)
    for name, message in messages(report, "fault").items():
        assert FAULTS[name][1] in message
    assert [section["pool_answers"] for section in report["sections"]] == [True] * len(FAULTS)


def test_notes_are_no_faults(check):
    settings = {"+Group": "bio", "my_size": 4, "request_memory": "$(my_size) * 100"}
    status, report = check({"manager": settings}, "--json")
    assert (status, report["ok"]) == (0, True)
    assert all(word in messages(report, "note")["_default_"] for word in ("+Group = bio", "$(macro)"))


@pytest.mark.parametrize("kind", HTCONDOR_TYPES)
def test_a_pool_that_does_not_answer_beside_one_that_does(check, kind):
    managers = {"down": {"type": kind, "htcondor_schedd": "none@localhost"}, "up": {"type": kind, "request_gpus": 1}}
    status, report = check({"managers": managers}, "--json")
    assert status == 3
    assert [section["pool_answers"] for section in report["sections"]] == [False, True]
    assert messages(report, "unreachable")["down"] and messages(report, "fault")["up"]


def test_every_schedd_of_a_destination_is_asked(check, pool):
    both = [{"htcondor_schedd": "none@localhost"}, {"htcondor_config": str(pool.config_file)}]
    status, report = check({"manager": {"htcondor_pools": both, "request_gpus": 1}}, "--json")
    assert (status, report["sections"][0]["pool_answers"]) == (3, False)
    assert messages(report, "unreachable")["_default_"].startswith("On schedd none@localhost: ")
    assert "request_gpus is 1" in messages(report, "fault")["_default_"]


def test_a_mongodb_store_is_tried_and_not_made(check, mongod):
    document = {"manager": {"type": "local"}, "store": mongod.url("never_made")}
    assert check(document)[0] == 0
    assert "never_made" not in [database["name"] for database in mongod.admin("listDatabases")["databases"]]
    status, printed = check({**document, "store": document["store"].replace("//", "//me:hunter2@")})
    assert status == 2 and "Authentication failed" in printed and "hunter2" not in printed
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"mongodb://127.0.0.1:{closed.getsockname()[1]}/jobs?serverSelectionTimeoutMS=100"
        status, printed = check({**document, "store": url})
    assert status == 3 and "MongoDB did not answer" in printed


def test_an_htcondor_configuration_that_is_missing(check):
    status, printed = check({"manager": {"htcondor_config": "absent.conf"}})
    assert status == 2 and "absent.conf" in printed


def test_a_pulsar_app_yml(check):
    ours = {"type": "queued_htcondor", "preprocess_action_max_retries": 3, "submit_request_memory": "1G"}
    managers = {"_default_": ours, "other": {"type": "queued_python"}, "bad": {**ours, "submit_requirments": "true"}}
    status, report = check({"staging_directory": "/srv/staging", "private_token": "x", "managers": managers}, "--json")
    sound, other, _ = report["sections"]
    assert (status, report["kind"], sound["findings"], other["description"]) == (1, "pulsar", [], None)
    assert "request_memory = 1024" in sound["description"] and "preprocess" not in sound["description"]
    assert "Did you mean submit_requirements?" in messages(report, "fault")["bad"]


GALAXY = {
    "runners": {
        "pool": {"load": "pulsar_like.hosts.galaxy:HTCondorJobRunner", "workers": 4, "request_walltime": "1h"},
        "stock": {"load": "galaxy.jobs.runners.condor:CondorJobRunner"},
        "local": {"load": "galaxy.jobs.runners.local:LocalJobRunner"},
    },
    "execution": {
        "environments": [
            {"id": "flat", "runner": "pool", "request_cpus": "2", "submit_request_cpus": 99, "container": [{"a": 1}]},
            {"id": "nested", "runner": "stock", "params": {"request_cpus": 99}, "env": [{"name": "A", "value": 1}]},
            {"id": "here", "runner": "local", "request_cpus": "lots"},
        ]
    },
}


def test_a_galaxy_job_conf_yml(check):
    status, report = check(GALAXY, "--json")
    flat, _, here = report["sections"]
    assert (status, report["kind"], flat["findings"], here["description"]) == (1, "galaxy", [], None)
    assert "request_cpus = 2\n" in flat["description"] and "> 3600" in flat["description"]
    assert "request_cpus is 99" in messages(report, "fault")["nested"]


@pytest.mark.parametrize("host", ["pulsar", "galaxy"])
def test_a_hosts_defaults_are_shown_and_its_ignored_commands_named(check, host):
    keys = {"submit_max_idle": 5, "initialdir": "/d", "submit_foo": [1, 2]}
    documents = {
        "pulsar": {"staging_directory": "/srv/staging", "manager": {"type": "queued_htcondor", **keys}},
        "galaxy": {**GALAXY, "execution": {"environments": {"_default_": {"runner": "pool", **keys}}}},
    }
    status, report = check(documents[host], "--json")
    assert status == 1 and all(f"{key} is ignored" in messages(report, "fault")["_default_"] for key in keys)
    assert all(line in report["sections"][0]["description"] for line in ("transfer_executable = true", "getenv = PATH"))


def test_no_file_checks_this_machines_pool(pool):
    done = subprocess.run([sys.executable, "-m", "pulsar_like.cli", "check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "_default_ (queued_htcondor): its pool answers" in done.stdout
