"""These pytest fixtures give a test session a real HTCondor pool."""

import os
from collections.abc import Iterator, Sequence
from typing import NoReturn

import pytest

from . import Sandbox, SandboxError

__all__ = ["htcondor_pool", "htcondor_pool_config", "unavailable"]


def unavailable(reason: str) -> NoReturn:
    """Skip the test. Under CI=true fail it, since a skip there would pass for success."""
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def htcondor_pool_config() -> Sequence[str]:
    """Return extra lines of HTCondor configuration for `htcondor_pool`. Override it in a conftest.py."""
    return ()


@pytest.fixture(scope="session")
def htcondor_pool(htcondor_pool_config: Sequence[str]) -> Iterator[Sandbox]:
    """Yield a started Sandbox. os.environ is left alone: give clients its `environ` or `config_file`."""
    try:
        pool = Sandbox(config=htcondor_pool_config).start()
    except SandboxError as error:
        unavailable(f"no HTCondor pool: {error}")
    with pool:
        yield pool
