"""Finds the {column} placeholders in a text, and tells them from the braces of awk, the shell and JSON."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..managers.config import nearest
from .table import column_name, position_of

_BRACES = re.compile(r"(?P<dollar>\$?)(?P<open>\{+)(?P<name>[^{}\n]*)(?P<close>\}+)")
_WORD = re.compile(r"[^\W\d]\w*(?:[.-]\w+)*")
_CODE = re.compile(r"""[$"'=;,(]|\.\.|: """)
# Each of these is a whole awk program by itself.
_AWK_STATEMENTS = frozenset(("print", "next", "nextfile", "exit", "getline", "break", "continue", "return"))

#: This placeholder is the subjob's index, unless the sheet has such a column.
INDEX = "index"


class Cell(NamedTuple):
    """Stands for a placeholder."""

    position: int
    #: Whether it was written as {column?}, which lets the cell be empty inside a longer word.
    optional: bool


Pieces = list[str | Cell]


class UnknownColumn(Exception):
    """Its argument is a name in braces that looks like a column's, and is none."""


def names_in(text: str) -> Iterator[str]:
    """Yield what might be the names of columns."""
    for found in _BRACES.finditer(text):
        if found["name"].strip() and not found["dollar"] and _pairs(found) % 2:
            yield column_name(found["name"])


def shell_variables_in(text: str) -> list[str]:
    """Return the names that the text uses as ${name} and does not set itself."""
    names = (found["name"] for found in _BRACES.finditer(text) if found["dollar"])
    return [name for name in names if not re.search(rf"\b{re.escape(name)}(=| in )", text)]


def _pairs(found: re.Match[str]) -> int:
    return min(len(found["open"]), len(found["close"]))


def _looks_like_a_column(name: str, columns: Sequence[str]) -> bool:
    if _WORD.fullmatch(name):
        return True
    folded = [column.casefold() for column in columns if column]
    return not _CODE.search(name) and bool(nearest(name.casefold(), folded))


def parse(text: str, columns: Sequence[str]) -> Pieces:
    """Split a text at its placeholders. Doubled braces around a name stand for single ones. Raises UnknownColumn."""
    pieces: Pieces = []
    position = 0
    for found in _BRACES.finditer(text):
        name, pairs = column_name(found["name"]), _pairs(found)
        if found["dollar"] or not name or (name in _AWK_STATEMENTS and name not in columns):
            continue
        optional = name.endswith("?") and position_of(name, columns) is None
        name = name[:-1] if optional else name
        column = position_of(name, columns)
        if column is None and not _looks_like_a_column(name, columns):
            continue
        if column is None and pairs % 2:
            raise UnknownColumn(name)
        dropped = pairs - pairs // 2
        pieces.append(text[position : found.start("name") - dropped])
        pieces.append(found["name"] if column is None or not pairs % 2 else Cell(column, optional))
        position = found.end("name") + dropped
    return [piece for piece in (*pieces, text[position:]) if piece != ""]
