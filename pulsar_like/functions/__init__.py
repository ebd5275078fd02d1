"""Runs Python functions as jobs. It needs cloudpickle, which the extra `functions` installs."""

from .client import Client
from .errors import JobFailed
from .executor import Executor

__all__ = ["Client", "Executor", "JobFailed"]
