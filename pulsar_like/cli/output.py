"""Prints results to stdout and all else to stderr, and keeps a job's text from controlling the terminal."""

import json
import logging
import re
import sys

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document, and nothing else.")
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: str) -> str:
    """Write control characters out as escapes, except for tabs and line breaks."""
    return _CONTROLS.sub(lambda found: ascii(found.group())[1:-1], text)


def show(text: str = "") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(safe(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def show_json(document: object) -> None:
    print(json.dumps(document, indent=2 if sys.stdout.isatty() else None), flush=True)


def notice(text: str) -> None:
    print(safe(text), file=sys.stderr, flush=True)


def state_of(state: str, failure: str | None) -> str:
    return f"{state} ({failure})" if failure else state


class NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notice(self.format(record))
