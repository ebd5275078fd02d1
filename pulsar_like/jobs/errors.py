"""What can be wrong with a request for a named job."""

from ..htcondor import ConfigurationError


class NoSuchJob(ConfigurationError):
    """The store has no job of that name, or no longer has it."""


class JobExists(ConfigurationError):
    """The name belongs to a job that was asked to do something else."""


class JobNotFinished(ConfigurationError):
    """Only a finished job can be forgotten."""
