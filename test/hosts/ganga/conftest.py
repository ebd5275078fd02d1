import pytest
from hosts.ganga.session import GANGA, Session

from pulsar_like.sandbox.pytest_plugin import unavailable


@pytest.fixture(scope="session", autouse=True)
def installed():
    if not GANGA.exists():
        unavailable("Ganga is not installed in this environment")


@pytest.fixture
def start(pool, tmp_path):
    """Starts a session. Those of one test share their jobs."""
    sessions = []
    yield lambda **options: sessions.append(Session(pool, tmp_path / "ganga", **options)) or sessions[-1]
    for session in sessions:
        session.__exit__()
