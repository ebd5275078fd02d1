"""Which edits outdate the rows of a job on a pool, whose programs work on copies of their inputs."""

import os
import time
from pathlib import Path

import pytest

from pulsar_like import Client, JobExists, JobSpec
from pulsar_like.htcondor.testing import FakeSchedd


@pytest.fixture
def fake(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data/x").write_text("old")
    with FakeSchedd() as schedd:
        schedd.machine.update(hascontainer=True, hassingularity=True, hassif=True, hasfiletransfer=True)
        yield schedd


def open_client(**settings):
    return Client({"manager": {"type": "queued_htcondor", "htcondor_config": os.devnull, **settings}}, home="home")


def start(fake, job):
    """Start a job's rows. The fake clock is then put ahead, so that what is written next falls into its run."""
    job.wait_submitted()
    proc, *_ = fake.start_all()
    assert job.status().state == "running"
    fake.timer.sleep(time.time() - fake.timer.now() + 600)
    return proc


def reasons(client, work):
    return [row.reason for row in client.dry_run(work, name="job")]


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize("given", ["data/x", "data"])
def test_an_edit_of_an_input_during_the_run_counts_and_an_output_beside_it_does_not(fake, given, edited):
    work = JobSpec(["/bin/true"], inputs=[given], outputs=["data/result"])
    fake.timer.sleep(time.time() - fake.timer.now())
    with open_client() as client:
        job = client.submit(work, name="job")
        proc = start(fake, job)
        Path("data/result").write_text("made")
        if edited:
            Path("data/x").write_text("new")
        if edited and given != "data":
            with pytest.raises(JobExists, match=f"{given} has changed"):
                client.submit(work, name="job")
        else:
            assert client.submit(work, name="job").state == "running"
        proc.finish()
        assert job.wait().state == "complete"
        assert reasons(client, work) == [f"{given} has changed"] * edited


@pytest.mark.parametrize("key", ["should_transfer_files", "shared_paths", "transfer_output_files"])
def test_what_a_job_may_have_written_in_its_input_directory_is_its_own(fake, key):
    data = os.path.abspath("data")
    value = {"should_transfer_files": "NO", "shared_paths": [data], "transfer_output_files": "index"}[key]
    work = JobSpec(["/bin/true"], inputs=[data], outputs=["result"], settings={key: value})
    fake.timer.sleep(time.time() - fake.timer.now())
    with open_client() as client:
        job = client.submit(work, name="job")
        proc = start(fake, job)
        for name in ("data/index", "result"):
            Path(name).write_text("made")
        proc.finish()
        assert job.wait().state == "complete" and not reasons(client, work)


def test_the_output_of_a_dropped_row_stays_the_jobs_own(fake):
    work = [JobSpec(["/bin/true"], inputs=["data"], outputs=[f"data/{name}"], label=name) for name in "ab"]
    fake.timer.sleep(time.time() - fake.timer.now())
    with open_client() as client:
        job = client.submit(work, name="job")
        start(fake, job)
        for name, proc in zip("ab", fake.jobs, strict=True):
            Path("data", name).write_text("made")
            proc.finish()
        job.wait()
        assert client.submit(work[:1], name="job", update=True).changes.kept == 1 and not reasons(client, work[:1])


def test_an_image_directory_that_is_not_sent_counts_by_its_labels(fake):
    labels = Path("image/.singularity.d/labels.json").absolute()
    labels.parent.mkdir(parents=True)
    labels.write_text("built on Monday")
    with open_client(container_image=os.path.abspath("image"), transfer_container=False) as client:
        job = client.submit(["/bin/true"], name="job")
        job.wait_submitted()
        fake.jobs[-1].finish()
        job.wait()
        labels.write_text("built on Tuesday")
        assert reasons(client, ["/bin/true"]) == [f"{labels} has changed"]


@pytest.mark.parametrize("whose", ["the row's", "the manager's"])
@pytest.mark.parametrize("key", ["container_image", "submit_container_image", "input", "transfer_input_files"])
def test_a_file_that_a_setting_names_counts(fake, key, whose):
    path = os.path.abspath("named.sif" if "image" in key else "named")
    Path(path).write_text("old")
    work = JobSpec(["/bin/true"], settings={key: path} if whose == "the row's" else {})
    with open_client(**({} if work.settings else {key: path})) as client:
        job = client.submit(work, name="job")
        job.wait_submitted()
        fake.jobs[-1].finish()
        assert job.wait().subjobs[0].image == (path if "image" in key else None) and not reasons(client, work)
        Path(path).write_text("new")
        assert reasons(client, work) == [f"{path} has changed"]
