"""Defines the errors that a request for a named job can raise."""

from ..htcondor import ConfigurationError, PulsarLikeError


class NoSuchJob(ConfigurationError):
    """The store has no job of that name, or no longer has it."""


class JobExists(ConfigurationError):
    """The name belongs to a job that was asked to do something else."""


class JobNotFinished(ConfigurationError):
    """A job cannot be forgotten while it is unfinished, or while another job waits for it."""


class DriverError(PulsarLikeError):
    """The driver that is to send detached jobs could not be started. The jobs are on record all the same."""
