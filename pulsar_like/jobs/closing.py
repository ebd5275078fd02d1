"""Brings a client's work to an end: when it is closed, or when its script ends without closing it."""

import atexit
import contextlib
import logging
import threading
import weakref

from ..htcondor import PulsarLikeError
from . import reports
from .followed import FollowedJob, Lane
from .loop import Loop

log = logging.getLogger(__name__)

_KEEPER_SECONDS = 0.1
#: A batch that is on its way to a pool when its client closes gets this long to pass its start barrier.
_LAST_BATCH_SECONDS = 5.0
_open: "weakref.WeakKeyDictionary[Loop, threading.Thread | None]" = weakref.WeakKeyDictionary()


def close_at_exit(loop: Loop) -> None:
    _open[loop] = None


def keep_process_until_sent(loop: Loop) -> None:
    """Start a thread for which Python waits at the end of a script, and which ends once the jobs are sent."""

    def keep() -> None:
        while not loop.session.closed.wait(_KEEPER_SECONDS):
            with loop.changed:
                if not _is_sending(loop):
                    _open[loop] = None
                    return

    with loop.changed:
        if _open.get(loop) is None and loop.session.timer.threads:
            thread = threading.Thread(target=keep, name="pulsar_like keeper", daemon=False)
            thread.start()
            _open[loop] = thread


def _is_sending(loop: Loop) -> bool:
    """Say whether there is any point in waiting longer for the jobs to be sent, or for local later ones to end."""

    def is_stuck(job: FollowedJob) -> bool:
        view = job.current_view
        return bool(loop.error_of(job) or (view and view.facts.job.blocked and not view.plan.sending))

    def has_to_end(job: FollowedJob) -> bool:
        uid = job.record.uid
        return uid in loop.carried_on and uid in loop.runs_here and bool(job.view and job.view.plan.poll)

    newest_first = reversed(loop.jobs.values())
    return any((job.has_unsent_work or has_to_end(job)) and not is_stuck(job) for job in newest_first)


def _is_delivering(loop: Loop) -> bool:
    if not loop.callbacks or loop.callbacks.thread is threading.current_thread():
        return False
    jobs = (job for job in loop.jobs.values() if job.calls_back and not job.errors.keys() & {Lane.READ, Lane.CALLBACK})
    return any(not job.current_view or job.current_view.callback_is_behind for job in jobs)


def close(loop: Loop, send: bool, deliver: bool) -> None:
    """Stop, after waiting until our jobs are sent and their outcomes so far are delivered, if asked to."""
    session = loop.session
    if session.inherited or session.closed.is_set():
        return
    with contextlib.ExitStack() as closing:
        closing.callback(session.store.close)
        closing.callback(session.leases.release_all)
        closing.callback(_join, loop)
        closing.callback(session.shut_down_managers)
        closing.callback(_await_last_batches, loop)
        closing.callback(loop.wake_all)
        closing.callback(session.closed.set)
        _wait(loop, send, deliver=False)
        if deliver and loop.callbacks:
            jobs = [job for job in list(loop.jobs.values()) if job.calls_back]
            for job in jobs:
                with contextlib.suppress(PulsarLikeError):
                    reports.refresh(session, job.record)
            with loop.changed:
                for job in jobs:
                    job.asked_in = loop.look_again([job])
            _wait(loop, send, deliver=True)
        for job in _left_unsent(loop) if send else ():
            if Lane.SEND in job.errors:
                raise job.errors[Lane.SEND]
            _warn_of_unsent(loop, job)


def _wait(loop: Loop, send: bool, deliver: bool) -> None:
    # A callback can submit or retry, so the two waits are one.
    with loop.changed:
        for job in loop.jobs.values():
            loop.hurry(job)
        while (send and _is_sending(loop)) or (deliver and _is_delivering(loop)):
            loop.wait_for_news()


def _await_last_batches(loop: Loop) -> None:
    def are_sent() -> bool:
        return not any(Lane.SEND in job.busy for uid, job in loop.jobs.items() if uid not in loop.runs_here)

    with loop.changed:
        loop.changed.wait_for(are_sent, _LAST_BATCH_SECONDS if loop.session.timer.threads else 0)


def _join(loop: Loop) -> None:
    if keeper := _open.pop(loop, None):
        keeper.join()
    loop.join()


def _left_unsent(loop: Loop) -> list[FollowedJob]:
    with loop.changed:
        return [job for job in loop.jobs.values() if job.has_unsent_work and not job.error_reported]


def _warn_of_unsent(loop: Loop, job: FollowedJob) -> None:
    with loop.changed:
        is_waiting = job.view and job.view.facts.job.waiting
        why = loop.error_of(job) or (job.view.facts.job.upstream.message if job.view and is_waiting else "")
    log.warning(
        "Not all of the job %r was submitted. It is on record, and waiting for it goes on. %s", job.record.name, why
    )


@atexit.register
def _close_all() -> None:
    """Close the clients that a script has left open. Python has waited for their senders and local jobs by now."""
    for loop in list(_open):
        if not loop.session.inherited and not loop.session.closed.is_set():
            for job in _left_unsent(loop):
                _warn_of_unsent(loop, job)
            try:
                close(loop, send=False, deliver=True)
            except PulsarLikeError as error:
                log.warning("A client that was left open could not be closed: %s", error)
