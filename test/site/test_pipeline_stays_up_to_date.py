"""Four stages over eight samples, on hosts that share no disk. After each change, one update mends the pipeline."""

import json
import subprocess
import time
from pathlib import Path

import pytest
from support import pools, wait_for

from pulsar_like import Client, JobSpec

SCRIPTS = {
    "trim": 'tr -d x < "$1" > "$2"',
    "align": 'sort "$1" > "$2"',
    "count": 'cksum < "$1" > "$2"',
    "merge": 'cat "$1"/* > "$2"',
}
FILES = {
    "trim": ("reads/{sample}", "trimmed/{sample}"),
    "align": ("trimmed/{sample}", "aligned/{sample}"),
    "count": ("aligned/{sample}", "counts/{sample}"),
    "merge": ("counts", "summary"),
}
STAGES = list(SCRIPTS)


class Pipeline:
    def __init__(self, host):
        self.host, self.directory = host, host.directory
        self.samples, self.memory = [f"s{number}" for number in range(8)], "32M"
        (self.directory / "reads").mkdir()
        for name, script in SCRIPTS.items():
            self.write_script(name, script)
        for sample in self.samples:
            self.write_reads(sample, f"{sample}\nxb\na\n")

    def write_script(self, name, script):
        (self.directory / f"{name}.sh").write_text(f'#!/bin/sh\nmkdir -p "$(dirname "$2")"\n{script}\n')
        (self.directory / f"{name}.sh").chmod(0o755)

    def write_reads(self, sample, text):
        (self.directory / "reads" / sample).write_text(text)

    def submit(self, stage, *options):
        (self.directory / "sheet.csv").write_text("\n".join(("sample", *self.samples)))
        given, made = FILES[stage]
        options += ("--name", stage, "--update", "--memory", self.memory, "--input", given, "--output", made)
        if stage != "merge":
            options += ("--table", "sheet.csv", "--key", "sample")
        if stage != "trim":
            options += ("--after", STAGES[STAGES.index(stage) - 1])
        return self.host.cli("submit", *options, "--", f"./{stage}.sh", given, made)

    def attempts(self):
        with Client(self.host.config, recover=False) as client:
            return {(stage, r.label): r.attempt for stage in STAGES for r in client.job(stage).status().subjobs}

    def finish(self):
        """Only the driver sends the later stages, since `status` starts nothing."""
        with Client(self.host.config, recover=False) as client:
            wait_for(lambda: all(client.job(stage).status().state == "complete" for stage in STAGES), 200)

    def update(self, *stages):
        """Return the rows that have run, after checking them against the dry run, and the files against a fresh run."""
        before, named = self.attempts(), set()
        for stage in stages:
            rows = json.loads(self.submit(stage, "--dry-run", "--json")[0])
            named |= {(row["job"], row["label"]) for row in rows if not row["dropped"]}
        assert self.attempts() == before
        for stage in stages:
            self.submit(stage)
        self.finish()
        runs = {row: attempt - before.get(row, 0) for row, attempt in self.attempts().items()}
        assert {row: count for row, count in runs.items() if count} == dict.fromkeys(named, 1)
        return named

    def from_nothing(self, directory):
        directory.mkdir()
        (directory / "reads").symlink_to(self.directory / "reads")
        for stage, files in FILES.items():
            for sample in self.samples:
                paths = [path.format(sample=sample) for path in files]
                subprocess.run([self.directory / f"{stage}.sh", *paths], cwd=directory, check=True)
        return results_in(directory)


def results_in(directory):
    paths = [*(path for name in ("trimmed", "aligned", "counts") for path in directory.glob(f"{name}/*")), "summary"]
    return {str(Path(directory, path).relative_to(directory)): Path(directory, path).read_text() for path in paths}


@pytest.mark.timeout(900)
def test_one_update_reruns_what_has_changed_and_nothing_else(access_point, monkeypatch, tmp_path):
    access_point.adopt(monkeypatch)
    pipeline, checks = Pipeline(access_point), iter(range(99))

    def check(ran, expected):
        assert ran == expected
        assert results_in(pipeline.directory) == pipeline.from_nothing(tmp_path / str(next(checks)))

    def from_stage(stage, *samples):
        return {(later, sample) for later in STAGES[STAGES.index(stage) : -1] for sample in samples} | {("merge", None)}

    for stage in STAGES:
        pipeline.submit(stage)
    pipeline.finish()
    check(set(pipeline.attempts().values()), {1})

    pipeline.write_script("align", 'sort -r "$1" > "$2"')
    check(pipeline.update("align"), from_stage("align", *pipeline.samples))

    pipeline.write_reads("s3", "other\nreads\n")
    check(pipeline.update("trim"), from_stage("trim", "s3"))

    pipeline.write_reads("s3", "other\nreads\n")
    check(pipeline.update("trim"), set())

    (pipeline.directory / "summary").unlink()
    check(pipeline.update("merge"), {("merge", None)})

    pipeline.memory = "64M"
    check(pipeline.update("trim"), set())

    # Each stage has its own copy of the sheet's rows, so each is given the new sheet.
    pipeline.samples.append("s8")
    pipeline.write_reads("s8", "new\n")
    check(pipeline.update("trim", "align", "count"), from_stage("trim", "s8"))

    before = results_in(pipeline.directory)
    pipeline.samples.remove("s0")
    assert pipeline.update("trim") == set() and results_in(pipeline.directory) == before


def test_an_edit_before_the_output_is_fetched_is_not_the_jobs_own_writing(site, laptop, monkeypatch):
    laptop.adopt(monkeypatch)
    for name in ("read", "changed", "other"):
        Path(name).write_text("old\n")
    work = [JobSpec(["cat", "read"], inputs=["read"]), JobSpec(["sh", "-c", "echo new > changed"], inputs=["changed"])]
    work.append(JobSpec(["cat", "other"], inputs=["other"], settings={"requirements": "Cpus > 1000"}))
    with Client(laptop.config) as client:
        client.submit(work, name="job").wait_submitted()
    wait_for(lambda: len(pools.queue(site.pool, "JobStatus == 4")) == 2, 100)
    for name in ("read", "other"):
        Path(name).write_text("edited\n")
    wait_for(lambda: time.time() > Path("other").stat().st_ctime + 0.1, what="the clock that stamps files to move on")
    with Client(laptop.config) as client:
        assert client.job("job").wait([0, 1]).state == "complete" and Path("changed").read_text() == "new\n"
        assert [row.reason for row in client.dry_run(work, name="job")] == ["read has changed", "other has changed"]
