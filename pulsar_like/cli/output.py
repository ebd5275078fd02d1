"""Prints results to stdout and all else to stderr, and keeps a job's text from controlling the terminal."""

import codecs
import json
import logging
import re
import sys
from typing import TextIO

import click

from ..htcondor import ConfigurationError, PulsarLikeError, ScheddError, StoreError

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document, and nothing else.")
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: str) -> str:
    """Write control characters out as escapes, except for tabs and line breaks."""
    return _CONTROLS.sub(lambda found: ascii(found.group())[1:-1], text)


def one_line(text: str, most: int | None = None) -> str:
    """Write tabs and line breaks out too, so that a job's text cannot pass for a line of ours, and shorten the text."""
    cut = text if most is None or len(text) <= most else text[:most] + "..."
    return safe(cut).replace("\n", r"\n").replace("\t", r"\t")


def exit_status(error: PulsarLikeError) -> int:
    return 2 if isinstance(error, ConfigurationError) else 3 if isinstance(error, ScheddError | StoreError) else 1


def show(text: str = "") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(safe(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def show_json(document: object) -> None:
    print(json.dumps(document, indent=2 if sys.stdout.isatty() else None), flush=True)


def notice(text: str) -> None:
    print(safe(text), file=sys.stderr, flush=True)


def state_of(state: str, failure: str | None) -> str:
    return f"{state} ({failure})" if failure else state


class JobText:
    """Copies a job's output to a stream byte for byte. On a terminal, it writes control characters out as escapes."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._decoder = stream, codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._held_back, self._at_line_start = "", True

    def write(self, data: bytes, last: bool = False) -> None:
        self._at_line_start = data.endswith(b"\n") if data else self._at_line_start
        if self._stream.isatty():
            text = self._held_back + self._decoder.decode(data, last)
            self._held_back = "\r" if text.endswith("\r") and not last else ""  # A line feed may follow it.
            text = safe(text.removesuffix(self._held_back).replace("\r\n", "\n"))
            data = text.encode(self._stream.encoding or "utf-8", "backslashreplace")
        self._stream.buffer.write(data)
        self._stream.flush()

    def heading(self, text: str) -> None:
        """Write a line of ours between the output of two subjobs."""
        self.write(b"", last=True)
        if not self._at_line_start:
            self.write(b"\n")
        self.write(one_line(text).encode() + b"\n")

    def __enter__(self) -> "JobText":
        return self

    def __exit__(self, *exception: object) -> None:
        self.write(b"\n" if self._stream.isatty() and not self._at_line_start else b"", last=True)


class NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notice(self.format(record))
