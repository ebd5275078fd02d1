"""Nothing but the recorded id opens a cluster's start barrier: no release, no site policy and no job factory."""

import contextlib
import itertools
import signal

import pytest
from support import pools, until_file, wait_for
from support.driving import NEVER_STARTS, Tap, engine_in, finish, launcher, noting, outcomes, starts

from pulsar_like import ScheddError
from pulsar_like.htcondor.submitfile import barrier
from pulsar_like.sandbox import Sandbox, SandboxError

pytestmark = pytest.mark.core

EAGER = (
    "SUBMIT_FACTORY_JOBS_BY_DEFAULT = true",
    "SYSTEM_PERIODIC_RELEASE = NumJobStarts < 3 && Releasable =?= true",
    "JOB_TRANSFORM_NAMES = Replace",
    "JOB_TRANSFORM_Replace @=end\nREQUIREMENTS Replaced =?= true\nSET Requirements true\n@end",
)
KINDS = {
    "plain": {},
    "released": {"+Releasable": "true"},
    "replaced": {"+Replaced": "true"},
    "both": {"+Releasable": "true", "+Replaced": "true"},
    "local": {"universe": "local", "+Replaced": "true"},
    "scheduler": {"universe": "scheduler", "+Replaced": "true"},
}


@pytest.fixture(scope="module")
def eager(htcondor_pool):
    with Sandbox(config=EAGER) as sandbox:
        yield sandbox


def release_all(pool):
    with contextlib.suppress(SandboxError):  # It fails when nothing is held.
        pool.run("condor_release", "-all")


@pytest.mark.parametrize("client", ["helper", "tools", "spool"])
def test_a_duplicate_never_starts_whatever_releases_it(eager, pool, tmp_path, client):
    """Each submit is committed twice, as when a reply comes late, and all jobs are released before the record."""
    duplicates = []

    def twice(real, *arguments):
        duplicates.append(real(*arguments)[0])
        sent = real(*arguments)
        release_all(eager)
        return sent

    way = {"spool": True} if client == "spool" else {"htcondor_client": client}
    engine = engine_in(tmp_path, {"htcondor_config": str(eager.config_file), **way}, clients=Tap(submit=twice))
    kinds = [kind for kind in KINDS if client != "spool" or "universe" not in KINDS[kind]]
    names = {f"{kind}{number}": kind for kind, number in itertools.product(kinds, range(1 + (client == "helper")))}
    jobs = {name: noting(tmp_path, name, settings=KINDS[kind]) for name, kind in names.items()}
    engine.launch(jobs)
    wait_for(lambda: release_all(eager) or all(status.final for status in engine.status(jobs).values()), 90)
    assert outcomes(engine.status(jobs)) == dict.fromkeys(jobs, "complete")
    assert starts(tmp_path) == dict.fromkeys(jobs, 1)
    assert len(pools.closed(eager)) == len(jobs) == len(engine.sweep())
    pools.assert_empty(eager)
    strays = pools.history(eager, f"member(ClusterId, {{{','.join(map(str, duplicates))}}})", "NumJobStarts")
    assert [ad["NumJobStarts"] for ad in strays] == [0] * len(jobs)
    engine.shutdown()


def test_a_job_with_replaced_requirements_starts_although_the_schedd_has_passed_it_over(eager, tmp_path):
    """Another job runs between steps 2 and 4, so the schedd lists its runnable jobs while this one is closed."""
    settings = {"htcondor_config": str(eager.config_file)}
    other = engine_in(tmp_path / "other", settings)

    def overtaken(real, *arguments):
        sent = real(*arguments)
        finish(other, other.launch({"other": noting(tmp_path, "other")}))
        wait_for(lambda: len(pools.queue(eager)) == 1 and not pools.shadows(eager), what="the other job to leave")
        wait_for(lambda: set(eager.run("condor_status", "-af", "State").split()) == {"Unclaimed"})
        return sent

    engine = engine_in(tmp_path, settings, clients=Tap(submit=overtaken))
    engine.launch({"job": noting(tmp_path, "job", settings=KINDS["replaced"])})
    wait_for(lambda: starts(tmp_path)["job"], 40, "the job to start")
    assert outcomes(finish(engine, ["job"])) == {"job": "complete"}
    other.shutdown(), engine.shutdown()


def test_a_submit_takes_two_calls_and_none_of_the_jobs_holds(pool, tmp_path):
    tap = Tap()
    engine = engine_in(tmp_path, clients=tap)
    engine.launch({"job": noting(tmp_path, "job")})
    assert tap.count() == {"submit": 1, "edit": 1}
    assert outcomes(finish(engine, ["job"])) == {"job": "complete"}
    engine.shutdown()
    pools.assert_empty(pool)
    assert not pools.history(pool, f'Iwd == "{tmp_path}"', "NumHolds")[0].get("NumHolds")


def test_a_cluster_that_has_held_itself_is_opened_all_the_same(pool, tmp_path, monkeypatch):
    def slow(real, *arguments):
        sent = real(*arguments)
        wait_for(lambda: pools.queue(pool, "JobStatus == 5"))
        return sent

    monkeypatch.setattr(barrier, "IDLE_LIFETIME", 0)
    engine = engine_in(tmp_path, {"max_held_count": 1, "hold_grace": 0}, clients=Tap(submit=slow))
    assert outcomes(finish(engine, engine.launch({"job": noting(tmp_path, "job")}))) == {"job": "complete"}
    engine.shutdown()


def test_only_a_job_that_was_never_opened_may_be_sent_again(pool, tmp_path, monkeypatch):
    def down(real, *arguments):
        raise ScheddError("down")

    monkeypatch.setattr(barrier, "LIFETIME", 0)
    dying = engine_in(tmp_path, {"outage_grace": 0}, clients=Tap(edit=down))
    with pytest.raises(ScheddError):
        dying.launch({"closed": noting(tmp_path, "closed")})
    monkeypatch.undo()
    engine = engine_in(tmp_path, {"htcondor_config": str(pool.config_file)})
    engine.launch({"open": noting(tmp_path, "open", settings={"periodic_remove": "true", **NEVER_STARTS})})
    pools.assert_empty(pool)
    closed, opened = finish(engine, ["closed", "open"]).values()
    assert closed.interrupted and (opened.failure, opened.interrupted) == ("removed", False)
    dying.shutdown(), engine.shutdown()


def test_a_persons_hold_outlasts_the_opening_of_the_barrier(pool, tmp_path):
    assert launcher(tmp_path, {"job": noting(tmp_path, "job")}, None, "before edit").wait() == -signal.SIGKILL
    pool.run("condor_hold", "-all")
    engine = engine_in(tmp_path)
    engine.recover(["job"])
    wait_for(lambda: engine.status(["job"]) and not pools.closed(pool))
    assert [ad["JobStatus"] for ad in pools.queue(pool)] == [5]
    release_all(pool)
    assert outcomes(finish(engine, ["job"])) == {"job": "complete"}
    engine.shutdown()


def test_jobs_that_differ_in_their_requests_and_logs_share_a_cluster(pool, tmp_path):
    def job(number, walltime):
        settings = {"request_memory": 128 * number, "request_cpus": number, "request_walltime": walltime}
        return noting(tmp_path, "x", f"sleep 3; {until_file(tmp_path / 'go')}", settings=settings, log=f"{number}.log")

    engine = engine_in(tmp_path)
    engine.launch({"short": job(1, 1), "long": job(2, "1h")})
    ads = pools.queue(pool, "true", "RequestMemory", "RequestCpus")
    assert len({ad["ClusterId"] for ad in ads}) == 1
    assert sorted((ad["RequestMemory"], ad["RequestCpus"]) for ad in ads) == [(128, 1), (256, 2)]
    finish(engine, ["short"])
    (tmp_path / "go").touch()
    ended = finish(engine, ["short", "long"])
    assert outcomes(ended) == {"short": "walltime", "long": "complete"} and "limit of 1s" in ended["short"].message
    assert ["Job terminated." in (tmp_path / name).read_text() for name in ("1.log", "2.log")] == [False, True]
    engine.shutdown()
