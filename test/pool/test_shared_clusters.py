"""The jobs of concurrent callers share a real cluster, and each keeps its own files, requests and fate."""

import functools

import pytest
from support import pools, until_file, wait_for
from support.driving import NEVER_STARTS, Tap, engine_in, finish, noting, outcomes, shell, starts
from support.grouping import cluster_of, launch_together, together

from pulsar_like import Client, JobSpec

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
    statuses = launch_together(engine, jobs)
    assert len(set(map(cluster_of, statuses.values()))) == 1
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
    ended = finish(engine, launch_together(engine, jobs))
    assert outcomes(ended) == {"a": "complete", "b": "submit", "c": "complete"}
    assert "refused" in ended["b"].message and starts(tmp_path) == {"a": 1, "c": 1}


def test_a_cancel_that_overtakes_the_submit_removes_only_its_own_proc(engine, pool, tmp_path):
    def cancelling_the_first(real, *arguments):
        cluster = real(*arguments)
        engine.kill(["a"])
        return cluster

    engine.tap.hooks["submit"] = cancelling_the_first
    jobs = {name: job_in_own_directory(tmp_path, name) for name in "abc"}
    ended = finish(engine, launch_together(engine, jobs))
    assert outcomes(ended) == {
        "a": "cancelled",
        "b": "complete",
        "c": "complete",
    }
    pools.assert_empty(pool)
    assert starts(tmp_path) == {"b": 1, "c": 1}


def test_the_jobs_of_a_client_share_a_cluster_and_keep_their_names(pool, store):
    with Client({"manager": {"type": "queued_htcondor", **NEVER_STARTS}}, store=store) as client:

        def submit(name, memory):
            spec = JobSpec(["/bin/echo", name], settings={"request_memory": memory})
            return client.submit(spec, name=name).wait_submitted()

        sizes = {"first": 128, "second": 256, "third": 128}
        calls = [functools.partial(submit, *item) for item in sizes.items()]
        reports = [future.result() for future in together(client.manager().engine._around.shared_sends, calls)]
        assert len({cluster_of(report.subjobs[0]) for report in reports}) == 1
        client.job("first").cancel()
        left = pools.queue(pool, "true", "JobBatchName", "RequestMemory")
        assert {ad["JobBatchName"]: ad["RequestMemory"] for ad in left} == {"second": 256, "third": 128}
        client.job("first").forget()
        assert client.job("second").status().state == "queued"


@pytest.mark.parametrize("launches", ["one", "concurrent"])
def test_a_job_inherits_nothing_from_the_first_of_its_cluster(engine, pool, tmp_path, launches):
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
        engine.launch(jobs) if launches == "one" else launch_together(engine, jobs)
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
    assert len(set(map(cluster_of, launch_together(engine, jobs).values()))) == 1
    reasons = engine.why_idle(jobs)
    assert "request_cpus is 999" in reasons["wide"] and "request_memory" not in reasons["wide"]
    assert "request_memory is" in reasons["large"] and "request_cpus" not in reasons["large"]
