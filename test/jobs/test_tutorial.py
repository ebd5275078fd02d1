"""The tutorial runs on a real pool, and prints what the page says."""

import csv
import os
import re
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

from support import pools
from support.commands import COMMAND

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"


def steps():
    """Yield each script with the text that it must print, if the page shows any, and its exit status."""
    for kind, block in re.findall(r"(?s)```(sh|console)\n(.*?)```", PAGE.read_text()):
        if kind == "sh":
            yield block, None, 0
        for command, shown, code in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ |\[exit).*\n)*)(?:\[exit (\d)\])?", block):
            yield command, shown, int(code or 0)


def pattern(shown):
    lines = (r"(?:.*\n)*?" if line == "..." else re.escape(line) + r"\n" for line in shown.splitlines())
    # Progress lines come first wherever stderr is no terminal.
    return r"(?:\w+: (?:submitting|queued|running).*\n)*" + "".join(lines).replace(re.escape("..."), ".*")


def test_the_tutorial(pool, tmp_path, monkeypatch):
    program, here = tmp_path / "bin/pulsar-like", tmp_path / "work"
    for directory in (program.parent, here):
        directory.mkdir()
    program.write_text(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)
    for script, shown, code in steps():
        done = subprocess.run(["sh", "-ec", f"exec 2>&1; {script}"], cwd=here, stdout=subprocess.PIPE, text=True)
        assert done.returncode == code, (script, done.stdout)
        assert shown is None or re.fullmatch(pattern(shown), done.stdout), f"{script}\n{done.stdout}"

    pools.assert_empty(pool)
    ran = pools.history(pool, f'Iwd == "{here}" && JobBatchName == "count"', "Out")
    runs = Counter(Path(ad["Out"]).stem for ad in ran)
    assert runs == {f"s{n:02}": 2 if n in (5, 8, 20, 33) else 1 for n in range(1, 41)}
    rows = list(csv.DictReader((here / "count.csv").read_text().splitlines()))
    assert [(row["label"], row["state"], row["requested_memory_mib"]) for row in rows] == [
        (label, "complete", "128") for label in sorted(runs)
    ]


def test_the_example_of_sample_sheets(tmp_path):
    [example] = re.findall(r"(?s)```python\n(.*?)```", PAGE.with_name("sheets.md").read_text())
    assert subprocess.check_output([sys.executable, "-c", example], cwd=tmp_path) == b"007 007\nliver liver\n"
