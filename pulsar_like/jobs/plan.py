"""Decides what a client does next for a job. It does no I/O: loop.py reads the facts and carries out the steps."""

import enum
from typing import NamedTuple

from ..htcondor import QUEUED
from ..stores import stages
from .leases import Lease
from .overview import Overview


class Interest(enum.IntEnum):
    """What a client has undertaken to do for a job."""

    #: It follows the job for the sake of its callback.
    LOOK = 0
    #: Somebody here wants the job to run, so the client sends what is left, and sends interrupted subjobs again.
    RUN = 1
    #: It has submitted or retried the job, and also finishes sending it before it closes.
    SEND = 2


class Step(enum.Enum):
    #: Copy the job's last change to its subjobs.
    FINISH_CHANGE = enum.auto()
    #: Adopt what a dead submitter has sent, and mark the rest as interrupted.
    RECOVER = enum.auto()
    #: Take the submitter's lease, and recover the subjobs that are in flight.
    TAKE_OVER = enum.auto()
    #: Take replaced and dropped attempts out of the queue.
    RETIRE = enum.auto()
    #: End the wait for the jobs before it.
    STOP_WAITING = enum.auto()
    #: Give interrupted subjobs their next attempt.
    REOPEN = enum.auto()
    #: Launch the unsent subjobs, with those whose submit was left half done.
    SEND = enum.auto()
    #: Have the schedd confirm that no start barrier was left closed.
    OPEN_BARRIERS = enum.auto()
    #: Give up the submitter's lease: for good, or until the wait is over.
    RELEASE = enum.auto()
    HAND_BACK = enum.auto()
    #: Take the listener's lease, call the callback, and give that lease up.
    LISTEN = enum.auto()
    DELIVER = enum.auto()
    STOP_LISTENING = enum.auto()


class Facts(NamedTuple):
    job: Overview
    interest: Interest
    submitter: Lease
    #: Whether this client's last step of sending failed, and may have left a submit half done.
    send_failed: bool = False
    #: Whether this client holds the lease, and a submit that was cut short may have left a start barrier closed.
    cut_short: bool = False
    #: This is None if the client does not call back for this job.
    listener: Lease | None = None
    #: How many subjobs have an outcome to deliver, and for how many of them the callback is to be called now.
    undelivered: int = 0
    due: int = 0


class Plan(NamedTuple):
    #: The next step of sending and of calling back. The two go on side by side.
    sending: Step | None
    callback: Step | None
    #: How many subjobs may be sent.
    room: int
    #: Whether the manager is to be asked about the subjobs in flight.
    poll: bool
    #: Whether the client has no reason to look at the job again.
    done: bool


def plan(facts: Facts) -> Plan:
    job = facts.job
    in_flight = job.count(stages.IN_FLIGHT)
    room = min(job.count(stages.UNSENT), (job.record.max_in_flight or job.record.size + in_flight) - in_flight)
    at_rest = not in_flight and not job.has_work
    sending, callback = _sending(facts, room), _callback(facts, at_rest)
    will_be_sent = job.has_work and (facts.interest >= Interest.RUN or facts.submitter is not Lease.UNNEEDED)
    awaits_listener = facts.listener not in (None, Lease.UNNEEDED) and facts.undelivered > 0
    done = not (sending or callback or in_flight or will_be_sent or awaits_listener or not is_sent(facts))
    return Plan(sending, callback, room, in_flight > 0, done)


def _sending(facts: Facts, room: int) -> Step | None:
    job, lease = facts.job, facts.submitter
    if job.record.changing:
        return Step.FINISH_CHANGE
    if lease is Lease.THEIRS or (lease is Lease.UNNEEDED and not job.has_work):
        return None
    if facts.interest is Interest.LOOK:
        return Step.RECOVER if lease is Lease.FREE and not (job.waiting or job.record.detached) else None
    if job.count(stages.OUTGOING):
        return Step.RETIRE
    if job.waiting:
        if not (job.upstream.unfinished or job.upstream.obstacle):
            return Step.STOP_WAITING
        return Step.HAND_BACK if lease is Lease.OURS else None
    if lease is not Lease.OURS or facts.send_failed:
        return Step.TAKE_OVER
    if job.record.interrupted or job.count(stages.ANY_INTERRUPTED):
        return Step.REOPEN
    if facts.cut_short and not (job.has_work and job.count([QUEUED])):  # One schedd's outage must not stop the sending.
        return Step.OPEN_BARRIERS
    if job.has_work:
        return Step.SEND if room > 0 else None
    return Step.RELEASE


def _callback(facts: Facts, at_rest: bool) -> Step | None:
    if facts.listener in (None, Lease.THEIRS):
        return None
    is_over = not facts.undelivered and (at_rest or _is_abandoned(facts))
    if facts.listener is Lease.OURS:
        if facts.due:
            return Step.DELIVER
        return Step.STOP_LISTENING if is_over else None
    return None if is_over and facts.listener is Lease.UNNEEDED else Step.LISTEN


def _is_abandoned(facts: Facts) -> bool:
    """Say whether all that is left of a job was interrupted, and nobody has asked for it since."""
    nobody_sends = facts.interest is Interest.LOOK and facts.submitter is Lease.UNNEEDED
    return nobody_sends and not facts.job.count(stages.IN_FLIGHT)


def is_sent(facts: Facts) -> bool:
    """Say whether all that can be sent before the wait is over has passed its start barrier."""
    job = facts.job
    if facts.interest is Interest.LOOK:
        return True
    if job.record.changing or job.count(stages.OUTGOING):
        return False
    return job.waiting or not (job.has_work or facts.send_failed or facts.cut_short or facts.submitter is Lease.FREE)
