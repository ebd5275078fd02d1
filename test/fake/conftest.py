import pytest
from support.clients import connected

from pulsar_like.htcondor.core.destination import ScheddRoute
from pulsar_like.htcondor.testing import FakeSchedd

REAL = [pytest.param(kind, marks=pytest.mark.daemons) for kind in ("helper", "in_process", "tools")]


@pytest.fixture
def schedd():
    with FakeSchedd() as fake:
        yield fake


@pytest.fixture(params=["fake", *REAL])
def client(request):
    if request.param == "fake":
        yield FakeSchedd()
        return
    with connected(ScheddRoute(request.param, str(request.getfixturevalue("pool").config_file))) as real:
        yield real
