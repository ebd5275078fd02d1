"""Runs the real code against FakeSchedd on seeded schedules of faults. See docs/performance.md.

world.py interleaves processes and makes their calls fail, schedule.py says what the pool does, and checks.py holds what
must stay true. Each kind of schedule has a file that says what its processes do.
"""

from .checks import Violation
from .clusters import ClustersSchedule
from .engine import EngineSchedule
from .files import FilesSchedule
from .jobs import JobsSchedule
from .scripts import ScriptsSchedule

__all__ = ["KINDS", "Violation", "kind_of", "run"]

KINDS = {
    "engine": EngineSchedule,
    "scripts": ScriptsSchedule,
    "clusters": ClustersSchedule,
    "jobs": JobsSchedule,
    "files": FilesSchedule,
}
#: The kinds take turns by seed, and the costly ones have fewer.
_TURNS = ["engine"] * 10 + ["scripts"] * 6 + ["clusters"] * 30 + ["jobs"] * 6 + ["files"]


def kind_of(seed):
    return _TURNS[seed % len(_TURNS)]


def run(seed, directory, kind=None):
    """Run one schedule in an empty directory, and return its World. A Violation carries the trace."""
    return KINDS[kind or kind_of(seed)](seed, str(directory)).run()
