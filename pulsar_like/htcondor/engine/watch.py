"""The state of one followed job: what its log and the schedd have said, and when to ask the schedd again."""

from __future__ import annotations

import math

from ..core.attempt import Attempt
from ..core.holds import is_idle_hold
from ..core.status import FAILED, FAILURE_UNKNOWN, HELD, RUNNING, JobStatus
from ..eventlog.log_file import EventLog
from ..eventlog.summary import EventLogSummary
from ..policy.decisions import CAUSE_GRACE, Evidence, doubt_grace
from .questions import Answer

# A fetch that failed may have moved gigabytes first, so it is repeated only after this many query intervals.
_REFETCH_INTERVALS = 6
# A hold shows in the ad a moment after it shows in the log, so that question is repeated after this many seconds.
_EXIT_INTERVAL = 1.0
#: A watch has this `version` while it has to read its log before the next decision.
UNREAD = -1
#: All watches share this object, whereas each evaluation of `-math.inf` makes a new one.
LONG_AGO = -math.inf


class Watch:
    __slots__ = (
        *("attempt", "status", "log", "version", "review_at", "ask_at", "asked_at", "last_event_at", "exit_wanted_at"),
        *("log_summary", "event_count", "ad_summary", "unknown_at", "idle_reason", "obstacle", "opened"),
        *("overtaken_by", "events_since_question", "fetch_began", "answer", "asked_revision"),
        *("unanswered_since", "given_up"),
    )

    def __init__(self, attempt: Attempt, log: EventLog | None) -> None:
        #: The attempt is as the ledger has it. `status` may have later usage figures, which are not worth a write.
        self.attempt = attempt
        self.status = attempt.status
        self.log = log
        #: These are the log's version at the last decision, and the time at which that decision expires.
        self.version = UNREAD
        self.review_at = LONG_AGO
        #: These say when the schedd is to be asked next, when it was last asked, and when the log last had an event.
        self.ask_at = math.inf
        self.asked_at = self.last_event_at = LONG_AGO
        #: When this process found that it needs the schedd to learn how the program ended.
        self.exit_wanted_at = LONG_AGO
        #: These are the job's summary in the log, and how many events it had when the log was last read.
        self.log_summary: EventLogSummary | None = None
        self.event_count = 0
        #: The summary of the job's ad is kept for as long as it is later than the log's and differs from it.
        self.ad_summary: EventLogSummary | None = None
        #: The revision with which another monitor has changed the job's state since we last asked the schedd, or 0.
        self.overtaken_by = 0
        #: The log has had an event since the schedd was last asked, so the answer may be older than the log.
        self.events_since_question = False
        #: The schedd's answer, until the log has been read again, and the attempt's revision before that question.
        self.answer: Answer | None = None
        self.asked_revision = 0
        #: When the job was first missed in a history that was cut short, and its outcome once that has lasted.
        self.unanswered_since: float | None = None
        self.given_up: JobStatus | None = None
        self.unknown_at: float | None = None
        self.idle_reason: str | None = None
        self.obstacle: JobStatus | None = None
        #: When this process began the round in which it fetched the output of the spooled job, or 0.
        self.fetch_began = 0.0
        #: This process has opened the job's start barrier itself, or has heard from the schedd that it is not closed.
        self.opened = False

    def read_log(self, now: float) -> bool:
        """Take in what the log now says about this job. Return whether a new decision is needed."""
        log, attempt = self.log, self.attempt
        if log is None:
            return False
        self.version = log.version
        summary = None if log.error else log.summary(attempt.cluster or 0, attempt.proc or 0)
        if summary is not None and (summary.ambiguous or summary.tag not in (None, attempt.tag)):
            summary = None  # This is an older job with the same id.
        if summary is self.log_summary and (summary is None or summary.event_count == self.event_count):
            return log.suspect or summary is None
        if summary is not None:
            self.last_event_at = min(now, log.modified) if self.last_event_at == LONG_AGO else now
            self.event_count, self.events_since_question = summary.event_count, True
            self.ad_summary = self.unknown_at = self.idle_reason = None
            self.exit_wanted_at = now if summary.exit_unknown else LONG_AGO
        self.log_summary = summary
        return True

    def overtake(self, revision: int) -> None:
        """Note that another monitor has changed the job's state. What it saw may be later than what this one has."""
        self.overtaken_by, self.version = revision, UNREAD

    def begin_question(self) -> Attempt:
        """Note that the schedd is about to be asked, and return the attempt to ask about."""
        self.events_since_question, self.asked_revision = False, self.attempt.revision
        return self.attempt

    def take_answer(self, answer: Answer) -> None:
        """Take in the schedd's answer. The log has to be read first, since it may have later news."""
        self.answer, self.asked_at, self.review_at = None, answer.asked_at, LONG_AGO
        if answer.history_problem:  # That is not the same as "no such job".
            self.unanswered_since = self.attempt.doubted_since or self.unanswered_since or answer.asked_at
            if answer.asked_at >= self.unanswered_since + self.attempt.policy.forgotten_job_grace:
                message = "The job's outcome cannot be learned: it has left the queue, and no log tells how."
                self.given_up = JobStatus(FAILED, FAILURE_UNKNOWN, message=f"{message} {answer.history_problem}")
            return
        self.unanswered_since = self.given_up = None
        self.obstacle, self.idle_reason = answer.obstacle, answer.idle_reason or self.idle_reason
        if answer.fetched:
            self.fetch_began = answer.asked_at
        self._apply_ad(answer.summary)

    def _apply_ad(self, ad: EventLogSummary | None) -> None:
        """Weigh the summary of the job's ad against its log. None means "no such job"."""
        logged, asked_at = self.log_summary, self.asked_at
        if logged is not None and self.events_since_question:
            return
        if logged is not None and logged.exit_unknown:
            if ad is None or ad.phase is not RUNNING:
                logged.complete_from(ad)
            elif asked_at < self.exit_wanted_at + CAUSE_GRACE:
                return  # The schedd has not yet taken in the hold.
        if logged is not None and logged.ended:
            return
        self.unknown_at = asked_at if ad is None else None
        if ad is not None:
            agrees = logged is not None and _agree(logged, ad)
            self.ad_summary = None if agrees else ad
            if self.asked_revision >= self.overtaken_by:
                self.overtaken_by = 0
            if logged is not None and agrees and not ad.untouched:
                self.opened = True
                if logged.hold:
                    logged.untouched = False

    def evidence(self) -> Evidence:
        problem, log, logged = "", self.log, self.log_summary
        error = log is not None and log.error is not None and not isinstance(log.error, FileNotFoundError)
        if log is not None and logged is None:
            state = "does not mention it" if log.error is None else "is missing"
            problem = f"its event log {log.path} " + (f"cannot be read ({log.error})" if error else state)
        summary = logged if logged is not None and logged.ended else self.ad_summary or logged
        if self.overtaken_by and summary is self.ad_summary and summary is not None and not summary.ended:
            summary = None  # The ledger may have a later state than this ad, and keeps it until the next answer.
        until = self.exit_wanted_at + CAUSE_GRACE if summary is not None and summary.exit_unknown else LONG_AGO
        from_schedd = summary is not logged
        answers = self.unknown_at, self.idle_reason, self.obstacle
        return Evidence(summary, from_schedd, problem, error, *answers, until, self.given_up, self.asked_at)

    def log_answers(self) -> bool:
        """Tell whether the job's log exists, is undamaged and mentions the job."""
        return self.log is not None and not self.log.suspect and self.log_summary is not None

    def needs_exit_status(self) -> bool:
        """Tell whether the job's full ad is needed, because its log shows a hold that may hide how it ended."""
        return self.log_summary is not None and self.log_summary.exit_unknown

    def waits_for_idle_reason(self) -> bool:
        summary = self.ad_summary or self.log_summary
        return self.idle_reason is None and summary is not None and is_idle_hold(summary.hold)

    def silent_at(self) -> float:
        """Return the time at which the job has been without news for `silence_interval`."""
        return max(self.asked_at, self.last_event_at) + self.attempt.policy.silence_interval

    def doubts_only_barrier(self) -> bool:
        """Tell whether all is well by the job's log, but that nothing shows whether its start barrier is open."""
        logged = self.log_summary
        if self.opened or logged is None or not logged.untouched or logged.hold or not self.attempt.tag:
            return False
        return self.log_answers() and self.ad_summary is None and self.attempt.doubted_since is None

    def next_question(self, evidence: Evidence) -> float:
        """Return the time at which the schedd should next be asked about this job."""
        attempt, policy, logged = self.attempt, self.attempt.policy, self.log_summary
        if attempt.status.final:
            return math.inf
        interval = policy.query_interval
        soon = self.asked_at + interval
        if self.obstacle and self.obstacle.failure:
            return self.asked_at + interval * _REFETCH_INTERVALS
        if self.asked_at < evidence.exit_wanted_until:
            return self.asked_at + min(interval, _EXIT_INTERVAL)
        if self.log is None or self.ad_summary is not None or self.waits_for_idle_reason() or self.needs_exit_status():
            return soon
        if attempt.doubted_since is not None:
            return max(soon, attempt.doubted_since + doubt_grace(evidence, policy))
        if self.log.suspect or (logged is not None and logged.contact_lost):
            return soon
        if attempt.tag and logged is not None and logged.untouched and (logged.hold or not self.opened):
            # The job's submitter may have died between recording its id and opening its start barrier.
            return max(soon, self.last_event_at + interval)
        return self.silent_at()


def _agree(logged: EventLogSummary, ad: EventLogSummary) -> bool:
    """Tell whether two summaries show the same phase and, for a held job, the same hold."""
    if ad.contact_lost:  # Only the ad says for how long HTCondor waits.
        return False
    if logged.phase is ad.phase is HELD and logged.hold and ad.hold:
        return (logged.hold.code, logged.hold.subcode) == (ad.hold.code, ad.hold.subcode)
    return logged.phase is ad.phase
