from ..htcondor import ScheddError


class SandboxError(ScheddError):
    """A private pool could not be installed, started, used or stopped."""
