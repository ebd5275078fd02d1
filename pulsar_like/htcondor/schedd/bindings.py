"""The schedd client that calls htcondor2 in this process. Each call holds the GIL, and a submit has no timeout."""

from __future__ import annotations

import importlib
import json
import time
from typing import Any, Callable, Sequence, TypeVar

from ..core.errors import AccessDenied, ScheddError, ScheddUnreachable
from .base import NO_HISTORY, REASON, RELEASE, Ad, ScheddClient, only_schedd, schedd_error, submit_error

T = TypeVar("T")
# A call that fails this soon has met a stale address or session, not a stalled schedd.
_PROMPT_SECONDS = 5.0
_UNLOCATED = "(unable to locate it: is the pool up, and does it let us in?)"


class BindingsClient(ScheddClient):
    def __init__(self, bindings: Any, collector: str | None, schedd: str | None) -> None:
        self._bindings = bindings
        self._collector_name = collector
        self._schedd_name = schedd
        self._schedd: Any = None
        self._unspooled: dict[int, Any] = {}

    def _collector(self) -> Any:
        return self._bindings.Collector(self._collector_name)

    def _locate(self) -> Any:
        kind, name = self._bindings.DaemonType.Schedd, self._schedd_name
        if not name and self._collector_name:
            name = only_schedd([ad["Name"] for ad in self._collector().locateAll(kind)], self._collector_name)
        location = self._collector().locate(kind, name)
        if location is None:
            raise ScheddUnreachable(f"The collector knows no schedd named {name}")
        return self._bindings.Schedd(location)

    def _call(self, doing: str, call: Callable[[Any], T], repeatable: bool = True) -> T:
        known, began = self._schedd, time.monotonic()
        try:
            schedd = self._schedd = known or self._locate()
        except self._bindings.HTCondorException as error:
            named = f" {self._schedd_name}" if self._schedd_name else ""
            raise schedd_error(f"find the schedd{named}", f"{error} {_UNLOCATED}") from None
        try:
            return call(schedd)
        except ValueError as error:
            # A constraint or a queue statement that does not parse, or else a reply that is not UTF-8.
            sent = isinstance(error, UnicodeError)
            raise submit_error(str(error), sent) if doing == "submit" else schedd_error(doing, str(error)) from None
        except self._bindings.HTCondorException as error:
            # A Schedd is only an address. A restarted schedd may have another, and has forgotten our session.
            self._schedd = None
            if known and repeatable and time.monotonic() - began < _PROMPT_SECONDS:
                return self._call(doing, call, repeatable=False)
            raise submit_error(str(error)) if doing == "submit" else schedd_error(doing, str(error)) from None

    def submit(self, description: str, spool: bool = False) -> tuple[int, int]:
        try:
            parsed = self._bindings.Submit(description)
        except (ValueError, self._bindings.HTCondorException) as error:
            raise submit_error(str(error), sent=False) from None
        result = self._call("submit", lambda schedd: schedd.submit(parsed, spool=spool), repeatable=False)
        if spool:
            # Clusters that lost the race to be recorded are never spooled, so only the latest few are kept.
            self._unspooled = dict([*self._unspooled.items(), (result.cluster(), result)][-64:])
        return result.cluster(), result.num_procs()

    def spool(self, cluster: int) -> None:
        result = self._unspooled.pop(cluster, None)
        if result is None:
            raise ScheddError(f"The process that submitted cluster {cluster} ended before it had sent the input files")
        self._call("send the input files", lambda schedd: schedd.spool(result), repeatable=False)

    def retrieve(self, constraint: str) -> None:
        self._call("fetch the output files", lambda schedd: schedd.retrieve(constraint), repeatable=False)

    def query(self, constraint: str, attributes: Sequence[str]) -> list[Ad]:
        return _plain(self._call("query the schedd", lambda schedd: schedd.query(constraint, list(attributes))))

    def history(self, constraint: str, attributes: Sequence[str], until: str) -> list[Ad]:
        doing = "read the schedd's history"
        since = importlib.import_module("classad2").ExprTree(until)  # Older bindings take a string for a job id.
        try:
            return _plain(self._call(doing, lambda schedd: schedd.history(constraint, list(attributes), since=since)))
        except ScheddError as error:
            if NO_HISTORY.search(str(error)):
                return []
            raise

    def act(self, action: str, constraint: str) -> None:
        verb = self._bindings.JobAction.Release if action == RELEASE else self._bindings.JobAction.Remove
        # The reason is dropped unless it comes in a pair.
        totals = self._call(f"{action} jobs", lambda schedd: schedd.act(verb, constraint, (REASON, None)))
        if totals is None or totals["TotalError"]:
            raise ScheddError(f"The schedd failed to {action} jobs")
        if totals["TotalPermissionDenied"]:
            raise AccessDenied(f"The schedd refused to {action} jobs: permission denied")

    def edit(self, constraint: str, attribute: str, value: str) -> None:
        self._call("edit jobs", lambda schedd: schedd.edit(constraint, attribute, value))

    def machines(self, constraint: str, attributes: Sequence[str]) -> list[Ad]:
        try:
            return _plain(self._collector().query(self._bindings.AdType.Startd, constraint, list(attributes)))
        except self._bindings.HTCondorException as error:
            raise schedd_error("query the collector", str(error)) from None


def _plain(ads: list[Any]) -> list[Ad]:
    """Empties `ads` as it goes, and parses many at a time so that they share their keys: there can be 100,000."""
    plain: list[Ad] = []
    while ads:
        plain += json.loads(f"[{','.join(map(_json, ads[:1000]))}]", strict=False)
        del ads[:1000]
    return plain


def _json(ad: Any) -> str:
    try:
        return str(ad.printJson())
    except UnicodeDecodeError as error:  # One job's hold reason must not cost all jobs their answers.
        return error.object.decode(errors="replace")
