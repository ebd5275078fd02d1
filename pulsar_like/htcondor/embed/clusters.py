"""The protocol for an application whose job is a whole cluster, tagged with the job's id, and maybe submitted by it.

Such a cluster can run before it is recorded, so its id is worth having even after the job has ended. An ended attempt
takes one for as long as it owes a removal; one that is settled without an id has been given up, and never gets one.
"""

from __future__ import annotations

import logging
import re
from typing import Callable, Mapping, Sequence

from ..core.attempt import Attempt
from ..core.errors import ConfigurationError, ScheddError
from ..core.quoting import quote_string
from ..core.status import COMPLETE, JobStatus
from ..engine.submit_once import SubmitOnce
from ..ledger.base import Ledger, load, update
from ..schedd.base import REMOVE, Ad, ScheddClient
from ..schedd.lookup import Lookup, Tagging, at, gate

log = logging.getLogger(__name__)
_KEYWORDS = ("true", "false", "undefined", "error", "is", "isnt", "my", "target", "parent")


def check_attribute(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or name.lower() in _KEYWORDS:
        raise ConfigurationError(f"{name!r} is not the name of a job attribute")
    return name


class Clusters(SubmitOnce):
    """`owner` is the account whose clusters alone are adopted or taken for strays; None is any."""

    def __init__(self, ledger: Ledger, client: ScheddClient, tag: str, owner: str | None, patience: float) -> None:
        scope = "true" if owner is None else f"Owner =?= {quote_string(owner)}"
        super().__init__(ledger, Lookup(client, Tagging(check_attribute(tag), None, scope)), patience)
        #: Id and tag together identify a recorded cluster, so a mistaken `owner` cannot make it seem gone.
        self.recorded = SubmitOnce(ledger, Lookup(client, Tagging(tag, None)), patience)

    def wants_id(self, attempt: Attempt) -> bool:
        return bool(attempt.tag) and attempt.cluster is None and not attempt.settled

    def send(
        self,
        attempts: Sequence[Attempt],
        describe: Callable[[Sequence[Attempt]], str],
        fresh: bool,
        spool: bool = False,
    ) -> list[Attempt]:
        sent = super().send(attempts, describe, fresh, spool)
        # An earlier sender may have died between recording and releasing.
        self.retry_schedd(lambda: self.release(sent))
        return sent

    def release(self, attempts: Sequence[Attempt]) -> None:
        self.recorded.release(attempts)

    def follow_up(self, attempts: Sequence[Attempt], seen: Mapping[str, list[Ad]]) -> None:
        try:
            self.release([attempt for attempt in attempts if any(map(gate, seen[attempt.job_id]))])
        except ScheddError as error:
            log.warning("A recorded cluster is still on hold, until the next look at its procs. %s", error)
        self._discard([at(a, ad) for a in attempts for ad in seen[a.job_id] if _unwanted(a, ad)], self.lookup)

    def claim(self, attempt: Attempt, cluster: int) -> Attempt:
        """Step 3 for a cluster that the application has submitted. The schedd is asked only to remove a loser."""
        (stored,) = self.record([attempt], {attempt.job_id: (cluster, None)})
        if stored.tag and _unwanted(stored, {"ClusterId": cluster}):
            self._discard([stored._replace(cluster=cluster)], self.recorded.lookup)
        return stored

    @staticmethod
    def _discard(losers: Sequence[Attempt], lookup: Lookup) -> None:
        """The ledger has its answer, which an outage of the schedd must not hide from the caller."""
        try:
            lookup.act(REMOVE, losers)
        except ScheddError as error:
            log.warning("An unwanted cluster is still in the queue, until the next sweep. %s", error)

    def abandon(self, attempts: Sequence[Attempt], outcome: JobStatus) -> list[Attempt]:
        """Give up those that still have no id. One that has ended keeps its state."""

        def change(attempt: Attempt) -> Attempt:
            if not self.wants_id(attempt):
                return attempt
            status = outcome._replace(state=attempt.status.state) if attempt.status.final else outcome
            return attempt._replace(status=status, removal_owed=False)

        return update(self.ledger, attempts, change)

    def sweep(self) -> list[str]:
        """Remove duplicates and what failed or cancelled jobs have in the queue, and return the procs' ids.

        A tag that the ledger does not know is left alone: another installation may use the same attribute.
        """
        tag, scope = self.lookup.tagging.tag, self.lookup.tagging.scope
        live = f"isString({tag}) && ({scope}) && JobStatus != 3 && JobStatus != 4"
        ads = self.lookup.client.query(live, ["ClusterId", "ProcId", "JobStatus", tag])
        ads = [ad for ad in ads if isinstance(ad.get(tag), str)]
        jobs = {attempt.tag: attempt for attempt in load(self.ledger, sorted({ad[tag] for ad in ads})) if attempt.tag}
        strays = [at(jobs[ad[tag]], ad) for ad in ads if ad[tag] in jobs and _unwanted(jobs[ad[tag]], ad)]
        self.lookup.act(REMOVE, strays)
        return [f"{stray.cluster}.{stray.proc}" for stray in strays]


def _unwanted(attempt: Attempt, ad: Ad) -> bool:
    if ad.get("JobStatus") in (3, 4):
        return False
    if attempt.cluster is None:
        return attempt.status.final
    # The procs of a complete job have reported, and are about to exit by themselves.
    return attempt.cluster != ad["ClusterId"] or (attempt.status.final and attempt.status.state != COMPLETE)
