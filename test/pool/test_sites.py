"""Why a job is idle, and the settings that sites depend on."""

import pytest
from support import pools, until_file, wait_for
from support.driving import HTCONDOR_TYPES, NEVER_STARTS, Tap, engine_in, finish, manager_of, outcomes, reaches, shell

from pulsar_like import ScheddError

pytestmark = pytest.mark.core


@pytest.fixture(params=HTCONDOR_TYPES)
def manager(request, pool):
    with manager_of(request.param) as built:
        yield built


def test_a_job_that_can_never_match_names_the_clause_and_what_is_on_offer(manager, tmp_path):
    cases = {
        "memory": ({"request_memory": "64G"}, "request_memory is 64 GiB, and the most on offer is 8 GiB"),
        "cpus": ({"request_cpus": 9}, "request_cpus is 9, and the most on offer is 8"),
        "gpus": ({"request_gpus": 1}, "request_gpus is 1, and the most on offer is 0"),
        "disk": ({"request_disk": "999999G"}, "request_disk is 999999 GiB, and the most on offer is"),
        "clause": ({"requirements": 'Cpus >= 0 && OpSys == "PLAN9"'}, 'OpSys == "PLAN9" (on offer: OpSys = "LINUX")'),
        "own": ({"requirements": "TARGET.Machine == MY.Wanted", "+Wanted": '"a && b"'}, 'Machine = "localhost"'),
        "docker": ({"universe": "docker", "docker_image": "busybox"}, "HasDocker"),
        "retried": ({"request_memory": "64G", "retry_request_memory": "99G"}, "the most on offer is 8 GiB"),
    }
    manager.launch({name: shell("true", tmp_path, settings=settings) for name, (settings, _) in cases.items()})
    reasons = manager.why_idle([*cases, "absent"])
    assert reasons.keys() == cases.keys()
    for name, (_, words) in cases.items():
        assert reasons[name].startswith("No machine can ever match: ") and words in reasons[name], reasons[name]
    assert "Cpus" not in reasons["clause"] and ";" not in reasons["memory"]


def test_a_busy_pool_is_told_from_a_hopeless_job_and_max_idle_time_fails_each_with_its_reason(manager, pool, tmp_path):
    go = tmp_path / "go"
    manager.launch({"hog": shell(until_file(go), tmp_path, settings={"request_cpus": 8})})
    reaches(manager, "hog", "running")
    wait_for(lambda: pool.run("condor_status", "-constraint", "PartitionableSlot", "-af", "Cpus").strip() == "0")
    jobs = {
        "patient": shell("true", tmp_path),
        "busy": shell("true", tmp_path, settings={"max_idle_time": 1}),
        "hopeless": shell("true", tmp_path, settings={"max_idle_time": 1, "request_cpus": 64}),
    }
    manager.launch(jobs)
    assert manager.why_idle(["hog", "patient"]) == {"patient": "1 machine matches, and it is busy."}
    ended = finish(manager, ["busy", "hopeless"])
    assert outcomes(ended) == {"busy": "hold", "hopeless": "hold"}
    assert "max_idle_time" in ended["busy"].message and "it is busy" in ended["busy"].message
    assert "request_cpus is 64" in ended["hopeless"].message
    go.touch()
    assert set(outcomes(finish(manager, ["hog", "patient"])).values()) == {"complete"}
    pools.assert_empty(pool)


def test_max_idle_time_holds_even_if_the_collector_does_not_answer(pool, tmp_path):
    def machines(real, *arguments):
        raise ScheddError("Could not query the collector: it is down")

    engine = engine_in(tmp_path, {**NEVER_STARTS, "max_idle_time": 1}, clients=Tap(machines=machines))
    status = finish(engine, engine.launch({"job": shell("true", tmp_path)}))["job"]
    engine.shutdown()
    assert status.failure == "hold" and "max_idle_time" in status.message and "it is down" in status.message


def test_gpus_containers_accounting_and_attributes_reach_the_job_ad(manager, pool, tmp_path):
    cases = {
        "gpu": {"submit_request_gpus": "2", "require_gpus": "Capability >= 7", "request_memory": "11.399999999G"},
        "none": {"request_gpus": "0"},
        "docker": {"submit_universe": "docker", "docker_image": "example/tool:1.0"},
        "container": {"universe": "container", "container_image": "docker://example/tool:1.0"},
        "account": {"accounting_group": "physics", "accounting_group_user": 4711, "priority": -5, "description": "a b"},
        "attributes": {"+Group": '""', "+WantGPU": True, "submit_+Project": '"Mixed Case"', "rank": "Mips > 1"},
    }
    expected = {
        "gpu": {"RequestGPUs": 2, "RequireGPUs": "/Expr(Capability >= 7)/", "RequestMemory": 11674},
        "none": {"RequestGPUs": None},
        "docker": {"WantDocker": True, "DockerImage": "example/tool:1.0"},
        "container": {"WantContainer": True, "ContainerImage": "docker://example/tool:1.0"},
        "account": {"AccountingGroup": "physics.4711", "JobPrio": -5, "JobDescription": "a b"},
        "attributes": {"Group": "", "WantGPU": True, "Project": "Mixed Case", "Rank": "/Expr(Mips > 1)/"},
    }
    jobs = {name: shell("true", tmp_path, settings={**NEVER_STARTS, **settings}) for name, settings in cases.items()}
    assert set(outcomes(manager.launch(jobs)).values()) == {"queued"}
    for name, attributes in expected.items():
        [ad] = pools.queue(pool, f'PulsarLikeJob == "{name}"', *attributes)
        ad = {key.lower(): value for key, value in ad.items()}
        assert {key: ad.get(key.lower()) for key in attributes} == attributes


def test_an_input_under_shared_paths_is_not_transferred(manager, tmp_path):
    paths = [tmp_path / "shared/big", tmp_path / "shared-not/small"]
    for path in paths:
        path.parent.mkdir()
        path.write_text(path.name)
    settings = {"shared_paths": [str(tmp_path / "shared")]}
    job = shell(f"test ! -e big && cat {paths[0]} small", tmp_path, inputs=paths, stdout="out", settings=settings)
    assert outcomes(finish(manager, manager.launch({"job": job}))) == {"job": "complete"}
    assert (tmp_path / "out").read_text() == "bigsmall"
