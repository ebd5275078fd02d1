import pytest

from pulsar_like import Executor


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["local", pytest.param("queued_htcondor", marks=pytest.mark.daemons)])
def config(request):
    if request.param != "local":
        request.getfixturevalue("pool")
    return {"manager": {"type": request.param}}


@pytest.fixture
def executor(config):
    executor = Executor(config)
    yield executor
    executor.terminate_workers()
