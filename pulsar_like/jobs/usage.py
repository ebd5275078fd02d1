"""Compares what a job's subjobs requested with what they used, and suggests what to request. It is pure."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..htcondor import COMPLETE, FAILURE_DISK, FAILURE_MEMORY, FAILURE_WALLTIME, JobStatus
from .results import Report, Result

# HTCondor logs times in whole seconds, so their ratio says little about a shorter run.
_SHORTEST_RUN_FOR_CPUS = 5
_RESOURCES = ("cpus", "memory_mib", "disk_mib", "walltime_seconds")


class ResourceUsage(NamedTuple):
    """One resource over all the subjobs that have a figure for it. None is "not known", or "not requested"."""

    #: The largest request of any subjob.
    requested: int | None
    median: float | None
    peak: float | None
    #: The index of the subjob that used the most.
    peak_index: int | None
    #: How many subjobs have a figure, and how many were stopped at their limit and so need more than they used.
    measured: int
    at_limit: int
    suggested: int | None


class UsageReport(NamedTuple):
    """What a job requested and used. Read it by field name: later releases may add fields."""

    name: str
    cpus: ResourceUsage
    memory_mib: ResourceUsage
    walltime_seconds: ResourceUsage
    subjobs: list[Result]
    disk_mib: ResourceUsage

    def as_dict(self) -> dict[str, Any]:
        """Return the report as JSON data."""
        resources = {key: getattr(self, key)._asdict() for key in _RESOURCES}
        suggested = {key: resource["suggested"] for key, resource in resources.items()}
        return {"name": self.name, **resources, "suggested": suggested, "subjobs": [s.as_dict() for s in self.subjobs]}

    def __repr__(self) -> str:
        lines = (f"{key}: {getattr(self, key)}" for key in _RESOURCES)
        return "\n".join((f"Usage of {self.name!r}", *lines))


def cpus_used(subjob: Result | JobStatus) -> float | None:
    """Return how many CPUs a subjob kept busy on average."""
    cpu, wall = subjob.usage.cpu_seconds, subjob.usage.wall_seconds
    return None if cpu is None or wall is None or wall < _SHORTEST_RUN_FOR_CPUS else round(cpu / wall, 2)


def _rounded_up(amount: float, steps: Sequence[int]) -> int:
    """Round up to a multiple of the largest step that is at most a quarter of the amount, or of the first step."""
    step = max(step for step in steps if step <= amount / 4 or step == steps[0])
    return max(1, math.ceil(amount / step)) * step


def _resource(
    subjobs: list[Result],
    field: str,
    used: Callable[[Result | JobStatus], float | None],
    failure: str | None,
    suggest: Callable[[float], int],
) -> ResourceUsage:
    figures = {}
    for subjob in subjobs:  # An attempt that was stopped at its limit may have used more than the one that ended well.
        if known := [figure for figure in (used(subjob), *map(used, subjob.earlier)) if figure is not None]:
            figures[subjob.index] = max(known)
    at_limit = [subjob for subjob in subjobs if failure and subjob.failure == failure]
    peak_index = max(figures, key=figures.__getitem__, default=None)
    # A subjob that failed early, or is still running, may need much more than it has used.
    has_basis = at_limit or any(subjob.state == COMPLETE and subjob.index in figures for subjob in subjobs)
    needs = [*figures.values(), *(2 * (getattr(s.requested, field) or figures.get(s.index, 0)) for s in at_limit)]
    return ResourceUsage(
        requested=max(filter(None, (getattr(subjob.requested, field) for subjob in subjobs)), default=None),
        median=statistics.median(figures.values()) if figures else None,
        peak=None if peak_index is None else figures[peak_index],
        peak_index=peak_index,
        measured=len(figures),
        at_limit=len(at_limit),
        suggested=suggest(max(needs)) if has_basis and (figures or max(needs)) else None,
    )


def usage_of(report: Report) -> UsageReport:
    """Suggest the peak and a margin: a fifth for sizes, and half for time. A limit that was hit counts twice."""
    subjobs = report.subjobs
    return UsageReport(
        report.name,
        _resource(subjobs, "cpus", cpus_used, None, lambda peak: max(1, math.ceil(peak - 0.25))),
        _resource(
            subjobs,
            "memory_mib",
            lambda subjob: subjob.usage.peak_memory_mib or None,  # HTCondor logs 0 if it has not measured yet.
            FAILURE_MEMORY,
            lambda peak: _rounded_up(peak * 1.2, (128, 256, 512, 1024)),
        ),
        _resource(
            subjobs,
            "walltime_seconds",
            lambda subjob: subjob.usage.wall_seconds,
            FAILURE_WALLTIME,
            lambda peak: _rounded_up(peak * 1.5, (300, 900, 3600)),
        ),
        subjobs,
        _resource(
            subjobs,
            "disk_mib",
            lambda subjob: subjob.usage.peak_disk_mib,
            FAILURE_DISK,
            lambda peak: _rounded_up(peak * 1.2, (128, 256, 512, 1024)),
        ),
    )
