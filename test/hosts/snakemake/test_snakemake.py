"""Resources, groups, retries, Ctrl-C and kills, in an unmodified Snakemake on a real pool."""

import os
import re
import shlex
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from hosts.snakemake_runs import OURS, Workflow
from support import pools, wait_for

PAGE = Path(__file__).parents[3] / "docs/snakemake.md"
WAITING = """
rule wait:
    output: "{name}.out"
    shell: "echo $$ >> {wildcards.name}.pids; echo partial > {output}; until [ -e finish ]; do sleep 0.1; done; " \\
        "echo done >> {output}"
"""


@pytest.fixture
def mark():
    """Gives the options that mark a test's jobs and the constraint that finds them, since tests share the pool."""
    value = f'"{uuid.uuid4().hex}"'
    return OURS._replace(arguments=[*OURS.arguments, f"+Mark={value}"]), f"Mark =?= {value}"


def pids(path):
    return list(map(int, path.read_text().split())) if path.exists() else []


def is_running(pid):
    return Path(f"/proc/{pid}").exists()


def test_the_manuals_example(htcondor_pool, tmp_path):
    blocks = re.findall(r"(?s)```\w+\n# ([\w./]+)\n(.*?)```", PAGE.read_text())
    workflow = Workflow(tmp_path, htcondor_pool, "")
    for name, text in blocks:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    [command] = re.findall(r"(?m)^snakemake --profile.*", PAGE.read_text())
    subprocess.run([sys.executable, "-m", *shlex.split(command)], cwd=tmp_path, env=workflow.env, check=True)
    assert [(tmp_path / f"{name}.txt").read_text() for name in "ab"] == ["a\n", "b\n"]
    constraint, asked = f'Iwd == "{tmp_path}"', ("RequestCpus", "RequestMemory", "RequestDisk", "Project", "JobPrio")
    wait_for(lambda: len(pools.history(htcondor_pool, constraint)) == 2)
    ads = pools.history(htcondor_pool, constraint, *asked)
    assert {tuple(ad[name] for name in asked) for ad in ads} == {(2, 512, 1024 * 1024, "imaging", 5)}
    assert len({ad["ClusterId"] for ad in ads}) == 1 and not list(tmp_path.glob(".snakemake/pulsar-like/runs/*"))


def test_retries_groups_managers_and_variables(htcondor_pool, tmp_path, mark):
    plugin, ours = mark
    snakefile = """
    rule all:
        input: "grown", "second", "variables", "broken", "raised"
    rule grow:
        output: "grown"
        retries: 1
        resources:
            mem_mib=lambda wildcards, attempt: 128 * 8 ** (attempt - 1),
            submit_requirements="PartitionableSlot =?= true || Memory < 2 * RequestMemory",
            submit_batch_name="grow",
        run:
            kept = b"x" * 300_000_000
            __import__("time").sleep(600 if resources.mem_mib < 300 else 0)
            shell("touch {output}")
    rule first:
        output: "first"
        group: "pair"
        shell: "echo $_CONDOR_SCRATCH_DIR > {output}"
    rule second:
        input: "first"
        output: "second"
        group: "pair"
        shell: "echo $_CONDOR_SCRATCH_DIR > {output}"
    rule variables:
        output: "variables"
        resources: pulsar_like_manager="other"
        shell: 'printf "%s|%s" "$AWKWARD" "$OVERRIDDEN" > {output}'
    rule broken:
        output: "broken"
        group: "failing"
        shell: "exit 7"
    rule raised:
        output: "raised"
        run: raise KeyError("no such sample")
    """
    directory = tmp_path / "with space"
    with Workflow(directory, htcondor_pool, snakefile, plugin) as workflow:
        (directory / "pool.yml").write_text("managers: {_default_: {}, other: {environment: {OVERRIDDEN: theirs}}}")
        workflow.env.update(AWKWARD="it's $(secret)\n`x`", OVERRIDDEN="ours")
        log = workflow.run("--keep-going", "--pulsar-like-config", "pool.yml", code=1)
    assert "Raise request_memory" in log and (directory / "grown").exists()
    assert (directory / "first").read_text() == (directory / "second").read_text() != "\n"
    assert (directory / "variables").read_text() == "it's $(secret)\n`x`|theirs"
    assert re.search(r"The group job failing\S* failed. The rule's command exited with code 7", log)
    assert re.search("KeyError.*no such sample", workflow.told("raised").message)
    ads = wait_for(lambda: (found := pools.history(htcondor_pool, ours, "RequestMemory", "JobBatchName"))[5:] and found)
    assert sorted(ad["RequestMemory"] for ad in ads if ad.get("JobBatchName") == "grow") == [128, 1024]
    assert len(ads) == 6 and "secret" not in htcondor_pool.run("condor_history", "-long", "-constraint", ours)


def test_gpus_and_runtime_reach_the_queue_and_ctrl_c_empties_it(htcondor_pool, tmp_path, mark):
    plugin, ours = mark
    snakefile = WAITING + 'rule gpu:\n    output: "gpu"\n    resources: gpu=2, runtime="2h"\n    shell: "true"\n'
    with Workflow(tmp_path, htcondor_pool, snakefile, plugin) as workflow:
        process = workflow.start("--", "a.out", "gpu")
        [pid] = wait_for(lambda: pids(tmp_path / "a.pids"))
        [policy] = wait_for(lambda: pools.queue(htcondor_pool, f"{ours} && RequestGPUs == 2", "PeriodicHold"))
        assert "7200" in policy["PeriodicHold"]
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(120) == 1
    assert not pools.queue(htcondor_pool, ours) and not list(tmp_path.glob(".snakemake/pulsar-like/runs/*"))
    wait_for(lambda: not is_running(pid), 10)


def test_the_next_run_removes_a_killed_runs_jobs_first_and_spares_a_live_runs(htcondor_pool, tmp_path, mark):
    plugin, ours = mark
    with Workflow(tmp_path, htcondor_pool, WAITING, plugin) as workflow:
        live = workflow.start("--nolock", "--", "live.out")
        wait_for(lambda: pids(tmp_path / "live.pids"))
        killed = workflow.start("--nolock", "--", "a.out")
        [old] = wait_for(lambda: pids(tmp_path / "a.pids"))
        killed.kill()
        killed.wait()
        again = workflow.start("--nolock", "--rerun-incomplete", "--", "a.out")
        wait_for(lambda: len(pids(tmp_path / "a.pids")) == 2)
        assert not is_running(old) and len(pools.queue(htcondor_pool, ours)) == 2
        (tmp_path / "finish").touch()
        assert (again.wait(120), live.wait(120)) == (0, 0) and "Cancelled 1 job(s)" in workflow.log()
    assert (tmp_path / "a.out").read_text() == "partial\ndone\n" and len(pids(tmp_path / "live.pids")) == 1


def test_modules_are_loaded_by_an_exported_function_and_mem_takes_a_unit(htcondor_pool, tmp_path, mark):
    plugin, ours = mark
    snakefile = """
    rule loaded:
        output: "loaded"
        envmodules: "tool/1.0"
        resources: mem="1.1GB"
        shell: 'echo "${{LOADED:-nothing}} $STARTED" > {output}'
    """
    with Workflow(tmp_path / "$(work)", htcondor_pool, snakefile, plugin) as workflow:
        (tmp_path / "startup").write_text("STARTED=yes")
        workflow.env = {name: value for name, value in workflow.env.items() if not name.startswith("BASH_")}
        workflow.run("--sdm", "env-modules", code=1)
        assert "code 127" in workflow.told("loaded").message
        workflow.env["BASH_FUNC_module%%"] = """() {  [ "$1" != 'load' ] || export LOADED="$2"\n}"""
        workflow.env["BASH_ENV"] = str(tmp_path / "startup")
        workflow.run("--sdm", "env-modules")
    assert (workflow.directory / "loaded").read_text() == "tool/1.0 yes\n"
    assert wait_for(lambda: pools.history(htcondor_pool, ours, "RequestMemory"))[0]["RequestMemory"] == 1050


def test_a_snakemake_that_would_ask_for_the_wrong_memory_is_refused(tmp_path):
    old = tmp_path / "old"
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", old]
    dropped_since = ["appdirs", "reretry"]
    subprocess.run([*install, "snakemake==9.13.7", *dropped_since], check=True)
    with Workflow(tmp_path, None, WAITING) as workflow:
        workflow.env["PYTHONPATH"] = os.pathsep.join([str(old), *filter(None, [os.environ.get("PYTHONPATH")])])
        assert "needs 9.16.3 or later" in workflow.run("--", "a.out", code=1)


def test_a_machine_that_lacks_the_files_says_so(htcondor_pool, tmp_path):
    """The job script goes away while the job waits for a machine, which to the job is the same thing."""
    snakefile = 'rule far:\n    output: "far.out"\n    resources: submit_requirements="Go =?= true"\n    shell: "true"'
    with Workflow(tmp_path, htcondor_pool, snakefile) as workflow:
        process = workflow.start("--latency-wait", "1")
        job = wait_for(lambda: re.search(r"HTCondor's job (\d+\.\d+)", workflow.log()))[1]
        next(tmp_path.glob(".snakemake/tmp.*/*.sh")).unlink()
        htcondor_pool.run("condor_qedit", job, "Go", "true")
        assert process.wait(120) == 1
    assert "share no filesystem with this one, give --shared-fs-usage none" in workflow.told("far").message


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["--shared-fs-usage", "input-output"], "all or none of input-output, persistence and sources"),
        (["--immediate-submit", "--notemp"], "cannot honour --immediate-submit"),
        (["--pulsar-like-set", "request_walltime=soon"], "request_walltime = 'soon'"),
        (["--pulsar-like-set", "htcondor_config=down.conf", "outage_grace=0.1"], "message: The job could not be sub"),
    ],
    ids=["no_shared_fs", "immediate_submit", "bad_setting", "outage"],
)
def test_what_cannot_work_is_a_clear_error(tmp_path, arguments, words):
    with Workflow(tmp_path, None, WAITING) as workflow:
        (tmp_path / "down.conf").write_text(f"SCHEDD_ADDRESS_FILE = {tmp_path}/absent\nCOLLECTOR_HOST =\n")
        log = workflow.run(*arguments, "--", "a.out", code=1)
    assert words in log and "Traceback" not in log
    assert not list(tmp_path.glob(".snakemake/pulsar-like/runs/*"))


def test_an_outage_in_the_middle_of_a_batch_fails_only_the_jobs_that_were_not_sent(htcondor_pool, tmp_path):
    snakefile = """
        from pulsar_like.htcondor import ScheddError, SubmitRejected
        from pulsar_like.htcondor.schedd.helper import HelperClient

        def only_one_cluster(client, description, spool, submit=HelperClient.submit, sent=[]):
            if "queue 1" not in description.splitlines():
                raise SubmitRejected("too many jobs")
            if sent:
                raise ScheddError("no answer")
            sent.append(description)
            return submit(client, description, spool)

        HelperClient.submit = only_one_cluster

        rule touch:
            output: "{name}.out"
            resources: submit_outage_grace=0
            shell: "touch {output}"
        """
    with Workflow(tmp_path, htcondor_pool, snakefile) as workflow:
        log = workflow.run("--keep-going", "--", "a.out", "b.out", code=1)
    assert "could not be submitted: no answer" in log and len(list(tmp_path.glob("*.out"))) == 1
