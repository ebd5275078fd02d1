"""The interface of a schedd client, and the environment in which a client's child processes run."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from typing import Any, Dict, Sequence

from ..core.errors import ConfigurationError

#: A ClassAd as JSON data. What is not a literal comes as the text "/Expr(...)/".
Ad = Dict[str, Any]

RELEASE = "release"
REMOVE = "remove"
REASON = "by pulsar_like"

#: A client asks again for the schedd's name after this many seconds, because a site can move a user to another schedd.
NAME_SECONDS = 30.0


class ScheddClient(ABC):
    """Talks to one schedd. Any call raises ScheddError if it gets no answer; none takes a failure for an empty answer.

    If the client's pool has a `name`, every call goes to the schedd of that name, or raises ScheddUnreachable.
    """

    @abstractmethod
    def name(self) -> str:
        """Return the name that the schedd gives itself. The answer is cached until a call fails, or NAME_SECONDS."""

    @abstractmethod
    def submit(self, description: str, spool: bool = False) -> tuple[int, int]:
        """Issue credentials, queue one cluster, and return its id and its number of procs. Raises SubmitRejected."""

    @abstractmethod
    def spool(self, cluster: int) -> None:
        """Send the input files of a cluster that this client has just submitted with `spool`."""

    @abstractmethod
    def retrieve(self, constraint: str) -> None:
        """Fetch the output files of spooled jobs."""

    @abstractmethod
    def query(self, constraint: str, attributes: Sequence[str]) -> list[Ad]:
        """Return the matching jobs in the queue."""

    @abstractmethod
    def history(self, constraint: str, attributes: Sequence[str], until: str) -> list[Ad]:
        """Return matching jobs that have left the queue, newest first, up to the first for which `until` is true.

        Raises HistoryIncomplete if the schedd has a history but gives only a part of it.
        """

    @abstractmethod
    def act(self, action: str, constraint: str) -> None:
        """RELEASE or REMOVE the matching jobs."""

    @abstractmethod
    def edit(self, constraint: str, attribute: str, value: str) -> None:
        """Set an attribute to a ClassAd expression, and ask for a negotiation.

        It is no error if none match, here and in `act`.
        """

    @abstractmethod
    def machines(self, constraint: str, attributes: Sequence[str], timeout: float | None = None) -> list[Ad]:
        """Return the matching slots that the pool's collector knows. `timeout` replaces the pool's, if it can."""

    def owner(self) -> str:
        """Ask the schedd which `Owner` it gives to this client's jobs. It is empty for a schedd without accounts."""
        return ""

    def is_remote(self) -> bool:
        """Ask whether the schedd's FILESYSTEM_DOMAIN differs from ours. It may see our files all the same."""
        return False

    def job_count(self) -> int:
        """Ask the schedd how many jobs of all owners are in its queue."""
        return len(self.query("true", ["ClusterId"]))

    def parameter(self, name: str, timeout: float | None = None) -> str:
        """Return a value of the client's own HTCondor configuration, or "" if it has none."""
        return ""

    def warm_up(self) -> None:  # noqa: B027
        """Begin, without waiting, whatever the first call would have to wait for. The pool is not contacted."""

    def close(self) -> None:  # noqa: B027
        """Release what the client holds."""


def check_config(config: str) -> None:
    if config not in ("system", "ONLY_ENV") and (not os.access(config, os.R_OK) or os.path.isdir(config)):
        raise ConfigurationError(
            f"The HTCondor configuration {config} (htcondor_config or CONDOR_CONFIG) is unreadable"
        )


def client_environment(config: str, check: bool = True) -> dict[str, str]:
    """Return the environment for a child process that is to read this HTCondor configuration."""
    if check:
        check_config(config)
    # The procs of a job factory appear one by one, so a lookup by tag could miss them.
    environment = dict(os.environ, CONDOR_CONFIG=config, _CONDOR_SUBMIT_FACTORY_JOBS_BY_DEFAULT="false")
    if config == "system":
        del environment["CONDOR_CONFIG"]
    return environment
