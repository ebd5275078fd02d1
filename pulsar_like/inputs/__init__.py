"""Makes the subjobs of a sweep from a file: one for each row of a sheet, line of a list or proc of a submit file."""

from .submit_file import from_submit_file
from .sweeps import from_lines, from_table

__all__ = ["from_lines", "from_submit_file", "from_table"]
