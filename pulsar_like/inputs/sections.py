"""Divides a sheet at titles such as [Data], and chooses the section whose header has the wanted columns."""

import re
from collections.abc import Collection

from ..htcondor import ConfigurationError
from ..htcondor.core.values import excerpt
from .table import Table

_MOST_SECTIONS = 50
_TITLE = re.compile(r"""\s*"?\[([^\W\d][\w .-]{0,80})\][\s",;|]*""")


def find_table(lines: list[str], source: str, wanted: Collection[str], section: str | None) -> Table:
    """Return the table of the section with this name or, without one, the table that has most of the wanted names."""
    titles = {at: title[1] for at, line in enumerate(lines) if "[" in line and (title := _TITLE.fullmatch(line))}
    if len(titles) > _MOST_SECTIONS:
        raise ConfigurationError(f"{source} has more than {_MOST_SECTIONS} titles in square brackets: split it")
    starts, ends = [0, *(at + 1 for at in titles)], [*titles, len(lines)]
    sections = [
        Table(lines[start:end], start, title, source, wanted)
        for title, start, end in zip(["", *titles.values()], starts, ends, strict=True)
    ]
    tables = [table for table in sections if table.columns]
    if not tables:
        for table in sections:
            list(table.rows())  # This raises the reason, if there is a row that cannot be read.
        raise ConfigurationError(f"{source} is empty")
    if section is not None:
        tables = [table for table in tables if table.title.casefold() == section.strip("[]").casefold()]
        if not tables:
            known = excerpt(", ".join(titles.values())) or "none"
            raise ConfigurationError(f"{source} has no table in a section {section!r}. Its sections: {known}")
    best = max(tables, key=lambda table: (table.matches, len(table.columns)))
    # A section of settings may have a line such as `Project,x`, which is no rival if nothing stands below it.
    rivals = [table for table in tables if table.matches == best.matches and (table is best or table.below)]
    if len(rivals) > 1 and (best.matches or not wanted):
        first, second = (f"[{table.title}] on line {table.header.line}" for table in rivals[:2])
        raise ConfigurationError(
            f"{source} has two tables with the columns that you use: {first} and {second}."
            f" Choose one, as with --section {rivals[1].title!r}, or delete the other"
        )
    if section is None and not best.title and len(tables) > 1 and tables[1].header.filled == best.header.filled:
        raise best.error(
            starts[sections.index(tables[1])],
            f"the rows below [{tables[1].title}] may be more samples, or another section. Delete that title, or put"
            " one such as [Data] above the header",
        )
    return best
