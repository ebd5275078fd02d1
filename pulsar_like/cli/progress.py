"""Shows a job's progress on stderr: a live bar on a terminal, and plain lines elsewhere."""

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from ..htcondor import PulsarLikeError
from ..htcondor.core.status import FINAL_STATES
from ..jobs import WAITING, Job
from ..jobs.results import job_state
from .options import Common
from .output import notice, safe
from .reports import headline, replace_line

_LINE_SECONDS = 5.0
#: Once a job has only waited for this long, the pool is asked why. It is asked again each time the wait doubles.
_IDLE_SECONDS = 15.0
_COLOURS = {"complete": "green", "failed": "red", "cancelled": "magenta", "held": "yellow", "running": "cyan"}


def _bar(job: Job) -> Any:
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    began, counts = time.monotonic(), job.counts

    def picture() -> Table:
        nonlocal counts
        with contextlib.suppress(PulsarLikeError):  # The command itself reports it.
            counts = job.counts
        elapsed = int(time.monotonic() - began)
        done = sum(count for state, count in counts.items() if state in FINAL_STATES)
        words = Text(", ").join(Text(f"{count:,} {state}", _COLOURS.get(state, "")) for state, count in counts.items())
        figures = Text(f"{done:,}/{job.size:,}  {elapsed // 60}:{elapsed % 60:02}")
        bar = ProgressBar(job.size, done, width=24, complete_style="blue", finished_style="blue")
        row = Table.grid(padding=(0, 2))
        row.add_row(Text(safe(job.name), "bold", no_wrap=True, overflow="ellipsis"), bar, figures)
        table = Table.grid()
        table.add_row(row)
        table.add_row(words)
        return table

    return Live(console=Console(stderr=True), get_renderable=picture, transient=True, redirect_stdout=False)


def _narrate(job: Job, common: Common, over: threading.Event, lines: bool) -> None:
    shown, shown_at, reasons = None, -math.inf, set()
    idle, idle_since, patience = job.counts, time.monotonic(), _IDLE_SECONDS
    while not over.wait(0.25):
        try:
            counts, now = job.counts, time.monotonic()
            state = job_state(counts)
            first = job[0].message if state == WAITING else ""
        except PulsarLikeError:  # The command itself reports it.
            continue
        due = job.size == 1 or now - shown_at >= _LINE_SECONDS
        if lines and due and counts != shown and state not in (*FINAL_STATES, WAITING):
            notice(headline(job.name, state, counts))
            shown, shown_at = counts, now
        if first and first not in reasons:
            reasons.add(first)
            notice(f"{job.name}: {first}")
        if counts != idle or "running" in counts or not counts.keys() & {"queued", "held"}:
            idle, idle_since, patience = counts, now, _IDLE_SECONDS
        elif now - idle_since > patience:
            patience *= 2
            with contextlib.suppress(PulsarLikeError):
                stuck = {s.index: s.message for s in job.status(brief=True).subjobs if s.state == "held"}
                stuck.update(job.why_idle())
                for reason in list(dict.fromkeys(stuck.values()))[:3]:
                    if reason not in reasons and not over.is_set():
                        reasons.add(reason)
                        indices = sorted(index for index in stuck if stuck[index] == reason)
                        has_remedy = any(replace_line([job[indices[0]]], reason, common))  # There may be very many.
                        remedy = replace_line([job[index] for index in indices], reason, common) if has_remedy else ()
                        notice("\n".join((f"{job.name} is waiting. {reason}", *remedy)))


@contextlib.contextmanager
def progress(job: Job, common: Common) -> Iterator[None]:
    terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    over = threading.Event()
    with _bar(job) if terminal else contextlib.nullcontext():
        threading.Thread(target=_narrate, args=(job, common, over, not terminal), daemon=True).start()
        try:
            yield
        finally:
            over.set()
