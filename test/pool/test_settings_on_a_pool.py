"""What HTCondor itself makes of our settings."""

import pytest
from support import pools
from support.driving import HTCONDOR_TYPES

from pulsar_like import Client, ConfigurationError, JobSpec, checking

pytestmark = pytest.mark.core


@pytest.mark.parametrize("kind", HTCONDOR_TYPES)
def test_a_pool_that_demands_units_takes_every_size(pool, kind, tmp_path):
    config = tmp_path / "strict.conf"
    config.write_text(f"include : {pool.config_file}\nSUBMIT_REQUEST_MISSING_UNITS = error\n")
    sizes = {"request_memory": "1G", "request_disk": "2M"}
    gpu = {"request_gpus": 1, "gpus_minimum_memory": "2G", "+Gpu": True}
    retries = {"retry_request_memory_increase": 100, "retry_request_memory_max": 2000, "retry_request_disk": 9000}
    specs = [JobSpec(["true"], tmp_path, settings=own) for own in ({}, {"retry_request_memory": "2G"}, retries, gpu)]
    with Client({"manager": {"type": kind, "htcondor_config": str(config), **sizes}}) as client:
        job = client.submit(specs)
        assert [(one.state, one.message) for one in job.wait([0, 1, 2]).subjobs] == [("complete", "")] * 3
        job.wait_submitted()
        (ad,) = pools.queue(pool, "Gpu =?= true", "RequestMemory", "RequestDisk", "GPUsMinMemory")
        assert (ad["RequestMemory"], ad["RequestDisk"], ad["GPUsMinMemory"]) == (1024, 2048, 2048)


@pytest.mark.parametrize("kind", HTCONDOR_TYPES)
def test_no_setting_makes_a_factory_or_replaces_the_requirements_or_the_program(pool, kind, tmp_path):
    tries = [
        {"+Requirements": "Mine"},
        {"SUBMIT.requirements": "Mine"},
    ]
    with Client({"manager": {"type": kind}}) as client:
        for key in ("materialize_max_idle", "JobMaterializeLimit", "shell"):
            with pytest.raises(ConfigurationError, match=key):
                client.submit(JobSpec(["/bin/true"], tmp_path, settings={key: 1}))
        client.submit([JobSpec(["/bin/true"], tmp_path, settings=own) for own in tries for _ in range(2)])
    ads = pools.queue(pool, "true", "Requirements", "Cmd", "JobMaterializeDigestFile")
    assert len(ads) == 4
    for ad in ads:
        assert "Mine" in ad["Requirements"] and "PulsarLike" in ad["Requirements"]
        assert (ad["Cmd"], ad.get("JobMaterializeDigestFile")) == ("/bin/true", None)


@pytest.mark.parametrize("value", ["1h", "24:00:00", 3600])
def test_check_does_not_blame_the_pool_for_a_misspelt_request(pool, value):
    report = checking.check({"managers": {"typo": {"request_waltime": value}, "sound": None}})
    assert report.worst == "error" and [section.pool_answers for section in report.sections] == [None, True]
    assert "Did you mean request_walltime?" in report.sections[0].findings[0].message


def test_a_job_runs_from_a_home_that_only_its_owner_can_enter(pool, home, tmp_path):
    with Client({"manager": {"type": "queued_condor"}}) as client:
        job = client.submit(JobSpec(["echo", "private"], tmp_path))
        assert job.wait().state == "complete" and [data for _, data in job.logs()] == [b"private\n"]
    assert home.stat().st_mode & 0o777 == 0o700
