"""Gives an executor its private directory and its manager, and clears up after executors that were killed."""

import contextlib
import fcntl
import glob
import hashlib
import json
import logging
import os
import shutil
import uuid

from ..home import make_home
from ..htcondor import ConfigurationError, MemoryLedger, PulsarLikeError
from ..managers import ManagerConfig, ManagerInterface
from .calls import CallFiles, writing

log = logging.getLogger(__name__)

_LOCK, _MANAGER = "lock", "manager.json"


def _build(config: ManagerConfig, directory: str, ledger: MemoryLedger) -> ManagerInterface:
    """Futures end with their process, so the ledger may too. The directory's name is the mark on its jobs."""
    ledger.owner = directory.rpartition("-")[2]
    return config.build(ledger, directory)


class Workspace:
    """Holds a lock in its directory for as long as it lives, which tells other processes to leave its jobs alone."""

    def __init__(self, config: ManagerConfig, python: str | os.PathLike[str] | None) -> None:
        # Some network filesystems keep a lock to one machine, so a machine judges only its own executors.
        machine = hashlib.sha256(os.fsencode(os.uname().nodename)).hexdigest()[:6]
        self._prefix = os.path.join(make_home(), "functions", f"executor-{machine}-")
        self.directory = self._prefix + uuid.uuid4().hex
        config = config.resolved()
        self.files, self.ledger = CallFiles(self.directory, temporary=True), MemoryLedger()
        self.manager = _build(config, self.directory, self.ledger)
        with writing(self.directory), contextlib.ExitStack() as undo:
            undo.callback(self.manager.shutdown)
            os.makedirs(self.directory, 0o700)
            undo.callback(shutil.rmtree, self.directory, ignore_errors=True)
            self._lock = undo.enter_context(open(self.files.path(_LOCK), "wb"))
            with contextlib.suppress(OSError):  # Where there are no locks, nobody can take this one either.
                fcntl.flock(self._lock, fcntl.LOCK_EX)
            described = json.dumps([config.name, config.type, self.manager.settings], default=str)
            self.files.create(_MANAGER, described.encode())
            self.files.write_worker(python)
            self.manager.prepare([self.files.spec()])
            undo.pop_all()

    def close(self, jobs_are_gone: bool = True) -> None:
        """Remove the directory. If jobs may be left in the queue it stays, so that a later executor removes them."""
        with self._lock, self.manager:
            try:
                self.manager.drain()
            except PulsarLikeError as error:
                log.warning("%s. The next executor on this machine removes them.", str(error).rstrip("."))
                jobs_are_gone = False
        if jobs_are_gone:
            shutil.rmtree(self.directory, ignore_errors=True)

    def clear_abandoned(self) -> None:
        """Remove the jobs and the files of this machine's executors whose processes have died."""
        for described in glob.glob(f"{glob.escape(self._prefix)}*/{_MANAGER}"):
            directory = os.path.dirname(described)
            try:
                with open(os.path.join(directory, _LOCK), "r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    # With such an error the executor died while it was starting, or its pool is no more.
                    with contextlib.suppress(json.JSONDecodeError, ConfigurationError), open(described) as file:
                        config = ManagerConfig(*json.load(file)).already_accepted()
                        with _build(config, directory, MemoryLedger()) as manager:
                            if removed := manager.sweep():
                                log.warning("Removed %d job(s) that a killed executor had left.", len(removed))
                                continue  # HTCondor has yet to log their end, so the files wait for the next executor.
                shutil.rmtree(directory, ignore_errors=True)
            except (OSError, PulsarLikeError) as error:
                log.debug("Leaving %s alone: %s", directory, error)
