"""An unchanged submit file gives the ads that condor_submit gives, and our outcomes."""

import signal
import sys
from pathlib import Path

import pytest
from support import pools
from support.commands import cli, cli_json, finish, start
from support.crashes import DYING
from support.submit_files import CONFIG, differences

from pulsar_like import Client, JobSpec
from pulsar_like.sandbox import Sandbox

pytestmark = pytest.mark.core

FILES = {
    "plain": """
        executable = run.sh
        arguments = "one 'two words' ""three"" $(DOLLAR)(HOME) $$(OpSys)"
        environment = "A=1 B='x y'"
        output = out.$(Cluster).$(Process)
        error = err.$INT(Process,%03d)
        log = job.log
        request_memory = 1 GB
        request_disk = 2000
        request_cpus = 2
        requirements = (Memory > 10) && \\
            OpSys == "LINUX"
        periodic_hold = NumJobStarts > 5
        periodic_remove = JobStatus == 5
        +Project = "mine-$(Step)"
        max_retries = 2
        accounting_group = physics
        queue 3
    """,
    "table": """
        executable = /bin/echo
        memory = $(size)
        request_memory = $(memory)
        arguments = $(name) $Fn(file) $(Row) $(ItemIndex) $(Step) $(request_memory) $CHOICE(Step, a, b)
        stem = ../o.$(Cluster).$(Process).txt
        output = $Fp(stem)$Fn(stem)
        initialdir = sub
        transfer_input_files = ../$(file)
        transfer_output_files = made
        transfer_output_remaps = "made = $(name).$(Step)"
        should_transfer_files = YES
        priority = $(Process)
        count = 2
        queue $(count) name, file, size from [1:] rows.txt
    """,
    "conditional": """
        include : common.inc
        if defined fast
          arguments = fast $(Item) $ENV(HOME)
        else
          arguments = slow
        endif
        queue in (a, b)
    """,
    "inline": "executable = run.sh\ninput = $(f)\narguments = $(rest)\nqueue f, rest from (\n a.in x y\n b.in z\n)\n",
    "matching": "executable = run.sh\narguments = $(f) $Fx(f)\nrank = Memory\nqueue f matching files *.in\n",
    "windows": "# M\xfcller\r\nexecutable = run.sh\r\narguments = $(SUBMIT_FILE)\r\nnice_user = true\r\nqueue\r\n",
    "command": "executable = run.sh\narguments = $(n)\ntransfer_executable = false\nqueue n from seq 3 |\n",
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sub").mkdir()
    files = {"a.in": "a", "b.in": "b", "rows.txt": "x a.in 100\ny a.in 200M\nz b.in 1G\n"}
    files |= {"common.inc": "executable = run.sh\n", "run.sh": '#!/bin/sh\necho "$@"\n[ -e "$2" ] || [ "$1" != 1 ]\n'}
    for name, text in files.items():
        Path(name).write_text(text)
    Path("run.sh").chmod(0o755)


@pytest.fixture(scope="module")
def schedd():
    with Sandbox(config=(*pools.NO_STARTD, *CONFIG)) as pool:
        yield pool


@pytest.mark.parametrize("name", FILES)
def test_the_ads_are_those_of_condor_submit(schedd, name, monkeypatch):
    monkeypatch.setenv("PATH", schedd.environ["PATH"])
    Path("job.sub").write_text(FILES[name], encoding="latin-1")
    assert differences(schedd, "job.sub", "fast=yes", type="queued_condor") == (1, [])
    # The bindings fill in the default requests of their own version, which are not those of 23.9's condor_submit.
    if "CondorVersion: 23." not in schedd.run("condor_version"):
        assert differences(schedd, "job.sub", "fast=yes") == (1, [])


def test_outcomes_logs_retry_and_update(pool, tmp_path):
    Path("job.sub").write_text(
        f"executable = run.sh\narguments = $(Process) {tmp_path}/$(flag)\noutput = out.$(Cluster).$(Process)\n"
        "error = err.$INT(Cluster,%05d).$(Process)\n"
        "log = job.log\nqueue 2\nif false\nqueue 9\nendif\narguments = last $(Process)\nqueue\n"
    )
    command = ("--name", "job", "job.sub", "flag=mended")
    assert [row["failure"] for row in cli_json("run", *command, code=1)["subjobs"]] == [None, "exit_code", None]
    Path("mended").touch()
    cli("retry", "job", "--memory", "64M")
    rows = cli_json("wait", "job")["subjobs"]
    assert Path(rows[2]["stdout"]).read_text() == "last 2\n"
    assert rows[1]["external_id"].endswith(".0") and cli("logs", "job", "--index", "1")[0].startswith("1 ")
    assert Path("job.log").read_text().count("Job terminated.") == 4
    assert "nothing to run" in cli("run", "--update", *command)[1]
    Path("run.sh").write_text("#!/bin/sh\necho new\n")
    assert [row["attempt"] for row in cli_json("run", "--update", *command)["subjobs"]] == [2, 3, 2]


def test_streams_that_are_named_after_the_cluster(pool):
    names = ("$Fn(x)", "$Fn(x)", "i$INT(Cluster,%05d)-$(Process)", "j$(JobId)", "j$(JobId)", "$INT(n)", "$INT(n)")
    Path("job.sub").write_text(
        "executable = run.sh\narguments = p$(Process)\nx = sub/o.$(Cluster).$(Process).txt\n"
        "n = $(Cluster) * 100 + $(Process)\n" + "".join(f"output = {name}\nqueue\n" for name in names)
    )
    rows = cli_json("run", "--name", "job", "job.sub")["subjobs"]
    assert Path(rows[1]["stdout"]).name == f"o.{rows[1]['external_id'].partition('.')[0]}.1"
    printed, notices = cli("logs", "job")
    assert [line for line in printed.splitlines() if "==>" not in line] == [f"p{n}" for n in range(5)]
    assert "$INT(n) cannot be known" in notices


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("executable = run.sh\nthis is no command\nqueue\n", ["ine 2"]),
        ("executable = run.sh\nqueue x from absent\n", ["absent"]),
        ("executable = run.sh\nqueue x matching *.none\n", ["gives no job"]),
        ("executable = run.sh\nqueue x from (\n a\n\n b\n)\n", ["empty line"]),
        ("executable = run.sh\nhold = true\nqueue\n", ["hold cannot"]),
        ("executable = run.sh\nmax_idle = 5\nqueue 9\n", ["max_idle", "max_in_flight"]),
        ("executable = run.sh\narguments = $$([ProcId])\nqueue\n", ["ProcId", "$(Process)"]),
        ("executable = run.sh\noutput = out\nqueue 2\n", ["would both write"]),
        ("executable = run.sh\nx = $(Process)/o$(Cluster)\noutput = $Fn(x)\nqueue 2\n", ["would both write"]),
    ],
)
def test_what_cannot_be_read_or_honoured_is_refused_by_name(pool, text, words):
    Path("job.condor").write_text(text)
    error = cli("run", "job.condor", code=2)[1]
    assert all(word in error for word in words), error
    assert cli_json("status") == [] and pools.queue(pool) == []


def test_a_dag_and_the_local_manager_are_refused():
    Path("flow.dag").write_text("JOB a job.sub\n")
    Path("job.sub").write_text(FILES["matching"])
    Path("local.yml").write_text("manager: {type: local}\n")
    assert "condor_submit_dag" in cli("run", "flow.dag", code=2)[1]
    assert "needs HTCondor" in cli("run", "-c", "local.yml", "job.sub", code=2)[1]


def test_3000_procs_are_each_queued_once_through_kills(schedd, monkeypatch):
    for name, value in schedd.environ.items():
        monkeypatch.setenv(name, value)
    Path("job.sub").write_text("executable = run.sh\narguments = $(Process)\nqueue 3000\n")
    command = ("submit", "--name", "job", "job.sub")
    for when in ("after submit#1", "before edit#2", "before submit#1"):
        finish(start(*command, program=[sys.executable, DYING, when]), -signal.SIGKILL)
    cli(*command)
    free = pools.queue(schedd, 'JobStatus == 1 && PulsarLikeBarrier == "open"', "Args")
    assert sorted(int(ad["Args"]) for ad in free) == list(range(3000))
    cli("cancel", "job")


def test_rows_that_differ_only_in_their_settings_values_are_one_cluster(schedd):
    work = [
        JobSpec(["true"], settings={"+Sample": f'"s{n}"', "priority": n, "rank": f"Memory * {n}"}) for n in range(30)
    ]
    with Client({"manager": {"htcondor_config": str(schedd.config_file)}}) as client:
        job = client.submit(work)
        job.wait_submitted()
        ads = pools.queue(schedd, "JobStatus == 1", "Sample", "JobPrio")
        job.cancel()
    assert len({ad["ClusterId"] for ad in ads}) == 1
    assert sorted((ad["JobPrio"], ad["Sample"]) for ad in ads) == [(n, f"s{n}") for n in range(30)]
