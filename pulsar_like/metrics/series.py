"""Defines the metrics, and turns their figures into prometheus_client's families."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

#: Maps the name of a sample, followed by the values of its labels, to its value. All of them add up across processes.
Figures = dict[tuple[str, ...], float]

_BUCKETS = (0.001, 0.01, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0, math.inf)


class Series(NamedTuple):
    name: str
    kind: str
    #: These follow the label `manager`, which every metric has.
    labels: tuple[str, ...]
    help: str

    def figures(self, value: float, *labels: str) -> Figures:
        """Return what one count, level or observation adds."""
        if self.kind != "histogram":
            name = f"{self.name}_total" if self.kind == "counter" else self.name
            return {(name, *labels): value}
        buckets = {(f"{self.name}_bucket", *labels, _bound(bound)): float(value <= bound) for bound in _BUCKETS}
        return {**buckets, (f"{self.name}_count", *labels): 1, (f"{self.name}_sum", *labels): value}


def _bound(bound: float) -> str:
    return "+Inf" if bound == math.inf else str(bound)


JOBS = Series("jobs", "gauge", ("state",), "Jobs that have not ended.")
PENDING_REMOVALS = Series("pending_removals", "gauge", (), "Ended jobs that may still be in a schedd's queue.")
OUTCOMES = Series("outcomes", "counter", ("state", "failure"), "Jobs that have ended.")
SCHEDD_ERRORS = Series("schedd_errors", "counter", ("schedd",), "Calls to a schedd that failed.")
STORE_ERRORS = Series("store_errors", "counter", (), "Reads and writes of job records that failed.")
SUBMIT_SECONDS = Series("submit_seconds", "histogram", ("schedd",), "The time of a submit call to a schedd.")
POLL_SECONDS = Series("poll_seconds", "histogram", (), "The time of a look at jobs' statuses.")
_ALL = (JOBS, PENDING_REMOVALS, OUTCOMES, SCHEDD_ERRORS, STORE_ERRORS, SUBMIT_SECONDS, POLL_SECONDS)


def add(total: Figures, more: Mapping[tuple[str, ...], float]) -> Figures:
    """Add `more` to `total`, and return `total`."""
    for key, value in more.items():
        total[key] = total.get(key, 0) + value
    return total


def families(figures: Figures) -> Iterator[Any]:
    from prometheus_client import Metric

    for series in _ALL:
        family = Metric(f"pulsar_like_{series.name}", series.help, series.kind)
        for (name, *labels), value in figures.items():
            if series.name in (name, name.rpartition("_")[0]):
                names = ("manager", *series.labels, "le")
                family.add_sample(f"pulsar_like_{name}", dict(zip(names, labels, strict=False)), value)
        yield family
