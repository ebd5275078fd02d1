from importlib.metadata import PackageNotFoundError, version

import pytest

from pulsar_like.sandbox.pytest_plugin import unavailable


@pytest.fixture(scope="session", autouse=True)
def pulsar_is_installed():
    try:
        version("pulsar-app")
    except PackageNotFoundError:
        unavailable("pulsar-app is not installed")


@pytest.fixture(scope="session")
def plug(pulsar_is_installed):
    from hosts.pulsar_server import plugged

    with plugged():
        yield
