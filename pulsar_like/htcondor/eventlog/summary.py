"""What is known of one job: folded from its events, or read from the schedd's ad."""

from __future__ import annotations

import time
from typing import Any, Iterable, Mapping

from ..core.holds import (
    BARRIER_ATTRIBUTE,
    GATES,
    HOLD_REASON_SUBMITTED_ON_HOLD,
    HOLD_REASON_USER,
    Hold,
    is_closed,
    without_expression,
)
from ..core.status import HELD, QUEUED, RUNNING, Usage
from . import events as ev

#: Beside QUEUED, RUNNING and HELD, the two ways in which HTCondor ends a job.
TERMINATED = "terminated"
ABORTED = "aborted"

#: The values of JobStatus in an ad. 6 is "transferring output" and 7 "suspended".
PHASES = {1: QUEUED, 2: RUNNING, 3: ABORTED, 4: TERMINATED, 5: HELD, 6: RUNNING, 7: RUNNING}
AD_ATTRIBUTES = (
    *("JobStatus", "LastJobStatus", "EnteredCurrentStatus", "RemoveReason", "ExitBySignal", "ExitCode", "ExitSignal"),
    *("HoldReason", "HoldReasonCode", "HoldReasonSubCode"),
    *("LastHoldReason", "LastHoldReasonCode", "LastHoldReasonSubCode"),
    *("RemoteUserCpu", "RemoteSysCpu", "ResidentSetSize", "MemoryUsage", "MemoryProvisioned"),
    *("RemoteHost", "LastRemoteHost", "JobCurrentStartDate", "JobCurrentStartExecutingDate", "StageOutFinish"),
    *("LastRemoteWallClockTime", "StageInFinish", "NumJobStarts", BARRIER_ATTRIBUTE),
)
_TOLD = frozenset(
    (ev.SUBMIT, ev.EXECUTE, ev.EVICTED, ev.TERMINATED, ev.IMAGE_SIZE, ev.SHADOW_EXCEPTION, ev.ABORTED, ev.HELD)
) | {ev.RELEASED, ev.RECONNECTED, ev.RECONNECT_FAILED}


class EventLogSummary:
    """One job's story so far. The first event that ends it is the last that counts."""

    __slots__ = (
        *("cluster", "proc", "phase", "exit_code", "signal", "hold", "holds", "remove_reason", "untouched", "tag"),
        *("event_count", "host", "cpu_seconds", "peak_memory_mib", "provisioned_memory_mib", "_started", "_stopped"),
    )

    def __init__(self, cluster: int, proc: int) -> None:
        self.cluster = cluster
        self.proc = proc
        #: QUEUED, RUNNING, HELD, TERMINATED or ABORTED.
        self.phase = QUEUED
        self.exit_code: int | None = None
        self.signal: int | None = None
        #: The hold that the job is on, or was on when it was removed.
        self.hold: Hold | None = None
        #: Every hold so far, but for a person's and those of a new cluster.
        self.holds: tuple[Hold, ...] = ()
        self.remove_reason = ""
        #: Nothing has happened since the job was submitted, so it may still be on the hold that it was submitted with.
        self.untouched = False
        #: The submission's tag, if the log has it.
        self.tag: str | None = None
        self.event_count = 0
        self.host: str | None = None
        self.cpu_seconds: float | None = None
        self.peak_memory_mib: int | None = None
        self.provisioned_memory_mib: int | None = None
        self._started: str | float | None = None
        self._stopped: str | float | None = None

    @property
    def ended(self) -> bool:
        return self.phase in (TERMINATED, ABORTED)

    @property
    def usage(self) -> Usage:
        started, stopped = _timestamp(self._started), _timestamp(self._stopped)
        wall = stopped - started if started and stopped and stopped >= started else None
        return Usage(self.cpu_seconds, wall, self.peak_memory_mib, self.host)

    def add(self, number: int, when: str, details: Any) -> None:
        """Take in the job's next event."""
        phase = self.phase
        if phase is TERMINATED or phase is ABORTED:
            return
        self.event_count += 1
        if number == ev.SUBMIT:
            self.tag, self.untouched = details, True
            return
        if number == ev.ABORTED:
            self.phase, self.remove_reason = ABORTED, details
        else:
            self.untouched = False
            if number == ev.IMAGE_SIZE:
                if details is not None:
                    self.peak_memory_mib = max(details, self.peak_memory_mib or 0)
            elif number == ev.EXECUTE:
                self.phase, self._started = RUNNING, when
                self.hold = self._stopped = self.cpu_seconds = self.peak_memory_mib = None
                self.host, self.provisioned_memory_mib = details
            elif number == ev.TERMINATED:
                self.phase, self.hold, self._stopped = TERMINATED, None, when
                self.exit_code, self.signal, self.cpu_seconds, memory = details
                if memory is not None:
                    self.peak_memory_mib = max(memory, self.peak_memory_mib or 0)
            elif number == ev.HELD:
                self._held(_read_hold(*details))
            elif number == ev.RELEASED:
                self.phase, self.hold = QUEUED, None
            elif phase is not HELD:
                self.phase = RUNNING if number == ev.RECONNECTED else QUEUED
            if number == ev.EVICTED:
                self.cpu_seconds = details
        if phase is RUNNING and self.phase is not RUNNING:
            self._stopped = when

    def _held(self, hold: Hold) -> None:
        if hold.code not in (*GATES, HOLD_REASON_USER) and (self.phase is not HELD or hold != self.hold):
            self.holds += (hold,)
        self.phase, self.hold = QUEUED if hold.code in GATES else HELD, hold
        self.untouched = hold.code == HOLD_REASON_SUBMITTED_ON_HOLD

    @classmethod
    def from_ad(cls, ad: Mapping[str, Any]) -> EventLogSummary:
        """The same summary from a job ad with AD_ATTRIBUTES. An ad knows only the latest hold."""
        self = cls(ad["ClusterId"], ad["ProcId"])
        self.phase = PHASES.get(ad.get("JobStatus", 0), QUEUED)
        if self.phase is HELD:
            self._held(_hold(ad, "HoldReason"))
        elif self.phase is ABORTED:
            self.remove_reason = str(ad.get("RemoveReason") or "")
            self.hold = hold_at_removal(ad)
            self.untouched = self.hold is not None and self.hold.code in GATES
        elif self.phase is TERMINATED:
            # ExitSignal stays in the ad after an eviction, so it counts only with ExitBySignal.
            if ad.get("ExitBySignal"):
                self.signal = ev.whole(ad.get("ExitSignal"))
            else:
                self.exit_code = ev.whole(ad.get("ExitCode"))
        self.untouched |= is_closed(ad)
        self.provisioned_memory_mib = ev.whole(ad.get("MemoryProvisioned"))
        self._started = max(ad.get("JobCurrentStartExecutingDate") or 0, ad.get("JobCurrentStartDate") or 0) or None
        if self._started:
            self.host = str(ad.get("RemoteHost") or ad.get("LastRemoteHost") or "").rpartition("@")[2] or None
            self.cpu_seconds = (ad.get("RemoteUserCpu") or 0) + (ad.get("RemoteSysCpu") or 0)
            self.peak_memory_mib = ev.whole(ad.get("MemoryUsage"))
            kib = ev.whole(ad.get("ResidentSetSize"))
            if self.peak_memory_mib is None and kib is not None:
                self.peak_memory_mib = (kib + 1023) // 1024
            if self.phase is not RUNNING and ad.get("LastJobStatus") in (2, 6, 7):
                self._stopped = ad.get("EnteredCurrentStatus")
            elif self.phase is not RUNNING and ev.whole(ad.get("LastRemoteWallClockTime")) is not None:
                self._stopped = self._started + ad["LastRemoteWallClockTime"]  # It has changed state again since.
        return self


def hold_at_removal(ad: Mapping[str, Any]) -> Hold | None:
    """The hold that a removed job was on, if any."""
    if ad.get("JobStatus") != 3 or ad.get("LastJobStatus") != 5:
        return None
    # Removal makes the hold the last one. After a restart of the schedd, the cluster's first hold shows in its place.
    shown, last = _hold(ad, "HoldReason"), _hold(ad, "LastHoldReason")
    return last if "LastHoldReasonCode" in ad and shown.code in (0, *GATES) else shown


def _hold(ad: Mapping[str, Any], attribute: str) -> Hold:
    code, subcode = (ev.whole(ad.get(attribute + part)) or 0 for part in ("Code", "SubCode"))
    return _read_hold(code, subcode, str(ad.get(attribute) or ""))


def _read_hold(code: int, subcode: int, reason: str) -> Hold:
    """A job that is held because its start barrier is closed counts as one that was submitted on hold."""
    closed = BARRIER_ATTRIBUTE in without_expression(reason)
    return Hold(HOLD_REASON_SUBMITTED_ON_HOLD, 0, reason) if closed else Hold(code, subcode, reason)


def _timestamp(when: str | float | None) -> float | None:
    """Good for differences only: logs name no zone, and old ones no year."""
    if not isinstance(when, str):
        return when
    try:
        year, month, day = (when[:4], when[5:7], when[8:10]) if when[4] == "-" else ("2000", when[:2], when[3:5])
        fields = (int(year), int(month), int(day), int(when[-8:-6]), int(when[-5:-3]), int(when[-2:]))
        return time.mktime((*fields, 0, 0, -1))
    except (ValueError, OverflowError, IndexError):
        return None


def fold(events: Iterable[ev.Event], summaries: dict[tuple[int, int], EventLogSummary]) -> list[EventLogSummary]:
    """Add events to the summaries of their jobs, by cluster and proc.

    Ids repeat after a schedd is reset, so a second SUBMIT starts a new summary. Those it displaces are returned.
    """
    displaced = []
    for number, cluster, proc, when, details in events:
        # A whole cluster's events have proc -1, and those that DAGMan makes up for a NOOP node have cluster 0.
        if number in _TOLD and proc >= 0 and cluster > 0:
            summary = summaries.get((cluster, proc))
            if summary is None or number == ev.SUBMIT:
                if summary is not None:
                    displaced.append(summary)
                summary = summaries[cluster, proc] = EventLogSummary(cluster, proc)
            summary.add(number, when, details)
    return displaced
