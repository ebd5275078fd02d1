"""Says why a call has no value, where the function's own exception does not."""

from typing import Any

from ..htcondor import JobStatus, PulsarLikeError


class JobFailed(PulsarLikeError):
    """The job of a call ended without a value or an exception. `status` is its outcome, and `failure` the kind."""

    def __init__(self, status: JobStatus) -> None:
        super().__init__(status.message)
        self.status = status
        self.failure = status.failure

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.status,)


class RemoteTraceback(Exception):
    """Holds the traceback of an exception as the job printed it. It is that exception's `__cause__`."""

    def __str__(self) -> str:
        return f'\n"""\n{self.args[0]}"""'
