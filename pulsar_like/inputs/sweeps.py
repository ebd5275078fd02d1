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
from ..jobs.specs import Subjob, check_size
from ..managers.config import nearest
from .lines import read_lines
from .placeholders import Pieces, UnknownColumn, names_in, parse, shell_variables_in
from .table import HEADER_SEARCH_ROWS, Row, Table, column_name, position_of
from .text_file import Path, read_text

log = logging.getLogger(__name__)
_MOST_COLUMNS_SHOWN = 30
_MOST_REMEMBERED_VALUES = 4096
_REQUESTS = ("request_cpus", "request_gpus", "request_memory", "request_disk")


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


def _as_spec(template: Subjob) -> JobSpec:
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


def from_lines(path: Path, template: Subjob, *, source: str = "") -> Sweep:
    """Return a spec for each line that is not blank, with the line in place of every {}. The path `-` is stdin.

    `template` is a command or a JobSpec, and `source` names the file in errors.
    """
    spec, lines = _as_spec(template), read_lines(path, source)
    if not any("{}" in text for text in _texts(spec)):
        log.warning("The command has no {}, so all its subjobs do the same.")
    return Sweep(lines, lambda line: _filled(spec, lambda text: text.replace("{}", line)))


def from_table(path: Path, template: Subjob, *, key: str | None = None, source: str = "") -> Sweep:
    """Return a spec for each row of a sheet, with the row's cell in place of every {column}. The path `-` is stdin.

    `template` is a command or a JobSpec, `key` is the column that labels a row, and `source` names the file in errors.
    Every row is checked here, and a ConfigurationError names the line or the column that is at fault.
    """
    spec, source = _as_spec(template), source or str(path)
    texts = [*_texts(spec), *(value for value in spec.settings.values() if isinstance(value, str))]
    key = None if key is None else column_name(key)
    wanted = {*(name for text in texts for name in names_in(text)), *filter(None, [key])}
    table = Table(read_text(path, source, HEADER_SEARCH_ROWS), source, wanted)
    filler = _RowFiller(table, spec, texts, key)
    rows = []
    for row in table.rows():
        filler.check(row)
        rows.append(row.cells)
        check_size(len(rows))
    if not rows:
        raise ConfigurationError(f"{source} has no rows below its header on line {table.header.line}")
    log.info("%s has %d rows below its header on line %d.", source, len(rows), table.header.line)
    return Sweep(rows, filler.spec)


class _RowFiller:
    """Binds a template to the columns of a table. It checks rows, and makes their specs."""

    def __init__(self, table: Table, template: JobSpec, texts: list[str], key: str | None) -> None:
        self._table, self._template = table, template
        columns = table.columns
        try:
            self._pieces = {text: parse(text, columns) for text in texts}
        except UnknownColumn as unknown:
            name = unknown.args[0]
            raise self._no_column(name, f" If {{{name}}} is not meant as a column, write {{{{{name}}}}}.") from None
        self._key = position_of(key, columns) if key else None
        if key is not None and self._key is None:
            raise self._no_column(key)
        self._used = sorted({piece for pieces in self._pieces.values() for piece in pieces if isinstance(piece, int)})
        for name in (columns[position] for position in (self._key, *self._used) if position is not None):
            if columns.count(name) > 1:
                raise table.error(table.header.line, f"two columns have the name {name!r}")
        self._in_command = {p for word in template.command for p in self._pieces[word] if isinstance(p, int)}
        self._line_of_label: dict[str, int] = {}
        self._check_setting = functools.lru_cache(_MOST_REMEMBERED_VALUES)(_check_setting)
        self._warn_of_mistakes()

    def _no_column(self, name: str, advice: str = "") -> ConfigurationError:
        table = self._table
        shown = ", ".join(excerpt(repr(column)) for column in table.columns[:_MOST_COLUMNS_SHOWN])
        return ConfigurationError(
            f"{table.source} has no column {name!r}.{nearest(name, table.columns, 0.6)} Its"
            f" header, on line {table.header.line}, has {shown}{', ...' * (len(table.columns) > _MOST_COLUMNS_SHOWN)}."
            + advice
        )

    def _warn_of_mistakes(self) -> None:
        if not self._used:
            log.warning("The command has no {column} of %s, so all its subjobs do the same.", self._table.source)
        for name in {name for word in self._template.command for name in shell_variables_in(word)}:
            if name in self._table.columns and name not in self._template.env:
                log.warning("${%s} is left to the shell, which has no such variable. The column is {%s}.", name, name)

    def check(self, row: Row) -> None:
        table, cells = self._table, row.cells
        for position in self._used:
            if "\n" in cells[position]:
                raise table.error(row.line, f"the cell in the column {table.columns[position]!r} holds a line break")
            if not cells[position] and position in self._in_command:
                self._in_command.remove(position)
                log.warning(
                    "%s, line %d: the column %r is empty, so the command gets empty text for it.",
                    *(table.source, row.line, table.columns[position]),
                )
        if self._key is not None:
            label, column = cells[self._key], table.columns[self._key]
            if not label or "\n" in label:
                raise table.error(row.line, f"the key column {column!r} {'has a line break' if label else 'is empty'}")
            first = self._line_of_label.setdefault(label, row.line)
            if first != row.line:
                raise table.error(row.line, f"the key {excerpt(repr(label))} in {column!r} is also on line {first}")
        try:
            if not self._fill(cells, self._template.command[0]):
                raise ConfigurationError("the program is empty")
            for name, value in self._settings(cells).items():
                if value != self._template.settings[name]:
                    self._check_setting(name, value)
        except ConfigurationError as error:
            raise table.error(row.line, str(error)) from None

    def _fill(self, cells: list[str], text: str) -> str:
        return "".join([piece if isinstance(piece, str) else cells[piece] for piece in self._pieces[text]])

    def _settings(self, cells: list[str]) -> dict[str, Any]:
        return {
            name: _setting(name, self._pieces[value], cells) if isinstance(value, str) else value
            for name, value in self._template.settings.items()
        }

    def spec(self, cells: list[str]) -> JobSpec:
        spec = _filled(self._template, functools.partial(self._fill, cells))
        return spec._replace(
            settings=self._settings(cells), label=spec.label if self._key is None else cells[self._key]
        )


def _check_setting(name: str, value: str) -> None:
    """Refuse a value that is wrong whatever the other settings are. The manager checks them together later."""
    if canonical_key(name) in (*_REQUESTS, "request_walltime", "max_idle_time"):
        Destination({name: value})


def _setting(name: str, pieces: Pieces, cells: list[str]) -> str:
    """Fill the value of a setting. A submit command is in HTCondor's language, in which a cell has to stay text."""
    value = ""
    for piece in pieces:
        if isinstance(piece, str):
            value += piece
            continue
        cell = cells[piece]
        if re.search(r"""[$"\\]""", cell) and canonical_key(name) not in SETTINGS:
            quoted = len(re.findall(r'(?<!\\)"', value)) % 2
            breaks_out = quoted and (cell.endswith("\\") or '"' in cell and canonical_key(name)[0] != "+")
            if breaks_out or re.search(r"(?i)\$\$[(\[]|\$\(DOLLAR\)", cell):
                raise ConfigurationError(f"HTCondor would not take {excerpt(repr(cell))} as plain text in {name}")
            cell = re.sub(r"\$(?=\w*\()", "$(DOLLAR)", cell.replace('"', '\\"') if quoted else cell)
        value += cell
    return value
