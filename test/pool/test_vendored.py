"""Copies of the shared module at work, on old Pythons that do not have pulsar_like."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from support import pools, pythons, wait_for

from pulsar_like.vendoring import PARTS, mirror

PAGE = Path(__file__).parents[2] / "docs/vendoring.md"
NAMES = ["batch", "myhost.vendor.condor"]
ALONE = "import importlib.util, sys; assert not importlib.util.find_spec('pulsar_like'); sys.path.insert(0, '.')\n"

RUN_A_JOB = """
import glob, json, time
import {name} as copy

engine = copy.Engine(copy.FileLedger("ledger"), copy.Destination({settings}))
engine.launch(dict(job=copy.JobSpec(["sh", "-c", "echo hello; exit 3"], stdout="out", log="events.log")))
children = [pid for path in glob.glob("/proc/self/task/*/children") for pid in open(path).read().split()]
commands = [open("/proc/%s/cmdline" % pid).read() for pid in children]
while not engine.status(["job"])["job"].final:
    time.sleep(0.1)
print(json.dumps([engine.status(["job"])["job"].as_dict(), commands]))
engine.shutdown()
"""

READ_A_LOG = """
import json, pkgutil
import {name} as copy

names = [module.name for module in pkgutil.walk_packages(copy.__path__, "{name}.")]
for name in names:
    importlib.import_module(name)
print(json.dumps([[status.as_dict() for status in copy.explain("events.log")], names]))
"""


@pytest.fixture(scope="module")
def python38(tmp_path_factory):
    return pythons.environment("3.8", tmp_path_factory.mktemp("python38"), "htcondor")


@pytest.fixture(scope="module")
def python37(tmp_path_factory):
    return pythons.environment("3.7", tmp_path_factory.mktemp("python37"))


def vendored(directory, name, **parts):
    package = directory.joinpath(*name.split("."))
    mirror(package, **parts)
    for parent in package.relative_to(directory).parents[:-1]:
        # Every import of the host leaves a mark, and the helper process is not to make one.
        (directory / parent / "__init__.py").write_text(f"open({str(directory / 'imports')!r}, 'a').write('x')\n")
    return package


def run(python, directory, code):
    done = subprocess.run(
        [python, "-I", "-c", ALONE + code], cwd=directory, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", NAMES)
def test_a_copy_runs_a_job_through_its_helper_on_python_38(python38, pool, tmp_path, name):
    package = vendored(tmp_path, name)
    status, [helper] = json.loads(run(python38, tmp_path, RUN_A_JOB.format(name=name, settings={})))
    assert (status["state"], status["failure"], status["exit_code"]) == ("failed", "exit_code", 3)
    assert (tmp_path / "out").read_text() == "hello\n"
    assert helper.startswith(str(python38)) and str(package) in helper
    assert "".join(path.read_text() for path in tmp_path.glob("imports")) == "x" * name.count(".")


def test_a_copy_runs_a_job_through_the_tools_on_python_37(python37, pool, tmp_path):
    vendored(tmp_path, NAMES[1], add=["tools"], omit=PARTS.keys() - {"tools"})
    code = RUN_A_JOB.format(name=NAMES[1], settings={"htcondor_client": "tools"})
    status, _ = json.loads(run(python37, tmp_path, code))
    assert (status["state"], status["failure"], status["exit_code"]) == ("failed", "exit_code", 3)
    assert (tmp_path / "out").read_text() == "hello\n"


def test_a_copy_imports_and_reads_a_log_on_python_37(python37, pool, tmp_path):
    description = f"executable = /bin/false\ninitialdir = {tmp_path}\nlog = events.log\nqueue\n"
    (tmp_path / "job.sub").write_text(description)
    pool.run("condor_submit", tmp_path / "job.sub")
    wait_for(lambda: not pools.queue(pool))
    for name in NAMES:
        package = vendored(tmp_path, name, add=PARTS)
        [status], imported = json.loads(run(python37, tmp_path, READ_A_LOG.format(name=name)))
        assert (status["state"], status["failure"], status["exit_code"]) == ("failed", "exit_code", 1)
        assert len(imported) + 1 == len(list(package.rglob("*.py")))


def test_the_adapter_in_the_manual(python38, pool, tmp_path):
    adapter, use = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)
    (vendored(tmp_path, "myhost.condor").parent / "runner.py").write_text(adapter)
    greet, fail, slow, unwanted = lines = run(python38, tmp_path, use).splitlines()
    assert greet.startswith("greet done") and (tmp_path / "tasks/greet/out").read_text() == "hello\n"
    assert fail.startswith("fail error") and "code 3" in fail
    assert slow.startswith("slow error") and "request_walltime" in slow
    assert unwanted.startswith("unwanted stopped")
    pools.assert_empty(pool)
    # Another process gives the same answers, and starts nothing again.
    submitted = len(pools.history(pool))
    assert run(python38, tmp_path, use).splitlines() == lines
    assert (len(pools.history(pool)), pools.queue(pool)) == (submitted, [])
