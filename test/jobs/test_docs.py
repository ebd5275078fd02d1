"""The manual's examples run."""

import re
import subprocess
import sys
from pathlib import Path

from support import pools

ROOT = Path(__file__).parents[2]


def run_examples(page, directory):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text())
    assert blocks
    return [subprocess.check_output([sys.executable, "-c", block], cwd=directory, text=True) for block in blocks]


def test_the_readmes_example_runs_its_subjobs_once(pool, tmp_path):
    expected = ["0 failed The job exited with code 2.", "1 complete 12", "2 complete 6", "3 complete 4"]
    for _ in range(2):
        assert sorted(run_examples("README.md", tmp_path)[0].splitlines()) == expected
    pools.assert_empty(pool)
    assert len(pools.history(pool, f'Iwd == "{tmp_path}"')) == 4


def test_the_examples_of_jobs(tmp_path):
    assert sorted("".join(run_examples("docs/jobs.md", tmp_path)).splitlines()) == ["0 complete", "1 failed"]


def test_the_example_of_pipelines(tmp_path):
    run_examples("docs/pipelines.md", tmp_path)
    assert (tmp_path / "whole").read_text() == "42\n"


def test_ci_runs_the_readmes_command():
    assert (ROOT / ".ci/run").read_text().splitlines()[-1] in (ROOT / "README.md").read_text().splitlines()
