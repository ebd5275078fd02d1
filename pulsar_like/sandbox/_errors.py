from ..htcondor.errors import PulsarLikeError


class SandboxError(PulsarLikeError):
    """A private pool could not be installed, started, used or stopped."""
