"""Defines what a check returns."""

from typing import Any, NamedTuple

#: The setting is worth a look, and may well be meant.
NOTE = "note"
#: The setting is accepted, and would never do what it says.
FAULT = "fault"
#: A pool or the store gave no answer, or refused us.
UNREACHABLE = "unreachable"
#: The section cannot be used at all.
ERROR = "error"


class Finding(NamedTuple):
    level: str
    message: str


class Section(NamedTuple):
    """Describes one manager or Galaxy destination."""

    name: str
    type: str
    findings: list[Finding]
    #: These are the submit commands that it gives every job, or None if it does not lead to HTCondor.
    description: str | None = None
    #: Whether all its pools answer. It is None if none was asked.
    pool_answers: bool | None = None


class CheckReport(NamedTuple):
    #: The configuration belongs to pulsar_like, pulsar or galaxy. This is None for a file that cannot be read.
    kind: str | None
    sections: list[Section]
    #: The findings that belong to no section.
    findings: list[Finding]

    @property
    def levels(self) -> set[str]:
        found = [*self.findings, *(finding for section in self.sections for finding in section.findings)]
        return {finding.level for finding in found}

    @property
    def worst(self) -> str | None:
        return next((level for level in (ERROR, UNREACHABLE, FAULT, NOTE) if level in self.levels), None)

    def as_dict(self) -> dict[str, Any]:
        """Return the report as JSON data."""

        def plain(part: CheckReport | Section) -> dict[str, Any]:
            return dict(part._asdict(), findings=[finding._asdict() for finding in part.findings])

        return dict(plain(self), sections=list(map(plain, self.sections)), ok=self.worst in (None, NOTE))
