"""Measurements and long runs that CI leaves out, on the tests' pools and mongod. See docs/performance.md."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "test"))
