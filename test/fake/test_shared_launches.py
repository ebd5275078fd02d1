"""Concurrent launches share a cluster and their ledger writes, and each still gets the result that it would alone."""

import pytest
from support.driving import outcomes
from support.grouping import cluster_of, launch_together, together

from pulsar_like.htcondor import Destination, Engine, JobSpec, MemoryLedger, ScheddError, StoreError
from pulsar_like.htcondor.core.errors import DescriptionRejected


class CountingLedger(MemoryLedger):
    writes = 0
    unwritable = None

    def write(self, changes):
        self.writes += 1
        if any(new.job_id == self.unwritable for _, new in changes):
            raise StoreError("The disk is full")
        return super().write(changes)


@pytest.fixture
def engine(schedd, tmp_path):
    return Engine(CountingLedger(), Destination({"outage_grace": 0}), log_directory=str(tmp_path))


def echo(**fields):
    return {name: JobSpec(["/bin/echo", name], **fields) for name in "abcd"}


def assert_each_starts_once(schedd, names):
    schedd.start_all()
    assert schedd.starts == dict.fromkeys(names, 1)


def test_launches_share_one_cluster_and_two_writes(engine, schedd):
    statuses = launch_together(engine, echo())
    assert [status.external_id for status in statuses.values()] == ["1.0", "1.1", "1.2", "1.3"]
    assert engine.ledger.writes == 2
    assert_each_starts_once(schedd, "abcd")


def test_two_callers_of_one_job_get_the_same_proc(engine, schedd):
    calls = [lambda: engine.launch({"a": JobSpec(["/bin/true"])})] * 2
    first, second = (future.result() for future in together(engine._around.shared_sends, calls))
    assert first == second and len(schedd.jobs) == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"share_clusters": False},
        {"spool": True},
        {"universe": "parallel", "machine_count": 1},
        {"+Folder": '"run.$(Cluster)"'},
        {"environment": "PART=$(process)"},
        {"+Folder": 'strcat("run.", ClusterId)'},
    ],
    ids=str,
)
def test_jobs_that_count_on_their_own_cluster_get_it(engine, settings):
    statuses = launch_together(engine, echo(settings=settings))
    assert len(set(map(cluster_of, statuses.values()))) == 4


@pytest.mark.parametrize(("names", "clusters"), [("xx", 1), ("xy", 2)])
def test_launches_of_several_jobs_share_a_cluster_only_under_one_batch_name(engine, schedd, names, clusters):
    def launch(ids, name):
        return lambda: engine.launch(dict.fromkeys(ids, JobSpec(["/bin/true"], settings={"batch_name": name})))

    together(engine._around.shared_sends, list(map(launch, ("ab", "cd"), names)))
    assert len(schedd.jobs) == 4 and len({job["ClusterId"] for job in schedd.jobs}) == clusters


def test_the_jobs_of_a_parallel_launch_are_not_made_nodes_of_one_job(engine):
    statuses = engine.launch(echo(settings={"universe": "parallel", "machine_count": 1}))
    assert len(set(map(cluster_of, statuses.values()))) == 4


def test_a_refusal_fails_only_the_job_that_is_refused_alone(engine, schedd, monkeypatch):
    submit = schedd.submit

    def refusing_c(description, spool):
        if '"c"' in description:
            raise DescriptionRejected("This looks as if it were about every job")
        return submit(description, spool)

    monkeypatch.setattr(schedd, "submit", refusing_c)
    assert outcomes(launch_together(engine, echo())) == {"a": "queued", "b": "queued", "c": "submit", "d": "queued"}
    assert_each_starts_once(schedd, "abd")


def test_a_record_that_cannot_be_written_costs_only_its_own_caller(engine, schedd):
    engine.ledger.unwritable = "b"
    results = launch_together(engine, echo())
    assert isinstance(results.pop("b"), StoreError) and set(outcomes(results).values()) == {"queued"}
    assert_each_starts_once(schedd, "acd")


@pytest.mark.parametrize("call", ["submit", "edit"])
@pytest.mark.parametrize("how", ["refuse", "stall", "lose_reply", "commit_late"])
def test_after_a_failed_call_each_caller_finishes_its_own_job(engine, schedd, call, how):
    schedd.fail_next(how, call)
    assert set(outcomes(launch_together(engine, echo())).values()) == {"queued"}
    schedd.commit_late()
    assert_each_starts_once(schedd, "abcd")


def test_each_caller_has_its_own_patience(engine, schedd):
    schedd.down = True
    back_at = schedd.timer.now() + 30
    schedd.timer.listeners.append(lambda: setattr(schedd, "down", schedd.timer.now() < back_at or not hasty_has_ended))
    hasty_has_ended = []

    def hasty():
        try:
            engine.launch({"hasty": JobSpec(["/bin/true"])})
        finally:
            hasty_has_ended.append(True)

    def patient():
        return engine.launch({"patient": JobSpec(["/bin/true"], settings={"outage_grace": "never"})})

    first, second = together(engine._around.shared_sends, [hasty, patient])
    assert isinstance(first.exception(), ScheddError) and second.result()["patient"].state == "queued"


def test_a_job_that_is_cancelled_while_it_waits_for_its_group_is_not_sent(engine, schedd):
    statuses = launch_together(engine, echo(), before_the_work=lambda: engine.kill(["a"]))
    assert outcomes(statuses) == {"a": "cancelled", "b": "queued", "c": "queued", "d": "queued"}
    assert [job.job_id for job in schedd.jobs] == list("bcd")


def test_a_launch_gets_room_that_our_last_job_leaves_just_after_a_refusal(schedd, tmp_path, monkeypatch):
    engine = Engine(MemoryLedger(), Destination({"outage_grace": 1}), log_directory=str(tmp_path))
    engine.launch({"first": JobSpec(["/bin/true"])})
    [running] = schedd.start_all()
    schedd.max_jobs, ends_at, query = 1, schedd.timer.now() + 30, schedd.query

    def ending_first(constraint, attributes):
        if "JobStatus == 2" in constraint and schedd.timer.now() > ends_at and not running.ended:
            running.finish()
        return query(constraint, attributes)

    monkeypatch.setattr(schedd, "query", ending_first)
    assert engine.launch({"second": JobSpec(["/bin/true"])})["second"].state == "queued"
