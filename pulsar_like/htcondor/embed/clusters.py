"""The protocol for an application whose job is a whole cluster, tagged with the job's id, and maybe submitted by it.

Such a cluster can run before it is recorded, so its id is worth having even after the job has ended. An ended attempt
takes one for as long as it owes a removal; one that is settled without an id has been given up, and never gets one.
"""

from __future__ import annotations

import logging
import re
from typing import Mapping, Sequence

from ..core.attempt import Attempt
from ..core.errors import ConfigurationError, ScheddError
from ..core.quoting import quote_string
from ..core.status import COMPLETE, JobStatus
from ..engine.submit_once import Submission, SubmitOnce
from ..ledger.base import Ledger, load, update
from ..schedd.base import REMOVE, Ad, ScheddClient
from ..schedd.lookup import Lookup, Tagging, at

log = logging.getLogger(__name__)
_KEYWORDS = ("true", "false", "undefined", "error", "is", "isnt", "my", "target", "parent")


def check_attribute(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or name.lower() in _KEYWORDS:
        raise ConfigurationError(f"{name!r} is not the name of a job attribute")
    return name


class Clusters:
    """The clusters of one application on one schedd. `owner` is the only account whose clusters are ours, if given."""

    def __init__(self, ledger: Ledger, client: ScheddClient, tag: str, owner: str | None, patience: float) -> None:
        self.ledger = ledger
        scope = "true" if owner is None else f"Owner =?= {quote_string(owner)}"
        #: Finds clusters by their tag alone, and so only those of `owner`.
        self.lookup = Lookup(client, Tagging(check_attribute(tag), None, scope))
        #: Finds recorded clusters. Id and tag together identify one, so a mistaken `owner` cannot make it seem gone.
        self.recorded = Lookup(client, Tagging(tag, None))
        self._patience = patience

    def _steps(self, lookup: Lookup) -> SubmitOnce:
        return SubmitOnce(self.ledger, lookup, self._patience)

    def wants_id(self, attempt: Attempt) -> bool:
        return self._steps(self.lookup).wants_id(attempt)

    def send(self, attempt: Attempt, submission: Submission) -> list[Attempt]:
        """Submit a job's cluster, unless an earlier call has."""
        sent = self._steps(self.lookup).send([attempt], submission, fresh=False)
        # An earlier sender may have died between recording the cluster and opening it.
        self._steps(self.recorded).retry_schedd(lambda: self.release(sent))
        return sent

    def release(self, attempts: Sequence[Attempt], ads: Mapping[str, Sequence[Ad]] | None = None) -> None:
        """Open the start barriers of these recorded clusters."""
        self._steps(self.recorded).open_barriers(attempts, ads)

    def resolve(self, attempts: Sequence[Attempt]) -> list[Attempt]:
        """Look up the jobs that have no id, record what the schedd has, and remove the clusters that lost."""
        attempts, seen = self._steps(self.lookup).find_and_record(attempts, whole_history=True)
        try:
            self.release(attempts, seen)
        except ScheddError as error:
            log.warning("A recorded cluster cannot start until the next look at its procs. %s", error)
        _discard([at(a, ad) for a in attempts for ad in seen.get(a.job_id, ()) if _unwanted(a, ad)], self.lookup)
        return attempts

    def claim(self, attempt: Attempt, cluster: int) -> Attempt:
        """Record a cluster that the application has submitted. The schedd is asked only to remove a loser."""
        (stored,) = self._steps(self.recorded).record([attempt], {attempt.job_id: (cluster, None)})
        if stored.tag and _unwanted(stored, {"ClusterId": cluster}):
            _discard([stored._replace(cluster=cluster)], self.recorded)
        return stored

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


def _discard(losers: Sequence[Attempt], lookup: Lookup) -> None:
    """Remove clusters if the schedd answers. The ledger has its answer, which an outage must not hide."""
    try:
        lookup.act(REMOVE, losers)
    except ScheddError as error:
        log.warning("An unwanted cluster is still in the queue, until the next sweep. %s", error)


def _unwanted(attempt: Attempt, ad: Ad) -> bool:
    if ad.get("JobStatus") in (3, 4):
        return False
    if attempt.cluster is None:
        return attempt.status.final
    # The procs of a complete job have reported, and are about to exit by themselves.
    return attempt.cluster != ad["ClusterId"] or (attempt.status.final and attempt.status.state != COMPLETE)
