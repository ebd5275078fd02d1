"""Reads the file of --each, and refuses one that is too large before it fills the memory."""

import itertools
import re

import click

from ..htcondor import ConfigurationError
from ..htcondor.core.values import decode_text
from ..jobs.specs import MAX_SPEC_BYTES, MAX_SUBJOBS, check_size

MAX_EACH_BYTES = 256 * 1024 * 1024
# Joining two files leaves the second one's byte order mark at the start of a line.
_LINE_THAT_IS_NOT_BLANK = re.compile(r"(?m)^\ufeff*([^\n]*[^\s\ufeff])")


def read_lines(path: str) -> list[str]:
    """Return the lines that are not blank, without the spaces at their ends. The path `-` is stdin."""
    text = _read_text(path)
    if "\0" in text:
        raise ConfigurationError(f"--each {path} is not a text file")
    lines = [line[1] for line in itertools.islice(_LINE_THAT_IS_NOT_BLANK.finditer(text), MAX_SUBJOBS + 1)]
    if not lines:
        raise ConfigurationError(f"--each {path} has no lines")
    check_size(len(lines))
    if max(map(len, lines)) > MAX_SPEC_BYTES:
        raise ConfigurationError(f"--each {path} has a line that is longer than the limit of 4 MiB")
    return lines


def _read_text(path: str) -> str:
    try:
        with click.open_file(path, "rb") as file:
            data = file.read(MAX_EACH_BYTES + 1)
    except OSError as error:
        raise ConfigurationError(f"--each {path} cannot be read: {error.strerror}") from None
    if len(data) > MAX_EACH_BYTES:
        raise ConfigurationError(f"--each {path} is larger than the limit of 256 MiB: split it")
    # Decoding takes several times the file's size, so the lines are counted first, unless the file is UTF-16 or -32.
    if b"\0" not in data:
        check_size(sum(1 for _ in itertools.islice(re.finditer(rb"[^\s\x1a][^\r\n]*", data), MAX_SUBJOBS + 1)))
    return decode_text(data).rstrip("\x1a")
