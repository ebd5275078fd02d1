"""Shows a job's progress on stderr: a live bar on a terminal, and plain lines elsewhere."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator

from ..htcondor import PulsarLikeError
from ..htcondor.core.status import FINAL_STATES
from ..jobs import WAITING, Job
from ..jobs.results import job_state
from ..progress_bar import can_show_bar, progress_bar
from .options import Common
from .output import notice
from .reports import headline, replace_line

_LINE_SECONDS = 5.0
#: Once a job has only waited for this long, the pool is asked why. It is asked again each time the wait doubles.
_IDLE_SECONDS = 15.0


def _narrate(job: Job, common: Common, over: threading.Event, lines: bool) -> None:
    shown, shown_at, reasons = None, -math.inf, set()
    idle, idle_since, patience = None, time.monotonic(), _IDLE_SECONDS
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
    over, lines = threading.Event(), not can_show_bar()
    with progress_bar(job):
        threading.Thread(target=_narrate, args=(job, common, over, lines), daemon=True).start()
        try:
            yield
        finally:
            over.set()
