"""Reads a sample sheet: it finds the delimiter and the header, and gives each row's cells as text."""

import itertools
import logging
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ..htcondor import ConfigurationError
from ..htcondor.core.values import excerpt

log = logging.getLogger(__name__)

#: The header has to be among this many rows at the top of the sheet.
HEADER_SEARCH_ROWS = 200
_MOST_UNREADABLE_TITLES = 5
_DELIMITERS = ",\t;|"
# Joining two files leaves the second one's byte order mark at the start of a line.
_BOM = "\ufeff"
_TOTAL = re.compile(r"(?i)(grand |sub)?(totals?|sum|summe|gesamt|average|mean):?")
_CELL = {
    delimiter: re.compile(
        rf"""[ {_BOM}]*(?:"(?P<quoted>[^"]*(?:""[^"]*)*)" *|(?![ "{_BOM}])(?P<plain>[^{delimiter}\n]*))"""
        rf"(?P<end>[{delimiter}\n]|\Z)"
    )
    for delimiter in _DELIMITERS
}


class LineError(ConfigurationError):
    """One line of a sheet is at fault."""

    line = 0


class Row(NamedTuple):
    #: The number of the line on which the row starts, counted from 1.
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        """The number of cells that are not empty."""
        return len(self.cells) - self.cells.count("")


def column_name(text: str) -> str:
    """Return a column's name in the form in which names are compared. Some formats put # before the header."""
    return unicodedata.normalize("NFC", text.lstrip("#").strip())


def position_of(name: str, columns: Sequence[str]) -> int | None:
    """Find a column by its name. Case counts only where two columns differ in nothing else."""
    if name in columns:
        return columns.index(name)
    alike = [column for column in columns if column.casefold() == name.casefold()]
    return columns.index(alike[0]) if len(set(alike)) == 1 else None


class Table:
    """A sheet with a header. `wanted` are the names that the caller expects, which tell the header from a title."""

    def __init__(self, text: str, source: str, wanted: Collection[str]) -> None:
        self.source, self._text = source, text
        self._wanted = {name.casefold() for name in wanted}
        tops = {delimiter: self._top(delimiter) for delimiter in _DELIMITERS}
        headers = {delimiter: self._header_among(rows) for delimiter, rows in tops.items() if rows}
        if not headers:
            for _ in self._rows(","):  # This raises the reason, if the first row cannot be read.
                pass
            raise ConfigurationError(f"{source} is empty")
        self._delimiter = max(headers, key=lambda each: (self._matches(headers[each]), headers[each].filled))
        self.header = headers[self._delimiter]
        self.columns = list(map(column_name, self.header.cells))
        while self.columns and not self.columns[-1]:
            self.columns.pop()

    def error(self, line: int, problem: str) -> LineError:
        error = LineError(f"{self.source}, line {line}: {problem}")
        error.line = line
        return error

    def _rows(self, delimiter: str, start: int = 1) -> Iterator[Row]:
        """Yield the rows that have something in them, from the line `start` on.

        The csv module would not do: it cannot say which cells were in quotes, and only those keep their outer spaces.
        """
        text, line, position = self._text, 1, 0
        while position < len(text):
            end = text.find("\n", position) % (len(text) + 1)
            if line < start:
                cells: list[str] = []
            elif '"' in text[position:end]:
                cells, end = self._quoted_cells(position, delimiter, line)
            else:
                cells = [cell.strip() for cell in text[position:end].lstrip(_BOM).split(delimiter)]
            if any(cells):
                yield Row(line, cells)
            line, position = line + text.count("\n", position, end + 1), end + 1

    def _quoted_cells(self, position: int, delimiter: str, line: int) -> tuple[list[str], int]:
        """Read the row that starts at this position. Return its cells, and the position of its end."""
        cells = []
        while cell := _CELL[delimiter].match(self._text, position):
            cells.append(cell["plain"].strip() if cell["quoted"] is None else cell["quoted"].replace('""', '"'))
            if cell["end"] != delimiter:
                return cells, cell.start("end")
            position = cell.end()
        raise self.error(
            line,
            f"cell {len(cells) + 1} starts with a double quote, but does not end with one. To keep a quote in a cell,"
            ' write it twice and put the cell in quotes: "a ""b"" c"',
        )

    def _top(self, delimiter: str) -> list[Row]:
        """Return the rows among which the header is. A title may use quotes in any way, so errors are skipped."""
        rows: list[Row] = []
        start = 1
        for _ in range(_MOST_UNREADABLE_TITLES):
            try:
                rows.extend(itertools.islice(self._rows(delimiter, start), HEADER_SEARCH_ROWS - len(rows)))
                break
            except LineError as error:
                if any(map(self._matches, rows)):
                    break
                start = error.line + 1
        return rows

    def _matches(self, row: Row) -> int:
        return len(self._wanted.intersection(column_name(cell).casefold() for cell in row.cells))

    def _header_among(self, rows: list[Row]) -> Row:
        """Return the row with the most wanted names, of those that have only titles and notes above them."""
        candidates, widest, previous_line = [], 0, 0
        for row in rows:
            set_apart = row.line > previous_line + 1 and len(self._wanted) == self._matches(row)
            if row.filled > widest or set_apart or self._matches(row) > 1:
                candidates.append(row)
            if not row.cells[0].startswith(("#", "sep=")):  # Excel takes `sep=;` as the name of the delimiter.
                # A header may leave its first column unnamed, as R and pandas do.
                widest = max(widest, row.filled + (row.filled > 1 and not row.cells[0]))
            previous_line = row.line
        best = max(candidates, key=lambda row: (self._matches(row), row.filled if self._matches(row) else 0))
        if self._matches(best):
            return best
        # No name helps, so the header is the first row that is as wide as most rows are.
        usual = sorted(row.filled for row in rows)[len(rows) // 2]
        return next(row for row in rows if row.filled >= (usual if row.cells[0][:1] == "#" else min(usual, 2)))

    def rows(self) -> Iterator[Row]:
        """Yield the rows below the header, each with one cell for each column."""
        width, commented = len(self.columns), False
        last = before_last = self.header
        for row in self._rows(self._delimiter, start=self.header.line):
            if row.line == self.header.line:
                continue
            cells = row.cells
            if cells == self.header.cells and width > 1:  # Joining two sheets repeats the header.
                continue
            if cells[0].startswith("#"):
                if row.filled == 1 and width > 1:
                    log.info("%s, line %d: skipped as a comment.", self.source, row.line)
                    continue
                if not commented:
                    log.warning("%s, line %d starts with #, and is taken as a row all the same.", self.source, row.line)
                commented = True
            if len(cells) < width or any(cells[width:]):
                raise self._ragged(row)
            last, before_last = row, last
            yield row
        if before_last is not self.header and width > 1:
            self._check_last(last, before_last)

    def _check_last(self, row: Row, above: Row) -> None:
        """Keep a total or a note at the foot of the sheet from running as a sample unnoticed."""
        first = next(filter(None, row.cells))
        if _TOTAL.fullmatch(first) and row.filled < above.filled:
            raise self.error(row.line, f"the row {first!r} looks like a total. Delete it, or fill in its empty cells")
        if _TOTAL.fullmatch(first) or (row.filled == 1 and above.filled > 1):
            log.warning("%s, line %d may be a total or a note, and is taken as a row.", self.source, row.line)

    def _ragged(self, row: Row) -> ConfigurationError:
        count, width = len(row.cells), len(self.columns)
        cure = "Give every row a cell for each column"
        if count > width:
            cure = f"Name every column, and put a cell that holds {self._delimiter!r} in double quotes"
        return self.error(
            row.line,
            f"the row {excerpt(repr(row.cells[0]))} has {count} cell{'s' * (count > 1)}, but the header on line"
            f" {self.header.line} has {width}. {cure}",
        )
