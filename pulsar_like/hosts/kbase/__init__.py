"""Cluster ids, dead subjobs and stats for a service that keeps its jobs in MongoDB as KBase's CDM Task Service does."""

from .asynchronous import AsyncResolver
from .errors import ClusterIdConflict, MayStillBeSubmitting, NoSuchJob, WillNeverHaveId
from .ledger import JobLedger
from .resolver import Resolver

__all__ = [
    "AsyncResolver",
    "ClusterIdConflict",
    "JobLedger",
    "MayStillBeSubmitting",
    "NoSuchJob",
    "Resolver",
    "WillNeverHaveId",
]
