"""What HTCondor itself makes of our settings."""

import pytest
from support import pools
from support.driving import HTCONDOR_TYPES

from pulsar_like import Client, JobSpec, checking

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
        {"materialize_max_idle": 1, "requirements": "Mine"},
        {"JobMaterializeLimit": 1, "requirements": "Mine"},
        {"+Requirements": "Mine"},
        {"SUBMIT.requirements": "Mine", "shell": "echo instead"},
    ]
    with Client({"manager": {"type": kind}}) as client:
        client.submit([JobSpec(["/bin/true"], tmp_path, settings=own) for own in tries for _ in range(2)])
    ads = pools.queue(pool, "true", "Requirements", "Cmd", "JobMaterializeDigestFile")
    assert len(ads) == 8
    for ad in ads:
        assert "Mine" in ad["Requirements"] and "PulsarLike" in ad["Requirements"]
        assert (ad["Cmd"], ad.get("JobMaterializeDigestFile")) == ("/bin/true", None)


@pytest.mark.parametrize("value", ["1h", "24:00:00", 3600])
def test_check_does_not_blame_the_pool_for_a_misspelt_request(pool, value):
    report = checking.check({"managers": {"typo": {"request_waltime": value}, "sound": None}})
    assert report.worst == "fault" and all(section.pool_answers for section in report.sections)
    assert "Did you mean request_walltime?" in report.sections[0].findings[0].message
