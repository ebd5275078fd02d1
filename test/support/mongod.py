"""Real MongoDB servers on loopback, alone or as a replica set: the mongod on PATH, or else conda-forge's."""

import contextlib
import shutil
import time
from pathlib import Path

import pymongo

from pulsar_like.htcondor.schedd.child_process import ChildProcess

from . import wait_for
from .programs import free_ports, from_conda_forge


def find_mongod():
    """Raises RuntimeError if there is none to be had."""
    return shutil.which("mongod") or str(from_conda_forge("mongodb", "mongodb", "mongod"))


class Mongod:
    """A replica set of one node, with fail points enabled. It ends with this process."""

    def __init__(self, directory, port=None):
        self.directory = Path(directory)
        self.port = port or free_ports(1)[0]
        self.host = f"127.0.0.1:{self.port}"
        self._program = find_mongod()
        self._child = None

    def url(self, database="test", **options):
        query = "".join(f"&{key}={value}" for key, value in options.items())
        return f"mongodb://{self.host}/{database}?directConnection=true{query}"

    @property
    def pid(self):
        return self._child.process.pid

    def admin(self, *command, **arguments):
        with pymongo.MongoClient(self.url(), serverSelectionTimeoutMS=60_000, heartbeatFrequencyMS=500) as client:
            return client.admin.command(*command, **arguments)

    def launch(self):
        """Start the process, and do not wait for it."""
        data = self.directory / "data"
        data.mkdir(parents=True, exist_ok=True)
        command = [self._program, "--dbpath", data, "--bind_ip", "127.0.0.1", "--port", str(self.port)]
        command += ["--nounixsocket", "--replSet", "test", "--wiredTigerCacheSizeGB", "0.5", "--oplogSize", "990"]
        command += ["--setParameter", "enableTestCommands=1", "--setParameter", "diagnosticDataCollectionEnabled=0"]
        with open(self.directory / "mongod.log", "ab") as log:
            self._child = ChildProcess(command, stdout=log, stderr=log)

    def start(self):
        """Start, or start again on the same data and port."""
        fresh = not (self.directory / "data").exists()
        self.launch()
        if fresh:
            self.admin("replSetInitiate", {"_id": "test", "members": [{"_id": 0, "host": self.host}]})
        wait_for(lambda: self.admin("hello")["isWritablePrimary"], what="a primary")
        return self

    def kill(self):
        if self._child:
            self._child.close()
            self._child = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


class ReplicaSet:
    """A replica set of three members, which elects a new primary three seconds after the old one has gone silent."""

    def __init__(self, directory):
        self.members = [Mongod(Path(directory, f"mongod{n}"), port) for n, port in enumerate(free_ports(3))]

    def url(self, database="test"):
        return f"mongodb://{','.join(member.host for member in self.members)}/{database}?replicaSet=test"

    def roles(self):
        """Wait until there is a primary, and return it and a list of the other members."""
        with pymongo.MongoClient(self.url(), serverSelectionTimeoutMS=120_000, heartbeatFrequencyMS=500) as client:
            host = client.admin.command("hello")["me"]
        [primary] = [member for member in self.members if member.host == host]
        return primary, [member for member in self.members if member is not primary]

    def lose_latest_writes(self):
        """Let the primary take writes alone for a moment, and then replace it, so that it has to roll them back."""
        wait_for(lambda: all(map(_holds_data, self.members)), what="three members that can vote")
        primary, secondaries = self.roles()
        for member in secondaries:
            member.kill()
        time.sleep(1.5)
        primary.kill()
        for member in secondaries:
            member.launch()
        self.roles()
        primary.launch()

    def _logged(self, message):
        logs = [(member.directory / "mongod.log").read_text() for member in self.members]
        return sum(log.count(f'"msg":"{message}') for log in logs)

    def failovers(self):
        """The number of elections that were won after the first."""
        return self._logged("Election succeeded") - 1

    def rollbacks(self):
        return self._logged("Rollback complete")

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            for member in self.members:
                member.launch()
            for member in self.members:
                member.admin("ping")
            members = [{"_id": n, "host": member.host} for n, member in enumerate(self.members)]
            settings = {"electionTimeoutMillis": 3000, "heartbeatIntervalMillis": 500}
            self.members[0].admin("replSetInitiate", {"_id": "test", "members": members, "settings": settings})
            wait_for(lambda: all(map(_holds_data, self.members)), what="the members' first sync")
            self.roles()
            on_failure.pop_all()
        return self

    def __exit__(self, *_):
        for member in self.members:
            member.kill()


def _holds_data(member):
    with contextlib.suppress(pymongo.errors.AutoReconnect):
        hello = member.admin("hello")
        return hello["isWritablePrimary"] or hello.get("secondary")
