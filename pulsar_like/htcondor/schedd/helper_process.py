"""The helper's end of the pipe: one JSON line in for each call of the bindings client, and one line out."""

from __future__ import annotations

import json
import os
import re
import sys
from typing import Any, BinaryIO

from ..core.errors import AccessDenied, PulsarLikeError, ScheddError
from .base import DENIED, schedd_error
from .bindings import BindingsClient


def _reply(replies: BinaryIO, kind: str, value: Any) -> None:
    replies.write(json.dumps([kind, value]).encode() + b"\n")
    replies.flush()


def _explained(error: PulsarLikeError) -> PulsarLikeError:
    """The bindings raise one text for a refusal and an outage of the collector or of `act`. Their log tells which."""
    if isinstance(error, ScheddError) and not isinstance(error, AccessDenied):
        for line in os.pread(2, 65536, 0).decode(errors="replace").splitlines():
            if DENIED.search(line) and re.search(r"(?i)SECMAN.*fail|ERROR: AUTHENTICATE", line):
                return schedd_error("in", re.sub(r"^[\d/:. ]+", "", line))
    return error


def main(collector: str | None, schedd: str | None) -> None:
    # The bindings print to stdout now and then.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    try:
        import htcondor2
    except ImportError as error:
        problem = f"HTCondor's Python bindings cannot be imported ({error}). Install the htcondor package, or use"
        _reply(replies, "ConfigurationError", f"{problem} queued_condor, which needs only the command-line tools.")
        return
    if htcondor2.version().split()[1].startswith("24.0."):
        _reply(replies, "ConfigurationError", "The 24.0.x bindings cannot submit: install another htcondor release.")
        return
    _reply(replies, "ok", None)
    htcondor2.enable_debug()  # To stderr, which is a nameless file that holds one call's worth.
    client = BindingsClient(htcondor2, collector, schedd)
    for line in sys.stdin.buffer:
        method, *arguments = json.loads(line)
        os.ftruncate(2, os.lseek(2, 0, os.SEEK_SET))
        try:
            _reply(replies, "ok", getattr(client, method)(*arguments))
        except PulsarLikeError as error:
            explained = _explained(error)
            _reply(replies, type(explained).__name__, str(explained))
        except Exception as error:
            _reply(replies, "ScheddError", f"The bindings failed in {method}: {error!r}")
