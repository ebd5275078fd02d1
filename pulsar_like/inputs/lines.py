"""Reads a list that has one item on each line."""

import itertools
import re

from ..htcondor import ConfigurationError
from ..jobs.specs import MAX_SPEC_BYTES, MAX_SUBJOBS, check_size
from .text_file import Path, read_text

# Joining two files leaves the second one's byte order mark at the start of a line.
_LINE_THAT_IS_NOT_BLANK = re.compile(r"(?m)^\ufeff*([^\n]*[^\s\ufeff])")


def read_lines(path: Path, source: str = "") -> list[str]:
    """Return the lines that are not blank, without the spaces at their ends. `source` names the file in errors."""
    source = source or str(path)
    found = _LINE_THAT_IS_NOT_BLANK.finditer(read_text(path, source))
    lines = [line[1] for line in itertools.islice(found, MAX_SUBJOBS + 1)]
    if not lines:
        raise ConfigurationError(f"{source} has no lines")
    check_size(len(lines))
    if max(map(len, lines)) > MAX_SPEC_BYTES:
        raise ConfigurationError(f"{source} has a line that is longer than the limit of 4 MiB")
    return lines
