"""Managers run batches of jobs somewhere. They are built from YAML, and other packages can add types."""

from .base import ManagerInterface
from .config import Config, ManagerConfig, build_managers, load_config
from .config import ConfigSource as ConfigSource
from .config import manager_config as manager_config
from .local import LocalManager
from .queued import QueuedCondorManager, QueuedHTCondorManager
from .scripted import ScriptedManager

__all__ = [
    "Config",
    "LocalManager",
    "ManagerConfig",
    "ManagerInterface",
    "QueuedCondorManager",
    "QueuedHTCondorManager",
    "ScriptedManager",
    "build_managers",
    "load_config",
]
