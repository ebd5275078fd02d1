"""Reads one table of a sample sheet: it finds the delimiter and the header, and tells samples from other rows."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ..htcondor import ConfigurationError
from ..htcondor.core.values import excerpt
from ..jobs.specs import MAX_SPEC_BYTES
from .text_file import ENCODING_CURE, UNDECODED

#: The header has to be among this many rows at the top of the table, and to start within this much text.
_HEADER_SEARCH_ROWS = 200
_HEADER_SEARCH_CHARACTERS = 256 * 1024
_MOST_COLUMNS = 100_000
_DELIMITERS = ",\t;|"
_TOTAL = re.compile(r"(?i)(grand |sub-?)?(totals?|gesamt|summe)([ :(].*)?")
_STATISTIC = re.compile(r"(?i)(sum|average|mean):?")
_UNIT = re.compile(r"[-–—=]*|\([^\d,]*\)|\[[^\d,]*\]")
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")


class Row(NamedTuple):
    #: The number of the line on which the row starts, counted from 1.
    line: int
    cells: list[str]
    #: The row as it was written.
    text: str = ""
    #: The number of empty rows just above it.
    gap: int = 0

    @property
    def filled(self) -> int:
        """The number of cells that are not empty."""
        return len(self.cells) - self.cells.count("")

    @property
    def first(self) -> str:
        """The first cell that is not empty."""
        return next(filter(None, self.cells))


def column_name(text: str) -> str:
    """Return a column's name in the form in which names are compared. Some formats put # before the header."""
    return unicodedata.normalize("NFC", text.lstrip("#").strip())


def position_of(name: str, columns: Sequence[str]) -> int | None:
    """Find a column by its name. Case counts only where two columns differ in nothing else."""
    if name in columns:
        return columns.index(name)
    alike = [column for column in columns if column.casefold() == name.casefold()]
    return columns.index(alike[0]) if len(set(alike)) == 1 else None


def _trimmed(cell: str, row: str) -> str:
    """Drop the spaces around a cell, unless it is in quotes in the text of its row."""
    bare = cell.strip()
    return cell if bare != cell and '"' + cell.replace('"', '""') + '"' in row else bare


def _holds_units(row: Row, below: Row) -> bool:
    """Say whether the first row of a table looks like `-,(mg)`, or like `,mg` above a number."""
    if all(map(_UNIT.fullmatch, row.cells)):
        return not all(map(_UNIT.fullmatch, below.cells))
    pairs = zip(row.cells, below.cells, strict=False)
    over_numbers = [cell for cell, under in pairs if cell and _NUMBER.fullmatch(under)]
    unnamed = bool(_UNIT.fullmatch(row.cells[0])) and not _UNIT.fullmatch(below.cells[0])
    return unnamed and bool(over_numbers) and not any(re.search(r"\d", cell) for cell in over_numbers)


class Table:
    """Lines with a header. `wanted` are the names that the caller expects, which tell the header from a title.

    `offset` is the number of lines above these in the file. A table in which no row can be read has no columns.
    """

    def __init__(self, lines: list[str], offset: int, title: str, source: str, wanted: Collection[str]) -> None:
        self._lines, self._offset, self.title, self.source = lines, offset, title, source
        self._wanted = {name.casefold() for name in wanted}
        tops = {delimiter: self._top(delimiter) for delimiter in _DELIMITERS}
        headers = {delimiter: self._header_among(rows) for delimiter, rows in tops.items()}
        self._delimiter = max(headers, key=lambda each: (self._matches(headers[each]), headers[each].filled))
        self.header, top = headers[self._delimiter], tops[self._delimiter]
        self._above = [row for row in top if row.line < self.header.line]
        #: The first rows below the header.
        self.below = [row for row in top if row.line > self.header.line]
        self.matches = self._matches(self.header)
        self.columns = list(map(column_name, self.header.cells))
        while self.columns and not self.columns[-1]:
            self.columns.pop()

    def error(self, line: int, problem: str) -> ConfigurationError:
        return ConfigurationError(f"{self.source}, line {line}: {problem}")

    def _read(self, delimiter: str, start: int = 0, skip_faulty: bool = False) -> Iterator[Row]:
        """Yield the rows that have something in them, from the line with the index `start` on."""
        taken: list[str] = []

        def feed(first: int) -> Iterator[str]:
            size = 0
            for at in range(first, len(self._lines)):
                text = self._lines[at]
                size = size + len(text) if taken else len(text)
                if size > MAX_SPEC_BYTES or (len(text) > _MOST_COLUMNS and text.count(delimiter) > _MOST_COLUMNS):
                    raise csv.Error("the limit is 4 MiB and 100,000 cells")
                taken.append(text)
                yield text.rstrip(" ") + "\n"

        gap = 0
        while start < len(self._lines):
            try:
                for cells in csv.reader(feed(start), delimiter=delimiter, skipinitialspace=True, strict=True):
                    text, line, start = "\n".join(taken), self._offset + start + 1, start + len(taken)
                    taken.clear()
                    cells = [_trimmed(cell, text) for cell in cells] if '"' in text else list(map(str.strip, cells))
                    if any(cells):
                        yield Row(line, cells, text, gap)
                    gap = 0 if any(cells) else gap + 1
            except csv.Error as error:
                if not skip_faulty or start >= _HEADER_SEARCH_ROWS:
                    problem = "the row is too long" if "limit" in str(error) else "a quote does not end with its cell"
                    cure = 'To keep a quote in a cell, write it twice and put the cell in quotes: "a ""b"" c"'
                    raise self.error(self._offset + start + 1, f"{problem} ({error}). {cure}") from None
                start += 1
                taken.clear()

    def _top(self, delimiter: str) -> list[Row]:
        """Return the rows among which the header is. A title may use quotes in any way, so errors are skipped."""
        rows, size = [], 0
        try:
            for row in itertools.islice(self._read(delimiter, skip_faulty=True), _HEADER_SEARCH_ROWS):
                rows.append(row)
                size += len(row.text)
                if size > _HEADER_SEARCH_CHARACTERS and len(rows) > 1:
                    break
        except ConfigurationError:
            pass  # `rows` reports it, if this turns out to be the delimiter.
        return rows

    def _matches(self, row: Row) -> int:
        """Count the wanted names in a row. `{name?}` asks for the column `name`, unless one is called `name?`."""
        names = {column_name(cell).casefold() for cell in row.cells if cell}
        return sum(name in names or name.removesuffix("?") in names for name in self._wanted)

    def _header_among(self, rows: list[Row]) -> Row:
        """Return the row with the most wanted names, of those that have only titles and notes above them."""
        if not rows:
            return Row(self._offset, [])
        candidates, widest = [], 0
        for row in rows:
            matches = self._matches(row)
            if row.filled > widest or (row.gap and matches >= max(1, len(self._wanted - {"index"}))) or matches > 1:
                candidates.append(row)
            if not row.cells[0].startswith(("#", "sep=")):  # Excel takes `sep=;` as the name of the delimiter.
                # A header may leave its first column unnamed, as R and pandas do.
                widest = max(widest, row.filled + (row.filled > 1 and not row.cells[0]))
        best = max(candidates, key=lambda row: (self._matches(row), row.filled))
        if self._matches(best):
            return best
        # No name helps, so the header is the first row that is as wide as most rows are.
        usual = sorted(row.filled for row in rows)[len(rows) // 2]
        return next(row for row in rows if row.filled >= (usual if row.cells[0][:1] == "#" else min(usual, 2)))

    def rows(self) -> Iterator[Row]:
        """Yield the samples, each with a cell for each column. Raise at a row that may be something else."""
        for row in self._above[:-1]:
            if self.matches and self._matches(row) == self.matches:
                raise self._second_header(row, self.header)
        if len(self.below) > 1 and _holds_units(*self.below[:2]):
            raise self._no_sample(self.below[0], "a row of units", "put another row first")
        width, names = len(self.columns), {column.casefold() for column in self.columns if column}
        usual_gap = most_words = 0
        last = wordiest = None
        for row in self._read(self._delimiter, max(self.header.line - self._offset - 1, 0)):
            repeats_header = width > 1 and row.cells == self.header.cells  # Joining two sheets leaves that.
            if row.line == self.header.line or repeats_header or self._is_comment(row):
                continue
            usual_gap = usual_gap if last else row.gap
            if not names.isdisjoint(map(str.casefold, row.cells)) and self._is_header(row, names):
                raise self._second_header(self.header, row)
            if len(row.cells) < width or any(row.cells[width:]):
                raise self._ragged(row)
            if row.filled > 1 or width == 1:
                most_words = max(most_words, row.first.count(" ") + 1)
            elif last and last.filled > 1 and row.gap > usual_gap:
                raise self._no_sample(row, "a title or a note", "fill in another of its cells")
            elif not wordiest or row.first.count(" ") > wordiest.first.count(" "):
                wordiest = row
            if last and _TOTAL.fullmatch(last.first) and (last.filled < row.filled or row.gap > usual_gap):
                raise self._no_sample(last, "a total", "make it the first row, and fill in its cells")
            last = row
            yield row
        if last and (_TOTAL.fullmatch(last.first) or (width > 1 and _STATISTIC.fullmatch(last.first))):
            raise self._no_sample(last, "a total", "put another row last")
        if wordiest and 0 < most_words <= wordiest.first.count(" "):
            raise self._no_sample(wordiest, "a title or a note", "fill in another of its cells")

    def _is_comment(self, row: Row) -> bool:
        """Say whether a row is a comment. `#3,a,b` may also be a sample, so it is refused unless `#3` is in quotes."""
        cell, quoted = row.cells[0], row.text.lstrip().startswith('"')
        if not cell.startswith("#") or (quoted and (row.filled > 1 or " " not in cell)):
            return False
        if cell == "#" and row.filled == 1 or cell.startswith("# ") or (row.filled == 1 and len(self.columns) > 1):
            return True
        raise self._no_sample(row, "a comment", "put its first cell in double quotes")

    def _is_header(self, row: Row, names: set[str]) -> bool:
        """Say whether a row is another table's header. One cell that spells a column's name does not make it so."""
        cells = [cell.casefold() for cell in row.cells]
        in_place = any(cell == name.casefold() for cell, name in zip(cells, self.columns, strict=False) if cell)
        return self._matches(row) >= self.matches and bool(in_place or row.gap or len(names.intersection(cells)) > 1)

    def _second_header(self, first: Row, second: Row) -> ConfigurationError:
        return ConfigurationError(
            f"{self.source} has two headers with the columns that you use, on lines {first.line} and {second.line}."
            " Delete one, or put a title such as [Data] above each and choose with --section"
        )

    def _no_sample(self, row: Row, kind: str, cure: str) -> ConfigurationError:
        return self.error(
            row.line,
            f"the row {excerpt(repr(row.first))} looks like {kind}. Delete it, or start it with '# '."
            f" If it is a sample, {cure}",
        )

    def _ragged(self, row: Row) -> ConfigurationError:
        count, width = len(row.cells), len(self.columns)
        cure = "Give every row a cell for each column, and start a note with '# '"
        if count > width:
            cure = f"Name every column, and put a cell that holds {self._delimiter!r} in double quotes"
        if UNDECODED.search(row.text):
            cure += f". The row does not decode, either. {ENCODING_CURE}"
        return self.error(
            row.line,
            f"the row {excerpt(repr(row.first))} has {count} {'cell' if count == 1 else 'cells'}, but the header on"
            f" line {self.header.line} has {width}. {cure}",
        )
