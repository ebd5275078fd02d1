"""Makes the subjobs of a sweep from a file: one for each row of a sample sheet, or for each line of a list."""

from .sweeps import Sweep, from_lines, from_table
from .text_file import read_lines

__all__ = ["Sweep", "from_lines", "from_table", "read_lines"]
