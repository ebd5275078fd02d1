"""Tells the user when a pool's machines do not share the directory that a job without input files counts on."""

import contextlib
import logging
import threading
from typing import NamedTuple

from ..htcondor import Destination, PulsarLikeError
from ..htcondor.core.destination import Pool
from ..htcondor.schedd.base import ScheddClient
from ..htcondor.schedd.clients import Clients
from ..htcondor.submitfile.layout import expects_shared_directory

log = logging.getLogger(__name__)
_TIMEOUT = 3.0


class Sharing(NamedTuple):
    """Counts the machines of a pool, and those among them that run a job in the directory it was submitted from."""

    sharing: int
    machines: int
    #: The reason why the others do not.
    reason: str

    @property
    def message(self) -> str:
        count = f"{self.sharing} of the pool's {self.machines} machine(s) share this directory"
        if self.sharing == self.machines:
            return f"{count}."
        return (
            f"{count} ({self.reason}). On the others, a job that names no inputs or outputs runs in an empty scratch"
            " directory, and what it writes into subdirectories is dropped. Name its files with --input and --output,"
            " or set should_transfer_files to NO to keep it on machines that share the directory."
        )


def directory_sharing(client: ScheddClient, destination: Destination, timeout: float | None = None) -> Sharing | None:
    """Ask the collector once. The answer is None where it does not matter or is not known. Raises ScheddError."""
    ours = expects_shared_directory(destination) and client.parameter("FILESYSTEM_DOMAIN", timeout)
    slots = client.machines("DynamicSlot =!= true", ["Machine", "FileSystemDomain"], timeout) if ours else []
    if not ours or not slots:
        return None
    machines = len({slot.get("Machine") for slot in slots})
    default = "SUBMIT_DEFAULT_SHOULD_TRANSFER_FILES"
    if not destination["should_transfer_files"] and client.parameter(default, timeout).upper() in ("YES", "TRUE"):
        return Sharing(0, machines, f"the site has set {default}")
    sharing = {slot.get("Machine") for slot in slots if str(slot.get("FileSystemDomain")).lower() == ours.lower()}
    return Sharing(len(sharing), machines, f"FILESYSTEM_DOMAIN is {ours} here")


class SharingNotice:
    """Asks about each pool once, and warns if some of its machines do not share the directory."""

    def __init__(self, clients: Clients) -> None:
        self._clients = clients
        self._asked: set[Pool] = set()
        self._lock = threading.Lock()

    def give(self, destination: Destination) -> None:
        with self._lock:
            if destination.pool in self._asked or not expects_shared_directory(destination):
                return
            self._asked.add(destination.pool)
        with contextlib.suppress(PulsarLikeError):  # The submit that follows reports a pool that does not answer.
            found = directory_sharing(self._clients[destination.pool], destination, _TIMEOUT)
            if found and found.sharing < found.machines:
                log.warning("%s", found.message)
