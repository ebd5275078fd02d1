"""Run jobs on HTCondor: the true outcome, no job lost or started twice, the same answer in every host."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .htcondor import (
    ConfigurationError,
    JobSpec,
    JobStatus,
    PulsarLikeError,
    ScheddError,
    StoreError,
    __version__,
    explain,
)

if TYPE_CHECKING:
    from .functions import Client, Executor, JobFailed
    from .jobs import Job, JobExists, JobNotFinished, NoSuchJob, Report, Result
    from .managers import ManagerInterface, build_managers

__all__ = [
    "Client",
    "ConfigurationError",
    "Executor",
    "Job",
    "JobExists",
    "JobFailed",
    "JobNotFinished",
    "JobSpec",
    "JobStatus",
    "ManagerInterface",
    "NoSuchJob",
    "PulsarLikeError",
    "Report",
    "Result",
    "ScheddError",
    "StoreError",
    "__version__",
    "build_managers",
    "explain",
]
_PACKAGES = {
    "Client": ".functions",
    "Executor": ".functions",
    "JobFailed": ".functions",
    "ManagerInterface": ".managers",
    "build_managers": ".managers",
}


def __getattr__(name: str) -> Any:
    # A host's adapter needs the shared module alone, so the rest is imported only when it is used.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_PACKAGES.get(name, ".jobs"), __name__), name)
