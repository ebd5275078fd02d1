"""Finds out whether a pool's machines share the directory that a job without named files counts on."""

import contextlib
import logging
import threading
from typing import NamedTuple

from ..htcondor import Destination, PulsarLikeError
from ..htcondor.core.destination import ScheddRoute
from ..htcondor.schedd.base import ScheddClient
from ..htcondor.schedd.clients import Clients
from ..htcondor.submitfile.layout import expects_shared_directory, in_container

log = logging.getLogger(__name__)
_TIMEOUT = 3.0
_SITE_DEFAULT = "SUBMIT_DEFAULT_SHOULD_TRANSFER_FILES"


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
            f"{count} ({self.reason}). On the others, a job that names no inputs or outputs starts in an empty scratch"
            " directory. Name the files that it reads with --input, or set should_transfer_files to NO to keep it on"
            " machines that share the directory."
        )


def directory_sharing(client: ScheddClient, destination: Destination, timeout: float | None = None) -> Sharing | None:
    """Ask the collector once. The answer is None where it does not matter or is not known. Raises ScheddError."""
    ours = expects_shared_directory(destination) and client.parameter("FILESYSTEM_DOMAIN", timeout)
    slots = client.machines("DynamicSlot =!= true", ["Machine", "FileSystemDomain"], timeout) if ours else []
    if not ours or not slots:
        return None
    machines = len({slot.get("Machine") for slot in slots})
    if not destination["should_transfer_files"] and client.parameter(_SITE_DEFAULT, timeout).upper() in ("YES", "TRUE"):
        return Sharing(0, machines, f"the site has set {_SITE_DEFAULT}")
    sharing = {slot.get("Machine") for slot in slots if str(slot.get("FileSystemDomain")).lower() == ours.lower()}
    return Sharing(len(sharing), machines, f"FILESYSTEM_DOMAIN is {ours} here")


class TransferChoice:
    """Chooses should_transfer_files for the jobs that name no files, so that what they write is never dropped.

    It asks about each pool once, and warns if some of its machines do not share the directory.
    """

    def __init__(self, clients: Clients) -> None:
        self._clients = clients
        self._found: dict[ScheddRoute, Sharing | None] = {}
        self._lock = threading.Lock()

    def of(self, destination: Destination) -> str | None:
        """Return the value to set, or None to leave the destination as it is."""
        if not expects_shared_directory(destination) or destination["should_transfer_files"]:
            return None
        found = self._sharing(destination)
        if found and not found.sharing:
            return "YES"
        # A container has the launcher only if it is sure to run in a scratch directory.
        if in_container(destination):
            return "YES" if found and found.sharing < found.machines else None
        has_own_transfers = any("transfer" in key or key == "output_destination" for key in destination.commands)
        if found and found.sharing == found.machines and len(destination.routes) == 1 and not has_own_transfers:
            return "NO"  # The job needs no launcher, as it cannot flock to a machine that we do not know of.
        return "IF_NEEDED"

    def _sharing(self, destination: Destination) -> Sharing | None:
        with self._lock:
            if destination.route not in self._found:
                found = None
                with contextlib.suppress(PulsarLikeError):  # The submit that follows reports a pool that is down.
                    found = directory_sharing(self._clients[destination.route], destination, _TIMEOUT)
                if found and found.sharing < found.machines:
                    log.warning("%s", found.message)
                self._found[destination.route] = found
            return self._found[destination.route]
