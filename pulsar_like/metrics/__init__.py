"""Prometheus metrics of an engine, which the setting `metrics` switches on. No trouble with them affects a job."""

import logging
from collections.abc import Callable

from ..htcondor import Census, ConfigurationError, Destination, Engine, Observer
from .exporter import exporter_for
from .recorder import Recorder
from .target import parse_target

__all__ = ["observe", "observer_for"]

log = logging.getLogger(__name__)


def observe(engine: Engine, manager: str, at_once: bool = True) -> None:
    """Export an engine's metrics under the label `manager`, if its destination has the setting `metrics`.

    Without `at_once`, nothing is opened or written until the engine is first used.
    """
    engine.observer = observer_for(engine.destination, manager, engine.census, at_once)


def observer_for(
    destination: Destination, manager: str, census: Callable[[], Census] | None = None, at_once: bool = True
) -> Observer | None:
    """Return an observer that exports what it is told and the gauges of `census`, or None if metrics are off."""
    try:
        target = parse_target(destination["metrics"])
    except ConfigurationError as error:
        log.warning("%s: %s. Jobs run without metrics.", destination.source or manager, error)
        return None
    return target and Recorder(exporter_for(target), manager, census, at_once)
