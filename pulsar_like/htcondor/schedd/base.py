"""What the three schedd clients have in common: the interface, and the meaning of HTCondor's error texts."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from typing import Any, Dict, Sequence

from ..core.errors import AccessDenied, ConfigurationError, QueueFull, ScheddError, ScheddUnreachable, SubmitRejected

#: A ClassAd as JSON data. What is not a literal comes as the text "/Expr(...)/".
Ad = Dict[str, Any]

RELEASE = "release"
REMOVE = "remove"
REASON = "by pulsar_like"

DENIED = re.compile(r"(?i)authenticat|no auth methods|permission.denied|not authorized|\"DENIED\"")
_UNSENT = re.compile(
    r"(?i)failed to connect|unable to locate|(can't|could not) find (the )?(address|local)|no record of schedd"
)
_FULL = re.compile(r"MAX_JOBS_(PER_OWNER|SUBMITTED)|Schedd says -[23]\b")
_REJECTED = re.compile(
    r"(?s)Failed to create job ad|MAX_JOBS_PER_SUBMISSION|Schedd says -4\b|commit transaction, SCHEDD:\d+:\s*\S"
    r"|Failed to commit job submission[^\n]*\n\s*ERROR: \S"
    r"|Failed to set \w(?!.*\(110\))"  # That errno stands for a lost connection.
)
#: Either client's way of saying that the schedd keeps no history.
NO_HISTORY = re.compile(r"HISTORY (undefined in remote|is unset|is not defined)")


class ScheddClient(ABC):
    """One schedd. Any call raises ScheddError if it gets no answer; none takes a failure for an empty answer."""

    @abstractmethod
    def submit(self, description: str, spool: bool = False) -> tuple[int, int]:
        """Queue one cluster, and return its id and its number of procs. Raises SubmitRejected."""

    @abstractmethod
    def spool(self, cluster: int) -> None:
        """Send the input files of a cluster that this client has just submitted with `spool`."""

    @abstractmethod
    def retrieve(self, constraint: str) -> None:
        """Fetch the output files of spooled jobs."""

    @abstractmethod
    def query(self, constraint: str, attributes: Sequence[str]) -> list[Ad]:
        """Jobs in the queue."""

    @abstractmethod
    def history(self, constraint: str, attributes: Sequence[str], until: str) -> list[Ad]:
        """Jobs that have left the queue, newest first, up to the first for which `until` is true."""

    @abstractmethod
    def act(self, action: str, constraint: str) -> None:
        """RELEASE or REMOVE jobs. That there are none is no error."""

    @abstractmethod
    def edit(self, constraint: str, attribute: str, value: str) -> None:
        """Set an attribute of jobs to a ClassAd expression. That there are none is no error."""

    @abstractmethod
    def machines(self, constraint: str, attributes: Sequence[str]) -> list[Ad]:
        """Slots known to the pool's collector."""

    def warm_up(self) -> None:  # noqa: B027
        """Begin, without waiting, whatever the first call would have to wait for. The pool is not contacted."""

    def close(self) -> None:  # noqa: B027
        """Release what the client holds."""


def schedd_error(doing: str, text: str) -> ScheddError:
    text = " ".join(text.partition("Extra Info:")[0].split())
    if DENIED.search(text):
        return AccessDenied(
            f"The pool refused to let us {doing}. Check the token or other credentials in the HTCondor configuration"
            f" (htcondor_config), and that the pool authorizes them. HTCondor: {text}"
        )
    kind = ScheddUnreachable if _UNSENT.search(text) else ScheddError
    return kind(f"Could not {doing}: {text}")


def submit_error(text: str, sent: bool = True) -> Exception:
    """A failed submit was rejected, was not sent, or has an unknown outcome. In doubt it is the last.

    `sent` is False where the client knows that it failed over the description, before the commit.
    """
    if _FULL.search(text):
        return QueueFull("The schedd's queue is full (MAX_JOBS_PER_OWNER or MAX_JOBS_SUBMITTED); see max_in_flight.")
    if _REJECTED.search(text) or not (sent or _UNSENT.search(text)):
        noise = r"Failed to create job ad, errmsg=|Submit:-?\d+:|Unable to commit transaction, SCHEDD:\d+:|ERROR:"
        reason = " ".join(re.sub(noise, "", text).split())
        if reason:  # condor_submit can print a bare "ERROR:" when the schedd dies under it.
            return SubmitRejected(reason)
    return schedd_error("submit", text)


def only_schedd(names: Sequence[str], collector: str) -> str:
    """The schedd to use when only a collector is named. Taking any of several would give another one next time."""
    if not names:
        raise ScheddUnreachable(f"The collector {collector} knows no schedd")
    if len(set(names)) > 1:
        raise ConfigurationError(f"{collector} has several schedds; set htcondor_schedd to one of {', '.join(names)}")
    return names[0]


def check_config(config: str) -> None:
    if config not in ("system", "ONLY_ENV") and (not os.access(config, os.R_OK) or os.path.isdir(config)):
        raise ConfigurationError(
            f"The HTCondor configuration {config} (htcondor_config or CONDOR_CONFIG) is unreadable"
        )


def client_environment(config: str) -> dict[str, str]:
    """The environment for a child process that is to read this HTCondor configuration."""
    check_config(config)
    # The procs of a job factory appear one by one, so a lookup by tag could miss them.
    environment = dict(os.environ, CONDOR_CONFIG=config, _CONDOR_SUBMIT_FACTORY_JOBS_BY_DEFAULT="false")
    if config == "system":
        del environment["CONDOR_CONFIG"]
    return environment
