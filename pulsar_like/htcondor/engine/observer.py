"""The hook through which a host can count and time what an engine does."""

from __future__ import annotations

import functools
import logging
from typing import Any, Callable, Sequence, TypeVar

from ..core.attempt import Attempt
from ..core.errors import PulsarLikeError, StoreError
from ..core.retrying import Timer
from ..core.status import JobStatus
from ..ledger.base import Change, Ledger
from ..schedd.base import ScheddClient

log = logging.getLogger(__name__)
T = TypeVar("T")


class Observer:
    """Set an engine's `observer` to a subclass of this. Its methods are called from any thread, and must be quick."""

    def outcome(self, job_id: str, status: JobStatus) -> None:
        """This process has recorded a job's outcome."""

    def schedd_call(self, schedd: str, operation: str, seconds: float, error: PulsarLikeError | None) -> None:
        """A call to a schedd, such as "submit" or "query", has returned or failed."""

    def store_error(self, error: StoreError) -> None:
        """A read or a write of the ledger has failed. It may yet succeed when it is repeated."""

    def polled(self, seconds: float) -> None:
        """A call of `status` has returned."""


def notify(call: Callable[..., None], *arguments: Any) -> None:
    """Call one of an observer's methods. Its failure is logged, and affects no job."""
    try:
        call(*arguments)
    except Exception:
        log.exception("The observer failed")


class ObservedLedger(Ledger):
    """Passes every call on to a ledger, and tells `observer`, if there is one, of outcomes and errors."""

    def __init__(self, ledger: Ledger) -> None:
        self.observer: Observer | None = None
        self._ledger = ledger

    owner = property(lambda self: self._ledger.owner)
    patience = property(lambda self: self._ledger.patience)
    timer = property(lambda self: self._ledger.timer)

    def _observed(self, call: Callable[[Any], T], argument: Any) -> T:
        try:
            return call(argument)
        except StoreError as error:
            if self.observer:
                notify(self.observer.store_error, error)
            raise

    def read(self, job_ids: Sequence[str]) -> dict[str, Attempt]:
        return self._observed(self._ledger.read, job_ids)

    def write(self, changes: Sequence[Change]) -> bool:
        made = self._observed(self._ledger.write, changes)
        if self.observer:
            ended = [new for old, new in changes if new.status.final and new.status != old.status]
            if ended and not made:  # Some of them may have been made. A lone change was not.
                stored = self.read([new.job_id for new in ended]) if len(changes) > 1 else {}
                ended = [new for new in ended if stored.get(new.job_id) == new]
            for attempt in ended:
                notify(self.observer.outcome, attempt.job_id, attempt.status)
        return made


class ObservedClient:
    """Stands in for a schedd client, and tells an observer of each call."""

    def __init__(self, client: ScheddClient, schedd: str, observer: Observer, timer: Timer) -> None:
        self._client, self._schedd, self._observer, self._timer = client, schedd, observer, timer

    def __getattr__(self, operation: str) -> Any:
        return functools.partial(self._call, operation)

    def _call(self, operation: str, *arguments: Any, **options: Any) -> Any:
        began, error = self._timer.monotonic(), None
        try:
            return getattr(self._client, operation)(*arguments, **options)
        except PulsarLikeError as caught:
            error = caught
            raise
        finally:
            notify(self._observer.schedd_call, self._schedd, operation, self._timer.monotonic() - began, error)
