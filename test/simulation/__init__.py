"""Runs the real Engine against FakeSchedd on seeded schedules of faults. See docs/performance.md.

world.py interleaves processes and makes their calls fail, schedule.py says what the processes and the pool do, and
checks.py holds what must stay true.
"""

from .checks import Violation
from .schedule import run

__all__ = ["Violation", "run"]
