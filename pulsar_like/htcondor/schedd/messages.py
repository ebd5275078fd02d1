"""Turns HTCondor's error texts into our errors, and its warnings into log records."""

from __future__ import annotations

import logging
import re

from ..core.errors import (
    AccessDenied,
    DescriptionRejected,
    QueueFull,
    ScheddError,
    ScheddUnreachable,
    SubmitFailed,
    SubmitRejected,
)
from ..core.log_once import LogOnce

#: Logs each warning about a submit once in a process.
submit_warnings = LogOnce(logging.getLogger(__name__))

NO_REASON = "HTCondor could not make a job of the submit description."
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
_NOISE = r"Failed to create job ad, errmsg=|Submit:-?\d+:|Unable to commit transaction, SCHEDD:\d+:|ERROR:"
_QUOTED_COMMAND = re.compile(r"(?:^|[\s'])([A-Za-z][\w.]*) ?=(?![=?!])")
_SUBMITTER_REFUSED = re.compile(r"Failed to create new cluster.\s*SCHEDD:\d+:\s*\S|User (\S+ )?is disabled")
_ALWAYS_SHARED = re.compile(
    r"(?i)^(I don't know about the '.*' universe|Notification must be|unable to read proxy|proxy (has expired|lifetime)"
    r"|parse_up_to_q_line|on Line \d+ of (<stdin>|submit file))"
)


def schedd_error(doing: str, text: str) -> ScheddError:
    text = " ".join(text.partition("Extra Info:")[0].split())
    if DENIED.search(text):
        return AccessDenied(
            f"The pool refused to let us {doing}. Check the token or other credentials in the HTCondor configuration"
            f" (htcondor_config), and that the pool authorizes them. HTCondor: {text}"
        )
    kind = ScheddUnreachable if _UNSENT.search(text) else ScheddError
    return kind(f"Could not {doing}: {text}")


def submit_error(text: str, sent: bool = True, description: str = "") -> Exception:
    """Tell whether a failed submit was rejected, was not sent, or has an unknown outcome. In doubt it is the last.

    `sent` is False where the client knows that it failed over the description, before the commit.
    """
    if _FULL.search(text):
        return QueueFull("The schedd's queue is full (MAX_JOBS_PER_OWNER or MAX_JOBS_SUBMITTED); see max_in_flight.")
    if _SUBMITTER_REFUSED.search(text):
        return DescriptionRejected(" ".join(re.sub(_NOISE, " ", text).split()))
    if _REJECTED.search(text) or not (sent or _UNSENT.search(text)):
        reason = " ".join(re.sub(_NOISE, "", text).split())
        # The reason of a site's submit requirement is free text, which can be about one job whatever it quotes.
        by_schedd = "commit" in text
        if not reason and "Failed to create job ad" in text:  # The bindings print some reasons instead.
            return SubmitRejected(NO_REASON)
        if reason:  # condor_submit can print a bare "ERROR:" when the schedd dies under it.
            shared = not by_schedd and _blames_shared_command(reason, description)
            return DescriptionRejected(reason) if shared else SubmitRejected(reason)
    error = schedd_error("submit", text)
    return error if isinstance(error, ScheddUnreachable) else SubmitFailed(str(error))


def _blames_shared_command(reason: str, description: str) -> bool:
    """Tell whether a refusal quotes a submit command that has the same value for every job of the description."""
    if _ALWAYS_SHARED.search(reason):
        return True
    quoted = _QUOTED_COMMAND.search(reason)
    if not quoted:
        return False
    for line in description.partition("\nqueue")[0].splitlines():
        key, _, value = line.partition("=")
        if _plain_key(key) == _plain_key(quoted.group(1)):
            return not re.search(r"\$\w*\((?!DOLLAR\)|_)", value)
    return quoted.group(1).startswith("request_")  # A request that we did not make is the site's default.


def _plain_key(key: str) -> str:
    """HTCondor quotes a command by its own name or by its attribute's, such as request_cpus or RequestCpus."""
    return re.sub(r"^my\.|[\s_+]", "", key.lower())


def credential_error(text: str) -> Exception:
    """Return the error for credentials that could not be issued. No job has been sent at that point."""
    reason = " ".join(text.split())
    if _UNSENT.search(reason):  # The credd is down, which can pass.
        return ScheddUnreachable(f"Could not store the jobs' credentials: {reason}")
    return DescriptionRejected(
        "The pool's jobs need credentials, which could not be issued. Renew yours (with kinit, for example) and submit"
        f" again. HTCondor: {reason}"
    )


def login_needed(url: str) -> DescriptionRejected:
    return DescriptionRejected(f"The jobs need OAuth tokens (use_oauth_services). Visit {url} and then submit again.")


def warnings_in(text: str) -> list[str]:
    """Split what HTCondor said about a submit into its warnings. The schedd repeats its own for each job."""
    text = re.sub(r"Committed job submission into the queue with the following warning\(s\):", "", text)
    pieces = re.split(r"WARNING:|Submit succeeded with warning:|\|?(?:SCHEDD|QMGMT|Submit):-?\d+:", text)[1:]
    warnings = dict.fromkeys(" ".join(piece.split()) for piece in pieces)
    return [f"HTCondor warns: {warning}" for warning in warnings if warning]
