"""A workflow whose jobs run on a host that sees none of its files, and has a Snakemake of its own."""

import subprocess
import sys
import sysconfig
from pathlib import Path

from hosts.snakemake_runs import Workflow
from support import pools

SNAKEFILE = """
    configfile: "config.yaml"
    include: "rules/more.smk"

    rule all:
        input: "summary.txt"

    rule split:
        input: "data/{name}.in"
        output: directory("parts/{name}")
        log: "logs/{name}.log"
        shell: "mkdir {output}; echo splitting > {log}; split -l 1 {input} {output}/; [ -e {output}/ab ]"

    rule join:
        input: "parts/{name}"
        output: temp("joined/{name}")
        group: "pair"
        shell: "cat {input}/* > {output}"

    rule shout:
        input: "joined/{name}"
        output: "loud/{name}"
        group: "pair"
        shell: "tr a-z A-Z < {input} > {output}"
"""
FILES = {
    "config.yaml": "names: [a, b]\n",
    "title.yaml": "title: Results\n",
    "rules/more.smk": """
rule summary:
    input: expand("loud/{name}", name=config["names"])
    output: "summary.txt"
    log: "logs/unwritten.log"
    script: "../scripts/summary.py"
""",
    "scripts/summary.py": """
texts = [open(path).read().split() for path in snakemake.input]
open(snakemake.output[0], "w").write(f"{snakemake.config['title']}: {texts}")
""",
    "data/a.in": "one\ntwo\nthree\n",
    "data/b.in": "too short\n",
}


def software_of_the_machines(directory):
    """Copy this Python and its packages, less ours, and return the directory of its programs."""
    packages = sysconfig.get_path("purelib")
    (directory / "bin").mkdir(parents=True)
    for source, name in ((sysconfig.get_path("stdlib"), "lib/python"), (packages, "packages")):
        (directory / name).mkdir(parents=True)
        left_out = [f"--exclude=./{name}" for name in ("site-packages", "test", "*pulsar_like*", "dask", "htcondor2")]
        with subprocess.Popen(["tar", "-C", source, "-c", *left_out, "."], stdout=subprocess.PIPE) as packing:
            subprocess.run(["tar", "-C", directory / name, "-x"], stdin=packing.stdout, check=True)
    (directory / "lib/python").rename(directory / f"lib/python{sysconfig.get_python_version()}")
    for library in Path(sysconfig.get_config_var("LIBDIR")).glob("libpython3*.so*"):
        (directory / "lib" / library.name).write_bytes(library.read_bytes())
    (directory / "bin/python3").write_bytes(Path(sys.executable).read_bytes())
    (directory / "bin/python3").chmod(0o755)
    (directory / "bin/python").symlink_to("python3")
    variables = {
        "PATH": f"{directory}/bin:/usr/bin:/bin",
        "PYTHONHOME": directory,
        "PYTHONPATH": directory / "packages",
    }
    return " ".join(f"{name}={value}" for name, value in {**variables, "LD_LIBRARY_PATH": directory / "lib"}.items())


def test_a_failing_rule_and_a_resume(access_point):
    environment = software_of_the_machines(access_point.shared)
    options = ["--shared-fs-usage", "none", "--configfile", "title.yaml", "--keep-going"]
    options += ["--pulsar-like-set", f'environment="{environment}"', "query_interval=0.5"]
    pool, here = access_point.site.pool, access_point.directory
    with Workflow(here, pool, SNAKEFILE) as workflow:
        for path, text in FILES.items():
            (here / path).parent.mkdir(exist_ok=True)
            (here / path).write_text(text)
        assert "The rule's command exited with code 1" in workflow.run(*options, code=1)
        assert (here / "logs/b.log").read_text() == "splitting\n" and not (here / "parts/b").exists()
        assert (here / "loud/a").read_text() == "ONE\nTWO\nTHREE\n"
        assert list(here.glob(".snakemake/pulsar-like/logs/*/split_name_b-*.log"))

        (here / "data/b.in").write_text("four\nfive\n")
        assert "name=a" not in workflow.run(*options)
        assert (here / "summary.txt").read_text() == "Results: [['ONE', 'TWO', 'THREE'], ['FOUR', 'FIVE']]"
        assert "Nothing to be done" in workflow.run(*options)

        (here / "data/a.in").write_text("six\nseven\n")
        workflow.run("--until", "split", *options)
        assert sorted(path.name for path in here.glob("parts/a/a*")) == ["aa", "ab"]
    pools.assert_empty(pool, f'Iwd == "{here}"')
    names = [ad["JobBatchName"] for ad in pools.history(pool, f'Iwd == "{here}"', "JobBatchName")]
    assert names.count("split name=a") == 2
