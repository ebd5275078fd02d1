"""The package as users get it, away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from pulsar_like.sandbox.pytest_plugin import unavailable

CHECKOUT = Path(__file__).parents[2]
# Without the bindings, the job reaches the pool through HTCondor's tools.
WITHOUT_EXTRAS = """
from pulsar_like import *

with Client() as client:
    print(client.submit(["sh", "-c", "test $_CONDOR_SLOT"]).wait().state)
try:
    Executor()
except ModuleNotFoundError as error:
    print("The extra is named:", "extra `functions`" in str(error))
"""


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_a_job_runs_from_an_install(pool, tmp_path, way):
    def run(*command):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    if not (CHECKOUT / ".git").exists():
        unavailable("this is not a git checkout")
    run(sys.executable, "-m", "venv", "venv")
    source = f"git+{CHECKOUT.as_uri()}"
    if way == "wheel":
        run("venv/bin/pip", "wheel", "--no-deps", source)
        source = next(tmp_path.glob("*.whl"))
        run("venv/bin/pip", "install", source)
        assert run("venv/bin/python", "-c", WITHOUT_EXTRAS) == "complete\nThe extra is named: True\n"
        assert list(tmp_path.glob("venv/lib/*/site-packages/snakemake_executor_plugin_pulsar_like/__init__.py"))
    run("venv/bin/pip", "install", source, "htcondor")
    assert run("venv/bin/pulsar-like", "run", "--", "sh", "-c", "echo ${_CONDOR_SLOT:+on the pool}") == "on the pool\n"
    [installed] = tmp_path.glob("venv/lib/*/site-packages/pulsar_like")
    assert (installed / "py.typed").exists() and (installed / "htcondor/LICENSE").exists()
