"""The jobs of one launch share a real cluster and keep their own files, requests and fate. No other job is in it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import pools, until_file, wait_for
from support.driving import NEVER_STARTS, Tap, engine_in, finish, noting, outcomes, shell, starts

from pulsar_like import Client, JobSpec
from pulsar_like.htcondor import cluster_id

pytestmark = pytest.mark.core


@pytest.fixture(params=["helper", "tools"])
def engine(request, pool, tmp_path):
    tap = Tap()
    built = engine_in(tmp_path, {"htcondor_client": request.param}, clients=tap)
    built.tap = tap
    yield built
    built.shutdown(0)


def job_in_own_directory(tmp_path, name, then="true", **settings):
    directory = tmp_path / name
    directory.mkdir()
    spec = noting(tmp_path, name, f"echo $WHO; {then}", env={"WHO": name}, stdout="out", log=str(directory / "log"))
    return spec._replace(cwd=str(directory), settings={"batch_name": name, "request_cpus": 1, **settings})


def test_each_job_of_a_shared_cluster_has_its_own_outcome(engine, pool, tmp_path):
    go = until_file(tmp_path / "go")
    endings = {"cancelled": go, "good": go, "bad": "exit 3", "killed": "kill -9 $$"}
    jobs = {name: job_in_own_directory(tmp_path, name, then) for name, then in endings.items()}
    statuses = engine.launch(jobs)
    assert len(set(map(cluster_id, statuses.values()))) == 1
    assert (engine.tap.count()["submit"], engine.tap.count()["edit"]) == (1, 1)
    wait_for(lambda: starts(tmp_path)["cancelled"])
    engine.kill(["cancelled"])
    engine.drain()
    (tmp_path / "go").touch()
    ended = outcomes(finish(engine, jobs))
    assert ended == {"cancelled": "cancelled", "good": "complete", "bad": "exit_code", "killed": "killed"}
    assert starts(tmp_path) == dict.fromkeys(jobs, 1)
    for name in ("good", "bad"):
        assert (tmp_path / name / "out").read_text() == f"{name}\n"
        assert (tmp_path / name / "log").read_text().count("Job submitted") == 1


def test_a_job_that_htcondor_refuses_fails_alone(engine, tmp_path):
    jobs = {name: job_in_own_directory(tmp_path, name) for name in "abc"}
    jobs["b"] = jobs["b"]._replace(settings={"batch_name": "b", "request_cpus": "1 +* 2"})
    ended = finish(engine, engine.launch(jobs))
    assert outcomes(ended) == {"a": "complete", "b": "submit", "c": "complete"}
    assert "refused" in ended["b"].message and starts(tmp_path) == {"a": 1, "c": 1}


def test_a_cancel_that_overtakes_the_submit_removes_only_its_own_proc(engine, pool, tmp_path):
    def cancelling_the_first(real, *arguments):
        cluster = real(*arguments)
        engine.kill(["a"])
        return cluster

    engine.tap.hooks["submit"] = cancelling_the_first
    jobs = {name: job_in_own_directory(tmp_path, name) for name in "abc"}
    ended = finish(engine, engine.launch(jobs))
    assert outcomes(ended) == {
        "a": "cancelled",
        "b": "complete",
        "c": "complete",
    }
    pools.assert_empty(pool)
    assert starts(tmp_path) == {"b": 1, "c": 1}


def test_jobs_that_are_submitted_apart_never_share_a_cluster(pool, store):
    with Client({"manager": {"type": "queued_htcondor", **NEVER_STARTS}}, store=store) as client:

        def submit(name):
            return client.submit(JobSpec(["/bin/echo", name]), name=name).wait_submitted()

        names = [f"job{number}" for number in range(12)]
        with ThreadPoolExecutor(len(names)) as threads:
            list(threads.map(submit, names))
        ads = pools.queue(pool, "true", "ClusterId", "JobBatchName")
        assert sorted(ad["JobBatchName"] for ad in ads) == sorted(names)
        assert len({ad["ClusterId"] for ad in ads}) == len(names)


def test_a_job_inherits_nothing_from_the_first_of_its_cluster(engine, pool, tmp_path):
    (tmp_path / "in").touch()
    plain = shell("true", tmp_path, env={"WHO": "me"}, inputs=["in"], stdout="out", stderr="err", settings=NEVER_STARTS)
    changes = {
        "Environment": {"env": {"WHO": "me", "TOKEN": "private"}},
        "TransferOut": {"stdout": "/dev/null"},
        "TransferErr": {"stderr": "/dev/null"},
        "WantTransferPluginMethods": {"inputs": [f"file://{tmp_path}/in"]},
    }
    engine.launch({"alone": plain})
    for attribute, change in changes.items():
        jobs = {f"first.{attribute}": plain._replace(**change), f"second.{attribute}": plain}
        engine.launch(jobs)
    ads = {ad["PulsarLikeJob"]: ad for ad in pools.queue(pool, "true", "PulsarLikeJob", *changes)}
    alone = {attribute: ads["alone"].get(attribute) for attribute in changes}
    assert {attribute: ads[f"second.{attribute}"].get(attribute) for attribute in changes} == alone
    assert ads["first.Environment"]["Environment"] != alone["Environment"]


def test_each_job_of_a_shared_cluster_is_told_its_own_reason_to_wait(engine, tmp_path):
    requests = {"wide": (999, 1), "large": (1, 99_999_999)}
    jobs = {
        name: shell("true", tmp_path, settings={"request_cpus": cpus, "request_memory": memory})
        for name, (cpus, memory) in requests.items()
    }
    assert len(set(map(cluster_id, engine.launch(jobs).values()))) == 1
    reasons = engine.why_idle(jobs)
    assert "request_cpus is 999" in reasons["wide"] and "request_memory" not in reasons["wide"]
    assert "request_memory is" in reasons["large"] and "request_cpus" not in reasons["large"]
