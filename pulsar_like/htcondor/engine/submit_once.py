"""Submitting once.

1. Record the intent, with a fresh tag. Whoever loses that race uses the stored tag.
2. Submit on hold, carrying the tag.
3. Record the cluster id, if there is none and the attempt is still open. The loser removes its own cluster.
4. Release the recorded cluster, from that hold only.

Only a recorded cluster is released. So a submit of unknown outcome can be looked up and sent again, and giving up is
safe however late the schedd commits.
"""

from __future__ import annotations

import logging
import os
import threading
from typing import Callable, Mapping, Sequence, TypeVar

from ..core.attempt import Attempt
from ..core.destination import from_terms
from ..core.errors import AccessDenied, QueueFull, ScheddError, SubmitRejected
from ..core.holds import HOLD_REASON_SPOOLING
from ..core.retrying import Backoff
from ..core.status import FAILED, FAILURE_FILES, FAILURE_SUBMIT, QUEUED, JobStatus
from ..ledger.base import Ledger, give_up, load, update
from ..schedd.base import RELEASE, REMOVE, Ad
from ..schedd.lookup import GATE_ATTRIBUTES, Lookup, at, gate, parts
from ..submitfile.barrier import AT_GATE, OWNER_ATTRIBUTE

log = logging.getLogger(__name__)
T = TypeVar("T")

AT_SPOOL_GATE = f"JobStatus == 5 && HoldReasonCode =?= {HOLD_REASON_SPOOLING}"


def new_tag() -> str:
    return "pl-" + os.urandom(10).hex()


class SubmitOnce:
    """The steps, for one ledger and one schedd. Each takes attempts as last read, and returns them as they now are."""

    def __init__(
        self, ledger: Ledger, lookup: Lookup, patience: float = 60.0, stop: threading.Event | None = None
    ) -> None:
        self.ledger = ledger
        self.lookup = lookup
        self._patience = patience
        self._stop = stop

    def retry_schedd(self, call: Callable[[], T]) -> T:
        """Repeat a step through a passing outage of the schedd."""
        backoff = Backoff(self._patience, self._stop)
        warned = denied = False
        while True:
            try:
                return call()
            except (ScheddError, QueueFull) as error:
                # A schedd that dies during the handshake looks like one that refuses us, but not twice in a row.
                again, denied = denied, isinstance(error, AccessDenied)
                if denied and again:
                    raise
                if denied:
                    continue
                if not warned and self._patience:
                    log.warning("%s. Trying again for up to %g s.", str(error).rstrip("."), self._patience)
                    warned = True
                if not backoff.pause():
                    raise error if isinstance(error, ScheddError) else ScheddError(str(error)) from None

    def send(
        self,
        attempts: Sequence[Attempt],
        describe: Callable[[Sequence[Attempt]], str],
        fresh: bool,
        spool: bool = False,
    ) -> list[Attempt]:
        """Steps 2 to 4, for attempts that share a tag. `fresh` says that this caller has only just made that tag.

        Raises SubmitRejected with the attempts still open, and ScheddError if the outage outlasts our patience.
        """
        tag = attempts[0].tag
        current = {attempt.job_id: attempt for attempt in attempts}
        tries = 0 if fresh else 1
        ours: list[Attempt] = []

        def waiting() -> list[Attempt]:
            return [attempt for attempt in current.values() if attempt.unrecorded and attempt.tag == tag]

        def submit() -> None:
            nonlocal tries
            tries += 1
            if tries > 1:
                current.update((attempt.job_id, attempt) for attempt in load(self.ledger, list(current)))
                current.update((attempt.job_id, attempt) for attempt in self.resolve(waiting()))
            batch = waiting()
            if not batch:
                return
            try:
                cluster, count = self.lookup.client.submit(describe(batch), spool)
            except QueueFull as error:
                if len(batch) > 1:  # Half of it may fit.
                    raise SubmitRejected(str(error)) from None
                raise
            procs = self.lookup.tagging.job is not None
            if procs and count != len(batch):
                self.lookup.act(REMOVE, [batch[0]._replace(cluster=cluster)])
                raise SubmitRejected(f"HTCondor made {count} jobs of a description of {len(batch)}")
            found = {attempt.job_id: (cluster, proc if procs else None) for proc, attempt in enumerate(batch)}
            for sent, stored in zip(batch, self.record(batch, found)):
                current[sent.job_id] = stored
                won = (stored.tag, stored.cluster) == (tag, cluster)
                ours.append(stored if won else sent._replace(cluster=cluster, proc=found[sent.job_id][1]))

        self.retry_schedd(submit)
        live = [attempt for attempt in ours if attempt is current[attempt.job_id] and not attempt.status.final]
        if len(live) < len(ours):
            losers = [attempt for attempt in ours if attempt is not current[attempt.job_id] or attempt.status.final]
            self.retry_schedd(lambda: self.lookup.act(REMOVE, losers))
        if live and spool:
            current.update((attempt.job_id, attempt) for attempt in self._spool(live))
        elif live:
            self.retry_schedd(lambda: self.release(live))
        if tries > 1:
            self.retry_schedd(lambda: self.remove_strays(list(current.values())))
        return list(current.values())

    def _spool(self, attempts: list[Attempt]) -> list[Attempt]:
        try:
            self.lookup.client.spool(attempts[0].cluster or 0)
        except ScheddError as error:
            # The files may have arrived all the same, so only what is still at the gate is given up.
            self.retry_schedd(lambda: self.lookup.act(REMOVE, attempts, AT_SPOOL_GATE))
            found = self.retry_schedd(lambda: self.lookup.find(attempts, (*GATE_ATTRIBUTES, "StageInFinish")))
            unsent = [a for a in attempts if not any(ad.get("StageInFinish") for ad in found.get(a.job_id, ()))]
            failure = FAILURE_FILES if "reading from file" in str(error) else FAILURE_SUBMIT
            return give_up(self.ledger, unsent, JobStatus(FAILED, failure, message=str(error)))
        return attempts

    def wants_id(self, attempt: Attempt) -> bool:
        """May a cluster still be recorded for this attempt?"""
        return attempt.unrecorded

    def record(self, attempts: Sequence[Attempt], found: Mapping[str, tuple[int, int | None]]) -> list[Attempt]:
        """Step 3: store each job's cluster and proc, if it has none and its attempt is still this open one."""
        tags = {attempt.job_id: attempt.tag for attempt in attempts}

        def change(attempt: Attempt) -> Attempt:
            if attempt.job_id not in found or attempt.tag != tags[attempt.job_id] or not self.wants_id(attempt):
                return attempt
            cluster, proc = found[attempt.job_id]
            external_id = str(cluster) if proc is None else f"{cluster}.{proc}"
            status = JobStatus(QUEUED, external_id=external_id, attempt=attempt.status.attempt)
            return attempt._replace(
                cluster=cluster, proc=proc, status=attempt.status if attempt.status.final else status
            )

        return update(self.ledger, attempts, change)

    def release(self, attempts: Sequence[Attempt]) -> None:
        """Step 4. It leaves any later hold alone, so anyone may repeat it."""
        live = [a for a in attempts if a.tag and a.cluster is not None and not a.status.final]
        self.lookup.act(RELEASE, live, AT_GATE)

    def resolve(self, attempts: Sequence[Attempt]) -> list[Attempt]:
        """The resolver: look up the open attempts that have no id, and record and release what the schedd has.

        Raises ScheddError, having written nothing, if the lookup gets no answer.
        """
        wanted = [attempt for attempt in attempts if self.wants_id(attempt) and attempt.tag]
        seen, found = self.lookup.find(wanted, GATE_ATTRIBUTES), {}
        for job_id, ads in seen.items():
            # Only its own submitter can send the files of a cluster that waits for them.
            usable = [ad for ad in ads if gate(ad) != HOLD_REASON_SPOOLING]
            if usable:
                # One that somebody has let through the gate may have run already, so it comes first.
                best = min(usable, key=lambda ad: (gate(ad) is not None, ad["ClusterId"]))
                found[job_id] = (best["ClusterId"], best["ProcId"] if self.lookup.tagging.job else None)
        attempts = self.record(attempts, found)
        self.follow_up([attempt for attempt in attempts if attempt.job_id in found], seen)
        return attempts

    def follow_up(self, attempts: Sequence[Attempt], seen: Mapping[str, list[Ad]]) -> None:
        """What the resolver does about the ads that it has seen, once the ledger has decided."""
        self.retry_schedd(lambda: self.release(attempts))

    def remove_strays(self, attempts: Sequence[Attempt]) -> None:
        """Remove other clusters that carry the tags of these recorded attempts."""
        recorded = [attempt for attempt in attempts if attempt.cluster is not None and attempt.tag]
        found = self.lookup.queued(recorded)
        strays = [at(a, ad) for a in recorded for ad in found.get(a.job_id, ()) if ad["ClusterId"] != a.cluster]
        self.lookup.act(REMOVE, strays)

    def remove(self, attempts: Sequence[Attempt]) -> list[Attempt]:
        """Pay the removals that these closed attempts owe. The debt is cleared only once the queue shows none."""
        current = {attempt.job_id: attempt for attempt in attempts}
        for part in parts([attempt for attempt in attempts if attempt.removal_owed]):
            current.update((attempt.job_id, attempt) for attempt in self._remove(part))
        return list(current.values())

    def _remove(self, owing: Sequence[Attempt]) -> list[Attempt]:
        found = self.lookup.queued(owing, ["JobStatus"])
        unremoved = [at(a, ad) for a in owing for ad in found.get(a.job_id, ()) if ad.get("JobStatus") != 3]
        if unremoved:
            self.lookup.act(REMOVE, unremoved)
            found = self.lookup.queued(owing, ["JobStatus"])

        def gone(attempt: Attempt) -> bool:
            kept = from_terms(attempt.terms)["leave_in_queue"]
            return all(kept and ad.get("JobStatus") == 3 for ad in found.get(attempt.job_id, ()))

        paid = {(attempt.job_id, attempt.tag) for attempt in owing if gone(attempt)}
        return update(self.ledger, owing, lambda a: a._replace(removal_owed=False) if (a.job_id, a.tag) in paid else a)

    def sweep(self) -> list[str]:
        """Remove this ledger's procs that no live job owns, and return their ids."""
        tag, job = self.lookup.tagging.tag, self.lookup.tagging.job or self.lookup.tagging.tag
        owned = f'{OWNER_ATTRIBUTE} =?= "{self.ledger.owner}" && JobStatus != 3 && JobStatus != 4'
        ads = self.lookup.client.query(owned, ["ClusterId", "ProcId", tag, job])
        ads = [ad for ad in ads if isinstance(ad.get(tag), str) and isinstance(ad.get(job), str)]
        # The ledger is read after the queue, so it has the intent of every cluster that we saw.
        strays = [
            at(attempt._replace(tag=ad[tag]), ad)
            for ad, attempt in zip(ads, load(self.ledger, [ad[job] for ad in ads]))
            if attempt.status.final or attempt.tag != ad[tag] or attempt.cluster not in (None, ad["ClusterId"])
        ]
        self.lookup.act(REMOVE, strays, owned)
        return [f"{stray.cluster}.{stray.proc}" for stray in strays]
