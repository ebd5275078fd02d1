"""Durable jobs: each has a name and any number of subjobs, and outlives the process that submitted it."""

from .client import Client, Reconciliation
from .errors import JobExists, JobNotFinished, NoSuchJob
from .job import Job
from .results import Report, Result

__all__ = ["Client", "Job", "JobExists", "JobNotFinished", "NoSuchJob", "Reconciliation", "Report", "Result"]
