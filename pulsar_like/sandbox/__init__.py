"""Runs a real, private HTCondor pool, for trying things and for tests."""

from ._errors import SandboxError
from ._pool import Sandbox

__all__ = ["Sandbox", "SandboxError"]
