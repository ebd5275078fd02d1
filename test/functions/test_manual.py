"""The examples of docs/functions.md run on a real pool."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/functions.md"


def test_the_examples(pool):
    def run(block):
        return subprocess.check_output([sys.executable, "-c", block], text=True).splitlines()

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(run, re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text()))) == [
            ["42", "[0, 1, 4, 9, 16, 25]", "ValueError(\"invalid literal for int() with base 10: 'seven'\")"],
            ["0", "1", "4", "9"],
        ]
