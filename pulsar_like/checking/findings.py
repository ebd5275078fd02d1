"""What a check returns."""

from typing import Any, NamedTuple

#: Worth a look, and may well be meant.
NOTE = "note"
#: Is accepted, and would never do what it says.
FAULT = "fault"
#: The pool gave no answer, or refused us.
UNREACHABLE = "unreachable"
#: The section cannot be used at all.
ERROR = "error"


class Finding(NamedTuple):
    level: str
    message: str


class Section(NamedTuple):
    """One manager or Galaxy destination."""

    name: str
    type: str
    findings: list[Finding]
    #: The submit commands that it gives every job. None where it does not lead to HTCondor.
    description: str | None = None
    #: None if its pool was not asked.
    pool_answers: bool | None = None


class Report(NamedTuple):
    #: Whose configuration it is: pulsar_like, pulsar or galaxy.
    kind: str
    sections: list[Section]
    #: Those that belong to no section.
    findings: list[Finding]

    @property
    def worst(self) -> str | None:
        found = [*self.findings, *(finding for section in self.sections for finding in section.findings)]
        levels = {finding.level for finding in found}
        return next((level for level in (ERROR, UNREACHABLE, FAULT, NOTE) if level in levels), None)

    def as_dict(self) -> dict[str, Any]:
        """The report as JSON data."""

        def plain(part: Report | Section) -> dict[str, Any]:
            return dict(part._asdict(), findings=[finding._asdict() for finding in part.findings])

        return dict(plain(self), sections=list(map(plain, self.sections)), ok=self.worst in (None, NOTE))
