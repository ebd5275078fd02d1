"""Checks that a configuration is right and that its pools answer. It submits nothing."""

from .findings import ERROR, FAULT, NOTE, UNREACHABLE, CheckReport, Finding, Section
from .review import check

#: The earlier name of CheckReport.
Report = CheckReport

__all__ = ["ERROR", "FAULT", "NOTE", "UNREACHABLE", "CheckReport", "Finding", "Report", "Section", "check"]
