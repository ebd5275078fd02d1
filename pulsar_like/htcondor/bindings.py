"""The schedd client that calls htcondor2 in this process. Each call holds the GIL, and a submit has no timeout."""

from __future__ import annotations

import contextlib
import json
from typing import Any, Iterator, Sequence

from .errors import AccessDenied, ScheddError, ScheddUnreachable
from .schedd import NO_HISTORY, REASON, RELEASE, Ad, ScheddClient, only_schedd, schedd_error, submit_error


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

    @contextlib.contextmanager
    def _connected(self, doing: str) -> Iterator[Any]:
        try:
            schedd = self._schedd = self._schedd or self._locate()
        except self._bindings.HTCondorException as error:
            raise schedd_error("find the schedd", f"{error} (unable to locate it; is it running?)") from None
        try:
            yield schedd
        except self._bindings.HTCondorException as error:
            # A Schedd is only an address, and a restarted schedd may have another.
            self._schedd = None
            raise submit_error(str(error)) if doing == "submit" else schedd_error(doing, str(error)) from None

    def submit(self, description: str, spool: bool = False) -> tuple[int, int]:
        try:
            parsed = self._bindings.Submit(description)
        except (ValueError, self._bindings.HTCondorException) as error:
            raise submit_error(str(error), sent=False) from None
        with self._connected("submit") as schedd:
            result = schedd.submit(parsed, spool=spool)
        if spool:
            # Clusters that lost the race to be recorded are never spooled, so only the latest few are kept.
            self._unspooled = dict([*self._unspooled.items(), (result.cluster(), result)][-64:])
        return result.cluster(), result.num_procs()

    def spool(self, cluster: int) -> None:
        result = self._unspooled.pop(cluster, None)
        if result is None:
            raise ScheddError(f"The process that submitted cluster {cluster} ended before it had sent the input files")
        with self._connected("send the input files") as schedd:
            schedd.spool(result)

    def retrieve(self, constraint: str) -> None:
        with self._connected("fetch the output files") as schedd:
            schedd.retrieve(constraint)

    def query(self, constraint: str, attributes: Sequence[str]) -> list[Ad]:
        with self._connected("query the schedd") as schedd:
            return _plain(schedd.query(constraint, list(attributes)))

    def history(self, constraint: str, attributes: Sequence[str], until: str) -> list[Ad]:
        try:
            with self._connected("read the schedd's history") as schedd:
                return _plain(schedd.history(constraint, list(attributes), since=until))
        except ScheddError as error:
            if NO_HISTORY.search(str(error)):
                return []
            raise

    def act(self, action: str, constraint: str) -> None:
        verb = self._bindings.JobAction.Release if action == RELEASE else self._bindings.JobAction.Remove
        with self._connected(f"{action} jobs") as schedd:
            # The reason is dropped unless it comes in a pair.
            totals = schedd.act(verb, constraint, (REASON, None))
        if totals is None or totals["TotalError"]:
            raise ScheddError(f"The schedd failed to {action} jobs")
        if totals["TotalPermissionDenied"]:
            raise AccessDenied(f"The schedd refused to {action} jobs: permission denied")

    def machines(self, constraint: str, attributes: Sequence[str]) -> list[Ad]:
        try:
            return _plain(self._collector().query(self._bindings.AdType.Startd, constraint, list(attributes)))
        except self._bindings.HTCondorException as error:
            raise schedd_error("query the collector", str(error)) from None


def _plain(ads: Sequence[Any]) -> list[Ad]:
    return [json.loads(ad.printJson(), strict=False) for ad in ads]
