"""The metrics of real processes, whose schedd is in memory."""

import json
import os
import socket
import subprocess
import sys

import pytest
from support import wait_for
from support.programs import free_ports, listening_on
from support.scraping import Metrics, scrape

from pulsar_like import checking

#: It ends one job well and one badly, leaves one queued, and then runs the lines that it is sent.
PROGRAM = """
import json, logging, os, sys, tempfile
from pulsar_like import JobSpec
from pulsar_like.htcondor.testing import FakeSchedd
from pulsar_like.managers.queued import QueuedHTCondorManager

logging.basicConfig()
exec(sys.argv[2])
with FakeSchedd() as schedd:
    manager = QueuedHTCondorManager("m", json.loads(sys.argv[1]), directory=tempfile.mkdtemp(dir="."))
    manager.launch({name: JobSpec(["/bin/true"]) for name in "abc"})
    schedd.job("a").finish(), schedd.job("b").finish(exit_code=3)
    print(*(status.state for status in manager.status(list("abc")).values()), flush=True)
    for line in sys.stdin:
        exec(line)
"""


@pytest.fixture
def start(tmp_path):
    processes = []

    def start(setting, prelude=""):
        command = [sys.executable, "-c", PROGRAM, json.dumps({"metrics": setting}), prelude]
        with open(tmp_path / "log", "a") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            processes.append(process := subprocess.Popen(command, cwd=tmp_path, text=True, bufsize=1, **pipes))
        assert process.stdout.readline() == "complete failed queued\n", start.log()
        return process

    start.log = (tmp_path / "log").read_text
    yield start
    for process in processes:
        process.kill(), process.communicate()


@pytest.fixture
def port():
    return free_ports(1)[0]


def figures(read):
    return read("outcomes_total", failure="exit_code", manager="m"), read("jobs", state="queued")


def test_processes_share_a_port_and_another_takes_it_over(start, port):
    first = start(port)
    wait_for(lambda: figures(scrape(port)) == (1, 1))
    assert listening_on(port) == {"127.0.0.1"}
    start(f"127.0.0.1:{port}")
    wait_for(lambda: figures(scrape(port)) == (2, 2))
    first.kill()
    wait_for(lambda: figures(scrape(port)) == (2, 1))
    read = scrape(port)
    assert read("submit_seconds_count") == read("submit_seconds_bucket", le="+Inf") == 2
    assert read("outcomes_total", failure="memory") == 0 and start.log() == ""


def test_short_processes_add_up_in_a_file_that_survives_damage(start, tmp_path):
    path = tmp_path / "jobs.prom"
    (tmp_path / "jobs.prom.json").write_text('{"counts": [[')
    for _ in range(2):
        start(str(path)).communicate()
    assert figures(Metrics(path.read_text())) == (2, None)
    assert "is damaged" in start.log()


def test_a_forked_child_counts_nothing_twice_and_serves_when_its_parent_has_gone(start, port):
    process = start(port)
    wait_for(lambda: figures(scrape(port)) == (1, 1))
    child = "(manager.kill(['c']), os.read(0, 1), os._exit(0))"
    process.stdin.write(f"os.fork() and os._exit(0) or {child}\n")
    process.wait()  # A request that the parent accepted just before the fork would never be answered.
    wait_for(lambda: scrape(port)("outcomes_total", state="cancelled") == 1)
    assert scrape(port)("outcomes_total") == 3


def test_errors_of_the_schedd_and_the_store_are_counted(start, port):
    process = start(port)
    process.stdin.write("schedd.fail_next('commit_late', 'submit'); manager.launch({'d': JobSpec(['/bin/true'])})\n")
    process.stdin.write("import shutil; shutil.rmtree(manager.directory); open(manager.directory, 'w')\n")
    process.stdin.write("import threading; threading.Thread(target=manager.kill, args=[['e']], daemon=True).start()\n")
    wait_for(lambda: scrape(port)("store_errors_total"))
    assert scrape(port)("schedd_errors_total") == 1


def test_a_port_that_is_taken_stops_no_job_and_is_used_once_it_is_free(start, port):
    with socket.create_server(("127.0.0.1", port)):
        start(port)
        wait_for(lambda: f"cannot be served on 127.0.0.1 port {port}: [Errno 98]" in start.log())
    wait_for(lambda: figures(scrape(port)) == (1, 1))
    assert start.log().count("\n") == 1


def test_without_a_home_directory_a_process_serves_its_own(start, port, home):
    home.write_text("")
    start(port)
    wait_for(lambda: figures(scrape(port)) == (1, 1))
    assert "only this process's are served" in start.log()


def test_a_missing_extra_or_a_bad_value_stops_no_job(start, port):
    start(port, "sys.modules['prometheus_client'] = None"), start("everywhere")
    assert "pulsar_like[metrics]" in start.log() and "metrics = 'everywhere': expected a port" in start.log()


@pytest.mark.parametrize("value, faults", [(70000, 1), ("relative.prom", 1), (False, 0), ("[::1]:9000", 0)])
def test_check_judges_the_setting_and_opens_nothing(value, faults, home):
    manager = {"type": "queued_htcondor", "htcondor_config": os.devnull, "metrics": value}
    [section] = checking.check({"manager": manager}).sections
    assert sum("without metrics" in finding.message for finding in section.findings) == faults
    assert not (home / "metrics").exists()
