"""pulsar_like's shared module: all that it knows of HTCondor, and nothing of any application.

Applications may keep a copy of this package under any name. MIT licence: see LICENSE beside this file. Two rules:

1. It keeps to Python 3.7 syntax, the standard library and relative imports.
2. Change it upstream, in pulsar_like, then mirror it byte for byte with `pulsar-like vendor`. Never edit a copy.
"""

from contextlib import suppress as _suppress

from .core.attempt import Attempt
from .core.destination import Destination
from .core.errors import (
    AccessDenied,
    ConfigurationError,
    PulsarLikeError,
    ScheddError,
    ScheddFull,
    ScheddUnreachable,
    StoreError,
    StoreUnavailable,
    SubmitRejected,
)
from .core.holds import (
    HOLD_REASON_EXECUTE_DURATION,
    HOLD_REASON_JOB_DURATION,
    HOLD_REASON_JOB_POLICY,
    HOLD_REASON_OUT_OF_RESOURCES,
    HOLD_REASON_SPOOLING,
    HOLD_REASON_STARTD_POLICY,
    HOLD_REASON_SUBMITTED_ON_HOLD,
    HOLD_REASON_SYSTEM_POLICY,
    HOLD_REASON_USER,
)
from .core.mistakes import stray_settings
from .core.retrying import Timer, retry_store
from .core.settings import overlaid, own_settings, with_absolute_paths
from .core.spec import JobSpec
from .core.status import (
    CANCELLED,
    COMPLETE,
    FAILED,
    FAILURE_DISK,
    FAILURE_EXECUTABLE,
    FAILURE_EXIT_CODE,
    FAILURE_FILES,
    FAILURE_HOLD,
    FAILURE_KILLED,
    FAILURE_MEMORY,
    FAILURE_REMOVED,
    FAILURE_SUBMIT,
    FAILURE_UNKNOWN,
    FAILURE_WALLTIME,
    HELD,
    LOST,
    QUEUED,
    RUNNING,
    SUBMITTING,
    JobStatus,
    Usage,
)
from .core.values import parse_duration
from .engine.engine import Census, Engine
from .engine.observer import Observer
from .eventlog.summary import EventLogSummary
from .ledger.base import Change, Ledger, MemoryLedger
from .ledger.files import FileLedger

# A copy may leave out each of these parts, and then lacks its names.
with _suppress(ModuleNotFoundError):
    from .embed.scripts import Script, ScriptEngine, cluster_id
with _suppress(ModuleNotFoundError):
    from .embed.clusters import Clusters, FoundProcs
    from .embed.procs import NO_RECORD, Proc
with _suppress(ModuleNotFoundError):
    from .policy.explain import explain, summarize

__version__ = "0.1.0"

__all__ = [
    "CANCELLED",
    "COMPLETE",
    "FAILED",
    "FAILURE_DISK",
    "FAILURE_EXECUTABLE",
    "FAILURE_EXIT_CODE",
    "FAILURE_FILES",
    "FAILURE_HOLD",
    "FAILURE_KILLED",
    "FAILURE_MEMORY",
    "FAILURE_REMOVED",
    "FAILURE_SUBMIT",
    "FAILURE_UNKNOWN",
    "FAILURE_WALLTIME",
    "HELD",
    "HOLD_REASON_EXECUTE_DURATION",
    "HOLD_REASON_JOB_DURATION",
    "HOLD_REASON_JOB_POLICY",
    "HOLD_REASON_OUT_OF_RESOURCES",
    "HOLD_REASON_SPOOLING",
    "HOLD_REASON_STARTD_POLICY",
    "HOLD_REASON_SUBMITTED_ON_HOLD",
    "HOLD_REASON_SYSTEM_POLICY",
    "HOLD_REASON_USER",
    "LOST",
    "NO_RECORD",
    "QUEUED",
    "RUNNING",
    "SUBMITTING",
    "AccessDenied",
    "Attempt",
    "Census",
    "Change",
    "Clusters",
    "ConfigurationError",
    "Destination",
    "Engine",
    "EventLogSummary",
    "FileLedger",
    "FoundProcs",
    "JobSpec",
    "JobStatus",
    "Ledger",
    "MemoryLedger",
    "Observer",
    "Proc",
    "PulsarLikeError",
    "ScheddError",
    "ScheddFull",
    "ScheddUnreachable",
    "Script",
    "ScriptEngine",
    "StoreError",
    "StoreUnavailable",
    "SubmitRejected",
    "Timer",
    "Usage",
    "cluster_id",
    "explain",
    "overlaid",
    "own_settings",
    "parse_duration",
    "retry_store",
    "stray_settings",
    "summarize",
    "with_absolute_paths",
]
__all__[:] = [name for name in __all__ if name in globals()]
