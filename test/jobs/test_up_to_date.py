"""`complete` means up to date: an update reruns what has changed, and nothing else. test/site has it on a pool."""

import contextlib
import csv
import json
import os
import time
from pathlib import Path

import pytest
from support import until_file, wait_for
from support.commands import cli, cli_json

from pulsar_like import Client, JobExists, JobSpec
from pulsar_like.home import default_home
from pulsar_like.htcondor import Attempt, ConfigurationError, JobStatus
from pulsar_like.jobs import fingerprints, pipelines, runs, staleness
from pulsar_like.stores import Subjob, open_store

LOCAL = {"manager": {"type": "local", "num_concurrent_jobs": 4}}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("RAN", str(tmp_path / "ran"))
    Path("first.sh").write_text('#!/bin/sh\necho "$2" >> "$RAN"; head -1 "$1" > "$2"\n')
    Path("first.sh").chmod(0o755)
    for sample in "abc":
        Path(f"{sample}.in").write_text(f"{sample}\n")
    return tmp_path / "project"


@pytest.fixture
def client(store):
    with Client(LOCAL, store=store) as client:
        yield client


def stage(source, target, samples="ab", **settings):
    files = {sample: (f"{sample}.{source}", f"{sample}.{target}") for sample in samples}
    return [
        JobSpec(["./first.sh", given, made], inputs=[given], outputs=[made], label=sample, settings=settings)
        for sample, (given, made) in files.items()
    ]


def ran():
    """What has run since the last call."""
    path = Path(os.environ["RAN"])
    found = sorted(path.read_text().split()) if path.exists() else []
    if found:  # An empty file is one that a job has opened, and is about to write.
        path.unlink()
    return found


def update(client, work, name="one", **options):
    """Update a job and wait for its pipeline. Return what the dry run named, and what has run."""
    named = [(row.job, row.label, row.reason) for row in client.dry_run(work, name=name, after=options.get("after"))]
    assert ran() == []
    client.submit(work, name=name, update=True, **options)
    assert [client.job(each).wait().state for each in client.names()] == ["complete"] * len(client.names())
    return named, ran()


@pytest.mark.parametrize(
    ("change", "reason", "again"),
    [
        (lambda: Path("b.in").write_text("B\n"), "b.in has changed", "b"),
        (lambda: os.replace("c.in", "b.in"), "b.in has changed", "b"),
        (lambda: os.unlink("a.out"), "its output a.out is gone", "a"),
        (lambda: Path("first.sh").write_text(Path("first.sh").read_text() + "#"), "./first.sh has changed", "ab"),
    ],
    ids=["edited input", "older input moved into place", "deleted output", "edited script"],
)
def test_a_changed_file_is_refused_by_name_and_runs_with_an_update(client, change, reason, again):
    work = stage("in", "out")
    assert update(client, work) == ([("one", "a", "it is new"), ("one", "b", "it is new")], ["a.out", "b.out"])
    change()
    with pytest.raises(JobExists, match=f"out of date.*{reason}.*--update"):
        client.submit(work, name="one")
    assert update(client, work) == ([("one", label, reason) for label in again], [f"{label}.out" for label in again])
    assert update(client, work) == ([], []) and client.submit(work, name="one").ran_nothing


def test_small_files_count_by_content_and_large_ones_by_size_and_time(client, monkeypatch):
    monkeypatch.setattr(fingerprints, "LARGEST_READ", 100)
    Path("b.in").write_text("b\n" * 100)
    update(client, stage("in", "out"))
    for name in ("a.in", "b.in", "first.sh"):
        Path(name).write_bytes(Path(name).read_bytes())
    assert update(client, stage("in", "out"))[1] == ["b.out"]


@pytest.mark.parametrize("word", ["notes/n", "--notes=notes/n", None])
def test_a_file_argument_and_a_file_in_an_input_directory_count(client, word):
    Path("notes").mkdir()
    Path("notes/n").write_text("1")
    work = JobSpec(["sh", "-c", 'echo x >> "$RAN"', word or "sh"], inputs=[] if word else ["notes"])
    update(client, work)
    assert update(client, work)[1] == []
    Path("notes/n").write_text("2")
    assert update(client, work)[1] == ["x"]


def test_what_a_job_changes_itself_never_runs_it_again(client):
    Path("shared.log").write_text("")
    script = 'echo "$0" >> "$RAN"; echo more >> "$1"; echo more >> "$2"; echo "$0" > "$3"'
    work = [JobSpec(["sh", "-c", script, s, f"{s}.in", "shared.log", f"{s}.new"], inputs=["."], label=s) for s in "ab"]
    update(client, work)
    assert update(client, work) == ([], []) and client.submit(work, name="one").ran_nothing
    assert client.job("one").retry([0], force=True) == [0] and client.job("one").wait().state == "complete"
    assert ran() == ["a"] and update(client, work) == ([], [])
    Path("shared.log").write_text("edited")
    assert update(client, work)[1] == ["a", "b"]


def test_what_an_earlier_attempt_wrote_as_it_started_is_the_jobs_own_work(client, monkeypatch):
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 0.2)  # The clock that stamps files lags, by less than a tick.
    for module in (runs, staleness):
        monkeypatch.setattr(module, "TICK", 0.4)
    work = [JobSpec(["sh", "-c", f'echo {s} >> "$RAN"; echo > {s}.new'], inputs=["."], label=s) for s in "ab"]
    update(client, work[:1])
    after_the_first = time.time()
    wait_for(lambda: real() > after_the_first + 0.1)
    assert update(client, work)[1] == ["b"]
    after_the_second = time.time()
    wait_for(lambda: real() > after_the_second + 0.4)
    client.job("one").retry([1], force=True)
    assert client.job("one").wait().state == "complete" and ran() == ["b"]
    assert update(client, work) == ([], [])


def test_a_script_that_is_edited_while_it_runs_is_not_the_jobs_own_work(client, tmp_path):
    Path("slow.sh").write_text(f'echo x >> "$RAN"; {until_file(tmp_path / "go")}\n')
    job = client.submit(["sh", "slow.sh"], name="one")
    wait_for(ran)
    Path("new").write_text('echo y >> "$RAN"\n')
    os.replace("new", "slow.sh")
    with pytest.raises(JobExists, match="slow.sh has changed"):
        client.submit(["sh", "slow.sh"], name="one")
    (tmp_path / "go").touch()
    job.wait()
    assert update(client, ["sh", "slow.sh"])[1] == ["y"]


def test_an_unfinished_job_attaches_whatever_its_rows_have_written(client, tmp_path):
    work = [
        ["cat", "a.in"],
        ["sh", "-c", f"{until_file(tmp_path / 'read')}; echo x > a.in; {until_file(tmp_path / 'go')}"],
    ]
    client.submit(work, name="one").wait([0])
    (tmp_path / "read").touch()
    wait_for(lambda: Path("a.in").read_text() == "x\n")
    job = client.submit(work, name="one")
    (tmp_path / "go").touch()
    assert [result.attempt for result in job.wait().subjobs] == [1, 1]


def test_a_new_request_reruns_no_finished_row_and_the_others_take_it(client):
    update(client, stage("in", "out", request_walltime="1h"))
    larger = stage("in", "out", "abc", request_walltime="2h")
    with pytest.raises(JobExists, match="request_walltime"):
        client.submit(larger[:2], name="one")
    assert update(client, larger)[1] == ["c.out"]
    assert [result.requested.walltime_seconds for result in client.job("one")] == [3600, 3600, 7200]
    os.unlink("a.out")
    update(client, larger)
    assert [result.requested.walltime_seconds for result in client.job("one")] == [7200, 3600, 7200]


def test_later_stages_wait_run_again_and_stop_where_the_bytes_are_the_same(client):
    update(client, stage("in", "one"))
    update(client, stage("one", "two"), "two", after="one")
    update(client, stage("two", "three"), "three", after="two")
    Path("b.in").write_text("B\n")
    named, runs = update(client, stage("in", "one"))
    assert [row[:2] for row in named] == [("one", "b"), ("two", "b"), ("three", "b")]
    assert runs == ["b.one", "b.three", "b.two"] and Path("b.three").read_text() == "B\n"
    Path("b.in").write_text("B\nand a second line, which no output has\n")
    named, runs = update(client, stage("in", "one"))
    assert named[1] == ("two", "b", "b.one is written again, unless it stays the same") and runs == ["b.one"]


def test_a_dry_run_names_the_later_rows_of_a_stage_that_declares_only_its_stdout(client):
    work = JobSpec(["./first.sh", "a.in", "a.one"], stdout="log")
    update(client, work)
    update(client, stage("one", "two", "a"), "two", after="one")
    Path("a.in").write_text("A\n")
    named, runs = update(client, work)
    assert [row[0] for row in named] == ["one", "two"] and runs == ["a.one", "a.two"]


def test_a_finished_stage_waits_while_an_earlier_one_runs_again(store, tmp_path):
    merge = ["sh", "-c", 'echo merge >> "$RAN"; cat *.one > all']
    with Client(LOCAL, store=store) as client:
        update(client, stage("in", "one"))
        update(client, merge, "merge", after="one")
    with Client(LOCAL, store=store) as client, Client(LOCAL, store=store) as other:
        slow = JobSpec(["sh", "-c", f"{until_file(tmp_path / 'go')}; echo c > c.one"], label="c")
        client.submit([*stage("in", "one"), slow], name="one", update=True)
        [result] = other.job("merge").status().subjobs
        assert (result.state, result.message) == ("waiting", "Waiting for 'one'.")
        with pytest.raises(TimeoutError):
            other.job("merge").wait(timeout=0)
        (tmp_path / "go").touch()
        assert other.job("merge").wait().subjobs[0].attempt == 2
    assert ran() == ["merge"] and Path("all").read_text() == "a\nb\nc\n"


def writing(text, go):
    return JobSpec(["sh", "-c", f"{until_file(go)}; echo {text} > a.one"], outputs=["a.one"])


@pytest.mark.parametrize("after", ["one", None], ids=["runs after it", "is put after it later"])
def test_an_earlier_stages_new_output_is_not_the_work_of_a_later_one_that_is_running(client, project, tmp_path, after):
    client.submit(writing("old", project), name="one").wait()
    script = f'read=$(cat a.one); echo x >> "$RAN"; {until_file(tmp_path / "go")}; echo $read > a.two'
    work = JobSpec(["sh", "-c", script], inputs=["a.one"], outputs=["a.two"])
    later = client.submit(work, name="two", after=after)
    wait_for(ran)
    client.submit(writing("new", project), name="one", update=True).wait()
    if not after:
        client.submit(work, name="two", after="one", update=True)
    (tmp_path / "go").touch()
    assert later.wait().state == "complete" and Path("a.two").read_text() == "new\n"


def test_that_holds_if_the_earlier_stage_is_forgotten_before_the_later_one_is_checked(client, project, tmp_path):
    client.submit(writing("old", project), name="one").wait()
    update(client, ["true"], "other")
    script = f'read=$(cat a.one); echo x >> "$RAN"; {until_file(tmp_path / "go")}; echo $read > a.two'
    work = JobSpec(["sh", "-c", script], inputs=["a.one"], outputs=["a.two"])
    later = client.submit(work, name="two", after=["one", "other"])
    wait_for(ran)
    client.submit(
        JobSpec(["sh", "-c", until_file(tmp_path / "check")], outputs=[os.devnull]), name="other", update=True
    )
    client.submit(writing("new", project), name="one", update=True).wait()
    client.forget("one")
    for name in ("check", "go"):
        (tmp_path / name).touch()
    assert later.wait().state == "complete" and Path("a.two").read_text() == "new\n"


def test_a_row_that_ran_while_its_input_was_set_aside_runs_again_although_the_bytes_are_the_same(client, tmp_path):
    (tmp_path / "write").touch()
    earlier = client.submit(writing("same", tmp_path / "write"), name="one")
    script = f'echo x >> "$RAN"; {until_file(tmp_path / "read")}; echo "read $(cat a.one)" > a.two'
    later = client.submit(JobSpec(["sh", "-c", script], inputs=["a.one"], outputs=["a.two"]), name="two", after="one")
    wait_for(ran)
    (tmp_path / "write").unlink()
    earlier.retry([0], force=True)
    wait_for(lambda: not Path("a.one").exists())
    (tmp_path / "read").touch()
    wait_for(lambda: later.counts == {"waiting": 1})
    (tmp_path / "write").touch()
    assert later.wait().state == "complete" and Path("a.two").read_text() == "read same\n"


def test_a_later_row_fails_if_an_earlier_stage_no_longer_writes_its_input_but_not_if_the_user_deleted_one(client):
    Path("o").mkdir()

    def making(*names):
        return [JobSpec(["sh", "-c", f"cd o; touch {' '.join(names)}"], outputs=["o/"]), stage("in", "one", "a")[0]]

    update(client, making("x.one", "y.one"))
    work = [JobSpec(["test", "-e", path], inputs=[path]) for path in ("o/x.one", "o/y.one", "b.in")]
    update(client, work, "two", after="one")
    os.unlink("b.in")
    client.submit(making("x.one"), name="one", update=True)
    assert [(r.failure, r.attempt) for r in client.job("two").wait().subjobs] == [(None, 1), ("files", 2), (None, 1)]


def test_a_retry_waits_for_a_job_that_has_taken_the_name_of_its_earlier_one(client, project, tmp_path):
    update(client, writing("bad", project))
    later = client.submit(JobSpec(["grep", "good", "a.one"], inputs=["a.one"]), name="two", after="one")
    assert later.wait().state == "failed"
    client.forget("one")
    client.submit(writing("good", tmp_path / "go"), name="one")
    assert later.retry() == [0] and later.status().subjobs[0].message == "Waiting for 'one'."
    (tmp_path / "go").touch()
    assert [(result.state, result.attempt) for result in later.wait().subjobs] == [("complete", 2)]


def test_a_row_that_ran_with_an_edit_is_out_of_date_when_that_is_undone(tmp_path):
    original, work = Path("first.sh").read_text(), [["sh", "-c", until_file(tmp_path / "go")], *stage("in", "one", "a")]
    with Client({"manager": {"type": "local", "num_concurrent_jobs": 1}}) as client:
        job = client.submit(work, name="one")
        job.wait_submitted()
        Path("first.sh").write_text('#!/bin/sh\necho experiment > "$2"\n')
        (tmp_path / "go").touch()
        job.wait()
        Path("first.sh").write_text(original)
        assert update(client, work)[1] == ["a.one"] and Path("a.one").read_text() == "a\n"


@pytest.mark.parametrize("directory, name", [("lib", "settings"), (".", "helper.py")])
@pytest.mark.parametrize("edit", ["experiment", "original"])
def test_an_edit_inside_an_input_directory_counts_although_it_is_undone(tmp_path, directory, name, edit):
    path = Path(directory, name)
    path.parent.mkdir(exist_ok=True)
    path.write_text("original")
    work = [["sh", "-c", until_file(tmp_path / "go")], JobSpec(["sh", "-c", f"cat {path}"], inputs=[directory])]
    with Client({"manager": {"type": "local", "num_concurrent_jobs": 1}}) as client:
        job = client.submit(work, name="one")
        job.wait_submitted()
        path.write_text(edit)
        (tmp_path / "go").touch()
        job.wait()
        path.write_text("original")
        result = client.submit(work, name="one", update=True).wait().subjobs[1]
    assert (Path(result.stdout).read_text(), result.attempt) == ("original", 1 if edit == "original" else 2)


def test_a_file_that_was_in_an_input_directory_for_a_while_runs_nothing_again(client):
    Path("data").mkdir()
    Path("data/ref").write_text("1")
    # The clock that stamps files lags, so one that is written at once could seem older than its attempt.
    work = JobSpec(["sh", "-c", "sleep 0.1; cp data/ref data/ref.index"], inputs=["data"])
    update(client, work)
    Path("data/ref.index").unlink()
    assert not client.dry_run(work, name="one") and client.submit(work, name="one").ran_nothing


@pytest.mark.parametrize("files, looks", [(3, 4), (600, 0)])
def test_rows_that_end_together_look_at_a_small_input_directory_once_and_at_no_large_one(files, looks, monkeypatch):
    Path("data").mkdir()
    for number in range(files):
        Path(f"data/{number}").touch()
    seen, edits = [], staleness.Edits("home")
    monkeypatch.setattr(staleness, "_changed_at", lambda path: seen.append(path) or 0)
    spec = json.dumps({"command": ["true"], "cwd": os.getcwd()})
    subjob = Subjob("j.0", "j", "j.0", 0, None, spec, files='{"data": "as it was"}')
    for _ in range(3):
        assert edits.noted(subjob, Attempt("j.0", began=time.time())) == subjob
    assert len(seen) == looks


def test_closing_does_not_cancel_a_local_stage_that_an_update_has_carried_on(store):
    with Client(LOCAL, store=store) as client:
        update(client, stage("in", "one", "a"))
        slow = JobSpec(["sh", "-c", "sleep 1; cp a.one a.two"], inputs=["a.one"], outputs=["a.two"])
        update(client, slow, "two", after="one")
        Path("a.in").write_text("A\n")
        later = client.job("two")
        client.submit(stage("in", "one", "a"), name="one", update=True).wait()
    assert later.state == "complete" and Path("a.two").read_text() == "A\n"


@pytest.mark.parametrize("how", ["update", "retry"])
def test_a_later_stage_is_carried_on_although_it_has_started_before_the_call_returns(store, how, tmp_path, monkeypatch):
    send_dependents, go = pipelines.send_dependents, tmp_path / "go"

    def once_the_later_stage_runs(*arguments, **options):
        with contextlib.suppress(TimeoutError):
            later.wait(timeout=0)  # The client now follows it, as it may still do after an earlier wait.
        wait_for(lambda: later.state == "running")
        return send_dependents(*arguments, **options)

    go.touch()
    with Client(LOCAL, store=store) as client:
        earlier = client.submit(["true"], name="one")
        later = client.submit(["sh", "-c", f"{until_file(go)}; sleep 0.5"], name="two", after="one")
        later.wait()
        go.unlink()
        monkeypatch.setattr(pipelines, "send_dependents", once_the_later_stage_runs)
        if how == "update":
            earlier = client.submit(["echo"], name="one", update=True)
        else:
            earlier.retry([0], force=True)
        go.touch()
    assert [job.name for job in earlier.carried_on] == ["two"]
    with Client(LOCAL, store=store) as client:
        assert [(result.state, result.attempt) for result in client.job("two").status().subjobs] == [("complete", 2)]


def test_closing_cancels_a_stage_that_was_carried_on_and_then_retried_by_itself(store, tmp_path):
    (tmp_path / "go").touch()
    with Client(LOCAL, store=store) as client:
        update(client, stage("in", "one", "a"))
        update(client, ["sh", "-c", until_file(tmp_path / "go")], "two", after="one")
        Path("a.in").write_text("A\n")
        update(client, stage("in", "one", "a"))
        (tmp_path / "go").unlink()
        later = client.job("two")
        later.retry([0], force=True)
        wait_for(lambda: later.state == "running")
    with Client(LOCAL, store=store) as client:
        assert [(result.state, result.attempt) for result in client.job("two").status().subjobs] == [("cancelled", 3)]


def test_a_dry_run_follows_after_and_names_the_rows_that_have_yet_to_be_sent(client, tmp_path):
    update(client, ["true"], "two")
    slow = ["sh", "-c", until_file(tmp_path / "go")]
    client.submit(slow, name="one").wait_submitted()
    client.submit(["true"], name="three", after="one")
    assert not client.dry_run(["true"], name="two")
    assert [row.job for row in client.dry_run(["true"], name="two", after="one")] == ["two"]
    for name, work in {"one": slow, "three": ["true"]}.items():
        [row] = client.dry_run(work, name=name)
        assert (row.job, row.reason) == ("three", "it is sent once the jobs before it are complete")
    with pytest.raises(ConfigurationError, match="cycle"):
        client.dry_run(slow, name="one", after="three")
    (tmp_path / "go").touch()


def test_an_outcome_is_identified_although_an_update_gives_its_index_to_another_row(store):
    outcomes = []
    with Client(LOCAL, store=store, on_outcome=outcomes.append) as client:
        for samples in ("a", "ca", "a", "ca"):
            update(client, stage("in", "one", samples))
        assert client.job("one")["a"].subjob_id == outcomes[0].subjob_id
    assert [(result.index, result.label, result.attempt) for result in outcomes] == [(0, "a", 1), *[(0, "c", 1)] * 2]
    assert len({result.subjob_id for result in outcomes}) == 3


def test_a_running_stage_waits_for_an_earlier_one_and_keeps_what_it_writes_itself(client, project, tmp_path):
    client.submit(writing("old", project), name="one").wait()
    script = f'{until_file(tmp_path / "write")}; echo more >> b.in; echo x >> "$RAN"; {until_file(tmp_path / "end")}'
    later = client.submit(JobSpec(["sh", "-c", script], inputs=["b.in"]), name="two", after="one")
    wait_for(lambda: later.state == "running")
    earlier = client.submit(writing("new", tmp_path / "go"), name="one", update=True)
    assert [job.name for job in earlier.dependents()] == ["two"]
    wait_for(lambda: earlier.state == "running")
    (tmp_path / "write").touch()
    wait_for(ran)
    (tmp_path / "go").touch()
    (tmp_path / "end").touch()
    assert later.wait().subjobs[0].attempt == 1 and Path("b.in").read_text() == "b\nmore\n"


def test_what_a_local_row_wrote_before_its_client_closed_is_its_own_work(tmp_path):
    script = f'{until_file(tmp_path / "go")}; echo more >> "$0"; echo x >> "$RAN"; sleep 600'
    work = [["cat", "a.in"], ["sh", "-c", script, "a.in"]]
    with Client(LOCAL) as client:
        client.submit(work, name="one").wait([0])
        (tmp_path / "go").touch()
        wait_for(ran)
    with Client(LOCAL) as client:
        assert client.dry_run(work, name="one") == []


def test_what_a_later_stage_has_changed_itself_does_not_run_it_after_an_earlier_one(client):
    update(client, stage("in", "one"))
    appending = JobSpec(["sh", "-c", 'echo x >> "$RAN"; echo more >> a.one'], inputs=["a.one"])
    update(client, appending, "two", after="one")
    Path("b.in").write_text("B\n")
    assert update(client, stage("in", "one"))[1] == ["b.one"]


@pytest.mark.parametrize("way", ["put before it", "submitted anew"])
def test_a_finished_stage_and_those_after_it_wait_for_a_new_earlier_one(client, project, tmp_path, way):
    update(client, writing("old", project))
    update(client, stage("one", "two", "a"), "two", after=[])
    if way == "submitted anew":
        update(client, stage("one", "two", "a"), "two", after="one")
    update(client, stage("two", "three", "a"), "three", after="two")
    client.forget("one")
    client.submit(writing("new", tmp_path / "go"), name="one")
    with pytest.raises(JobExists, match="runs after no job" if way == "put before it" else "'one' has been submitted"):
        client.submit(stage("one", "two", "a"), name="two", after="one")
    client.submit(stage("one", "two", "a"), name="two", after="one", update=True)
    assert [client.job(name).state for name in ("two", "three")] == ["waiting"] * 2
    (tmp_path / "go").touch()
    assert client.job("three").wait().state == "complete" and Path("a.three").read_text() == "new\n"
    assert ran() == ["a.three", "a.two"] and update(client, stage("one", "two", "a"), "two", after="one") == ([], [])


def test_an_update_waits_for_a_new_earlier_stage_and_not_for_a_forgotten_one(client, tmp_path):
    for name in ("a", "b"):
        update(client, ["true"], name)
    update(client, ["true"], "last", after=["a", "b"])
    for name in ("a", "b"):
        client.forget(name)
    client.submit(["sh", "-c", until_file(tmp_path / "go")], name="b")
    last = client.submit(["true"], name="last", update=True)
    assert last.status().subjobs[0].message == "Waiting for 'b'."
    (tmp_path / "go").touch()
    assert last.wait().state == "complete"


def test_an_update_remembers_the_later_stages_that_it_has_carried_on(client, tmp_path):
    update(client, ["true"])
    update(client, ["true"], "two", after="one")
    job = client.submit(["sh", "-c", until_file(tmp_path / "go")], name="one", update=True)
    (tmp_path / "go").touch()
    client.job("two").wait()
    assert job.dependents() == [] and [later.name for later in job.carried_on] == ["two"]


def test_a_stage_that_is_freed_from_a_failed_one_still_has_its_files_checked(client):
    update(client, stage("in", "one", "a"))
    update(client, stage("one", "two", "a"), "two", after="one")
    client.submit(["false"], name="one", update=True).wait()
    Path("a.one").write_text("by hand\n")
    assert client.submit(stage("one", "two", "a"), name="two", after=[], update=True).wait().state == "complete"
    assert Path("a.two").read_text() == "by hand\n"


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_an_edit_is_not_the_work_of_a_row_that_never_started_on_a_pool(pool, is_cancelled):
    work = [["cat", "a.in"], JobSpec(["wc", "a.in"], settings={"requirements": "false"})]
    with Client() as client:
        job = client.submit(work, name="one")
        assert job.wait([0]).state == "complete"
        Path("a.in").write_text("A\n")
        if is_cancelled:
            job.cancel()
        found = [(row.index, row.reason) for row in client.dry_run(work, name="one")]
        job.cancel()
    assert found[0] == (0, "a.in has changed")


def test_an_edit_is_not_the_work_of_a_local_row_that_was_still_waiting_for_a_slot(tmp_path):
    first, last = (["sh", "-c", until_file(tmp_path / name)] for name in ("first", "last"))
    work = [["cat", "a.in"], first, [*last, "a.in"]]
    with Client({"manager": {"type": "local", "num_concurrent_jobs": 1}}) as client:
        job = client.submit(work, name="one")
        job.wait([0])
        Path("a.in").write_text("A\n")
        wait_for(lambda: time.time() > os.stat("a.in").st_ctime + 0.1)
        (tmp_path / "first").touch()
        wait_for(lambda: job[2].state == "running")
        assert [row.index for row in client.dry_run(work, name="one")] == [0, 2]


def test_a_stage_that_is_cancelled_while_it_waits_again_is_not_complete(client):
    update(client, ["true"])
    update(client, ["true"], "two", after="one")
    client.submit(["false"], name="one", update=True)
    assert client.job("two").wait().state == "waiting" and client.job("two").cancel().state == "cancelled"
    assert client.job("two")[0].earlier[0].state == "complete"


def test_only_force_with_indices_reruns_a_complete_row(client):
    update(client, stage("in", "one"))
    update(client, ["sh", "-c", 'echo two >> "$RAN"'], "two", after="one")
    job = client.job("one")
    assert job.retry(force=True) == job.retry([1]) == [] and job.retry([1], force=True) == [1]
    assert client.job("two").wait().state == "complete" and ran() == ["b.one", "two"]


def test_a_command_that_stays_for_a_later_stage_exits_with_1_if_that_fails():
    cli("run", "--name", "one", "--", "true")
    cli("run", "--name", "two", "--after", "one", "--", "sh", "-c", "test ! -e stop")
    Path("stop").touch()
    assert "two: failed" in cli("run", "--name", "one", "--update", "--", "echo", code=1)[1]
    assert "two: failed" in cli("retry", "one", "--index", "0", "--force", code=1)[1]
    cli("run", "--name", "bad", "--", "false", code=1)
    cli("run", "--name", "two", "--update", "--after", "one", "bad", "--", "true", code=1)
    assert "two: waiting" in cli("retry", "one", "--index", "0", "--force", code=1)[1]


def test_a_name_belongs_to_its_project_while_that_exists(project, tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    cli("run", "--name", "qc", "--", "true")
    monkeypatch.chdir(tmp_path / "other")
    assert f"belongs to the directory {project}" in cli("run", "--name", "qc", "--update", "--", "true", code=2)[1]
    project.rename(tmp_path / "moved")
    cli("run", "--name", "qc", "--update", "--", "true")


def test_the_nearest_project_home_is_used_unless_the_variable_names_one(project, home, monkeypatch):
    (project / ".pulsar-like").mkdir()
    (project / "deep/er").mkdir(parents=True)
    monkeypatch.chdir(project / "deep/er")
    assert default_home() == str(home)
    monkeypatch.delenv("PULSAR_LIKE_HOME")
    assert default_home() == str(project / ".pulsar-like")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert default_home() != str(project / ".pulsar-like")


def test_the_command_names_reasons_dropped_outputs_and_origins(project):
    def run(samples, *options):
        Path("sheet.csv").write_text("\n".join(("sample", *samples)))
        files = [
            "--input",
            "{sample}.in",
            "--output",
            "{sample}.out",
            "--",
            "./first.sh",
            "{sample}.in",
            "{sample}.out",
        ]
        return cli("run", "--name", "one", "--table", "sheet.csv", "--key", "sample", "--update", *options, *files)

    run("ab")
    Path("b.in").write_text("B\n")
    assert run("bc", "--dry-run")[0].splitlines() == [
        "one would:",
        "  run 0 (b): b.in has changed",
        "  run 1 (c): it is new",
        "  drop 0 (a): it is no longer asked for. Its output stays: a.out",
    ]
    assert [row["label"] for row in json.loads(run("bc", "--dry-run", "--json")[0])] == ["b", "c", "a"]
    assert ran() == ["a.out", "b.out"]
    assert "Subjob 0 (a) is dropped. Its output stays: a.out" in run("bc")[1] and Path("a.out").exists()
    assert "up to date" in run("bc", "--dry-run")[0]
    first = cli_json("status", "one")["subjobs"][0]
    assert (first["cwd"], first["inputs"], first["outputs"], first["image"]) == (
        str(project),
        ["b.in"],
        ["b.out"],
        None,
    )
    assert first["usage"]["started_at"] <= os.path.getmtime("b.out") + 0.02 <= first["usage"]["ended_at"] + 0.02
    row = next(csv.DictReader(cli("status", "one", "--csv")[0].splitlines()))
    assert (row["cwd"], row["inputs"], row["outputs"]) == (str(project), "b.in", "b.out")
    assert "2000" < row["started_at"] <= row["ended_at"]


def test_a_file_that_is_changed_the_moment_an_outcome_is_recorded_is_not_taken_for_the_jobs_work(store):
    """Files are stamped by a clock that is some milliseconds behind."""
    with contextlib.closing(open_store(store)) as opened:
        for number in range(100):
            sent = Attempt(f"job{number}", tag="tag")
            assert opened.write([(Attempt(sent.job_id), sent.closed(JobStatus("complete"))._replace(revision=1))])
            Path(sent.job_id).touch()
            [row] = opened.subjobs_by_key([sent.job_id])
            assert os.stat(sent.job_id).st_ctime > row.ended
