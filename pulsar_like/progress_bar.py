"""Shows a job's counts as a live bar on stderr, for the command line and for `Client.map`."""

import contextlib
import os
import sys
import time

from .htcondor import PulsarLikeError
from .htcondor.core.status import FINAL_STATES
from .jobs import Job

_COLOURS = {"complete": "green", "failed": "red", "cancelled": "magenta", "held": "yellow", "running": "cyan"}


def can_show_bar() -> bool:
    return bool(sys.stderr and sys.stderr.isatty()) and os.environ.get("TERM") != "dumb"


def progress_bar(job: Job) -> contextlib.AbstractContextManager[object]:
    """Return a context in which the bar keeps itself up to date. It does nothing unless stderr is a terminal."""
    if not can_show_bar():
        return contextlib.nullcontext()
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    began, counts = time.monotonic(), job.counts
    name = job.name if job.name.isprintable() else ascii(job.name)

    def picture() -> Group:
        nonlocal counts
        with contextlib.suppress(PulsarLikeError):  # Whoever waits for the job reports it.
            counts = job.counts
        elapsed = int(time.monotonic() - began)
        done = sum(count for state, count in counts.items() if state in FINAL_STATES)
        words = Text(", ").join(Text(f"{count:,} {state}", _COLOURS.get(state, "")) for state, count in counts.items())
        figures = Text(f"{done:,}/{job.size:,}  {elapsed // 60}:{elapsed % 60:02}")
        bar = ProgressBar(job.size, done, width=24, complete_style="blue", finished_style="blue")
        row = Table.grid(padding=(0, 2))
        row.add_row(Text(name, "bold", no_wrap=True, overflow="ellipsis"), bar, figures)
        return Group(row, words)

    # Where stdout is the terminal too, what the program prints has to go above the bar.
    redirect = bool(sys.stdout and sys.stdout.isatty())
    return Live(console=Console(stderr=True), get_renderable=picture, transient=True, redirect_stdout=redirect)
