"""The helper's main loop. It reads one JSON line for each call of a bindings client, and writes one in reply."""

from __future__ import annotations

import functools
import json
import os
import re
from typing import Any, BinaryIO, Sequence

from ..core.destination import ScheddRoute
from ..core.errors import AccessDenied, HistoryIncomplete, PulsarLikeError, ScheddError, SubmitRejected
from .bindings import BindingsClient
from .direct import Location
from .messages import DENIED, NO_REASON, schedd_error

# A client that is dropped from the helper has to find its schedd again, and loses nothing else that is in use.
_MOST_CLIENTS = 256


class _ReloadingClient(BindingsClient):
    """Reads the configuration afresh when it looks for its schedd, because a helper can outlive many clients."""

    def _configured_schedd(self) -> Location:
        self._bindings.reload_config()
        self._bindings.enable_debug()
        return super()._configured_schedd()


def _reply(replies: BinaryIO, kind: str, value: Any, warnings: Sequence[str] = ()) -> None:
    replies.write(json.dumps([kind, value, warnings]).encode() + b"\n")
    replies.flush()


def _explained(error: PulsarLikeError) -> PulsarLikeError:
    """Add what the helper's output tells. The bindings raise the same text for some refusals as for an outage."""
    if isinstance(error, ScheddError) and not isinstance(error, (AccessDenied, HistoryIncomplete)):
        for line in _output().splitlines():
            if DENIED.search(line) and re.search(r"(?i)SECMAN.*fail|ERROR: AUTHENTICATE", line):
                return schedd_error("in", re.sub(r"^[\d/:. ]+", "", line))
    if isinstance(error, SubmitRejected) and ("credentials" in str(error) or str(error) == NO_REASON):
        # The bindings print some reasons, and a site's credential program often prints the cure.
        said = [line for line in _output().splitlines() if not re.match(r"\d\d/\d\d/\d\d ", line)]
        return type(error)(" ".join((str(error), *" ".join(said).split()))[:2000])
    return error


def _output() -> str:
    return os.pread(2, 65536, 0).decode(errors="replace")


def main() -> None:
    # The bindings print to stdout now and then, and a site's credential program could read stdin.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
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
    warnings: list[str] = []

    @functools.lru_cache(maxsize=_MOST_CLIENTS)
    def client(number: int, route: ScheddRoute) -> BindingsClient:
        return _ReloadingClient(htcondor2, route, warnings.append)

    for line in requests:
        number, route, environment, method, *arguments = json.loads(line)
        if environment is not None:
            _set_environment(environment)
        os.ftruncate(2, os.lseek(2, 0, os.SEEK_SET))
        warnings.clear()
        try:
            _reply(replies, "ok", getattr(client(number, ScheddRoute(*route)), method)(*arguments), warnings)
        except HistoryIncomplete as error:
            _reply(replies, type(error).__name__, [str(error), error.ads])
        except PulsarLikeError as error:
            explained = _explained(error)
            _reply(replies, type(explained).__name__, str(explained))
        except Exception as error:
            _reply(replies, "ScheddError", f"The bindings failed in {method}: {error!r}")


def _set_environment(environment: dict[str, str]) -> None:
    # Where the bindings find no configuration they set CONDOR_CONFIG themselves, and they need it to reload.
    for name in os.environ.keys() - environment.keys() - {"CONDOR_CONFIG"}:
        del os.environ[name]
    os.environ.update(environment)
