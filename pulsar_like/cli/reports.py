"""Formats a job's Report as lines of text."""

import itertools
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping

from ..jobs import Report, Result
from .options import Common
from .output import state_of

_MOST_LISTED = 20
#: For each failure, what to do before a retry, and the retry's options.
_REMEDIES: dict[str | None, tuple[str, tuple[str, ...]]] = {
    "exit_code": ("Read its stderr and fix the cause, then", ()),
    "killed": ("If it ran out of memory, give it more", ("--memory", "SIZE")),
    "memory": ("Give it more memory", ("--memory", "SIZE")),
    "walltime": ("Give it more time", ("--walltime", "TIME")),
    "disk": ("Submit it under a new name with --set request_disk=SIZE, or make it write less, then", ()),
    "files": ("Put the file or directory right, then", ()),
    "executable": ("Make the program runnable on the execute machines, then", ()),
    "hold": ("Ask the pool's administrator about the hold, then", ()),
    "removed": ("Find out why it was removed, then", ()),
    "submit": ("If its settings are at fault, submit it under a new name. Otherwise", ()),
    "unknown": ("See from its output whether it did its work. If not", ()),
}


def counts_text(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in counts.items())


def headline(name: str, state: str, counts: Mapping[str, int]) -> str:
    return f"{name}: {state}" + (f" ({counts_text(counts)})" if sum(counts.values()) > 1 else "")


def _indented(message: str) -> str:
    width = shutil.get_terminal_size().columns - 2 if sys.stdout.isatty() else sys.maxsize
    return textwrap.indent(textwrap.fill(message, width, break_long_words=False, break_on_hyphens=False), "  ")


def _ranges(results: Iterable[Result]) -> list[str]:
    runs = itertools.groupby(enumerate(result.index for result in results), lambda pair: pair[1] - pair[0])
    spans = ([index for _, index in run] for _, run in runs)
    return [str(span[0]) if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in spans]


def _which(results: list[Result]) -> str:
    ranges = _ranges(results)
    return f"subjob{'s' * (len(results) > 1)} {','.join(ranges[:8])}{',...' * (len(ranges) > 8)}"


def failure_lines(report: Report, common: Common) -> Iterator[str]:
    """Yield the lines that list the failures by cause, each with its remedy."""
    causes: dict[tuple[str | None, bool], list[Result]] = {}
    for result in report.subjobs:
        if result.state == "failed":
            causes.setdefault((result.failure, result.interrupted), []).append(result)
    for (failure, interrupted), group in sorted(causes.items(), key=lambda item: -len(item[1])):
        yield ""
        yield f"{len(group):,} failed ({failure}): {_which(group)}"
        messages = list(dict.fromkeys(result.message for result in group))
        yield from map(_indented, messages[:2])
        if len(messages) > 2:
            yield f"  ... and {len(messages) - 2:,} more, in: {common.line('status', report.name, '--json')}"
        stderr = group[0].stderr
        if os.path.isfile(stderr) and os.path.getsize(stderr):
            yield f"  stderr of subjob {group[0].index}: {stderr}"
        advice, options = _REMEDIES.get(failure, ("Fix the cause, then", ()))
        ranges = _ranges(group)
        if len(causes) > 1 and len(ranges) <= 8:
            options = (*options, "--index", ",".join(ranges))
        if interrupted:
            yield f"  To finish submitting: {common.line('wait', report.name)}"
        elif common.can_retry:
            yield f"  {advice}: {common.line('retry', report.name, *options)}"
        else:
            yield f"  {advice}: run it again{''.join(f' with {flag}' for flag in options[:1] if flag != '--index')}."


def status_lines(report: Report, common: Common, every_subjob: bool) -> Iterator[str]:
    yield headline(report.name, report.state, report.counts)
    if every_subjob or len(report.subjobs) <= _MOST_LISTED:
        yield from (_subjob_line(result) for result in report.subjobs)
    yield f"Output: {os.path.dirname(report.subjobs[0].stdout)}"
    waiting: dict[tuple[str, str], list[Result]] = {}
    for result in report.subjobs:
        if result.message and not result.final:
            waiting.setdefault((result.state, result.message), []).append(result)
    for (state, message), group in itertools.islice(waiting.items(), _MOST_LISTED):
        yield from ("", f"{len(group):,} {state}: {_which(group)}", _indented(message))
    yield from failure_lines(report, common)


def _subjob_line(result: Result) -> str:
    state = state_of(result.state, result.failure)
    notes = [result.usage.host, f"attempt {result.attempt}" if result.attempt > 1 else None]
    return f"{result.index:>6}  {state:<20} {result.external_id or '':<10} {', '.join(filter(None, notes))}".rstrip()
