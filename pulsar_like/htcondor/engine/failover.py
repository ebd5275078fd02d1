"""Moves a batch on to another schedd when its own fails to take it, where a destination has several."""

from __future__ import annotations

import contextlib
import logging
from typing import Sequence

from ..core.destination import ScheddRoute
from ..core.errors import ScheddError, ScheddFull
from ..core.retrying import Backoff
from .schedds import Schedds

log = logging.getLogger(__name__)


class Failover:
    """Keeps count of one batch's failures. It gives up when no schedd has taken any of it for `patience` seconds."""

    def __init__(self, schedds: Schedds, routes: Sequence[ScheddRoute], patience: float) -> None:
        self._schedds, self._routes, self._patience = schedds, routes, patience
        self._backoff = Backoff(patience, schedds.stopping, schedds.timer)
        self._failures_in_a_row = 0

    def note_success(self) -> None:
        self._backoff.renew()
        self._failures_in_a_row = 0

    def pause(self, error: Exception) -> None:
        """Wait before the next try, or raise `error` if it is time to give up."""
        if not self._backoff.pause():
            raise error from None

    def move_on(self, failed: ScheddRoute, error: Exception, job_ids: Sequence[str]) -> None:
        """Rest a schedd that has not taken these jobs. Return when another is worth trying, or raise `error`."""
        self._failures_in_a_row += 1
        another = self._schedds.placement.pass_over(self._routes, failed)
        if not job_ids:
            return
        # Once all have been tried, every try costs patience. One schedd's rest can be over when the next has timed out.
        if another and self._failures_in_a_row < len(self._routes):
            log.warning("%s will go to another schedd. %s", self._schedds.about(failed, job_ids), error)
            return
        if isinstance(error, ScheddFull) and self._patience:
            with contextlib.suppress(ScheddError):
                self._backoff.renew_while(self._schedds.submit_once(failed).is_draining())
        self.pause(error)
