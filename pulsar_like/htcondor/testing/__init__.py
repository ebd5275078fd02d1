"""A schedd in memory, with which a host can test its adapter where there is no HTCondor."""

from .job import FakeJob
from .schedd import FakeSchedd
from .timer import FakeTimer

__all__ = ["FakeJob", "FakeSchedd", "FakeTimer"]
