import os
import signal
import uuid

import pytest
from support import pools, sites

from pulsar_like.sandbox import SandboxError
from pulsar_like.sandbox.pytest_plugin import unavailable

DAEMON_FIXTURES = {"htcondor_pool", "htcondor_site", "mongod"}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No test touches the real state directory."""
    monkeypatch.setenv("PULSAR_LIKE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def htcondor_pool_config():
    return pools.SITE_POLICY


@pytest.fixture
def pool(htcondor_pool, monkeypatch):
    """The session's pool as this machine's own. Its queue is empty at the start of each test."""
    yield from pools.as_own(htcondor_pool, monkeypatch)


@pytest.fixture(scope="session")
def htcondor_site(tmp_path_factory):
    try:
        site = sites.Site(tmp_path_factory.mktemp("site")).start()
    except (SandboxError, RuntimeError) as error:
        unavailable(f"no HTCondor site: {error}")
    with site.pool:
        yield site


@pytest.fixture
def site(htcondor_site):
    """A site whose hosts share no disk. Its queue is empty at the start of each test."""
    yield htcondor_site
    pools.empty(htcondor_site.pool)


@pytest.fixture
def access_point(site):
    return site.access_point()


@pytest.fixture
def laptop(site):
    return site.laptop()


@pytest.fixture(params=["access_point", "laptop"])
def submit_host(site, request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def mongod(tmp_path_factory):
    try:
        from support.mongod import Mongod

        server = Mongod(tmp_path_factory.mktemp("mongod"))
    except (ImportError, RuntimeError) as error:
        unavailable(f"no MongoDB: {error}")
    with server:
        yield server


@pytest.fixture
def mongo_url(mongod):
    """The URL of an empty database."""
    return mongod.url(f"t{uuid.uuid4().hex}")


@pytest.fixture(params=["sqlite", pytest.param("mongo", marks=pytest.mark.daemons)])
def new_store(request, tmp_path):
    """Gives the address of another empty store each time, of either kind."""
    if request.param == "sqlite":
        return lambda: str(tmp_path / f"{uuid.uuid4().hex}.sqlite")
    server = request.getfixturevalue("mongod")
    return lambda: server.url(f"t{uuid.uuid4().hex}")


@pytest.fixture
def store(new_store):
    return new_store()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in ("pool", "mongo") or DAEMON_FIXTURES & set(item.fixturenames):
            item.add_marker("daemons")


def pytest_configure():
    # The bindings read their configuration once, when imported. It is not to be a pool that the machine may have.
    os.environ["CONDOR_CONFIG"] = os.devnull
    # A shell starts a background command with SIGINT ignored. The processes that get Ctrl-C here would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
