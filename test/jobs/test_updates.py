"""Labels, updates and forced retries, in both stores."""

import itertools
import json
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import pools, until_file, wait_for
from support.commands import finish, start

from pulsar_like import Client, ConfigurationError, JobExists, JobSpec, ScheddError

LOCAL = {"manager": {"type": "local", "num_concurrent_jobs": 4}}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def client():
    with Client(LOCAL) as client:
        yield client


def rows(**words):
    """A labelled row for each word, which appends `label=word` to a file, prints the word, and fails if it is bad."""
    script = 'echo "$0=$1" >> ran; echo "$1"; [ "$1" != slow ] || sleep 1000; [ "$1" != bad ]'
    return [JobSpec(["sh", "-c", script, label, word], label=label) for label, word in words.items()]


def ran():
    return sorted(Path("ran").read_text().split()) if Path("ran").exists() else []


def test_only_new_changed_and_failed_rows_run_and_the_rest_keep_their_results(store):
    delivered = []
    with Client(LOCAL, store=store, on_outcome=delivered.append) as client:
        first = client.submit(rows(a="1", b="bad", c="1", d="bad", e="1"), name="job").wait().subjobs
    Path("ran").unlink()
    work = rows(f="1", d="bad", c="2", b="mended", a="1")
    with Client(LOCAL, store=store, on_outcome=delivered.append) as client:
        job = client.submit(work, name="job", update=True)
        assert job.changes._asdict() == {"new": 1, "changed": 2, "failed": 1, "removed": 1, "kept": 1}
        after = job.wait().subjobs
    assert ran() == ["b=mended", "c=2", "d=bad", "f=1"]
    assert [(r.index, r.label, r.attempt) for r in after] == list(zip(range(5), "fdcba", [1, 2, 2, 2, 1], strict=True))
    assert after[4] == first[0]._replace(index=4) and after[3].earlier[0].exit_code == 1
    assert [Path(r.stdout).read_text().strip() for r in [*first, *after]] == "1 bad 1 bad 1 1 bad 2 mended 1".split()
    assert sorted(f"{r.label}{r.attempt}" for r in delivered) == "a1 b1 b2 c1 c2 d1 d2 e1 f1".split()
    with Client(LOCAL, store=store) as client:
        again = client.submit(work, name="job")
        assert again.wait().subjobs == after and again.ran_nothing
        again.forget()
        assert client.names() == []


def test_rows_without_labels_are_matched_by_position(client):
    unlabelled = [spec._replace(label=None) for spec in rows(a="1", b="1")]
    client.submit(unlabelled, name="job").wait()
    job = client.submit(rows(a="1", b="2", c="1"), name="job", update=True)
    assert [(r.label, r.attempt) for r in job.wait().subjobs] == [("a", 1), ("b", 2), ("c", 1)]
    assert ran() == ["a=1", "b=1", "b=2", "c=1"]


def test_a_running_row_is_replaced_and_a_waiter_elsewhere_follows_the_update(store):
    with Client(LOCAL, store=store) as first, Client(LOCAL, store=store) as second, ThreadPoolExecutor() as threads:
        job = first.submit(rows(a="1", b="slow", c="slow"), name="job")
        results = threads.submit(lambda: sorted((r.label, r.state) for r in job.results(timeout=60)))
        wait_for(lambda: len(ran()) == 3)
        report = second.submit(rows(a="1", b="2"), name="job", update=True).wait()
        assert results.result() == [("a", "complete"), ("b", "complete")]
        assert job.wait() == report and len(job) == 2 and job["b"].earlier[0].state == "cancelled"


def test_clients_that_make_the_same_update_at_once_run_each_row_once(store):
    clients = [Client(LOCAL, store=store) for _ in range(4)]
    clients[0].submit(rows(a="1", b="bad"), name="job").wait()
    work = rows(c="1", a="1", b="2")
    with ThreadPoolExecutor(4) as threads:
        reports = list(threads.map(lambda client: client.submit(work, name="job", update=True).wait(), clients))
        list(threads.map(Client.close, clients))
    assert reports.count(reports[0]) == 4 and ran() == ["a=1", "b=2", "b=bad", "c=1"]


def test_random_updates_agree_with_a_model(client):
    chance, done, runs = random.Random(1), {}, []
    for _ in range(15):
        words = {
            label: chance.choice(("1", "1", "2", "bad")) for label in chance.sample("abcdef", chance.randint(1, 6))
        }
        report = client.submit(rows(**words), name="job", update=True).wait()
        runs += [f"{label}={word}" for label, word in words.items() if word == "bad" or done.get(label) != word]
        done = words
        assert ran() == sorted(runs)
        assert [(r.label, Path(r.stdout).read_text().strip()) for r in report.subjobs] == list(words.items())


KILLED_UPDATE = """
import itertools, json, os, sys
from pulsar_like import Client, JobSpec
from pulsar_like.stores.sqlite import SQLiteStore
steps = itertools.count(1)
def dying(method):
    def call(*arguments):
        result = method(*arguments)
        if next(steps) == int(sys.argv[1]):
            os.kill(os.getpid(), 9)
        return result
    return call
for name in ("write", "update_job", "add_subjobs", "replace_subjobs", "delete_subjobs"):
    setattr(SQLiteStore, name, dying(getattr(SQLiteStore, name)))
with Client(store="store") as client:
    client.submit([JobSpec(*fields) for fields in json.load(open("work"))], name="job", update=True)
"""


def test_an_update_survives_a_kill_after_any_of_its_writes(pool, tmp_path):
    def work(directory, **words):
        never = {"requirements": "false"}
        return [s._replace(cwd=str(directory), settings=never if "never" in s.command else {}) for s in rows(**words)]

    jobs = []
    for step in itertools.count(1):
        directory = tmp_path / str(step)
        directory.mkdir()
        with Client(store=directory / "store") as client:
            client.submit(work(directory, a="never", b="never"), name="job")
        (directory / "work").write_text(json.dumps(work(directory, c="1", a="1"), default=dict))
        process = start(KILLED_UPDATE, step, program=[sys.executable, "-c"], cwd=directory)
        finish(process, None)
        client = Client(store=directory / "store")
        jobs.append((directory, client, client.job("job")))
        if [result.label for result in client.job("job")] == ["a", "b"]:  # Its one deciding write was not made.
            assert step <= 2 and client.job("job").status().counts == {"queued": 2}
            client.submit(work(directory, c="1", a="1"), name="job", update=True)
        client.job("job").wait_submitted()
        if process.returncode != -signal.SIGKILL:
            break
    for directory, client, job in jobs:
        with client:
            assert [(r.label, r.state) for r in job.wait().subjobs] == [("c", "complete"), ("a", "complete")]
        assert sorted((directory / "ran").read_text().split()) == ["a=1", "c=1"]
    assert process.returncode == 0 and len(jobs) > 7
    pools.assert_empty(pool)


def test_a_job_that_can_never_match_is_corrected_by_one_retry(pool):
    name = 'my "job" $(Cluster)\\'
    with Client() as client:
        work = [JobSpec(["true"], settings={"requirements": "false", "request_memory": 64 * n}) for n in (1, 2)]
        job = client.submit([*work, JobSpec(["true"], settings={"batch_name": "mine"})], name=name)
        first = job.wait([2]).subjobs[0]
        ads = pools.queue(pool, "JobStatus == 1", "JobBatchName")
        assert [ad["JobBatchName"] for ad in ads] == ["my _job_ _(Cluster)_"] * 2
        assert ads[0]["ClusterId"] == ads[1]["ClusterId"]
        assert job.retry(settings={"requirements": "true"}) == []
        assert job.retry(settings={"requirements": "true"}, cpus=1, force=True) == [0, 1]
        subjobs = job.wait().subjobs
    assert [(r.state, r.attempt) for r in subjobs] == [("complete", 2)] * 2 + [("complete", 1)] and subjobs[2] == first
    assert subjobs[1].as_dict()["requested"] == {
        "cpus": 1,
        "memory_mib": 128,
        "walltime_seconds": None,
        "disk_mib": None,
    }
    pools.assert_empty(pool)
    [ad] = pools.history(pool, f"ClusterId == {first.external_id.partition('.')[0]}", "JobBatchName")
    assert ad["JobBatchName"] == "mine"


def test_force_leaves_running_subjobs_alone_and_a_retrys_settings_outlive_an_update(tmp_path):
    with Client({"manager": {"type": "local", "num_concurrent_jobs": 1, "request_walltime": "1h"}}) as client:
        work = [["sh", "-c", until_file(tmp_path / "go")], ["false"]]
        job = client.submit(work, name="job")
        wait_for(lambda: job.counts == {"running": 1, "queued": 1})
        with pytest.raises(ConfigurationError, match="request_cpus"):
            job.retry(cpus="many", force=True)
        assert job.retry(walltime="2h", force=True) == [1]
        (tmp_path / "go").touch()
        job.wait()
        subjobs = client.submit(work, name="job", update=True).wait().subjobs
    assert [(r.attempt, r.requested.walltime_seconds) for r in subjobs] == [(1, 3600), (3, 7200)]


def test_a_refused_request_says_what_differs(client):
    client.submit(rows(a="1", b="1"), name="job").wait()
    secret = [spec._replace(env={"KEY": "hunter2"}) for spec in rows(a="1", b="1")]
    for work, words in (
        (rows(a="1", b="2"), "subjob 'b' differs in command ('1', now '2')"),
        (rows(a="1"), "it has 2 subjobs, not 1"),
        (rows(b="1", a="1"), "other labels or another order"),
        (secret, "subjob 'a' differs in env (KEY)"),
    ):
        with pytest.raises(JobExists) as caught:
            client.submit(work, name="job")
        assert words in str(caught.value) and "hunter2" not in str(caught.value)
    with pytest.raises(ConfigurationError, match="Subjobs 0 and 1 have one label, 'a'"):
        client.submit(rows(a="1") * 2, name="job", update=True)
    with pytest.raises(ConfigurationError, match="update needs the name"):
        client.submit(["true"], update=True)
    assert client.job("job").status().counts == {"complete": 2}


def test_a_job_is_a_sequence_and_a_report_is_a_short_table(client):
    job = client.submit(rows(**{f"s{n}": "1" for n in range(12)}, **{"<b>\x1b": "bad"}), name="job")
    report = job.wait()
    assert len(job) == 13 and list(job) == report.subjobs and job[1:3] == [job["s1"], job[2]]
    assert job[-1].command[-1] == "bad"
    for key, error in ((13, IndexError), ("s99", KeyError)):
        with pytest.raises(error, match="has no subjob"):
            job[key]
    title, header, first, *_, failed, rest = lines = str(report).splitlines()
    assert (title, rest, len(lines)) == ("job: failed (1 failed, 12 complete)", "... and 3 more", 13)
    assert (header.split(), first.split()) == ("index label state attempt message".split(), "0 s0 complete 1".split())
    assert failed.split()[:4] == ["12", "<b>\\x1b", "failed", "(exit_code)"]
    assert "&lt;b&gt;\\x1b" in report._repr_html_()


def test_force_spares_a_subjob_that_has_run_since_it_was_seen_queued(tmp_path, monkeypatch):
    with Client({"manager": {"type": "local", "num_concurrent_jobs": 1}}) as client:
        job = client.submit([["sh", "-c", until_file(tmp_path / "go")], *rows(a="1")])
        wait_for(lambda: job.counts == {"running": 1, "queued": 1})

        def slow_check(specs):
            (tmp_path / "go").touch()
            job.wait()

        monkeypatch.setattr(client.manager(), "prepare", slow_check)
        assert job.retry(walltime="2h", force=True) == []
        assert job.wait().state == "complete" and ran() == ["a=1"]


def test_an_attempt_that_never_ran_does_not_show_the_output_of_an_earlier_one(client):
    def logs(command, **options):
        job = client.submit(JobSpec(command, stdout="out"), name="job", update=True, **options)
        if job.wait().state == "waiting":
            job.cancel()
        return job.state, [piece.data for piece in job.logs()]

    assert logs(["echo", "first"]) == ("complete", [b"first\n"])
    assert logs(["echo", "second"], after=client.submit(["false"])) == ("cancelled", [])
    assert logs(["./absent"], after=[]) == ("failed", [])


def test_no_attempt_or_output_is_lost_when_an_update_is_cancelled_while_it_waits_for_a_row_to_stop(store, monkeypatch):
    def not_yet(*arguments, **options):
        raise ScheddError("They are still shutting down")

    with Client(LOCAL, store=store) as client:
        job = client.submit(rows(a="1", b="slow"), name="job")
        job.wait_submitted()
        first = job.wait([0]).subjobs[0]
        with monkeypatch.context() as patch:
            patch.setattr(client.manager(), "kill", not_yet)
            client.submit(rows(a="2", b="2"), name="job", update=True)
            with pytest.raises(ScheddError):
                job.wait()
        assert job.cancel().counts == {"cancelled": 2}
        a, b = client.submit(rows(a="3", b="3"), name="job", update=True).wait().subjobs
    assert [status.state for status in (*a.earlier, *b.earlier)] == ["complete", "cancelled"]
    assert (Path(first.stdout).read_text(), Path(a.stdout).read_text()) == ("1\n", "3\n")


def test_a_retry_gives_a_report_although_another_client_drops_its_rows_meanwhile(store, monkeypatch):
    with Client(LOCAL, store=store) as client, Client(LOCAL, store=store) as other:
        job = client.submit(rows(a="1", b="bad", c="bad"), name="job")
        job.wait()
        monkeypatch.setattr(client.manager(), "prepare", lambda _: other.submit(rows(a="1"), name="job", update=True))
        assert job.retry([1, 2]) == [] and job.wait().counts == {"complete": 1}
