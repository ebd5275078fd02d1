"""`queue` against a real pool."""

import json

import pytest
from support import pools
from support.commands import cli, cli_json
from support.driving import HTCONDOR_TYPES

from pulsar_like import Client, JobSpec
from pulsar_like.htcondor import Destination, Engine, MemoryLedger

pytestmark = pytest.mark.core


@pytest.mark.parametrize("kind", HTCONDOR_TYPES)
def test_the_jobs_of_every_host_are_listed_beside_a_dead_schedd_and_left_as_they_were(pool, tmp_path, kind):
    config = tmp_path / "c.yml"
    both = [{"htcondor_schedd": "none@localhost"}, {"htcondor_config": str(pool.config_file)}]
    config.write_text(
        json.dumps({"managers": {"_default_": {"type": kind}, "both": {"type": kind, "htcondor_pools": both}}})
    )
    with Client(config) as client:
        large, name = JobSpec(["true"], settings={"request_memory": "1T"}), "large\N{DEGREE SIGN}"
        client.submit([large], name=name).wait_submitted()
        client.submit([large, large._replace(command=["true", "added"])], name=name, update=True)
    engine = Engine(MemoryLedger(), Destination({"requirements": "false"}), log_directory=str(tmp_path))
    held = engine.launch({"of-a-host": JobSpec(["/bin/true"])})["of-a-host"].external_id
    engine.shutdown()
    pool.run("condor_hold", "-reason", "ask me \x1b[2J", held)
    (tmp_path / "other.sub").write_text(f"executable = /bin/true\ninitialdir = {tmp_path}\nhold = true\nqueue\n")
    pool.run("condor_submit", tmp_path / "other.sub")
    before = sorted(pool.run("condor_q", "-af", "ClusterId", "ProcId", "JobStatus", "HoldReason").splitlines())

    dead, alive = sorted(cli_json("queue", "-c", config, code=3), key=lambda schedd: len(schedd["jobs"]))
    assert (dead["schedd"], dead["findings"][0]["level"]) == ("schedd none@localhost", "unreachable")
    assert (alive["sections"], alive["findings"]) == (["_default_", "both"], [])
    *ours, other = alive["jobs"]
    assert [(job["name"], job["subjob"], job["state"]) for job in ours] == [("large°", n, "queued") for n in (0, 1)]
    assert all("request_memory is 1024 GiB" in job["reason"] and 0 <= job["age_seconds"] < 300 for job in ours)
    assert (other["job_id"], other["external_id"], other["state"]) == ("of-a-host", held, "held")
    printed, _ = cli("queue", "-c", config, code=3)
    assert all(text in printed for text in ("2 queued, 1 held", "large°[1]", "ask me")) and "\x1b" not in printed
    assert sorted(pool.run("condor_q", "-af", "ClusterId", "ProcId", "JobStatus", "HoldReason").splitlines()) == before


def test_a_galaxy_configuration_with_an_unusable_environment(pool, tmp_path, home):
    environments = {"good": {"runner": "pool"}, "bad": {"runner": "pool", "request_memory": "lots"}}
    runners = {"pool": {"load": "pulsar_like.hosts.galaxy:HTCondorJobRunner"}}
    (tmp_path / "job_conf.yml").write_text(
        json.dumps({"runners": runners, "execution": {"environments": environments}})
    )
    printed, _ = cli("queue", "-c", tmp_path / "job_conf.yml", code=2)
    assert "(good): no jobs" in printed and "request_memory = 'lots'" in printed
    assert not home.exists() and not pools.queue(pool)
    assert "pulsar-like queue" in cli("status")[1]
