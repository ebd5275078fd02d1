"""Reports each change that is made to a queue, or in a dry run would be."""

from __future__ import annotations

from typing import Callable, Iterable

from ..core.attempt import Attempt
from ..schedd.base import ScheddClient
from ..schedd.lookup import Lookup, Tagging


class ReportingLookup(Lookup):
    """A Lookup that calls `report` with a sentence for each cluster or proc that it acts on."""

    def __init__(self, client: ScheddClient, tagging: Tagging, report: Callable[[str], None], dry_run: bool) -> None:
        super().__init__(client, tagging)
        self._report, self._dry_run = report, dry_run

    def act(self, action: str, attempts: Iterable[Attempt], only_if: str = "true") -> None:
        attempts = list(attempts)
        if not self._dry_run:
            super().act(action, attempts, only_if)
        self._say(action, attempts)

    def open(self, attempts: Iterable[Attempt]) -> None:
        attempts = list(attempts)
        if not self._dry_run:
            super().open(attempts)
        self._say("open the start barrier of", attempts)

    def _say(self, action: str, attempts: Iterable[Attempt]) -> None:
        for one in attempts:
            what = f"cluster {one.cluster}" if one.proc is None else f"proc {one.cluster}.{one.proc}"
            self._report(f"Job {one.job_id!r}: {action} {what}" + (f" on {one.schedd}" if one.schedd else ""))
