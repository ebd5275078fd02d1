"""The protocol by which a job is submitted exactly once, although HTCondor has no idempotency key.

1. Record the intent, with a fresh tag and the schedd's name. Whoever loses that race uses the stored ones.
2. Submit a cluster that carries the tag, with its start barrier closed.
3. Record the cluster id, if the attempt has none and is still open. The loser removes its own cluster.
4. Open the barrier of the recorded cluster.

Only a recorded cluster is ever opened. So a submit whose outcome is unknown can be looked up and sent again, and giving
up on it is safe however late the schedd commits it. Step 1 is in launch.py.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import os
import threading
from typing import Callable, ContextManager, Mapping, NamedTuple, Sequence, TypeVar

from ..core.attempt import INTENDED, LIVE, REMOVING, Attempt
from ..core.errors import (
    AccessDenied,
    DescriptionRejected,
    QueueFull,
    ScheddError,
    ScheddFull,
    SubmitFailed,
    SubmitRejected,
)
from ..core.holds import BARRIER_ATTRIBUTE, is_closed
from ..core.machine_lock import machine_lock
from ..core.retrying import SYSTEM_TIMER, Backoff, Timer
from ..core.status import FAILED, FAILURE_FILES, FAILURE_SUBMIT, JobStatus
from ..ledger.base import Ledger, give_up, load, load_readable, update
from ..schedd.base import RELEASE, REMOVE, Ad
from ..schedd.lookup import BARRIER_ATTRIBUTES, Lookup, at
from ..submitfile import barrier
from ..submitfile.expressions import SPOOLED_INPUTS, SPOOLED_WITH_PATHS

log = logging.getLogger(__name__)
T = TypeVar("T")

_Opener = Callable[[Sequence[Attempt]], None]

# A submit that fails this soon has not timed out. One job is given up after this many such failures in a row.
_PROMPT_SECONDS = 10.0
_MOST_FAILED_SUBMITS = 3
NEEDS_SPOOLING = (
    "The schedd is on another machine, in another FILESYSTEM_DOMAIN. Set `spool: true`, so that the jobs' files are"
    " sent to it. If it does see this machine's files, set `spool: false`."
)
_INPUT_NOT_SENT = "isUndefined(StageInFinish)"


def new_tag() -> str:
    return "pl-" + os.urandom(10).hex()


def awaits_input(attempt: Attempt, ad: Ad) -> bool:
    """Whether a spooled job still lacks its input files, which only its own submitter can send."""
    return bool(attempt.policy.spool) and not ad.get("StageInFinish")


def _spooling(tag: str, cluster: int | None) -> ContextManager[bool]:
    """A submitter holds this lock from before it records a cluster until the cluster has its input files."""
    return machine_lock(f"spool {tag} {cluster}")


def _is_being_spooled(tag: str, cluster: int | None) -> bool:
    with _spooling(tag, cluster) as free:
        return not free


def wants_id(attempt: Attempt, whole_cluster: bool) -> bool:
    """Whether a cluster can still be recorded for this attempt."""
    return attempt.phase == INTENDED or (whole_cluster and attempt.phase == REMOVING and attempt.cluster is None)


class Submission(NamedTuple):
    """What step 2 sends."""

    #: Returns the submit description of a cluster with these attempts in it.
    describe: Callable[[Sequence[Attempt]], str]
    spool: bool = False
    #: The description has `hold = true`, so step 4 has to release the cluster too.
    held: bool = False
    #: The description has `preserve_relative_paths`.
    keeps_paths: bool = False


class SubmitOnce:
    """Steps 2 to 4, for one ledger and one schedd. Each takes attempts as last read, and returns them as they now are.

    A call to the schedd that gets no answer is repeated for `patience` seconds, or until `stop` is set. `schedd` is
    the schedd's name, for attempts that had no intent and so get that name together with their id. `open_new`
    replaces `lookup.open` for the clusters that have just been submitted.
    """

    def __init__(
        self,
        ledger: Ledger,
        lookup: Lookup,
        patience: float = 60.0,
        stop: threading.Event | None = None,
        timer: Timer = SYSTEM_TIMER,
        about: Callable[[Sequence[str]], str] = lambda job_ids: f"Job {', '.join(job_ids[:3])}",
        schedd: str = "",
        open_new: _Opener | None = None,
    ) -> None:
        self.ledger = ledger
        self.lookup = lookup
        self._patience = patience
        self._about = about
        self._schedd = schedd
        self._open_new = open_new or lookup.open
        self._timer = timer
        self._new_backoff = functools.partial(Backoff, patience, stop, timer)

    def retry_schedd(self, call: Callable[[], T], attempts: Sequence[Attempt] = ()) -> T:
        """Repeat a call through a passing outage of the schedd, and for as long as our jobs drain its full queue."""
        backoff = self._new_backoff()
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
                full = isinstance(error, QueueFull)
                if not warned and self._patience:
                    limit = f"for up to {self._patience:g} s" if self._patience < math.inf else "until it answers"
                    about = f"{self._about([attempt.job_id for attempt in attempts])}: " if attempts else ""
                    until = "as our jobs leave it" if full else limit
                    log.warning("%s%s. Trying again %s.", about, str(error).rstrip("."), until)
                    warned = True
                if full and self._patience:
                    with contextlib.suppress(ScheddError):
                        backoff.renew_while(self.is_draining())
                if not backoff.pause():
                    raise ScheddFull(str(error)) if full else error from None

    def is_draining(self) -> bool:
        """Whether any job of this ledger is running, and so will make room in the queue."""
        running = f'{barrier.OWNER_ATTRIBUTE} =?= "{self.ledger.owner}" && JobStatus == 2'
        return bool(self.lookup.client.query(running, ["ClusterId"]))

    def send(self, attempts: Sequence[Attempt], submission: Submission, fresh: bool) -> list[Attempt]:
        """Take attempts that share a tag through steps 2 to 4. `fresh` says that the caller has only just made the tag.

        Raises SubmitRejected with the attempts still open, and ScheddError if an outage outlasts our patience.
        """
        tag, latest = attempts[0].tag, {attempt.job_id: attempt for attempt in attempts}
        # This counts the tries under this tag. An earlier submitter may have made one.
        tries = 0 if fresh else 1

        def keep(newer: Sequence[Attempt]) -> None:
            latest.update((attempt.job_id, attempt) for attempt in newer)

        def waiting() -> list[Attempt]:
            return [attempt for attempt in latest.values() if attempt.unrecorded and attempt.tag == tag]

        def submit_what_is_missing() -> tuple[list[Attempt], int]:
            nonlocal tries
            failures: list[SubmitFailed] = []
            while True:
                tries += 1
                if tries > 1:  # The schedd may have the cluster of an earlier try.
                    keep(load(self.ledger, list(latest)))
                    keep(self.resolve(waiting()))
                batch, began = waiting(), self._timer.monotonic()
                if not batch:
                    return [], 0
                # The schedd has just answered, and has nothing of the batch. So whatever the words, it was a refusal.
                if len(failures) >= (1 if len(batch) > 1 else _MOST_FAILED_SUBMITS):
                    raise SubmitRejected(str(failures[-1]))
                try:
                    return batch, self._submit(batch, submission)
                except SubmitFailed as error:
                    if self._timer.monotonic() - began > _PROMPT_SECONDS:
                        raise
                    self._timer.sleep(len(failures))
                    failures.append(error)

        batch, cluster = self.retry_schedd(submit_what_is_missing, attempts)
        with _spooling(tag, cluster) if submission.spool else contextlib.nullcontext():
            keep(self._start(batch, cluster, submission))
        if tries > 1:
            self.retry_schedd(lambda: self.remove_strays(list(latest.values())))
        return list(latest.values())

    def _start(self, batch: Sequence[Attempt], cluster: int, submission: Submission) -> list[Attempt]:
        """Do steps 3 and 4 for a cluster that has just been submitted, and send its input files in between."""
        current: dict[str, Attempt] = {}
        whole = self.lookup.tagging.job is None
        found = {attempt.job_id: (cluster, None if whole else proc) for proc, attempt in enumerate(batch)}
        winners, losers = [], []
        for sent, stored in zip(batch, self.record(batch, found)):
            current[sent.job_id] = stored
            if (stored.tag, stored.cluster) == (sent.tag, cluster) and self._may_start(stored):
                winners.append(stored)
            else:
                losers.append(sent._replace(cluster=cluster, proc=found[sent.job_id][1]))
        if losers:
            self.retry_schedd(lambda: self.lookup.act(REMOVE, losers))
        if winners and submission.spool:
            current.update((attempt.job_id, attempt) for attempt in self._spool(winners))
            winners = [attempt for attempt in winners if current[attempt.job_id] is attempt]
            if winners and submission.keeps_paths:
                nested = f"ClusterId == {cluster} && {SPOOLED_WITH_PATHS}"
                self.retry_schedd(lambda: self.lookup.client.edit(nested, "TransferInput", SPOOLED_INPUTS))
        self.retry_schedd(lambda: self._open(winners, winners if submission.held else (), self._open_new), winners)
        return list(current.values())

    def _submit(self, batch: Sequence[Attempt], submission: Submission) -> int:
        """Step 2."""
        try:
            cluster, count = self.lookup.client.submit(submission.describe(batch), submission.spool)
        except QueueFull as error:
            if len(batch) > 1:  # Half of it may fit.
                raise SubmitRejected(str(error)) from None
            raise
        if self.lookup.tagging.job is not None and count != len(batch):
            self.lookup.act(REMOVE, [batch[0]._replace(cluster=cluster)])
            raise SubmitRejected(f"HTCondor made {count} jobs of a description of {len(batch)}")
        if self._needs_spooling(batch[0]):
            self.lookup.act(REMOVE, [batch[0]._replace(cluster=cluster)])
            raise DescriptionRejected(NEEDS_SPOOLING)
        return cluster

    def _needs_spooling(self, attempt: Attempt) -> bool:
        """A schedd writes a job's first event before it answers the submit. That shows whether it sees our files."""
        with contextlib.suppress(OSError):
            if not attempt.log or os.path.getsize(attempt.log):
                return False
        with contextlib.suppress(ScheddError):
            return attempt.policy.spool is None and self.lookup.client.is_remote()
        return False

    def _spool(self, attempts: list[Attempt]) -> list[Attempt]:
        """Send a recorded cluster's input files. Return the attempts that had to be given up."""
        try:
            self.lookup.client.spool(attempts[0].cluster or 0)
        except ScheddError as error:
            # The files may have arrived all the same, so only the jobs that still lack them are given up.
            self.retry_schedd(lambda: self.remove_unspooled(attempts))
            found = self.retry_schedd(lambda: self.lookup.find(attempts, BARRIER_ATTRIBUTES, whole_history=False))
            unsent = [a for a in attempts if all(awaits_input(a, ad) for ad in found.get(a.job_id, ()))]
            failure = FAILURE_FILES if "reading from file" in str(error) else FAILURE_SUBMIT
            return give_up(self.ledger, unsent, JobStatus(FAILED, failure, message=str(error)))
        return []

    def remove_unspooled(self, attempts: Sequence[Attempt]) -> None:
        """Remove those of these spooled jobs whose input files have not arrived."""
        self.lookup.act(REMOVE, attempts, _INPUT_NOT_SENT)

    def record(self, attempts: Sequence[Attempt], found: Mapping[str, tuple[int, int | None]]) -> list[Attempt]:
        """Step 3. Store the cluster and proc that `found` has for each job, unless its tag has changed since."""
        tags = {attempt.job_id: attempt.tag for attempt in attempts if attempt.job_id in found}
        return update(
            self.ledger,
            attempts,
            lambda a: a.recorded(*found[a.job_id], self._schedd) if a.tag == tags.get(a.job_id) else a,
        )

    def _open(self, closed: Sequence[Attempt], held: Sequence[Attempt], edit: _Opener) -> None:
        """Step 4. It leaves every other hold alone, so anyone may repeat it."""
        if closed:
            edit(closed)
        self.lookup.act(RELEASE, held, barrier.ON_BARRIER_HOLD)

    def open_barriers(self, attempts: Sequence[Attempt], ads: Mapping[str, Sequence[Ad]] | None = None) -> None:
        """Do step 4 for those of these attempts whose submitter has not. Without their `ads`, the queue is asked."""
        live = [attempt for attempt in attempts if attempt.tag and self._may_start(attempt)]
        ads = self.lookup.queued(live, (*barrier.ATTRIBUTES, "StageInFinish")) if ads is None else ads
        closed, held = [], []
        for attempt in live:
            own = [ad for ad in ads.get(attempt.job_id, ()) if ad["ClusterId"] == attempt.cluster]
            waiting = [ad for ad in own if barrier.is_behind_barrier(ad) and not awaits_input(attempt, ad)]
            if any(map(is_closed, waiting)):
                closed.append(attempt)
            if any(map(barrier.is_on_barrier_hold, waiting)):
                held.append(attempt)
        self._open(closed, held, self.lookup.open)

    def open_abandoned_barriers(self, attempts: Sequence[Attempt]) -> None:
        """Open the barriers that a submitter may have left closed when it died."""
        spooled = {(a.tag, a.cluster) for a in attempts if a.policy.spool}
        being_sent = {key for key in spooled if _is_being_spooled(*key)}
        attempts = [attempt for attempt in attempts if (attempt.tag, attempt.cluster) not in being_sent]
        self.open_barriers(attempts)
        # Nobody else can send a spooled job's files. The monitor sees that it was removed unspooled, and fails it.
        # An open barrier shows that they were sent, which the schedd notes only a second later.
        unopened = f"{_INPUT_NOT_SENT} && {BARRIER_ATTRIBUTE} =!= {barrier.OPEN}"
        self.lookup.act(REMOVE, [a for a in attempts if (a.tag, a.cluster) in spooled], unopened)

    def _may_start(self, attempt: Attempt) -> bool:
        """Two schedds can give out the same id, so the recorded schedd has to be this one."""
        return attempt.phase == LIVE and (not self._schedd or attempt.schedd in ("", self._schedd))

    def find_and_record(
        self, attempts: Sequence[Attempt], whole_history: bool
    ) -> tuple[list[Attempt], dict[str, list[Ad]]]:
        """Look up by tag the attempts that have no id, and do step 3 for those that the schedd has.

        Return all the attempts, and the ads that were found. Raises ScheddError, having written nothing, if the lookup
        gets no answer.
        """
        wanted = [attempt for attempt in attempts if wants_id(attempt, self.lookup.tagging.job is None)]
        seen, found = self.lookup.find(wanted, BARRIER_ATTRIBUTES, whole_history), {}
        for attempt in wanted:
            usable = [ad for ad in seen.get(attempt.job_id, ()) if not awaits_input(attempt, ad)]
            if usable:
                # A cluster that is past its barrier may have run already, so it comes first.
                best = min(usable, key=lambda ad: (barrier.is_behind_barrier(ad), ad["ClusterId"]))
                found[attempt.job_id] = (best["ClusterId"], best["ProcId"] if self.lookup.tagging.job else None)
        return self.record(attempts, found), seen

    def resolve(self, attempts: Sequence[Attempt]) -> list[Attempt]:
        """Do steps 3 and 4 for the attempts whose cluster the schedd has although no id is recorded.

        A cluster with a barrier cannot have run unrecorded, so a history that is cut short will do.
        """
        attempts, seen = self.find_and_record(attempts, whole_history=False)
        self.retry_schedd(lambda: self.open_barriers(attempts, seen))
        return attempts

    def remove_strays(self, attempts: Sequence[Attempt]) -> None:
        """Remove the other clusters that carry the tags of these recorded attempts."""
        recorded = [attempt for attempt in attempts if attempt.cluster is not None and attempt.tag]
        found = self.lookup.queued(recorded, ["JobStatus"])
        strays = [at(a, ad) for a in recorded for ad in found.get(a.job_id, ()) if ad["ClusterId"] != a.cluster]
        self.lookup.act(REMOVE, strays)

    def sweep(self) -> list[str]:
        """Remove this ledger's procs that no live job owns, and return their ids."""
        tag, job = barrier.TAG_ATTRIBUTE, barrier.JOB_ATTRIBUTE
        owned = f'{barrier.OWNER_ATTRIBUTE} =?= "{self.ledger.owner}" && JobStatus != 3 && JobStatus != 4'
        ads = self.lookup.client.query(owned, ["ClusterId", "ProcId", tag, job])
        ads = [ad for ad in ads if isinstance(ad.get(tag), str) and isinstance(ad.get(job), str)]
        # The ledger is read after the queue, so it has the intent of every cluster that we saw.
        readable, _ = load_readable(self.ledger, sorted({ad[job] for ad in ads}))
        attempts = {attempt.job_id: attempt for attempt in readable}
        strays = [
            at(attempt._replace(tag=ad[tag]), ad)
            for ad, attempt in ((ad, attempts[ad[job]]) for ad in ads if ad[job] in attempts)
            if attempt.status.final or attempt.tag != ad[tag] or attempt.cluster not in (None, ad["ClusterId"])
        ]
        self.lookup.act(REMOVE, strays, owned)
        return [f"{stray.cluster}.{stray.proc}" for stray in strays]
