"""One followed job: what its log and the schedd have said, and when the schedd should be asked again."""

from __future__ import annotations

import math

from ..core.attempt import Attempt
from ..core.destination import from_terms
from ..core.status import HELD, JobStatus
from ..eventlog.log_file import EventLog
from ..eventlog.summary import EventLogSummary
from ..policy.decisions import Evidence, doubt_grace
from ..policy.outcomes import is_idle_hold

# A fetch that failed may have moved gigabytes first, so it is not repeated with every question.
_REFETCH_INTERVALS = 6


class Watch:
    __slots__ = (
        *("attempt", "status", "log", "version", "review_at", "ask_at", "asked_at", "heard_at"),
        *("told", "told_count", "ad", "unknown_at", "idle_reason", "obstacle", "opened"),
    )

    def __init__(self, attempt: Attempt, log: EventLog | None) -> None:
        #: As in the ledger. `status` may have later resource figures, which are not worth a write.
        self.attempt = attempt
        self.status = attempt.status
        self.log = log
        #: The log's version at the last decision, and the time at which that decision expires.
        self.version = -1
        self.review_at = -math.inf
        self.ask_at = math.inf
        self.asked_at = self.heard_at = -math.inf
        #: The log's word, and how many events it had when we last looked.
        self.told: EventLogSummary | None = None
        self.told_count = 0
        #: The schedd's word, for as long as it is later than the log's and differs from it.
        self.ad: EventLogSummary | None = None
        self.unknown_at: float | None = None
        self.idle_reason: str | None = None
        self.obstacle: JobStatus | None = None
        #: The monitor sets this when this process has opened the job's start barrier itself.
        self.opened = False

    def read_log(self, now: float) -> bool:
        """Take in what the log now says of this job. False if there is no need to decide anew."""
        log, attempt = self.log, self.attempt
        if log is None:
            return False
        self.version = log.version
        told = None if log.error else log.summaries.get((attempt.cluster or 0, attempt.proc or 0))
        if told is not None and told.tag and told.tag != attempt.tag:
            told = None  # An older job with the same id.
        if told is self.told and (told is None or told.event_count == self.told_count):
            return log.suspect or told is None
        if told is not None:
            self.heard_at = min(now, log.modified) if self.heard_at == -math.inf else now
            self.told_count = told.event_count
            self.ad = self.unknown_at = self.idle_reason = None
        self.told = told
        return True

    def apply_ad(self, ad: EventLogSummary | None, asked_at: float) -> None:
        """Take in the schedd's answer to a question that was put at `asked_at`."""
        self.asked_at = asked_at
        told = self.told
        if told is not None and (told.ended or self.heard_at > asked_at):
            return
        self.unknown_at = asked_at if ad is None else None
        if ad is not None:
            agrees = told is not None and told.phase is ad.phase and (ad.phase is not HELD or _same_hold(told, ad))
            self.ad = None if agrees else ad
            if told is not None and agrees and not ad.untouched:
                told.untouched = False

    def evidence(self) -> Evidence:
        problem, log = "", self.log
        error = log is not None and log.error is not None and not isinstance(log.error, FileNotFoundError)
        if log is not None and self.told is None:
            state = "does not mention it" if log.error is None else "is missing"
            problem = f"its event log {log.path} " + (f"cannot be read ({log.error})" if error else state)
        summary = self.told if self.told is not None and self.told.ended else self.ad or self.told
        from_schedd = summary is not self.told
        return Evidence(summary, from_schedd, problem, error, self.unknown_at, self.idle_reason, self.obstacle)

    def log_answers(self) -> bool:
        """Tell whether the job's log exists, is undamaged and mentions the job."""
        return self.log is not None and not self.log.suspect and self.told is not None

    def waits_for_idle_reason(self) -> bool:
        summary = self.ad or self.told
        return self.idle_reason is None and summary is not None and is_idle_hold(summary.hold)

    def next_question(self, evidence: Evidence) -> float:
        """When the schedd is next needed."""
        attempt, destination = self.attempt, from_terms(self.attempt.terms)
        if attempt.status.final:
            return math.inf
        interval: float = destination["query_interval"]
        soon = self.asked_at + interval
        if self.obstacle and self.obstacle.failure:
            return self.asked_at + interval * _REFETCH_INTERVALS
        if self.log is None or self.ad is not None or self.waits_for_idle_reason():
            return soon
        if attempt.doubted_since is not None:
            return max(soon, attempt.doubted_since + doubt_grace(evidence, destination))
        if self.log.suspect:
            return soon
        if attempt.tag and self.told is not None and self.told.untouched and (self.told.hold or not self.opened):
            # Its submitter may have died between recording it and releasing it.
            return max(soon, self.heard_at + interval)
        return max(self.asked_at, self.heard_at) + float(destination["silence_interval"])


def _same_hold(one: EventLogSummary, other: EventLogSummary) -> bool:
    return (one.hold or ())[:2] == (other.hold or ())[:2]
