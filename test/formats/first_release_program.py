"""A program written against the first release, which uses each of its public names. It needs no daemon.

It runs unchanged on that release, and is never edited to suit a later one. Its argument is a recorded event log of a
job that exited with 3, and it works in the current directory.
"""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import time

import pulsar_like as top
from pulsar_like import htcondor as h
from pulsar_like import jobs, managers, sandbox

LOG, HERE = sys.argv[1], os.getcwd()


@contextlib.contextmanager
def raises(*kinds):
    try:
        yield
    except kinds[0] as error:
        assert all(isinstance(error, kind) for kind in kinds), error
    else:
        raise AssertionError(f"no {kinds[0].__name__}")


def ended(manager, job_id):
    while not (status := manager.status([job_id])[job_id]).final:
        time.sleep(0.01)
    return status


def use_values():
    states = [h.SUBMITTING, h.QUEUED, h.RUNNING, h.HELD, h.LOST, h.COMPLETE, h.FAILED, h.CANCELLED]
    assert [h.JobStatus(state).final for state in states] == [False] * 5 + [True] * 3
    usage = h.Usage(1.0, 2.0, 3, "node")
    status = top.JobStatus(h.FAILED, h.FAILURE_KILLED, None, 9, "why", "1.0", usage, 2, False)
    assert status.as_dict()["usage"]["host"] == "node" and status.as_dict()["attempt"] == 2
    codes = {
        h.HOLD_REASON_USER: h.FAILURE_HOLD,
        h.HOLD_REASON_JOB_POLICY: h.FAILURE_HOLD,
        h.HOLD_REASON_STARTD_POLICY: h.FAILURE_HOLD,
        h.HOLD_REASON_SYSTEM_POLICY: h.FAILURE_HOLD,
        h.HOLD_REASON_OUT_OF_RESOURCES: h.FAILURE_MEMORY,
        h.HOLD_REASON_JOB_DURATION: h.FAILURE_WALLTIME,
        h.HOLD_REASON_EXECUTE_DURATION: h.FAILURE_WALLTIME,
        h.HOLD_REASON_SUBMITTED_ON_HOLD: None,
        h.HOLD_REASON_SPOOLING: None,
        6: h.FAILURE_EXECUTABLE,
        13: h.FAILURE_FILES,
        99: h.FAILURE_DISK,
    }
    with open("held.log", "w") as file:
        for cluster, code in enumerate(codes, 1):
            file.write(f"012 ({cluster:03}.000.000) 2025-01-01 10:00:00 Job was held.\n\tWhy\n")
            file.write(f"\tCode {code} Subcode 0\n...\n")
        file.write("009 (050.000.000) 2025-01-01 10:00:00 Job was aborted.\n\tvia condor_rm (by user me)\n...\n")
    rules = h.Destination({"hold_rules": [{"failure": "disk", "code": 99}]})
    assert [status.failure for status in h.explain("held.log", rules)] == [*codes.values(), h.FAILURE_REMOVED]
    assert [(status.failure, status.exit_code) for status in top.explain(LOG)] == [(h.FAILURE_EXIT_CODE, 3)]
    [summary] = h.summarize(LOG)
    assert summary.ended and summary.exit_code == 3 and summary.usage.host
    ad = {"ClusterId": 1, "ProcId": 0, "JobStatus": 4, "ExitCode": 0}
    assert h.EventLogSummary.from_ad(ad).ended and not h.EventLogSummary(1, 0).ended

    layers = {"request_memory": "1G"}, {"retry_request_memory": "2G"}
    destination = h.Destination(*layers, source="mine", lenient=True)
    assert destination.commands == {"request_memory": "1024"} and destination.memory_steps == [1024, 2048]
    assert h.Destination(destination.as_dict()).terms == destination.terms
    with raises(h.ConfigurationError, top.ConfigurationError, ValueError, h.PulsarLikeError):
        h.Destination({"request_memory": "lots"})


class MyLedger(h.Ledger):
    """A ledger of the program's own, whose first read gets no answer."""

    owner = "mine"

    def __init__(self):
        self.inner, self.errors = h.MemoryLedger(), [h.StoreUnavailable("not now")]

    def read(self, job_ids):
        if self.errors:
            raise self.errors.pop()
        return self.inner.read(job_ids)

    def write(self, changes):
        return self.inner.write(changes)


def use_engines():
    new = h.Attempt("job", 1, h.JobStatus(h.SUBMITTING))
    closed = new.closed(h.JobStatus(h.FAILED, h.FAILURE_UNKNOWN))
    assert new.unrecorded and closed.settled and closed.reopened().status.attempt == 2
    files = h.FileLedger("ledger", lambda job_id: os.path.join(HERE, "ledger", job_id))
    assert files.write([(h.Attempt("job"), new)]) and files.read(["job"]) == {"job": new}
    assert files.unsettled() == ["job"]

    # These stand in for HTCondor's tools: the queue is empty, and a submit fails with the text in the file `reply`.
    os.mkdir("bin")
    scripts = dict.fromkeys(("q", "history", "rm", "release", "qedit", "status", "config_val"), "")
    for name, script in {**scripts, "submit": f"cat >/dev/null; cat {HERE}/reply >&2; exit 1"}.items():
        with open(f"bin/condor_{name}", "w") as file:
            file.write(f"#!/bin/sh\n{script}\n")
        os.chmod(file.name, 0o755)
    with open("reply", "w") as file:
        file.write("ERROR: Can't find address of local schedd\n")
    os.environ["PATH"] = f"{HERE}/bin:{os.environ['PATH']}"
    destination = h.Destination({"htcondor_client": "tools", "outage_grace": 0})
    for ledger in (files, MyLedger()):
        engine = h.Engine(ledger, destination, lenient=False, log_directory=HERE)
        assert engine.destination_for({"request_cpus": 2}).commands == {"request_cpus": "2"}
        assert engine.status(["absent"])["absent"].state == h.LOST
        refused = engine.launch({"bad": h.JobSpec(["/bin/echo", "a\0b"])}, keep_going=True)
        assert refused["bad"].failure == h.FAILURE_SUBMIT and engine.reopen(refused) == ["bad"]
        assert engine.abandon(["bad"], "given up")["bad"].message == "given up"
        assert engine.kill(["unsent"])["unsent"].state == h.CANCELLED
        engine.adopt("old", summary_id(), LOG, {})
        assert engine.recover(["old"])["old"].exit_code == 3 and engine.why_idle(["old"]) == {}
        engine.drain(1)
        with raises(h.ScheddUnreachable, h.ScheddError, top.ScheddError):
            engine.launch({"down": h.JobSpec(["/bin/true"])})
        engine.shutdown(0)
    with raises(h.ScheddUnreachable):
        raise h.AccessDenied("no token")
    with raises(top.PulsarLikeError):
        raise h.SubmitRejected("no group")
    with open("ledger/job/2.jsonl", "w") as file:
        file.write("junk")
    with raises(h.StoreError, top.StoreError):
        files.read(["job"])


def summary_id():
    return h.explain(LOG)[0].external_id


class MyManager(top.ManagerInterface):
    """A type of the program's own, with the four methods that the manual asks for."""

    def launch(self, jobs, keep_going=True):
        return self.status(jobs)

    def status(self, job_ids):
        return dict.fromkeys(job_ids, h.JobStatus(h.COMPLETE))

    kill = recover = status


def use_managers():
    config = managers.load_config({"managers": {"here": {"type": "local"}}})
    assert isinstance(config, managers.Config) and config.store is None and config.manager().name == "here"
    assert managers.Config({"x": managers.ManagerConfig("x", "local", {})}).manager("x").resolved().type == "local"
    with config.manager("here").build(h.MemoryLedger(), "built") as manager:
        assert isinstance(manager, managers.LocalManager) and not manager.durable
    spec = top.JobSpec(["sh", "-c", "echo $A; exit 1"], HERE, {"A": "b"}, (), (), {}, "out", "err", None)
    with top.build_managers({"manager": {"type": "local"}}, "managers")["_default_"] as manager:
        manager.launch({"one": manager.prepare([spec])[0]})
        assert manager.reopen({"one": ended(manager, "one")}) == ["one"] and open("out").read() == "b\n"
        assert manager.kill(["one"])["one"].state == h.CANCELLED
        assert manager.recover() == manager.why_idle(["one"]) == {} and manager.sweep() == []
        manager.drain(5)
    with managers.ScriptedManager("script", {"reject": "false"}, directory="script") as manager:
        manager.allow(None)
        assert manager.launch({"no": h.JobSpec(["false"])})["no"].failure == h.FAILURE_SUBMIT
        manager.reject(lambda spec: False, "unused")
        manager.outage()
        with raises(h.ScheddError):
            manager.launch({"later": h.JobSpec(["true"])})
    for kind in (managers.QueuedHTCondorManager, managers.QueuedCondorManager):
        with kind("pool", {"request_cpus": 2}, ledger=h.MemoryLedger(), directory="pool", source="mine") as manager:
            assert manager.durable and manager.kill(["unsent"])["unsent"].state == h.CANCELLED
    with MyManager("mine", {"colour": "red"}) as manager:
        assert isinstance(manager, managers.ManagerInterface) and manager.settings == {"colour": "red"}
        assert manager.launch({"a": spec})["a"].final
    assert list(managers.build_managers({"manager": {"type": "scripted"}})) == ["_default_"]


async def awaited(job):
    return [result.index async for result in job], await job


def use_jobs():
    outcomes, config = [], {"manager": {"type": "local", "num_concurrent_jobs": 2}}
    with top.Client(config, store="store", home="home", on_outcome=outcomes.append, recover=True) as client:
        options = {"manager": None, "keep_going": True, "max_in_flight": 2, "batch_size": 10}
        job = client.submit([["echo", "hi"], top.JobSpec(["false"])], name="two", **options)
        assert isinstance(job, top.Job) and isinstance(job, jobs.Job) and job.wait_submitted(60).name == job.name
        first, second = sorted(job.results(None, 60), key=lambda result: result.index)
        assert isinstance(first, top.Result) and open(first.stdout).read() == "hi\n" and second.final
        assert job.retry([1], memory="1G", walltime="1h") == [1]
        report = job.wait(None, 60)
        assert isinstance(report, top.Report) and report.subjobs[1].earlier[0].exit_code == 1
        assert (job.state, job.counts, job.size) == ("failed", {"complete": 1, "failed": 1}, 2) and job.created
        assert jobs.Report("two", job.state, job.counts, report.subjobs).as_dict() == job.status().as_dict()
        fields = ["two", 0, "complete", None, 0, None, "", None, h.Usage(), 1, False, "out", "err", ()]
        assert jobs.Result(*fields).as_dict()["stdout"] == "out"
        assert sorted(asyncio.run(awaited(job))[0]) == [0, 1]
        with raises(top.JobExists, jobs.JobExists):
            client.submit(["true"], name="two")
        slow = client.submit(["sleep", "600"], name="slow")
        slow.wait_submitted()
        assert slow.runs_here and set(slow.why_idle([0])) <= {0}
        with raises(top.JobNotFinished, jobs.JobNotFinished):
            slow.forget()
        assert slow.cancel(None, 30).state == "cancelled" and client.manager().name == "_default_"
    assert {(result.job, result.index) for result in outcomes} == {("two", 0), ("two", 1), ("slow", 0)}
    client = jobs.Client(config, store="store", home="home")
    client.recover()
    assert client.reconcile() == jobs.Reconciliation(0, 0, [], []) and sorted(client.names()) == ["slow", "two"]
    client.job("slow").forget(force=False)
    with raises(top.NoSuchJob, jobs.NoSuchJob):
        client.job("slow")
    client.close(wait=True)


def command(*words):
    output = subprocess.check_output([sys.executable, "-m", "pulsar_like.cli", *words], text=True)
    return json.loads(output) if "--json" in words else output


def use_commands():
    assert top.__version__ in command("--version")
    report = command("status", "two", "--store", "store", "--json")
    assert report.keys() >= {"name", "state", "counts", "subjobs"}
    shared = {"state", "failure", "exit_code", "signal", "message", "external_id", "usage"}
    assert report["subjobs"][0].keys() >= shared | {"job", "index", "attempt", "interrupted", "stdout", "earlier"}
    assert report["subjobs"][0]["usage"].keys() >= {"cpu_seconds", "wall_seconds", "peak_memory_mib", "host"}
    assert command("explain", LOG, "--json")[0].keys() >= shared | {"log"}
    assert command("forget", "two", "--store", "store", "--json").keys() >= {"name", "forgotten"}


def use_the_sandbox():
    pool = sandbox.Sandbox("pool directory", version=None, config=["NUM_CPUS = 1"])
    with raises(sandbox.SandboxError):
        pool.start(detach=False)  # A space in its path is refused before anything starts.


use_values()
use_managers()
use_jobs()
use_commands()
use_the_sandbox()
use_engines()
