"""Runs Python functions as jobs. It needs cloudpickle, which the extra `functions` installs."""

from .errors import JobFailed
from .executor import Executor

__all__ = ["Executor", "JobFailed"]
