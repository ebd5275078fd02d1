"""Hands each outcome to a callback at least once: again after an exception or a crash, until the call has returned."""

import logging
import threading
from collections.abc import Callable
from typing import NamedTuple

from ..stores import JobRecord, Subjob, stages
from .changes import rewrite
from .describing import RowDescriber
from .results import Result
from .session import Session

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0


class _Failure(NamedTuple):
    """When a callback that raised is called again, and the pause before that."""

    retry_at: float
    pause: float


def stages_to_deliver(is_wanted: bool) -> list[str]:
    """An interruption is no outcome of a job that this client is about to send again."""
    return [stage for stage in stages.STATE_OF if not (is_wanted and stage in stages.ANY_INTERRUPTED)]


class Callbacks:
    def __init__(self, session: Session, callback: Callable[[Result], object]) -> None:
        self._session, self._callback = session, callback
        #: By the job's uid and the subjob's id, the calls that have raised.
        self._failures: dict[str, dict[str, _Failure]] = {}
        #: The thread on which the callback is running, if it is.
        self.thread: threading.Thread | None = None

    def failed(self, uid: str) -> int:
        """Return for how many of a job's subjobs the last call has raised."""
        return len(self._failures.get(uid, ()))

    def postponed(self, uid: str) -> int:
        """Return how many of those are not to be called for again yet."""
        now = self._session.timer.monotonic()
        return sum(failure.retry_at > now for failure in list(self._failures.get(uid, {}).values()))

    def deliver(self, record: JobRecord, is_wanted: bool) -> None:
        """Call back once for each subjob whose outcome is due."""
        session, describer = self._session, RowDescriber(record)
        before, failures = self._failures.get(record.uid, {}), dict[str, _Failure]()
        for entry in session.store.each(record.uid, stages_to_deliver(is_wanted), undelivered=True):
            failure = before.get(entry.id)
            if failure and failure.retry_at > session.timer.monotonic():
                failures[entry.id] = failure
                continue
            for subjob in session.store.subjobs(record.uid, [entry.position]):
                if session.closed.is_set():
                    return
                if subjob.undelivered and not self._call(subjob, describer):
                    pause = min(2 * failure.pause, _LONGEST_PAUSE) if failure else _FIRST_PAUSE
                    failures[subjob.id] = _Failure(session.timer.monotonic() + pause, pause)
        self._failures[record.uid] = failures
        if not failures:
            del self._failures[record.uid]

    def _call(self, subjob: Subjob, describer: RowDescriber) -> bool:
        """Deliver a subjob's oldest outcome that is owed, and return False if the callback has raised."""
        attempt = subjob.attempt()
        status = (*attempt.earlier, attempt.status)[stages.delivered(attempt)]
        result = describer.result(subjob, status)
        self.thread = threading.current_thread()
        try:
            # The callback does not get an interrupted attempt if the subjob has been sent again since.
            if status is attempt.status or not status.interrupted:
                self._callback(result)
        except BaseException:
            log.exception("The callback failed on subjob %d of %s, and will be called again", result.index, result.job)
            return False
        finally:
            self.thread = None

        def mark(stored: Subjob) -> Subjob:  # The callback may have retried the subjob, which then has another id.
            now = stored.attempt()
            # An attempt that was cancelled before it was sent gives its number to the next one.
            if stages.delivered(now) >= status.attempt or status not in (*now.earlier, now.status):
                return stored
            return stored.with_attempt(now._replace(notes={**(now.notes or {}), "delivered": status.attempt}))

        rewrite(self._session.store, [subjob.key], mark)
        return True
