"""Carries out the steps that plan.py decides on. Each is safe to repeat, and to run in several clients at once."""

import logging

from ..htcondor import AccessDenied, ScheddError, ScheddFull
from ..htcondor.core.log_once import LogOnce
from ..stores import NOBODY, Damaged, stages
from . import changes, recovery, sending, updates
from .callbacks import Callbacks
from .followed import FollowedJob, View
from .leases import replace_record
from .plan import Interest, Step
from .session import Session

log = logging.getLogger(__name__)

#: A schedd counts jobs that have left against their owner until its next count, every five minutes by default.
_RECOUNT_SECONDS = 600


def take_step(session: Session, callbacks: Callbacks | None, step: Step, view: View) -> None:
    """A write of the record is conditional on the revision in `view`, so it fails if there is anything new.

    RELEASE is not here, because the loop takes that step for many jobs at once.
    """
    store, record = session.store, view.facts.job.record
    match step:
        case Step.FINISH_CHANGE:
            changes.finish_change(store, record)
        case Step.RECOVER:
            recovery.recover_job(session, record)
        case Step.TAKE_OVER:
            sending.take_over(session, record)
        case Step.RETIRE:
            changes.retire(session, record)
        case Step.STOP_WAITING:
            updates.stop_waiting(session, record)
        case Step.REOPEN:
            sending.reopen_interrupted(session, record)
        case Step.SEND:
            sending.send(session, record, view.plan.room)
        case Step.OPEN_BARRIERS:
            sending.open_barriers(session, record)
        case Step.HAND_BACK:
            replace_record(store, record._replace(submitter=NOBODY))
        case Step.LISTEN:
            session.leases.acquire(record, "listener")
        case Step.DELIVER:
            assert callbacks
            callbacks.deliver(record, is_wanted=view.facts.interest >= Interest.RUN)
        case Step.STOP_LISTENING:
            replace_record(store, record._replace(listener=""))


def will_pass(session: Session, job: FollowedJob, step: Step, error: ScheddError, warned: LogOnce) -> bool:
    """Say whether a step that has failed is just to be tried again, without an error for whoever waits for the job."""
    if isinstance(error, ScheddFull):
        return _will_make_room(session, job, error, warned)
    if step is not Step.OPEN_BARRIERS or isinstance(error, AccessDenied):
        return False  # A launch has waited out the outage by itself.
    now, destination = session.timer.monotonic(), getattr(session.manager(job.record.manager), "destination", None)
    if job.unanswered_since is None:
        job.unanswered_since = now
    return destination is not None and now < job.unanswered_since + destination.patience


def _will_make_room(session: Session, job: FollowedJob, error: ScheddFull, warned: LogOnce) -> bool:
    """Say whether a full queue has subjobs of this store, or had them lately, so that room will come."""
    uids = [record.uid for record in session.store.jobs(damaged=Damaged())]
    now = session.timer.monotonic()
    if session.store.find(uids, stages.IN_FLIGHT, limit=1):
        job.expects_room_until = now + _RECOUNT_SECONDS
    if now < job.expects_room_until:
        warned.warning(f"The rest of {job.record.name} waits for room in the schedd's queue. {error}")
        return True
    return False
