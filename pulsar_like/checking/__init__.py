"""Checks a configuration and its pools, and lists their queues. It changes nothing."""

from .findings import ERROR, FAULT, NOTE, UNREACHABLE, CheckReport, Finding, Section
from .queues import QueuedJob, ScheddQueue, queues
from .review import check

__all__ = [
    "ERROR",
    "FAULT",
    "NOTE",
    "UNREACHABLE",
    "CheckReport",
    "Finding",
    "QueuedJob",
    "ScheddQueue",
    "Section",
    "check",
    "queues",
]
