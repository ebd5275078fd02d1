"""A summary of what is known about one job, built from its log events or from its ad in the schedd."""

from __future__ import annotations

import calendar
import time
from typing import Any, Iterable, Mapping

from ..core.holds import (
    BARRIER_ATTRIBUTE,
    HOLD_REASON_SUBMITTED_ON_HOLD,
    HOLD_REASON_USER,
    NEW_JOB_HOLDS,
    OUTPUT_HOLDS,
    Hold,
    is_closed,
    may_follow_exit,
    without_expression,
)
from ..core.markers import interpreted
from ..core.status import HELD, QUEUED, RUNNING, Usage
from . import events as ev

#: A job's phase is QUEUED, RUNNING, HELD, or one of these two ways in which HTCondor ends a job.
TERMINATED = "terminated"
ABORTED = "aborted"

#: The phase for each value of JobStatus in an ad. 6 is "transferring output" and 7 is "suspended".
PHASES = {1: QUEUED, 2: RUNNING, 3: ABORTED, 4: TERMINATED, 5: HELD, 6: RUNNING, 7: RUNNING}
#: The attributes that a query must ask for, so that `EventLogSummary.from_ad` can read its answer.
AD_ATTRIBUTES = (
    *("JobStatus", "LastJobStatus", "EnteredCurrentStatus", "RemoveReason", "ExitBySignal", "ExitCode", "ExitSignal"),
    *("HoldReason", "HoldReasonCode", "HoldReasonSubCode", "NumHolds"),
    *("LastHoldReason", "LastHoldReasonCode", "LastHoldReasonSubCode"),
    *("NumJobStarts", "NumJobCompletions", "LastVacateTime", "ToE", "SuccessCheckpointExitCode"),
    *("RemoteUserCpu", "RemoteSysCpu", "ResidentSetSize", "MemoryUsage", "DiskUsage_RAW"),
    *("RequestMemory", "RequestDisk", "MemoryProvisioned", "DiskProvisioned"),
    *("RemoteHost", "LastRemoteHost", "JobCurrentStartDate", "JobCurrentStartExecutingDate", "LastRemoteWallClockTime"),
    *("JobDisconnectedDate", "LastJobLeaseRenewal", "JobLeaseDuration"),
    *("StageInFinish", "StageOutFinish", "TransferInFinished", BARRIER_ATTRIBUTE),
)
_SUMMARIZED = frozenset(
    (ev.SUBMIT, ev.EXECUTE, ev.EVICTED, ev.TERMINATED, ev.IMAGE_SIZE, ev.SHADOW_EXCEPTION, ev.ABORTED, ev.HELD)
) | {ev.RELEASED, ev.DISCONNECTED, ev.RECONNECTED, ev.RECONNECT_FAILED, ev.FILE_TRANSFER}


class EventLogSummary:
    """What has happened to one job so far. Events that come after the first ending are ignored."""

    __slots__ = (
        *("cluster", "proc", "phase", "exit_code", "signal", "exit_unknown", "hold", "holds", "memory_at_holds"),
        *("remove_reason", "untouched", "tag", "ambiguous", "in_scratch", "event_count", "host", "cpu_seconds"),
        *("peak_memory_mib", "requested_memory_mib", "provisioned_memory_mib", "most_holds"),
        *("peak_disk_kib", "requested_disk_kib", "provisioned_disk_kib", "_started", "_stopped", "_inputs_sent"),
        *("contact_lost", "lease_ends"),
    )

    def __init__(self, cluster: int, proc: int) -> None:
        self.cluster = cluster
        self.proc = proc
        self.phase = QUEUED
        #: The hold that the job is on, or was on when it was removed.
        self.hold: Hold | None = None
        #: Every hold so far, except a person's and the start barrier's, and the size of the slot before each.
        self.holds: tuple[Hold, ...] = ()
        self.memory_at_holds: tuple[int | None, ...] = ()
        #: An ad's own count of holds, which can be too high but is a limit for ours.
        self.most_holds: int | None = None
        self.remove_reason = ""
        #: Nothing shows that the job has passed its start barrier.
        self.untouched = False
        #: The tag of the job's submission, if the log has it.
        self.tag: str | None = None
        #: Another job with this id, from another schedd, may be writing to the same log.
        self.ambiguous = False
        #: The schedd cannot reach the job's machine. An ad also gives the Unix time at which it will stop trying.
        self.contact_lost = False
        self.lease_ends: int | None = None
        self.event_count = 0
        self._inputs_sent = False
        self._begin_run(None, None, None, None)

    def _begin_run(self, when: str | float | None, host: str | None, memory: int | None, disk: int | None) -> None:
        """Reset all that describes the latest run."""
        self.host, self.provisioned_memory_mib, self.provisioned_disk_kib = host, memory, disk
        #: These two say how the program ended, if it ended by itself.
        self.exit_code: int | None = None
        self.signal: int | None = None
        #: The program may have ended just before a hold. Only the job's ad says whether it did, and how.
        self.exit_unknown = False
        #: The run used file transfer, so it took place in a scratch directory.
        self.in_scratch, self._inputs_sent = self._inputs_sent, False
        self.cpu_seconds: float | None = None
        self.peak_memory_mib: int | None = None
        self.peak_disk_kib: int | None = None
        #: These are the requests in the job's ad, which a site's transform may have changed.
        self.requested_memory_mib: int | None = None
        self.requested_disk_kib: int | None = None
        self._started = when
        self._stopped: str | float | None = None

    @property
    def ended(self) -> bool:
        return self.phase in (TERMINATED, ABORTED)

    @property
    def usage(self) -> Usage:
        started, stopped = _timestamp(self._started), _timestamp(self._stopped)
        wall = stopped - started if started and stopped and stopped >= started else None
        disk = _mib(self.peak_disk_kib)
        usage = Usage(self.cpu_seconds, wall, self.peak_memory_mib, self.host, disk, self.provisioned_memory_mib)
        has_no_year = isinstance(self._started, str) and self._started[4:5] != "-"
        return usage._replace(started_at=started, ended_at=stopped) if started and not has_no_year else usage

    def add(self, number: int, when: str, details: Any) -> None:
        """Update the summary with the job's next event."""
        phase = self.phase
        if phase is TERMINATED or phase is ABORTED:
            return
        if number == ev.FILE_TRANSFER:
            if phase is RUNNING:
                self.in_scratch = True
            else:
                self._inputs_sent = True
            return
        self.event_count += 1
        self.contact_lost = number == ev.DISCONNECTED
        if self.contact_lost:
            return
        if number == ev.SUBMIT:
            self.tag, self.untouched = details, True
            return
        if number == ev.ABORTED:
            self.phase, self.remove_reason = ABORTED, details
        else:
            self.untouched = False
            if number == ev.IMAGE_SIZE:
                self._note_memory(details)
            elif number == ev.EXECUTE:
                self.phase, self.hold = RUNNING, None
                self._begin_run(when, *details)
            elif number == ev.TERMINATED:
                self.phase, self.hold, self._stopped, self.exit_unknown = TERMINATED, None, when, False
                self.exit_code, self.signal, resources = details
                self._note_resources(resources)
            elif number == ev.HELD:
                hold = _read_hold(*details)
                # A launcher's report shows that the job ran, even if the log has lost its start.
                has_run = self._started is not None or hold != Hold(*details)
                self.exit_unknown |= may_follow_exit(hold) and has_run
                self._note_hold(hold)
            elif number == ev.RELEASED:
                self.phase, self.hold = QUEUED, None
            elif phase is not HELD:
                self.phase = RUNNING if number == ev.RECONNECTED else QUEUED
            if number == ev.EVICTED:
                self._note_resources(details)
        if phase is RUNNING and self.phase is not RUNNING:
            self._stopped = when

    def _note_memory(self, mib: int | None) -> None:
        if mib is not None:
            self.peak_memory_mib = max(mib, self.peak_memory_mib or 0)

    def _note_resources(self, resources: ev.Resources) -> None:
        self.cpu_seconds, memory, self.requested_memory_mib, self.peak_disk_kib, self.requested_disk_kib = resources
        self._note_memory(memory)

    def _note_hold(self, hold: Hold) -> None:
        if hold.code not in (*NEW_JOB_HOLDS, HOLD_REASON_USER) and (self.phase is not HELD or hold != self.hold):
            self.holds += (hold,)
            self.memory_at_holds += (self.provisioned_memory_mib,)
        self.phase, self.hold = QUEUED if hold.code in NEW_JOB_HOLDS else HELD, hold
        self.untouched = hold.code == HOLD_REASON_SUBMITTED_ON_HOLD

    def complete_from(self, ad: EventLogSummary | None) -> None:
        """Fill in what a log leaves out about a hold, from the summary of the job's ad if the schedd has one."""
        self.exit_unknown = False
        if ad is not None and ad.phase is not TERMINATED:
            self.exit_code, self.signal = ad.exit_code, ad.signal
            self.requested_memory_mib = self.requested_memory_mib or ad.requested_memory_mib
            self.requested_disk_kib = self.requested_disk_kib or ad.requested_disk_kib

    @classmethod
    def from_ad(cls, ad: Mapping[str, Any]) -> EventLogSummary:
        """Build the same summary from a job ad with AD_ATTRIBUTES. An ad knows only the latest hold."""
        self = cls(ad["ClusterId"], ad["ProcId"])
        self.phase = PHASES.get(ad.get("JobStatus", 0), QUEUED)
        self._read_run(ad)
        latest_hold = None
        if self.phase is HELD:
            latest_hold = _hold(ad, "HoldReason")
            self._note_hold(latest_hold)
            self.most_holds = ev.whole(ad.get("NumHolds"))
        elif self.phase is ABORTED:
            self.remove_reason = str(ad.get("RemoveReason") or "")
            latest_hold = self.hold = hold_at_removal(ad)
            self.untouched = self.hold is not None and self.hold.code in NEW_JOB_HOLDS
        elif self.phase is QUEUED and ad.get("LastJobStatus") == 5:
            latest_hold = _hold(ad, "LastHoldReason")
        if self.phase is TERMINATED or (latest_hold and _exited_before(latest_hold, ad)):
            # ExitSignal and ExitCode both stay in the ad after an earlier run. ExitBySignal says which is current.
            if ad.get("ExitBySignal"):
                self.signal = ev.whole(ad.get("ExitSignal"))
            else:
                self.exit_code = ev.whole(ad.get("ExitCode"))
        self.untouched |= is_closed(ad)
        return self

    def _read_run(self, ad: Mapping[str, Any]) -> None:
        """Take the figures of the latest run from an ad."""
        self.provisioned_memory_mib = ev.whole(ad.get("MemoryProvisioned"))
        self.provisioned_disk_kib = ev.whole(ad.get("DiskProvisioned"))
        self.requested_memory_mib = ev.whole(ad.get("RequestMemory"))
        self.requested_disk_kib = ev.whole(ad.get("RequestDisk"))
        matched = ad.get("JobCurrentStartDate") or 0
        started = self._started = max(ad.get("JobCurrentStartExecutingDate") or 0, matched) or None
        if not started:
            return
        self.in_scratch = (ad.get("TransferInFinished") or -1) >= matched
        self.host = str(ad.get("RemoteHost") or ad.get("LastRemoteHost") or "").rpartition("@")[2] or None
        self.contact_lost = self.phase is RUNNING and (ev.whole(ad.get("JobDisconnectedDate")) or -1) >= matched
        renewed, lease = ev.whole(ad.get("LastJobLeaseRenewal")), ev.whole(ad.get("JobLeaseDuration"))
        if self.contact_lost and renewed and lease:
            self.lease_ends = renewed + lease
        self.cpu_seconds = (ad.get("RemoteUserCpu") or 0) + (ad.get("RemoteSysCpu") or 0)
        self._note_memory(ev.whole(ad.get("MemoryUsage")) or _mib(ev.whole(ad.get("ResidentSetSize"))))
        self.peak_disk_kib = ev.whole(ad.get("DiskUsage_RAW"))
        if self.phase is not RUNNING and PHASES.get(ad.get("LastJobStatus", 0)) is RUNNING:
            self._stopped = ad.get("EnteredCurrentStatus")
        elif self.phase is not RUNNING and ev.whole(ad.get("LastRemoteWallClockTime")) is not None:
            self._stopped = started + ad["LastRemoteWallClockTime"]  # The job has changed state again since.


def _exited_before(hold: Hold, ad: Mapping[str, Any]) -> bool:
    """Tell whether the program ended by itself just before this hold.

    The exit status in an ad can also be that of an earlier run, or come from the signal with which HTCondor stopped
    the program.
    """
    if hold.code in OUTPUT_HOLDS:
        # Files are also sent at a checkpoint, and on request at an eviction. Before version 25, ToE shows the latter.
        ending, checkpoint = ad.get("ToE"), ad.get("SuccessCheckpointExitCode")
        evicted = isinstance(ending, Mapping) and ending.get("HowCode")
        return not evicted and (checkpoint is None or checkpoint != ad.get("ExitCode"))
    matched, completions = ad.get("JobCurrentStartDate") or 0, ad.get("NumJobCompletions") or 0
    held_while_idle = ad.get("JobStatus") == 5 and ad.get("LastJobStatus") == 1
    executed = (ad.get("JobCurrentStartExecutingDate") or 0) >= matched
    if not may_follow_exit(hold) or not completions or held_while_idle or not executed:
        return False
    # Either every run has completed, or the latest one is over and was not vacated.
    over = not ad.get("RemoteHost") and (ad.get("LastVacateTime") or 0) < matched
    return over or completions >= (ad.get("NumJobStarts") or 0)


def hold_at_removal(ad: Mapping[str, Any]) -> Hold | None:
    """Return the hold that a removed job was on, if it was on one."""
    if ad.get("JobStatus") != 3 or ad.get("LastJobStatus") != 5:
        return None
    # A removal moves the hold to LastHoldReason. After a restart of the schedd, HoldReason shows the cluster's own.
    shown, last = _hold(ad, "HoldReason"), _hold(ad, "LastHoldReason")
    return last if "LastHoldReasonCode" in ad and shown.code in (0, *NEW_JOB_HOLDS) else shown


def _hold(ad: Mapping[str, Any], attribute: str) -> Hold:
    code, subcode = (ev.whole(ad.get(attribute + part)) or 0 for part in ("Code", "SubCode"))
    return _read_hold(code, subcode, str(ad.get(attribute) or ""))


def _read_hold(code: int, subcode: int, reason: str) -> Hold:
    """A job that is held because its start barrier is closed counts as one that was submitted on hold."""
    closed = BARRIER_ATTRIBUTE in without_expression(reason)
    return Hold(HOLD_REASON_SUBMITTED_ON_HOLD, 0, reason) if closed else interpreted(Hold(code, subcode, reason))


def _mib(kib: int | None) -> int | None:
    return None if kib is None else (kib + 1023) // 1024


def _timestamp(when: str | float | None) -> float | None:
    """Convert a time to seconds. It is in this machine's zone unless it ends in Z, and in old logs it has no year."""
    if not isinstance(when, str):
        return when
    try:
        year, month, day = (when[:4], when[5:7], when[8:10]) if when[4] == "-" else ("2000", when[:2], when[3:5])
        at = when.index(":")
        fields = (
            int(year),
            int(month),
            int(day),
            *(int(when[start : start + 2]) for start in (at - 2, at + 1, at + 4)),
        )
        return calendar.timegm(fields) if when.endswith("Z") else time.mktime((*fields, 0, 0, -1))  # type: ignore[arg-type]
    except (ValueError, OverflowError, IndexError):
        return None


def fold(events: Iterable[ev.Event], summaries: dict[tuple[int, int], EventLogSummary]) -> list[EventLogSummary]:
    """Add events to the summaries of their jobs, which are keyed by cluster and proc.

    Ids repeat after a schedd is reset, so a second SUBMIT starts a new summary. The replaced summaries are returned.
    """
    displaced = []
    for number, cluster, proc, when, details in events:
        # A whole cluster's events have proc -1, and those that DAGMan makes up for a NOOP node have cluster 0.
        if number in _SUMMARIZED and proc >= 0 and cluster > 0:
            summary = summaries.get((cluster, proc))
            if summary is None or number == ev.SUBMIT:
                earlier, summary = summary, EventLogSummary(cluster, proc)
                summaries[cluster, proc] = summary
                if earlier is not None:
                    displaced.append(earlier)
                    summary.ambiguous = earlier.ambiguous or not earlier.ended
            summary.add(number, when, details)
    return displaced
