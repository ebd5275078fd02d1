"""What a job leaves in the user's directory is the same on `local`, from the access point and from the laptop."""

from pathlib import Path

import pytest
from support import until_file, wait_for
from support.layouts import tree

from pulsar_like import Client, JobSpec

WAYS = {
    "local": ("access_point", {"type": "local", "query_interval": None}),
    "bindings": ("access_point", {}),
    "tools": ("access_point", {"type": "queued_condor"}),
    "laptop": ("laptop", {}),
    "laptop-tools": ("laptop", {"type": "queued_condor"}),
}


#: Both HTCondor managers write one submit description, so only the first test takes every way, on both versions.
EVERY_WAY = [
    "local",
    "tools",
    "laptop-tools",
    *(pytest.param(w, marks=pytest.mark.core) for w in ("bindings", "laptop")),
]


@pytest.fixture(params=["local", "bindings", "tools", "laptop"])
def host(request):
    fixture, settings = WAYS[request.param]
    host = request.getfixturevalue(fixture)
    host.configure(**settings)
    host.is_local = request.param == "local"
    return host


@pytest.fixture
def client(host, monkeypatch):
    host.adopt(monkeypatch)
    if host.name == "laptop":  # Its tools want this if the tests run as root.
        monkeypatch.setenv("CONDOR_IDS", "1.1")
    with Client(host.config) as client:
        yield client


def write(directory, files):
    directory.mkdir(exist_ok=True)
    for path, text in files.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(text)


def submit(client, host, cases):
    """Each case is its files, its script and the rest of its spec, and has a directory of its own."""
    for name, (files, _, _) in cases.items():
        write(host.directory / name, files)
    return client.submit(
        JobSpec(["sh", "-c", script], cwd=str(host.directory / name), label=name, **fields)
        for name, (_, script, fields) in cases.items()
    )


def results_of(job):
    return {result.label: result for result in job.results()}


@pytest.mark.parametrize("host", EVERY_WAY, indirect=True)
def test_all_that_a_job_wrote_comes_back_with_its_true_outcome(host, client):
    old, named = {"in": "old"}, {"inputs": ["in"]}
    cases = {
        "subdirectory": (old, "mkdir -p o/p; echo 1 > o/p/r; echo 2 > top", named),
        "no-files-named": ({}, "mkdir o; echo 1 > o/r", {}),
        "none-wanted": (old, "mkdir o; echo 1 > o/r; echo 2 > top", {**named, "outputs": ["/dev/null"]}),
        "missing": ({}, "echo why >&2; echo 1 > s; exit 3", {"outputs": ["r", "s"]}),
        "missing-in-input": ({"d/in": "old"}, "true", {"inputs": ["d"], "outputs": ["d/r"]}),
        "there-before": ({"r": "old"}, "true", {"outputs": ["r"]}),
        "directory-before": ({"o/r": "old"}, "true", {"outputs": ["o"]}),
        "input-as-output": (old, "true", {**named, "outputs": ["in"]}),
        "slow": (old, "echo progress; echo 1 > part; sleep 100", {**named, "settings": {"request_walltime": 9}}),
        "signal": (old, "echo 1 > part; kill -9 $$", named),
        "exit-137": (old, "exit 137", named),
        "other-success": (old, "echo why >&2; echo 1 > part", {**named, "settings": {"success_exit_code": 4}}),
        "too-large": (old, "mkdir o; truncate -s 1025M o/r; echo 1 > top", named),
    }
    failures = {"missing": "exit_code", "slow": "walltime", "signal": "killed", "exit-137": "exit_code"}
    failures |= dict.fromkeys(("missing-in-input", "there-before", "directory-before"), "files")
    failures |= {"other-success": "exit_code", "too-large": "files"}
    written = {
        "subdirectory": {"o/p/r": "1\n", "top": "2\n"},
        "no-files-named": {"o/r": "1\n"},
        "missing": {"s": "1\n"},
        **dict.fromkeys(("slow", "signal", "other-success"), {"part": "1\n"}),
        "too-large": {"top": "1\n"},
    }
    if host.is_local:  # Nothing is copied there, so nothing can be left behind.
        for name in ("none-wanted", "too-large"):
            del cases[name]
    job = submit(client, host, cases)
    write(host.directory / "unstartable", {"run": "#!/no/such/shell\n"})
    unstartable = client.submit(JobSpec(["./run"], cwd=str(host.directory / "unstartable"), outputs=["r"]))
    results = results_of(job)
    assert {name: result.failure for name, result in results.items()} == {name: failures.get(name) for name in cases}
    for name, (files, _, _) in cases.items():
        assert tree(host.directory / name) == {**files, **written.get(name, {})}, name
        assert "lost" not in results[name].message and ".pulsar-like" not in results[name].message
    assert Path(results["slow"].stdout).read_text() == "progress\n" and "limit of 9s" in results["slow"].message
    assert {Path(results[name].stderr).read_text() for name in ("missing", "other-success")} == {"why\n"}
    assert (results["missing"].exit_code, results["signal"].signal, results["exit-137"].exit_code) == (3, 9, 137)
    assert "d/r" in results["missing-in-input"].message
    assert host.is_local or "Name its outputs" in results["too-large"].message
    assert [result.failure for result in unstartable.results()] == ["executable"]


def test_an_input_that_the_job_did_not_change_never_comes_back(host, client):
    files, go = {"d/notes": "old", "d/log": "old"}, host.shared / "go"
    outputs = {"file": ["d/r"], "directory": ["d"], "everything": ["."], "unnamed": []}
    script = "touch {}; " + until_file(go) + "; echo 1 > d/r"
    cases = {
        name: (files, script.format(host.shared / name), {"inputs": ["d"], "outputs": paths})
        for name, paths in outputs.items()
    }
    cases["changed"] = (files, "printf new > d/log; echo 1 > d/r", {"inputs": ["."], "outputs": ["d"]})
    job = submit(client, host, cases)
    wait_for(lambda: host.is_local or all((host.shared / name).exists() for name in outputs))
    for name in outputs:
        (host.directory / name / "d/notes").write_text("edited")
    go.touch()
    assert {result.state for result in job.results()} == {"complete"}
    for name in outputs:
        assert tree(host.directory / name) == {**files, "d/notes": "edited", "d/r": "1\n"}, name
    assert tree(host.directory / "changed") == {**files, "d/log": "new", "d/r": "1\n"}


def test_a_retry_sets_aside_what_the_earlier_attempt_left_and_nothing_else(host, client):
    again = host.shared / "again"

    def twice(first, second):
        return f"mkdir -p out; if [ -e {again} ]; then {second}; else {first}; exit 1; fi"

    broken = twice("for n in 1 2 3; do echo broken > out/$n; done", "echo good > out/1")
    cases = {
        "own": ({"out/mine": "mine"}, broken, {"outputs": ["out"]}),
        "file": ({}, twice("echo broken > r", "true"), {"outputs": ["r"]}),
        "input": ({"log": "0\n"}, twice("echo 1 >> log", "echo 2 >> log"), {"inputs": ["log"], "outputs": ["log"]}),
    }
    job = submit(client, host, cases)
    write(host.directory / "shared", {})
    rows = ("mkdir -p out; echo good > out/a", twice("echo broken > out/b", "echo good > out/b"))
    sharing = client.submit(
        JobSpec(["sh", "-c", row], cwd=str(host.directory / "shared"), outputs=["out/"]) for row in rows
    )
    assert [result.set_aside for result in (*job.results(), *sharing.results())] == [None] * 5
    write(host.directory / "own", {"out/3": "mended", "out/later": "mine"})
    again.touch()
    job.retry(), sharing.retry()
    results = results_of(job)
    assert {name: result.failure for name, result in results.items()} == {"own": None, "file": "files", "input": None}
    assert tree(host.directory / "own/out") == {"1": "good\n", "3": "mended", "mine": "mine", "later": "mine"}
    assert tree(results["own"].set_aside) == {"1/out/1": "broken\n", "1/out/2": "broken\n"}
    assert not tree(host.directory / "file") and tree(results["file"].set_aside) == {"1/r": "broken\n"}
    assert tree(host.directory / "input") == {"log": "0\n1\n2\n"} and results["input"].set_aside is None
    assert {result.state for result in sharing.results()} == {"complete"}
    assert tree(host.directory / "shared") == {"out/a": "good\n", "out/b": "good\n"}
    job.forget()
    assert not Path(results["own"].set_aside).exists()


@pytest.mark.core
def test_the_state_directory_may_have_an_awkward_name(access_point, monkeypatch):
    access_point.adopt(monkeypatch)
    monkeypatch.setenv("PULSAR_LIKE_HOME", str(access_point.home / 'it\'s a=b, "é" $(x)'))
    with Client(access_point.config) as client:
        job = client.submit(JobSpec(["sh", "-c", "echo broken > r; exit 1"], outputs=["r"]))
        assert [result.message for result in job.results()] == ["The job exited with code 1."]
        job.retry()
        assert [tree(result.set_aside) for result in job.results()] == [{"1/r": "broken\n"}]


def test_what_would_lose_files_is_refused_before_anything_is_recorded(submit_host):
    host = submit_host
    write(host.directory, {"each": "1\n2\n"})
    for options, words in (
        (("--each", "each", "--output", "o.txt"), "would both write"),
        (("--output", "*.vcf"), "has a wildcard"),
    ):
        assert words in host.cli("run", "--name", "refused", *options, "--", "echo", "{}", code=2)[1]
    assert "refused" in host.cli("status", "refused", code=2)[1]


@pytest.mark.parametrize("host", ["local", "bindings", "laptop"], indirect=True)
def test_the_readmes_sweep_leaves_the_same_files_everywhere(host):
    reads = {f"reads/{name}.fq": f"{name} reads\n" for name in ("liver", "heart", "lung")}
    sheet = "sample,fastq\n" + "".join(f"{Path(path).stem},{path}\n" for path in reads)
    align = '#!/bin/sh\nname=$(basename "$1" .fq)\nmkdir -p aligned\ncat genome.fa "$1" > "aligned/$name.bam"\n'
    given = {**reads, "samples.csv": sheet, "genome.fa": "ACGT\n", "align.sh": align}
    given["merge.sh"] = "#!/bin/sh\nmkdir -p merged\ncat aligned/*.bam > merged/all.bam\n"
    write(host.directory, given)
    for script in host.directory.glob("*.sh"):
        script.chmod(0o755)
    sweep = ("--name", "align", "--table", "samples.csv", "--key", "sample", "--input", "genome.fa")
    host.cli("run", *sweep, "--input", "{fastq}", "--output", "aligned/{sample}.bam", "--", "./align.sh", "{fastq}")
    host.cli("run", "--name", "merge", "--input", "aligned", "--", "./merge.sh")
    aligned = {f"aligned/{name}.bam": f"ACGT\n{name} reads\n" for name in ("heart", "liver", "lung")}
    assert tree(host.directory) == {**given, **aligned, "merged/all.bam": "".join(aligned.values())}
