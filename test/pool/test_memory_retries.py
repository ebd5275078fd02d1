"""A job that outgrows its memory runs again with more."""

import sys

import pytest
from support import pools, wait_for
from support.driving import HTCONDOR_TYPES, finish, manager_of, outcomes, reaches

from pulsar_like import JobSpec

pytestmark = pytest.mark.core
STEPS = {"request_memory": "128M", "retry_request_memory": "256M, 384M"}

# Notes the size of its slot, and outgrows any that is smaller than it needs.
PROGRAM = """
import os, re, sys, time
notes, needs, wait_for = sys.argv[1], int(sys.argv[2]), sys.argv[3]
size = int(re.search(r"(?m)^Memory = (\\d+)", open(os.environ["_CONDOR_MACHINE_AD"]).read())[1])
print(size, file=open(notes, "a"), flush=True)
if size < needs:
    kept = b"x" * ((size + 40) << 20)
    time.sleep(300)
while not os.path.exists(wait_for):
    time.sleep(0.1)
"""


@pytest.fixture
def needing(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)

    def job(name, mib, until=tmp_path, **settings):
        command = [sys.executable, tmp_path / "program.py", tmp_path / name, mib, until]
        return {name: JobSpec(command, cwd=str(tmp_path), settings=settings)}

    return job


def sizes(path):
    return [int(size) for size in path.read_text().split()] if path.exists() else []


@pytest.mark.parametrize("kind", HTCONDOR_TYPES)
def test_each_size_is_tried_once_however_many_monitors_watch(pool, tmp_path, needing, kind):
    # The second job is followed by queries alone where spooling is possible.
    spool = kind == "queued_htcondor"
    jobs = {**needing("fits", 256), **needing("last", 384, spool=spool), **needing("never", 999)}
    with manager_of(kind, **STEPS) as one, manager_of(kind, **STEPS) as other:
        one.launch(jobs)
        wait_for(lambda: all(s.final for s in (*one.status(jobs).values(), *other.status(jobs).values())), 200)
        ended = one.status(jobs)
        assert other.status(jobs) == ended
    assert outcomes(ended) == {"fits": "complete", "last": "complete", "never": "memory"}
    assert [sizes(tmp_path / name) for name in jobs] == [[128, 256], [128, 256, 384], [128, 256, 384]]
    assert "128 MiB, 256 MiB, 384 MiB" in ended["never"].message
    assert "retry_request_memory" in ended["never"].message
    pools.assert_empty(pool)


def test_only_running_out_of_memory_steps_it_and_no_monitor_is_needed(pool, tmp_path, needing):
    notes, go = tmp_path / "job", tmp_path / "go"
    with manager_of(**STEPS) as manager:
        job = manager.launch(needing("job", 256, go))["job"].external_id
    wait_for(lambda: len(sizes(notes)) == 2)
    pool.run("condor_vacate_job", "-fast", job)
    wait_for(lambda: len(sizes(notes)) == 3)
    pool.run("condor_hold", job)
    wait_for(lambda: not pools.shadows(pool))
    pool.run("condor_release", job)
    wait_for(lambda: len(sizes(notes)) == 4)
    go.touch()
    with manager_of(**STEPS) as manager:
        assert outcomes(finish(manager, ["job"])) == {"job": "complete"}
    assert sizes(notes) == [128, 256, 256, 256]


def test_with_hold_grace_a_job_that_the_site_releases_succeeds(pool, tmp_path, needing):
    with manager_of(request_memory="128M") as manager:
        manager.launch({**needing("patient", 256, hold_grace="1h"), **needing("plain", 256)})
        held = reaches(manager, "patient", "held")
        assert held.failure == "memory"
        assert outcomes(finish(manager, ["plain"])) == {"plain": "memory"}
        pool.run("condor_qedit", held.external_id, "RequestMemory", "384")
        pool.run("condor_release", held.external_id)
        assert outcomes(finish(manager, ["patient"])) == {"patient": "complete"}
    assert sizes(tmp_path / "patient") == [128, 384]


def test_a_match_that_comes_to_nothing_does_not_undo_a_step(pool, tmp_path, needing):
    with manager_of(**STEPS, requirements="NumJobStarts < 1 || MY.Go =?= true") as manager:
        job = manager.launch(needing("job", 256))["job"].external_id
        wait_for(lambda: pools.queue(pool, "JobStatus == 1 && LastJobStatus =?= 5 && NumJobStarts == 1"))
        # This is what the schedd leaves in the ad when it has tried a claim that the machine was already giving up.
        pool.run("condor_qedit", job, "LastJobStatus", "2", "Go", "true")
        assert outcomes(finish(manager, ["job"])) == {"job": "complete"}
    assert sizes(tmp_path / "job") == [128, 256]
