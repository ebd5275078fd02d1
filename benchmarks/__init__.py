"""Measurements and long runs that CI leaves out. They use the tests' pools and mongod; docs/performance.md has the results."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "test"))
