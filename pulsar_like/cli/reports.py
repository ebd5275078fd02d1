"""Formats a job's Report as lines of text."""

import itertools
import os
import shlex
import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from ..htcondor.core.status import DETAIL_CONTAINER, DETAIL_POOL_LIMIT
from ..htcondor.schedd.idle import NeverMatches
from ..htcondor.submitfile.layout import in_environment
from ..htcondor.submitfile.paths import leaves_directory
from ..jobs import WAITING, Report, Result
from ..jobs.output import last_stderr_line
from .options import Common
from .output import one_line, state_of
from .subjob_selection import index_arguments, which

Key = TypeVar("Key", bound=Hashable)

_MOST_LISTED = 20
_MOST_LAST_LINES = 5
_WIDEST_LABEL = 30
#: For each failure or detail of one, what to do before a retry, and the retry's options.
_REMEDIES: dict[str | None, tuple[str, tuple[str, ...]]] = {
    "killed": ("If it ran out of memory, give it more", ("--memory", "SIZE")),
    "memory": ("Give it more memory", ("--memory", "SIZE")),
    "walltime": ("Give it more time", ("--walltime", "TIME")),
    "disk": ("Give it more disk", ("--disk", "SIZE")),
    "files": ("Put the file or directory right, then", ()),
    "executable": ("Make the program runnable on the execute machines, then", ()),
    "hold": ("Ask the pool's administrator about the hold, then", ()),
    "removed": ("Find out why it was removed, then", ()),
    "submit": ("Fix the cause, adding --set KEY=VALUE if it is a setting, then", ()),
    "unknown": ("See from its output whether it did its work. If not", ()),
    DETAIL_CONTAINER: ("Give it an image that the machines can start", ("--container", "IMAGE")),
    DETAIL_POOL_LIMIT: ("A larger request will not help. Make it need less, or ask the pool's administrator, then", ()),
}
#: These failures can come from a mistake in the command or the sheet, which a retry would repeat.
_MENDED_BY_UPDATE = frozenset(("exit_code", "files", "executable", "submit"))


def counts_text(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in counts.items())


def headline(name: str, state: str, counts: Mapping[str, int]) -> str:
    return f"{name}: {state}" + (f" ({counts_text(counts)})" if sum(counts.values()) > 1 else "")


def is_abridged(report: Report) -> bool:
    """Say whether a report counts more subjobs than it lists."""
    return len(report.subjobs) < sum(report.counts.values())


def _partly_listed(report: Report, common: Common) -> set[str]:
    """Return the states of which a brief report lists only the first subjobs."""
    listed = Counter(result.state for result in report.subjobs)
    return {state for state, count in listed.items() if common.brief and count < report.counts[state]}


def _how_many(group: list[Result], partly_listed: set[str]) -> str:
    return f"At least {len(group):,}" if group[0].state in partly_listed else f"{len(group):,}"


def output_line(report: Report) -> str:
    directories = {os.path.dirname(result.stdout) for result in report.subjobs if result.stdout}
    return f"Output: {one_line(os.path.commonpath(directories))}"


def _indented(message: str) -> str:
    width = shutil.get_terminal_size().columns - 2 if sys.stdout.isatty() else sys.maxsize
    return textwrap.indent(textwrap.fill(message, width, break_long_words=False, break_on_hyphens=False), "  ")


def _grouped(results: Iterable[Result], key: Callable[[Result], Key]) -> list[tuple[Key, list[Result]]]:
    """Group subjobs by a key, with the largest group first."""
    groups: dict[Key, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return sorted(groups.items(), key=lambda item: -len(item[1]))


def failure_lines(report: Report, common: Common, every_last_line: bool = False) -> Iterator[str]:
    """Yield the lines that list the failures by cause and by the last line of stderr, each cause with its remedy.

    The notes on complete subjobs come first.
    """
    partly = _partly_listed(report, common)
    noted = (result for result in report.subjobs if result.state == "complete" and result.message)
    for message, group in _grouped(noted, lambda result: result.message)[:_MOST_LAST_LINES]:
        yield from ("", f"{_how_many(group, partly)} complete, with a note: {which(group)}", _indented(message))
    failed = [result for result in report.subjobs if result.state == "failed"]
    causes = _grouped(failed, lambda result: (result.failure, result.failure_detail, result.interrupted))
    for (*_, interrupted), group in causes:
        yield ""
        yield f"{_how_many(group, partly)} failed ({group[0].failure}): {which(group)}"
        messages = list(dict.fromkeys(result.message for result in group))
        yield from map(_indented, messages[:2])
        if len(messages) > 2:
            yield f"  ... and {len(messages) - 2:,} more, in: {common.line('status', report.name, '--failed', '--csv')}"
        if interrupted:
            yield f"  To finish submitting: {common.line('wait', report.name)}"
        else:
            yield from _stderr_lines(group, common, None if every_last_line else _MOST_LAST_LINES)
            yield from _portable_command_lines(group[0])
            yield _remedy(group, common, pick=len(causes) > 1 or common.picked)
    if "failed" in partly:
        yield ""
        yield f"These are the first of the failed subjobs. For all: {common.line('status', report.name, '--failed')}"
    if common.can_retry and any(r.failure in _MENDED_BY_UPDATE and not r.interrupted for r in failed):
        yield ""
        yield f"If you mend the command or its sheet instead, give it with: --name {shlex.quote(report.name)} --update"


def _stderr_lines(group: list[Result], common: Common, most: int | None) -> Iterator[str]:
    endings = [item for item in _grouped(group, last_stderr_line) if item[0]]
    for line, alike in endings[:most]:
        count = f" ({len(alike):,} in all)" if len(alike) > 3 else ""
        yield f"  The stderr of {which(alike)}{count} ends with:"
        yield f"    {one_line(line, 300)}"
    if most and len(endings) > most:
        command = common.line("status", group[0].job, "--failed")
        yield f"  ... and {len(endings) - most:,} other last lines, in: {command}"
    for _, alike in endings[:1]:
        yield f"  To read it all: {common.line('logs', alike[0].job, '--stderr', *index_arguments(alike[:1]))}"


def _portable_command_lines(result: Result) -> Iterator[str]:
    """Show how to do without a program that this machine has and the pool's machine could not start."""
    program, *arguments = result.command or [""]
    is_only_here = os.path.isabs(program) and os.path.isfile(program) and not result.failure_detail
    if result.failure != "executable" or not result.external_id or not is_only_here:
        return
    relative = os.path.relpath(program, result.cwd)
    if leaves_directory(relative) or in_environment(program):
        how, start = "use their own, or that of a --container", ["/usr/bin/env", os.path.basename(program)]
    else:
        how, start = "send it", [f"./{relative}"]
    files = (
        word for word in arguments if not leaves_directory(word) and os.path.isfile(os.path.join(result.cwd, word))
    )
    unnamed = [word for word in dict.fromkeys(files) if word not in (*result.inputs, *result.outputs)]
    words = [*(word for path in unnamed for word in ("--input", path)), "--", *start, *arguments]
    yield one_line(f"  If the machines lack {program}, {how}: {shlex.join(words)}", 1000)


def _remedy_for(result: Result) -> tuple[str, tuple[str, ...]]:
    return _REMEDIES.get(result.failure_detail or result.failure, ("Fix the cause, then", ()))


def _remedy(group: list[Result], common: Common, pick: bool) -> str:
    advice, options = _remedy_for(group[0])
    if not common.can_retry:
        return f"  {advice}: run it again with {' '.join(options)}." if options else f"  {advice}: run it again."
    return f"  {advice}: {common.line('retry', group[0].job, *options, *(index_arguments(group) if pick else ()))}"


def waiting_lines(report: Report, common: Common) -> Iterator[str]:
    """Yield the lines that say why the subjobs that have not started are waiting."""
    partly = _partly_listed(report, common)
    unfinished = (result for result in report.subjobs if result.message and not result.final)
    groups = _grouped(unfinished, lambda result: (result.state, result.message))
    for (state, message), group in itertools.islice(groups, _MOST_LISTED):
        if state == WAITING:  # The whole job waits, as its headline has said.
            yield _indented(message)
        else:
            yield from ("", f"{_how_many(group, partly)} {state}: {which(group)}", _indented(message))
        yield from replace_line(group, message, common)


def replace_line(group: list[Result], reason: str, common: Common) -> Iterator[str]:
    """Yield the remedy for subjobs that are held, or that no machine can ever run."""
    state = group[0].state
    if common.can_retry and (state == "held" or state == "queued" and isinstance(reason, NeverMatches)):
        options = ("--force", *_request_to_change(group[0], reason), *index_arguments(group))
        yield f"  To replace {'them' if len(group) > 1 else 'it'}: {common.line('retry', group[0].job, *options)}"


def _request_to_change(result: Result, reason: str) -> tuple[str, ...]:
    for resource, value in (("gpus", "N"), ("memory", "SIZE"), ("disk", "SIZE"), ("cpus", "N")):
        if isinstance(reason, NeverMatches) and resource in reason.unmet_requests:
            return f"--{resource}", value
    return _remedy_for(result)[1] or ("--set", "KEY=VALUE")


def status_lines(report: Report, common: Common, every_subjob: bool) -> Iterator[str]:
    yield headline(report.name, report.state, report.counts)
    if report.state != WAITING or len(report.counts) > 1:
        if every_subjob or sum(report.counts.values()) <= _MOST_LISTED:
            yield from subjob_lines(report.subjobs, _state_columns)
        if report.subjobs:
            yield output_line(report)
    yield from waiting_lines(report, common)
    yield from failure_lines(report, common, every_last_line=every_subjob)


def subjob_lines(results: Sequence[Result], columns: Callable[[Result], str]) -> Iterator[str]:
    """Yield a line for each subjob, with its index, its label and these columns."""
    labels = [one_line(result.label or "") for result in results]
    width = min(max(map(len, labels), default=0), _WIDEST_LABEL)
    for result, label in zip(results, labels, strict=True):
        label_column = f"{label:<{width}}  " if width else ""
        yield f"{result.index:>6}  {label_column}{columns(result)}".rstrip()


def _state_columns(result: Result) -> str:
    notes = [result.usage.host, f"attempt {result.attempt}" if result.attempt > 1 else None]
    state = state_of(result.state, result.failure)
    return f"{state:<20} {result.external_id or '':<10} {one_line(', '.join(filter(None, notes)))}"
