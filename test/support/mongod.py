"""A real mongod on loopback: the one on PATH, or else conda-forge's."""

import shutil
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

    def __init__(self, directory):
        self.directory = Path(directory)
        [self.port] = free_ports(1)
        self._program = find_mongod()
        self._child = None

    def url(self, database="test", **options):
        query = "".join(f"&{key}={value}" for key, value in options.items())
        return f"mongodb://127.0.0.1:{self.port}/{database}?directConnection=true{query}"

    @property
    def pid(self):
        return self._child.process.pid

    def admin(self, *command, **arguments):
        with pymongo.MongoClient(self.url(), serverSelectionTimeoutMS=60_000, heartbeatFrequencyMS=500) as client:
            return client.admin.command(*command, **arguments)

    def start(self):
        """Start, or start again on the same data and port."""
        data = self.directory / "data"
        fresh = not data.exists()
        data.mkdir(parents=True, exist_ok=True)
        command = [self._program, "--dbpath", data, "--bind_ip", "127.0.0.1", "--port", str(self.port)]
        command += ["--nounixsocket", "--replSet", "test", "--wiredTigerCacheSizeGB", "0.5", "--oplogSize", "990"]
        command += ["--setParameter", "enableTestCommands=1", "--setParameter", "diagnosticDataCollectionEnabled=0"]
        with open(self.directory / "mongod.log", "ab") as log:
            self._child = ChildProcess(command, stdout=log, stderr=log)
        if fresh:
            self.admin("replSetInitiate", {"_id": "test", "members": [{"_id": 0, "host": f"127.0.0.1:{self.port}"}]})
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
