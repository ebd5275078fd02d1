"""Other people's jobs and a site's own limits change no job's outcome."""

import os
import subprocess
import sys
import time

import pytest
from support import pools, wait_for
from support.driving import HTCONDOR_TYPES, finish, manager_of, noting, outcomes, starts

pytestmark = pytest.mark.core


@pytest.mark.parametrize("kind", HTCONDOR_TYPES)
def test_a_job_that_left_the_queue_long_after_its_end_does_not_hide_ours(pool, tmp_path, kind):
    description = "executable = /bin/true\nuniverse = local\nleave_in_queue = true\nqueue\n"
    subprocess.run(["condor_submit", "-terse", "-"], input=description, text=True, check=True, cwd=tmp_path)
    with manager_of(kind, missing_log_grace=0) as manager:
        manager.launch({"job": noting(tmp_path, "job", log="job.log")})
        wait_for(lambda: starts(tmp_path) and [ad["JobStatus"] for ad in pools.queue(pool)] == [4])
        (tmp_path / "job.log").unlink()
        long_ago = int(time.time()) - 7200
        pool.run("condor_qedit", "-constraint", "true", "EnteredCurrentStatus", str(long_ago))
        pool.run("condor_qedit", "-constraint", "true", "LeaveJobInQueue", "false")
        pools.assert_empty(pool)
        assert pools.history(pool, "true", "EnteredCurrentStatus")[0]["EnteredCurrentStatus"] == long_ago
        assert outcomes(finish(manager, ["job"])) == {"job": "complete"}


@pytest.mark.parametrize("kind", HTCONDOR_TYPES)
def test_all_jobs_run_where_a_site_allows_only_small_clusters(pool, tmp_path, monkeypatch, caplog, kind):
    monkeypatch.setenv("_CONDOR_SUBMIT_MAX_PROCS_IN_CLUSTER", "3")
    jobs = {f"job{number}": noting(tmp_path, f"job{number}") for number in range(7)}
    with manager_of(kind, outage_grace=0) as manager:
        assert outcomes(finish(manager, manager.launch(jobs))) == dict.fromkeys(jobs, "complete")
    assert starts(tmp_path) == dict.fromkeys(jobs, 1) and "Trying again" not in caplog.text


def test_a_job_that_is_refused_in_unknown_words_fails_alone_with_them(pool, tmp_path, monkeypatch):
    wrapper = tmp_path / "bin/condor_submit"
    wrapper.parent.mkdir()
    wrapper.write_text(
        "#!/bin/sh\ntext=$(cat)\n"
        'case $text in *forbidden*) echo "Dieser Auftrag ist nicht erlaubt" >&2; exit 9;; esac\n'
        f'printf "%s\\n" "$text" | {pool.directory}/bin/condor_submit "$@"\n'
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")
    jobs = {name: noting(tmp_path, name) for name in ("first", "forbidden", "last")}
    with manager_of("queued_condor", outage_grace="never") as manager:
        ended = finish(manager, manager.launch(jobs))
    assert outcomes(ended) == {"first": "complete", "forbidden": "submit", "last": "complete"}
    assert "nicht erlaubt" in ended["forbidden"].message


@pytest.mark.parametrize("kind", [*HTCONDOR_TYPES, "local"])
def test_a_success_exit_code_does_not_make_a_failed_job_run_again(pool, tmp_path, kind):
    jobs = {"fails": noting(tmp_path, "fails", "exit 3"), "succeeds": noting(tmp_path, "succeeds", "exit 4")}
    with manager_of(kind, success_exit_code=4) as manager:
        assert outcomes(finish(manager, manager.launch(jobs))) == {"fails": "exit_code", "succeeds": "complete"}
    assert starts(tmp_path) == dict.fromkeys(jobs, 1)


def test_a_path_that_is_not_utf8_on_this_machine_is_refused(pool, tmp_path):
    code = (
        "from pulsar_like import Client, JobSpec\n"
        "with Client() as client:\n"
        "    print(ascii(client.submit(JobSpec(['true'], stdout='caf\\xe9')).wait().subjobs[0].message))"
    )
    environment = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert "use a UTF-8 locale" in done.stdout, done
