"""Fills a template JobSpec with each row of a sheet or each line of a list."""

import functools
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast, overload

from ..htcondor import ConfigurationError, Destination, JobSpec
from ..htcondor.core.settings import SETTINGS, canonical_key
from ..htcondor.core.spec import current_directory, normalized
from ..htcondor.core.values import excerpt
from ..jobs.specs import Spec, check_size
from ..managers.config import nearest
from .placeholders import INDEX, Cell, Pieces, UnknownColumn, names_in, parse, shell_variables_in
from .sections import find_table
from .table import Row, Table, column_name, position_of
from .text_file import ENCODING_CURE, UNDECODED, Path, all_lines, read_lines

log = logging.getLogger(__name__)
_MOST_COLUMNS_SHOWN = 30
_MOST_REMEMBERED_VALUES = 4096
_IN_A_LIST = re.compile(r"\{\}|\{\{index\}\}|(?<!\$)\{index\}")
_REQUESTS = ("request_cpus", "request_gpus", "request_memory", "request_disk")
_FOR_REPEATS = "To run the same command many times, give each its number, as with --env N={index}"

#: The cells of a row that are used, by the position of their column.
Cells = dict[int, str]


class Sweep(Sequence[JobSpec]):
    """The specs of a file's checked rows, for `Client.submit`. Each spec is made when it is read."""

    def __init__(self, rows: Sequence[Any], make: Callable[[Any], JobSpec]) -> None:
        self._rows, self._make = rows, make

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[JobSpec]:
        return map(self._make, self._rows)

    @overload
    def __getitem__(self, index: int) -> JobSpec: ...
    @overload
    def __getitem__(self, index: slice) -> "Sweep": ...
    def __getitem__(self, index: int | slice) -> "JobSpec | Sweep":
        return Sweep(self._rows[index], self._make) if isinstance(index, slice) else self._make(self._rows[index])

    def __repr__(self) -> str:
        return f"<Sweep of {len(self):,} subjobs>"


def _as_spec(template: Spec) -> JobSpec:
    """Return the template with text for every word and path. Its paths stay as relative as they were."""
    spec = template if isinstance(template, JobSpec) else JobSpec(cast(Sequence[str], template))
    paths: dict[str, Any] = {name: getattr(spec, name) for name in ("cwd", "stdout", "stderr", "log")}
    return normalized(spec, current_directory())._replace(**{k: v and os.fspath(v) for k, v in paths.items()})


def _filled(spec: JobSpec, fill: Callable[[str], str]) -> JobSpec:
    """Apply `fill` to every text of a spec but its settings. A path that comes out empty is left out."""
    return spec._replace(
        command=list(map(fill, spec.command)),
        cwd=spec.cwd and fill(spec.cwd) or None,
        env={name: fill(value) for name, value in spec.env.items()},
        inputs=list(filter(None, map(fill, spec.inputs))),
        outputs=list(filter(None, map(fill, spec.outputs))),
        stdout=spec.stdout and fill(spec.stdout) or None,
        stderr=spec.stderr and fill(spec.stderr) or None,
        label=spec.label and fill(spec.label) or None,
    )


def _texts(spec: JobSpec) -> list[str]:
    """Return the texts that `_filled` fills."""
    single = (spec.cwd, spec.stdout, spec.stderr, spec.label)
    return [*spec.command, *spec.env.values(), *spec.inputs, *spec.outputs, *filter(None, single)]


def from_lines(path: Path, template: Spec, *, source: str = "", encoding: str | None = None) -> Sweep:
    """Return a spec for each line that is not blank, with the line in place of every {}. The path `-` is stdin.

    `template` is a command or a JobSpec, in which {index} is the subjob's index. `source` names the file in errors.
    """
    spec, lines = _as_spec(template), read_lines(path, source or str(path), encoding)
    if len(lines) > 1 and not any(map(_IN_A_LIST.search, _texts(spec))):
        raise ConfigurationError(f"The command has no {{}}, so no subjob would get its line. {_FOR_REPEATS}")

    def make(index: int) -> JobSpec:
        values = {"{}": lines[index], "{index}": str(index), "{{index}}": "{index}"}
        return _filled(spec, lambda text: _IN_A_LIST.sub(lambda found: values[found[0]], text))

    return Sweep(range(len(lines)), make)


def from_table(
    path: Path,
    template: Spec,
    *,
    key: str | None = None,
    source: str = "",
    encoding: str | None = None,
    section: str | None = None,
) -> Sweep:
    """Return a spec for each row of a sheet, with the row's cell in place of every {column}. The path `-` is stdin.

    `template` is a command or a JobSpec, `key` is the column that labels a row, and `source` names the file in errors.
    Every row is checked here, and a ConfigurationError names the line or the column that is at fault.
    """
    spec, source = _as_spec(template), source or str(path)
    texts = [*_texts(spec), *(value for value in spec.settings.values() if isinstance(value, str))]
    key = None if key is None else column_name(key)
    names = {*(name for text in texts for name in names_in(text)), *filter(None, [key])}
    table = find_table(all_lines(path, source, encoding), source, names, section)
    filler = _RowFiller(table, spec, texts, key)
    rows: list[Cells] = []
    for row in table.rows():
        rows.append(filler.checked(row, len(rows)))
        check_size(len(rows))
    if not rows:
        raise ConfigurationError(f"{source} has no rows below its header on line {table.header.line}")
    if len(rows) > 1 and not filler.used:
        raise ConfigurationError(f"The command has no {{column}}, so no subjob would get its row. {_FOR_REPEATS}")
    log.info("%s has %d rows below its header on line %d.", source, len(rows), table.header.line)
    return Sweep(rows, filler.spec)


class _RowFiller:
    """Binds a template to the columns of a table. It checks rows, and makes their specs."""

    def __init__(self, table: Table, template: JobSpec, texts: list[str], key: str | None) -> None:
        self._table, self._template = table, template
        has_index = INDEX in map(str.casefold, table.columns)
        self._columns = columns = table.columns if has_index else [*table.columns, INDEX]
        try:
            self._pieces = {text: parse(text, columns) for text in texts}
        except UnknownColumn as unknown:
            name = unknown.args[0]
            raise self._no_column(name, f" If {{{name}}} is not meant as a column, write {{{{{name}}}}}.") from None
        self._key = position_of(key, columns) if key else None
        if key is not None and self._key is None:
            raise self._no_column(key)
        cells = [(text, piece) for text, pieces in self._pieces.items() for piece in pieces if isinstance(piece, Cell)]
        self.used = {cell.position for _, cell in cells}
        self._kept = sorted(self.used if self._key is None else {*self.used, self._key})
        #: For each column that may not be empty, a text that an empty cell would turn into something else.
        self._needed_by = {
            cell.position: text
            for text, cell in cells
            if not cell.optional and (len(self._pieces[text]) > 1 or text == template.cwd)
        }
        for name in (columns[position] for position in self._kept):
            if columns.count(name) > 1:
                raise table.error(table.header.line, f"two columns have the name {name!r}")
        for name in (name for text in _texts(template) for name in shell_variables_in(text)):
            if name in table.columns and name not in template.env:
                raise ConfigurationError(
                    f"${{{name}}} would go to the shell. Write {{{name}}} for the column, or ${name} for a variable"
                )
        self._line_of_label: dict[str, int] = {}
        self._check_setting = functools.lru_cache(_MOST_REMEMBERED_VALUES)(_check_setting)

    def _no_column(self, name: str, advice: str = "") -> ConfigurationError:
        table = self._table
        shown = [excerpt(repr(column)) for column in table.columns[:_MOST_COLUMNS_SHOWN]]
        if len(table.columns) > _MOST_COLUMNS_SHOWN:
            shown.append("...")
        line = next((row.line for row in table.below if position_of(name, row.cells) is not None), None)
        if line:
            advice = f" If line {line} is the header, delete the rows above it."
        if UNDECODED.search(table.header.text):
            advice = f" That line does not decode. {ENCODING_CURE}."
        return ConfigurationError(
            f"{table.source} has no column {name!r}.{nearest(name, table.columns, 0.6)} Its"
            f" header, on line {table.header.line}, has {', '.join(shown)}.{advice}"
        )

    def checked(self, row: Row, index: int) -> Cells:
        """Return the cells of a row that its spec needs, or raise what is wrong with them."""
        width = len(self._table.columns)
        cells = {position: row.cells[position] if position < width else str(index) for position in self._kept}
        try:
            for position, cell in cells.items():
                self._check_cell(position, cell)
            if self._key is not None:
                label = cells[self._key]
                first = self._line_of_label.setdefault(label, row.line)
                if first != row.line:
                    column = self._columns[self._key]
                    raise ConfigurationError(f"the key {excerpt(repr(label))} in {column!r} is also on line {first}")
            if not self._fill(cells, self._template.command[0]):
                raise ConfigurationError("the program is empty")
            for name, value in self._settings(cells).items():
                if value != self._template.settings[name]:
                    self._check_setting(name, value)
        except ConfigurationError as error:
            raise self._table.error(row.line, str(error)) from None
        return cells

    def _check_cell(self, position: int, cell: str) -> None:
        column = self._columns[position]
        if UNDECODED.search(cell):
            raise ConfigurationError(f"the cell in the column {column!r} does not decode. {ENCODING_CURE}")
        if "\n" in cell:
            raise ConfigurationError(f"the cell in the column {column!r} holds a line break")
        if not cell.strip() and position == self._key:
            raise ConfigurationError(f"the key column {column!r} is empty")
        if not cell.strip() and position in self._needed_by:
            raise ConfigurationError(
                f"the column {column!r} is empty, which would change the meaning of"
                f" {excerpt(repr(self._needed_by[position]))}. Fill the cell, or write {{{column}?}} if it may be empty"
            )

    def _fill(self, cells: Cells, text: str) -> str:
        return "".join([piece if isinstance(piece, str) else cells[piece.position] for piece in self._pieces[text]])

    def _settings(self, cells: Cells) -> dict[str, Any]:
        return {
            name: _setting(name, self._pieces[value], cells) if isinstance(value, str) else value
            for name, value in self._template.settings.items()
        }

    def spec(self, cells: Cells) -> JobSpec:
        spec = _filled(self._template, functools.partial(self._fill, cells))
        return spec._replace(
            settings=self._settings(cells), label=spec.label if self._key is None else cells[self._key]
        )


def _check_setting(name: str, value: str) -> None:
    """Refuse a value that is wrong whatever the other settings are. The manager checks them together later."""
    if canonical_key(name) in (*_REQUESTS, "request_walltime", "max_idle_time"):
        Destination({name: value})


def _setting(name: str, pieces: Pieces, cells: Cells) -> str:
    """Fill the value of a setting. A submit command is in HTCondor's language, in which a cell has to stay text."""
    value = ""
    for piece in pieces:
        if isinstance(piece, str):
            value += piece
            continue
        cell = cells[piece.position]
        if re.search(r"""[$"\\]""", cell) and canonical_key(name) not in SETTINGS:
            quoted = len(re.findall(r'(?<!\\)"', value)) % 2
            breaks_out = quoted and (cell.endswith("\\") or '"' in cell and canonical_key(name)[0] != "+")
            if breaks_out or re.search(r"(?i)\$\$[(\[]|\$\(DOLLAR\)", cell):
                raise ConfigurationError(f"HTCondor would not take {excerpt(repr(cell))} as plain text in {name}")
            cell = re.sub(r"\$(?=\w*\()", "$(DOLLAR)", cell.replace('"', '\\"') if quoted else cell)
        value += cell
    return value
