"""Our Snakemake plugin beside snakemake-executor-plugin-htcondor: python -m benchmarks.snakemake speed|scenarios

Both plugins have to be installed in this environment, so that every job pays the same to start Snakemake.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from hosts.scenarios import SCENARIOS, Trial
from hosts.snakemake_runs import OURS, Plugin, Workflow, run_table
from support import pools

from pulsar_like.sandbox import Sandbox

from .__main__ import row
from .compare_hosts import verdict, with_leftovers

JOBS = 200
_SNAKEFILE = f"""
rule all:
    input: expand("{{n}}.out", n=range({JOBS}))
rule one:
    output: "{{n}}.out"
    resources: request_memory="512MB"
    shell: "echo {{wildcards.n}} > {{output}}"
"""


def their_resources(settings):
    """Say a trial's settings in that plugin's words. It quotes the text of any command that it has no resource for."""
    resources = {}
    for key, value in settings.items():
        if key.startswith("+"):
            resources[f"classad_{key[1:]}"] = 1 if value == "true" else value.strip('"')
        elif key == "request_walltime":
            resources["allowed_job_duration"] = value  # It ignores Snakemake's `runtime`.
        elif key == "job_lease_duration":
            resources[f"htcondor_submit_{key}"] = int(value)
        elif key == "transfer_input_files":
            # With a shared filesystem it transfers no files, so these go straight into the job's ad.
            resources.update(classad_TransferInput=value, classad_ShouldTransferFiles="YES")
            resources.update(classad_WhenToTransferOutput="ON_EXIT")
        elif key in ("request_memory", "requirements", "allowed_execute_duration"):
            resources[key] = value
    return resources


THEIRS = Plugin(["--executor", "htcondor"], "htcondor2:Schedd", their_resources)
IMPATIENT = THEIRS._replace(arguments=[*THEIRS.arguments, "--htcondor-held-timeout", "2"])
COLUMNS = {"theirs": THEIRS, "theirs-2s": IMPATIENT, "ours": OURS}


def speed(directory, repeat):
    seconds, loads = {"ours": [], "theirs": []}, []
    with Sandbox() as pool:
        for turn in range(repeat):
            for name in reversed(seconds) if turn % 2 else seconds:
                with Workflow(directory / f"{name}-{turn}", pool, _SNAKEFILE, COLUMNS[name]) as workflow:
                    began = time.perf_counter()
                    assert workflow.start().wait() == 0, workflow.log()
                    seconds[name].append(time.perf_counter() - began)
                    loads.append(os.getloadavg()[0])
                    assert len(list(workflow.directory.glob("*.out"))) == JOBS
                print(name, f"{seconds[name][-1]:.1f} s at a load of {loads[-1]:.1f}", file=sys.stderr, flush=True)
    row(f"A Snakemake workflow of {JOBS} jobs", seconds["ours"], seconds["theirs"], at_most=1)
    print(f"The load average was {statistics.median(loads):.1f}.")


def scenarios(directory, plugin, patience):
    """Return what is wrong with the plugin's answer in each scenario."""
    # That plugin can give an attribute a number, but not `true`.
    policy = [line.replace("HoldMe =?= true", "HoldMe =!= undefined") for line in pools.SITE_POLICY]
    with Sandbox(config=policy) as pool:
        trials = [Trial(scenario, pool, directory) for scenario in SCENARIOS]
        told = run_table(directory, trials, plugin, patience)
        print(*told.items(), sep="\n", file=sys.stderr)
        faults = {trial.scenario.name: verdict(trial, lambda t=trial: told[t.scenario.name]) for trial in trials}
        return with_leftovers(faults, trials)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("speed", "scenarios"))
    parser.add_argument("--repeat", type=int, default=3, help="runs of the workflow with each plugin")
    parser.add_argument("--only", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    parser.add_argument("--patience", type=float, default=180, help="seconds after which a job is said never to end")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if options.what == "speed":
            return speed(Path(directory), options.repeat)
        results = {name: scenarios(Path(directory, name), COLUMNS[name], options.patience) for name in options.only}
    print(f"| Scenario | {' | '.join(results)} |")
    for scenario in SCENARIOS:
        print(f"| {scenario.title} |", *(f"{', '.join(f[scenario.name]) or 'right'} |" for f in results.values()))
    print("| **Right** |", *(f"**{list(f.values()).count([])} of {len(f)}** |" for f in results.values()))


if __name__ == "__main__":
    main()
