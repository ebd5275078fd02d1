"""Resolves cluster ids, fails dead subjobs and fills in stats, for a service like KBase's CDM Task Service."""

from .asynchronous import AsyncResolver
from .errors import ClusterIdConflict, JobNotInDatabase, MayStillBeSubmitting, WillNeverHaveId
from .ledger import JobLedger
from .resolver import Resolver
from .schema import Schema

__all__ = [
    "AsyncResolver",
    "ClusterIdConflict",
    "JobLedger",
    "MayStillBeSubmitting",
    "JobNotInDatabase",
    "Resolver",
    "Schema",
    "WillNeverHaveId",
]
