"""Makes the subjobs of a sweep from a file: one for each row of a sample sheet, or for each line of a list."""

from .lines import read_lines
from .sweeps import Sweep, from_lines, from_table

__all__ = ["Sweep", "from_lines", "from_table", "read_lines"]
