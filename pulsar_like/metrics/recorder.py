"""Turns what an engine tells its observer into figures."""

from collections.abc import Callable

from .. import htcondor
from ..htcondor import Census, JobStatus, Observer, PulsarLikeError, ScheddError, StoreError
from . import series
from .exporter import Exporter
from .series import Figures, Series, add

_STATES = (htcondor.SUBMITTING, htcondor.QUEUED, htcondor.RUNNING, htcondor.HELD)
_FAILURES = [getattr(htcondor, name) for name in htcondor.__all__ if name.startswith("FAILURE_")]
_OUTCOMES = ((htcondor.COMPLETE, ""), (htcondor.CANCELLED, ""), *((htcondor.FAILED, one) for one in _FAILURES))


class Recorder(Observer):
    def __init__(self, exporter: Exporter, manager: str, census: Callable[[], Census] | None, at_once: bool) -> None:
        self._exporter, self._manager, self._census = exporter, manager, census
        exporter.gauges.add(self)
        # Prometheus sees no increase in a counter that first appears as 1.
        zeros = series.STORE_ERRORS.figures(0, manager)
        for outcome in _OUTCOMES:
            add(zeros, series.OUTCOMES.figures(0, manager, *outcome))
        exporter.count(zeros, start=at_once)

    def _count(self, metric: Series, value: float, *labels: str) -> None:
        self._exporter.count(metric.figures(value, self._manager, *labels))

    def outcome(self, job_id: str, status: JobStatus) -> None:
        if not status.interrupted:  # Such a job never ran, and is sent again.
            self._count(series.OUTCOMES, 1, status.state, status.failure or "")

    def schedd_call(self, schedd: str, operation: str, seconds: float, error: PulsarLikeError | None) -> None:
        # A refusal of one job's description is that job's outcome, and says nothing of the schedd.
        self._count(series.SCHEDD_ERRORS, isinstance(error, ScheddError), schedd)
        if operation == "submit":
            self._count(series.SUBMIT_SECONDS, seconds, schedd)

    def store_error(self, error: StoreError) -> None:
        self._count(series.STORE_ERRORS, 1)

    def polled(self, seconds: float) -> None:
        self._count(series.POLL_SECONDS, seconds)

    def levels(self) -> Figures:
        """Return the present values of the gauges."""
        if self._census is None:
            return {}
        census = self._census()
        figures = series.PENDING_REMOVALS.figures(census.pending_removals, self._manager)
        for state in dict.fromkeys((*_STATES, *census.jobs)):
            add(figures, series.JOBS.figures(census.jobs.get(state, 0), self._manager, state))
        return figures
