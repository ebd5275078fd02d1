"""Reads a user's text file, and refuses one that is too large before it fills the memory."""

import itertools
import os
import re
import sys

from ..htcondor import ConfigurationError
from ..htcondor.core.values import decode_text
from ..jobs.specs import MAX_SUBJOBS, check_size

MAX_FILE_BYTES = 256 * 1024 * 1024
_PIECE_BYTES = 256 * 1024
# An .xlsx or .ods file starts with the first of these, and an .xls file with the second.
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

Path = str | os.PathLike[str]


def read_text(path: Path, source: str, spare_lines: int = 0) -> str:
    """Return the text of a file, or of stdin if the path is `-`. `source` names the file in errors.

    The file may have `spare_lines` more lines than a job may have subjobs.
    """
    try:
        with open(sys.stdin.fileno() if path == "-" and sys.stdin else path, "rb", closefd=path != "-") as file:
            # One read up to the limit would reserve that much memory, however small the file is.
            pieces = iter(lambda: file.read(_PIECE_BYTES), b"")
            data = b"".join(itertools.islice(pieces, MAX_FILE_BYTES // _PIECE_BYTES + 1))
    except OSError as error:
        raise ConfigurationError(f"{source} cannot be read: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigurationError(f"{source} is larger than the limit of 256 MiB: split it")
    if data.startswith(_WORKBOOK_STARTS):
        raise ConfigurationError(f"{source} is not a text file. If it is a workbook, save the sheet as CSV")
    # Decoding takes several times the file's size, so the lines are counted first, unless the file is UTF-16 or -32.
    if b"\0" not in data:
        lines = itertools.islice(re.finditer(rb"[^\s\x1a][^\r\n]*", data), spare_lines, spare_lines + MAX_SUBJOBS + 1)
        check_size(sum(1 for _ in lines))
    text = decode_text(data).rstrip("\x1a")
    if "\0" in text:
        raise ConfigurationError(f"{source} is not a text file")
    return text
