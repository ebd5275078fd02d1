"""Is a configuration right, and do its pools answer? Nothing is submitted."""

from .findings import ERROR, FAULT, NOTE, UNREACHABLE, Finding, Report, Section
from .review import check

__all__ = ["ERROR", "FAULT", "NOTE", "UNREACHABLE", "Finding", "Report", "Section", "check"]
