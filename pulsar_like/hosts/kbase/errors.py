"""The resolver raises these errors when it cannot give a cluster id."""

from ...htcondor import PulsarLikeError


class WillNeverHaveId(PulsarLikeError):
    """The job has been given up. This is final: no id is recorded for it afterwards."""


class MayStillBeSubmitting(PulsarLikeError):
    """HTCondor does not have the job, which is too young to give up. Ask again later."""


class ClusterIdConflict(PulsarLikeError):
    """The job's cluster-id list or its state has changed since it was read. Nothing was written."""


class JobNotInDatabase(PulsarLikeError, LookupError):
    """The database has no such job, or has it for another site."""
