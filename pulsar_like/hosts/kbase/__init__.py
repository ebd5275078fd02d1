"""Resolves cluster ids, fails dead subjobs and fills in stats, for a service like KBase's CDM Task Service."""

from .asynchronous import AsyncResolver
from .errors import ClusterIdConflict, JobNotInDatabase, MayStillBeSubmitting, WillNeverHaveId
from .ledger import JobLedger
from .resolver import Resolver
from .schema import Schema

#: The earlier name of JobNotInDatabase.
NoSuchJob = JobNotInDatabase

__all__ = [
    "NoSuchJob",
    "AsyncResolver",
    "ClusterIdConflict",
    "JobLedger",
    "MayStillBeSubmitting",
    "JobNotInDatabase",
    "Resolver",
    "Schema",
    "WillNeverHaveId",
]
