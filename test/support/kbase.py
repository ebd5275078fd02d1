"""A service that behaves like KBase's CDM Task Service, and the faults that can strike it."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import uuid
from datetime import datetime, timedelta, timezone

import pymongo
import pytest

from pulsar_like.hosts.kbase import MayStillBeSubmitting, Resolver, WillNeverHaveId

from . import pools, until_file, wait_for

#: Seconds beyond the default of give_up_after.
OLD = 200
#: Keeps a proc idle.
IDLE = "requirements = false"
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["pytest", "pulsar_like.hosts.kbase"])


class Service:
    """Each of its database clients has an application name, by which a fail point picks it."""

    def __init__(self, url, directory, environ):
        self.url, self.directory, self.environ = url, directory, environ
        self._closing = contextlib.ExitStack()
        self.db = self.database("service")

    def __reduce__(self):
        return Service, (self.url, self.directory, self.environ)

    def database(self, name, **options):
        client = pymongo.MongoClient(self.url, appName=name, retryWrites=False, retryReads=False, **options)
        return self._closing.enter_context(client).get_default_database()

    def resolver(self, database=None, settings=(), **options):
        settings = {"htcondor_config": self.environ["CONDOR_CONFIG"], **dict(settings)}
        database = self.database("resolver") if database is None else database
        return self._closing.enter_context(Resolver(database, settings, **options))

    def close(self):
        self._closing.close()

    def save(self, containers=1, age=0, job_id=None, **fields):
        job_id, when = job_id or str(uuid.uuid4()), datetime.now(timezone.utc) - timedelta(seconds=age)

        def born(state, **entry):
            times = [{"state": state, "time": when, "_retry": 0, **entry}]
            return {"id": job_id, "state": state, "transition_times": times, "_update_time": when, "_retry": 0}

        unset = {"exit_code": None, "admin_error": None}
        self.db.subjobs.insert_many({**born("download_submitted"), "sub_id": n, **unset} for n in range(containers))
        job = born("created", trans_id=str(uuid.uuid4()), notif_sent=True)
        self.db.jobs.insert_one({**job, "job_input": {"cluster": "kbase", "num_containers": containers}, **fields})
        return job_id

    def move(self, job_id, state, sub_id=None):
        """A transition of a job or a subjob. Returns the document as it was."""
        now = datetime.now(timezone.utc)
        update = {"$set": {"state": state}, "$max": {"_update_time": now}}
        update["$push"] = {"transition_times": {"state": state, "time": now}}
        if sub_id is None:
            return self.db.jobs.find_one_and_update({"id": job_id}, update)
        return self.db.subjobs.find_one_and_update({"id": job_id, "sub_id": sub_id}, update)

    def recover(self, job_id, between=lambda: None):
        """Rerun a job's held procs. `between` is called when its subjobs are reset and the procs are still held."""
        (cluster,) = self.story(job_id)[1]
        held = self.run("condor_q", str(cluster), "-hold", "-af", "ProcId").split()
        self.move(job_id, "recovering")
        now = datetime.now(timezone.utc)
        anew = {"state": "download_submitted", "transition_times": [{"state": "download_submitted", "time": now}]}
        reset = {"$set": {**anew, "_update_time": now}, "$unset": {"exit_code": "", "admin_error": ""}}
        assert self.db.subjobs.update_many({"id": job_id, "sub_id": {"$in": list(map(int, held))}}, reset).matched_count
        between()
        self.run("condor_release", str(cluster))
        self.move(job_id, "download_submitted")

    def job(self, job_id):
        return self.db.jobs.find_one({"id": job_id})

    def subjobs(self, job_id):
        return list(self.db.subjobs.find({"id": job_id}).sort("sub_id"))

    def story(self, job_id):
        """The states that a job has been in, and its list of ids."""
        job = self.job(job_id)
        assert job["state"] == job["transition_times"][-1]["state"]
        ids = (job.get("htcondor_details") or {}).get("cluster_id") or []
        return [entry["state"] for entry in job["transition_times"]], ids

    def run(self, *command, **options):
        environ = {**os.environ, **self.environ}
        return subprocess.run(command, env=environ, check=True, capture_output=True, text=True, **options).stdout

    def condor_submit(self, job_id, *commands, scripts=("sleep 600",), tag="CTSJobID"):
        """One cluster, not on hold, with a proc for each script."""
        stem = self.directory / uuid.uuid4().hex
        for number, script in enumerate(scripts):
            stem.with_suffix(f".{number}").write_text(script)
        quoted = job_id.replace('"', '\\"')
        lines = ["executable = /bin/sh", "transfer_executable = false", f"arguments = {stem}.$(ProcId)"]
        lines += [f'+{tag} = "{quoted}"', "+CTSContainerNumber = $(ProcId)", "on_exit_hold = ExitCode =!= 0"]
        text = "\n".join([*lines, *commands, f"queue {len(scripts)}"])
        return int(self.run("condor_submit", "-terse", "-", input=text, cwd=self.directory).partition(".")[0])

    def start(self, job_id, *commands, between=None, **options):
        """The service's submission without this library: on any error it tries to remove the cluster and to fail."""
        cluster = None
        try:
            cluster = self.condor_submit(job_id, *commands, **options)
            if between:
                between()
            self.db.jobs.update_one({"id": job_id}, {"$push": {"htcondor_details.cluster_id": cluster}})
            self.move(job_id, "download_submitted")
        except (subprocess.CalledProcessError, pymongo.errors.PyMongoError):
            with contextlib.suppress(subprocess.CalledProcessError):
                if cluster:
                    self.run("condor_rm", str(cluster))
            with contextlib.suppress(pymongo.errors.PyMongoError):
                self.move(job_id, "error")
        return cluster

    def crash(self, job_id, *commands, **options):
        """Start a job in a process that gets SIGKILL between submitting and recording."""
        process = processes.Process(target=self.start, args=(job_id, *commands), kwargs=dict(options, between=_die))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def service(mongo_url, pool, tmp_path):
    with contextlib.closing(Service(mongo_url, tmp_path, pool.environ)) as service:
        yield service


class StalledSubmit:
    """Puts a condor_submit on PATH that stalls, before it reaches the schedd, until it is let go."""

    def __init__(self, service, monkeypatch):
        directory = service.directory / "stall"
        directory.mkdir()
        self._entered, self._go = directory / "entered", directory / "go"
        wrapper = directory / "condor_submit"
        real = shutil.which("condor_submit")
        wrapper.write_text(f'#!/bin/sh\ntouch {self._entered}\n{until_file(self._go)}\nexec {real} "$@"\n')
        wrapper.chmod(0o755)
        service.environ = dict(service.environ, PATH=f"{directory}:{service.environ['PATH']}")
        monkeypatch.setenv("PATH", service.environ["PATH"])

    def wait(self):
        wait_for(self._entered.exists, what="a submit")

    def go(self):
        self._go.touch()

    def reset(self):
        self._entered.unlink()
        self._go.unlink()


@contextlib.contextmanager
def failing(mongod, name, mode="alwaysOn", commands=("update", "findAndModify"), **fault):
    """MongoDB fails these commands of one client. Gives a function that counts how often it has."""

    def configure(mode):
        data = {"failCommands": list(commands), "appName": name, **fault}
        return mongod.admin("configureFailPoint", "failCommand", mode=mode, data=data)["count"]

    before = configure(mode)
    try:
        yield lambda: configure("off") - before
    finally:
        configure("off")


@contextlib.contextmanager
def schedd_down(pool):
    """The schedd is killed, and its master cannot start another until the end."""
    schedd = pool.pid("schedd")
    with pools.paused(pool.pid("master")):
        os.kill(schedd, signal.SIGKILL)
        wait_for(lambda: not pools.answers(pool))
        yield
    wait_for(lambda: pools.answers(pool))


def live(pool, job_id):
    """The clusters with this tag that have a proc which is neither removed nor done."""
    return sorted({ad["ClusterId"] for ad in pools.queue(pool, f'CTSJobID =?= "{job_id}" && JobStatus != 3')})


def answer(resolver, job):
    """A job's id, or the class of the error that says why it has none."""
    try:
        return resolver.get_cluster_id(job)
    except (WillNeverHaveId, MayStillBeSubmitting) as error:
        return type(error)


def race(service, barrier, rounds, answers):
    """One of many processes: in each round, ask for a job's id from the word go until the answer is final."""
    resolvers = {age: service.resolver(service.db, {"htcondor_client": "tools"}, give_up_after=age) for age in (0, 600)}
    os.environ.update(service.environ)

    def final(job_id, give_up_after):
        given = answer(resolvers[give_up_after], job_id)
        return given is not MayStillBeSubmitting and given

    for job_id, give_up_after in iter(rounds.get, None):
        barrier.wait()
        try:
            answers.put(wait_for(lambda: final(job_id, give_up_after)))  # noqa: B023
        except Exception as error:
            answers.put(repr(error))
