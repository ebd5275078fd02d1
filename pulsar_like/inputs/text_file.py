"""Reads the lines of a user's text file, and refuses one that is too large before it fills the memory."""

import io
import json
import os
import re
import sys

from ..htcondor import ConfigurationError
from ..jobs.specs import MAX_SPEC_BYTES, MAX_SUBJOBS, check_size

MAX_FILE_BYTES = 256 * 1024 * 1024
#: Blank lines count too, so this leaves room for some after every row.
MAX_LINES = 3 * MAX_SUBJOBS
#: A byte that does not decode is kept as one of these characters, since it does no harm in a cell that is not used.
UNDECODED = re.compile("[\udc80-\udcff]")
ENCODING_CURE = "Save the file as UTF-8, or name its encoding with --encoding, such as cp1252 or shift_jis"
# An .xlsx or .ods file starts with the first of these, and an .xls file with the second.
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

Path = str | os.PathLike[str]


def _read_bytes(path: Path, source: str) -> io.BytesIO:
    data = io.BytesIO()
    try:
        with open(sys.stdin.fileno() if path == "-" and sys.stdin else path, "rb", closefd=path != "-") as file:
            while piece := file.read(1024 * 1024):
                data.write(piece)
                if data.tell() > MAX_FILE_BYTES:
                    raise ConfigurationError(f"{source} is larger than the limit of 256 MiB: split it")
    except OSError as error:
        raise ConfigurationError(f"{source} cannot be read: {error.strerror}") from None
    data.seek(0)
    return data


def all_lines(path: Path, source: str, encoding: str | None) -> list[str]:
    """Return the lines of a file, or of stdin if the path is `-`, without their ends. `source` names it in errors."""
    data = _read_bytes(path, source)
    start = data.read(4)
    data.seek(0)
    if start in _WORKBOOK_STARTS:
        raise ConfigurationError(f"{source} is not a text file. If it is a workbook, save the sheet as CSV")
    encoding = encoding or json.detect_encoding(start)
    lines: list[str] = []
    try:
        text = io.TextIOWrapper(data, encoding, "surrogateescape")
        while len(lines) <= MAX_LINES and (line := text.readline(MAX_SPEC_BYTES + 1)):
            if len(line) > MAX_SPEC_BYTES:
                raise ConfigurationError(f"{source}, line {len(lines) + 1} is longer than the limit of 4 MiB")
            if "\0" in line:
                where = f"line {len(lines) + 1} has a NUL character"
                raise ConfigurationError(f"{source} is not a text file: {where}. Delete it, or give --encoding")
            # Joining two files leaves the second one's byte order mark at the start of a line. DOS ends with Ctrl-Z.
            lines.append(line.lstrip("\ufeff").rstrip("\n\x1a"))
    except LookupError:
        raise ConfigurationError(f"--encoding {encoding} is unknown. Give one such as cp1252 or shift_jis") from None
    except UnicodeError:
        raise ConfigurationError(f"{source} is not a text file in {encoding}. {ENCODING_CURE}") from None
    if len(lines) > MAX_LINES:
        raise ConfigurationError(
            f"{source} has over {MAX_LINES:,} lines, and a job has at most {MAX_SUBJOBS:,} subjobs."
            " Delete its blank lines, or split it"
        )
    return lines


def read_lines(path: Path, source: str, encoding: str | None) -> list[str]:
    """Return the lines that are not blank, without the spaces at their ends. `source` names the file in errors."""
    lines = all_lines(path, source, encoding)
    for number, line in enumerate(lines, 1):
        if UNDECODED.search(line):
            raise ConfigurationError(f"{source}, line {number} does not decode. {ENCODING_CURE}")
    items = list(filter(None, map(str.rstrip, lines)))
    if not items:
        raise ConfigurationError(f"{source} has no lines")
    check_size(len(items))
    return items
