"""Durable jobs: each has a name and any number of subjobs, and outlives the process that submitted it."""

from .client import Client
from .errors import DriverError, JobExists, JobNotFinished, NoSuchJob
from .job import Job
from .listing import JobListing
from .output import Output
from .recovery import Reconciliation
from .results import WAITING, Changes, Report, Requested, Result, RowUpdate
from .usage import ResourceUsage, UsageReport

__all__ = [
    "WAITING",
    "Changes",
    "Client",
    "DriverError",
    "Job",
    "JobExists",
    "JobListing",
    "JobNotFinished",
    "NoSuchJob",
    "Output",
    "Reconciliation",
    "Report",
    "Requested",
    "ResourceUsage",
    "Result",
    "RowUpdate",
    "UsageReport",
]
