"""What a client's loop knows of one job that it follows. All of it changes under the loop's lock."""

import enum
import math
import threading
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

from ..stores import JobRecord
from .plan import Facts, Interest, Plan, is_sent


class Lane(enum.Enum):
    """A kind of work on a job. The lanes go on side by side, and each has one step under way at most."""

    READ = enum.auto()
    POLL = enum.auto()
    SEND = enum.auto()
    CALLBACK = enum.auto()


class View(NamedTuple):
    """What one round of the loop has found."""

    round: int
    facts: Facts
    plan: Plan
    #: Whether a step of sending was under way when the round began.
    sending: bool
    #: Whether the callback has yet to be given some outcome for the first time.
    callback_is_behind: bool

    @property
    def sent(self) -> bool:
        return not self.sending and is_sent(self.facts)


@dataclass(eq=False)
class FollowedJob:
    record: JobRecord
    interest: Interest = Interest.LOOK
    calls_back: bool = False
    view: View | None = None
    #: The first round that began after a caller last asked for the job.
    asked_in: int = 0
    waiters: "weakref.WeakSet[object]" = field(default_factory=weakref.WeakSet)
    busy: set[Lane] = field(default_factory=set)
    #: Why the last step of a lane failed, and when that lane may go on.
    errors: dict[Lane, Exception] = field(default_factory=dict)
    resume_at: dict[Lane, float] = field(default_factory=dict)
    #: What each lane's last step was planned from. A step that has changed nothing is not repeated at once.
    planned_from: dict[Lane, object] = field(default_factory=dict)
    send_failed: bool = False
    #: Whether a caller has been given the error of sending.
    error_reported: bool = False
    #: Until then, a full queue is waited out instead of being an error.
    expects_room_until: float = -math.inf
    #: Since when the schedd has not answered whether the job's start barriers are open.
    unanswered_since: float | None = None
    #: From then on it is read and polled, even if nobody needs its news.
    poll_at: float = -math.inf
    #: A new job that fits into one batch has this event, which is set after the launch, and dropped if that failed.
    launched: threading.Event | None = None
    #: Whether somebody waits for a view. Otherwise such a launch needs no round of its own.
    is_hurried: bool = False

    @property
    def current_view(self) -> View | None:
        return self.view if self.view and self.view.round >= self.asked_in else None

    @property
    def needs_news(self) -> bool:
        """Whether a caller, a callback or the rest of its sending depends on what its subjobs do."""
        return bool(self.waiters or self.calls_back or self.errors or (self.view and self.view.facts.job.has_work))

    def is_due(self, now: float) -> bool:
        """Say whether a full round has to read the job."""
        view = self.current_view
        return view is None or view.plan.sending is not None or self.needs_news or now >= self.poll_at

    @property
    def error(self) -> Exception | None:
        """The error to raise to whoever waits for the job."""
        return self.errors.get(Lane.READ) or self.errors.get(Lane.POLL) or self.errors.get(Lane.SEND)

    @property
    def has_unsent_work(self) -> bool:
        """Whether this client has undertaken to send the job, and has not been seen to finish that."""
        view = self.current_view
        if self.interest is not Interest.SEND:
            return False
        return view is None or view.facts.job.has_work or view.sending or view.plan.sending is not None
